"""A user's env and wrappers, from the words that name them. Unlike a script, this tells each mistake by its name."""

import importlib
import inspect
import json
import os
import pkgutil
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from .configs import parse_object
from .words import suggestion

ENV_PACKAGES = ("minigrid", "magent2", "mpe2", "pettingzoo", "lbforaging", "highway_env", "gymnasium_robotics")
NEW_API = (
    "Write `def reset(self, *, seed=None, options=None)`, call `super().reset(seed=seed)` in it, and return "
    "`obs, info`.\nFrom step, return `obs, reward, terminated, truncated, info`. An env of the old gym package that "
    "you cannot edit goes into shimmy.GymV21CompatibilityV0 (pip install shimmy)."
)
ID_HINT = "Check --env-id and --env-kwargs. An env from another package is written package:id."
Wrappers = list[tuple[Callable, dict[str, Any]]]


class EnvMistake(Exception):
    """The message names the cause, and the remedy."""


def look_in_current_folder() -> None:
    """Lets `my_module:name` be found there, as a script's command line does."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())


def import_module(name: str) -> ModuleType:
    absent = f"No module named '{name}'. Install it, or start in its folder. Write my_module:name, without .py."
    if not name or name.startswith(".") or name.endswith(".py"):
        raise EnvMistake(absent)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name in ENV_PACKAGES:
            raise EnvMistake(f"This env needs a package: pip install {error.name}") from error
        if f"{name}.".startswith(f"{error.name}."):
            raise EnvMistake(absent_submodule(str(error.name)) or absent) from error
        raise  # the module is there, and one of its own imports failed


def absent_submodule(name: str) -> str | None:
    """If its package is there, nothing needs installing: the name is mistyped, or is that of another version."""
    package, _, child = name.rpartition(".")
    folders = getattr(sys.modules.get(package), "__path__", None)
    if folders is None:
        return None
    known = [module.name for module in pkgutil.iter_modules(folders)]
    return f"The package {package} has no module {child}{suggestion(child, known)}."


def find_callable(name: str) -> Callable:
    module_name, _, path = name.partition(":")
    if not path:
        raise EnvMistake(f"{name} must be written module:name, such as gymnasium.wrappers:TimeAwareObservation.")
    found: Any = import_module(module_name)
    hint = suggestion(path, dir(found))
    for attribute in path.split("."):
        found = getattr(found, attribute, None)
    if not callable(found):
        raise EnvMistake(f"{module_name} has no class or function {path}{hint}.")
    return found


def find_env(env_id: str) -> str | EnvSpec:
    """What `gym.make` takes: a registered id as it is, and a class or a function in a spec of its own."""
    if ":" not in env_id:
        return env_id
    module_name, name = env_id.split(":", 1)
    module = import_module(module_name)
    namesakes = [spec for spec in gym.registry.values() if spec.name == name]
    registered = any(not str(spec.entry_point).startswith("gymnasium.") for spec in namesakes)  # not Gymnasium's Taxi
    is_attribute = hasattr(module, name) or not namesakes
    if not registered and is_attribute and name.replace(".", "").isidentifier():
        return EnvSpec("Unregistered", find_callable(env_id))
    return env_id


def find_wrappers(words: Sequence[Any]) -> Wrappers:
    """Each wrapper with its keywords. They are a JSON object after its name, in the same word or the next."""
    wrappers: Wrappers = []
    for word in words:
        text = word if isinstance(word, str) else json.dumps(word)
        name, brace, rest = text.partition("{")
        if "=" in name.strip(" :="):
            raise EnvMistake(f"""A wrapper's keywords are JSON, as in '{{"size": 2}}', not {name}.""")
        if name.strip():
            wrappers.append((find_callable(name.strip(" :=")), {}))
        if brace and not wrappers:
            raise EnvMistake(f"The keywords {text} must follow the name of a wrapper.")
        if brace:
            try:
                wrappers[-1][1].update(parse_object(brace + rest, text[:200]))
            except ValueError as error:
                raise EnvMistake(f"A wrapper's keywords must be a JSON object, and {error}.") from error
    for wrapper, keywords in wrappers:
        try:
            inspect.signature(wrapper).bind("env", **keywords)
        except TypeError as error:
            raise EnvMistake(f"Cannot apply {name_of(wrapper)}: {error}. Its keywords follow it, as JSON.") from error
    return wrappers


def name_of(maker: Callable) -> str:
    return f"{maker.__module__}:{getattr(maker, '__qualname__', '<unnamed>')}"


def making_mistake(env_id: str, keywords: dict[str, Any], error: BaseException) -> str | None:
    """Tells a mistyped flag from a fault in the env, for an error of `gym.make`."""
    if re.search("must inherit from the gymnasium.Env.*pettingzoo", str(error)):
        return f"{env_id} is a PettingZoo env. `plainrl check-env {env_id}` names the scripts that take it."
    if re.search("Gym is incompatible|must inherit from the gymnasium.Env", str(error)):
        return f"{env_id} does not give a gymnasium.Env.\n{NEW_API}"
    signs = ["Malformed environment ID", *(f"keyword argument '{key}'" for key in keywords)]
    lacks_argument = re.match(r"\S+\(\) missing \d+ required .*environment creator", str(error))
    is_unknown = isinstance(error, gym.error.UnregisteredEnv | gym.error.DeprecatedEnv)
    if isinstance(error, gym.error.DependencyNotInstalled):
        return f"Cannot make {env_id}: {error}"
    if lacks_argument and "'num_envs'" in str(error):
        return f"{env_id} is a vectorised env, since it takes num_envs.\nTry ppo_distributed.py or flash_sac.py."
    if is_unknown or lacks_argument or any(sign in str(error) for sign in signs):
        return f"Cannot make {env_id}: {error}\n{ID_HINT}"
    return None


def wrap(env: gym.Env, wrappers: Wrappers) -> gym.Env:
    for wrapper, keywords in wrappers:
        try:
            env = wrapper(env, **keywords)
        except Exception as error:
            if not wrapper.__module__.startswith(("gymnasium.", "plainrl.", "benchmark.")):
                raise  # it is the user's own, so its traceback helps
            raise EnvMistake(f"Cannot apply {name_of(wrapper)}: {error}") from error
        if not hasattr(env, "step"):
            raise EnvMistake(f"The wrapper {name_of(wrapper)} must return an env, not {env!r}.")
    return env


def make_user_env(env_id: str, keywords: dict[str, Any], wrapper_words: Sequence[Any] = ()) -> gym.Env:
    """The env in its wrappers, before any script prepares its observations."""
    warnings.filterwarnings("ignore", ".*is out of date")  # published scores are on the older versions
    wrappers = find_wrappers(wrapper_words)
    found = find_env(env_id)
    try:
        env = gym.make(found, **keywords)
    except Exception as error:
        if mistake := making_mistake(env_id, keywords, error):
            raise EnvMistake(mistake) from error
        raise
    return wrap(env, wrappers)
