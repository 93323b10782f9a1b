"""Read an experiment file and expand it into jobs: variants x grid x envs x seeds."""

import hashlib
import itertools
import json
import math
import re
import tomllib
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core import scripts
from ..core.configs import MAX_DEPTH, TOO_DEEP, too_deep
from ..core.words import suggestion
from .job import Job, SweepError

EXPERIMENTS = Path(__file__).resolve().parent.parent / "experiments"
MAX_BYTES = 1_000_000
MAX_RUNS = 100_000
LONG_DOTTED_KEY = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){{{MAX_DEPTH}}}""")
SHARED_KEYS = ("script", "envs", "seeds", "flags", "grid")  # at the top of the file, or in a variant
SET_BY_SWEEP = {"env-id": "`envs`", "seed": "`seeds`", "exp-name": "`label`", "run-dir": "the sweep's --out"}


@dataclass(frozen=True)
class Experiment:
    jobs: list[Job]
    slurm: dict[str, Any]


def find_experiment(path: Path) -> Path:
    """A bare name that is no file here is one of PlainRL's experiment files."""
    if path.is_file() or path.suffix or len(path.parts) != 1:
        return path
    ours = {file.stem: file for file in sorted(EXPERIMENTS.glob("*.toml"))}
    if path.name not in ours:
        raise SweepError(f"there is no such file{suggestion(path.name, ours)}; PlainRL's are {', '.join(ours)}")
    return ours[path.name]


def read_experiment(path: Path, out: Path) -> Experiment:
    top = read_toml(path)
    check_keys(top, [*SHARED_KEYS, "variants", "slurm"], "the top of the file")
    variants = top.get("variants")
    if not isinstance(variants, list) or not variants or not all(isinstance(v, dict) for v in variants):
        raise SweepError("the file needs at least one [[variants]] table (two brackets), with a label and a script")
    runs = sum(count_runs(top, variant) for variant in variants)
    if runs > MAX_RUNS:
        raise SweepError(f"the file asks for more than {MAX_RUNS:,} runs; use fewer seeds or a smaller grid")
    jobs: list[Job] = []
    labels: set[str] = set()
    for number, variant in enumerate(variants, 1):
        label = variant.get("label")
        where = f"variant {label!r}" if label else f"variant {number}"
        check_keys(variant, ["label", *SHARED_KEYS], where)
        if not isinstance(label, str) or not label.strip() or re.search(r"[\x00-\x1f]", label):
            raise SweepError(f'{where} needs a label of one line, such as label = "PPO"')
        if label in labels:
            raise SweepError(f"two variants have the label {label!r}; give each its own")
        labels.add(label)
        try:
            jobs += expand(label, top, variant, path.resolve().parent, out.resolve())
        except SweepError as error:
            raise SweepError(f"{where}: {error}") from None
    check_distinct(jobs)
    return Experiment(jobs, table(top, "slurm"))


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    if LONG_DOTTED_KEY.search(text):  # the parser's memory grows with the square of such a key's length
        raise SweepError(f"the file {TOO_DEEP}")
    try:
        top = tomllib.loads(text)
    except RecursionError:
        raise SweepError(f"the file {TOO_DEEP}") from None
    except ValueError as error:
        raise SweepError(f"the file is not valid TOML: {error}") from None
    if too_deep(top):
        raise SweepError(f"the file {TOO_DEEP}")
    return top


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise SweepError(f"the file is larger than {MAX_BYTES:,} bytes")
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise SweepError(f"cannot read the file: {error.strerror}") from None
    except UnicodeError:
        raise SweepError("the file is not UTF-8 text; save it as UTF-8") from None
    return re.sub(r"\r+\n?", "\n", text)


def check_keys(section: dict[str, Any], known: list[str], where: str) -> None:
    for key in section:
        if key not in known:
            raise SweepError(f"unknown key {key!r} in {where}{suggestion(key, known)}; known keys: {', '.join(known)}")


def table(section: dict[str, Any], key: str) -> dict[str, Any]:
    value = section.get(key, {})
    if not isinstance(value, dict):
        raise SweepError(f"`{key}` must be a table of `name = value` pairs, not {value!r}")
    return value


