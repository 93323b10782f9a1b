"""Test the scripts on this machine's accelerator, and print a table that you can send us.

Every script trains briefly, is stopped and resumed, and moves to the CPU. Six also learn a small task, and are timed.
"""

import sys
import time
from dataclasses import dataclass
from typing import Any

import tyro

from ..core.console import say
from ..core.scripts import ours
from ..core.words import suggestion

IN_DEPTH = ("sac", "ppo_distributed", "dqn_atari", "ppo_atari", "dqn", "ppo_continuous")
COLUMNS = ("Script", "Resumes", "Learns", "Steps/s on the CPU", "Steps/s on the device", "With --compile")


@dataclass
class Flags:
    scripts: tyro.conf.Positional[tuple[str, ...]] = ()  # test only these, each in depth
    device: str = "auto"  # auto takes any accelerator that torch finds; or cuda, cuda:1, mps, cpu
    minutes: float = 9.0  # what is left after this long is marked as not run
    compile: bool = True  # also time torch.compile


def mistake(flags: Flags) -> str | None:
    for name in flags.scripts:
        if name not in ours():
            return f"There is no script {name!r}{suggestion(name, ours())}."
    return None if flags.minutes > 0 else "--minutes must be above 0."


def fill_in(rows: dict[str, dict[str, str]], trials: Any, flags: Flags) -> None:
    """Column by column, so that a slow machine loses the compiler's figures before anything else."""
    in_depth = flags.scripts or IN_DEPTH
    plan = {
        "Resumes": (trials.resumes, rows),
        "Learns": (trials.learns, in_depth),
        "Steps/s on the device": (trials.speed, in_depth),
        "Steps/s on the CPU": (trials.cpu_speed, in_depth),
        "With --compile": (trials.compiled_speed, in_depth[:3] if flags.compile else ()),
    }
    for column, (trial, names) in plan.items():
        for name in names:
            rows[name][column] = trials.attempt(trial, name)
            say(f"{name}: {column}: {rows[name][column]}", sys.stderr)


def main(argv: list[str] | None = None) -> int:
    flags = tyro.cli(Flags, args=argv, description=__doc__)
    if message := mistake(flags):
        say(message, sys.stderr)
        return 2
    from .devices import FAILED, Trials, describe, find_device
    from .verdicts import CannotRun

    try:
        device = find_device(flags.device)
    except CannotRun as error:
        say(str(error), sys.stderr)
        return 2
    rows = {name: {"Script": name} for name in flags.scripts or ours()}
    fill_in(rows, Trials(device, time.monotonic() + 60 * flags.minutes), flags)
    say(f"{describe(device)}\n\n| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for row in rows.values():
        say(f"| {' | '.join(row.get(column, '') for column in COLUMNS)} |")
    return int(any(cell.startswith(FAILED) for row in rows.values() for cell in row.values()))
