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
from ..core.scripts import load_script
from ..core.words import suggestion
from .job import Job, SweepError


def check_jobs(jobs: list[Job]) -> dict[Path, dict[str, Any]]:
    """Raises SweepError at the first mistake. Returns the `Args` of each job, by its folder."""
    modules = {script: import_script(script) for script in dict.fromkeys(job.script for job in jobs)}
    parsed: dict[tuple[str, str], dict[str, Any]] = {}  # parsing is slow, and the seeds need only one
    args = {}
    for job in jobs:
        check_encoding(job)
        if (job.label, job.env_id) not in parsed:
            parsed[job.label, job.env_id] = parse_args(modules[job.script], job)
        args[job.folder] = parsed[job.label, job.env_id] | {"seed": job.seed}
        check_existing_run(job, args[job.folder], getattr(modules[job.script], "FORMER_DEFAULTS", {}))
    return args


def check_encoding(job: Job) -> None:
    try:
        os.fsencode(" ".join(job.command))
    except UnicodeError:
        raise SweepError(f"this locale cannot pass variant {job.label!r} to a script; set PYTHONUTF8=1") from None


def import_script(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.parent))  # as when it is run: a copy may import its neighbours
    try:
        if b"parse_flags" not in path.read_bytes():  # do not import what may start training at once
            raise SweepError(f"{path} is not a PlainRL script or a copy of one: it has no `parse_flags`")
        return load_script(path)
    except SweepError:
        raise
    except (Exception, SystemExit) as error:
        raise SweepError(f"{path} cannot be imported: {type(error).__name__}: {error}") from None
    finally:
        sys.path.remove(str(path.parent))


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


def check_existing_run(job: Job, args: dict[str, Any], former_defaults: dict[str, Any] | None = None) -> None:
    """A script reads the flags it is not given from its folder, so it would not notice one dropped from the file."""
    try:
        saved = read_config(job.folder)["args"]
    except (OSError, ValueError, KeyError):
        return  # no run yet, or a damaged one, which the script itself reports
    for name, value in args.items():
        is_given = name.replace("_", "-") in job.flags
        if not is_given and (name, saved.get(name)) in (former_defaults or {}).items():
            continue  # the file is as it was, and the release has changed
        if saved.get(name, value) != value and not (name == "total_timesteps" and is_given):
            raise SweepError(
                f"variant {job.label!r} now has {name.replace('_', '-')} = {value!r}, but {job.folder} holds a run "
                f"with {saved[name]!r}. Give the variant a new label, or delete its runs."
            )


def edited_scripts(jobs: list[Job]) -> list[Path]:
    """Scripts that have changed since one of their runs began."""
    begun = [job for job in jobs if (job.folder / "script.py").is_file()]
    return sorted({job.script for job in begun if (job.folder / "script.py").read_bytes() != job.script.read_bytes()})
