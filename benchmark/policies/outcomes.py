"""The figures of played episodes besides their returns, such as a success rate."""

import statistics
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from .outputs import PlayError

DEFAULT_KEYS = ("success", "is_success")  # for a run that is older than --log-info


class Outcomes(gym.Wrapper):
    """Keeps the chosen keys of each episode's last `info`, and makes every reward a float."""

    def __init__(self, env: gym.Env, keys: Sequence[str]) -> None:
        super().__init__(env)
        self.keys = keys
        self.episodes: list[dict[str, Any]] = []

    def reset(self, **kwargs: Any) -> Any:
        self.episodes.append({})
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        # In every step, since an episode that is cut at its cap gives no sign that it has ended.
        self.episodes[-1] = {key: np.copy(info[key]) for key in info if self.wants(key)}
        return obs, one_number(reward, "The env's reward"), terminated, truncated, info

    def wants(self, key: Any) -> bool:
        return key in self.keys or str(key).startswith("return/")

    def means(self) -> dict[str, float]:
        """For each key, the mean over the episodes that ended with it."""
        means = {}
        for key in dict.fromkeys(key for episode in self.episodes for key in episode):
            values = [one_number(episode[key], f"info[{key!r}]") for episode in self.episodes if key in episode]
            means[key] = statistics.fmean(values)
        return means


def one_number(value: Any, name: str) -> float:
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise PlayError(f"{name} must be one number, not {str(value)[:80]}.")
    return float(array.item())
