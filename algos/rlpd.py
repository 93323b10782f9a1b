# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.6", "gymnasium[classic-control,mujoco]>=1.2.1,<2", "numpy>=1.26", "tyro>=1.0",
#   "tensorboard", "wandb>=0.32", "tqdm", "filelock>=3.30", "psutil", "minari[hdf5]>=0.5.4"]
# ///
"""Reinforcement Learning with Prior Data (RLPD), for bounded Box actions.

SAC that draws half of each batch from a Minari data set, such as a few demonstrations. Nothing ties the policy to that
data. LayerNorm bounds the critics' values of actions that neither half holds, and an ensemble lets them take many
updates for each step. Ball et al. 2023, arXiv 2302.02948. With no data it is REDQ, arXiv 2101.05982, with LayerNorm.

    python rlpd.py --dataset mine/demos-v0 --env-id MountainCarContinuous-v0

    sample_batch  symmetric sampling, section 4.1
    Critics       LayerNorm and the ensemble, sections 4.2 and 4.3
    critic_loss   the target of a random few critics, algorithm 1
    actor_loss    it follows the mean of all

Defaults are the paper's. The rest is sac.py.
"""

import contextlib
import copy
import csv
import functools
import gc
import hashlib
import importlib.machinery
import importlib.util
import inspect
import io
import json
import math
import os
import pkgutil
import platform
import random
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
import warnings
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import IO, Annotated, Any, NamedTuple, Self, get_args, get_origin

import filelock
import gymnasium as gym
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box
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

    env_id: str = ""  # a Gymnasium id or my_module:name; by default the data set's, or with no data HalfCheetah-v4
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # a JSON object for the env's constructor
    env_wrappers: list[str] = field(default_factory=list, kw_only=True)  # module:name ..., each with optional JSON
    train_wrappers: list[str] = field(default_factory=list, kw_only=True)  # the same, for training alone
    init_from: str = field(default="", kw_only=True)  # a run folder or .pt file whose agent this new run starts from
    seed: Natural = 1  # fixes the whole run
    total_timesteps: Count = 250_000  # env transitions, summed over all envs
    num_envs: Width = 1  # envs stepped side by side
    dataset: str = ""  # a Minari data set's id or folder, or several with commas between them
    hidden_size: Width = 256  # width of the two hidden layers
    buffer_size: Count = 1_000_000  # transitions kept for replay
    batch_size: Size = 256  # transitions in each update
    learning_starts: Natural = 5_000  # steps of random actions before the first update
    train_frequency: Count = 1  # steps between updates
    updates_per_step: Count = 20  # updates of the critics at each step that trains: the UTD ratio
    policy_lr: NonNegative = 3e-4  # Adam's step size for the actor
    q_lr: NonNegative = 3e-4  # Adam's step size for the critics and the temperature
    gamma: Fraction = 0.99  # discount factor
    tau: Fraction = 0.005  # how far the target critics move towards the critics in each update
    alpha: Annotated[float | None, 0, math.inf] = None  # the temperature, or its first value; 1, or --init-from's
    autotune: bool = True  # tune the temperature towards an entropy of -1/2 per action dimension
    norm_obs: bool = False  # standardise observations with running statistics
    num_critics: Annotated[int, 1, 100] = 10  # the size of the ensemble
    num_target_critics: Count = 2  # how many of them are drawn for each target; the lowest counts
    layer_norm: bool = True  # LayerNorm in the critics
    dropout: Annotated[float, 0, 0.9] = 0.0  # in the critics; DroQ has 0.01
    backup_entropy: bool = True  # count future entropy in the target; leave it out for sparse rewards

    def __post_init__(self) -> None:
        if self.alpha is None and not self.init_from:
            self.alpha = 1.0


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, hidden),
        nn.ReLU(inplace=True),
        nn.Linear(hidden, hidden),
        nn.ReLU(inplace=True),
        nn.Linear(hidden, outputs),
    )


class EnsembleLinear(nn.Module):
    """A linear layer for each member of an ensemble, all in one batched product."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = math.sqrt(6 / (inputs + outputs))  # Xavier's
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x.expand(len(self.weight), -1, -1), self.weight)


class EnsembleLayerNorm(nn.Module):
    def __init__(self, members: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(members, 1, size))
        self.bias = nn.Parameter(torch.zeros(members, 1, size))

    def forward(self, x: Tensor) -> Tensor:
        return self.bias.addcmul(F.layer_norm(x, x.shape[-1:], eps=1e-6), self.weight)


class Critics(nn.Module):
    """Independent estimates of Q(obs, action), stacked as (critics, batch)."""

    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for inputs in (obs_size + action_size, args.hidden_size):
            self.layers.append(EnsembleLinear(args.num_critics, inputs, args.hidden_size))
            self.layers.append(nn.Dropout(args.dropout))
            if args.layer_norm:
                self.layers.append(EnsembleLayerNorm(args.num_critics, args.hidden_size))
            self.layers.append(nn.ReLU(inplace=True))
        self.layers.append(EnsembleLinear(args.num_critics, args.hidden_size, 1))

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.layers(torch.cat([obs, action], -1)).squeeze(-1)

    def subset(self, members: Tensor, obs: Tensor, action: Tensor) -> Tensor:
        """The estimates of these members, without computing the others'."""
        weights = {name: param[members] for name, param in self.named_parameters()}
        return torch.func.functional_call(self, weights, (obs, action))


def safe_log(value: float) -> Tensor:
    """Finite even for 0."""
    return torch.tensor(max(value, 1e-30)).log()


