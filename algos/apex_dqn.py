# /// script
# requires-python = ">=3.11"
# dependencies = [
#   "torch>=2.5", "gymnasium[classic-control,mujoco]>=1.3,<2", "numpy>=2", "tyro>=1.0",
#   "tensorboard", "wandb>=0.32", "tqdm", "filelock>=3.30", "psutil",
# ]
# ///
"""Ape-X DQN, with many actors and one learner, for vector observations and Discrete actions.

Actors in processes of their own fill one prioritised replay while the learner learns from it. Each explores with its
own epsilon, and gives its transitions their first priorities. Horgan et al. 2018, arXiv 1803.00933.

    python apex_dqn.py --env-id CartPole-v1

    actor_epsilon  the ladder of epsilons, section 4.1
    dueling        the dueling network of Wang et al. 2016, arXiv 1511.06581
    apex_loss      the double, n-step loss, section 3.1
    explore        the actor, algorithm 1
    update         the learner, algorithm 2

Unlike the paper, the two sides keep in step: while the actors play a chunk, the learner learns from those before it.
So the lag of the actors' weights is fixed, and a run can be repeated. Exponents, n and the ladder are the paper's; the
network, Adam, the batch and the replay suit a CPU.
"""

import collections
import contextlib
import copy
import csv
import errno
import functools
import gc
import hashlib
import importlib
import inspect
import io
import json
import math
import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, cast, get_args, get_origin

import filelock
import gymnasium as gym
import numpy as np
import psutil
import torch
import tyro
from gymnasium.envs.registration import EnvSpec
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
Width = Annotated[int, 1, 16_384]  # of a layer, or of the envs side by side
Size = Annotated[int, 1, 1_000_000]  # of a batch or a rollout
# <<< shared: flag types


@dataclass
class Args:
    """What is learned."""

    env_id: str = "CartPole-v1"  # a Gymnasium id, my_module:MyEnv-v0, or my_module:a_class_or_function
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # a JSON object for the env's constructor
    env_wrappers: list[str] = field(default_factory=list, kw_only=True)  # module:name ..., each with optional JSON
    train_wrappers: list[str] = field(default_factory=list, kw_only=True)  # the same, for training alone
    init_from: str = field(default="", kw_only=True)  # a run folder or .pt file whose agent this new run starts from
    seed: Natural = 1  # fixes the whole run
    total_timesteps: Count = 200_000  # env transitions, summed over all actors
    num_envs: Width = 4  # actors, each with one env
    num_steps: Size = 100  # steps of each actor in a chunk, after which it gets new weights
    hidden_size: Width = 128  # width of the two hidden layers
    buffer_size: Count = 20_000  # transitions kept for replay; it always holds a chunk of every actor
    batch_size: Size = 128  # transitions in each update
    learning_starts: Natural = 2000  # steps before the first update
    train_frequency: Count = 16  # steps between updates
    learning_rate: NonNegative = 5e-4  # Adam's step size
    gamma: Fraction = 0.99  # discount factor
    n_step: Annotated[int, 1, 10_000] = 3  # rewards summed before the bootstrap
    target_network_frequency: Count = 2000  # steps between copies to the target network
    epsilon: Fraction = 0.4  # the first actor's chance of a random action
    epsilon_alpha: NonNegative = 7.0  # the last actor's is epsilon to the power of 1 + this
    prioritized_replay_alpha: Fraction = 0.6  # a priority is the TD error to this power
    prioritized_replay_beta: Fraction = 0.4  # how much of the sampling's bias is undone
    max_grad_norm: NonNegative = 40.0  # clip the gradient to this norm; 0: never


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, hidden),
        nn.ReLU(inplace=True),
        nn.Linear(hidden, hidden),
        nn.ReLU(inplace=True),
        nn.Linear(hidden, outputs),
    )


def dueling(value: Tensor, advantage: Tensor) -> Tensor:
    """Actions are on axis 1. Removing their mean leaves only one way to split Q into the two."""
    return value + advantage - advantage.mean(1, keepdim=True)


class DuelingNetwork(nn.Module):
    def __init__(self, obs_size: int, hidden: int, num_actions: int) -> None:
        super().__init__()
        self.layers = mlp(obs_size, hidden, 1 + num_actions)

    def forward(self, obs: Tensor) -> Tensor:
        output = self.layers(obs)
        return dueling(output[:, :1], output[:, 1:])


