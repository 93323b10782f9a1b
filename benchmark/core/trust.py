"""People share run folders as they share models. Unasked, no tool runs code that a stranger's folder names."""

import hashlib
import json
import os
import sys
from collections.abc import Collection, Sequence
from importlib.machinery import all_suffixes
from pathlib import Path
from typing import Any

from .releases import is_unedited
from .scripts import ours
from .words import command_line

RECORD = ".plainrl_trusted"  # in the home folder; a script adds a line as each run begins or resumes


class Untrusted(Exception):
    """As text, it has the remedy for `plainrl.load`."""

    def __init__(self, folder: Path, cause: str, is_edited: bool = False) -> None:
        super().__init__(f"{folder} is not known as a run of your own, and {cause}.")
        self.folder = folder
        self.is_edited = is_edited

    def advice(self, with_trust: str, with_script: str | None) -> str:
        lines = [self.args[0], "If you trust the folder to run code on this machine:", f"  {with_trust}"]
        if self.is_edited and with_script:
            lines += ["Or name a copy of the script that you have yourself:", f"  {with_script}"]
        return "\n".join(lines)

    def for_command(self, words: Sequence[str], takes_script: bool = True) -> str:
        with_script = command_line([*words, "--script", "my_copy.py"]) if takes_script else None
        return self.advice(command_line([*words, "--trust"]), with_script)

    def __str__(self) -> str:
        call = f"plainrl.load({str(self.folder)!r}"
        return self.advice(f"{call}, trust=True)", f"{call}, script='my_copy.py')")


def is_own(args: dict[str, Any], *scripts: Path) -> bool:
    """Whether the user has trained one of these scripts with these flags."""
    try:
        record = (Path.home() / RECORD).read_text(encoding="utf-8", errors="replace")
    except (OSError, RuntimeError):  # no run yet, or no home folder
        return False
    flags = json.dumps(args, sort_keys=True).encode()
    return any(hashlib.sha256(path.read_bytes() + flags).hexdigest() in record for path in scripts if path.is_file())


def script_to_run(folder: Path, config: dict[str, Any], trust: bool = False) -> Path:
    """The installed script, unless the folder's has been edited."""
    own_copy = folder / "script.py"
    installed = ours().get(str(config["algorithm"]))
    if installed and is_unedited(own_copy.read_bytes()):
        return installed
    if trust or is_own(config["args"], own_copy):
        return own_copy
    raise Untrusted(folder, "its script.py is an edited copy, or of a later release", is_edited=True)


def stray_modules(folder: Path) -> list[str]:
    """Those that came with the folder, if we are inside it: a script imports from the current folder."""
    if not Path.cwd().is_relative_to(folder.resolve()):
        return []
    files = [path for path in Path().rglob("*") if path.name.endswith(tuple(all_suffixes()))]
    return [str(path) for path in files if path != Path("script.py")]


def require_safe_flags(folder: Path, args: dict[str, Any], script: Path, given: Collection[str] = ()) -> None:
    """Raises Untrusted if the flags of a stranger's run name code. `given` are those that the user has set anew."""
    if is_own(args, script, folder / "script.py"):
        return
    from .named_code import unvetted_code  # only now, as it imports Gymnasium

    if names := unvetted_code({flag: value for flag, value in args.items() if flag not in given}):
        raise Untrusted(folder, f"its config.json names code to run: {', '.join(map(repr, names))}")
    if names := stray_modules(folder):
        raise Untrusted(folder, f"here in it, its own modules could be imported: {', '.join(map(repr, names[:3]))}")
    if os.getcwd() not in sys.path and not unvetted_code(args):
        sys.path.append(os.getcwd())  # or a script would put it first, where a file could stand in for a package
