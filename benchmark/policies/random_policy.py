"""A policy that acts at random, for a baseline or a data set. It needs an env, and no training."""

import copy
import random
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym

from ..core.scripts import ScriptNotFound, find_script, load_script
from .outputs import PlayError
from .policy import Saved, folder_script

FLAT_SCRIPT = "ppo_discrete"  # its `make_env` is that of every script whose observations are vectors


class RandomPolicy:
    """Samples the action space: uniformly, unless it is unbounded."""

    def __init__(self, space: gym.Space, seed: int) -> None:
        self.space = copy.deepcopy(space)  # the env may draw from its own
        self.space.seed(seed)

    def act(self, obs: Any) -> Any:
        return self.space.sample()


class RandomLegalPolicy:
    """For ppo_masked.py, whose observations begin with the mask. Every legal action is as likely."""

    def __init__(self, script: ModuleType, space: gym.Space) -> None:
        self.script = script
        self.policy = script.Categorical(space)

    def act(self, obs: Any) -> Any:
        legal = self.script.torch.as_tensor(obs[: self.policy.size]).bool()
        logits = self.script.mask_logits(self.script.torch.zeros(self.policy.size), legal)
        return self.policy.to_env(self.policy.sample(logits).numpy())


class Careless:
    """An agent that now and then acts at random. It draws from `random`, which evaluation seeds."""

    def __init__(self, agent: Any, at_random: RandomPolicy | RandomLegalPolicy, epsilon: float) -> None:
        self.agent = agent
        self.at_random = at_random
        self.epsilon = epsilon

    def reset(self) -> None:
        if hasattr(self.agent, "reset"):
            self.agent.reset()

    def act(self, obs: Any) -> Any:
        action = self.agent.act(obs)  # in every step, as it may have a memory
        return self.at_random.act(obs) if random.random() < self.epsilon else action


def random_policy(script: ModuleType, space: gym.Space, seed: int) -> RandomPolicy | RandomLegalPolicy:
    if hasattr(script, "mask_logits"):
        return RandomLegalPolicy(script, space)  # it draws from torch, which evaluation seeds
    return RandomPolicy(space, script.stream_seed(seed, "random actions"))


def script_for_env(source: Path | None) -> ModuleType:
    """The script that makes the env: a run's, one that is named, or else one that flattens the observations."""
    if source and source.is_dir():
        return folder_script(source)
    try:
        return load_script(find_script(source or FLAT_SCRIPT))
    except ScriptNotFound as error:
        raise PlayError(f"{source} is not a run folder, and {error}.") from error


def untrained(script: ModuleType, source: Path | None, env_id: str | None, env_wrappers: tuple[str, ...]) -> Saved:
    """The settings of the run, or the script's defaults with this env. No checkpoint is read."""
    if source and source.is_dir():
        config = script.read_config(source)
        return Saved(config["args"], config["options"], {}, 0)
    args = script.Args()
    args.env_id = env_id or args.env_id
    args.env_wrappers = list(env_wrappers) or args.env_wrappers
    return Saved(args, script.Options(), {}, 0)
