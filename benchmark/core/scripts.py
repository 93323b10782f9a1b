"""Find an algorithm script, and import it from any path: ours, a user's copy, or a run folder's script.py."""

import functools
import hashlib
import re
import sys
from pathlib import Path
from types import ModuleType

from .words import suggestion, user_path

PARENT = Path(__file__).resolve().parents[2]
ALGOS = PARENT / "algos" if (PARENT / "algos").is_dir() else PARENT  # in a checkout, or installed
DIVIDER = re.compile(r"^# =+ The algorithm ends here.*\n", re.M)


class ScriptNotFound(ValueError):
    """The message names what was asked for, and what there is."""


def ours() -> dict[str, Path]:
    """PlainRL's scripts by name, in alphabetical order."""
    return {path.stem: path for path in sorted(ALGOS.glob("[a-z]*.py"))}


def find_script(name_or_path: str | Path, base: Path = Path()) -> Path:
    """A bare name is one of PlainRL's scripts. Anything else is a path, relative to `base`. The result is absolute."""
    name = str(name_or_path)
    scripts = ours()
    if name in scripts:
        return scripts[name]
    path = (base / user_path(name)).resolve()
    if not path.is_file():
        hint = suggestion(name, scripts)
        raise ScriptNotFound(f"there is no script {path}{hint}; PlainRL's are {', '.join(scripts)}")
    return path


def summary(path: Path) -> str:
    """The first line of a script's docstring. Importing the script, or even parsing it, would be slow."""
    docstring = re.search(r'^r?"""\s*(.*?)(?:""")?$', path.read_text(encoding="utf-8"), re.M)
    return docstring[1] if docstring else ""


def load_script(path: Path) -> ModuleType:
    """Runs the file's top level and returns it as a module. Leaves no __pycache__ beside it."""
    path = path.resolve()
    module = ModuleType("plainrl_script_" + hashlib.sha256(bytes(path)).hexdigest()[:12])
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and pickle look the module up by name
    sys.path.insert(0, str(path.parent))  # as when it is run: a copy may import its neighbours
    try:
        exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    finally:
        sys.path.remove(str(path.parent))
    return module


@functools.cache
def our_script(name: str) -> ModuleType:
    """Loaded once. Whoever changes a module must load one of their own."""
    return load_script(find_script(name))
