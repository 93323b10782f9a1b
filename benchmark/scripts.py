"""Import an algorithm script from any path: ours, a user's copy, or a run folder's script.py."""

import hashlib
import sys
from pathlib import Path
from types import ModuleType


def load_script(path: Path) -> ModuleType:
    """Runs the file's top level and returns it as a module. Leaves no __pycache__ beside it."""
    path = path.resolve()
    module = ModuleType("plainrl_script_" + hashlib.sha256(bytes(path)).hexdigest()[:12])
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and pickle look the module up by name
    exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    return module
