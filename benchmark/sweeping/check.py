"""Before anything starts: ask each script about its flags, and compare them with the runs that already exist."""

import contextlib
import dataclasses
import io
import json
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from ..core.configs import read_config
from ..core.console import say
from ..core.scripts import load_script
from ..core.words import suggestion
from .job import Job, SweepError


def check_jobs(jobs: list[Job]) -> dict[Path, dict[str, Any]]:
    """Raises SweepError at the first mistake. Returns the `Args` of each job, by its folder."""
    modules = {script: import_script(script) for script in dict.fromkeys(job.script for job in jobs)}
    parsed: dict[tuple[str, str], dict[str, Any]] = {}  # parsing is slow, and the seeds need only one
    args = {}
    notes: dict[str, None] = {}  # each once, in order
    for job in jobs:
        check_encoding(job)
        if (job.label, job.env_id) not in parsed:
            parsed[job.label, job.env_id] = parse_args(modules[job.script], job)
        fresh = parsed[job.label, job.env_id] | {"seed": job.seed}
        kept = kept_values(job, fresh)
        args[job.folder] = fresh | kept
        for name, value in kept.items():
            change = f"keep {name.replace('_', '-')} = {value!r}, and new ones get {fresh[name]!r}"
            notes[f"variant {job.label!r}: existing runs {change}"] = None
    for note in notes:
        say(note, sys.stderr)
    return args


def check_encoding(job: Job) -> None:
    try:
        os.fsencode(" ".join(job.command))
    except UnicodeError:
        raise SweepError(f"this locale cannot pass variant {job.label!r} to a script; set PYTHONUTF8=1") from None


def import_script(path: Path) -> ModuleType:
    if b"parse_flags" not in path.read_bytes():  # do not import what may start training at once
        raise SweepError(f"{path} is not a PlainRL script or a copy of one: it has no `parse_flags`")
    try:
        return load_script(path)
    except (Exception, SystemExit) as error:
        raise SweepError(f"{path} cannot be imported: {type(error).__name__}: {error}") from None


def parse_args(module: ModuleType, job: Job) -> dict[str, Any]:
    where = f"variant {job.label!r}: {job.script.name}"
    output = io.StringIO()
    try:
        known = [f.name.replace("_", "-") for cls in (module.Args, module.Options) for f in dataclasses.fields(cls)]
        for name in job.flags:
            if name.split(".")[0] not in known:
                raise SweepError(f"it has no flag {name!r}{suggestion(name, known)}")
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            args, _ = module.parse_flags(job.arguments)
    except SystemExit:
        reason = " ".join(re.sub(r"\x1b\[[\d;]*m|[\u2500-\u257f]", " ", output.getvalue()).split())
        raise SweepError(f"{where}: {reason.split('For full helptext')[0].strip()}") from None
    except Exception as error:
        raise SweepError(f"{where}: {error}") from None
    if hasattr(module, "json_flags"):
        return module.json_flags(args)
    return json.loads(json.dumps(dataclasses.asdict(args), default=str))  # as a copy of release 0.1 saves them


def kept_values(job: Job, args: dict[str, Any]) -> dict[str, Any]:
    """Where an existing run differs from a new one. It keeps its own value of each flag that the file does not name."""
    try:
        saved = read_config(job.folder)["args"]
    except (OSError, ValueError, KeyError):
        return {}  # no run yet, or a damaged one, which the script itself reports
    given = {"env_id", "seed"} | {flag.split(".")[0].replace("-", "_") for flag in job.flags}
    changed = [name for name, value in args.items() if saved.get(name, value) != value]
    for name in changed:
        if name in given and name != "total_timesteps":
            raise SweepError(
                f"variant {job.label!r} now has {name.replace('_', '-')} = {args[name]!r}, but {job.folder} holds a "
                f"run with {saved[name]!r}. Give the variant a new label, or delete its runs."
            )
    return {name: saved[name] for name in changed if name not in given}


def edited_scripts(jobs: list[Job]) -> list[Path]:
    """Scripts that have changed since one of their runs began."""
    begun = [job for job in jobs if (job.folder / "script.py").is_file()]
    return sorted({job.script for job in begun if (job.folder / "script.py").read_bytes() != job.script.read_bytes()})
