# /// script
# requires-python = ">=3.11"
# dependencies = [
#   "torch>=2.11", "gymnasium[classic-control,mujoco]>=1.2,<2", "numpy>=2", "tyro>=1.0",
#   "tensorboard", "wandb>=0.32", "tqdm", "filelock",
# ]
# ///
"""Proximal Policy Optimization (PPO), for Discrete and MultiDiscrete actions.

Collect a rollout, then take many gradient steps on it. Clipping the probability ratio removes the reward for moving
far from the policy that collected the data. Schulman et al. 2017, arXiv 1707.06347.

    python ppo_discrete.py --env-id CartPole-v1

    gae                  the advantage estimate, eq. 11 and 12
    clipped_policy_loss  the clipped objective, eq. 7
    ppo_loss             the whole objective, eq. 9

Defaults are CleanRL's for classic control, with scaled rewards in place of value clipping. Beyond the paper:
orthogonal initialisation, gradient clipping, and bootstrapping through time limits.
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

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from gymnasium.spaces import Box, Discrete, MultiDiscrete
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

    env_id: str = "CartPole-v1"  # a Gymnasium id, or my_module:MyEnv-v0
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # a JSON object for the env's constructor
    seed: Natural = 1  # fixes the whole run
    total_timesteps: Count = 500_000  # env transitions, summed over all envs
    num_envs: Count = 4  # envs stepped side by side
    num_steps: Count = 128  # steps of each env in one rollout
    hidden_size: Count = 64  # width of the two hidden layers
    learning_rate: NonNegative = 2.5e-4  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to 0
    gamma: Fraction = 0.99  # discount factor
    gae_lambda: Fraction = 0.95  # 0 gives one-step advantages, 1 gives n-step ones
    update_epochs: Count = 4  # passes over each rollout
    num_minibatches: Count = 4  # gradient steps in each pass
    recompute_adv: bool = False  # estimate the advantages anew before each pass
    norm_adv: bool = True  # standardise the advantages in each minibatch
    clip_coef: NonNegative = 0.2  # epsilon: how far the probability ratio may stray from 1
    clip_vloss: bool = False  # clip the change in value by the same amount
    ent_coef: NonNegative = 0.01  # weight of the entropy bonus
    vf_coef: NonNegative = 0.25  # weight of the value loss
    max_grad_norm: NonNegative = 0.5  # clip the gradient to this norm; 0: never
    target_kl: Annotated[float | None, 0, math.inf] = None  # make no more passes once the policy has moved this far
    norm_obs: bool = False  # standardise observations with running statistics
    norm_reward: bool = True  # scale rewards by the running spread of the return


def mlp(inputs: int, hidden: int, outputs: int, output_gain: float) -> nn.Sequential:
    layers = [nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, outputs)]
    for layer, gain in zip(layers, [math.sqrt(2), math.sqrt(2), output_gain], strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


# >>> shared: categorical
class Categorical(nn.Module):
    """A policy over Discrete or MultiDiscrete actions. The actor gives the logits of each choice, side by side."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        require(isinstance(space, Discrete | MultiDiscrete), wrong_actions(space))
        self.space, self.choices = space, np.ravel(space.n if isinstance(space, Discrete) else space.nvec).tolist()
        self.size = sum(self.choices)  # how many outputs the actor needs

    def mode(self, logits: Tensor) -> Tensor:
        return torch.stack([part.argmax(-1) for part in logits.split_with_sizes(self.choices, -1)], -1)

    def sample(self, logits: Tensor) -> Tensor:
        return self.mode(logits - torch.empty_like(logits).exponential_().log())  # the Gumbel-max trick

    def log_probs(self, logits: Tensor) -> list[Tensor]:
        return [part.log_softmax(-1) for part in logits.split_with_sizes(self.choices, -1)]

    def log_prob(self, logits: Tensor, action: Tensor) -> Tensor:
        chosen = [part.gather(-1, action[..., i, None]) for i, part in enumerate(self.log_probs(logits))]
        return torch.cat(chosen, -1).sum(-1)

    def entropy(self, logits: Tensor) -> Tensor:
        log_probs = torch.cat(self.log_probs(logits), -1)
        return -(log_probs.exp() * log_probs).sum(-1)

    def to_env(self, action: np.ndarray) -> np.ndarray:
        return (action.reshape(action.shape[:-1] + self.space.shape) + self.space.start).astype(self.space.dtype)


# <<< shared: categorical


class Agent(nn.Module):
    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__()
        obs_size = gym.spaces.flatdim(env.observation_space)
        self.normalizer = Normalizer(obs_size, args.norm_obs)
        self.policy = Categorical(env.action_space)
        self.actor = mlp(obs_size, args.hidden_size, self.policy.size, 0.01)  # small, so no action starts as favourite
        self.critic = mlp(obs_size, args.hidden_size, 1, 1.0)

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(obs).squeeze(-1)

    @torch.no_grad()
    def act(self, obs: np.ndarray) -> np.ndarray:
        """The env's action for the env's observation, without exploration."""
        output = self.actor(to_torch(self.normalizer(obs), self))
        return self.policy.to_env(self.policy.mode(output).cpu().numpy())


