"""The few flags that the command must know before the script has parsed them."""

import itertools
from pathlib import Path
from typing import Any

from ..core.configs import read_config

SWITCHES = ("compile", "track")


def given_flags(argv: list[str]) -> dict[str, Any]:
    """Each flag's first value, by its name in Python. Whether they are right is for the script to say."""
    flags: dict[str, Any] = {}
    for word, following in itertools.pairwise([*argv, ""]):
        if not word.startswith("--"):
            continue
        flag, equals, value = word[2:].partition("=")
        name = flag.replace("-", "_")
        if name.removeprefix("no_") in SWITCHES:
            flags[name.removeprefix("no_")] = name in SWITCHES
        else:
            flags[name] = value if equals else following
    return flags


def saved_config(folder: Path | None) -> dict[str, Any]:
    """What a resumed run takes from its folder. Empty if there is no run yet."""
    return read_config(folder) if folder and (folder / "config.json").exists() else {}
