"""Load the agent of a run folder, through the folder's own script."""

import copy
import gc
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ..core.configs import read_config
from ..core.scripts import load_script
from .outputs import PlayError


@dataclass
class Saved:
    args: Any  # the script's Args
    options: Any  # the script's Options
    weights: dict[str, Any]
    step: int


def folder_script(folder: Path) -> ModuleType:
    """Runs the top level of the folder's script.py, once the folder is known to hold a run."""
    if folder.suffix == ".pt":
        raise PlayError(f"Name the run's folder, {folder.parent}, and not a file in it. For best.pt, ask for the best.")
    for name in ("config.json", "script.py"):
        if not (folder / name).is_file():
            raise PlayError(f"{folder} is not a run folder: it has no {name}.")
    try:
        read_config(folder)
    except (OSError, ValueError) as error:
        raise PlayError(f"Cannot read the run in {folder}: {error}.") from error
    return load_script(folder / "script.py")


def read_saved(script: ModuleType, folder: Path, name: str = "checkpoint.pt") -> Saved:
    """Lets go of the file at once: on Windows, a run that is still training cannot replace a file that is mapped."""
    config = script.read_config(folder)
    mapped = script.load(folder / name)
    saved = Saved(config["args"], config["options"], copy.deepcopy(mapped["agent"]), mapped["step"])
    del mapped
    gc.collect()  # a cycle of references may still hold the tensors
    return saved


def build_agent(script: ModuleType, env: Any, args: Any, weights: dict[str, Any]) -> Any:
    agent = script.Agent(env, args)
    try:
        agent.load_state_dict(weights)
    except RuntimeError as error:
        raise PlayError("The saved policy does not fit this env and script.py. Check --env-kwargs.") from error
    return agent