class Rollout(NamedTuple):  # each field is (num_steps, num_envs, ...)
    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class Batch(NamedTuple):  # log_prob and value are from before the gradient steps
    obs: Tensor
    action: Tensor
    log_prob: Tensor
    value: Tensor
    advantage: Tensor


def gae(rollout: Rollout, value: np.ndarray, next_value: np.ndarray, gamma: float, gae_lambda: float) -> np.ndarray:
    """Generalised advantage estimation: a discounted sum of the TD errors in the rest of the episode."""
    advantage = rollout.reward + gamma * next_value * ~rollout.terminated - value  # a time limit is not a death
    carry = gamma * gae_lambda * ~(rollout.terminated | rollout.truncated)  # but both end the sum
    for t in reversed(range(len(advantage) - 1)):
        advantage[t] += carry[t] * advantage[t + 1]
    return advantage


def clipped_policy_loss(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """A pessimistic bound: a ratio beyond 1 +- clip can make the objective worse, but never better."""
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).mean()


def clipped_value_loss(value: Tensor, old_value: Tensor, target: Tensor, clip: float) -> Tensor:
    clipped = old_value + (value - old_value).clamp(-clip, clip)
    return torch.maximum((value - target) ** 2, (clipped - target) ** 2).mean()


def approx_kl(ratio: Tensor) -> Tensor:
    """An unbiased estimate of KL(old policy, new policy) that is never negative."""
    return (ratio - 1 - ratio.clamp(min=1e-30).log()).mean()


def explained_variance(value: Tensor, target: Tensor) -> Tensor:
    return 1 - (target - value).var(correction=0) / (target.var(correction=0) + 1e-8)


def ppo_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    output, value = agent.actor(batch.obs), agent.value(batch.obs)
    advantage, target = batch.advantage, batch.value + batch.advantage
    if args.norm_adv:
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    ratio = (agent.policy.log_prob(output, batch.action) - batch.log_prob).exp()
    policy_loss = clipped_policy_loss(ratio, advantage, args.clip_coef)
    if args.clip_vloss:
        value_loss = clipped_value_loss(value, batch.value, target, args.clip_coef)
    else:
        value_loss = F.mse_loss(value, target)
    loss = policy_loss + args.vf_coef * value_loss
    if args.ent_coef:
        loss = loss - args.ent_coef * agent.policy.entropy(output).mean()
    return loss, {"policy_loss": policy_loss, "value_loss": value_loss}


@torch.inference_mode()
def collect(agent: Agent, envs: "Envs", scale_reward: "RewardScaler", args: Args) -> Rollout:
    steps = []
    for _ in range(args.num_steps):
        obs = envs.obs
        action = agent.policy.sample(agent.actor(to_torch(agent.normalizer(obs), agent))).cpu().numpy()
        next_obs, reward, terminated, truncated = envs.step(agent.policy.to_env(action))
        steps.append((obs, action, reward, next_obs, terminated, truncated))
    raw = Rollout(*map(np.array, zip(*steps, strict=True)))
    reward = scale_reward(raw.reward, raw.terminated | raw.truncated)
    rollout = raw._replace(obs=agent.normalizer(raw.obs), next_obs=agent.normalizer(raw.next_obs), reward=reward)
    agent.normalizer.update(raw.obs)  # only now, so that we learn from the very inputs that we acted on
    return rollout


@torch.no_grad()
def estimate_advantages(agent: Agent, rollout: Rollout, args: Args) -> tuple[Tensor, Tensor]:
    value, next_value = (agent.value(to_torch(obs, agent)) for obs in (rollout.obs, rollout.next_obs))
    advantage = gae(rollout, value.cpu().numpy(), next_value.cpu().numpy(), args.gamma, args.gae_lambda)
    return value.flatten(), to_torch(advantage, agent).flatten()


def update(agent: Agent, optimizer: "Minimizer", rollout: Rollout, args: Args) -> dict[str, Tensor]:
    obs, action = to_torch(rollout.obs, agent).flatten(0, 1), to_torch(rollout.action, agent).flatten(0, 1)
    with torch.no_grad():
        log_prob = agent.policy.log_prob(agent.actor(obs), action)
    for epoch in range(args.update_epochs):
        if epoch == 0 or args.recompute_adv:
            batch = Batch(obs, action, log_prob, *estimate_advantages(agent, rollout, args))
        order = torch.randperm(len(obs)).to(obs.device)
        for minibatch in zip(*(column[order].tensor_split(args.num_minibatches) for column in batch), strict=True):
            losses = optimizer.minimize(ppo_loss, agent, Batch(*minibatch), args)
        if args.target_kl is not None and diagnose(agent, batch, args)["approx_kl"] > args.target_kl:
            break
    return losses | diagnose(agent, batch, args)


