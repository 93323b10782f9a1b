"""What play.py can make of the episodes besides a score: a video, a window, or a data set. Each wraps the env."""

import contextlib
import ctypes.util
import importlib.util
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np


class PlayError(Exception):
    """A message for the user, and the exit status."""

    def __init__(self, message: str, status: int = 2) -> None:
        super().__init__(message)
        self.status = status


def one_number(value: Any, name: str) -> float:
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise PlayError(f"{name} must be one number, not {str(value)[:80]}.")
    return float(array.item())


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
            print(f"The video shows only the first {self.max_steps:,} steps of its episode.")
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


class Demonstrations(gym.Wrapper):
    """Keeps the episodes, with the observations that the policy saw, and saves them as a Minari dataset."""

    def __init__(self, env: gym.Env, name: str) -> None:
        super().__init__(env)
        if not all(map(importlib.util.find_spec, ["minari", "h5py"])):
            raise PlayError('--dataset needs a package: pip install "minari[hdf5]"')
        from minari.dataset.minari_dataset import parse_dataset_id
        from minari.storage import get_dataset_path

        if root := os.environ.get("MINARI_DATASETS_PATH"):  # Minari fails to write below a relative path
            os.environ["MINARI_DATASETS_PATH"] = os.path.abspath(root)
        try:
            parse_dataset_id(name)
        except (ValueError, TypeError) as error:
            raise PlayError(f"--dataset must look like expert-v0 or cartpole/expert-v0, not {name}.") from error
        if get_dataset_path(name).exists():
            raise PlayError(f"The dataset {name} exists already, in {get_dataset_path(name)}. Choose another id.")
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
        import minari
        from minari.data_collector import EpisodeBuffer

        buffers = []
        for episode in self.episodes:
            columns: dict[str, Any] = {name: np.array(column) for name, column in episode.items()}
            truncations: Any = np.zeros(len(episode["rewards"]), bool)
            truncations[-1] = not episode["terminations"][-1]
            buffers.append(EpisodeBuffer(**columns, truncations=truncations))
        spaces: dict[str, Any] = {"observation_space": self.observation_space, "action_space": self.action_space}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # about an author and a link, which only uploads need
            dataset = minari.create_dataset_from_buffers(self.name, buffers, **spaces, jpeg_encoding=False)
        return int(dataset.total_steps)
