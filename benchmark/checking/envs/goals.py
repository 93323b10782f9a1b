"""Envs with Gymnasium's goal interface."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from .probe import Probe


class Reach(gym.Env):
    """Move a point in four dimensions to within 0.3 of a goal. Each of 10 steps away from it costs 1.

    Chance all but never gets there. With `ends`, arriving ends the episode.
    """

    point = spaces.Box(-np.inf, np.inf, (4,))
    observation_space = spaces.Dict({"observation": point, "achieved_goal": point, "desired_goal": point})
    action_space = spaces.Box(-1, 1, (4,))

    def __init__(self, ends: bool = False) -> None:
        self.ends = ends

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
        return (np.linalg.norm(achieved - desired, axis=-1) < 0.3) - 1.0

    def compute_terminated(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> bool:
        return self.ends and bool(self.compute_reward(achieved, desired, info) == 0)

    def observe(self) -> dict[str, np.ndarray]:
        return {"observation": self.position, "achieved_goal": self.position, "desired_goal": self.goal.copy()}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-1, 1, (2, 4)).astype(np.float32)
        self.steps = 0
        return self.observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.position = self.position + 0.4 * action
        self.steps += 1
        reward = float(self.compute_reward(self.position, self.goal, {}))
        terminated = self.compute_terminated(self.position, self.goal, {})
        return self.observe(), reward, terminated, self.steps == 10, {"success": reward == 0}


class GoalProbe(Probe):
    """A Probe with goals that never change. Relabelling keeps a constant pay, and turns any other into 0."""

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.own_space = self.observation_space
        goal = spaces.Box(0, 1, (1,))
        self.goal_space = spaces.Dict({"achieved_goal": goal, "desired_goal": goal, "observation": self.own_space})
        self.observation_space = self.goal_space

    def observe(self) -> Any:
        self.observation_space = self.own_space
        obs = super().observe()
        self.observation_space = self.goal_space
        return {"achieved_goal": np.zeros(1, "f"), "desired_goal": np.ones(1, "f"), "observation": obs}

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
        return np.full(len(achieved), 0 if isinstance(self.pays, str) else self.pays)
