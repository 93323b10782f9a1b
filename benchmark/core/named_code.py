"""The code that a run's flags name. Gymnasium's envs and wrappers, and ours, are safe whoever chose their keywords.

Having a module is not enough to make it so: `--env-id os:system` runs the command in its --env-kwargs.
"""

import contextlib
import importlib
import importlib.util
import json
import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import gymnasium as gym

from .envs import ENV_PACKAGES, look_in_current_folder
from .scripts import PARENT, ours

PACKAGES = ("gymnasium", "ale_py", *ENV_PACKAGES)
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUR_ENVS = re.compile(r"(plainrl\.)?benchmark\.(wrappers|minatar_games|board_games|checking\.envs(\.\w+)?)|tests\.envs")
PETTINGZOO_GAME = re.compile(r"pettingzoo\.classic\.[a-z_]+_v\d+(:env)?")


def is_in_current_folder(top: str) -> bool:
    """Then a script would put that folder on the import path. A downloaded archive may have been unpacked in it."""
    here = PathFinder.find_spec(top, [os.getcwd()])
    if here is None or here.has_location:
        return here is not None
    installed = importlib.util.find_spec(top)  # a mere folder gives way to an installed package
    return installed is None or installed.origin is None


def is_module(top: str) -> bool:
    if not top.isidentifier():
        return False
    return top in sys.modules or is_in_current_folder(top) or importlib.util.find_spec(top) is not None


def is_vetted(name: str) -> bool:
    """For module:name. It imports only a module that is known."""
    module_name, _, attribute = name.partition(":")
    top, _, rest = module_name.partition(".")
    is_ours = OUR_ENVS.fullmatch(module_name) or (top in ("plainrl", "algos") and rest in ours())
    if not (is_ours or top in PACKAGES) or not re.fullmatch(r"[a-z]\w*(\.[a-z]\w*)*:[\w/-]+", name):
        return False
    if Path.cwd() == PARENT and is_ours:  # our own checkout
        look_in_current_folder()
    elif is_in_current_folder(top):
        return False
    if not attribute.isidentifier():  # an id, which the package registers
        return bool(is_ours) or not rest
    try:
        found = getattr(importlib.import_module(module_name), attribute)
    except (ImportError, AttributeError):  # then nothing can be called, and making the env will say why
        return True
    if OUR_ENVS.fullmatch(module_name) and getattr(found, "__module__", "") == module_name:
        return True
    return attribute == "parallel_env" or (isinstance(found, type) and issubclass(found, gym.Env))


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def modules_in(value: Any) -> Iterator[str]:
    """Words that begin with a module's name. Some envs import what a keyword names."""
    for text in texts_in(value):
        for word in re.split(r"[\s,]+", text):
            if (found := re.match(r"(\w+)[.:]\w", word)) and is_module(found[1]) and not is_vetted(word):
                yield word


def in_env_id(env_id: Any) -> Iterator[str]:
    for name in map(str.strip, str(env_id).split(",")):
        if PETTINGZOO_GAME.fullmatch(name) and not is_in_current_folder("pettingzoo"):
            continue
        if (":" in name and not is_vetted(name)) or (":" not in name and is_module(name.partition(".")[0])):
            yield name


def in_opponent(name: Any) -> Iterator[str]:
    """Only a name with a colon or a dot is ever imported. A folder is read as weights alone."""
    if re.search(r"[.:]", str(name)):
        yield str(name)


def in_wrappers(words: Any) -> Iterator[str]:
    for word in words if isinstance(words, list) else [words]:
        name, brace, rest = (word if isinstance(word, str) else json.dumps(word)).partition("{")
        if name.strip() and not is_vetted(name.strip(" :=")):
            yield name
        with contextlib.suppress(ValueError, RecursionError):  # the script will refuse such keywords
            yield from modules_in(json.loads(brace + rest))


def in_datasets(names: Any) -> Iterator[str]:
    """Where a data set does not state its spaces, Minari makes the env that it names, to learn them."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets"))
    for name in filter(None, map(str.strip, str(names).split(","))):
        for folder in (Path(name), Path(name, "data"), root / name / "data"):
            with contextlib.suppress(OSError, ValueError, RecursionError, AttributeError):  # nor can Minari read it
                metadata = json.loads(Path(os.path.expanduser(folder), "metadata.json").read_bytes())
                if not (metadata.get("observation_space") and metadata.get("action_space")):
                    yield f"the env of the data set {name}"


def in_reward(names: Any) -> Iterator[str]:
    """GRPO calls each on text that the run's model writes. Only its own and those of our tasks are known."""
    for name in map(str.strip, str(names).split(",")):
        module_name, _, _ = name.partition(":")
        is_ours = OUR_ENVS.fullmatch(module_name) and is_vetted(name)
        if name not in ("", "exact_match") and not is_ours:
            yield name


def in_model(name: Any) -> Iterator[str]:
    """Loading a model or an adapter fetches it from the network, or reads a folder that the stranger has chosen."""
    if name != DEFAULT_MODEL:
        yield f"the model {name}"


def in_data(value: Any) -> Iterator[str]:
    """For text that a script only compares or parses, or opens as a file of weights."""
    yield from ()


def in_unknown_flag(value: Any) -> Iterator[str]:
    """A copy may do anything with a flag of its own, so only numbers and single words are harmless."""
    return (text for text in texts_in(value) if not re.fullmatch(r"[\w-]*", text) or is_module(text))


FINDERS = {  # every flag of our scripts that takes text; a test holds that
    "env_id": in_env_id,
    "env_kwargs": modules_in,
    "env_wrappers": in_wrappers,
    "train_wrappers": in_wrappers,
    "dataset": in_datasets,
    "eval_prompts": in_env_id,
    "opponent": in_opponent,
    "reward": in_reward,
    "model": in_model,
    "activation": in_data,
    "average": in_data,
    "chat_template_kwargs": in_data,
    "cost_key": in_data,
    "extra_reward": in_data,
    "init_from": in_data,
    "machine": in_data,
    "noise": in_data,
    "random_groups": in_data,
    "teachers": in_data,
}


def unvetted_code(flags: dict[str, Any]) -> list[str]:
    """What would be imported, called or fetched, other than the envs and wrappers that are known."""
    names: list[str] = []
    for flag, value in flags.items():
        finder = FINDERS.get(flag, in_unknown_flag)
        names += finder(value)
    return names