@torch.no_grad()
def diagnose(agent: Agent, batch: Batch, args: Args) -> dict[str, Tensor]:
    output = agent.actor(batch.obs)
    ratio = (agent.policy.log_prob(output, batch.action) - batch.log_prob).exp()
    return {
        "approx_kl": approx_kl(ratio),
        "clipfrac": ((ratio - 1).abs() > args.clip_coef).float().mean(),
        "entropy": agent.policy.entropy(output).mean(),
        "explained_variance": explained_variance(batch.value, batch.value + batch.advantage),
    }


def train(args: Args, options: "Options | None" = None) -> Agent:
    with Run(args, options or Options()) as run:
        too_small = "A minibatch needs 2 or more steps. Lower --num-minibatches, or raise --num-steps."
        require(args.num_envs * args.num_steps >= 2 * args.num_minibatches, too_small)
        agent = Agent(run.eval_env, args).to(run.device)
        adam = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
        optimizer = Minimizer(adam, run, args.max_grad_norm)
        envs, scale_reward = Envs(run), RewardScaler(args)
        run.begin(agent=agent, optimizer=optimizer, envs=envs, reward_scaler=scale_reward)

        while not run.finished:
            if args.anneal_lr:
                optimizer.set_learning_rate(args.learning_rate * (1 - run.step / args.total_timesteps))
            rollout = collect(agent, envs, scale_reward, args)
            run.end_iteration(update(agent, optimizer, rollout, args))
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


# >>> shared: normalizer
class Normalizer(nn.Module):
    """Standardises with a running mean and variance. A Module, so that it is saved with the Agent that needs it."""

    def __init__(self, size: int, enabled: bool = True) -> None:
        super().__init__()
        self.enabled, self.count, self.mean, self.std = enabled, 1e-4, np.zeros(size), np.ones(size)

    def forward(self, x: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum((x - self.mean) / (self.std + 1e-4), -10), 10) if self.enabled else x

    def update(self, batch: np.ndarray) -> None:
        if self.enabled:
            batch = batch.reshape(-1, len(self.mean)).astype(np.float64)
            self.count += len(batch)
            share, shift = len(batch) / self.count, batch.mean(0) - self.mean
            self.mean = self.mean + share * shift
            self.std = np.sqrt((1 - share) * (self.std**2 + share * shift**2) + share * batch.var(0))

    def get_extra_state(self) -> Tensor:
        return torch.tensor(np.stack([np.full_like(self.mean, self.count), self.mean, self.std]))

    def set_extra_state(self, state: Tensor) -> None:
        (self.count, *_), self.mean, self.std = state.cpu().numpy().copy()


# <<< shared: normalizer


# >>> shared: reward scaler
class RewardScaler:
    """Divides rewards by the running spread of the discounted return, so that values are of order 1 in any env."""

    def __init__(self, args: Args) -> None:
        self.gamma, self.returns, self.spread = args.gamma, np.zeros(args.num_envs), Normalizer(1, args.norm_reward)

    def __call__(self, reward: np.ndarray, done: np.ndarray) -> np.ndarray:
        if not self.spread.enabled:
            return reward
        returns = np.empty_like(reward)
        for t in range(len(reward)):
            returns[t] = self.gamma * self.returns + reward[t]
            self.returns = returns[t] * ~done[t]
        self.spread.update(returns)
        return np.clip(reward / (self.spread.std + 1e-4), -10, 10)

    def state_dict(self) -> dict[str, Any]:
        return {"returns": self.returns, "spread": self.spread.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.returns = state["returns"].numpy().copy()
        self.spread.load_state_dict(state["spread"])


# <<< shared: reward scaler


# >>> shared: flat env
def make_env(args: Args, **kwargs: Any) -> gym.Env:
    """One env whose observations are flat vectors of floats. Keywords go to `gym.make`."""
    env = gym_make(args, **kwargs)
    space = env.observation_space
    require(space.is_np_flattenable, f"Observations of {space} have no fixed size. Wrap the env to give them one.")
    if isinstance(space, Box) and len(space.shape) == 1 and space.dtype in (np.float32, np.float64):
        return env
    return gym.wrappers.DtypeObservation(gym.wrappers.FlattenObservation(env), np.float32)


# <<< shared: flat env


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


# ======================================================================================================================
# The run's plumbing: options, logs, evaluation, checkpoints and the command line. Nothing here learns.
# ======================================================================================================================

ALGORITHM, EVAL_EVERY, CHECKPOINT_EVERY = "ppo_discrete", 20_000, 100_000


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