class Agent(nn.Module):
    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__()
        self.to_env = ActionScaler(env.action_space)
        require(self.to_env.bounded.all(), f"Actions must be bounded, not {env.action_space}. Try ppo_continuous.py.")
        obs_size = gym.spaces.flatdim(env.observation_space)
        self.action_size = gym.spaces.flatdim(env.action_space)
        self.normalizer = Normalizer(obs_size, args.norm_obs)
        self.actor = mlp(obs_size, args.hidden_size, 2 * self.action_size)
        self.critics = Critics(obs_size, self.action_size, args)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.first_alpha = args.alpha  # None if it is to come from --init-from
        self.log_alpha = nn.Parameter(safe_log(args.alpha or 0.0))

    def inherit(self, parent: dict[str, Any]) -> None:
        """With --init-from, a given --alpha replaces the parent's temperature."""
        if self.first_alpha is not None:
            self.log_alpha.data.copy_(safe_log(self.first_alpha))

    def gaussian(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw_log_std = self.actor(obs).chunk(2, -1)
        return mean, 3.5 * raw_log_std.tanh() - 1.5  # a log std between -5 and 2

    def sample(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.gaussian(obs)
        return squashed_gaussian(mean, log_std, torch.randn_like(mean))

    @torch.inference_mode()
    def explore(self, obs: np.ndarray) -> np.ndarray:
        action, _ = self.sample(to_torch(self.normalizer(obs), self))
        return action.cpu().numpy()

    def deterministic_action(self, obs: Tensor) -> Tensor:
        """The Gaussian's mean, squashed into [-1, 1]."""
        mean, _ = self.gaussian(obs)
        return mean.tanh()

    @torch.inference_mode()
    def act(self, obs: np.ndarray) -> np.ndarray:
        """The env's action for the env's observation, without exploration."""
        action = self.deterministic_action(to_torch(self.normalizer.as_trained(obs), self))
        return self.to_env(action.cpu().numpy())

    def from_env(self, actions: np.ndarray) -> np.ndarray:
        """Rows of the env's actions, each dimension scaled to [-1, 1]."""
        scaled = (actions - self.to_env.center) / np.maximum(self.to_env.radius, 1e-30)
        return scaled.reshape(len(actions), -1)


class Batch(NamedTuple):
    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminated: Tensor  # a time limit does not count: the value goes on beyond it


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action tanh(u), with u = mean + std * noise, and its log-probability."""
    u = mean + log_std.exp() * noise
    gaussian_log_prob = -0.5 * (noise * noise + math.log(2 * math.pi)) - log_std
    log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 - tanh(u)^2), which stays finite for a large u
    return u.tanh(), (gaussian_log_prob - log_slope).sum(-1)


def soft_td_target(batch: Batch, next_q: Tensor, next_log_prob: Tensor, alpha: Tensor, gamma: float) -> Tensor:
    """The lower critic is used because the actor seeks out, and so inflates, a single critic's errors."""
    return batch.reward + gamma * (1 - batch.terminated) * (next_q.amin(0) - alpha * next_log_prob)


def critic_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The lowest of all the critics would be far too pessimistic, so the target takes the lowest of a random few."""
    with torch.no_grad():
        next_action, next_log_prob = agent.sample(batch.next_obs)
        members = torch.randperm(args.num_critics)[: args.num_target_critics].to(next_action.device)
        next_q = agent.target_critics.subset(members, batch.next_obs, next_action)
        alpha = agent.log_alpha.exp() * args.backup_entropy
        target = soft_td_target(batch, next_q, next_log_prob, alpha, args.gamma)
    q = agent.critics(batch.obs, batch.action)
    loss = F.mse_loss(q, target.expand_as(q))
    return loss, {"qf_loss": loss, "q_values": q.mean()}


def actor_loss(agent: Agent, obs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    action, log_prob = agent.sample(obs)
    loss = (agent.log_alpha.detach().exp() * log_prob - agent.critics(obs, action).mean(0)).mean()
    return loss, {"actor_loss": loss, "entropy": -log_prob.mean()}


def temperature_loss(log_alpha: Tensor, entropy: Tensor, target_entropy: float) -> tuple[Tensor, dict[str, Tensor]]:
    """Alpha falls while the policy has more entropy than the target, and rises while it has less."""
    alpha = log_alpha.exp()
    return alpha * (entropy - target_entropy), {"alpha": alpha}


@torch.no_grad()
def polyak(target: nn.Module, online: nn.Module, tau: float) -> None:
    """target += tau * (online - target), for all parameters in one call."""
    torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), tau)


def update(agent: Agent, optimizers: dict[str, "Minimizer"], batches: Iterator[Batch], args: Args) -> dict[str, Any]:
    """The critics learn from each batch, and then the actor and the temperature from the last."""
    for batch in batches:
        losses = optimizers["critics"].minimize(critic_loss, agent, batch, args)
        polyak(agent.target_critics, agent.critics, args.tau)
    losses |= optimizers["actor"].minimize(actor_loss, agent, batch.obs)
    if args.autotune:
        target_entropy = -agent.action_size / 2
        losses |= optimizers["alpha"].minimize(temperature_loss, agent.log_alpha, losses["entropy"], target_entropy)
    return losses


def sample_batch(
    agent: Agent, buffer: "ReplayBuffer", prior: "PriorData", rng: np.random.Generator, args: Args
) -> Batch:
    """Half is prior data, however little of it there is."""
    if prior.parts:
        half = args.batch_size // 2
        halves = zip(buffer.sample(args.batch_size - half, rng), prior.sample(half, rng), strict=True)
        obs, action, reward, next_obs, terminated = map(np.concatenate, halves)
    else:
        obs, action, reward, next_obs, terminated = buffer.sample(args.batch_size, rng)
    columns = [agent.normalizer(obs), action, reward, agent.normalizer(next_obs), terminated]  # replay holds raw ones
    return Batch(*all_to_torch(columns, agent))


def train(args: Args, options: "Options | None" = None) -> Agent:
    if not (args.env_id or args.dataset):
        args = replace(args, env_id="HalfCheetah-v4")
    args = with_env(args, options, otherwise="")
    require(args.env_id, "--dataset names no env, and RLPD learns in one. Give it with --env-id.")
    with Run(args, options or Options()) as run:
        require(args.num_target_critics <= args.num_critics, "--num-target-critics must be at most --num-critics.")
        agent = Agent(run.eval_env, args).to(run.device)
        optimizers = {
            "actor": Minimizer(torch.optim.Adam(agent.actor.parameters(), args.policy_lr, fused=True), run),
            "critics": Minimizer(torch.optim.Adam(agent.critics.parameters(), args.q_lr, fused=True), run),
            "alpha": Minimizer(torch.optim.Adam([agent.log_alpha], args.q_lr, fused=True), run, compilable=False),
        }
        buffer = ReplayBuffer(run.eval_env, args)
        prior = PriorData(agent, run.eval_env, args)
        if prior.parts:
            agent.normalizer.update(prior.columns[0])
        envs = Envs(run)
        run.begin(agent=agent, buffer=buffer, envs=envs, **prior.parts, **optimizers)

        losses: dict[str, Any] = {}
        while not run.finished:
            obs = envs.obs
            agent.normalizer.update(obs)
            if run.step < args.learning_starts and not args.init_from:
                action = run.rng.uniform(-1, 1, (args.num_envs, agent.action_size))
            else:
                action = agent.explore(obs)
            next_obs, reward, terminated, _ = envs.step(agent.to_env(action))
            buffer.add(obs, action, reward, next_obs, terminated)

            for step in run.new_steps:  # one for each env, so that --num-envs does not change the number of updates
                if step > args.learning_starts and step % args.train_frequency == 0:
                    draws = range(args.updates_per_step)
                    batches = (sample_batch(agent, buffer, prior, run.rng, args) for _ in draws)
                    losses |= update(agent, optimizers, batches, args)
            run.end_iteration(losses)
    return agent


# ==== The algorithm ends here. Next is what it stands on. A marked block is the same in every script that has it ====
# >>> shared: minimizer
class Minimizer:
    """Takes gradient steps: `minimize(loss_fn, *inputs)` returns the figures that `loss_fn` gives beside its loss."""

    def __init__(self, optimizer: Any, run: "Run", max_grad_norm: float = 0.0, compilable: bool = True) -> None:
        self.optimizer = optimizer
        self.max_grad_norm = max_grad_norm
        self.params: list[Tensor] = []
        for group in optimizer.param_groups:
            self.params += [param for param in group["params"] if param.requires_grad]
        self.compiled_backward = run.compile(self.backward) if compilable else self.backward

    def backward(self, loss_fn: Callable, *inputs: Any) -> dict[str, Tensor]:
        """Computes the loss, and leaves its clipped gradient in the parameters."""
        loss, figures = loss_fn(*inputs)
        loss.backward(inputs=self.params)
        if self.max_grad_norm:  # as clip_grad_norm_ does, in fewer calls
            grads = [param.grad for param in self.params if param.grad is not None]
            norm = torch.cat([grad.flatten() for grad in grads]).norm()
            scale = self.max_grad_norm / (norm + 1e-6)
            torch._foreach_mul_(grads, scale.clamp(max=1))
        return {name: value.detach() for name, value in figures.items()}

    def minimize(self, loss_fn: Callable, *inputs: Any) -> dict[str, Tensor]:
        self.optimizer.zero_grad()
        figures = self.compiled_backward(loss_fn, *inputs)
        torch.set_flush_denormal(True)  # a dead ReLU's momentum decays to under 1e-38, where Intel CPUs are slow
        self.optimizer.step()
        torch.set_flush_denormal(False)
        return figures

    def set_learning_rate(self, learning_rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(copy.deepcopy(state))  # a copy lets go of the checkpoint's file


# <<< shared: minimizer
# >>> shared: memory
def require_memory(size: float) -> None:
    """Refuses a replay buffer of this many bytes now, if it would run out of memory hours later."""
    machine = psutil.virtual_memory().total
    memory = float(os.environ.get("PLAINRL_MEMORY_BYTES", machine))  # a container or a Slurm job may have less
    require(size < memory, f"Replay needs {size / 1e9:,.1f} GB of {memory / 1e9:,.1f} GB. Lower --buffer-size.")


# <<< shared: memory
# >>> shared: replay
class ReplayBuffer:
    """The latest transitions, in a ring, sampled uniformly. It has a column for each field of Batch."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        obs_size = gym.spaces.flatdim(env.observation_space)
        action_size = gym.spaces.flatdim(env.action_space)
        self.capacity = args.buffer_size
        self.count = 0  # of all that were ever added
        self.row_bytes = 4 * (2 * obs_size + action_size + 2)
        shapes = [(obs_size,), (action_size,), (), (obs_size,), ()]
        self.columns = [np.zeros((0, *shape), np.float32) for shape in shapes]
        self.reserve(args.total_timesteps + args.num_envs)

    def reserve(self, rows: int) -> None:
        """Makes room for this many rows in all, up to the capacity, so that a short run needs little memory."""
        room = len(self.columns[0])
        if room >= min(rows, self.capacity):
            return
        room = min(max(rows, 2 * room), self.capacity)
        require_memory(room * self.row_bytes)
        for index, old in enumerate(self.columns):
            self.columns[index] = np.zeros((room, *old.shape[1:]), old.dtype)
            self.columns[index][: len(old)] = old

    def add(self, *transitions: np.ndarray) -> None:
        """Takes an array for each column, with a row for each env."""
        end = self.count + len(transitions[0])
        self.reserve(end)
        rows = np.arange(self.count, end) % self.capacity
        for column, values in zip(self.columns, transitions, strict=True):
            column[rows] = values
        self.count = end

    def sample(self, size: int, rng: np.random.Generator) -> list[np.ndarray]:
        rows = rng.integers(min(self.count, self.capacity), size=size)
        return [column.take(rows, axis=0) for column in self.columns]

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "columns": [column[: self.count] for column in self.columns]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        self.reserve(self.count)
        for column, saved in zip(self.columns, state["columns"], strict=True):
            column[: len(saved)] = saved.numpy()


# <<< shared: replay
# >>> shared: data sets
class Episode(NamedTuple):
    """One episode of a data set, with a row for each step."""

    obs: np.ndarray  # one more than the others: the last is where it ended
    action: np.ndarray  # the env's own
    reward: np.ndarray
    terminated: np.ndarray


def dataset_names(args: Args) -> list[str]:
    """Where a script takes several data sets, they have commas between them."""
    return [name.strip() for name in str(args.dataset).split(",")]


def open_dataset(name: str) -> Any:
    """The Minari data set with this id, or in this folder. It may be a stranger's, so no code that it names is run."""
    remedy = "Make one from a log with `plainrl dataset`, or from a policy with `plainrl play RUN --dataset NAME-v0`."
    require(name, f"--dataset is missing. {remedy}")
    unreadable = f"{remedy}\n--dataset {name} is not a readable Minari dataset"
    with failing("Data sets need `pip install 'minari[hdf5]'`", ImportError):
        import minari

        with failing(unreadable, OSError, ValueError, KeyError):
            folder = Path(name, "data").expanduser()
            if not folder.is_dir():
                folder = minari.storage.get_dataset_path(name) / "data"
            metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder)
            require_spaces(metadata, name)
            dataset = minari.MinariDataset(folder)
    require(dataset.total_steps > 0, f"--dataset {name} is empty. {remedy}")
    return dataset


def require_spaces(metadata: dict[str, Any], name: str) -> None:
    """To learn a missing space, Minari would import and make whatever env the metadata names."""
    remedy = "If you trust that code, open it with Minari, and save a copy with minari.combine_datasets."
    for key in ("observation_space", "action_space"):
        require(key in metadata, f"--dataset {name} lacks its {key}, so opening it would run its env's code.\n{remedy}")


def require_rewards(args: Args) -> None:
    """A log with no rewards holds zeros in their place."""
    for name in dataset_names(args):
        is_unrewarded = open_dataset(name).storage.metadata.get("unrewarded", False)
        require(not is_unrewarded, f"--dataset {name} has no rewards. flow_bc.py and gail.py learn without.")


def with_env(args: Args, options: "Options | None", otherwise: str) -> Args:
    """Without --env-id: the env of the run that is resumed, or the one that the data set names, or `otherwise`."""
    if args.env_id:
        return args
    if options and options.run_dir:
        config = read_config(Path(options.run_dir).expanduser())
        if config:
            saved = config["args"]
            return replace(args, env_id=saved["env_id"], env_kwargs=saved["env_kwargs"] | args.env_kwargs)
    spec = open_dataset(dataset_names(args)[0]).env_spec
    if spec is None:
        return replace(args, env_id=otherwise)
    is_usual = spec.id in gym.registry and not spec.additional_wrappers  # nothing that a data set names is imported
    require(is_usual, f"--dataset is of {spec.id}, with a package or wrappers of its own. Name it with --env-id.")
    return replace(args, env_id=spec.id, env_kwargs=changed_keywords(spec) | args.env_kwargs)


def changed_keywords(spec: EnvSpec) -> dict[str, Any]:
    """Those in which a data set's env differs from the registered one with its id."""
    registered = gym.registry[spec.id]
    usual = registered.kwargs | {"max_episode_steps": registered.max_episode_steps}
    used = spec.kwargs | {"max_episode_steps": spec.max_episode_steps}
    used.pop("render_mode", None)
    changes = {}
    for key, value in used.items():
        if key not in usual or value != usual[key]:
            changes[key] = value
    return changes


def read_episodes(env: Any, args: Args) -> Iterator[Episode]:
    """Observations come out as the env's do, though the data may hold them as they were before it flattens them."""
    dataset = open_dataset(args.dataset)
    wrappers: list[Any] = []  # that the data's observations have yet to go through, innermost first
    inner = env
    while isinstance(inner, gym.wrappers.TransformObservation) and inner.observation_space != dataset.observation_space:
        wrappers.insert(0, inner)
        inner = inner.env
    is_log = dataset.storage.metadata.get("inferred_spaces", False)
    require_same_space(dataset.observation_space, inner.observation_space, is_log, args)
    require_same_space(dataset.action_space, env.action_space, is_log, args)
    with failing(f"--dataset {args.dataset} is damaged", OSError, LookupError, ValueError):
        for saved in dataset.iterate_episodes():
            obs = transformed(saved.observations, dataset.observation_space, wrappers)
            episode = Episode(obs, saved.actions, saved.rewards.ravel(), saved.terminations.ravel())
            yield checked_episode(episode, env, f"Episode {saved.id} of --dataset {args.dataset}")


def require_same_space(of_data: gym.Space, of_env: gym.Space, is_log: bool, args: Args) -> None:
    """The bounds of a log are a guess, so there only the shapes must match."""
    fits = of_data.shape == of_env.shape if is_log else of_data == of_env
    require(fits, f"--dataset {args.dataset} has {of_data} where --env-id {name_of(args.env_id)} has {of_env}.")


def transformed(observations: Any, space: gym.Space, wrappers: list[Any]) -> np.ndarray:
    """An episode's observations in this space, once each has gone through these wrappers."""
    if wrappers:  # Minari keeps Dict observations as one array for each key
        batched = gym.vector.utils.batch_space(space, 1)
        observations = gym.vector.utils.iterate(batched, observations)
    for wrapper in wrappers:
        observations = [wrapper.observation(obs) for obs in observations]
    return np.asarray(observations)


def checked_episode(episode: Episode, env: Any, place: str) -> Episode:
    """The episode, in the shapes of the env's spaces. `place` says where it is, for an error."""
    steps = len(episode.action)
    obs_shape = (steps + 1, *env.observation_space.shape)
    action_shape = (steps, *env.action_space.shape)
    shapes = [obs_shape, action_shape, (steps,), (steps,)]
    for name, column, shape in zip(Episode._fields, episode, shapes, strict=True):
        fits = len(column) == shape[0] and column.size == math.prod(shape)
        require(fits, f"{place} has {steps} actions, so its {name} needs the shape {shape}, not {column.shape}.")
        require(np.isfinite(column).all(), f"{place} holds NaN or infinity in its {name}.")
    action = episode.action.reshape(action_shape)
    problem = f"{place} has actions from {action.min():g} to {action.max():g}, which are not in {env.action_space}."
    require(are_in_space(action, env.action_space), problem)
    return episode._replace(obs=episode.obs.reshape(obs_shape), action=action)


def are_in_space(actions: np.ndarray, space: Any) -> bool:
    """An action may lie past a bound of a Box by a tenth of the range."""
    if isinstance(space, Box):
        excess = abs(actions - actions.clip(space.low, space.high))
        allowed = space.high / 10 - space.low / 10  # the range itself might overflow
        return bool((excess <= allowed).all())
    if (actions % 1).any():
        return False
    distinct = np.unique(actions.astype(space.dtype), axis=0)
    return all(action in space for action in distinct)


# <<< shared: data sets
# >>> shared: demonstrations
class Demonstrations:
    """The episodes of --dataset. A checkpoint holds only their checksum."""

    def __init__(self, env: Any, args: Args) -> None:
        self.episodes: list[Episode] = []
        self.checksum = 0
        space = env.action_space
        for episode in read_episodes(env, args):
            for column in episode:
                self.checksum = zlib.crc32(column.tobytes(), self.checksum)
            if isinstance(space, Box):  # an action may lie just past a bound
                episode = episode._replace(action=episode.action.clip(space.low, space.high))
            self.episodes.append(episode)

    def state_dict(self) -> dict[str, Any]:
        return {"checksum": self.checksum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require(state["checksum"] == self.checksum, "--dataset has changed since this run began. Put the old one back.")


# <<< shared: demonstrations
# >>> shared: several data sets
def require_same_meanings(names: list[str]) -> None:
    """`plainrl dataset` notes a log's columns, and the words that its actions' numbers stand for."""
    known: dict[str, Any] = {}
    for name in names:
        meanings = open_dataset(name).storage.metadata.get("meanings", {})
        for key, own in meanings.items():
            first, theirs = known.setdefault(key, (name, own))
            require(own == theirs, f"The {key} are {theirs} in {first}, and {own} in {name}. Make one log of them.")


# <<< shared: several data sets
class PriorData:
    """The steps of all data sets in --dataset, with a column for each field of Batch."""

    def __init__(self, agent: Agent, env: gym.Env, args: Args) -> None:
        names = dataset_names(args) if args.dataset else []
        require_same_meanings(names)
        if names:
            require_rewards(args)
        self.parts: dict[str, Demonstrations] = {}  # for the checkpoint
        episodes = []
        for index, name in enumerate(names):
            part = Demonstrations(env, replace(args, dataset=name))
            self.parts[f"dataset_{index}"] = part
            for obs, action, reward, terminated in part.episodes:
                episodes.append((obs[:-1], agent.from_env(action), reward, obs[1:], terminated))
        self.columns = [np.concatenate(column).astype(np.float32) for column in zip(*episodes, strict=True)]

    def sample(self, size: int, rng: np.random.Generator) -> list[np.ndarray]:
        rows = rng.integers(len(self.columns[0]), size=size)
        return [column.take(rows, axis=0) for column in self.columns]


# >>> shared: normalizer
class Normalizer(nn.Module):
    """Standardises with a running mean and variance. It is a Module, so that it is saved with its Agent."""

    PRIOR = 1e-4  # the weight of a made-up first sample, which stands in until there is data

    def __init__(self, size: int, enabled: bool = True) -> None:
        super().__init__()
        self.enabled = enabled
        self.count = self.PRIOR
        self.mean = np.zeros(size)
        self.std = np.ones(size)

    @property
    def has_data(self) -> bool:
        return self.count > self.PRIOR

    def forward(self, x: np.ndarray) -> np.ndarray:
        if not self.enabled:
            return x
        standardized = (x - self.mean) / (self.std + 1e-4)
        return standardized.clip(-10, 10)

    def as_trained(self, x: np.ndarray) -> np.ndarray:
        """For acting. Loaded weights that came without statistics were trained on raw inputs, whatever the flag."""
        return self(x) if self.has_data else x

    def update(self, batch: np.ndarray) -> None:
        """Merges the batch's mean and variance with those so far."""
        if not self.enabled:
            return
        batch = batch.reshape(-1, len(self.mean)).astype(np.float64)
        batch_mean = batch.mean(0)
        if not self.has_data:
            is_far = abs(batch_mean) > 255  # then the made-up sample at 0 would inflate the variance for ever
            self.mean = np.where(is_far, batch_mean, self.mean)
        self.count += len(batch)
        share = len(batch) / self.count
        shift = batch_mean - self.mean
        self.mean = self.mean + share * shift
        old_part = self.std**2 + share * shift**2  # the old variance, and what the distance between the means adds
        self.std = np.sqrt((1 - share) * old_part + share * batch.var(0))

    def get_extra_state(self) -> Tensor:
        """What torch puts into the Agent's state dict: three rows, of the count, the mean and the std."""
        counts = np.full_like(self.mean, self.count)
        return torch.tensor(np.stack([counts, self.mean, self.std]))

    def set_extra_state(self, state: Tensor) -> None:
        counts, self.mean, self.std = state.cpu().numpy().copy()
        self.count = float(counts[0])
        if self.has_data:  # weights that came with statistics need them
            self.enabled = True

    def inherit(self, parent: dict[str, Any]) -> None:
        """With --init-from, new statistics would change what the parent's weights see."""
        if self.enabled:
            require(self.has_data, "--init-from was trained on raw observations. Add --no-norm-obs.")


# <<< shared: normalizer
# >>> shared: action scaler
class ActionScaler:
    """Maps the agent's flat actions onto a Box: [-1, 1] becomes each dimension's own range, if it has one."""

    def __init__(self, space: Any) -> None:
        is_continuous = isinstance(space, Box) and np.issubdtype(space.dtype, np.floating)
        others = "ppo_discrete.py takes Discrete, MultiDiscrete and MultiBinary"
        remedy = "For other actions, such as a choice with parameters, `plainrl check-env` names a wrapper."
        require(is_continuous, f"Cannot act in {space}: {others}.\n{remedy}")
        self.space = space
        huge = np.float64(1e30)  # some envs give the largest float in place of infinity
        self.bounded = (space.low > -huge) & (space.high < huge)
        low = np.where(self.bounded, space.low, -1.0)
        high = np.where(self.bounded, space.high, 1.0)
        self.center = (high + low) / 2
        self.radius = (high - low) / 2

    def __call__(self, action: np.ndarray) -> np.ndarray:
        batch_shape = action.shape[:-1]
        action = self.center + self.radius * action.reshape(batch_shape + self.space.shape)
        return action.clip(self.space.low, self.space.high).astype(self.space.dtype)


# <<< shared: action scaler
def make_env(args: Args, **kwargs: Any) -> gym.Env:
    """One env whose observations are flat vectors of floats. Keywords go to `gym.make`."""
    return flatten_observations(gym_make(args, **kwargs))


# >>> shared: flatten
def flatten_observations(env: gym.Env) -> gym.Env:
    """The env, with each observation as one vector of floats."""
    space = env.observation_space
    is_vector = isinstance(space, Box) and len(space.shape) == 1
    if is_vector and space.dtype in (np.float32, np.float64):
        return env
    remedy = """Leave it out with --env-wrappers gymnasium.wrappers:FilterObservation '{"filter_keys": [...]}'"""
    with failing(f"A part of {space} has no fixed size.\n{remedy}", NotImplementedError, ValueError):
        gym.spaces.flatdim(space)
    env = gym.wrappers.FlattenObservation(env)
    return gym.wrappers.DtypeObservation(env, np.float32)


# <<< shared: flatten
# >>> shared: user env
def gym_make(args: Args, **kwargs: Any) -> gym.Env:
    """The user's env, in its --env-wrappers. Keywords go to `gym.make`."""
    warnings.filterwarnings("ignore", ".*is out of date")  # published scores are on the older versions of envs
    if "mujoco" in sys.modules:  # Python shows a warning once, where MuJoCo would repeat it for every env
        sys.modules["mujoco"].set_mju_user_warning(warnings.warn)
        warnings.filterwarnings("ignore", "compiler attribute")  # the first env has shown this one
    keywords = from_json(args.env_kwargs) | kwargs
    with failing(f"Cannot make {name_of(args.env_id)}", gym.error.Error, ImportError, TypeError):
        env = gym.make(find_env(args.env_id), **keywords)
    return apply_wrappers(env, args.env_wrappers)


def find_env(env_id: Any) -> str | EnvSpec:
    """What `gym.make` takes: an id as it is, or a spec for a class or a function."""
    if callable(env_id):
        return EnvSpec("Unregistered", env_id)
    if ":" not in str(env_id):
        return env_id
    module, _, name = env_id.partition(":")
    with failing(f"Cannot import {env_id}", ImportError, AttributeError, ValueError):
        import_module(module)  # which may register the name as an id
        if looks_like_id(name):
            return env_id
        return find_env(import_name(env_id))


def looks_like_id(name: str) -> bool:
    """Foo-v0 does, and so does Foo once a version of it is registered."""
    is_python_name = re.fullmatch(r"[\w.]+", name)
    if not is_python_name:
        return True
    for spec in gym.registry.values():
        is_built_in = str(spec.entry_point).startswith("gymnasium.")  # the user's own class may be a Pendulum too
        if spec.name == name and not is_built_in:
            return True
    return False


# <<< shared: user env
# >>> shared: wrappers
def with_keywords(words: Sequence[Any]) -> list[tuple[Any, dict[str, Any]]]:
    """Pairs each wrapper with its keywords. They follow it as a JSON object, in the same word or in the next."""
    pairs: list[tuple[Any, dict[str, Any]]] = []
    for word in words:
        wrapper, keywords = split_word(word)
        if wrapper:
            pairs.append((wrapper, dict(keywords)))
        else:
            require(pairs, f"Cannot apply {word}: keywords must follow their wrapper's name.")
            _, last_keywords = pairs[-1]
            last_keywords.update(keywords)
    return pairs


def split_word(word: Any) -> tuple[Any, dict[str, Any]]:
    """A word of --env-wrappers as a wrapper and keywords. Either may be empty."""
    if isinstance(word, dict):
        return "", word
    if callable(word) or "{" not in word:
        return word, {}
    start = word.index("{")
    name = word[:start].strip(" :=")  # people write name={...} and name:{...} too
    return name, parse_json(word[start:])


def apply_wrappers(env: Any, words: Sequence[Any]) -> Any:
    """The env in the wrappers that the words name, the first innermost."""
    mistakes = (ImportError, AttributeError, TypeError, ValueError, AssertionError)
    for name, keywords in with_keywords(words):
        with failing(f"Cannot apply {name_of(name)}", *mistakes):
            wrapper = name if callable(name) else import_name(name)
            env = wrapper(env, **from_json(keywords))
    return env


def wrappers_of(env: Any) -> list[Any]:
    """The outermost comes first."""
    wrappers = []
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        wrappers.append(env)
        env = env.env
    return wrappers


# <<< shared: wrappers
# >>> shared: envs
class Envs:
    """Envs side by side. `obs` is what to act on next, and `first` marks where it begins an episode."""

    def __init__(self, run: "Run", recorder: Any = None, indices: range | None = None) -> None:
        """Some scripts give a subclass of Recorder, and a distributed run gives the indices of its share of envs."""
        self.run = run
        self.indices = indices or range(run.args.num_envs)
        self.dtype = run.eval_env.observation_space.dtype
        self.local: list[Recorder] = []  # stays empty if they are in worker processes
        recorder = recorder or Recorder
        if run.options.async_envs:
            self.workers = run.enter_context(worker_processes(recorder, run.args, self.indices))
            self.each("become_worker")
        else:
            for index in self.indices:
                self.local.append(run.enter_context(recorder(run.args, index)))
        self.restart()

    def each(self, method: str, *inputs: Any) -> list[Any]:
        """Calls a method of every Recorder, wherever it is."""
        if self.local:
            return [getattr(recorder, method)(*inputs) for recorder in self.local]
        with failing("A worker died, as its env crashed or memory ran out", EOFError, ConnectionError, status=1):
            return list(self.workers.call(method, *inputs))

    @property
    def current_infos(self) -> list[dict[str, Any]]:
        """Each env's info that came with `obs`. Those that came with the last `next_obs` are in `infos`."""
        return self.each("current_info")

    def restart(self) -> None:
        """Begins a new episode in every env."""
        self.obs = np.array(self.each("restart"), self.dtype)
        self.first = np.ones(len(self.obs), bool)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Returns next_obs, reward, terminated, truncated. Where an episode ended, next_obs is its true last one."""
        self.run.require_finite("The env's observation", self.obs)
        self.run.step += len(action)
        self.run.require_finite("The policy's action", action)
        outcomes = self.each("advance_own", action, self.indices.start)
        observations, next_observations, rewards, terminations, truncations, infos = zip(*outcomes, strict=True)
        self.infos = infos
        self.obs = np.array(observations, self.dtype)
        next_obs = np.array(next_observations, self.dtype)
        reward = np.array(rewards)
        terminated = np.array(terminations)
        truncated = np.array(truncations)
        self.run.require_finite("The env's observation", next_obs)
        self.run.require_finite("The env's reward", reward)
        self.first = terminated | truncated
        for index in self.first.nonzero()[0]:
            self.run.log_episodes("charts", [self.infos[index]], ["episodic_return", "episodic_length"])
        return next_obs, reward, terminated, truncated

    def state_dict(self) -> dict[str, Any]:
        return {"records": self.each("record")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.obs = np.array(self.each("replay", state["records"]), self.dtype)
        self.first = np.array(self.each("is_at_start"))


@contextlib.contextmanager
def worker_processes(recorder: Any, args: Args, indices: range) -> Iterator[gym.vector.AsyncVectorEnv]:
    """Starts a process for each env, and ends them all afterwards."""
    registry = gym.registry

    def make(index: int) -> gym.Env:
        gym.registry.update(registry)  # a spawned worker has not seen what this process registered
        return recorder(args, index)

    gc.collect()  # a forked worker that frees its parent's garbage may crash
    makers = [functools.partial(make, index) for index in indices]
    workers = gym.vector.AsyncVectorEnv(makers, shared_memory=False)
    try:
        yield workers
        workers.close()
    except Interrupted:
        workers.close()
        raise
    finally:  # after a crash or a second Ctrl-C, a worker may never answer, so none is asked to close
        workers.closed = True
        for process in workers.processes:
            process.kill()


class Recorder(gym.Wrapper):
    """One training env. Few simulators can be saved, but an episode can be played again from its seed and actions."""

    def __init__(self, args: Args, index: int) -> None:
        self.args = args
        self.index = index
        self.episode = 0
        self.is_worker = False
        wrappers: list[Any] = list(args.env_wrappers)
        if args.train_wrappers:  # they go where --env-wrappers do, beneath what `make_env` adds, such as flattening
            wrappers.append(self.add_train_wrappers)
        with seeded(stream_seed(args.seed, "worker", index)):
            env = make_env(replace(args, env_wrappers=wrappers))
        super().__init__(env)
        self.wrappers = [wrapper for wrapper in wrappers_of(env) if is_stateful(wrapper)]

    def add_train_wrappers(self, env: gym.Env) -> gym.Env:
        shaped = apply_wrappers(OwnReturn(env), self.args.train_wrappers)
        problem = "Evaluation must see and act as training does. Use --env-wrappers or --norm-obs."
        require(shaped.observation_space == env.observation_space, problem)
        require(shaped.action_space == env.action_space, problem)
        require(shaped.has_wrapper_attr("obs_rms") == env.has_wrapper_attr("obs_rms"), problem)  # NormalizeObservation
        return shaped

    def become_worker(self) -> None:
        """A worker must outlive a stop signal, to hand over its episode."""
        self.is_worker = True
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    def current_info(self) -> dict[str, Any]:
        return self.info

    def is_at_start(self) -> bool:
        return self.length == 0

    def restart(self) -> np.ndarray:
        """Begins the next episode, which has a seed of its own."""
        self.episode += 1
        self.actions: deque[Any] = deque(maxlen=30_000)  # an endless episode must not fill the memory
        self.total = 0.0
        self.length = 0
        self.wrapper_states = [wrapper_state(wrapper) for wrapper in self.wrappers]
        seed = stream_seed(self.args.seed, "train", self.index, self.episode)
        if self.is_worker:  # forked processes would all draw the same from np.random
            seed_all(seed)
        self.obs, self.info = self.reset(seed=seed)
        return self.obs

    def advance(self, action: Any) -> tuple:
        """Returns obs, next_obs, reward, terminated, truncated, info. After an end, obs begins the next episode."""
        self.actions.append(action.tolist())
        self.obs, reward, terminated, truncated, self.info = self.step(action)
        reward = float(np.asarray(reward).item())
        self.total += reward
        self.length += 1
        next_obs = self.obs
        info = self.info
        if terminated or truncated:
            next_obs = np.copy(next_obs)  # the env may reuse its array as it restarts
            info = info | {"episodic_return": self.return_to_log(), "episodic_length": self.length}
            self.restart()
        return self.obs, next_obs, reward, bool(terminated), bool(truncated), info

    def return_to_log(self) -> float:
        if not self.args.train_wrappers:
            return self.total
        read_own_return = self.get_wrapper_attr("own_return")
        return read_own_return()

    def advance_own(self, actions: np.ndarray, first_index: int) -> tuple:
        """Takes this env's action, out of those for all envs from `first_index` on."""
        return self.advance(actions[self.index - first_index])

    def record(self) -> dict[str, Any]:
        """The episode in progress, with its outcome so far, by which a replay can be checked."""
        checksum = zlib.crc32(np.asarray(self.obs).tobytes())
        outcome = [self.episode, self.length, self.total, checksum]
        return {"actions": list(self.actions), "outcome": outcome, "wrappers": self.wrapper_states}

    def replay(self, records: list[dict[str, Any]]) -> np.ndarray:
        """Plays this env's recorded episode again, and returns the observation where it stands."""
        record = records[self.index]
        episode, length, _, _ = record["outcome"]
        self.restart_at(episode, record)
        if length == len(record["actions"]):
            for action in np.array(record["actions"], self.action_space.dtype):
                self.advance(action)
        if self.record()["outcome"] != record["outcome"]:
            warn("an episode in progress was too long to replay, or came out differently. A fresh one starts.")
            self.restart_at(episode + 1, record)
        return self.obs

    def restart_at(self, episode: int, record: dict[str, Any]) -> None:
        """Begins the episode of this number, with the wrappers as they were when the recorded one began."""
        for wrapper, state in zip(self.wrappers, record.get("wrappers", []), strict=False):
            load_wrapper_state(wrapper, state)
        self.episode = episode - 1  # restarting adds 1
        self.restart()


class OwnReturn(gym.Wrapper):
    """Adds up the env's own rewards beneath --train-wrappers, since those are the ones to log."""

    stateless = True

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.own_total: Any = 0.0
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.own_total += reward
        return obs, reward, terminated, truncated, info

    def own_return(self) -> float:
        return self.own_total


# <<< shared: envs
# >>> shared: wrapper state
# A wrapper may remember something from one episode to the next, such as a curriculum's stage. It is saved as plain
# data, which cannot run code as it loads.
CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
MAPPINGS = {kind.__name__: kind for kind in (dict, Counter, OrderedDict)}
BIT_GENERATORS = {name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")}


def is_stateful(wrapper: Any) -> bool:
    """A user's wrapper may be. This script's say that they are `stateless`, and of Gymnasium's only one matters."""
    if type(wrapper).__module__.startswith("gymnasium."):
        return isinstance(wrapper, gym.wrappers.NormalizeReward)
    return not getattr(type(wrapper), "stateless", False)


def own_attributes(wrapper: Any) -> dict[str, Any]:
    """Without its methods, its env and its spaces."""
    attributes = {}
    for name, value in vars(wrapper).items():
        is_structure = name == "env" or isinstance(value, gym.Env | gym.Space | EnvSpec)
        if not (is_structure or inspect.isroutine(value) or is_borrowed(value, wrapper)):
            attributes[name] = value
    return attributes


def is_borrowed(value: Any, wrapper: Any) -> bool:
    """Whether it is the env's own object, such as a simulator's data, which a copy could not stand in for."""
    if value is None or np.isscalar(value):  # Python shares equal numbers, and that means nothing
        return False
    env = getattr(wrapper, "unwrapped", wrapper.env)
    return any(value is own for own in vars(env).values())


def contents_of(value: Any) -> dict[Any, Any] | None:
    """A defaultdict, or an object of a simple class, cannot be built from plain data. But it can be filled again."""
    if isinstance(value, defaultdict):
        return value
    has_simple_class = type(value).__base__ is object  # a base class might keep more than __dict__ shows
    return getattr(value, "__dict__", None) if has_simple_class else None


def wrapper_state(wrapper: Any) -> dict[str, Any]:
    """Its `state_dict`, if it offers one. Otherwise its attributes, and the contents of the objects among them."""
    owner = type(wrapper).__name__
    if hasattr(type(wrapper), "state_dict"):
        with failing(f"A checkpoint cannot hold {owner}.state_dict()", TypeError):
            return {"state_dict": encode(wrapper.state_dict())}
    state: dict[str, Any] = {"attributes": {}, "contents": {}}
    for name, value in own_attributes(wrapper).items():
        contents = contents_of(value)
        try:
            if contents is None:
                state["attributes"][name] = encode(value)
            else:
                state["contents"][name] = encode(dict(contents))
        except (TypeError, ValueError, RecursionError) as error:
            warn(f"resuming this run would reset {owner}.{name}: {error}. Give {owner} a state_dict if that matters.")
    return state


def load_wrapper_state(wrapper: Any, state: dict[str, Any]) -> None:
    """Undoes `wrapper_state`. What has not changed stays in place, as other objects may share it."""
    if "state_dict" in state:
        wrapper.load_state_dict(decode(state["state_dict"]))
        return
    encoded_now: dict[str, Any] = {"attributes": {}, "contents": {}} | wrapper_state(wrapper)
    for name, encoded in state["attributes"].items():
        has_changed = encoded != encoded_now["attributes"].get(name)
        if has_changed:
            setattr(wrapper, name, decode(encoded))
    for name, encoded in state["contents"].items():
        has_changed = encoded != encoded_now["contents"].get(name)
        contents = contents_of(own_attributes(wrapper).get(name))
        if contents is None:
            warn(f"{type(wrapper).__name__}.{name} is reset, as a new wrapper has no such object to fill.")
        elif has_changed:
            contents.clear()
            contents.update(decode(encoded))


def encode(value: Any) -> tuple[str, Any]:
    """A copy of plain data, as its kind and its content. The content is numbers, text and lists."""
    kind = type(value).__name__
    if value is None or type(value) in (bool, int, float, str):
        return "plain", value
    if isinstance(value, np.ndarray | np.generic):
        file = io.BytesIO()
        np.save(file, value, allow_pickle=False)
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return kind, file.getvalue()
    if type(value) in CONTAINERS.values():
        return kind, [encode(item) for item in value]
    if type(value) in MAPPINGS.values():
        return kind, [(encode(key), encode(item)) for key, item in value.items()]
    if isinstance(value, deque):
        return "deque", (encode(list(value)), value.maxlen)
    if isinstance(value, bytes):
        return "bytes", value.hex()
    if isinstance(value, Tensor):
        return "tensor", encode(value.numpy(force=True))
    if isinstance(value, np.random.Generator):
        return "Generator", encode(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return "RandomState", encode(value.get_state())
    raise TypeError(f"a {kind} is not plain data")


def decode(encoded: Sequence[Any]) -> Any:
    """Undoes `encode`."""
    kind, content = encoded
    if kind in CONTAINERS:
        return CONTAINERS[kind](decode(item) for item in content)
    if kind in MAPPINGS:
        return MAPPINGS[kind]({decode(key): decode(item) for key, item in content})
    match kind:
        case "array":
            return np.load(io.BytesIO(content), allow_pickle=False)
        case "scalar":
            return decode(("array", content)).flat[0]
        case "deque":
            items, maxlen = content
            return deque(decode(items), maxlen)
        case "bytes":
            return bytes.fromhex(content)
        case "tensor":
            return torch.from_numpy(decode(content))
        case "Generator":
            state = decode(content)
            bits = BIT_GENERATORS[state["bit_generator"]]()
            bits.state = state
            return np.random.Generator(bits)
        case "RandomState":
            generator = np.random.RandomState()
            generator.set_state(decode(content))
            return generator
    return content


# <<< shared: wrapper state
# >>> shared: evaluator
class Evaluator:
    """Plays whole episodes, without exploration, in an env of its own. Called, it gives each episode's figures."""

    ENDLESS = 200_000  # steps after which an episode with no time limit is taken never to end

    def __init__(self, run: "Run") -> None:
        self.options = run.options
        self.env = make_env(run.args)
        if run.options.eval_episodes:
            run.callback(self.env.close)
        else:  # only its spaces are needed, and a robot allows one connection
            self.env.close()
        if run.folder.is_new:
            require(not has_normalizer(self.env), "A normaliser spoils evaluation. Use --norm-obs or --norm-reward.")

    def describe(self) -> str:
        return f"from inputs {self.env.observation_space.shape} to {self.env.action_space}"

    def __call__(self, agent: Any, seed: int) -> list[dict[str, Any]]:
        episodes = []
        for number in range(self.options.eval_episodes):
            episode = self.play_episode(agent, stream_seed(seed, number))
            episodes.append(episode)
            seems_endless = episode["cut"] and not self.options.eval_max_steps
            if seems_endless:
                break
        return episodes

    def play_episode(self, agent: Any, seed: int) -> dict[str, Any]:
        """The episode's last info, with its return, and whether it had to be cut."""
        obs, _ = self.env.reset(seed=seed)
        if hasattr(agent, "reset"):  # a recurrent agent
            agent.reset()
        time_limit = getattr(self.env.spec, "max_episode_steps", None)
        total = 0.0
        for _ in range(time_limit or self.options.eval_max_steps or self.ENDLESS):
            obs, reward, terminated, truncated, info = self.env.step(agent.act(obs))
            total += np.asarray(reward).item()
            if terminated or truncated:
                return info | {"return": total, "cut": False}
        return info | {"return": total, "cut": True}


def has_normalizer(env: Any) -> bool:
    """Whether a wrapper keeps running statistics. Those of the evaluation env would differ from those of training."""
    for wrapper in wrappers_of(env):
        has_statistics = hasattr(wrapper, "obs_rms") or hasattr(wrapper, "update_running_mean")
        is_frozen = not getattr(wrapper, "update_running_mean", True)
        if has_statistics and not is_frozen:
            return True
    return False


# <<< shared: evaluator
# ==== The run: options, logs, evaluation, checkpoints and the command line. Nothing here learns ====
ALGORITHM = "rlpd"
EVAL_EVERY = 10_000
CHECKPOINT_EVERY = 50_000
ASYNC_ENVS = False
GPU_HIDDEN_SIZE = 256  # below this --hidden-size, --device auto stays on the CPU
# >>> shared: run
VERSION = "0.3.0"  # of the PlainRL that this script came from
FORMAT = 2  # of the run folder
LOG_EVERY = 1000  # steps between the rows of losses
SUCCESS_KEYS = ["success", "is_success"]  # of an info; they are logged by default, where an env has them
CHECKPOINT_SECONDS = 120  # a slow env may take days to reach --checkpoint-every
SCRIPT = globals().get("__file__")  # None where this was pasted into a notebook's cell
SOURCE = Path(SCRIPT).read_bytes().decode() if SCRIPT else ""  # read now, as the file may be edited while it runs
STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")]


@dataclass
class Options:
    """How the run is carried out and watched. These may change when a run is resumed."""

    run_dir: str | None = None  # the run's folder; a run that is already there is resumed
    exp_name: str = Path(SCRIPT or ALGORITHM).stem  # the label of this variant
    eval_every: Natural = EVAL_EVERY  # steps between evaluations; 0: only at the end
    eval_episodes: Annotated[int, 0, 1_000_000] = 10  # episodes in each evaluation; 0: none
    eval_max_steps: Natural = 0  # where evaluation cuts an episode that has no time limit; 0: only if it seems endless
    stop_return: float | None = None  # end the run once an evaluation reaches this mean return
    checkpoint_every: Natural = CHECKPOINT_EVERY  # most steps between checkpoints; 0: only when the run stops
    async_envs: bool = ASYNC_ENVS  # step the envs in worker processes
    device: str = "auto"  # cpu, cuda, cuda:1 or mps; auto: a CUDA GPU, unless the networks are small
    threads: Annotated[int, 1, 1024] = 1  # torch's CPU threads
    compile: bool = False  # use torch.compile, which needs a C++ compiler
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "plainrl"  # the W&B project
    wandb_entity: str | None = None  # the W&B team
    log_info: list[str] = field(default_factory=SUCCESS_KEYS.copy)  # keys of an episode's last info
    snapshot_every: Natural = 0  # steps between copies of the policy that are kept, to evaluate later; 0: none


class Run(contextlib.ExitStack):
    """Counts steps, and between iterations decides to log, evaluate, save or stop.

    It is an ExitStack: whatever is entered into it is closed when its `with` statement ends.
    """

    def __init__(self, args: Args, options: Options, make_evaluator: Callable | None = None) -> None:
        super().__init__()
        check_flags(args, options)
        WARNINGS_SHOWN.clear()
        self.args = args
        self.options = options
        self.make_evaluator: Callable = make_evaluator or Evaluator
        self.device = set_up_torch(args, options)
        self.folder = Folder(args, options)
        self.logs = Logs(options)
        self.stop = StopSignal()
        self.rng = np.random.default_rng(stream_seed(args.seed, "agent"))
        self.step = 0
        self.previous = 0  # the step at which this iteration began
        self.last_return = -math.inf  # of the latest evaluation
        self.next_checkpoint = time.monotonic() + CHECKPOINT_SECONDS

    def __enter__(self) -> Self:
        try:
            self.enter_context(seeded(stream_seed(self.args.seed, "global"), self.device))
            self.evaluator = self.make_evaluator(self)
        except BaseException:
            self.close()
            raise
        return self

    @property
    def eval_env(self) -> gym.Env:
        return self.evaluator.env

    @property
    def finished(self) -> bool:
        has_won = self.options.stop_return is not None and self.last_return >= self.options.stop_return
        return has_won or self.step >= self.args.total_timesteps

    @property
    def new_steps(self) -> range:
        """The steps taken in this iteration, counted from 1."""
        return range(self.previous + 1, self.step + 1)

    def crossed(self, interval: int) -> bool:
        """Whether this iteration passed a multiple of the interval."""
        return interval > 0 and self.step // interval > self.previous // interval

    def compile(self, function: Callable) -> Callable:
        """The function, compiled if --compile asks for that."""
        if not self.options.compile:
            return function
        torch._dynamo.config.trace_autograd_ops = True  # lets `backward` into the graph
        settings: Any = {"cpp_wrapper": self.device == "cpu", "fallback_random": True}
        return torch.compile(function, dynamic=False, options=settings)

    def require_finite(self, source: str, values: Any) -> None:
        if np.count_nonzero(~np.isfinite(values)):  # faster than .any() on small arrays
            raise Diverged(f"{source} is NaN or infinite at step {self.step}. The last checkpoint stays.", 1)

    def log(self, tag: str, value: Any) -> None:
        self.logs.add(self.step, tag, float(value))

    def log_episodes(self, group: str, infos: Sequence[dict[str, Any]], keys: list[str]) -> None:
        """Logs the mean of each of these keys, and of those of --log-info, over the episodes' last infos."""
        for key, mean in self.logs.summarize(infos, keys).items():
            self.log(f"{group}/{key}", mean)

    def begin(self, **parts: Any) -> None:
        """Takes the folder. Each part is saved in every checkpoint, and is restored now if there is one."""
        self.parts = parts
        self.agent = parts["agent"]
        self.enter_context(self.labelling_agent())
        parent = {}
        if self.args.init_from and not self.folder.has_progress():
            parent = start_from(Path(self.args.init_from).expanduser(), parts)
        self.enter_context(self.folder.claimed())
        is_resumed = self.folder.has_progress()
        if is_resumed:
            self.restore(load(self.folder.path / "checkpoint.pt"))
        self.enter_context(self.stop.listening())
        state = "already finished" if self.finished else "training"
        say(f"{self.folder.path}: {state} at step {self.step:,}, on {self.device}, {self.evaluator.describe()}")
        if self.finished:
            return
        self.folder.write_config()
        if is_resumed:
            self.folder.compare_script()
        else:
            self.folder.write_origin(parent)
            self.checkpoint()
        self.enter_context(self.logs.opened(self.folder, self.args, self.step))

    @contextlib.contextmanager
    def labelling_agent(self) -> Iterator[None]:
        """However the run ends, its caller gets the agent, and learns where it is saved and what it scored."""
        try:
            yield
        except RunError as error:
            error.agent = self.agent
            raise
        finally:
            self.agent.run_dir = self.folder.path
            self.agent.eval_return = self.last_return if math.isfinite(self.last_return) else None

    def checkpoint(self) -> None:
        """Saves all that is needed to resume."""
        self.require_finite("A network weight", [param.sum().item() for param in self.agent.parameters()])
        start = time.monotonic()
        state = {
            "id": self.folder.id,
            "step": self.step,
            "seconds": self.logs.seconds,
            "last_return": self.last_return,
            "rng": self.rng.bit_generator.state,
            "global_rng": random_state(self.device),
        }
        for name, part in self.parts.items():
            require(name not in state, f"A checkpoint has its own {name!r}. Give that part another name in run.begin.")
            state[name] = part if isinstance(part, dict) else part.state_dict()
        save(self.folder.path / "checkpoint.pt", state)
        duration = time.monotonic() - start
        self.next_checkpoint = start + max(CHECKPOINT_SECONDS, 20 * duration)  # a large replay is slow to write

    def restore(self, saved: dict[str, Any]) -> None:
        """Undoes `checkpoint`. Of a finished run, only the agent is needed."""
        problem = f"The checkpoint does not fit this script. Use {self.folder.path}/script.py, if you trust it"
        with failing(problem, KeyError, RuntimeError):
            self.step = saved["step"]
            self.previous = saved["step"]
            self.last_return = saved["last_return"]
            names = ["agent"] if self.finished else list(self.parts)
            for name in names:
                restore_part(self.parts[name], saved[name])
            self.logs.earlier_seconds = saved["seconds"]
            self.rng.bit_generator.state = saved["rng"]
            set_random_state(saved["global_rng"], self.device)  # last, since replaying an episode may draw

    def snapshot(self) -> None:
        """Keeps the policy as it is now."""
        self.folder.keep_snapshot({"agent": self.agent.state_dict(), "step": self.step})

    def evaluate(self) -> None:
        seed = stream_seed(self.args.seed, "eval", self.step)
        with seeded(seed, self.device):  # so that evaluating cannot change what is learned
            episodes = self.evaluator(self.agent, seed)
        self.last_return = sum(episode["return"] for episode in episodes) / len(episodes)
        self.require_finite("The env's return in evaluation", self.last_return)
        was_cut = any(episode["cut"] for episode in episodes)
        self.log_episodes("eval", episodes, ["return", "cut"] if was_cut else ["return"])
        self.logs.name_missing_keys()
        remark = " (cut before its end)" if was_cut else ""
        reader_has_left = say(f"step {self.step:,}: evaluation return {self.last_return:.6g}{remark}")
        if reader_has_left:  # as `head` does; the run stops as other programs would, but saves first
            self.stop.number = StopSignal.BROKEN_PIPE
        self.keep_if_best(episodes)

    def keep_if_best(self, episodes: list[dict[str, Any]]) -> None:
        """The best policy is the one with the highest return. A subclass may ask more of the episodes."""
        self.folder.keep_if_best({"agent": self.agent.state_dict(), "step": self.step, "return": self.last_return})

    def poll(self) -> tuple[int, bool]:
        """What comes from outside the loop: a stop signal's number or 0, and whether the clock wants a checkpoint."""
        is_overdue = self.options.checkpoint_every > 0 and time.monotonic() > self.next_checkpoint
        return self.stop.number, is_overdue

    def end_iteration(self, losses: dict[str, Any]) -> None:
        """Call with the latest losses, when all parts agree with `step`."""
        reading_is_free = self.device == "cpu"  # a GPU would have to finish its work first
        if reading_is_free or self.crossed(LOG_EVERY) or self.finished:
            for name in losses:
                losses[name] = float(losses[name])  # in place, since a loop may pass the same losses for many steps
                if not math.isfinite(losses[name]):  # asking NumPy in every step would be slow
                    self.require_finite(f"losses/{name}", losses[name])

        evaluation_is_due = self.crossed(self.options.eval_every) or self.finished
        if evaluation_is_due and self.options.eval_episodes:
            self.evaluate()
        if self.crossed(self.options.snapshot_every):
            self.snapshot()
        if self.crossed(LOG_EVERY) or self.finished:
            for name in sorted(losses):
                self.log(f"losses/{name}", losses[name])
            self.log("charts/SPS", self.step / self.logs.seconds)
            self.logs.write(self.step)

        stop_signal, is_overdue = self.poll()
        is_last = stop_signal or self.finished
        if is_last or is_overdue or self.crossed(self.options.checkpoint_every):
            self.logs.write(self.step)
            self.checkpoint()
            if not is_last:
                self.logs.print_progress(self.step)
        if stop_signal:
            message = f"Stopped and saved at step {self.step:,}. To resume:\n{self.folder.resume_command()}"
            raise Interrupted(message, 128 + stop_signal)
        self.previous = self.step


def restore_part(part: Any, saved: Any) -> None:
    """A part loads itself, unless it is a plain dict. There, a value that starts as an array comes back as one."""
    if not isinstance(part, dict):
        part.load_state_dict(saved)
        return
    for key, value in copy.deepcopy(saved).items():
        is_array = isinstance(part.get(key), np.ndarray)
        part[key] = np.asarray(value) if is_array else value


def start_from(path: Path, parts: dict[str, Any]) -> dict[str, Any]:
    """Loads the agent of --init-from, and returns where it came from. A part or a module may `inherit` more."""
    if path.is_dir():
        path = path / "checkpoint.pt"
    agent = parts["agent"]
    with failing("--init-from does not fit", RunError, RuntimeError, LookupError, TypeError):
        parent = load(path)
        agent.load_state_dict(parent["agent"])
    for heir in [*agent.modules(), *parts.values()]:
        if hasattr(heir, "inherit"):
            heir.inherit(parent)
    return {"path": str(path.resolve()), "step": parent.get("step"), "id": parent.get("id")}


class StopSignal:
    """Notes a signal that asks the run to stop, so that the iteration can finish and be saved."""

    BROKEN_PIPE = 13  # the number of SIGPIPE, which Windows lacks

    def __init__(self) -> None:
        self.number = 0
        self.time = 0.0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Handles the stop signals inside a `with` block. Python lets only the main thread do so."""
        handlers = {}
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                is_under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
                if not is_under_nohup:
                    handlers[number] = signal.signal(number, self.note)
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def note(self, number: int, frame: Any) -> None:
        if not self.number:
            self.number = number
            self.time = time.monotonic()
            with contextlib.suppress(OSError):  # `print` is not safe in a handler, and the terminal may be gone
                os.write(2, b"\nSaving once this iteration ends. A second Ctrl-C stops at once.\n")
            return
        is_echo = time.monotonic() < self.time + 0.1  # a launcher may pass on the signal that we got too
        if number == signal.SIGINT and not is_echo:
            raise KeyboardInterrupt


# ---- The logs ----
class Logs:
    """One stream of numbers, written to metrics.csv, TensorBoard and W&B."""

    HEADER = "step,seconds,tag,value"
    ALWAYS_LOGGED = ("return/", "sum/")  # keys of an info with these prefixes need no --log-info

    def __init__(self, options: Options) -> None:
        self.options = options
        self.rows: list[tuple[int, str, str, float]] = []  # that are still to be written
        self.seen_keys: set[str] = set()  # of the episodes' infos
        self.logged_keys: set[str] = set()  # those that have a row, such as `success` for eval/success
        self.earlier_seconds = 0.0  # that the run had taken before it was resumed
        self.start = time.monotonic()
        self.tracker: Any = None

    @property
    def seconds(self) -> float:
        return self.earlier_seconds + time.monotonic() - self.start

    @contextlib.contextmanager
    def opened(self, folder: "Folder", args: Args, step: int) -> Iterator[None]:
        """Keeps all outputs open inside a `with` block. What was logged after `step` is forgotten."""
        self.path = folder.path / "metrics.csv"
        self.cut_back_to(step)
        self.start = time.monotonic()
        with contextlib.ExitStack() as outputs:
            self.board = outputs.enter_context(SummaryWriter(str(folder.path), purge_step=step + 1, max_queue=1000))
            self.bar = outputs.enter_context(tqdm(total=args.total_timesteps, initial=step, disable=None))
            if self.options.track:
                self.tracker = outputs.enter_context(self.tracking(folder, args))
            outputs.callback(self.write)  # after a crash too, the last rows are worth seeing
            yield
        self.name_missing_keys()

    @contextlib.contextmanager
    def tracking(self, folder: "Folder", args: Args) -> Iterator[Any]:
        """The run in Weights & Biases, where a stop does not count as a failure."""
        import wandb

        tracker = wandb.init(
            project=self.options.wandb_project_name,
            entity=self.options.wandb_entity,
            id=folder.id,
            name=folder.path.name,
            group=self.options.exp_name,
            job_type=ALGORITHM,
            dir=folder.path,
            config=json_flags(args),
            resume="allow",
        )
        tracker.define_metric("*", step_metric="global_step")
        try:
            yield tracker
        except BaseException as error:
            tracker.finish(exit_code=0 if isinstance(error, Interrupted) else 1)
            raise
        tracker.finish(exit_code=0)

    def cut_back_to(self, step: int) -> None:
        text = self.path.read_text("utf-8") if self.path.exists() else ""
        header, *lines = (text or self.HEADER).split("\n")
        require(header == self.HEADER, f"{self.path} was saved in another form. Resume with `plainrl`.")
        kept = [header]
        for line in lines:
            cells = line.split(",")
            is_whole = len(cells) >= 4  # a kill may have cut the last one
            if is_whole and int(cells[0]) <= step:
                kept.append(line)
                _, _, key = cells[2].partition("/")
                self.logged_keys.add(key)
        write_text(self.path, "\n".join(kept) + "\n")

    def add(self, step: int, tag: str, value: float) -> None:
        self.rows.append((step, f"{self.seconds:.3f}", tag, value))

    def summarize(self, infos: Sequence[dict[str, Any]], keys: list[str]) -> dict[str, float]:
        """The mean over the infos of each of these keys, and of those that the user has asked for."""
        wanted = [*keys, *self.options.log_info]
        for info in infos:
            wanted += [key for key in info if str(key).startswith(self.ALWAYS_LOGGED)]
            self.seen_keys.update(info.keys() - keys)
        means = {}
        for key in wanted:
            values = [np.asarray(info[key]) for info in infos if key in info]
            numbers = [value.item() for value in values if is_one_number(value)]
            if numbers:
                is_success = "success" in key and set(numbers) <= {0, 1}
                count = len(infos) if is_success else len(numbers)  # an episode that is silent on success has failed
                means[key] = sum(numbers) / count
            elif key in SUCCESS_KEYS and key in self.logged_keys:  # all are silent, in an env that does report success
                means[key] = 0.0
        self.logged_keys.update(means)
        return means

    def name_missing_keys(self) -> None:
        """Warns of a key of --log-info that no episode has had."""
        seen = ", ".join(sorted(map(str, self.seen_keys))) or "none"
        for key in self.options.log_info:
            if key not in self.seen_keys and key not in SUCCESS_KEYS:
                warn(f"--log-info {key}: no episode so far has that key in its last info. They have: {seen}.")

    def write(self, step: int | None = None) -> None:
        """Writes out the rows so far, and moves the progress bar to the step."""
        rows = self.rows
        with failing("The last checkpoint stays. Cannot write the logs", OSError, status=1):
            with self.path.open("a", encoding="utf-8", newline="") as file:
                csv.writer(file, lineterminator="\n").writerows(rows)
            self.rows = []
            self.plot(rows)
        if step is not None:
            self.bar.update(step - self.bar.n)

    def plot(self, rows: list[tuple[int, str, str, float]]) -> None:
        """TensorBoard and W&B show one point for each step, so they get the mean of its rows."""
        points = defaultdict(list)
        for step, _, tag, value in rows:
            points[step, tag].append(value)
        for (step, tag), values in points.items():
            mean = sum(values) / len(values)
            self.board.add_scalar(tag, mean, step)
            if self.tracker:
                self.tracker.log({tag: mean, "global_step": step})

    def print_progress(self, step: int) -> None:
        """With no terminal, a line stands in for the progress bar."""
        if self.bar.disable:
            say(tqdm.format_meter(step, self.bar.total, self.seconds, ncols=0))


def is_one_number(value: np.ndarray) -> bool:
    return value.size == 1 and value.dtype.kind in "biuf"  # a bool, an int, an unsigned int or a float


# ---- The folder ----
class Folder:
    """A run's folder: its lock, its config.json, and the files that say where the run came from."""

    def __init__(self, args: Args, options: Options) -> None:
        self.args = args
        self.options = options
        self.id = os.urandom(4).hex()
        name = f"{name_of(args.env_id)[-80:]}__{options.exp_name[:40]}__{args.seed}__{self.id}"
        safe_name = re.sub(r"[^\w.-]", "_", name)
        self.path = Path(options.run_dir or f"runs/{safe_name}").expanduser()
        self.join_saved_run()

    def join_saved_run(self) -> None:
        """If the folder holds a run, its flags must be ours. Only --total-timesteps may change."""
        self.config = read_config(self.path)
        self.is_new = not self.config
        if self.is_new:
            return
        self.id = self.config["id"]
        self.adopt_added_args()
        saved_args, _ = saved_flags(self.config)
        for name, new in json_flags(self.args).items():
            old = getattr(saved_args, name)
            if name != "total_timesteps":
                require(old == new, f"{flag(name)} is {old} in {self.path}, and cannot change.")

    def adopt_added_args(self) -> None:
        """A flag that is newer than the run, and was left at its default, gets the value that the run began with."""
        for name, value in self.config["added_args"].items():
            is_default = getattr(self.args, name) == getattr(Args(), name)
            if is_default and not may_name_code(value):
                setattr(self.args, name, value)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other processes out inside a `with` block."""
        with failing(f"Cannot use {self.path}", OSError):
            lock = self.lock()
        with lock:
            if self.is_new:  # another job may have begun its run here since we looked
                self.join_saved_run()
            yield

    def lock(self) -> contextlib.AbstractContextManager:
        try:
            return filelock.FileLock(self.path / ".lock", fallback_to_soft=False).acquire(timeout=0)
        except filelock.Timeout:
            raise RunError(f"{self.path} is in use by another process.") from None
        except OSError:  # some cluster file systems cannot lock; a lease runs out when its holder dies
            return filelock.SoftFileLease(self.path / ".lease", lease_duration=15, timeout=23).acquire()

    def has_progress(self) -> bool:
        """Logs count too, so that a run whose checkpoint is lost is not overwritten."""
        return (self.path / "checkpoint.pt").exists() or (self.path / "metrics.csv").exists()

    def write_config(self) -> None:
        args = json_flags(self.args)
        if not self.is_new:  # it keeps to the flags that its script.py knows
            args = {name: args[name] for name in self.config["args"]}
        versions = {package.__name__: package.__version__ for package in (torch, gym, np)}
        self.config = {
            "format": FORMAT,
            "algorithm": ALGORITHM,
            "id": self.id,
            "args": args,
            "added_args": self.config.get("added_args", {}),
            "options": json_flags(self.options),
            "versions": versions | {"plainrl": VERSION, "python": platform.python_version()},
        }
        remember_as_own(self.config)
        write_text(self.path / "config.json", json.dumps(self.config, indent=2))

    def write_origin(self, parent: dict[str, Any]) -> None:
        """Keeps the script that begins the run, and names the agent of --init-from."""
        write_text(self.path / "script.py", own_source())
        if parent:
            write_text(self.path / "parent.json", json.dumps(parent, indent=2))

    def compare_script(self) -> None:
        first = self.path / "script.py"
        if first.exists() and first.read_bytes() != own_source().encode():
            warn(f"this script differs from {first}, which began the run.")

    def keep_if_best(self, policy: dict[str, Any]) -> None:
        """A tie goes to the later policy. Where an env pays nothing, the first would stay for good."""
        best = self.path / "best.pt"
        if not best.exists() or policy["return"] >= load(best)["return"]:
            save(best, policy)

    def keep_snapshot(self, policy: dict[str, Any]) -> None:
        with failing(f"Cannot write {self.path / 'snapshots'}", OSError, status=1):
            (self.path / "snapshots").mkdir(exist_ok=True)
        save(self.path / "snapshots" / f"{policy['step']}.pt", policy)

    def resume_command(self) -> str:
        script = SCRIPT or str(self.path / "script.py")
        return command_line([sys.executable, script, "--run-dir", str(self.path)])


def read_config(folder: Path) -> dict[str, Any]:
    """The folder's config.json, or an empty dict if the folder is free. Hidden files, such as a lock, do not count."""
    if not any(folder.glob("[!.]*")):
        return {}
    with failing(f"Choose a new --run-dir. {folder} has no config.json for this script", Exception):
        config = json.loads((folder / "config.json").read_bytes())
        require(config["algorithm"] == ALGORITHM, f"it holds a run of {config['algorithm']}.")
        require(config["format"] <= FORMAT, f"it is in format {config['format']}, of a later PlainRL.")
    if config["format"] < FORMAT:
        config = migrated_config(folder)
    with failing(f"{folder / 'config.json'} does not fit this script", TypeError, KeyError, AttributeError):
        saved_flags(config)
    return config


def migrated_config(folder: Path) -> dict[str, Any]:
    """A script reads only today's format. The `plainrl` command knows the earlier ones."""
    command = [sys.executable, "-P", "-m", "plainrl", "migrate", str(folder)]  # -P: import nothing from this folder
    outcome = subprocess.run(command, stdout=subprocess.PIPE)
    remedy = "It needs PlainRL to be installed, or else resumes with its own script.py, if you trust that."
    require(outcome.returncode == 0, f"{folder} is from an earlier release, and could not be migrated.\n{remedy}")
    return json.loads(outcome.stdout)


def saved_flags(config: dict[str, Any]) -> tuple[Args, Options]:
    """The Args and Options in a config. `added_args` holds the flags that are newer than the run."""
    args = config["args"] | config["added_args"]
    known = {spec.name for spec in fields(Options)}
    options = {name: value for name, value in config["options"].items() if name in known}
    return Args(**args), Options(**options)


def own_source() -> str:
    """The text of this script, be it a file or a notebook's cell."""
    if SCRIPT:
        return SOURCE
    lines, _ = inspect.findsource(train)
    return "".join(lines)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Writes beside the old file and then swaps them, so that whatever happens, one of the two is whole."""
    draft = path.with_name(f".{path.name}.tmp")
    with failing(f"Cannot write {path}", OSError, status=1):
        draft.unlink(missing_ok=True)  # in a stranger's folder, it might be a link to any file of yours
        try:
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            move_into_place(draft, path)
        finally:
            draft.unlink(missing_ok=True)


def move_into_place(draft: Path, path: Path) -> None:
    """On Windows, a file cannot be replaced while a reader has it open. This waits up to five minutes for that."""
    for _ in range(300):
        with contextlib.suppress(PermissionError):
            draft.replace(path)
            return
        warn(f"waiting for another program to close {path}.")
        gc.collect()  # the reader may be ourselves, through tensors that were mapped from it
        time.sleep(1)
    draft.replace(path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def save(path: Path, state: dict[str, Any]) -> None:
    with replacing(path) as file:
        try:
            torch.save(portable(state), file)
        except RuntimeError as error:  # torch's own error hides the cause, such as a full disk
            raise OSError(error.__context__ or error) from error


def load(path: Path) -> dict[str, Any]:
    """Runs no code that the file may name. The file is mapped, so that a large replay is not in memory twice."""
    with failing(f"{path} is missing or damaged", Exception):
        return torch.load(path, weights_only=True, mmap=True)


def portable(state: Any, place: str = "") -> Any:
    """With CPU tensors in place of arrays, a checkpoint loads anywhere. `place` is the way to `state`, for an error."""
    if isinstance(state, dict):
        return {portable(key, place): portable(item, f"{place}/{key}") for key, item in state.items()}
    if type(state) in (list, tuple, set):
        return type(state)(portable(item, place) for item in state)
    if isinstance(state, np.generic):
        return state.item()
    if isinstance(state, np.ndarray | Tensor):
        return torch.as_tensor(state).cpu()
    if not isinstance(state, int | float | str | bytes | None):
        raise RunError(f"A checkpoint cannot hold {place}: {type(state)}")
    return state


# ---- Whose run it is. People share run folders, and a stranger's flags could name any code to import ----
OWN_RUNS = "~/.plainrl_trusted"  # a fingerprint of each config and each script that this user has trained with
OUTBOUND_OPTIONS = ("track", "wandb_project_name", "wandb_entity")  # they reach outside this machine


def fingerprint(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def remember_as_own(config: dict[str, Any]) -> None:
    """Where the home folder is read-only, the run will count as a stranger's."""
    with contextlib.suppress(OSError), open(os.path.expanduser(OWN_RUNS), "a") as file:
        print(fingerprint(json.dumps(config, sort_keys=True)), file=file)
        print(fingerprint(own_source()), file=file)  # by this, `plainrl play` knows that it may run script.py


def is_own(config: dict[str, Any]) -> bool:
    try:
        record = Path(os.path.expanduser(OWN_RUNS)).read_text(errors="replace")
    except OSError:
        return False
    return fingerprint(json.dumps(config, sort_keys=True)) in record


def may_name_code(value: Any) -> bool:
    """Numbers and plain words are harmless. A name is imported only if it has a colon, or a dot before a letter."""
    if isinstance(value, dict):
        return may_name_code(list(value.values()))
    if isinstance(value, list):
        return any(may_name_code(item) for item in value)
    if not isinstance(value, str):
        return False
    dot_before_name = re.search(r"\.(?!\d)\w", value)  # the dot of 0.5 does not count
    return ":" in value or bool(dot_before_name)


def strangers_flags(folder: Path, config: dict[str, Any], argv: list[str]) -> tuple[Args, Options]:
    """The saved flags, if the user has given again each that may name code. No outbound option is taken."""
    args, options = saved_flags(config)
    given = given_flags(argv)
    repeat = []
    for name, value in json_flags(args).items():
        if may_name_code(value) and flag(name) not in given:
            repeat += flag_words(name, value)
    unknown = f"{folder} is not known as a run of your own"
    require(not repeat, f"{unknown}, and may name code to run.\nIf you trust that code, add: {command_line(repeat)}")
    if options.track and "--track" not in given:
        warn(f"{unknown}. To log to Weights & Biases, add --track.")
    defaults = {name: getattr(Options(), name) for name in OUTBOUND_OPTIONS}
    return args, replace(options, **defaults)


def is_in_current_folder(package: str) -> bool:
    """As Python sees it: there, a folder with no __init__.py gives way to an installed package."""
    here = importlib.machinery.PathFinder.find_spec(package, [os.getcwd()])
    if here is None or package in sys.modules:
        return False
    if here.has_location:  # a .py file, or a folder with an __init__.py
        return True
    is_installed = importlib.util.find_spec(package) is not None
    return not is_installed


def import_module(name: str) -> None:
    """The current folder, which may hold a stranger's files, joins the import path only if the module lies there."""
    package = name.partition(".")[0]
    if os.getcwd() not in sys.path and is_in_current_folder(package):
        sys.path.insert(0, os.getcwd())
    importlib.import_module(name)


def import_name(name: str) -> Any:
    """The class or function that module:name stands for."""
    if not may_name_code(name):  # nothing is imported that `strangers_flags` would have let through
        raise ValueError("write it as module:name")
    import_module(re.split("[.:]", name)[0])
    return pkgutil.resolve_name(name)


# ---- Flags ----
def parse_flags(argv: list[str]) -> tuple[Args, Options]:
    """Flags that are not given come from the run in --run-dir, if there is one."""
    refuse_repeated_lists(argv)
    args, options = parse_with_defaults(argv)
    folder = Path(options.run_dir or "").expanduser()
    config = read_config(folder) if options.run_dir else {}
    if config:
        defaults = saved_flags(config) if is_own(config) else strangers_flags(folder, config, argv)
        args, options = parse_with_defaults(argv, defaults)
    check_flags(args, options)
    return args, options


def parse_with_defaults(argv: list[str], defaults: Any = tyro.MISSING_NONPROP) -> tuple[Args, Options]:
    """Calls tyro, and teaches it to read 1e6 as a count, and a JSON object as keywords."""
    count: Any = tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT",
        instance_from_str=lambda words: parse_count(words[0]),
        is_instance=np.isscalar,
        str_from_instance=lambda number: [str(number)],
    )
    keywords: Any = tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="JSON",
        instance_from_str=lambda words: parse_json(words[0]),
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda value: [json.dumps(value)],
    )
    readers = {int: count, dict[str, Any]: keywords}
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda info: readers.get(info.type))
    algorithm_group: Any = Annotated[Args, tyro.conf.arg(name="algorithm")]  # the name is a heading in --help
    run_group: Any = Annotated[Options, tyro.conf.arg(name="run")]
    groups: Any = tuple[algorithm_group, run_group]
    style: Any = [tyro.conf.OmitArgPrefixes]
    return tyro.cli(groups, args=argv, default=defaults, description=__doc__, registry=registry, config=style)


def parse_count(word: str) -> int:
    """Reads 1e6 as well as 1000000."""
    if word.isdigit():
        return int(word)  # a float would round a large seed
    if not float(word).is_integer():
        raise ValueError(f"it must be a whole number, not {word}")
    return int(float(word))


def parse_json(text: str) -> dict[str, Any]:
    depth = 0
    for bracket in re.findall(r"[\[\]{}]", text):
        depth += 1 if bracket in "[{" else -1
        require(depth <= 32, "JSON may be nested at most 32 deep.")
    problem = f"""Keywords must be a JSON object, such as '{{"wind": false}}', not {text[:200]}"""
    with failing(problem, ValueError):
        keywords = json.loads(text)
    require(isinstance(keywords, dict), problem)
    return keywords


def given_flags(argv: list[str]) -> list[str]:
    """The flags on the command line, without their values, and spelled with dashes."""
    names = [word.partition("=")[0] for word in argv if word.startswith("--")]
    return [name.replace("_", "-") for name in names]


def refuse_repeated_lists(argv: list[str]) -> None:
    """Of a flag that is given twice, tyro would silently keep the second list alone."""
    given = given_flags(argv)
    for spec in [*fields(Args), *fields(Options)]:
        if get_origin(spec.type) is list:
            require(given.count(flag(spec.name)) <= 1, f"Give {flag(spec.name)} once, with all its values after it.")


def check_flags(args: Args, options: Options) -> None:
    check_limits(args)
    check_limits(options)
    num_envs = getattr(args, "num_envs", 1)
    num_steps = getattr(args, "num_steps", 1)
    require(num_envs * num_steps <= 1e7, "--num-envs times --num-steps must be at most 1e7.")
    if options.async_envs:
        require(num_envs <= 1024, "With --async-envs, --num-envs must be at most 1,024.")
    if options.stop_return is not None:
        require(options.eval_episodes, "--stop-return needs --eval-episodes above 0.")


def check_limits(flags: Any) -> None:
    """Holds each flag to the limits in its type, and makes it a plain int or float."""
    for spec in fields(flags):
        value = getattr(flags, spec.name)
        if get_origin(spec.type) is not Annotated or value is None:
            continue
        kind, low, high = get_args(spec.type)
        is_within = low <= value <= high and value != math.inf  # a `high` of infinity means any finite number
        require(is_within, f"{flag(spec.name)} must be between {low} and {high:,}, not {value}.")
        is_whole = kind in (int, int | None)
        if is_whole:
            require(value % 1 == 0, f"{flag(spec.name)} must be a whole number, not {value}.")
        setattr(flags, spec.name, int(value) if is_whole else float(value))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def flag_words(name: str, value: Any) -> list[str]:
    """A flag and its value, as they are typed."""
    items = value if isinstance(value, list) else [value]
    words = [flag(name)]
    for item in items:
        words.append(item if isinstance(item, str) else json.dumps(item))
    return words


def command_line(words: list[str]) -> str:
    """The words, quoted for this system's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def name_of(maker: Any) -> Any:
    """From Python, a flag may hold a class or a function in place of its module:name."""
    if not callable(maker):
        return maker
    return f"{maker.__module__}:{getattr(maker, '__qualname__', '<unnamed>')}"


def json_flags(flags: Any) -> dict[str, Any]:
    """Args or Options as config.json holds them."""
    values = {}
    for name, value in vars(flags).items():
        if name.endswith("_wrappers"):
            value = [name_of(word) for word in value]
        values[name] = to_json(name_of(value))
    return values


def to_json(value: Any) -> Any:
    """An array is marked as one. So is what JSON cannot hold, so that it is never passed off as text."""
    if isinstance(value, np.ndarray) and value.ndim > 0:
        return {"__array__": value.tolist(), "dtype": value.dtype.str}
    if isinstance(value, np.ndarray | np.generic):
        return value.item()
    if isinstance(value, dict) and has_text_keys(value):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, int | float | str | None):
        return value
    return {"__unsaved__": re.sub(r" at 0x\w+", "", str(value))}  # an address would differ in the next process


def has_text_keys(mapping: dict) -> bool:
    return all(isinstance(key, str) for key in mapping)


def from_json(value: Any) -> Any:
    """Undoes the marks of `to_json`. What has none is passed on as the same object, which its owner may share."""
    if not has_marks(value):
        return value
    if isinstance(value, list):
        return [from_json(item) for item in value]
    require("__unsaved__" not in value, f"config.json cannot hold {value}. Use this run from Python.")
    if "__array__" in value:
        return np.array(value["__array__"], value["dtype"])
    return {key: from_json(item) for key, item in value.items()}


def has_marks(value: Any) -> bool:
    if isinstance(value, dict):
        return "__array__" in value or "__unsaved__" in value or has_marks(list(value.values()))
    if isinstance(value, list):
        return any(has_marks(item) for item in value)
    return False


# ---- Devices and random numbers ----
def set_up_torch(args: Args, options: Options) -> str:
    """Returns the device."""
    device = options.device
    if device == "auto":
        is_large = getattr(args, "hidden_size", 0) >= GPU_HIDDEN_SIZE
        takes_gpu = is_large and torch.cuda.is_available()
        device = "cuda" if takes_gpu else "cpu"
    with failing(f"--device {device} is not available", Exception):
        torch.zeros(1, device=device).item()
    torch.set_num_threads(options.threads)
    torch.backends.cudnn.deterministic = True  # or a convolution's gradient may differ from one run to the next
    return device


def to_torch(array: np.ndarray, module: nn.Module) -> Tensor:
    """A copy on the module's device, in float32. Integers, such as pixels, keep their type."""
    return all_to_torch([array], module)[0]


def all_to_torch(arrays: Sequence[np.ndarray], module: nn.Module) -> list[Tensor]:
    """`to_torch` for each column of a batch. Columns of one type go to a GPU in one transfer."""
    device = next(module.parameters()).device
    tensors = []
    for array in arrays:
        is_integer = array.dtype.kind in "iu"
        copied = array.astype(array.dtype if is_integer else np.float32)
        tensors.append(torch.from_numpy(copied))
    if device.type == "cpu":
        return tensors
    dtypes = {tensor.dtype for tensor in tensors}
    if len(tensors) == 1 or len(dtypes) > 1:
        return [tensor.to(device) for tensor in tensors]
    joined = torch.cat([tensor.flatten() for tensor in tensors]).to(device)
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def stream_seed(*names: int | str) -> int:
    """A seed of its own for each list of names. With `seed + index`, neighbouring runs would share their envs."""
    text = " ".join(str(name) for name in names)
    digest = hashlib.sha256(text.encode()).digest()
    return int.from_bytes(digest[:4])


def random_state(device: str) -> dict[str, Any]:
    """The state of the global generators: Python's, NumPy's, and torch's on the CPU and on the device."""
    numpy_state: Any = np.random.get_state(legacy=False)
    numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()  # a checkpoint would turn it into a tensor
    state = {"python": random.getstate(), "numpy": numpy_state, "cpu": torch.get_rng_state()}
    if device != "cpu":
        state[torch.device(device).type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: str) -> None:
    state = random_state(device) | state  # a checkpoint from another device lacks some
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"].clone())
    if device != "cpu":
        device_state = state[torch.device(device).type]
        torch.get_device_module(device).set_rng_state(device_state.clone(), device)


def seed_all(seed: int, device: str = "cpu") -> None:
    """Seeds the global generators. A run on the CPU leaves those of the GPUs alone."""
    random.seed(seed)
    np.random.seed(seed)
    if device == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)


