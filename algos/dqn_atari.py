# /// script
# requires-python = ">=3.11"
# dependencies = [
#   "torch>=2.11", "gymnasium[classic-control,mujoco]>=1.2,<2", "numpy>=2", "tyro>=1.0",
#   "tensorboard", "wandb>=0.32", "tqdm", "filelock", "psutil", "ale-py>=0.11", "opencv-python-headless",
# ]
# ///
"""Deep Q-Network (DQN), for Atari and other envs with images and Discrete actions.

Learn the value of each action by regressing on the reward plus the best value of the next state, and act greedily. A
replay buffer and a frozen target network keep that regression stable. Mnih et al. 2015, Nature 518.

    python dqn_atari.py --env-id PongNoFrameskip-v4

    next_value     the maximum of Q-learning, or with --double that of van Hasselt et al. 2015, arXiv 1509.06461
    dqn_loss       the loss, algorithm 1
    n_step_return  with --n-step, several rewards before the bootstrap

Defaults are CleanRL's for Atari. Unlike the paper: Adam, a plain squared error, and a faster target network. Clipped
rewards and lost lives are for learning only: logged returns are the scores of whole games. A step is 4 Atari frames.
--no-scale-pixels gives the network raw pixels, as Tianshou's settings for Pong do.
"""

import collections
import contextlib
import copy
import functools
import hashlib
import json
import math
import os
import random
import re
import shlex
import shutil
import signal
import sys
import threading
import time
import warnings
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import ale_py
import cv2
import filelock
import gymnasium as gym
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

# >>> shared: flag types
# A flag's type, with the least and the greatest value that it accepts.
Count = Annotated[int, 1, math.inf]
Natural = Annotated[int, 0, math.inf]
Fraction = Annotated[float, 0, 1]
NonNegative = Annotated[float, 0, math.inf]
# <<< shared: flag types


@dataclass
class Args:
    """What is learned."""

    env_id: str = "PongNoFrameskip-v4"  # a Gymnasium id, or my_module:MyEnv-v0
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # a JSON object for the env's constructor
    seed: Natural = 1  # fixes the whole run
    total_timesteps: Count = 10_000_000  # env transitions, summed over all envs
    num_envs: Count = 1  # envs stepped side by side
    screen_size: Annotated[int, 36, math.inf] = 84  # frames are resized to this square
    conv_channels: Count = 32  # channels of the first convolution; the others have twice as many
    hidden_size: Count = 512  # width of the layer after the convolutions
    buffer_size: Count = 1_000_000  # transitions kept for replay
    batch_size: Count = 32  # transitions in each update
    learning_starts: Natural = 80_000  # steps before the first update
    train_frequency: Count = 4  # steps between updates
    learning_rate: NonNegative = 1e-4  # Adam's step size
    gamma: Fraction = 0.99  # discount factor
    target_network_frequency: Count = 1_000  # steps between copies to the target network
    start_e: Fraction = 1.0  # the first chance of a random action
    end_e: Fraction = 0.01  # the last one
    exploration_fraction: Fraction = 0.1  # the share of the run over which it falls
    eval_epsilon: Fraction = 0.05  # the chance of a random action in evaluation
    double: bool = False  # choose the next action with the online network
    n_step: Count = 1  # rewards summed before the bootstrap
    clip_reward: bool = True  # learn from the sign of the reward
    episodic_life: bool = True  # learn as if a lost life ended the episode
    scale_pixels: bool = True  # give the network pixels between 0 and 1, rather than 0 and 255


# >>> shared: nature cnn
class NatureCNN(nn.Module):
    """The convolutions of Mnih et al. 2015: from a stack of uint8 frames to `size` features."""

    def __init__(self, shape: Any, channels: int, white: float = 1.0) -> None:
        super().__init__()
        self.divisor = 255 / white  # `white` is the input for the brightest pixel
        self.layers = nn.Sequential(
            nn.Conv2d(math.prod(shape[:-2]), channels, 8, stride=4),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, 2 * channels, 4, stride=2),
            nn.ReLU(inplace=True),
            nn.Conv2d(2 * channels, 2 * channels, 3),
            nn.ReLU(inplace=True),
        )
        self.size = self(torch.zeros(1, *shape, dtype=torch.uint8)).numel()

    def forward(self, frames: Tensor) -> Tensor:
        frames = frames.flatten(1, -3).contiguous(memory_format=torch.channels_last)  # convolutions run faster on it
        return self.layers(frames / self.divisor).flatten(1)


# <<< shared: nature cnn


