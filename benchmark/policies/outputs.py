"""What `plainrl play` makes of episodes besides a score: a video, a window, or a data set. Each wraps the env."""

import contextlib
import ctypes.util
import dataclasses
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from ..core.console import say
from ..data.columns import LogError
from ..data.store import free_folder, write_dataset


class PlayError(Exception):
    """A message for the user, and the exit status."""

    def __init__(self, message: str, status: int = 2) -> None:
        super().__init__(message)
        self.status = status


def is_one_number(value: Any) -> bool:
    array = np.asarray(value)
    return array.size == 1 and array.dtype.kind in "biuf"  # a bool, an int, an unsigned int or a float


def one_number(value: Any, name: str) -> float:
    if not is_one_number(value):
        raise PlayError(f"{name} must be one number, not {str(value)[:80]}.")
    return float(np.asarray(value).item())


def prepare_rendering(needs_window: bool) -> None:
    """Call before an env is made. Without a display, MuJoCo and SDL must be told to draw off screen."""
    if sys.platform != "linux" or any(map(os.environ.get, ["DISPLAY", "WAYLAND_DISPLAY"])):
        return
    if needs_window and "SDL_VIDEODRIVER" not in os.environ:
        raise PlayError("--render needs a display, and this machine has none. Use --video.")
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    for backend, library in ("egl", "EGL"), ("osmesa", "OSMesa"):
        if ctypes.util.find_library(library):
            os.environ.setdefault("MUJOCO_GL", backend)


def follow_robot(env: Any) -> None:
    """MuJoCo envs have a camera that follows the robot, but by default use one that stands still."""
    if hasattr(env, "mujoco_renderer") and env.camera_name is None and env.camera_id is None:
        with contextlib.suppress(KeyError):  # this model has none
            env.mujoco_renderer.camera_id = env.model.camera("track").id


def picture(env: gym.Env) -> np.ndarray:
    if "rgb_array" not in env.metadata.get("render_modes", ()):
        raise PlayError("This env cannot draw itself: rgb_array is not among its render_modes.")
    try:
        frame = np.asarray(env.render())
    except gym.error.DependencyNotInstalled as error:
        raise PlayError(str(error)) from error
    except Exception as error:
        if not hasattr(env.unwrapped, "mujoco_renderer"):
            raise
        remedy = "Install libosmesa6 (Debian, Ubuntu) and set MUJOCO_GL=osmesa."
        raise PlayError(f"MuJoCo has no working OpenGL here ({type(error).__name__}). {remedy}") from error
    return frame if frame.dtype == np.uint8 else (frame * 255).clip(0, 255).astype(np.uint8)


def window(env: gym.Env) -> gym.Env:
    if "rgb_array" not in env.metadata.get("render_modes", ()):
        raise PlayError("This env cannot draw itself: rgb_array is not among its render_modes.")
    env = gym.Wrapper(env)
    env.metadata = {"render_fps": 30} | env.metadata
    return gym.wrappers.HumanRendering(env)


class Video(gym.Wrapper):
    """Writes the first episode to a file, at no more than 30 frames a second."""

    MAX_STEPS = 10_000  # if the env has no time limit: a GIF's frames are all held in memory

    def __init__(self, env: gym.Env, path: Path) -> None:
        super().__init__(env)
        self.path = path
        self.gif = path.suffix.lower() == ".gif"
        if not self.gif and path.suffix.lower() != ".mp4":
            raise PlayError(f"--video must end in .mp4 or .gif, not {path.name}.")
        if not self.gif and not importlib.util.find_spec("imageio_ffmpeg"):
            raise PlayError("Writing mp4 needs a package: pip install imageio-ffmpeg. A .gif needs nothing more.")
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise PlayError(f"Cannot write --video {path}. Name a file in a folder that exists.")
        rate = env.metadata.get("render_fps") or 30
        self.stride = int(np.ceil(rate / 30))
        self.fps = rate / self.stride
        self.max_steps = (env.spec and env.spec.max_episode_steps) or self.MAX_STEPS
        self.episodes = 0
        self.steps = 0
        self.writer: Any = None

    def open_writer(self) -> Any:
        import imageio.v2 as imageio

        if self.gif:
            return imageio.get_writer(self.path.resolve(), duration=1000 / self.fps, loop=0)
        return imageio.get_writer(self.path.resolve(), fps=self.fps, macro_block_size=2)

    def capture(self) -> None:
        if self.episodes == 1 and self.steps == self.max_steps + 1:
            say(f"The video shows only the first {self.max_steps:,} steps of its episode.")
        if self.episodes == 1 and self.steps <= self.max_steps and self.steps % self.stride == 0:
            frame = picture(self.env)  # first, so that a failure leaves an older file alone
            if self.writer is None:
                self.writer = self.open_writer()
            self.writer.append_data(frame)
        self.steps += 1

    def reset(self, **kwargs: Any) -> Any:
        result = self.env.reset(**kwargs)
        self.episodes += 1
        self.capture()
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.capture()
        return result

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()
            self.writer = None


def registered_spec(args: Any) -> EnvSpec | None:
    """A run's env as a data set can name it, if an id and keywords are all that it takes to make it."""
    spec = gym.registry.get(args.env_id)
    if spec is None or callable(spec.entry_point) or getattr(args, "env_wrappers", None):
        return None
    keywords = spec.kwargs | args.env_kwargs
    limit = keywords.pop("max_episode_steps", spec.max_episode_steps)
    return dataclasses.replace(spec, kwargs=keywords, max_episode_steps=limit)


class Demonstrations(gym.Wrapper):
    """Keeps the episodes, with the observations that the policy saw, and saves them as a Minari dataset."""

    def __init__(self, env: gym.Env, name: str, env_spec: EnvSpec | None = None) -> None:
        super().__init__(env)
        try:
            free_folder(name)
        except LogError as error:
            raise PlayError(str(error)) from error
        self.env_spec = env_spec
        self.name = name
        self.episodes: list[dict[str, list]] = []

    def reset(self, **kwargs: Any) -> Any:
        obs, info = self.env.reset(**kwargs)
        self.episodes.append({"observations": [np.copy(obs)], "actions": [], "rewards": [], "terminations": []})
        return obs, info

    def step(self, action: Any) -> Any:
        taken = np.copy(action)
        obs, reward, terminated, truncated, info = self.env.step(action)
        episode = self.episodes[-1]
        episode["observations"].append(np.copy(obs))
        episode["actions"].append(taken)
        episode["rewards"].append(one_number(reward, "The env's reward"))
        episode["terminations"].append(bool(terminated))
        return obs, reward, terminated, truncated, info

    def save(self) -> int:
        """Returns the number of steps."""
        episodes = [{name: np.array(column) for name, column in episode.items()} for episode in self.episodes]
        for episode in episodes:
            episode["truncations"] = np.zeros(len(episode["rewards"]), bool)
            episode["truncations"][-1] = not episode["terminations"][-1]
        write_dataset(self.name, episodes, (self.observation_space, self.action_space), self.env_spec)
        return sum(len(episode["rewards"]) for episode in episodes)