class Agent(nn.Module):
    def __init__(self, env: Any, args: Args) -> None:
        super().__init__()
        require(isinstance(env.action_space, Discrete), wrong_actions(env.action_space))
        self.num_actions = int(env.action_space.n)
        self.first_action = int(env.action_space.start)
        self.q = DuelingNetwork(gym.spaces.flatdim(env.observation_space), args.hidden_size, self.num_actions)
        self.target_q = copy.deepcopy(self.q).requires_grad_(False)

    def values(self, obs: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            return self.q(to_torch(obs, self)).cpu().numpy()

    def act(self, obs: np.ndarray) -> np.ndarray:
        """The env's action for the env's observation, without exploration."""
        action = self.values(np.atleast_2d(obs)).argmax(1)
        return self.first_action + action.reshape(obs.shape[:-1])


class Chunk(NamedTuple):  # what one actor sends; each field has a row for each of its steps
    first: np.ndarray  # whether the step begins an episode
    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    error: np.ndarray


class Batch(NamedTuple):
    obs: Tensor
    action: Tensor
    reward: Tensor  # summed over n steps
    next_obs: Tensor  # n steps later
    discount: Tensor  # gamma^n, or 0 after a termination; a time limit is not one


def actor_epsilon(index: int, actors: int, epsilon: float, alpha: float) -> float:
    """From bold to nearly greedy. Between them they cover early and late learning, so none needs a schedule."""
    return epsilon ** (1 + alpha * index / max(actors - 1, 1))


def first_errors(
    q: np.ndarray, next_q: np.ndarray, reward: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, args: Args
) -> np.ndarray:
    """An actor's own n-step TD errors, from the values of the actions taken and of the best ones after them."""
    rows = np.arange(len(reward))
    windows = np.minimum(rows[:, None] + np.arange(args.n_step), rows[-1])
    cut = truncated[windows] | (windows == rows[-1])  # the chunk's end cuts a return short, as a time limit does
    total, discount, steps = n_step_return(reward[windows], terminated[windows], cut, args.gamma)
    return np.abs(total + discount * next_q[rows + steps - 1] - q)


def priority(error: np.ndarray, alpha: float) -> np.ndarray:
    return (error + 1e-6) ** alpha  # never 0, so that every transition can be drawn


def explore(actor: "Actor", weights: dict[str, np.ndarray], step: int, args: Args) -> Chunk:
    """One actor's work, in its own process."""
    agent = actor.agent
    agent.q.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    epsilon = actor_epsilon(actor.index, args.num_envs, args.epsilon, args.epsilon_alpha)
    rng = np.random.default_rng(stream_seed(args.seed, "actor", actor.index, step))
    steps = []
    for _ in range(args.num_steps):
        seen = np.array(actor.obs, np.float32)
        choice = rng.integers(agent.num_actions) if rng.random() < epsilon else agent.values(seen[None]).argmax()
        begins = actor.first
        outcome = actor.take(agent.first_action + choice)
        steps.append((begins, seen, choice, *outcome))
    first, obs, action, next_obs, reward, terminated, truncated = map(np.array, zip(*steps, strict=True))
    q = agent.values(obs)[np.arange(len(obs)), action]
    error = first_errors(q, agent.values(next_obs).max(1), reward, terminated, truncated, args)
    return Chunk(first, obs, action, reward, next_obs, terminated, error)


def next_value(target_q: Tensor, choosing_q: Tensor) -> Tensor:
    """One network chooses the action and the target values it. If they are the same, noise inflates the maximum."""
    return target_q.gather(1, choosing_q.argmax(1, keepdim=True)).squeeze(1)


def apex_loss(agent: Agent, batch: Batch, weight: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """`weight` undoes the bias of sampling by priority."""
    with torch.no_grad():
        target = batch.reward + batch.discount * next_value(agent.target_q(batch.next_obs), agent.q(batch.next_obs))
    q = agent.q(batch.obs).gather(1, batch.action[:, None]).squeeze(1)
    errors = (target - q).abs()
    loss = 0.5 * (weight * errors.square()).mean()
    return loss, {"td_loss": loss, "q_values": q.mean(), "errors": errors}


def update(agent: Agent, optimizer: "Minimizer", buffer: "FrameReplay", priorities: "Priorities", run: "Run") -> dict:
    args = run.args
    slots, weight = priorities.sample(args.batch_size, args.prioritized_replay_beta, run.rng)
    batch = Batch(*all_to_torch(buffer.get(slots, args.n_step, args.gamma), agent))
    losses = optimizer.minimize(apex_loss, agent, batch, to_torch(weight, agent))
    errors = losses.pop("errors").cpu().numpy()
    priorities.set(slots, priority(errors, args.prioritized_replay_alpha))
    return losses


def sync_target(agent: Agent) -> None:
    agent.target_q.load_state_dict(agent.q.state_dict())


def store(chunks: list[Chunk], buffer: "FrameReplay", priorities: "Priorities", args: Args) -> None:
    """Each actor has a column of the replay, so the order does not depend on which of them was quickest."""
    *columns, errors = (np.stack(field, axis=1) for field in zip(*chunks, strict=True))
    slots = np.concatenate([buffer.add(*row) for row in zip(*columns, strict=True)])
    priorities.set(slots, priority(errors.ravel(), args.prioritized_replay_alpha))


def train(args: Args, options: "Options | None" = None) -> Agent:
    args = keep_former_defaults(args, options)  # matters only when an older run is continued
    with Run(args, options or Options()) as run:
        steps_at_once = args.num_envs * args.num_steps
        capacity = max(args.buffer_size, steps_at_once)
        agent = Agent(run.eval_env, args).to(run.device)
        adam = torch.optim.Adam(agent.q.parameters(), args.learning_rate, fused=True)
        optimizer = Minimizer(adam, run, args.max_grad_norm)
        buffer = FrameReplay(run.eval_env, min(capacity, args.total_timesteps + steps_at_once), args.num_envs)
        priorities = Priorities(buffer.rows * args.num_envs)
        actors = Actors(run)
        run.begin(agent=agent, optimizer=optimizer, buffer=buffer, priorities=priorities, envs=actors)

        while not run.finished:
            actors.start({name: weight.cpu().numpy() for name, weight in agent.q.state_dict().items()}, run.step)
            losses: dict[str, Any] = {}
            for step in range(run.step - steps_at_once + 1, run.step + 1):  # the steps of the chunks before
                if step > args.learning_starts and step % args.train_frequency == 0:
                    losses = update(agent, optimizer, buffer, priorities, run)
                if step > 0 and step % args.target_network_frequency == 0:
                    sync_target(agent)
            store(actors.finish(), buffer, priorities, args)
            run.end_iteration(losses)
    return agent


# ======================================================================================================================
# The algorithm ends here. Next is what it stands on. A marked block is the same in every script that has it.
# ======================================================================================================================


# >>> shared: minimizer
class Minimizer:
    """Takes gradient steps: `minimize(loss_fn, *inputs)` returns the figures that `loss_fn` gives beside its loss."""

    def __init__(self, optimizer: Any, run: "Run", max_grad_norm: float = 0.0, compilable: bool = True) -> None:
        self.optimizer = optimizer
        self.max_grad_norm = max_grad_norm
        self.params = [param for group in optimizer.param_groups for param in group["params"] if param.requires_grad]
        # With --compile, the loss and its gradient become one graph. Compiling more, or less, gains little.
        self.differentiate = run.compile(self.gradients) if compilable else self.gradients

    def gradients(self, loss_fn: Callable, *inputs: Any) -> tuple[Sequence[Tensor], dict[str, Tensor]]:
        loss, figures = loss_fn(*inputs)
        grads = torch.autograd.grad(loss, self.params, materialize_grads=True)  # for these parameters only
        if self.max_grad_norm:
            grads = clip_gradients(grads, self.max_grad_norm)
        return grads, {name: value.detach() for name, value in figures.items()}

    def minimize(self, loss_fn: Callable, *inputs: Any) -> dict[str, Tensor]:
        grads, figures = self.differentiate(loss_fn, *inputs)
        for param, grad in zip(self.params, grads, strict=True):
            param.grad = grad.contiguous()  # a fused optimiser assumes the parameter's own memory layout
        with no_denormals():
            self.optimizer.step()
        return figures

    def set_learning_rate(self, learning_rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(copy.deepcopy(state))  # a copy lets go of the checkpoint's file


@contextlib.contextmanager
def no_denormals() -> Iterator[None]:
    """Rounds numbers under 1e-38 to 0. A dead ReLU's momentum decays to those, and Intel CPUs are slow on them."""
    was_on = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_on)


def clip_gradients(grads: Sequence[Tensor], max_norm: float) -> tuple[Tensor, ...]:
    """Shrinks them all by one factor, if together they are longer than `max_norm`."""
    norm = torch.cat([grad.flatten() for grad in grads]).norm()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    return torch._foreach_mul(list(grads), factor)


# <<< shared: minimizer


# >>> shared: frame replay
def n_step_return(reward: np.ndarray, terminated: np.ndarray, cut: np.ndarray, gamma: float) -> tuple[np.ndarray, ...]:
    """For windows of shape (batch, n): the return, the discount on the value after it, and how many steps it took."""
    inside = np.ones_like(cut)
    inside[:, 1:] = np.logical_and.accumulate(~(terminated | cut)[:, :-1], axis=1)
    steps = inside.sum(1)
    total = (reward * inside) @ gamma ** np.arange(reward.shape[1])
    return total, gamma**steps * ~(terminated & inside).any(1), steps


class FrameReplay:
    """The latest transitions, in a ring with a column for each env. A transition's slot is row * num_envs + column.

    Of a stack of frames only the newest is stored; stacks are rebuilt on the way out. A vector is a stack of one.
    """

    def __init__(self, env: Any, capacity: int, num_envs: int) -> None:
        self.shape = env.observation_space.shape
        self.rows = math.ceil(capacity / num_envs)
        self.num_envs = num_envs
        self.count = 0  # rows added so far; row t of them is at t % rows
        is_image = len(self.shape) > 1
        self.stack: int = self.shape[0] if is_image else 1
        dtype = np.dtype(np.uint8 if is_image else np.float32)
        frame_size = math.prod(self.shape) // self.stack
        self.replay_summary = check_replay_size(capacity, frame_size * dtype.itemsize + 14)
        ring = (self.rows, num_envs)
        self.frames = np.zeros((self.rows + self.stack, num_envs, frame_size), dtype)  # the oldest row needs its past
        self.last_frames: dict[int, np.ndarray] = {}  # by slot: where the next row belongs to another episode
        self.age = np.zeros(ring, np.uint8)  # steps since the episode began, counted up to `stack`
        self.reward = np.zeros(ring, np.float32)
        self.terminated = np.zeros(ring, bool)
        if isinstance(env.action_space, Discrete):
            self.action: np.ndarray = np.zeros(ring, int)
        else:
            self.action = np.zeros((*ring, gym.spaces.flatdim(env.action_space)), np.float32)

    def __len__(self) -> int:
        return min(self.count, self.rows) * self.num_envs

    def add(self, first: np.ndarray, *transition: np.ndarray) -> np.ndarray:
        """Stores obs, action, reward, next_obs, terminated, and returns the slots. `first` marks new episodes."""
        obs, action, reward, next_obs, terminated = transition
        t = self.count
        row = t % self.rows
        previous = (t - 1) % self.rows
        for i in range(self.num_envs):
            if first[i] and t > 0:
                self.last_frames[previous * self.num_envs + i] = self.frames[t % len(self.frames), i].copy()
            self.last_frames.pop(row * self.num_envs + i, None)
            self.age[row, i] = 0 if first[i] else min(self.age.item(previous, i) + 1, self.stack)
        self.frames[t % len(self.frames)] = obs.reshape(self.num_envs, self.stack, -1)[:, -1]
        self.frames[(t + 1) % len(self.frames)] = next_obs.reshape(self.num_envs, self.stack, -1)[:, -1]
        self.action[row] = action
        self.reward[row] = reward
        self.terminated[row] = terminated
        self.count += 1
        return np.arange(row * self.num_envs, (row + 1) * self.num_envs)

    def stacks(self, t: np.ndarray, column: np.ndarray, ahead: int) -> np.ndarray:
        """The stacks of step t: its obs, or with `ahead` = 1 its next_obs. An episode's first frame fills the past."""
        back = np.minimum(np.arange(self.stack)[::-1] - ahead, self.age[t % self.rows, column, None])
        return self.frames[(t[:, None] - back) % len(self.frames), column[:, None]]

    def get(self, slots: np.ndarray, n_step: int, gamma: float) -> list[np.ndarray]:
        """Returns obs, action, reward, next_obs, discount, spanning n steps, or fewer if the episode's data ends."""
        row, column = np.divmod(slots, self.num_envs)
        newest = self.count - 1
        t = newest - (newest - row) % self.rows
        window = t[:, None] + np.arange(n_step)
        cut = (self.age[(window + 1) % self.rows, column[:, None]] == 0) | (window >= newest)
        cells = (window % self.rows, column[:, None])
        reward, discount, steps = n_step_return(self.reward[cells], self.terminated[cells], cut, gamma)
        last = t + steps - 1
        obs = self.stacks(t, column, 0)
        next_obs = self.stacks(last, column, 1)
        last_slots = last % self.rows * self.num_envs + column
        for i, slot in enumerate(last_slots.tolist()):
            if slot in self.last_frames:
                next_obs[i, -1] = self.last_frames[slot]
        shape = (len(slots), *self.shape)
        return [obs.reshape(shape), self.action[row, column], reward, next_obs.reshape(shape), discount]

    def state_dict(self) -> dict[str, Any]:
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return {
            "count": self.count,
            "arrays": {name: array[: self.count + 1] for name, array in arrays.items()},
            "last_slots": list(self.last_frames),
            "last_frames": np.array(list(self.last_frames.values())),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        frames = [np.copy(frame) for frame in state["last_frames"].numpy()]
        self.last_frames = dict(zip(state["last_slots"], frames, strict=True))
        for name, saved in state["arrays"].items():
            getattr(self, name)[: len(saved)] = saved.numpy()


# <<< shared: frame replay


# >>> shared: memory
def check_replay_size(transitions: int, bytes_each: int) -> str:
    """Refuses a replay that would get the run killed once it has filled. Returns its size in words."""
    size = transitions * bytes_each / 1e9
    memory = min(memory_limits()) / 1e9
    require(size < memory, f"Replay needs {size:,.1f} GB, and this job may use {memory:,.1f} GB. Lower --buffer-size.")
    return f"Replay holds {transitions:,} steps in {size:,.2f} GB."


def memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """In bytes: the machine's memory, what Slurm has granted, and the limit of each control group above us."""
    yield psutil.virtual_memory().total
    per_node = int(os.environ.get("SLURM_MEM_PER_NODE", 0))
    per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0))
    if megabytes := per_node or per_cpu * int(os.environ.get("SLURM_CPUS_ON_NODE", 0)):
        yield megabytes * 2**20
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        group = Path(line.split(":", 2)[-1].lstrip("/"))
        for folder in (group, *group.parents):
            for name in (f"{folder}/memory.max", f"memory/{folder}/memory.limit_in_bytes"):  # versions 2 and 1
                with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                    yield int((root / "sys/fs/cgroup" / name).read_text())


# <<< shared: memory


# >>> shared: priorities
class Priorities:
    """Samples slots in proportion to their priority. A sum tree: node i holds the sum of nodes 2i and 2i + 1."""

    def __init__(self, size: int) -> None:
        self.depth = (size - 1).bit_length()
        self.highest = 1.0
        self.used = 0  # the last slot that has a priority
        self.tree = np.zeros(2 * 2**self.depth)
        self.leaves = self.tree[2**self.depth :]

    def set(self, slots: np.ndarray, priority: Any) -> None:
        self.leaves[slots] = priority
        self.highest = float(np.max(priority, initial=self.highest))
        self.used = int(slots.max(initial=self.used))
        nodes = slots + len(self.leaves)
        for _ in range(self.depth):  # the whole batch climbs one level at a time
            nodes >>= 1
            self.tree[nodes] = self.tree[2 * nodes] + self.tree[2 * nodes + 1]

    def sample(self, size: int, beta: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Slots, and the importance weights that undo the bias of their sampling, scaled so that the largest is 1."""
        mass = (np.arange(size) + rng.random(size)) / size * self.tree[1]  # one draw from each of `size` equal parts
        nodes = np.ones(size, int)
        for _ in range(self.depth):
            left = self.tree[2 * nodes]
            go_right = (mass >= left) & (self.tree[2 * nodes + 1] > 0)  # rounding must not lead to an empty slot
            mass = mass - left * go_right
            nodes = 2 * nodes + go_right
        return nodes - len(self.leaves), (self.tree[nodes].min() / self.tree[nodes]) ** beta

    def state_dict(self) -> dict[str, Any]:
        return {"leaves": self.leaves[: self.used + 1], "highest": self.highest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.set(np.arange(len(state["leaves"])), state["leaves"].numpy())
        self.highest = state["highest"]


# <<< shared: priorities


# >>> shared: flat env
def make_env(args: Args, **kwargs: Any) -> gym.Env:
    """One env whose observations are flat vectors of floats. Keywords go to `gym.make`."""
    return flatten_observations(gym_make(args, **kwargs))


# <<< shared: flat env


# >>> shared: flatten
def flatten_observations(env: gym.Env) -> gym.Env:
    space = env.observation_space
    require_fixed_size(space)
    if isinstance(space, Box) and len(space.shape) == 1 and space.dtype in (np.float32, np.float64):
        return env
    return gym.wrappers.DtypeObservation(gym.wrappers.FlattenObservation(env), np.float32)


def has_fixed_size(space: gym.Space) -> bool:
    try:
        return gym.spaces.flatdim(space) >= 0
    except (NotImplementedError, ValueError):  # a space of the env's own, a sequence or a graph
        return False


def require_fixed_size(space: gym.Space) -> None:
    if has_fixed_size(space):
        return
    parts = space.spaces if isinstance(space, gym.spaces.Dict) else {}
    usable = [key for key, part in parts.items() if has_fixed_size(part)]
    require(usable, f"Observations of {space} have no fixed size. Give them one with --env-wrappers.")
    others = ", ".join(key for key in parts if key not in usable)
    wrapper = shell_command(["gymnasium.wrappers:FilterObservation", json.dumps({"filter_keys": usable})])
    raise RunError(f"The observation's {others} has no fixed size. To leave it out, add:\n--env-wrappers {wrapper}")


# <<< shared: flatten


# >>> shared: user env
OLD_API = "In Gymnasium, reset(*, seed=None, options=None) returns (obs, info), and step returns (obs, reward,"
OLD_API += " terminated, truncated, info). Change the env, or wrap it in shimmy.GymV21CompatibilityV0."
ENV_ID_HINT = "Check --env-id and --env-kwargs. An env from another package is written package:id."
ENV_PACKAGES = ("minigrid", "magent2", "mpe2", "pettingzoo", "lbforaging", "highway_env", "gymnasium_robotics")


def gym_make(args: Args, **kwargs: Any) -> gym.Env:
    """The user's env, in its --env-wrappers. Keywords go to `gym.make`."""
    return apply_wrappers(make_base_env(args, **kwargs), args.env_wrappers)


def make_base_env(args: Args, **kwargs: Any) -> gym.Env:
    """`gym.make`, telling a mistyped flag from a fault in the env."""
    warnings.filterwarnings("ignore", ".*is out of date")  # published scores are on the older versions
    if "mujoco" in sys.modules:  # it warned about its model files for the first env, and would for every other
        warnings.filterwarnings("ignore", "compiler attribute .* is deprecated")
        sys.modules["mujoco"].set_mju_user_warning(warnings.warn)
    keywords = {key: from_json(value) for key, value in args.env_kwargs.items()} | kwargs
    try:
        return gym.make(find_env(args.env_id), **keywords)
    except Exception as error:
        name = name_of(args.env_id)
        is_old = re.search("Gym is incompatible|must inherit from the gymnasium.Env", str(error))
        require(not is_old, f"{name} does not give a gymnasium.Env.\n{OLD_API}")
        signs = ["Malformed environment ID", *(f"keyword argument '{key}'" for key in args.env_kwargs)]
        lacks_argument = re.match(r"\S+\(\) missing \d+ required .*environment creator", str(error))
        unknown = gym.error.UnregisteredEnv | gym.error.DeprecatedEnv | gym.error.DependencyNotInstalled
        if isinstance(error, unknown) or lacks_argument or any(sign in str(error) for sign in signs):
            raise RunError(f"Cannot make {name}: {error}\n{ENV_ID_HINT}") from error
        raise


def find_env(env_id: Any) -> str | EnvSpec:
    """What `gym.make` takes: a registered id as it is, and a class or a function in a spec of its own."""
    if callable(env_id):
        return EnvSpec("Unregistered", env_id)
    if ":" not in env_id:
        return env_id
    module_name, name = env_id.split(":", 1)
    module = import_module(module_name)
    namesakes = [spec for spec in gym.registry.values() if spec.name == name]
    registered = any(not str(spec.entry_point).startswith("gymnasium.") for spec in namesakes)  # not Gymnasium's Taxi
    is_attribute = hasattr(module, name) or not namesakes
    if not registered and is_attribute and name.replace(".", "").isidentifier():
        return EnvSpec("Unregistered", find_callable(env_id))
    require("<" not in name, f"{env_id} cannot be imported. Define it at the top level of a module.")
    return env_id


def import_module(name: str) -> Any:
    """From the installed packages, or from the current folder."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    problem = f"No module named '{name}'. Install it, or start in its folder. Write my_module:name, without .py."
    require(name and not name.startswith(".") and not name.endswith(".py"), problem)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        require(error.name not in ENV_PACKAGES, f"This env needs a package: pip install {error.name}")
        require(not f"{name}.".startswith(f"{error.name}."), problem)
        raise  # the module is there, and one of its own imports failed


def find_callable(name: str) -> Callable:
    module_name, _, path = name.partition(":")
    require(path, f"{name} must be written module:name, such as gymnasium.wrappers:TimeAwareObservation.")
    found = import_module(module_name)
    for attribute in path.split("."):
        found = getattr(found, attribute, None)
    require(callable(found), f"{module_name} has no class or function {path}. It must be in an importable module.")
    return found


def parse_wrappers(words: Sequence[Any]) -> list[tuple[Callable, dict[str, Any]]]:
    """Each wrapper with its keywords. They are a JSON object after its name, in the same word or the next."""
    wrappers: list[tuple[Callable, dict[str, Any]]] = []
    for word in words:
        if callable(word):
            wrappers.append((word, {}))
            continue
        text = word if isinstance(word, str) else json.dumps(to_json(word))
        name, brace, rest = text.partition("{")
        require("=" not in name.strip(" :="), f"""A wrapper's keywords are JSON, as in '{{"size": 2}}', not {name}.""")
        if name.strip():
            wrappers.append((find_callable(name.strip(" :=")), {}))
        if brace:
            require(wrappers, f"The keywords {text} must follow the name of a wrapper.")
            _, keywords = wrappers[-1]
            keywords.update(from_json(parse_json(brace + rest, "A wrapper's keywords")))
    return wrappers


def apply_wrappers(env: gym.Env, words: Sequence[Any]) -> gym.Env:
    for wrapper, keywords in parse_wrappers(words):
        try:
            inspect.signature(wrapper).bind(env, **keywords)
        except TypeError as error:
            raise RunError(f"Cannot apply {name_of(wrapper)}: {error}. Its keywords follow it, as JSON.") from error
        own_statistics = "NormalizeObservation would start afresh in evaluation and in play. Use --norm-obs, or scale."
        require(wrapper is not gym.wrappers.NormalizeObservation, own_statistics)
        try:
            env = wrapper(env, **keywords)
        except Exception as error:
            is_users = not wrapper.__module__.startswith(("gymnasium.", "plainrl."))  # then its traceback helps
            require(is_users, f"Cannot apply {name_of(wrapper)}: {first_line(error)}")
            raise
        require(hasattr(env, "step"), f"The wrapper {name_of(wrapper)} must return an env, not {env!r}.")
    return env


class OwnReturn(gym.Wrapper):
    """Sits beneath --train-wrappers and sums the env's own rewards, which are the ones to log."""

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.own_return = 0.0
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = step_env(self.env, action)
        self.own_return += reward
        return obs, reward, terminated, truncated, info


def make_training_env(args: Args) -> gym.Env:
    """`make_env`, with --train-wrappers straight after --env-wrappers: before the script prepares observations."""

    def add_train_wrappers(env: gym.Env) -> gym.Env:
        shaped = apply_wrappers(OwnReturn(env), args.train_wrappers)
        same = shaped.observation_space == env.observation_space and shaped.action_space == env.action_space
        require(same, "--train-wrappers must keep the env's spaces, which evaluation shares. Use --env-wrappers.")
        return shaped

    if not args.train_wrappers:
        return make_env(args)
    wrappers: list[Any] = [*args.env_wrappers, add_train_wrappers]
    return make_env(replace(args, env_wrappers=wrappers))


def reset_env(env: gym.Env, seed: int | None) -> tuple[Any, dict[str, Any]]:
    """`env.reset`, with a remedy for the old Gym API."""
    problem = f"The env's reset is that of the old Gym API.\n{OLD_API}"
    try:
        result = env.reset(seed=seed)
    except TypeError as error:
        require(not re.search(r"reset\(\) got an unexpected keyword argument '(seed|options)'", str(error)), problem)
        raise
    require(isinstance(result, tuple) and len(result) == 2, problem)
    return result


def step_env(env: gym.Env, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
    """`env.step`, with the reward as a float, and a remedy for the old Gym API."""
    try:
        obs, reward, terminated, truncated, info = env.step(action)
    except ValueError as error:
        require("(expected 5, got 4)" not in str(error), f"The env's step is that of the old Gym API.\n{OLD_API}")
        raise
    if not isinstance(reward, float | int):
        reward = np.asarray(reward)
        require(reward.size == 1, f"A reward must be one number, not {reward.size}. Sum them with --env-wrappers.")
        reward = reward.item()
    return obs, float(reward), terminated, truncated, info


# <<< shared: user env


# >>> shared: envs
class Step(NamedTuple):
    obs: Any  # what to act on next: after an episode's end, the first observation of the next
    next_obs: Any  # what the action led to
    reward: Any
    terminated: Any
    truncated: Any
    info: Any


class Recorder(gym.Wrapper):
    """Seeds each episode and keeps its actions. Few simulators can be saved, but an episode can be played again."""

    MAX_ACTIONS = 30_000  # an endless episode must not fill the memory

    def __init__(self, args: Args, index: int, env: gym.Env | None = None) -> None:
        super().__init__(make_training_env(args) if env is None else env)
        self.run_seed = args.seed
        self.index = index
        self.shaped = bool(args.train_wrappers)
        self.episode = 0
        self.info: dict[str, Any] = {}  # the one that came with `obs`
        self.generators: Generators | None = None  # set in a worker, where no agent draws from them

    def begin(self, seed: int) -> np.ndarray:
        obs, self.info = reset_env(self.env, seed)
        return obs

    def restart(self) -> np.ndarray:
        self.episode += 1
        self.actions: list[Any] = []
        self.length = 0
        self.total = 0.0
        seed = stream_seed(self.run_seed, "train", self.index, self.episode)
        if self.generators:
            self.generators.seed(seed)
        self.obs = self.begin(seed)
        return self.obs

    def advance(self, actions: Any) -> Step:
        """Takes this env's action, out of those for all envs. An episode that ends is restarted at once."""
        action = actions[self.index]
        if self.length < self.MAX_ACTIONS:
            self.actions.append(action.tolist())
        next_obs, reward, terminated, truncated, info = step_env(self, action)
        self.obs = next_obs
        self.info = info
        self.length += 1
        self.total += reward
        if terminated or truncated:
            next_obs = np.copy(next_obs)  # the env may reuse its array
            own_return = self.get_wrapper_attr("own_return") if self.shaped else self.total
            info = info | {"episodic_return": own_return, "episodic_length": self.length}
            self.restart()
        return Step(self.obs, next_obs, reward, bool(terminated), bool(truncated), info)

    def current_info(self) -> dict[str, Any]:
        return self.info

    def record(self) -> dict[str, Any]:
        checksum = zlib.crc32(np.asarray(self.obs).tobytes())
        return {"actions": self.actions, "outcome": [self.episode, self.length, self.total, checksum]}

    def replay(self, records: list[dict[str, Any]]) -> tuple[np.ndarray, bool, bool]:
        """Returns the observation, whether it is an episode's first, and whether the recorded episode is back."""
        record = records[self.index]
        self.episode = record["outcome"][0] - 1
        self.restart()
        for action in np.array(record["actions"], self.action_space.dtype):
            self.advance({self.index: action})
        restored = self.record()["outcome"] == record["outcome"]
        if not restored:
            self.restart()
        return self.obs, self.length == 0, restored

    def ignore_signals(self) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)


class LocalPool:
    """Recorders in this process. A plain loop, since SyncVectorEnv costs more than a small env's step."""

    def __init__(self, recorders: list[Recorder]) -> None:
        self.recorders = recorders

    def each(self, method: str, *inputs: Any) -> list[Any]:
        return [getattr(recorder, method)(*inputs) for recorder in self.recorders]


class Worker(gym.Wrapper):
    """A Recorder in a process of its own."""

    def __init__(self, make: Callable[[], Recorder], seed: int, spec: EnvSpec | None) -> None:
        if spec:  # a spawned process has not seen what the caller registered
            gym.registry.setdefault(spec.id, spec)
        with Generators().borrowed(seed):  # forked processes would all draw the same from np.random
            recorder = make()
        recorder.generators = Generators()
        super().__init__(recorder)

    def answer(self, method: str, *inputs: Any) -> tuple[Any, str]:
        """The result, or a message. Our classes stay out of the pipe, as a spawned process has copies of them."""
        try:
            result = getattr(self.env, method)(*inputs)
        except RunError as error:
            return None, str(error)
        return tuple(result) if isinstance(result, Step) else result, ""


class WorkerPool:
    """Recorders in worker processes."""

    def __init__(self, makers: list[Callable[[], Recorder]], seed: int, spec: EnvSpec | None) -> None:
        seeds = [stream_seed(seed, "worker", index) for index in range(len(makers))]
        workers = [functools.partial(Worker, make, own, spec) for make, own in zip(makers, seeds, strict=True)]
        gc.collect()  # a forked worker must inherit no garbage: freeing an emulator whose threads are gone crashes it
        self.workers = gym.vector.AsyncVectorEnv(workers, shared_memory=False)
        self.waiting = False

    def each(self, method: str, *inputs: Any) -> list[Any]:
        self.send(method, *inputs)
        return self.receive()

    def send(self, method: str, *inputs: Any) -> None:
        self.waiting = True
        with self.naming_the_dead():
            self.workers.call_async("answer", method, *inputs)

    def receive(self) -> list[Any]:
        with self.naming_the_dead():
            answers = self.workers.call_wait()
        self.waiting = False
        for _, problem in answers:
            require(not problem, problem)
        return [result for result, _ in answers]

    @contextlib.contextmanager
    def naming_the_dead(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            time.sleep(0.2)  # a dying process closes its pipe before it has an exit code
            for index, process in enumerate(self.workers.processes):
                if code := process.exitcode:
                    cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
                    problem = f"The worker of env {index} died ({cause}): the env crashed, or memory ran out."
                    raise RunError(f"{problem} The last checkpoint stays.", 1) from None
            raise

    def close(self) -> None:
        if not self.waiting:  # otherwise one has died or hangs, and would never answer
            with contextlib.suppress(OSError, EOFError):
                self.workers.close()
        self.workers.closed = True
        for process in self.workers.processes:
            process.kill()
            process.join()


class Envs:
    """Envs side by side. `obs` is what to act on next, and `first` marks where it begins an episode."""

    def __init__(self, run: "Run", recorder: type[Recorder] = Recorder) -> None:
        self.run = run  # for a variant's use. Stepping needs only the next three.
        self.clock = run.clock
        self.log = run.log
        self.info_reader = run.info_reader
        self.dtype = run.eval_env.observation_space.dtype
        self.pool = open_pool(run, recorder)
        self.local = self.pool.recorders if isinstance(self.pool, LocalPool) else []
        self.workers = self.pool.workers if isinstance(self.pool, WorkerPool) else None
        self.infos: Sequence[dict[str, Any]] = ()  # the ones that came with the latest step's next_obs
        self.restart()

    @property
    def current_infos(self) -> Sequence[dict[str, Any]]:
        """The ones that came with `obs`: where an episode begins, from its reset."""
        return self.each("current_info")

    def each(self, method: str, *inputs: Any) -> Sequence[Any]:
        """Calls a method of every Recorder."""
        return self.pool.each(method, *inputs)

    def restart(self) -> None:
        self.obs = np.array(self.each("restart"), self.dtype)
        self.first = np.ones(len(self.obs), bool)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Returns next_obs, reward, terminated, truncated. Where an episode ended, next_obs is its true last one."""
        self.clock.require_finite("The env's observation", self.obs)
        self.clock.step += len(action)
        self.clock.require_finite("The policy's action", action)
        steps = Step(*zip(*self.each("advance", action), strict=True))  # each field has an entry for each env
        next_obs = np.array(steps.next_obs, self.dtype)
        reward = np.array(steps.reward)
        terminated = np.array(steps.terminated)
        truncated = np.array(steps.truncated)
        self.clock.require_finite("The env's observation", next_obs)
        self.clock.require_finite("The env's reward", reward)
        self.obs = np.array(steps.obs, self.dtype)
        self.first = terminated | truncated
        self.infos = steps.info
        for index in self.first.nonzero()[0]:
            self.log_episode(self.infos[index])
        return next_obs, reward, terminated, truncated

    def log_episode(self, info: dict[str, Any]) -> None:
        self.log("charts/episodic_return", info["episodic_return"])
        self.log("charts/episodic_length", info["episodic_length"])
        for key, value in self.info_reader.read(info).items():
            self.log(f"charts/{key}", value)

    def state_dict(self) -> dict[str, Any]:
        return {"records": list(self.each("record"))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        obs, first, restored = zip(*self.each("replay", state["records"]), strict=True)
        self.obs = np.array(obs, self.dtype)
        self.first = np.array(first)
        if not all(restored):
            warn("an episode in progress was too long to replay, or came out differently. A fresh one starts.")

    def close_workers(self, workers: gym.vector.AsyncVectorEnv) -> None:
        """Closes them before the run would."""
        if isinstance(self.pool, WorkerPool) and workers is self.workers:
            self.pool.close()


def open_pool(run: "Run", recorder: type[Recorder]) -> LocalPool | WorkerPool:
    """The run closes it. With no evaluation, the run's first env is not left open beside it."""
    makers: list[Callable] = [functools.partial(recorder, run.args, index) for index in range(run.args.num_envs)]
    spare = None if run.options.eval_episodes else run.evaluator.release_env()
    if not run.options.async_envs:
        if spare is not None:
            makers[0] = functools.partial(makers[0], spare)
        return LocalPool([run.enter_context(make()) for make in makers])
    if spare is not None:
        spare.close()
    made_from = run.eval_env.unwrapped.spec
    pool = WorkerPool(makers, run.args.seed, gym.registry.get(made_from.id) if made_from else None)
    run.callback(pool.close)
    pool.each("ignore_signals")  # they must outlive a signal, to hand over their episodes
    return pool


# <<< shared: envs


class Actor(Recorder):
    """An env with a network of its own, on the CPU. With --no-async-envs it is in the learner's process."""

    def __init__(self, args: Args, index: int, env: gym.Env | None = None) -> None:
        super().__init__(args, index, env)
        self.args = args
        with torch.random.fork_rng(devices=[]):  # its weights will be replaced, and must cost the learner no draws
            self.agent = Agent(self, args)
        self.last_infos: list[dict[str, Any]] = []  # of the episodes that ended in this chunk

    @property
    def first(self) -> bool:
        return self.length == 0

    def take(self, action: Any) -> tuple[np.ndarray, float, bool, bool]:
        step = self.advance({self.index: action})
        if step.terminated or step.truncated:
            self.last_infos.append(step.info)
        return np.copy(step.next_obs), step.reward, step.terminated, step.truncated

    def play_chunk(self, weights: dict[str, np.ndarray], step: int) -> tuple[tuple, list[dict[str, Any]]]:
        if self.generators:  # in a worker, which has one core at most
            torch.set_num_threads(1)
        self.last_infos = []
        return tuple(explore(self, weights, step, self.args)), self.last_infos


class Actors(Envs):
    """`start` sets every actor to play a chunk, and returns at once. `finish` waits for the chunks."""

    def __init__(self, run: "Run") -> None:
        super().__init__(run, Actor)

    def start(self, weights: dict[str, np.ndarray], step: int) -> None:
        if isinstance(self.pool, WorkerPool):
            self.pool.send("play_chunk", weights, step)
        else:
            self.answers = self.each("play_chunk", weights, step)

    def finish(self) -> list[Chunk]:
        answers = self.pool.receive() if isinstance(self.pool, WorkerPool) else self.answers
        chunks = [Chunk(*fields) for fields, _ in answers]
        self.clock.step += sum(len(chunk.reward) for chunk in chunks)
        for chunk, (_, last_infos) in zip(chunks, answers, strict=True):
            self.clock.require_finite("The env's observation", [chunk.obs, chunk.next_obs])
            self.clock.require_finite("The env's reward", chunk.reward)
            for info in last_infos:
                self.log_episode(info)
        return chunks


# ======================================================================================================================
# The run's plumbing: options, logs, evaluation, checkpoints and the command line. Nothing here learns.
# ======================================================================================================================

ALGORITHM = "apex_dqn"
EVAL_EVERY = 20_000
CHECKPOINT_EVERY = 100_000
ASYNC_ENVS = True
FORMER_DEFAULTS: dict[str, Any] = {"buffer_size": 200_000}


# >>> shared: former defaults
def keep_former_defaults(args: Args, options: "Options | None") -> Args:
    """A run that began under an earlier release's default goes on with it, where the caller leaves today's."""
    config = read_config(Path(os.path.expanduser(options.run_dir))) if options and options.run_dir else None
    if not config:
        return args
    for name, former in FORMER_DEFAULTS.items():
        if getattr(config["args"], name, None) == former and getattr(args, name) == getattr(Args, name):
            warn(f"this run keeps {flag_name(name)} {former}, which it began with.")
            args = replace(args, **{name: former})
    return args


# <<< shared: former defaults


# >>> shared: run
VERSION = "0.2.0"  # of the PlainRL that this script came from
USUAL_INFO = ("success", "is_success")
SCRIPT = globals().get("__file__")  # None where this was pasted into a notebook's cell


@dataclass
class Options:
    """How the run is carried out and watched. These may change when a run is continued."""

    run_dir: str | None = None  # the run's folder; a run that is already there is continued
    exp_name: str = Path(SCRIPT or ALGORITHM).stem  # the label of this variant
    eval_every: Natural = EVAL_EVERY  # steps between evaluations; 0: only at the end
    eval_episodes: Annotated[int, 0, 1_000_000] = 10  # episodes in each evaluation; 0: none, and no env for them
    eval_max_steps: Count = 10_000  # where evaluation cuts an episode, if the env has no time limit
    stop_return: float | None = None  # end the run once an evaluation reaches this mean return
    checkpoint_every: Natural = CHECKPOINT_EVERY  # steps between checkpoints; 0: only when the run stops
    async_envs: bool = ASYNC_ENVS  # step the envs in worker processes
    device: str = "auto"  # auto, cpu, cuda, cuda:1 or mps
    threads: Annotated[int, 1, 1024] = 1  # torch's CPU threads
    compile: bool = False  # use torch.compile, which needs a C++ compiler
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "plainrl"  # the W&B project
    wandb_entity: str | None = None  # the W&B team
    log_info: list[str] = field(default_factory=lambda: list(USUAL_INFO))  # keys of an episode's last info to log


# ---- Messages and small helpers


class RunError(Exception):
    """Ends a run with a message for its user. `status` is the command line's exit status."""

    def __init__(self, message: str, status: int = 2) -> None:
        super().__init__(message)
        self.status = status


class Diverged(RunError):
    """A NaN or an infinity ended the run."""


class Interrupted(RunError):
    """A signal ended the run, which was saved first."""


def require(condition: Any, message: str, status: int = 2) -> None:
    if not condition:
        raise RunError(message, status)


def warn(message: str) -> None:
    tqdm.write(f"Warning: {message}", sys.stderr)


def own_source() -> bytes:
    if SCRIPT:
        return Path(SCRIPT).read_bytes()
    cell, _ = inspect.findsource(own_source)
    return "".join(cell).encode()


def wrong_actions(space: gym.Space) -> str:
    discrete = "ppo_discrete.py and a2c.py take Discrete, MultiDiscrete and MultiBinary"
    return f"{ALGORITHM} cannot act in {space}.\nppo_continuous.py takes any Box of floats; {discrete}."


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def shell_command(words: list[str]) -> str:
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def alias(part: str, name: str) -> Any:
    """An attribute that one of the object's parts keeps: `run.step` reads and sets `run.clock.step`."""

    def read(owner: Any) -> Any:
        return getattr(getattr(owner, part), name)

    def write(owner: Any, value: Any) -> None:
        setattr(getattr(owner, part), name, value)

    return property(read, write)


@functools.lru_cache(maxsize=2)
def first_parameter(module: nn.Module) -> Tensor:
    """It tells the module's device, and moves with it. Cached, as finding it costs as much as running a small layer."""
    return next(module.parameters())


def to_torch(array: np.ndarray, module: nn.Module) -> Tensor:
    """A copy on the module's device. Integers, such as pixels, keep their type; the rest become float32."""
    dtype = array.dtype if array.dtype.kind in "iu" else np.float32
    return torch.from_numpy(array.astype(dtype)).to(first_parameter(module).device)


def all_to_torch(arrays: Sequence[np.ndarray], module: nn.Module) -> list[Tensor]:
    """`to_torch` of each. Each upload waits for the device, so the floats travel there as one."""
    if first_parameter(module).is_cpu:
        return [to_torch(array, module) for array in arrays]
    floats = [array.ravel() for array in arrays if array.dtype.kind not in "iu"] or [np.zeros(0)]
    together = to_torch(np.concatenate(floats), module)
    parts = iter(together.split([part.size for part in floats]))
    return [to_torch(array, module) if array.dtype.kind in "iu" else next(parts).view(array.shape) for array in arrays]


# ---- The clock


class Clock:
    """A run's steps and seconds. Both carry on across a resume."""

    def __init__(self) -> None:
        self.step = 0
        self.start(0.0)

    def start(self, seconds: float) -> None:
        self.previous = self.step  # the step at which this iteration began
        self.started = time.monotonic() - seconds
        self.laps = collections.deque([(seconds, self.step)])

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def crossed(self, interval: int) -> bool:
        return interval > 0 and self.step // interval > self.previous // interval

    def recent_speed(self) -> float:
        """Steps a second over the last 20 seconds or so. The mean of the whole run would count a quick warm-up."""
        now = self.seconds
        while len(self.laps) > 1 and self.laps[0][0] < now - 20:
            self.laps.popleft()
        then, step = self.laps[0]
        self.laps.append((now, self.step))
        return (self.step - step) / max(now - then, 1e-9)

    def require_finite(self, source: str, values: Any) -> None:
        finite = np.isfinite(values)
        if np.count_nonzero(finite) < finite.size:  # this runs in every step, and .all() is slower on small arrays
            raise Diverged(f"{source} is NaN or infinite at step {self.step}. The last checkpoint stays.", 1)


# ---- The random state


def stream_seed(*names: int | str) -> int:
    """Different names give unrelated seeds. With `seed + index`, neighbouring runs would share their envs."""
    text = " ".join(str(name) for name in names)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4])


class Generators:
    """The global random generators: Python's, NumPy's, and torch's on the CPU and on one other device."""

    def __init__(self, device: str = "cpu") -> None:
        self.device = torch.device(device)
        self.backend = None if self.device.type == "cpu" else torch.get_device_module(self.device)

    def seed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if self.backend:
            torch.manual_seed(seed)

    @contextlib.contextmanager
    def borrowed(self, seed: int) -> Iterator[None]:
        """Seeds them, and afterwards gives them back as they were."""
        before = self.state_dict()
        self.seed(seed)
        try:
            yield
        finally:
            self.load_state_dict(before)

    def state_dict(self) -> dict[str, Any]:
        numpy_state: Any = np.random.get_state(legacy=False)
        numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
        state = {"python": random.getstate(), "numpy": numpy_state, "cpu": torch.get_rng_state()}
        if self.backend:
            state[self.device.type] = self.backend.get_rng_state(self.device)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = self.state_dict() | state  # an older checkpoint, or one from another device, lacks some
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["cpu"].clone())
        if self.backend:
            self.backend.set_rng_state(state[self.device.type].clone(), self.device)