def count_runs(top: dict[str, Any], variant: dict[str, Any]) -> int:
    """Without making them. Mistakes are left for `expand` to name."""
    settings = top | variant
    try:
        _, grid = merge_flags(top, variant)
    except SweepError:
        return 0
    axes = [settings.get("envs"), settings.get("seeds"), *grid.values()]
    return math.prod(len(axis) for axis in axes if isinstance(axis, list))


def expand(label: str, top: dict[str, Any], variant: dict[str, Any], base: Path, out: Path) -> list[Job]:
    settings = top | variant
    script = find_script(settings.get("script"), base)
    envs = distinct_list(settings.get("envs"), str, 'envs = ["Pendulum-v1"]')
    seeds = distinct_list(settings.get("seeds"), int, "seeds = [1, 2, 3]")
    if min(seeds) < 0:
        raise SweepError(f"seeds cannot be negative, found {min(seeds)}")
    flags, grid = merge_flags(top, variant)
    jobs = []
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        parts = [label, *(f"{name}={spell(value)}" for name, value in point.items())]
        words = {name: flag_words(name, value) for name, value in (flags | point).items()}
        folder = out / ",".join(map(folder_name, parts))
        for env_id, seed in itertools.product(envs, seeds):
            run_dir = folder / folder_name(env_id) / f"seed-{seed}"
            jobs.append(Job(" ".join(parts), env_id, seed, script, words, run_dir))
    return jobs


def find_script(name: object, base: Path) -> Path:
    """A bare name is one of PlainRL's scripts. Anything else is a path, relative to the experiment file."""
    if not isinstance(name, str):
        raise SweepError('it needs a script, such as script = "sac" or script = "my_copy.py"')
    try:
        return scripts.find_script(name, base)
    except scripts.ScriptNotFound as error:
        raise SweepError(str(error)) from None


def distinct_list(value: Any, kind: type, example: str) -> list[Any]:
    if not isinstance(value, list) or not value or any(type(item) is not kind or item == "" for item in value):
        found = "" if value is None else f", not {value!r}"
        raise SweepError(f"it needs a list such as {example}{found}")
    for item, count in Counter(value).items():
        if count > 1:
            raise SweepError(f"{item!r} is listed twice in `{example.split()[0]}`")
    return value


def merge_flags(*levels: dict[str, Any]) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """Fixed flags and grid axes. What a later level says about a flag replaces what an earlier one said."""
    flags: dict[str, Any] = {"threads": 1}
    grid: dict[str, list[Any]] = {}
    for level in levels:
        seen = set()
        for key in ("flags", "grid"):
            for spelling, value in table(level, key).items():
                name = spelling.lstrip("-").replace("_", "-")
                if name in SET_BY_SWEEP:
                    raise SweepError(f"{spelling!r} cannot be in `{key}`; it is set by {SET_BY_SWEEP[name]}")
                if name in seen:
                    raise SweepError(f"the flag {name!r} is given twice")
                if key == "grid" and not (isinstance(value, list) and value):
                    raise SweepError(f"{spelling!r} in `grid` needs a list of values, not {value!r}")
                seen.add(name)
                flags.pop(name, None)
                grid.pop(name, None)
                if key == "grid":
                    grid[name] = value
                else:
                    flags[name] = value
    return flags, grid


def spell(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # TOML reads 1e6 as a float
    if isinstance(value, bool | dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def flag_words(name: str, value: object) -> list[str]:
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    if isinstance(value, list):
        return [f"--{name}", *map(spell, value)]
    return [f"--{name}={spell(value)}"]


def folder_name(text: str) -> str:
    """A name that any file system takes. If the text had to change, a hash keeps it apart from similar ones."""
    text = unicodedata.normalize("NFC", text)  # editors differ in how they store an accent
    name = re.sub(r"[^A-Za-z0-9_.=+-]+", "_", text)[:60].strip("_.-")
    return name if name == text else f"{name}_{hashlib.sha256(text.encode()).hexdigest()[:6]}"


def check_distinct(jobs: list[Job]) -> None:
    """Folders are compared without case, as macOS and Windows compare them."""
    seen: dict[object, Job] = {}
    for job in jobs:
        for key in (str(job.folder).lower(), (job.label, job.env_id, job.seed)):
            if seen.setdefault(key, job) is not job:
                raise SweepError(f"the runs '{seen[key]}' and '{job}' cannot be told apart; change a label or a grid")
