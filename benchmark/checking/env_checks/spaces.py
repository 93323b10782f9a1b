"""Take an observation, or its space, apart."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium.spaces import Box, Dict, MultiBinary, Tuple


def leaves(space: gym.Space, name: str = "obs") -> Iterator[tuple[str, gym.Space]]:
    """Each part that is no Dict or Tuple, with a name such as obs['camera']."""
    if isinstance(space, Dict | Tuple):
        for key in keys(space):
            yield from leaves(space[key], f"{name}[{key!r}]")
    else:
        yield name, space


def leaf_values(space: gym.Space, obs: Any) -> Iterator[Any]:
    """In the order of `leaves`."""
    if isinstance(space, Dict | Tuple):
        for key in keys(space):
            yield from leaf_values(space[key], obs[key])
    else:
        yield obs


def keys(space: Dict | Tuple) -> list[Any]:
    return list(space.keys() if isinstance(space, Dict) else range(len(space)))


def is_image(space: gym.Space) -> bool:
    """A small table of floats, such as a row for each car on a road, is better seen as a vector."""
    if not isinstance(space, Box | MultiBinary) or len(space.shape) < 2:
        return False
    is_float = isinstance(space, Box) and space.low.dtype.kind == "f"
    return len(space.shape) > 2 or not is_float or min(space.shape) >= 16


def is_numeric(space: gym.Space) -> bool:
    """Whether a network can take it."""
    try:
        return isinstance(gym.spaces.flatten_space(space), Box)
    except NotImplementedError:  # a space of the env's own
        return False