# ---- The stop signal

STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")]
SIGPIPE = 13  # by number, as Windows lacks it


class Outlet:
    """Stands in for stdout or stderr, so that printing to a closed pipe or terminal raises no error."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.reader_left = False

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError as error:
            self.reader_left = isinstance(error, BrokenPipeError)
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


class StopSignal:
    """Notes a wish to stop, for the run to grant between iterations. A second Ctrl-C is granted at once."""

    def __init__(self) -> None:
        self.number = 0
        self.received = math.inf  # when the first signal came
        self.stdout = Outlet(sys.stdout)

    @property
    def pending(self) -> int:
        """The signal's number, or 0. A reader of stdout that has left counts as SIGPIPE."""
        return self.number or (SIGPIPE if self.stdout.reader_left else 0)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for number in STOP_SIGNALS:
                handler = signal.getsignal(number)
                if number in (signal.SIGINT, signal.SIGTERM) or handler == signal.SIG_DFL:  # nohup keeps its SIGHUP
                    signal.signal(number, self.handle)
                    undo.callback(signal.signal, number, handler)
            if sys.stdout and sys.stderr:
                self.stdout = Outlet(sys.stdout)
                undo.enter_context(contextlib.redirect_stdout(cast(Any, self.stdout)))
                undo.enter_context(contextlib.redirect_stderr(cast(Any, Outlet(sys.stderr))))
            yield

    def handle(self, number: int, frame: Any) -> None:
        if not self.number:
            self.number = number
            self.received = time.monotonic()
            self.tell("Saving at the end of this iteration. Another Ctrl-C stops at once, without saving.")
        elif number == signal.SIGINT and time.monotonic() - self.received > 0.1:  # a launcher may repeat the first
            place = "".join(traceback.format_stack(frame, limit=12))
            self.tell(f"{place}Stopped there, without saving. The last checkpoint stays.")
            raise KeyboardInterrupt

    def tell(self, message: str) -> None:
        with contextlib.suppress(OSError):
            os.write(2, os.fsencode(f"\n{message}\n"))  # print may be the very thing that was interrupted


