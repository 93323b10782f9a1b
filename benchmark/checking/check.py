"""Test a copy of a script: its equations, that it learns, respects time limits and resumes exactly.

This RUNS THE FILE'S CODE, in a process of its own. The exit status is 0 if every check that applies was run and passed,
and 1 otherwise. Of an exercise, only the functions that were left empty are marked.
"""

import collections
import signal
import sys
from dataclasses import dataclass

import tyro

from ..core.scripts import ScriptNotFound, find_script
from .results import FAILED, NOT_RUN, PASSED
from .supervisor import check_script

LONGEST_TIMEOUT = 86_400


@dataclass
class Flags:
    script: tyro.conf.Positional[str]  # the path of a copy, or the name of one of PlainRL's scripts
    like: str | None = None  # the script that it is a copy of; by default its ALGORITHM line says
    timeout: float = 60  # seconds before a check counts as hung; one that learns gets five times as long


def main(argv: list[str] | None = None) -> int:
    flags = tyro.cli(Flags, args=argv, description=__doc__)
    if not 0 < flags.timeout <= LONGEST_TIMEOUT:
        print(f"--timeout must be above 0 and at most {LONGEST_TIMEOUT:,}, not {flags.timeout}.", file=sys.stderr)
        return 2
    try:
        path = find_script(flags.script)
    except ScriptNotFound as error:
        print(f"Cannot check it: {error}.", file=sys.stderr)
        return 2

    counts = collections.Counter[str]()
    try:
        for result in check_script(path, flags.like, flags.timeout):
            print(f"{result.status:<8} {result.name:<23} {result.detail}".rstrip(), flush=True)
            counts[result.status] += 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    print(f"{path.name}: {counts[PASSED]} passed, {counts[FAILED]} failed, {counts[NOT_RUN]} could not be run.")
    return 1 if counts[FAILED] or counts[NOT_RUN] else 0
