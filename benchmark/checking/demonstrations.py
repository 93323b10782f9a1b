"""Small data sets for the scripts that learn from demonstrations. They go to the folder MINARI_DATASETS_PATH."""

import dataclasses
import hashlib
import importlib.util
import os
from pathlib import Path
from typing import Any

from ..policies.outputs import Demonstrations
from .verdicts import CannotRun


def record_demonstrations(module: Any, args: Any, episodes: int = 2, max_steps: int = 20) -> str:
    """The data set's id. The player is the env's own `expert(obs)` if it has one, and otherwise plays at random."""
    if not all(map(importlib.util.find_spec, ["minari", "h5py"])):
        raise CannotRun("demonstrations need a package: pip install 'minari[hdf5]'")
    env_kwargs = {key: value for key, value in args.env_kwargs.items() if key != "fault"}
    name = "d" + hashlib.sha256(repr((args.env_id, env_kwargs, episodes)).encode()).hexdigest()[:12] + "-v0"
    if Path(os.environ["MINARI_DATASETS_PATH"], name).exists():
        return name
    env = Demonstrations(module.make_env(dataclasses.replace(args, env_kwargs=env_kwargs)), name)
    env.action_space.seed(0)
    player = getattr(env.unwrapped, "expert", lambda _: env.action_space.sample())
    for episode in range(episodes):
        obs, _ = env.reset(seed=episode)
        for _step in range(max_steps):
            obs, _, terminated, truncated, _ = env.step(player(obs))
            if terminated or truncated:
                break
    env.save()
    return name