class Agent(nn.Module):
    def __init__(self, env: Any, args: Args) -> None:
        super().__init__()
        require(isinstance(env.action_space, Discrete), wrong_actions(env.action_space))
        self.num_actions, self.first_action = int(env.action_space.n), int(env.action_space.start)
        self.eval_epsilon = args.eval_epsilon
        cnn = NatureCNN(env.observation_space.shape, args.conv_channels, white=1 if args.scale_pixels else 255)
        hidden = args.hidden_size
        self.q = nn.Sequential(cnn, nn.Linear(cnn.size, hidden), nn.ReLU(), nn.Linear(hidden, self.num_actions))
        self.target_q = copy.deepcopy(self.q).requires_grad_(False)

    def values(self, obs: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            return self.q(to_torch(obs, self)).cpu().numpy()

    def act(self, obs: np.ndarray) -> int:
        """The env's action for the env's observation. A rare random one keeps a game from getting stuck."""
        if torch.rand(()) < self.eval_epsilon:
            return self.first_action + int(torch.randint(self.num_actions, ()))
        return self.first_action + int(self.values(obs[None]).argmax())


class Batch(NamedTuple):
    obs: Tensor
    action: Tensor
    reward: Tensor  # summed over n steps
    next_obs: Tensor  # n steps later
    discount: Tensor  # gamma^n, or 0 after a termination; a time limit is not one


def linear_schedule(start: float, end: float, duration: float, step: int) -> float:
    return end if step >= duration else start + (end - start) * step / duration


def epsilon_greedy(agent: Agent, obs: np.ndarray, epsilon: float, rng: np.random.Generator) -> np.ndarray:
    exploring = [i for i in range(len(obs)) if rng.random() < epsilon]
    action = agent.values(obs).argmax(1) if len(exploring) < len(obs) else np.empty(len(obs), int)
    for i in exploring:
        action[i] = rng.integers(agent.num_actions)
    return action


def next_value(target_q: Tensor, choosing_q: Tensor) -> Tensor:
    """One network chooses the action and the target values it. If they are the same, noise inflates the maximum."""
    return target_q.gather(1, choosing_q.argmax(1, keepdim=True)).squeeze(1)


def dqn_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    with torch.no_grad():
        target_q = agent.target_q(batch.next_obs)
        choosing_q = agent.q(batch.next_obs) if args.double else target_q
        target = batch.reward + batch.discount * next_value(target_q, choosing_q)
    q = agent.q(batch.obs).gather(1, batch.action[:, None]).squeeze(1)
    loss = F.mse_loss(q, target)
    return loss, {"td_loss": loss, "q_values": q.mean()}


def update(agent: Agent, optimizer: "Minimizer", buffer: "FrameReplay", rng: np.random.Generator, args: Args) -> dict:
    columns = buffer.get(rng.integers(len(buffer), size=args.batch_size), args.n_step, args.gamma)
    return optimizer.minimize(dqn_loss, agent, Batch(*(to_torch(column, agent) for column in columns)), args)


def sync_target(agent: Agent) -> None:
    agent.target_q.load_state_dict(agent.q.state_dict())


def held_out_states(env: gym.Env, seed: int) -> np.ndarray:
    """States of a random policy, never trained on. Their mean value is a smooth sign of progress, or of inflation."""
    states = [env.reset(seed=seed)[0].copy()]
    env.action_space.seed(seed)
    while len(states) < 512:
        obs, _, terminated, truncated, _ = env.step(env.action_space.sample())
        states.append((env.reset()[0] if terminated or truncated else obs).copy())
    return np.array(states[::8])


def train(args: Args, options: "Options | None" = None) -> Agent:
    with Run(args, options or Options()) as run:
        agent = Agent(run.eval_env, args).to(run.device)
        optimizer = Minimizer(torch.optim.Adam(agent.q.parameters(), args.learning_rate, fused=True), run)
        buffer = FrameReplay(run.eval_env, min(args.buffer_size, args.total_timesteps), args.num_envs)
        envs = Envs(run, GameRecorder)
        run.begin(agent=agent, optimizer=optimizer, buffer=buffer, envs=envs)
        held_out = held_out_states(run.eval_env, stream_seed(args.seed, "held out"))

        exploration_steps = args.exploration_fraction * args.total_timesteps
        losses: dict[str, Any] = {}
        while not run.finished:
            obs, first = envs.obs, envs.first
            epsilon = linear_schedule(args.start_e, args.end_e, exploration_steps, run.step)
            action = epsilon_greedy(agent, obs, epsilon, run.rng)
            next_obs, reward, terminated, _ = envs.step(agent.first_action + action)
            reward = np.sign(reward) if args.clip_reward else reward
            terminated = terminated | [args.episodic_life and info["life_lost"] for info in envs.infos]
            buffer.add(first, obs, action, reward, next_obs, terminated)

            for step in run.new_steps:  # one for each env, so that --num-envs does not change the number of updates
                if step > args.learning_starts and step % args.train_frequency == 0:
                    losses |= update(agent, optimizer, buffer, run.rng, args)
                if step % args.target_network_frequency == 0:
                    sync_target(agent)
            if run.crossed(1000) or run.finished:
                losses["held_out_q"] = agent.values(held_out).max(1).mean()
            run.end_iteration(losses)
    return agent


# ======================================================================================================================
# The algorithm ends here. Next is what it stands on. A marked block is the same in every script that has it.
# ======================================================================================================================


# >>> shared: minimizer
class Minimizer:
    """Takes gradient steps: `minimize(loss_fn, *inputs)` returns the figures that `loss_fn` gives beside its loss."""

    def __init__(self, optimizer: Any, run: "Run", max_grad_norm: float = 0.0, compilable: bool = True) -> None:
        self.optimizer, self.max_grad_norm = optimizer, max_grad_norm
        self.params = [param for group in optimizer.param_groups for param in group["params"] if param.requires_grad]
        # With --compile, the loss and its gradient become one graph. Compiling more, or less, gains little.
        self.differentiate = run.compile(self.gradients) if compilable else self.gradients

    def gradients(self, loss_fn: Callable, *inputs: Any) -> tuple[Sequence[Tensor], dict[str, Tensor]]:
        loss, figures = loss_fn(*inputs)
        grads = torch.autograd.grad(loss, self.params, materialize_grads=True)  # for these parameters only
        if self.max_grad_norm:
            norm = torch.cat([grad.flatten() for grad in grads]).norm()
            grads = torch._foreach_mul(grads, (self.max_grad_norm / (norm + 1e-6)).clamp(max=1))
        return grads, {name: value.detach() for name, value in figures.items()}

    def minimize(self, loss_fn: Callable, *inputs: Any) -> dict[str, Tensor]:
        grads, figures = self.differentiate(loss_fn, *inputs)
        for param, grad in zip(self.params, grads, strict=True):
            param.grad = grad.contiguous()  # a fused optimiser assumes the parameter's own memory layout
        self.optimizer.step()
        return figures

    def set_learning_rate(self, learning_rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(copy.deepcopy(state))  # a copy lets go of the checkpoint's file


# <<< shared: minimizer


# >>> shared: frame replay
def n_step_return(reward: np.ndarray, terminated: np.ndarray, cut: np.ndarray, gamma: float) -> tuple[np.ndarray, ...]:
    """For windows of shape (batch, n): the return, the discount on the value after it, and how many steps it took."""
    inside = np.ones_like(cut)
    inside[:, 1:] = np.logical_and.accumulate(~(terminated | cut)[:, :-1], axis=1)
    steps, total = inside.sum(1), (reward * inside) @ gamma ** np.arange(reward.shape[1])
    return total, gamma**steps * ~(terminated & inside).any(1), steps


class FrameReplay:
    """The latest transitions, in a ring with a column for each env. A transition's slot is row * num_envs + column.

    Of a stack of frames only the newest is stored; stacks are rebuilt on the way out. A vector is a stack of one.
    """

    def __init__(self, env: Any, capacity: int, num_envs: int) -> None:
        self.shape, self.rows, self.num_envs = env.observation_space.shape, -(-capacity // num_envs), num_envs
        self.stack: int = self.shape[0] if len(self.shape) > 1 else 1
        dtype = np.uint8 if len(self.shape) > 1 else np.float32
        frame, ring, self.count = math.prod(self.shape) // self.stack, (self.rows, num_envs), 0
        size, memory = capacity * (frame * np.dtype(dtype).itemsize + 14) / 1e9, psutil.virtual_memory().total / 1e9
        require(size < memory, f"Replay needs {size:,.1f} GB, and there are {memory:,.1f} GB. Lower --buffer-size.")
        self.frames = np.zeros((self.rows + self.stack, num_envs, frame), dtype)  # the oldest row needs its past
        self.last_frames: dict[int, np.ndarray] = {}  # by slot: where the next row belongs to another episode
        self.age = np.zeros(ring, np.uint8)  # steps since the episode began, counted up to `stack`
        self.reward, self.terminated, space = np.zeros(ring, np.float32), np.zeros(ring, bool), env.action_space
        self.action = np.zeros(ring, int) if isinstance(space, Discrete) else np.zeros((*ring, space.low.size), "f")

    def __len__(self) -> int:
        return min(self.count, self.rows) * self.num_envs

    def add(self, first: np.ndarray, *transition: np.ndarray) -> np.ndarray:
        """Stores obs, action, reward, next_obs, terminated, and returns the slots. `first` marks new episodes."""
        obs, action, reward, next_obs, terminated = transition
        t, row, previous = self.count, self.count % self.rows, (self.count - 1) % self.rows
        for i in range(self.num_envs):
            if first[i] and t > 0:
                self.last_frames[previous * self.num_envs + i] = self.frames[t % len(self.frames), i].copy()
            self.last_frames.pop(row * self.num_envs + i, None)
            self.age[row, i] = 0 if first[i] else min(self.age.item(previous, i) + 1, self.stack)
        self.frames[t % len(self.frames)] = obs.reshape(self.num_envs, self.stack, -1)[:, -1]
        self.frames[(t + 1) % len(self.frames)] = next_obs.reshape(self.num_envs, self.stack, -1)[:, -1]
        self.action[row], self.reward[row], self.terminated[row], self.count = action, reward, terminated, t + 1
        return np.arange(row * self.num_envs, (row + 1) * self.num_envs)

    def stacks(self, t: np.ndarray, column: np.ndarray, ahead: int) -> np.ndarray:
        back = np.minimum(np.arange(self.stack)[::-1] - ahead, self.age[t % self.rows, column, None])
        return self.frames[(t[:, None] - back) % len(self.frames), column[:, None]]

    def get(self, slots: np.ndarray, n_step: int, gamma: float) -> list[np.ndarray]:
        """Returns obs, action, reward, next_obs, discount, spanning n steps, or fewer if the episode's data ends."""
        row, column = np.divmod(slots, self.num_envs)
        t = self.count - 1 - (self.count - 1 - row) % self.rows
        window, columns = t[:, None] + np.arange(n_step), column[:, None]
        cut = (self.age[(window + 1) % self.rows, columns] == 0) | (window >= self.count - 1)
        rewards, terminated = self.reward[window % self.rows, columns], self.terminated[window % self.rows, columns]
        reward, discount, steps = n_step_return(rewards, terminated, cut, gamma)
        obs, next_obs = self.stacks(t, column, 0), self.stacks(t + steps - 1, column, 1)
        for i, slot in enumerate(((t + steps - 1) % self.rows * self.num_envs + column).tolist()):
            if slot in self.last_frames:
                next_obs[i, -1] = self.last_frames[slot]
        shape = (len(slots), *self.shape)
        return [obs.reshape(shape), self.action[row, column], reward, next_obs.reshape(shape), discount]

    def state_dict(self) -> dict[str, Any]:
        arrays = {name: a[: self.count + 1] for name, a in vars(self).items() if isinstance(a, np.ndarray)}
        last = {"last_slots": list(self.last_frames), "last_frames": np.array(list(self.last_frames.values()))}
        return {"count": self.count, "arrays": arrays, **last}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        self.last_frames = dict(zip(state["last_slots"], map(np.copy, state["last_frames"].numpy()), strict=True))
        for name, saved in state["arrays"].items():
            getattr(self, name)[: len(saved)] = saved.numpy()


# <<< shared: frame replay


# >>> shared: envs
def gym_make(args: Args, **kwargs: Any) -> gym.Env:
    """`gym.make`, finding modules in the current folder, and telling a mistyped flag from a fault in the env."""
    if ":" in args.env_id and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    warnings.filterwarnings("ignore", ".*is out of date")  # published scores are on the older versions
    if "mujoco" in sys.modules:  # it warned about its model files for the first env, and would for every other
        warnings.filterwarnings("ignore", "compiler attribute .* is deprecated")
        sys.modules["mujoco"].set_mju_user_warning(warnings.warn)
    try:
        return gym.make(args.env_id, **{**args.env_kwargs, **kwargs})
    except Exception as error:
        module = f"No module named '{re.split('[.:]', args.env_id)[0]}"
        signs = [module, "Malformed environment ID", *(f"keyword argument '{key}'" for key in args.env_kwargs)]
        unknown = gym.error.UnregisteredEnv | gym.error.DeprecatedEnv | gym.error.DependencyNotInstalled
        if isinstance(error, unknown) or any(sign in str(error) for sign in signs):
            raise RunError(f"Cannot make {args.env_id}: {error}\nCheck --env-id and --env-kwargs.") from error
        raise


class Recorder(gym.Wrapper):
    """Seeds each episode and keeps its actions. Few simulators can be saved, but an episode can be played again."""

    def __init__(self, args: Args, index: int) -> None:
        super().__init__(make_env(args))
        self.run_seed, self.index, self.episode = args.seed, index, 0

    def begin(self, seed: int) -> np.ndarray:
        return self.env.reset(seed=seed)[0]

    def restart(self) -> np.ndarray:
        self.actions: list[Any] = []
        self.episode, self.length, self.total = self.episode + 1, 0, 0.0
        self.obs = self.begin(stream_seed(self.run_seed, "train", self.index, self.episode))
        return self.obs

    def advance(self, actions: Any) -> tuple:
        """Returns the obs to act on next, then what `step` returns. An episode that ends is restarted at once."""
        if self.length < 30_000:  # an endless episode must not fill the memory
            self.actions.append(actions[self.index].tolist())
        self.obs, reward, terminated, truncated, info = self.step(actions[self.index])
        next_obs, self.length, self.total = self.obs, self.length + 1, self.total + float(reward)
        if terminated or truncated:  # copied, since the env may reuse its array
            next_obs, info = np.copy(next_obs), info | {"episodic_return": self.total, "episodic_length": self.length}
            self.restart()
        return self.obs, next_obs, float(reward), bool(terminated), bool(truncated), info

    def record(self) -> dict[str, Any]:
        outcome = [self.episode, self.length, self.total, zlib.crc32(np.asarray(self.obs).tobytes())]
        return {"actions": self.actions, "outcome": outcome}

    def replay(self, records: list[dict[str, Any]]) -> tuple[np.ndarray, bool, bool]:
        """Returns the observation, whether it is an episode's first, and whether the recorded episode is back."""
        record = records[self.index]
        self.episode = record["outcome"][0] - 1
        self.restart()
        for action in np.array(record["actions"], self.action_space.dtype):
            self.advance({self.index: action})
        restored = self.record()["outcome"] == record["outcome"]
        return self.obs if restored else self.restart(), self.length == 0, restored

    def ignore_signals(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)


class Envs:
    """Envs side by side. `obs` is what to act on next, and `first` marks where it begins an episode."""

    def __init__(self, run: "Run", recorder: type[Recorder] = Recorder) -> None:
        makers = [functools.partial(recorder, run.args, index) for index in range(run.args.num_envs)]
        self.run, self.dtype = run, run.eval_env.observation_space.dtype
        self.workers = gym.vector.AsyncVectorEnv(makers) if run.options.async_envs else None
        self.local = [] if self.workers else [run.enter_context(make()) for make in makers]
        if self.workers:
            run.callback(self.close_workers, self.workers)
            self.each("ignore_signals")  # they must outlive a signal, to hand over their episodes
        self.restart()

    def each(self, method: str, *inputs: Any) -> Sequence[Any]:
        """Calls a method of every Recorder. A plain loop, since SyncVectorEnv costs more than a small env's step."""
        return self.workers.call(method, *inputs) if self.workers else [getattr(e, method)(*inputs) for e in self.local]

    def restart(self) -> None:
        self.obs, self.first = np.array(self.each("restart"), self.dtype), np.ones(self.run.args.num_envs, bool)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Returns next_obs, reward, terminated, truncated. Where an episode ended, next_obs is its true last one."""
        self.run.require_finite("The env's observation", self.obs)
        self.run.step += len(action)
        self.run.require_finite("The policy's action", action)
        obs, next_obs, reward, terminated, truncated, self.infos = zip(*self.each("advance", action), strict=True)
        step = np.array(next_obs, self.dtype), np.array(reward), np.array(terminated), np.array(truncated)
        self.run.require_finite("The env's observation", step[0])
        self.run.require_finite("The env's reward", step[1])
        self.obs, self.first = np.array(obs, self.dtype), step[2] | step[3]
        for i in self.first.nonzero()[0]:
            self.run.log("charts/episodic_return", self.infos[i]["episodic_return"])
            self.run.log("charts/episodic_length", self.infos[i]["episodic_length"])
        return step

    def state_dict(self) -> dict[str, Any]:
        return {"records": list(self.each("record"))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        obs, first, restored = zip(*self.each("replay", state["records"]), strict=True)
        self.obs, self.first = np.array(obs, self.dtype), np.array(first)
        if not all(restored):
            warn("an episode in progress was too long to replay, or came out differently. A fresh one starts.")

    def close_workers(self, workers: gym.vector.AsyncVectorEnv) -> None:
        with contextlib.suppress(OSError, EOFError):  # one has died
            workers.close(timeout=5)
        for process in workers.processes:
            process.kill()


# <<< shared: envs


# >>> shared: frames
class Frames(gym.ObservationWrapper):
    """Any image as uint8, square, and with its channels first. A single channel has no axis."""

    def __init__(self, env: Any, size: int, grey: bool) -> None:
        super().__init__(env)
        self.space, self.size, self.grey, self.finite = env.observation_space, size, grey, True
        is_image = isinstance(self.space, Box) and len(self.space.shape) in (2, 3) and self.space.is_bounded()
        require(is_image, f"{ALGORITHM} needs images, not {self.space}.\nFor vectors, try dqn.py, sac.py or a2c.py.")
        self.observation_space = Box(0, 255, self.observation(self.space.low).shape, np.uint8)

    def observation(self, image: np.ndarray) -> np.ndarray:
        if self.space.dtype != np.uint8 or self.space.high.flat[0] != 255:
            low, high = float(self.space.low.min()), float(self.space.high.max())
            if not np.isfinite(image).all():  # uint8 cannot carry a NaN, so the reward will, and stop the run
                self.finite = False
                warn("the env's observation is NaN or infinite.")
            image = np.nan_to_num((image - low) * (255 / (high - low))).round().clip(0, 255).astype(np.uint8)
        if image.ndim == 3 and image.shape[0] < image.shape[2]:  # the shorter axis is the channels'
            image = image.transpose(1, 2, 0)
        if self.grey and image.shape[2:] == (3,):
            image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
        image = cv2.resize(image, (self.size, self.size), interpolation=cv2.INTER_AREA)
        return image.transpose(2, 0, 1) if image.ndim == 3 else image

    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, reward if self.finite else math.nan, terminated, truncated, info


# <<< shared: frames


# >>> shared: atari env
def make_atari_env(args: Args, **kwargs: Any) -> gym.Env:
    """One env whose observations are its 4 latest frames, grey and resized. Keywords go to `gym.make`."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = gym_make(args, **kwargs)
    if not isinstance(env.unwrapped, ale_py.AtariEnv):
        return gym.wrappers.FrameStackObservation(Frames(env, args.screen_size, grey=True), 4)
    meanings, limit = env.unwrapped.get_action_meanings(), args.env_kwargs.get("max_episode_steps", 108_000)
    env.close()  # made again without the frame skip of v5 ids, which would multiply ours
    env = gym_make(args, frameskip=1, obs_type="grayscale", max_episode_steps=limit, **kwargs)
    env = gym.wrappers.AtariPreprocessing(env, noop_max=30 * (meanings[0] == "NOOP"), screen_size=args.screen_size)
    return gym.wrappers.FrameStackObservation(FireOnReset(env) if meanings[1] == "FIRE" else env, 4)


class FireOnReset(gym.Wrapper):
    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        self.env.reset(**kwargs)
        obs, _, _, _, info = self.env.step(1)
        return obs, info


class GameRecorder(Recorder):
    """Also reports lost lives, and restarts an Atari game without seeding the emulator, which reloads the cartridge."""

    emulator = saved_emulator = None  # its state before the game began, with the generator of sticky actions

    def begin(self, seed: int) -> np.ndarray:
        ale = self.unwrapped.ale if isinstance(self.unwrapped, ale_py.AtariEnv) and self.episode > 1 else None
        if ale:
            if self.saved_emulator:
                ale.restoreState(ale_py.ALEState(self.saved_emulator))
            self.emulator, self.saved_emulator = ale.cloneState(include_rng=True).serialize(), None
            self.np_random = np.random.default_rng(seed)  # for the no-ops
        obs, info = self.env.reset(seed=None if ale else seed)
        self.lives = info.get("lives", 0)
        return obs

    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        life_lost, self.lives = info.get("lives", 0) < self.lives, info.get("lives", 0)
        return obs, reward, terminated, truncated, info | {"life_lost": life_lost}

    def record(self) -> dict[str, Any]:
        return super().record() | {"emulator": self.emulator}

    def replay(self, records: list[dict[str, Any]]) -> tuple[np.ndarray, bool, bool]:
        self.saved_emulator = records[self.index]["emulator"]
        return super().replay(records)


# <<< shared: atari env


make_env = make_atari_env

# ======================================================================================================================
# The run's plumbing: options, logs, evaluation, checkpoints and the command line. Nothing here learns.
# ======================================================================================================================

ALGORITHM, EVAL_EVERY, CHECKPOINT_EVERY = "dqn_atari", 250_000, 500_000


# >>> shared: run
@dataclass
class Options:
    """How the run is carried out and watched. These may change when a run is continued."""

    run_dir: str | None = None  # the run's folder; a run that is already there is continued
    exp_name: str = Path(__file__).stem  # the label of this variant
    eval_every: Natural = EVAL_EVERY  # steps between evaluations; 0: only at the end
    eval_episodes: Count = 10  # episodes in each evaluation
    eval_max_steps: Count = 10_000  # where evaluation cuts an episode, if the env has no time limit
    stop_return: float | None = None  # end the run once an evaluation reaches this mean return
    checkpoint_every: Natural = CHECKPOINT_EVERY  # steps between checkpoints; 0: only when the run stops
    async_envs: bool = False  # step the envs in worker processes
    device: str = "auto"  # auto, cpu, cuda, cuda:1 or mps
    threads: Count = 1  # torch's CPU threads
    compile: bool = False  # use torch.compile, which needs a C++ compiler
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "plainrl"  # the W&B project
    wandb_entity: str | None = None  # the W&B team


class RunError(Exception):
    """Ends a run with a message for its user. `status` is the command line's exit status."""

    def __init__(self, message: str, status: int = 2) -> None:
        super().__init__(message)
        self.status = status


def require(condition: Any, message: str, status: int = 2) -> None:
    if not condition:
        raise RunError(message, status)


def warn(message: str) -> None:
    tqdm.write(f"Warning: {message}", sys.stderr)


def wrong_actions(space: gym.Space) -> str:
    scripts = "ppo_continuous.py takes any Box of floats; ppo_discrete.py and a2c.py take Discrete and MultiDiscrete."
    return f"{ALGORITHM} cannot act in {space}.\n{scripts}"


def stream_seed(*names: int | str) -> int:
    """Different names give unrelated seeds. With `seed + index`, neighbouring runs would share their envs."""
    return int.from_bytes(hashlib.sha256(" ".join(map(str, names)).encode()).digest()[:4])


@functools.lru_cache(maxsize=2)  # finding it takes as long as running a small layer
def first_parameter(module: nn.Module) -> Tensor:
    return next(module.parameters())


def to_torch(array: np.ndarray, module: nn.Module) -> Tensor:
    """A copy on the module's device. Integers, such as pixels, keep their type; the rest become float32."""
    array = array.astype(array.dtype if array.dtype.kind in "iu" else np.float32)  # NumPy copies small arrays faster
    return torch.from_numpy(array).to(first_parameter(module).device)


def evaluate(agent: Any, env: gym.Env, episodes: int, seed: int, max_steps: int) -> list[float]:
    """Each episode's return. It leaves torch's random state as it was, so it cannot change what is learned."""
    returns, limit = [0.0] * episodes, (env.spec and env.spec.max_episode_steps) or max_steps
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for episode in range(episodes):
            obs, _ = env.reset(seed=stream_seed(seed, episode))
            if hasattr(agent, "reset"):  # an agent with a memory
                agent.reset()
            for _step in range(limit):
                obs, reward, terminated, truncated, _ = env.step(agent.act(obs))
                returns[episode] += float(reward)
                if terminated or truncated:
                    break
    return returns


def portable(state: Any) -> Any:
    """Arrays and tensors as CPU tensors, which load safely anywhere. Arrays are not copied."""
    if isinstance(state, dict):
        return {key: portable(value) for key, value in state.items()}
    if isinstance(state, list):
        return [portable(value) for value in state]
    return torch.as_tensor(state).cpu() if isinstance(state, np.ndarray | Tensor) else state


def save(path: Path, content: dict[str, Any] | bytes) -> None:
    """Writes beside the old file and then swaps them, so that whatever happens one of the two is whole."""
    draft = path.with_name(f".{path.name}.tmp")
    try:
        with draft.open("wb") as file:
            if isinstance(content, bytes):
                file.write(content)
            else:
                torch.save(portable(content), file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except (OSError, RuntimeError) as error:
        draft.unlink(missing_ok=True)
        cause: BaseException = error
        while not isinstance(cause, OSError) and cause.__context__:  # torch.save buries "no space left"
            cause = cause.__context__
        raise RunError(f"Cannot write {path}: {cause}. The last checkpoint stays.", 1) from error


def load(path: Path) -> dict[str, Any]:
    try:
        return torch.load(path, weights_only=True, mmap=True)  # mapped, so a large replay is not in memory twice
    except Exception as error:
        raise RunError(f"{path} is missing or damaged. Restore it, or choose a new --run-dir.") from error


def read_config(folder: Path) -> dict[str, Any] | None:
    """The settings of the run in the folder, or None if the folder is free."""
    if not any(folder.glob("[!.]*")):
        return None
    try:
        config = json.loads((folder / "config.json").read_bytes())
        found = f"{folder} holds a run of {config['algorithm']} in format {config['format']}, not of {ALGORITHM} in 1."
        require((config["algorithm"], config["format"]) == (ALGORITHM, 1), f"{found} Choose a new --run-dir.")
        return config | {"args": Args(**config["args"]), "options": Options(**config["options"])}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RunError(f"{folder} has no config.json for this script ({error}). Choose a new --run-dir.") from error


def write_config(folder: Path, args: Args, options: Options, resuming: bool = False) -> None:
    versions = {name: sys.modules[name].__version__ for name in ("torch", "gymnasium", "numpy")}
    flags = {"args": asdict(args), "options": asdict(options)}
    if resuming:  # leave out flags that were added since, or the folder's own script.py could not read the file
        old = json.loads((folder / "config.json").read_bytes())
        flags = {group: {name: values[name] for name in old[group]} for group, values in flags.items()}
    config = {"format": 1, "algorithm": ALGORITHM, **flags, "versions": {"python": sys.version.split()[0], **versions}}
    save(folder / "config.json", json.dumps(config, indent=2, default=str).encode())


def log_files(folder: Path) -> list[Path]:
    return [*folder.glob("metrics.csv"), *folder.glob("events.out.tfevents.*")]


class Logs:
    """One stream of numbers, written to metrics.csv, TensorBoard, W&B and the progress bar."""

    def __init__(self, run: "Run", sizes: dict[str, int]) -> None:
        self.folder, self.recent, self.printed = run.folder, collections.deque[float](maxlen=20), time.monotonic()
        self.rows: list[tuple[int, float, str, float]] = []
        for path in log_files(run.folder):  # forget what was logged after the checkpoint
            os.truncate(path, min(sizes.get(path.name, 0), path.stat().st_size))
        self.csv = run.enter_context((run.folder / "metrics.csv").open("a", encoding="utf-8", newline=""))
        self.csv.write("" if self.csv.tell() else "step,seconds,tag,value\n")
        purge = run.step + 1 if run.step else None  # tells a TensorBoard that is already open
        self.board = run.enter_context(SummaryWriter(str(run.folder), purge_step=purge, max_queue=1000))
        self.bar = run.enter_context(tqdm(total=run.args.total_timesteps, initial=run.step, unit="step", disable=None))
        self.wandb = None
        if run.options.track:
            import wandb

            where: Any = {"project": run.options.wandb_project_name, "entity": run.options.wandb_entity}
            where |= {"dir": run.folder, "id": run.id, "name": run.folder.name}
            self.wandb = wandb.init(config=asdict(run.args), resume="allow", **where)
            run.enter_context(self.wandb).define_metric("*", step_metric="global_step")
        run.callback(self.write)  # after a crash too, the last rows are worth seeing

    def write(self) -> None:
        """Rows are written in bursts. One at a time, they would slow an env with short episodes by a tenth."""
        for step, seconds, tag, value in self.rows:
            self.csv.write(f"{step},{seconds:.3f},{tag},{value}\n")
            self.board.add_scalar(tag, value, step)
            if self.wandb:
                self.wandb.log({tag: value, "global_step": step})
        self.recent.extend(value for _, _, tag, value in self.rows if tag == "charts/episodic_return")
        self.rows.clear()
        self.csv.flush()

    def show(self, step: int, total: int, speed: float) -> None:
        self.write()
        recent = f"return {np.mean(self.recent):.1f}" if self.recent else "no episode yet"
        self.bar.set_postfix_str(recent, refresh=False)
        self.bar.update(min(step, total) - self.bar.n)
        if self.bar.disable and time.monotonic() - self.printed > 30:  # not a terminal
            left, self.printed = tqdm.format_interval(max(total - step, 0) / speed), time.monotonic()
            print(f"step {step:,} of {total:,}, {recent}, {speed:,.0f} steps/s, {left} left", flush=True)

    def flush(self) -> dict[str, int]:
        """Returns the files' sizes, which a resumed run cuts them back to."""
        self.write()
        self.board.flush()
        os.fsync(self.csv.fileno())
        return {path.name: path.stat().st_size for path in log_files(self.folder)}


class Run(contextlib.ExitStack):
    """A run's step count, random state and folder. It evaluates, checkpoints and stops between iterations."""

    def __init__(self, args: Args, options: Options) -> None:
        super().__init__()
        check_flags(args, options)
        self.args, self.options, self.id = args, options, os.urandom(4).hex()
        self.device = options.device.replace("auto", "cuda" if torch.cuda.is_available() else "cpu")
        check_machine(options, self.device)
        name = re.sub(r"[^\w.-]", "_", f"{args.env_id[-80:]}__{options.exp_name[:40]}__{args.seed}")
        self.folder = Path(options.run_dir or f"runs/{name}__{time.strftime('%Y%m%d-%H%M%S')}-{self.id}")
        self.step, self.last_return, self.best_return, self.signal = 0, -math.inf, -math.inf, 0
        self.logs: Any = None
        torch.set_num_threads(options.threads)
        for seeder in (random.seed, np.random.seed, torch.manual_seed):
            seeder(stream_seed(args.seed, "global"))
        self.rng = np.random.default_rng(stream_seed(args.seed, "agent"))
        self.eval_env = self.enter_context(make_env(args))

    @property
    def finished(self) -> bool:
        goal = math.inf if self.options.stop_return is None else self.options.stop_return
        return self.step >= self.args.total_timesteps or self.last_return >= goal

    @property
    def new_steps(self) -> range:
        """The steps taken in this iteration, counted from 1."""
        return range(self.previous + 1, self.step + 1)

    def compile(self, function: Callable) -> Callable:
        if not self.options.compile:
            return function
        torch._dynamo.config.trace_autograd_ops = True  # lets autograd.grad into the graph
        settings: dict[str, Any] = {"cpp_wrapper": self.device == "cpu", "fallback_random": True}
        return torch.compile(function, dynamic=False, options=settings)

    def begin(self, **parts: Any) -> None:
        """Takes the folder. Each part is saved in every checkpoint, and is restored now if there is one."""
        self.parts, script, original = parts, Path(__file__).read_bytes(), self.folder / "script.py"
        self.claim_folder()
        resuming = (self.folder / "checkpoint.pt").exists() or log_files(self.folder)
        saved: Any = self.restore() if resuming else {"seconds": 0.0, "logs": {}}
        if resuming and original.exists() and original.read_bytes() != script:
            warn(f"this script differs from {original}, which began the run.")
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self.callback(signal.signal, number, signal.signal(number, lambda n, _: setattr(self, "signal", n)))
        print(f"{self.folder}: {'already finished' if self.finished else 'training'} at step {self.step:,}", flush=True)
        if self.finished:
            return
        self.previous, self.started = self.step, time.monotonic() - saved["seconds"]
        write_config(self.folder, self.args, self.options, bool(resuming))
        if not resuming:
            save(original, script)
            self.checkpoint()
        self.logs = Logs(self, saved["logs"])

    def claim_folder(self) -> None:
        if config := read_config(self.folder):
            for name, value in json.loads(json.dumps(asdict(self.args), default=str)).items():
                old = getattr(config["args"], name)
                change = f"--{name.replace('_', '-')} is {old} in {self.folder}, and cannot become {value}."
                require(value == old or name == "total_timesteps", f"{change} Choose a new --run-dir.")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.enter_context(filelock.FileLock(self.folder / ".lock", timeout=0))  # it dies with the process
        except OSError as error:
            cause = "it is in use by another process" if isinstance(error, filelock.Timeout) else error
            raise RunError(f"Cannot use {self.folder}: {cause}. Choose a new --run-dir.") from error

    def restore(self) -> dict[str, Any]:
        saved = load(self.folder / "checkpoint.pt")
        try:
            self.step, self.last_return, self.id = saved["step"], saved["last_return"], saved["id"]
            self.parts["agent"].load_state_dict(saved["agent"])
        except (KeyError, RuntimeError) as error:
            raise RunError(f"The checkpoint does not fit this script. Use {self.folder / 'script.py'}.") from error
        if not self.finished:
            self.best_return = max((load(path)["return"] for path in self.folder.glob("best.pt")), default=-math.inf)
            for name, part in self.parts.items():
                part.load_state_dict(saved[name])
            self.rng.bit_generator.state = saved["rng"]
            torch.set_rng_state(saved["torch_rng"].clone())
        return saved

    def checkpoint(self) -> None:
        self.require_finite("A network weight", [p.sum().item() for p in self.parts["agent"].parameters()])
        state = {name: part.state_dict() for name, part in self.parts.items()}
        state["logs"] = self.logs.flush() if self.logs else {}
        state |= {"step": self.step, "last_return": self.last_return, "id": self.id}
        state |= {"rng": self.rng.bit_generator.state, "torch_rng": torch.get_rng_state()}
        save(self.folder / "checkpoint.pt", state | {"seconds": time.monotonic() - self.started})

    def evaluate(self) -> None:
        agent, options, seed = self.parts["agent"], self.options, stream_seed(self.args.seed, "eval", self.step)
        returns = evaluate(agent, self.eval_env, options.eval_episodes, seed, options.eval_max_steps)
        self.last_return = sum(returns) / len(returns)
        self.require_finite("The env's return in evaluation", self.last_return)
        self.log("eval/return", self.last_return)
        tqdm.write(f"step {self.step:,}: evaluation return {self.last_return:.1f}")
        if self.last_return > self.best_return:
            self.best_return = self.last_return
            save(self.folder / "best.pt", {"agent": agent.state_dict(), "step": self.step, "return": self.last_return})

    def log(self, tag: str, value: Any) -> None:
        self.logs.rows.append((self.step, time.monotonic() - self.started, tag, float(value)))

    def require_finite(self, source: str, values: Any) -> None:
        if False in np.isfinite(values).tobytes():  # this runs in every step, and .all() is slower on small arrays
            raise RunError(f"{source} is NaN or infinite at step {self.step}. The last checkpoint stays.", 1)

    def crossed(self, interval: int) -> bool:
        """Whether this iteration passed a multiple of the interval."""
        return interval > 0 and self.step // interval > self.previous // interval

    def end_iteration(self, losses: dict[str, Any]) -> None:
        for name in losses:
            losses[name] = float(losses[name])  # in place, since a loop may pass the same losses for many steps
            if not math.isfinite(losses[name]):
                self.require_finite(f"losses/{name}", losses[name])
        if self.crossed(self.options.eval_every) or self.finished:
            self.evaluate()
        if self.crossed(1000) or self.finished:
            speed = self.step / (time.monotonic() - self.started)
            for name in sorted(losses):
                self.log(f"losses/{name}", losses[name])
            self.log("charts/SPS", speed)
            self.logs.show(self.step, self.args.total_timesteps, speed)
        if (stop := self.signal) or self.finished or self.crossed(self.options.checkpoint_every):
            self.checkpoint()
        if stop:
            command = shlex.join([sys.executable, __file__, "--run-dir", str(self.folder)])
            raise RunError(f"Stopped and saved at step {self.step:,}. To continue:\n{command}", 128 + stop)
        self.previous = self.step


def check_flags(*groups: Any) -> None:
    for flags in groups:
        for spec in fields(flags):
            flag, value, details = f"--{spec.name.replace('_', '-')}", getattr(flags, spec.name), get_args(spec.type)
            if get_origin(spec.type) is Literal:
                require(value in details, f"{flag} must be one of {details}, not {value!r}.")
            elif get_origin(spec.type) is Annotated and value is not None:
                (kind, low, high), whole = details, details[0] is int
                limits = f"at least {low}" if high == math.inf else f"between {low} and {high}"
                require(low <= value <= high and value < math.inf, f"{flag} must be {limits}, not {value}.")
                require(not whole or value == int(value), f"{flag} must be a whole number, not {value}.")
                setattr(flags, spec.name, kind(value) if whole else float(value))


def check_machine(options: Options, device: str) -> None:
    try:
        torch.zeros(1, device=device).item()
    except Exception as error:
        raise RunError(f"--device {device} is not available here. Try --device cpu.") from error
    compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    require(not options.compile or any(map(shutil.which, compilers)), "--compile needs a C++ compiler, such as g++.")
    if options.track:
        import wandb

        remedy = "--track needs a W&B login. Run `wandb login`, or set WANDB_MODE=offline."
        try:
            require(wandb.setup().settings.mode in ("offline", "disabled") or wandb.login(prompt=False), remedy)
        except wandb.Error as error:
            raise RunError(f"{error}\n{remedy}") from error


def parse_json(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise RunError(f"""--env-kwargs must be a JSON object, such as '{{"wind": false}}', not: {text}""")


def parse_flags(argv: list[str]) -> tuple[Args, Options]:
    """Flags that are not given come from the run in --run-dir, if there is one."""
    types, Spec = tyro.constructors.ConstructorRegistry(), tyro.constructors.PrimitiveConstructorSpec
    number = Spec(1, "INT", lambda s: int(s[0]) if s[0].isdigit() else float(s[0]), np.isscalar, lambda n: [str(n)])
    mapping = Spec(1, "JSON", lambda s: parse_json(s[0]), lambda _: True, lambda d: [json.dumps(d)])
    specs: dict[Any, Any] = {int: number, dict[str, Any]: mapping}  # so that 1e6 is a number of steps
    types.primitive_rule(lambda info: specs.get(info.type))

    def parse(default_args: Args, default_options: Options) -> tuple[Args, Options]:
        def flags(args: Args = default_args, options: Options = default_options) -> tuple[Args, Options]:
            return args, options

        with types:
            return tyro.cli(flags, args=argv, description=__doc__, config=[tyro.conf.OmitArgPrefixes])

    args, options = parse(Args(), Options())
    if options.run_dir and (config := read_config(Path(options.run_dir))):
        args, options = parse(config["args"], config["options"])
    check_flags(args, options)
    return args, options


if __name__ == "__main__":
    try:
        train(*parse_flags(sys.argv[1:]))
    except RunError as stopped:
        print(stopped, file=sys.stderr)
        sys.exit(stopped.status)
    except KeyboardInterrupt:  # before training began
        sys.exit(128 + signal.SIGINT)
# <<< shared: run
