"""Open a run folder: its script, its flags and its agent."""

import copy
import dataclasses
import gc
import re
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ..core.checkpoints import read_checkpoint
from ..core.configs import ADDED_FLAGS, read_config
from ..core.envs import look_in_current_folder
from ..core.scripts import ScriptNotFound, find_script, load_script
from ..core.trust import require_safe_flags, script_to_run
from .outputs import PlayError

SHORT_CAP = 10_000  # the default of earlier scripts


@dataclass
class Setup:
    """What makes an env and an agent."""

    script: ModuleType
    args: Any  # the script's Args
    options: Any  # the script's Options


@dataclass
class Saved:
    weights: dict[str, Any]
    step: int


def folder_config(folder: Path) -> dict[str, Any]:
    if folder.suffix == ".pt":
        raise PlayError(f"Name the run's folder, {folder.parent}, and not a file in it. For best.pt, ask for the best.")
    for name in ("config.json", "script.py"):
        if not (folder / name).is_file():
            raise PlayError(f"{folder} is not a run folder: it has no {name}.")
    try:
        return {"algorithm": "", "args": {}, "options": {}} | read_config(folder)
    except (OSError, ValueError) as error:
        raise PlayError(f"Cannot read the run in {folder}: {error}.") from error


def open_run(folder: Path, script_name: str | Path | None = None, trust: bool = False) -> Setup:
    """Raises Untrusted, before any of the folder's code runs, if it holds or names any that may be a stranger's."""
    config = folder_config(folder)
    if config["algorithm"] == "grpo":
        remedy = f"Once the run has ended, open {folder / 'model'} with transformers' from_pretrained."
        raise PlayError(f"{folder} holds a language model, which has no env to act in.\n{remedy}")
    try:
        path = find_script(script_name) if script_name else script_to_run(folder, config, trust)
    except ScriptNotFound as error:
        raise PlayError(f"Cannot open {folder}: {error}.") from error
    if not trust:
        require_safe_flags(folder, config["args"], path)
    look_in_current_folder()
    script = load_script(path)
    if getattr(script, "ALGORITHM", None) != config["algorithm"]:
        raise PlayError(f"{folder} is not a run of {path.name}, but of {config['algorithm']}.")
    known = {field.name for field in dataclasses.fields(script.Args)}
    added = {name: value for name, value in ADDED_FLAGS.get(script.ALGORITHM, {}).items() if name in known}
    added |= {field.name: field.metadata["was"] for field in dataclasses.fields(script.Args) if "was" in field.metadata}
    try:
        setup = Setup(script, script.Args(**added | config["args"]), script.Options(**config["options"]))
    except (TypeError, script.RunError) as error:
        raise PlayError(f"The flags of {folder} do not fit {path}: {error}") from error
    if setup.options.eval_max_steps == SHORT_CAP and had_short_cap(folder):
        setup.options.eval_max_steps = 0
    return setup


def had_short_cap(folder: Path) -> bool:
    """Whether the run began with that default, so that the value is no choice of the user's."""
    return bool(re.search(rb"\beval_max_steps: [^=\n]+= 10_000\b", (folder / "script.py").read_bytes()))


def read_saved(path: Path) -> Saved:
    """Lets go of the file at once: on Windows, a run that is still training cannot replace a file that is mapped."""
    try:
        mapped = read_checkpoint(path, mapped=True)
        saved = Saved(copy.deepcopy(mapped["agent"]), mapped["step"])
    except (ValueError, LookupError, TypeError) as error:
        raise PlayError(f"{path} is missing or damaged.") from error
    del mapped
    gc.collect()  # a cycle of references may still hold the tensors
    return saved


def build_agent(setup: Setup, env: Any, saved: Saved) -> Any:
    agent = setup.script.Agent(env, setup.args)
    try:
        agent.load_state_dict(saved.weights)
    except RuntimeError as error:
        raise PlayError("The saved policy does not fit this env and script. Check --env-kwargs.") from error
    return agent
