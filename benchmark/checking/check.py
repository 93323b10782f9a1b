"""Test a copy of a script: its equations, that it learns, respects time limits and resumes exactly.

Flags that are not listed here go to the script, as in: plainrl check my_copy.py --env-id my_env:Env --cost-limit 25.
The checks that need no known answer then use them. Lines that you added or changed, and that no check ran, are listed.

This RUNS THE FILE'S CODE, in a process of its own. The exit status is 0 if every check that applies was run and passed,
and 1 otherwise. Of an exercise, only the functions that were left empty are marked.
"""

import collections
import signal
import sys
import textwrap
from dataclasses import dataclass, field

import tyro

from ..core.console import say
from ..core.scripts import ScriptNotFound, find_script
from .results import FAILED, FLAGS, NOT_RUN, PASSED, Result
from .supervisor import check_script

LONGEST_TIMEOUT = 86_400


@dataclass
class Flags:
    script: tyro.conf.Positional[str]  # the path of a copy, or the name of one of PlainRL's scripts
    like: str | None = None  # the script that it is a copy of; by default its ALGORITHM line says
    timeout: float = 60  # seconds before a check counts as hung; one that learns gets five times as long
    skip: list[str] = field(default_factory=list)  # checks to leave out, such as an equation changed on purpose
    original: str | None = None  # the file that you copied, to tell your lines by; by default, any release's script


def show(result: Result) -> None:
    first, _, rest = result.detail.partition("\n")
    say(f"{result.status:<8} {result.name:<23} {first}".rstrip())
    if rest:
        say(textwrap.indent(rest, " " * 11))


def main(argv: list[str] | None = None) -> int:
    flags, words = tyro.cli(Flags, args=argv, description=__doc__, return_unknown_args=True)
    if not 0 < flags.timeout <= LONGEST_TIMEOUT:
        say(f"--timeout must be above 0 and at most {LONGEST_TIMEOUT:,}, not {flags.timeout}.", sys.stderr)
        return 2
    try:
        path = find_script(flags.script)
        original = str(find_script(flags.original)) if flags.original else None
    except ScriptNotFound as error:
        say(f"Cannot check it: {error}.", sys.stderr)
        return 2

    counts = collections.Counter[str]()
    try:
        for result in check_script(path, flags.like, flags.timeout, words=words, skip=flags.skip, original=original):
            show(result)
            counts[result.status] += 1
            if result.name == FLAGS and result.status != PASSED:
                return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    say(f"{path.name}: {counts[PASSED]} passed, {counts[FAILED]} failed, {counts[NOT_RUN]} could not be run.")
    return 1 if counts[FAILED] or counts[NOT_RUN] else 0