@contextlib.contextmanager
def seeded(seed: int, device: str = "cpu") -> Iterator[None]:
    """Seeds the global generators for a `with` block, and then gives them back as they were."""
    before = random_state(device)
    seed_all(seed, device)
    try:
        yield
    finally:
        set_random_state(before, device)


# ---- Messages ----
WARNINGS_SHOWN: set[str] = set()


class RunError(Exception):
    """Ends a run with a message for its user. `status` is the command line's exit status."""

    agent: Any = None  # as far as it was trained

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


@contextlib.contextmanager
def failing(problem: str, *kinds: type[Exception], status: int = 2) -> Iterator[None]:
    """Turns an exception of these kinds into a RunError, which names the problem and then the cause, on one line."""
    try:
        yield
    except kinds as error:
        cause = " ".join(str(error).split()) or repr(error)
        raise RunError(f"{problem}: {cause[:400]}", status) from error


def say(message: str, stream: Any = None) -> bool:
    """Prints above the progress bar. Returns whether the reader of a pipe has left."""
    stream = stream or sys.stdout
    try:
        with tqdm.external_write_mode():
            print(message, file=stream, flush=True)
    except OSError as error:  # neither that nor a closed terminal may end a run unsaved, so the rest goes nowhere
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, stream.fileno())
        return isinstance(error, BrokenPipeError)
    return False


def warn(message: str) -> None:
    """Shows each warning once in a run."""
    if message not in WARNINGS_SHOWN:
        WARNINGS_SHOWN.add(message)
        say(f"Warning: {message}", sys.stderr)


# <<< shared: run
# >>> shared: main
if __name__ == "__main__":
    try:
        agent = train(*parse_flags(sys.argv[1:])) if SCRIPT else train(Args())  # a notebook's argv is its kernel's
    except RunError as stopped:
        agent = stopped.agent  # for a notebook's next cell
        say(str(stopped), sys.stderr)
        if SCRIPT:
            sys.exit(stopped.status)
    except Exception as error:
        error.add_note("To have common failures explained, run this with `plainrl` in place of `python`.")
        raise
# <<< shared: main
