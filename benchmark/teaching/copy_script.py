"""Write a copy of a script to edit. It imports nothing from PlainRL, and never replaces a file."""

import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from ..core.console import say
from ..core.scripts import find_script
from ..core.words import command_line, user_path


@dataclass
class Flags:
    script: tyro.conf.Positional[str]  # the name of one of PlainRL's scripts, or the path of a copy
    file: tyro.conf.Positional[Path]  # the new file, such as my_sac.py
    exercise: bool = False  # with its equations left for you to write; plainrl check marks them
    bug: int | None = None  # with this one of its numbered mistakes planted, for you to find


def copy_script(source: Path, target: Path, exercise: bool = False, bug: int | None = None) -> None:
    """Raises ValueError or OSError, and then leaves no file behind."""
    if target.suffix != ".py":
        raise ValueError(f"name a new file that ends in .py, such as my_{source.stem}.py, not {target}")
    if target.stem in sys.stdlib_module_names:
        raise ValueError(f"{target.name} would hide Python's own module {target.stem}; choose another name")
    content = source.read_bytes()
    if exercise and bug is not None:
        raise ValueError("choose one of --exercise and --bug")
    if exercise:
        from .exercise import exercise_edition

        content = exercise_edition(source).encode()
    elif bug is not None:
        from .bugs import bug_edition

        content = bug_edition(source, bug).encode()
    try:
        target.touch(exist_ok=False)
    except FileExistsError:
        raise ValueError(f"{target} exists already; choose another name") from None
    except FileNotFoundError:
        raise ValueError(f"there is no folder {target.parent}") from None
    try:
        target.write_bytes(content)
    except OSError:
        target.unlink()
        raise


def main(argv: list[str] | None = None) -> int:
    flags = tyro.cli(Flags, args=argv, description=__doc__, config=(tyro.conf.FlagCreatePairsOff,))
    target = user_path(flags.file)
    try:
        copy_script(find_script(flags.script), target, flags.exercise, flags.bug)
    except (ValueError, OSError) as error:
        say(f"error: {error}", sys.stderr)
        return 2
    if flags.exercise:
        say(f"Wrote {target}. Fill in each function that raises NotImplementedError, then:")
        say(command_line(["plainrl", "check", str(target)]))
        return 0
    say(f"Wrote {target}. To see its flags:\n{command_line(['plainrl', str(target), '--help'])}")
    return 0