# ---- Flags as JSON

MAX_NESTING = 32


def name_of(maker: Any) -> Any:
    """A class or a function as `module:name`. Anything else stays as it is."""
    if not callable(maker):
        return maker
    return f"{maker.__module__}:{getattr(maker, '__qualname__', '<unnamed>')}"


def too_deep(value: Any, levels: int = MAX_NESTING) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(too_deep(item, levels - 1) for item in items)


def parse_json(text: str, source: str = "--env-kwargs") -> dict[str, Any]:
    nested = f"{source} may be nested at most {MAX_NESTING} deep."
    try:
        value = json.loads(text)
    except RecursionError:
        raise RunError(nested) from None
    except ValueError:
        value = None
    require(not too_deep(value), nested)
    example = '{"wind": false}'
    require(isinstance(value, dict), f"{source} must be a JSON object, such as '{example}', not: {text[:200]}")
    return value


def to_json(value: Any) -> Any:
    """An env's keyword as config.json holds it. What JSON cannot hold is marked, never passed off as text."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufU":
        return {"__array__": value.tolist(), "dtype": value.dtype.str}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, int | float | str | os.PathLike | None):
        return value
    return {"__unsaved__": re.sub(r" at 0x\w+", "", str(value))}  # without its address, which changes


def from_json(value: Any) -> Any:
    """Undoes `to_json`. A value without its marks stays the very same object."""

    def unmark(item: dict[str, Any]) -> Any:
        if "__unsaved__" in item:
            problem = f"The env was given {item['__unsaved__'][:200]}, which config.json cannot hold."
            raise RunError(f"{problem}\nUse this run from Python, with the Args that began it.")
        return np.array(item["__array__"], item.get("dtype")) if "__array__" in item else item

    text = json.dumps(value, default=lambda _: None, skipkeys=True)
    is_marked = '"__array__":' in text or '"__unsaved__":' in text
    return json.loads(text, object_hook=unmark) if is_marked else value


def json_flags(args: Args) -> dict[str, Any]:
    """The flags as config.json holds them."""
    flags = asdict(args)
    flags["env_id"] = name_of(args.env_id)
    flags["env_kwargs"] = to_json(args.env_kwargs)
    flags["env_wrappers"] = [to_json(name_of(word)) for word in args.env_wrappers]
    flags["train_wrappers"] = [to_json(name_of(word)) for word in args.train_wrappers]
    return json.loads(json.dumps(flags, default=str))


# ---- The run folder

LEASE_SECONDS = 15


@contextlib.contextmanager
def writing(folder: Path, what: str) -> Iterator[None]:
    """Turns a failure to write into a message."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        require(folder.is_dir(), f"Cannot write {what}: {folder} was deleted or moved.", 1)
        cause: BaseException = error
        while not isinstance(cause, OSError) and cause.__context__:  # torch.save buries "no space left"
            cause = cause.__context__
        raise RunError(f"Cannot write {what}: {cause}. The last checkpoint stays.", 1) from error


