"""Words that a user types, and commands that a tool prints for them to type."""

import difflib
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path


def suggestion(word: str, known: Iterable[str]) -> str:
    """To follow a complaint about a mistyped name. Empty if no known name is close."""
    names = list(known)
    word = word.lower()
    longer = [name for name in names if name.startswith(f"{word}_")]  # ppo, for ppo_atari and ppo_lstm
    close = longer if longer and word not in names else difflib.get_close_matches(word, names, n=1)
    return f" (did you mean {' or '.join(map(repr, close))}?)" if close else ""


def user_path(path: str | Path) -> Path:
    """A shell leaves the `~` of `--out=~/x` as it is."""
    return Path(os.path.expanduser(path))


def command_line(words: Sequence[str]) -> str:
    """Quoted for this system's shell: a POSIX one, or cmd.exe."""
    if sys.platform != "win32":
        return shlex.join(words)
    program = words[0]
    if re.search(r"[\s&()^]", program):
        program = f'"{program}"'
    return " ".join([program, *map(cmd_argument, words[1:])])


def cmd_argument(word: str) -> str:
    """First as a Windows program reads its arguments. Then a caret keeps cmd.exe from acting on a character."""
    quoted = subprocess.list2cmdline([word])
    special = r'["%^&|<>()]'
    if re.search(special, word):
        return re.sub(special, r"^\g<0>", quoted)
    return quoted
