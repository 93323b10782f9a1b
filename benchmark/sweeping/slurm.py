"""Submit jobs to Slurm as an array. Each task runs sweep_task.py, which finds its job in a saved plan."""

import dataclasses
import json
import os
import re
import secrets
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil

from ..core.console import say
from .file import check_keys
from .job import Job, SweepError

TASK = Path(__file__).resolve().parent.parent / "sweep_task.py"  # queued jobs hold this path, so it must not move
ARRAY_SIZE = 1000  # Slurm's default limit
GRACE = 120  # seconds before the time limit at which a run is told to checkpoint
# Each key of [slurm]: the form of its value, an example, and the sbatch option it becomes.
KEYS = {
    "partition": (r"\S+", '"gpu"', "--partition={}"),
    "time": (r"(\d+-)?\d+(:\d+){0,2}", '"4:00:00"', "--time={}"),
    "cpus": (r"[1-9]\d*", "4", "--cpus-per-task={}"),
    "gpus": (r"([\w.-]+:)?\d+", '1 or "a100:1"', "--gres=gpu:{}"),
    "memory": (r"\d+[KMGTkmgt][Bb]?", '"8G"', "--mem={}"),
    "nodes": (r"[1-9]\d{0,3}", "2", "--nodes={}"),
    "ranks-per-node": (r"[1-9]\d{0,3}", "4", "--ntasks-per-node={}"),
    "grace": (r"[1-9]\d{0,3}", "120 (seconds)", "--signal=B:USR1@{}"),
}


def sbatch_options(section: dict[str, Any]) -> list[str]:
    """Checks the file's [slurm] table, and translates it."""
    check_keys(section, [*KEYS, "options", "array-size"], "[slurm]")
    settings = {key: str(value) for key, value in ({"grace": GRACE} | section).items() if key in KEYS}
    for key, value in settings.items():
        form, example, _ = KEYS[key]
        if not re.fullmatch(form, value):
            raise SweepError(f"[slurm] needs something like {key} = {example}, not {value!r}")
    # Slurm may send the signal a minute early. A job that got it at once would be requeued for ever.
    least = int(settings["grace"]) + 120
    if "time" in settings and 0 < seconds(settings["time"]) < least:
        raise SweepError(f"[slurm] time must be at least {least} seconds, two minutes more than `grace`")
    extra = section.get("options", [])
    if not isinstance(extra, list) or not all(isinstance(word, str) and word.startswith("--") for word in extra):
        raise SweepError(f'[slurm] needs something like options = ["--account=lab"], not {extra!r}')
    if settings.get("gpus") == "0":
        del settings["gpus"]
    options = [KEYS[key][2].format(value) for key, value in settings.items()]
    if rank_count(section) > 1:
        options.append(f"--ntasks={rank_count(section)}")
    return options + extra


def rank_count(section: dict[str, Any]) -> int:
    """The processes of one run."""
    return int(section.get("nodes", 1)) * int(section.get("ranks-per-node", 1))


def check_ranks(jobs: list[Job], section: dict[str, Any]) -> None:
    """Copies of any other script would fight over one folder."""
    if rank_count(section) > 1:
        for script in dict.fromkeys(job.script for job in jobs):
            if b"DistributedRun" not in script.read_bytes():
                raise SweepError(f"[slurm] asks for several ranks, and {script.name} has one; use ppo_distributed")


def array_size(section: dict[str, Any]) -> int:
    """The most tasks in one array."""
    size = section.get("array-size", ARRAY_SIZE)
    if type(size) is not int or size < 1:
        raise SweepError(f"[slurm] needs something like array-size = 500, not {size!r}")
    return size


def seconds(limit: str) -> int:
    """Slurm reads M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    days, _, clock = limit.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def slurm(*command: str) -> str:
    env = dict(os.environ)
    if command[0] != "sbatch":  # SQUEUE_STATES and its like would hide jobs; SBATCH_ACCOUNT and its like are wanted
        env = {name: value for name, value in env.items() if not name.startswith(("SQUEUE_", "SCONTROL_"))}
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", env=env)
    except FileNotFoundError:
        raise SweepError(f"--slurm needs Slurm's `{command[0]}`, which is not on the PATH") from None
    if result.returncode:
        raise SweepError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout


def read_plan(path: Path) -> list[Job]:
    entries = json.loads(path.read_bytes())
    return [Job(**entry | {"script": Path(entry["script"]), "folder": Path(entry["folder"])}) for entry in entries]


def queued_folders(plans: Path) -> set[Path]:
    """The runs that an earlier command submitted and that are still waiting or running. A job is named for its plan."""
    user = psutil.Process().username()  # $USER and $LOGNAME may name someone else
    queue = slurm("squeue", "--noheader", "--all", "--array", f"--user={user}", "--format=%K %j")
    tasks = set(queue.splitlines())
    return {
        job.folder
        for plan in plans.glob("*.json")
        for index, job in enumerate(read_plan(plan))
        if f"{index} {plan.stem}" in tasks
    }


def sbatch_command(plan: Path, size: int, limit: int | None, options: list[str]) -> list[str]:
    task = [sys.executable, str(TASK), str(plan)]
    return [
        *("sbatch", "--parsable", "--requeue", "--nodes=1", "--ntasks=1", "--open-mode=append"),
        f"--output={str(plan.parent).replace('%', '%%')}/%A_%a.out",
        *options,
        f"--job-name={plan.stem}",
        f"--array=0-{size - 1}" + (f"%{limit}" if limit else ""),
        f"--wrap=exec {shlex.join(task)}",  # exec, so that Slurm's signals reach the task and not a shell
    ]


def submit(
    jobs: list[Job], out: Path, options: list[str], limit: int | None, dry_run: bool, size: int | None = None
) -> None:
    plans = out.resolve() / "slurm"
    if "\\" in str(plans):
        raise SweepError(f"Slurm cannot write its logs to a path with a backslash: {plans}")
    queued = set() if dry_run else queued_folders(plans)
    if queued:
        say(f"{len(queued)} already in Slurm's queue")
    jobs = [job for job in jobs if job.folder not in queued]
    size = size or ARRAY_SIZE
    for start in range(0, len(jobs), size):
        array = jobs[start : start + size]
        plan = plans / f"sweep-{secrets.token_hex(4)}.json"
        command = sbatch_command(plan, len(array), limit, options)
        if dry_run:
            say(shlex.join(command))
            for index, job in enumerate(array):
                say(f"# task {index}: {shlex.join(job.command)}")
            continue
        plans.mkdir(parents=True, exist_ok=True)
        plan.write_text(json.dumps([dataclasses.asdict(job) for job in array], default=str), encoding="utf-8")
        say(f"{len(array)} submitted as job array {send(command)}")


def send(command: list[str]) -> str:
    """Returns the array's id."""
    try:
        answer = slurm(*command)
    except SweepError as error:
        if "Invalid job array specification" in str(error):
            raise SweepError(f"{error}\nSet array-size in [slurm] to the cluster's MaxArraySize or less.") from None
        raise
    return answer.strip().partition(";")[0]