def portable(state: Any) -> Any:
    """Arrays as CPU tensors, and NumPy's numbers as Python's, which load safely anywhere. Arrays are not copied."""
    if isinstance(state, np.generic):
        return state.item()
    if isinstance(state, np.ndarray):
        return torch.as_tensor(np.require(state, requirements="C"))
    if isinstance(state, dict):
        return {portable(key): portable(value) for key, value in state.items()}
    for kind in (list, tuple, set):
        if isinstance(state, kind):
            return kind(portable(value) for value in state)
    return state.cpu() if isinstance(state, Tensor) else state


def save(path: Path, content: dict[str, Any] | bytes) -> None:
    """Writes beside the old file and then swaps them, so that whatever happens one of the two is whole."""
    draft = path.with_name(f".{path.name}.tmp")
    with writing(path.parent, str(path)):
        try:
            with draft.open("wb") as file:
                if isinstance(content, bytes):
                    file.write(content)
                else:
                    torch.save(portable(content), file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def load(path: Path) -> dict[str, Any]:
    dtypes = [type(np.dtype(code)) for code in "?bhilqBHILQefd"]
    make_scalar = np.float64(0).__reduce__()[0]  # the function by which pickle rebuilds one
    numpy_scalars: list[Any] = [make_scalar, np.dtype, *dtypes]  # older checkpoints may hold them
    try:
        with torch.serialization.safe_globals(numpy_scalars):
            return torch.load(path, weights_only=True, mmap=True)  # mapped, so a large replay is not in memory twice
    except Exception as error:
        raise RunError(f"{path} is missing or damaged. Restore it, or choose a new --run-dir.") from error


def name_folder(args: Args, options: Options, run_id: str) -> Path:
    if options.run_dir:
        return Path(os.path.expanduser(options.run_dir))
    name = f"{name_of(args.env_id)[-80:]}__{options.exp_name[:40]}__{args.seed}"
    name = re.sub(r"[^\w.-]", "_", name)
    return Path("runs", f"{name}__{time.strftime('%Y%m%d-%H%M%S')}-{run_id}")


def read_config(folder: Path) -> dict[str, Any] | None:
    """The settings of the run in the folder, or None if the folder is free."""
    if not any(folder.glob("[!.]*")):
        return None
    try:
        config = json.loads((folder / "config.json").read_bytes())
        ours = config["algorithm"] == ALGORITHM and config["format"] == 1
        found = f"{folder} holds a run of {config['algorithm']} in format {config['format']}, not of {ALGORITHM} in 1."
        require(ours, f"{found} Choose a new --run-dir.")
        return config | {"args": Args(**config["args"]), "options": Options(**config["options"])}
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise RunError(f"{folder} has no config.json for this script ({error}). Choose a new --run-dir.") from error


def write_config(folder: Path, args: Args, options: Options, resuming: bool = False) -> None:
    flags = {"args": json_flags(args), "options": asdict(options)}
    if resuming:  # leave out flags that were added since, or the folder's own script.py could not read the file
        old = json.loads((folder / "config.json").read_bytes())
        for group, values in flags.items():
            flags[group] = {name: values[name] for name in old[group]}
    versions = {"plainrl": VERSION, "python": sys.version.split()[0]}
    versions |= {package.__name__: package.__version__ for package in (torch, gym, np)}
    config = {"format": 1, "algorithm": ALGORITHM, **flags, "versions": versions}
    save(folder / "config.json", json.dumps(config, indent=2, default=str).encode())


def require_same_args(folder: Path, args: Args) -> None:
    config = read_config(folder)
    if not config:
        return
    as_text = json.loads(json.dumps(asdict(args), default=str, skipkeys=True))  # older runs kept NumPy's values so
    for name, value in json_flags(args).items():
        old = getattr(config["args"], name)
        same = old in (value, as_text[name], str(value)) or name == "total_timesteps"
        before, after = (" ".join(str(text).split())[:200] or "unset" for text in (old, value))
        change = f"{flag_name(name)} is {before} in {folder}, and cannot become {after}."
        require(same, f"{change} Choose a new --run-dir.")


def lock_folder(folder: Path) -> contextlib.AbstractContextManager:
    """Makes the folder, and keeps other processes out of it. The lock ends with the process, however that ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            return filelock.FileLock(folder / ".lock", fallback_to_soft=False).acquire(timeout=0)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        # Some cluster file systems cannot lock. A lease runs out soon after its holder stops renewing it.
        return filelock.SoftFileLease(folder / ".lease", lease_duration=LEASE_SECONDS).acquire(1.5 * LEASE_SECONDS)
    except OSError as error:
        cause = "it is in use by another process" if isinstance(error, filelock.Timeout) else error
        raise RunError(f"Cannot use {folder}: {cause}. Choose a new --run-dir.") from error


# ---- Checkpoints

RESERVED_NAMES = ("step", "seconds", "id", "logs", "last_return", "rng", "torch_rng", "global_rng", "numpy_types")
PLAIN_TYPES = (type(None), bool, int, float, str)


def leaves(state: Any, path: tuple) -> Iterator[tuple[tuple, Any]]:
    """What is in nested dicts, lists and tuples, each with the keys that lead to it. Plain values are passed over."""
    if isinstance(state, dict):
        for key, value in state.items():
            yield from leaves(key, (*path, "(a key)"))
            yield from leaves(value, (*path, key))
    elif isinstance(state, list | tuple):
        for index, value in enumerate(state):
            if type(value) not in PLAIN_TYPES:
                yield from leaves(value, (*path, index))
    elif type(state) not in PLAIN_TYPES:
        yield path, state


def loads_back(value: Any) -> bool:
    """torch.save takes nearly anything, so only loading shows what a checkpoint can hold."""
    if isinstance(value, Tensor):
        return True
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return True
    file = io.BytesIO()
    try:
        torch.save(portable(value), file)
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except Exception:
        return False
    return True


def with_numpy(state: Any, path: tuple, numpy_types: dict[tuple, str]) -> Any:
    """Undoes `portable` for the values at the paths in `numpy_types`."""
    if path in numpy_types:
        return state.numpy().copy() if isinstance(state, Tensor) else np.dtype(numpy_types[path]).type(state)
    if isinstance(state, dict):
        return {key: with_numpy(value, (*path, key), numpy_types) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return type(state)(with_numpy(value, (*path, index), numpy_types) for index, value in enumerate(state))
    return state


class Checkpoints:
    """Saves and restores the registered parts. A part is a plain dict, or has state_dict and load_state_dict."""

    def __init__(self, path: Path, parts: dict[str, Any]) -> None:
        self.path = path
        self.parts = parts
        for name, part in parts.items():
            require(name not in RESERVED_NAMES, f"A checkpoint has a {name} of its own. Give the part another name.")
            has_methods = hasattr(part, "state_dict") and hasattr(part, "load_state_dict")
            problem = f"A checkpoint cannot hold {name}, which is a {type(part).__name__}."
            require(has_methods or isinstance(part, dict), f"{problem} Use a dict, or add state_dict and its loader.")
        self.gather()  # so that what cannot be saved is named before training

    def gather(self) -> dict[str, Any]:
        """Each part's state. A NumPy scalar will come back as it was, and so will an array in a plain dict."""
        state: dict[str, Any] = {"numpy_types": {}}
        for name, part in self.parts.items():
            is_dict = not hasattr(part, "state_dict")
            state[name] = part if is_dict else part.state_dict()
            for path, value in leaves(state[name], (name,)):
                if not loads_back(value):
                    place = "/".join(str(key) for key in path)
                    problem = f"A checkpoint cannot hold {place}, which is a {type(value).__name__}."
                    raise RunError(f"{problem} Use numbers, text, arrays, tensors, lists and dicts.")
                if isinstance(value, np.generic) or (is_dict and isinstance(value, np.ndarray)):
                    state["numpy_types"][path] = value.dtype.str
        return state

    def write(self, progress: dict[str, Any]) -> None:
        save(self.path, self.gather() | progress)

    def restore(self, name: str, saved: dict[str, Any]) -> None:
        misfit = f"The checkpoint does not fit this script's {name}. Use {self.path.with_name('script.py')}."
        require(name in saved, misfit)
        state = with_numpy(saved[name], (name,), saved.get("numpy_types", {}))
        part = self.parts[name]
        if not hasattr(part, "state_dict"):
            part.clear()
            dict.update(part, copy.deepcopy(state))  # a copy lets go of the checkpoint's file
            return
        try:
            part.load_state_dict(state)
        except RuntimeError as error:
            require(not isinstance(part, nn.Module) or "state_dict" not in str(error), misfit)
            raise


def start_from(parent: str, parts: dict[str, Any]) -> dict[str, Any]:
    """Gives the agent the weights and statistics of --init-from. Returns what to record of their origin."""
    path = Path(os.path.expanduser(parent))
    path = path / "checkpoint.pt" if path.is_dir() else path
    try:
        saved = load(path)
        weights = dict(saved["agent"])
    except (RunError, LookupError, TypeError, ValueError) as error:
        raise RunError(
            f"--init-from needs a run's folder, checkpoint.pt or best.pt, and cannot read {path}."
        ) from error
    agent = parts["agent"]
    own = agent.state_dict()
    require(own.keys() & weights.keys(), f"--init-from does not fit: {path} is of another kind of script.")
    for name in {**own, **weights}:
        theirs, ours = (list(state[name].shape) if name in state else "absent" for state in (weights, own))
        remedy = "Use the parent's script, network sizes and spaces."
        require(theirs == ours, f"--init-from does not fit: {name} is {theirs} in {path}, and {ours} here. {remedy}")
    agent.load_state_dict(weights)
    normalizer = getattr(agent, "normalizer", None)
    lacks_statistics = normalizer and normalizer.enabled and normalizer.count < 1
    require(not lacks_statistics, f"{path} was trained on raw observations. Add --no-norm-obs.")
    if "reward_scaler" in saved.keys() & parts.keys() and parts["reward_scaler"].spread.enabled:
        parts["reward_scaler"].spread.load_state_dict(saved["reward_scaler"]["spread"])  # the critic's unit
    return {"path": str(path.resolve()), "step": saved.get("step"), "id": saved.get("id")}


# ---- Evaluation


def evaluate(agent: Any, env: gym.Env, episodes: int, seed: int, max_steps: int) -> list[float]:
    """Each episode's return. It leaves the random state as it was, so it cannot change what is learned."""
    if env.spec and env.spec.max_episode_steps:
        max_steps = env.spec.max_episode_steps
    with Generators().borrowed(seed):
        return [play_episode(agent, env, stream_seed(seed, episode), max_steps) for episode in range(episodes)]


def play_episode(agent: Any, env: gym.Env, seed: int, max_steps: int) -> float:
    obs, _ = reset_env(env, seed)
    if hasattr(agent, "reset"):  # an agent with a memory
        agent.reset()
    total = 0.0
    for _ in range(max_steps):
        obs, reward, terminated, truncated, _ = step_env(env, agent.act(obs))
        total += reward
        if terminated or truncated:
            break
    return total


class InfoReader:
    """Reads the keys of --log-info from an episode's last info, and any that name a part of its return."""

    def __init__(self, keys: Sequence[str]) -> None:
        self.keys = keys
        self.expected = set(keys) - set(USUAL_INFO)  # a gap in these is worth a warning
        self.warned: set[str] = set()

    def read(self, info: dict[str, Any]) -> dict[str, float]:
        figures = {}
        for key in [*self.keys, *(key for key in info if str(key).startswith("return/"))]:
            try:
                figures[key] = float(np.asarray(info[key]).item())
                self.expected.update({key} & set(self.keys))
            except (KeyError, TypeError, ValueError):
                if key in self.expected - self.warned:
                    self.warned.add(key)
                    others = ", ".join(str(name) for name in info)
                    warn(f"an episode ended with no number for {key} in its info ({others}), and does not count in it.")
        return figures


class LastInfos(gym.Wrapper):
    """Keeps the last info of each episode."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.infos: list[dict[str, Any]] = []

    def reset(self, **kwargs: Any) -> Any:
        self.infos.append({})
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.infos[-1] = dict(result[-1])  # the env may reuse its dict
        return result


class Evaluator:
    """Scores the agent on an env of its own, and remembers the latest and the best score."""

    def __init__(self, env: gym.Env, options: Options, info_reader: InfoReader) -> None:
        self.env = env
        self.options = options
        self.info_reader = info_reader
        self.owns_env = True
        self.last_return = -math.inf
        self.best_return = -math.inf

    def measure(self, agent: Any, seed: int) -> dict[str, float]:
        """The mean of the return, and of each figure from info."""
        env = LastInfos(self.env)
        returns = evaluate(agent, env, self.options.eval_episodes, seed, self.options.eval_max_steps)
        self.last_return = sum(returns) / len(returns)
        figures = [("return", self.last_return)]
        for info in env.infos:
            figures += self.info_reader.read(info).items()
        return means_by_name(figures)

    def keep_if_best(self, agent: Any, step: int, path: Path) -> None:
        if self.last_return > self.best_return:
            self.best_return = self.last_return
            save(path, {"agent": agent.state_dict(), "step": step, "return": self.last_return})

    def release_env(self) -> gym.Env | None:
        """Hands the env over, once, to whoever will close it."""
        env = self.env if self.owns_env else None
        self.owns_env = False
        return env

    def close(self) -> None:
        if self.owns_env:
            self.env.close()


# ---- Logs and progress

COLUMNS = ("step", "seconds", "tag", "value")


def means_by_name(figures: list[tuple[str, float]]) -> dict[str, float]:
    groups = collections.defaultdict(list)
    for name, value in figures:
        groups[name].append(value)
    return {name: sum(values) / len(values) for name, values in groups.items()}


def log_files(folder: Path) -> list[Path]:
    return [*folder.glob("metrics.csv"), *folder.glob("events.out.tfevents.*")]


def cut_metrics(path: Path, step: int, seconds: float) -> None:
    """Forgets the rows logged after a checkpoint. It goes by what they say, as a spreadsheet may have saved them."""
    lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n") if path.exists() else []
    if not any(lines):
        return
    remedy = "Mend the line, or move the file away."
    start = next((number for number, line in enumerate(lines) if all(c in line.lower() for c in COLUMNS)), None)
    if start is None:
        raise RunError(f"{path} has no header of {', '.join(COLUMNS)}. {remedy}")
    delimiter = max(",;\t|", key=lines[start].count)
    rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    header = [name.strip().lower() for name in next(rows)]
    require(sorted(filter(None, header)) == sorted(COLUMNS), f"{path} has columns other than {COLUMNS}. {remedy}")
    kept = io.StringIO()
    writer = csv.writer(kept, lineterminator="\n")
    writer.writerow(COLUMNS)
    for row in filter(any, rows):
        cells = dict(zip(header, row, strict=False))
        try:
            if any(row[len(header) :]):
                raise ValueError("too many cells")
            numbers = [cells[name] for name in ("step", "seconds", "value")]
            if delimiter != ",":  # then a comma can only be a decimal one
                numbers = [number.replace(",", ".") for number in numbers]
            row_step, row_seconds, value = map(float, numbers)
            if (row_step, row_seconds) <= (step, round(seconds, 3)):
                writer.writerow([int(row_step), f"{row_seconds:.3f}", cells["tag"].strip(), value])
        except (KeyError, ValueError):
            number = start + rows.line_num
            torn = number == len(lines)  # a kill may leave half a line at the end
            require(torn, f"Line {number} of {path} is not a row of {', '.join(COLUMNS)}: {row[:5]}. {remedy}")
    save(path, kept.getvalue().encode())


@contextlib.contextmanager
def open_board(folder: Path, step: int) -> Iterator[SummaryWriter]:
    """TensorBoard writes in a thread. A failure there is raised again in our next call, so it need not be printed."""
    print_failure = threading.excepthook

    def print_other_failures(failure: Any) -> None:
        if not type(failure.thread).__module__.startswith("tensorboard."):
            print_failure(failure)

    threading.excepthook = print_other_failures
    purge = step + 1 if step else None  # tells a TensorBoard that is already open
    try:
        with SummaryWriter(str(folder), purge_step=purge, max_queue=1000) as board:
            yield board
    finally:
        threading.excepthook = print_failure


def open_wandb(folder: Path, run_id: str, args: Args, options: Options) -> Any:
    import wandb

    tracker = wandb.init(
        project=options.wandb_project_name,
        entity=options.wandb_entity,
        dir=folder,
        id=run_id,
        name=folder.name,
        group=options.exp_name[:128],
        job_type=ALGORITHM,
        config={"algorithm": ALGORITHM, "exp_name": options.exp_name, **json_flags(args)},
        resume="allow",
    )
    tracker.define_metric("*", step_metric="global_step")
    return tracker


class Progress:
    """A bar on a terminal, and elsewhere a line every 30 seconds."""

    def __init__(self, step: int, total: int) -> None:
        self.bar = tqdm(total=total, initial=step, unit="step", disable=None)
        self.recent = collections.deque[float](maxlen=20)  # training returns
        self.printed = time.monotonic()

    def show(self, step: int, total: int, speed: float) -> None:
        recent = f"return {np.mean(self.recent):.1f}" if self.recent else "no episode yet"
        self.bar.set_postfix_str(recent, refresh=False)
        self.bar.update(min(step, total) - self.bar.n)
        if self.bar.disable and time.monotonic() - self.printed > 30:
            self.printed = time.monotonic()
            left = tqdm.format_interval(max(total - step, 0) / speed) if speed else "?"
            print(f"step {step:,} of {total:,}, {recent}, {speed:,.0f} steps/s, {left} left", flush=True)


class Logs:
    """One stream of numbers, written to metrics.csv, TensorBoard, W&B and the progress bar."""

    bar = alias("progress", "bar")
    recent = alias("progress", "recent")
    printed = alias("progress", "printed")

    def __init__(self, run: "Run", sizes: dict[str, int]) -> None:
        """It only reads the run's settings. `sizes` are those that `flush` gave for the checkpoint."""
        self.folder = run.folder
        self.rows: list[tuple[int, float, str, float]] = []
        with writing(self.folder, "the logs"), contextlib.ExitStack() as files:
            for path in self.folder.glob("events.out.tfevents.*"):  # forget what was logged after the checkpoint
                os.truncate(path, min(sizes.get(path.name, 0), path.stat().st_size))
            self.csv = files.enter_context((self.folder / "metrics.csv").open("a", encoding="utf-8", newline=""))
            self.table = csv.writer(self.csv, lineterminator="\n")
            if not self.csv.tell():
                self.table.writerow(COLUMNS)
            self.board = files.enter_context(open_board(self.folder, run.step))
            self.wandb = open_wandb(self.folder, run.id, run.args, run.options) if run.options.track else None
            self.progress = Progress(run.step, run.args.total_timesteps)
            files.callback(self.bar.close)
            self.files = files.pop_all()

    def write(self) -> None:
        """Rows are written in bursts. One at a time, they would slow an env with short episodes by a tenth."""
        rows = self.rows.copy()
        self.rows.clear()
        figures = collections.defaultdict(list)  # by step
        with writing(self.folder, f"the logs in {self.folder}"):
            for step, seconds, tag, value in rows:
                self.table.writerow([step, f"{seconds:.3f}", tag, value])
                figures[step].append((tag, value))
                if tag == "charts/episodic_return":
                    self.recent.append(value)
            self.csv.flush()
            for step in figures:
                self.plot(step, means_by_name(figures[step]))  # these two show one point for each step

    def plot(self, step: int, means: dict[str, float]) -> None:
        for tag, value in means.items():
            self.board.add_scalar(tag, value, step)
        if self.wandb:
            self.wandb.log(means | {"global_step": step})

    def show(self, step: int, total: int, speed: float) -> None:
        self.write()
        self.progress.show(step, total, speed)

    def flush(self) -> dict[str, int]:
        """Returns the files' sizes."""
        self.write()
        with writing(self.folder, f"the logs in {self.folder}"):
            self.board.flush()
            os.fsync(self.csv.fileno())
            return {path.name: path.stat().st_size for path in log_files(self.folder)}

    def close(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        try:
            with writing(self.folder, f"the logs in {self.folder}"), self.files:
                self.write()  # after a crash too, the last rows are worth seeing
        finally:
            if self.wandb:
                stopped = isinstance(error, RunError) and error.status > 128
                self.wandb.finish(exit_code=0 if error is None or stopped else 1)


def describe_setup(device: str, env: gym.Env, parts: dict[str, Any]) -> str:
    spaces = (env.observation_space, env.action_space)
    sees, does = (f"Box{space.shape}" if isinstance(space, Box) else " ".join(str(space).split()) for space in spaces)
    replays = [part.replay_summary for part in parts.values() if hasattr(part, "replay_summary")]
    return " ".join([f"on {device}. The agent sees {sees} and acts in {does}.", *replays])


# ---- The run


class Run(contextlib.ExitStack):
    """Orders a run's events, over the parts above. It evaluates, checkpoints and stops between iterations."""

    step = alias("clock", "step")
    previous = alias("clock", "previous")
    started = alias("clock", "started")
    signal = alias("stop_signal", "number")
    eval_env = alias("evaluator", "env")
    last_return = alias("evaluator", "last_return")
    best_return = alias("evaluator", "best_return")
    parts = alias("checkpoints", "parts")

    def __init__(self, args: Args, options: Options) -> None:
        super().__init__()
        check_flags(args, options)
        check_combinations(args, options)
        self.args = args
        self.options = options
        self.device = choose_device(options.device)
        check_machine(options, self.device)
        torch.set_num_threads(options.threads)
        self.id = os.urandom(4).hex()
        self.folder = name_folder(args, options, self.id)
        self.clock = Clock()
        self.stop_signal = StopSignal()
        self.generators = Generators(self.device)
        self.rng = np.random.default_rng(stream_seed(args.seed, "agent"))
        self.info_reader = InfoReader(options.log_info)
        self.logs: Any = None
        with contextlib.ExitStack() as undo:  # the caller gets its generators back, even if there is no such env
            undo.enter_context(self.generators.borrowed(stream_seed(args.seed, "global")))
            env = make_env(args) if options.eval_episodes else make_training_env(args)
            self.evaluator = Evaluator(env, options, self.info_reader)
            undo.callback(self.evaluator.close)
            self.push(undo.pop_all())

    @property
    def finished(self) -> bool:
        goal = math.inf if self.options.stop_return is None else self.options.stop_return
        return self.clock.step >= self.args.total_timesteps or self.evaluator.last_return >= goal

    @property
    def new_steps(self) -> range:
        """The steps taken in this iteration, counted from 1."""
        return range(self.clock.previous + 1, self.clock.step + 1)

    def crossed(self, interval: int) -> bool:
        """Whether this iteration passed a multiple of the interval."""
        return self.clock.crossed(interval)

    def require_finite(self, source: str, values: Any) -> None:
        self.clock.require_finite(source, values)

    def log(self, tag: str, value: Any) -> None:
        self.logs.rows.append((self.clock.step, self.clock.seconds, tag, float(value)))

    def compile(self, function: Callable) -> Callable:
        return compiled(function, self.device) if self.options.compile else function

    def begin(self, **parts: Any) -> None:
        """Takes the folder. Each part is saved in every checkpoint, and is restored now if there is one."""
        self.checkpoints = Checkpoints(self.folder / "checkpoint.pt", parts)
        is_child = self.args.init_from and not self.checkpoints.path.exists()
        parent = start_from(self.args.init_from, parts) if is_child else None
        self.push(self.hand_over)
        self.claim_folder()
        resuming = self.checkpoints.path.exists() or bool(log_files(self.folder))
        saved: Any = self.restore() if resuming else {"seconds": 0.0, "logs": {}}
        if threading.current_thread() is threading.main_thread():
            self.enter_context(self.stop_signal.listening())
        if self.finished:
            print(f"{self.folder}: already finished at step {self.step:,}", flush=True)
            return
        cut_metrics(self.folder / "metrics.csv", self.step, saved["seconds"])
        setup = describe_setup(self.device, self.eval_env, parts)
        print(f"{self.folder}: training at step {self.step:,}, {setup}", flush=True)
        if self.eval_env.has_wrapper_attr("observation_notice"):
            warn(f"{ALGORITHM} {self.eval_env.get_wrapper_attr('observation_notice')}.")
        self.clock.start(saved["seconds"])
        write_config(self.folder, self.args, self.options, resuming)
        if not resuming:
            save(self.folder / "script.py", own_source())
            if parent:
                save(self.folder / "parent.json", json.dumps(parent, indent=2).encode())
            self.checkpoint()
        self.logs = Logs(self, saved["logs"])
        self.push(self.logs.close)

    def hand_over(self, kind: Any, error: Any, trace: Any) -> None:
        """However the run ends, its caller can reach the agent, and through that the folder and the last score."""
        agent = self.parts["agent"]
        agent.run_dir = self.folder
        agent.eval_return = self.last_return if math.isfinite(self.last_return) else None
        if isinstance(error, RunError | KeyboardInterrupt):
            vars(error)["agent"] = agent

    def claim_folder(self) -> None:
        require_same_args(self.folder, self.args)
        self.enter_context(lock_folder(self.folder))

    def restore(self) -> dict[str, Any]:
        saved = load(self.checkpoints.path)
        self.checkpoints.restore("agent", saved)
        require({"step", "last_return", "id"} <= saved.keys(), f"{self.checkpoints.path} is not a run's checkpoint.")
        self.step = saved["step"]
        self.last_return = saved["last_return"]
        self.id = saved["id"]
        original = self.folder / "script.py"
        if original.exists() and original.read_bytes() != own_source():
            warn(f"this script differs from {original}, which began the run.")
        if self.finished:
            return saved
        if (self.folder / "best.pt").exists():
            self.best_return = load(self.folder / "best.pt")["return"]
        for name in self.parts:
            self.checkpoints.restore(name, saved)
        self.rng.bit_generator.state = saved["rng"]
        generators = saved.get("global_rng", {"cpu": saved["torch_rng"]})
        self.generators.load_state_dict(generators)  # last, as replaying episodes may draw from them
        return saved

    def checkpoint(self) -> None:
        self.require_finite("A network weight", [param.sum().item() for param in self.parts["agent"].parameters()])
        progress = {
            "logs": self.logs.flush() if self.logs else {},
            "step": self.step,
            "seconds": self.clock.seconds,
            "last_return": self.last_return,
            "id": self.id,
            "rng": self.rng.bit_generator.state,
            "global_rng": self.generators.state_dict(),
            "torch_rng": torch.get_rng_state(),  # where an older script.py looks for it
        }
        self.checkpoints.write(progress)

    def evaluate(self) -> None:
        if not self.options.eval_episodes:
            return
        seed = stream_seed(self.args.seed, "eval", self.step)
        with self.generators.borrowed(seed):
            figures = self.evaluator.measure(self.parts["agent"], seed)
        self.require_finite("The env's return in evaluation", self.last_return)
        for name, value in figures.items():
            self.log(f"eval/{name}", value)
        extras = "".join(f", {name} {value:.3g}" for name, value in figures.items() if name != "return")
        tqdm.write(f"step {self.step:,}: evaluation return {self.last_return:.1f}{extras}")
        self.evaluator.keep_if_best(self.parts["agent"], self.step, self.folder / "best.pt")

    def read_losses(self, losses: dict[str, Any]) -> None:
        for name in losses:
            losses[name] = float(losses[name])  # in place, since a loop may pass the same losses for many steps
            if not math.isfinite(losses[name]):
                self.require_finite(f"losses/{name}", losses[name])

    def end_iteration(self, losses: dict[str, Any]) -> None:
        if self.device == "cpu" or self.crossed(1000) or self.crossed(self.options.eval_every) or self.finished:
            self.read_losses(losses)  # on another device each one is a wait, so only before they matter
        if self.crossed(self.options.eval_every) or self.finished:
            self.evaluate()
        finished = self.finished
        if self.crossed(1000) or finished:
            for name in sorted(losses):
                self.log(f"losses/{name}", losses[name])
            self.log("charts/SPS", self.step / self.clock.seconds)
            self.logs.show(self.step, self.args.total_timesteps, self.clock.recent_speed())
        stop = self.stop_signal.pending
        if stop or finished or self.crossed(self.options.checkpoint_every):
            self.read_losses(losses)
            self.checkpoint()
        if stop:
            script = SCRIPT or str(self.folder / "script.py")
            command = shell_command([sys.executable, script, "--run-dir", str(self.folder)])
            raise Interrupted(f"Stopped and saved at step {self.step:,}. To continue:\n{command}", 128 + stop)
        self.clock.previous = self.clock.step


# ---- The machine


def compiled(function: Callable, device: str) -> Callable:
    torch._dynamo.config.trace_autograd_ops = True  # lets autograd.grad into the graph
    settings: dict[str, Any] = {"cpp_wrapper": device == "cpu", "fallback_random": True}
    return torch.compile(function, dynamic=False, options=settings)


def choose_device(name: str) -> str:
    if name != "auto":
        return name
    if torch.cuda.is_available():
        return "cuda"
    if reason := why_no_gpu():
        warn(f"there is a GPU, but training is on the CPU: {reason}")
    return "cpu"


def why_no_gpu() -> str:
    """Why torch cannot use an NVIDIA GPU that is there. Empty if there is none, or if it was hidden on purpose."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return ""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
    if not listing.startswith(b"GPU"):
        return ""
    if not torch.version.cuda:
        return f"torch {torch.__version__} is built without CUDA. Install a CUDA build."
    try:
        torch.cuda.init()
    except Exception as error:
        return f"torch is built for CUDA {torch.version.cuda}, and says: {first_line(error)}"
    return ""


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]


def check_machine(options: Options, device: str) -> None:
    try:
        torch.zeros(1, device=device).item()
    except Exception as error:
        raise RunError(f"--device {device} is not available here: {first_line(error)}\nTry --device cpu.") from error
    if options.compile:
        require(torch.__version__ >= "2.11", f"--compile needs torch 2.11 or later, not {torch.__version__}.")
        compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
        require(any(shutil.which(name) for name in compilers), "--compile needs a C++ compiler, such as g++.")
    if options.track:
        check_wandb(options.wandb_project_name)


def check_wandb(project: str) -> None:
    import wandb

    try:
        wandb.Settings(project=project)
    except (wandb.Error, ValueError) as error:
        raise RunError(f"Change --wandb-project-name. {first_line(error)}") from error
    remedy = "--track needs a W&B login. Run `wandb login`, or set WANDB_MODE=offline."
    try:
        is_offline = wandb.setup().settings.mode in ("offline", "disabled")
        require(is_offline or wandb.login(prompt=False), remedy)
    except wandb.Error as error:
        raise RunError(f"{error}\n{remedy}") from error


# ---- The command line

MAX_WORKERS = 1024
MAX_ROLLOUT = 10_000_000


def check_flags(*groups: Any) -> None:
    """Checks each flag against its type, and leaves it as a plain Python value."""
    for flags in groups:
        for spec in fields(flags):
            value = checked_value(flag_name(spec.name), getattr(flags, spec.name), spec.type)
            setattr(flags, spec.name, value)


def checked_value(flag: str, value: Any, kind: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    require(not too_deep(value), f"{flag} may be nested at most {MAX_NESTING} deep.")
    if kind == list[str]:
        require(isinstance(value, list | tuple | None), f"{flag} must be a list, not {value!r}.")
    if get_origin(kind) is Literal:
        require(value in get_args(kind), f"{flag} must be one of {get_args(kind)}, not {value!r}.")
    if get_origin(kind) is not Annotated or value is None:
        return value
    number_type, low, high = get_args(kind)
    if number_type is not int:
        limits = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        require(low <= value <= high and value < math.inf, f"{flag} must be {limits}, not {value}.")
        return float(value)
    require(value >= low, f"{flag} must be at least {low}, not {value}.")
    require(value <= high, f"{flag} must be at most {high:,}, not {value}.")
    require(value < math.inf and value == int(value), f"{flag} must be a whole number, not {value}.")
    return int(value)


def check_combinations(args: Args, options: Options) -> None:
    rollout = args.num_envs * getattr(args, "num_steps", 1)
    require(rollout <= MAX_ROLLOUT, f"--num-envs times --num-steps must be at most {MAX_ROLLOUT:,}, not {rollout:,}.")
    workers = args.num_envs if options.async_envs else 0
    require(workers <= MAX_WORKERS, f"With --async-envs, --num-envs must be at most {MAX_WORKERS:,}, not {workers:,}.")
    require(options.eval_episodes or options.stop_return is None, "--stop-return needs --eval-episodes above 0.")
    for key in options.log_info:
        require("," not in key, f"The keys of --log-info are separated by spaces, not as in {key}.")
        is_taken = key in ("return", "episodic_return", "episodic_length", "SPS")
        require(not is_taken, f"--log-info cannot take {key}: the run logs a figure of that name itself.")


def parse_count(word: str) -> float:
    """Also reads 1e6. Whether it is a whole number is for `check_flags` to say."""
    return int(word) if word.isdigit() else float(word)


def flag_parsers() -> tyro.constructors.ConstructorRegistry:
    """Teaches tyro to read counts and JSON objects."""
    spec: Any = tyro.constructors.PrimitiveConstructorSpec
    count = spec(
        nargs=1,
        metavar="INT",
        instance_from_str=lambda words: parse_count(words[0]),
        is_instance=np.isscalar,
        str_from_instance=lambda value: [str(value)],
    )
    json_object = spec(
        nargs=1,
        metavar="JSON",
        instance_from_str=lambda words: parse_json(words[0]),
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda value: [json.dumps(value)],
    )
    words = spec(
        nargs="*",
        metavar="[STR ...]",
        instance_from_str=list,
        is_instance=lambda value: isinstance(value, list),
        str_from_instance=lambda value: [str(word) for word in value],
    )
    parsers: dict[Any, Any] = {int: count, dict[str, Any]: json_object, list[str]: words}
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda info: parsers.get(info.type))
    return registry


def parse_over(argv: list[str], default_args: Args, default_options: Options) -> tuple[Args, Options]:
    def flags(args: Args = default_args, options: Options = default_options) -> tuple[Args, Options]:
        return args, options

    with flag_parsers():
        return tyro.cli(flags, args=argv, description=__doc__, config=[tyro.conf.OmitArgPrefixes])


def parse_flags(argv: list[str]) -> tuple[Args, Options]:
    """Flags that are not given come from the run in --run-dir, if there is one."""
    given = [word.partition("=")[0].replace("_", "-") for word in argv]
    for flag in [flag_name(spec.name) for spec in fields(Args) + fields(Options) if spec.type == list[str]]:
        require(given.count(flag) < 2, f"{flag} is given twice. Give it once, with all its values after it.")
    args, options = parse_over(argv, Args(), Options())
    config = read_config(Path(os.path.expanduser(options.run_dir))) if options.run_dir else None
    if config:
        args, options = parse_over(argv, config["args"], config["options"])
    check_flags(args, options)
    check_combinations(args, options)
    return args, options


# <<< shared: run


# >>> shared: main
if __name__ == "__main__":
    try:
        agent = train(*parse_flags(sys.argv[1:])) if SCRIPT else train(Args())  # a notebook's argv is its kernel's
    except (RunError, KeyboardInterrupt) as stopped:  # the second: before training began, or for the second time
        agent = cast(Agent, vars(stopped).get("agent"))
        Outlet(sys.stderr).write(f"{stopped}\n" if isinstance(stopped, RunError) else "")
        if SCRIPT:
            sys.exit(getattr(stopped, "status", 128 + signal.SIGINT))
# <<< shared: main
