# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.6", "gymnasium[classic-control,mujoco]>=1.2.1,<2", "numpy>=1.26", "tyro>=1.0",
#   "tensorboard", "wandb>=0.32", "tqdm", "filelock>=3.30"]
# ///
"""PPO with invalid action masking, for discrete actions of which only some are legal in each state.

An illegal action's logit is replaced by a huge negative number, both in acting and in learning. It is then never
chosen, and gets no gradient. Huang and Ontañón 2020, arXiv 2006.14171; PPO is Schulman et al. 2017, arXiv 1707.06347.

    python ppo_masked.py --env-id Taxi-v4

    mask_logits          the mask, section "Invalid Action Masking"
    gae                  the advantage estimate, PPO's eq. 11 and 12
    clipped_policy_loss  the clipped objective, PPO's eq. 7
    ppo_loss             the whole objective, PPO's eq. 9

The mask comes from the env's action_masks() method, else from info["action_mask"], else from obs["action_mask"].
`make_env` puts it in front of the observation, so it goes wherever that goes. The rest is ppo_discrete.py.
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
import torch
import torch.nn.functional as F
import tyro
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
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

    env_id: str = "Taxi-v4"  # a Gymnasium id, my_module:MyEnv-v0, or my_module:a_class_or_function
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # a JSON object for the env's constructor
    env_wrappers: list[str] = field(default_factory=list, kw_only=True)  # module:name ..., each with optional JSON
    train_wrappers: list[str] = field(default_factory=list, kw_only=True)  # the same, for training alone
    init_from: str = field(default="", kw_only=True)  # a run folder or .pt file whose agent this new run starts from
    seed: Natural = 1  # fixes the whole run
    total_timesteps: Count = 500_000  # env transitions, summed over all envs
    num_envs: Width = 16  # envs stepped side by side
    num_steps: Size = 128  # steps of each env in one rollout
    hidden_size: Width = 64  # width of the two hidden layers
    learning_rate: NonNegative = 3e-3  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to 0
    gamma: Fraction = 0.99  # discount factor
    gae_lambda: Fraction = 0.95  # 0 gives one-step advantages, 1 gives n-step ones
    update_epochs: Count = 4  # epochs over each rollout
    num_minibatches: Count = 4  # gradient steps in each epoch
    recompute_adv: bool = False  # estimate the advantages anew before each epoch
    norm_adv: bool = True  # standardise the advantages in each minibatch
    clip_coef: NonNegative = 0.2  # epsilon: how far the probability ratio may stray from 1
    clip_vloss: bool = False  # clip the change in value by the same amount
    ent_coef: NonNegative = 0.03  # weight of the entropy bonus
    vf_coef: NonNegative = 0.25  # weight of the value loss
    max_grad_norm: NonNegative = 0.5  # clip the gradient to this norm; 0: never
    target_kl: Annotated[float | None, 0, math.inf] = None  # run no more epochs once the policy has moved this far
    norm_obs: bool = False  # standardise observations with running statistics
    norm_reward: bool = True  # scale rewards by the return's running standard deviation


def mlp(inputs: int, hidden: int, outputs: int, output_gain: float) -> nn.Sequential:
    layers = [nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, outputs)]
    for layer, gain in zip(layers, [math.sqrt(2), math.sqrt(2), output_gain], strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


# >>> shared: categorical
class Categorical(nn.Module):
    """A policy over one or several discrete choices. The actor gives the logits of each choice, side by side."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        is_choice = isinstance(space, Discrete | MultiDiscrete | MultiBinary)
        remedy = "For other actions, such as a choice with parameters, `plainrl check-env` names a wrapper."
        require(is_choice, f"Cannot act in {space}: ppo_continuous.py takes a Box of floats.\n{remedy}")
        self.space = space
        self.choices = option_counts(space)
        self.start = getattr(space, "start", 0)
        self.size = sum(self.choices)  # how many outputs the actor needs

    def mode(self, logits: Tensor) -> Tensor:
        """The likeliest option of each choice."""
        parts = logits.split_with_sizes(self.choices, -1)
        return torch.stack([part.argmax(-1) for part in parts], -1)

    def sample(self, logits: Tensor) -> Tensor:
        return self.mode(logits - torch.empty_like(logits).exponential_().log())  # the Gumbel-max trick

    def log_probs(self, logits: Tensor) -> list[Tensor]:
        """For each choice, those of all its options."""
        return [part.log_softmax(-1) for part in logits.split_with_sizes(self.choices, -1)]

    def log_prob(self, logits: Tensor, action: Tensor) -> Tensor:
        chosen = []
        for index, log_probs in enumerate(self.log_probs(logits)):
            chosen.append(log_probs.gather(-1, action[..., index, None]))
        return torch.cat(chosen, -1).sum(-1)

    def entropy(self, logits: Tensor) -> Tensor:
        log_probs = torch.cat(self.log_probs(logits), -1)
        return -(log_probs.exp() * log_probs).sum(-1)

    def to_env(self, action: np.ndarray) -> np.ndarray:
        """From options that count from 0, to an action in the env's space."""
        action = action.reshape(action.shape[:-1] + self.space.shape)
        return (action + self.start).astype(self.space.dtype)


def option_counts(space: Any) -> list[int]:
    """How many options each choice in this space has."""
    if isinstance(space, Discrete):
        return [int(space.n)]
    if isinstance(space, MultiBinary):
        return [2] * math.prod(space.shape)
    return space.nvec.ravel().tolist()


# <<< shared: categorical


def mask_logits(logits: Tensor, legal: Tensor) -> Tensor:
    """Not minus infinity, which would make the entropy 0 * infinity."""
    return logits.masked_fill(~legal, -1e30)


class MaskedActor(nn.Module):
    """From the mask and the observation, side by side, to logits. The network itself sees only the observation."""

    def __init__(self, obs_size: int, hidden: int, mask_size: int) -> None:
        super().__init__()
        self.sizes = [mask_size, obs_size]
        self.network = mlp(obs_size, hidden, mask_size, 0.01)  # small, so no action starts as favourite

    def forward(self, inputs: Tensor) -> Tensor:
        mask, obs = inputs.split_with_sizes(self.sizes, -1)
        return mask_logits(self.network(obs), mask.bool())


class Agent(nn.Module):
    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__()
        self.policy = Categorical(env.action_space)
        obs_size = gym.spaces.flatdim(env.observation_space) - self.policy.size
        self.normalizer = MaskKeepingNormalizer(self.policy.size, obs_size, args.norm_obs)
        self.actor = MaskedActor(obs_size, args.hidden_size, self.policy.size)
        self.critic = mlp(obs_size, args.hidden_size, 1, 1.0)

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(obs[..., self.policy.size :]).squeeze(-1)

    def deterministic_action(self, obs: Tensor) -> Tensor:
        """The policy's likeliest action."""
        return self.policy.mode(self.actor(obs))

    @torch.no_grad()
    def act(self, obs: np.ndarray) -> np.ndarray:
        """The env's action for the env's observation, without exploration."""
        action = self.deterministic_action(to_torch(self.normalizer.as_trained(obs), self))
        return self.policy.to_env(action.cpu().numpy())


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
    output = agent.actor(batch.obs)
    value = agent.value(batch.obs)
    advantage = batch.advantage
    target = batch.value + batch.advantage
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
        output = agent.actor(to_torch(agent.normalizer(obs), agent))
        action = agent.policy.sample(output).cpu().numpy()
        next_obs, reward, terminated, truncated = envs.step(agent.policy.to_env(action))
        steps.append((obs, action, reward, next_obs, terminated, truncated))
    raw = Rollout(*map(np.array, zip(*steps, strict=True)))
    reward = scale_reward(raw.reward, raw.terminated | raw.truncated)
    rollout = raw._replace(obs=agent.normalizer(raw.obs), next_obs=agent.normalizer(raw.next_obs), reward=reward)
    agent.normalizer.update(raw.obs)  # only now, so that we learn from the very inputs that we acted on
    return rollout


@torch.no_grad()
def estimate_advantages(agent: Agent, rollout: Rollout, args: Args) -> tuple[Tensor, Tensor]:
    value = agent.value(to_torch(rollout.obs, agent))
    next_value = agent.value(to_torch(rollout.next_obs, agent))
    advantage = gae(rollout, value.cpu().numpy(), next_value.cpu().numpy(), args.gamma, args.gae_lambda)
    return value.flatten(), to_torch(advantage, agent).flatten()


def update(agent: Agent, optimizer: "Minimizer", rollout: Rollout, args: Args) -> dict[str, Tensor]:
    obs = to_torch(rollout.obs, agent).flatten(0, 1)
    action = to_torch(rollout.action, agent).flatten(0, 1)
    with torch.no_grad():
        log_prob = agent.policy.log_prob(agent.actor(obs), action)
    for epoch in range(args.update_epochs):
        if epoch == 0 or args.recompute_adv:
            batch = Batch(obs, action, log_prob, *estimate_advantages(agent, rollout, args))
        order = torch.randperm(len(obs)).to(obs.device)
        columns = [column[order].tensor_split(args.num_minibatches) for column in batch]
        for minibatch in zip(*columns, strict=True):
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
        envs = Envs(run)
        scale_reward = RewardScaler(args)
        run.begin(agent=agent, optimizer=optimizer, envs=envs, reward_scaler=scale_reward)

        while not run.finished:
            if args.anneal_lr:
                optimizer.set_learning_rate(args.learning_rate * (1 - run.step / args.total_timesteps))
            rollout = collect(agent, envs, scale_reward, args)
            losses = update(agent, optimizer, rollout, args)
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
# >>> shared: reward scaler
class RewardScaler:
    """Divides rewards by the running standard deviation of the discounted return, so that values are of order 1."""

    def __init__(self, args: Args) -> None:
        self.gamma: Any = args.gamma
        self.returns = np.zeros(args.num_envs)
        self.normalizer = Normalizer(1, args.norm_reward)

    def __call__(self, reward: np.ndarray, done: np.ndarray) -> np.ndarray:
        """Both are (steps, envs)."""
        if not self.normalizer.enabled:
            return reward
        returns = np.empty_like(reward)
        for t in range(len(reward)):
            returns[t] = self.gamma * self.returns + reward[t]
            self.returns = returns[t] * ~done[t]
        self.normalizer.update(returns)
        return np.clip(reward / (self.normalizer.std + 1e-4), -10, 10)

    def state_dict(self) -> dict[str, Any]:
        return {"returns": self.returns, "spread": self.normalizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.returns = state["returns"].numpy().copy()
        self.normalizer.load_state_dict(state["spread"])

    def inherit(self, parent: dict[str, Any]) -> None:
        """With --init-from, the critic's values are in the unit of the parent's rewards."""
        if self.normalizer.enabled and "reward_scaler" in parent:
            self.normalizer.load_state_dict(parent["reward_scaler"]["spread"])


# <<< shared: reward scaler


class MaskKeepingNormalizer(Normalizer):
    """Standardises the observation, and passes on the mask in front of it as it is."""

    def __init__(self, mask_size: int, obs_size: int, enabled: bool) -> None:
        super().__init__(mask_size + obs_size, enabled)
        self.is_mask = np.arange(mask_size + obs_size) < mask_size

    def forward(self, x: np.ndarray) -> np.ndarray:
        return np.where(self.is_mask, x, super().forward(x)) if self.enabled else x


def make_env(args: Args, **kwargs: Any) -> gym.Env:
    """One env whose observations are flat vectors: the mask, then the env's own. Keywords go to `gym.make`."""
    return WithMask(gym_make(args, **kwargs))


class WithMask(gym.Wrapper):
    """Puts 1 for each legal action and 0 for each illegal one in front of the flattened observation."""

    stateless = True

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.choices = Categorical(env.action_space).choices
        self.mask_size = sum(self.choices)
        self.ask = env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None
        remedy = """Leave it out with --env-wrappers gymnasium.wrappers:FilterObservation '{"filter_keys": [...]}'"""
        with failing(f"A part of the observation has no fixed size.\n{remedy}", NotImplementedError, ValueError):
            gym.spaces.flatdim(env.observation_space)
        flat: Any = gym.spaces.flatten_space(env.observation_space)
        self.dtype = np.float64 if flat.dtype == np.float64 else np.float32
        size = self.mask_size + flat.shape[0]
        self.observation_space = Box(-np.inf, np.inf, (size,), self.dtype)

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        obs, info = self.env.reset(seed=kwargs.get("seed"))
        return self.join(self.read_mask(obs, info), obs), info

    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        has_ended = terminated or truncated  # then no action follows, and the env need not give a mask
        mask = np.ones(self.mask_size) if has_ended else self.read_mask(obs, info)
        return self.join(mask, obs), reward, terminated, truncated, info

    def join(self, mask: np.ndarray, obs: Any) -> np.ndarray:
        flat: Any = gym.spaces.flatten(self.env.observation_space, obs)
        return np.concatenate([mask, flat], dtype=self.dtype)

    def find_mask(self, obs: Any, info: dict[str, Any]) -> Any:
        """From the env's `action_masks`, or else its info, or else its observation."""
        if self.ask is not None:
            return self.ask() if callable(self.ask) else self.ask
        if "action_mask" in info:
            return info["action_mask"]
        if not isinstance(obs, dict) or "action_mask" not in obs:
            sources = 'Give it an action_masks() method, or an "action_mask" key in each info or observation'
            raise RunError(f"The env gave no mask, in a reset or a step.\n{sources}. With none, use ppo_discrete.py.")
        return obs["action_mask"]

    def read_mask(self, obs: Any, info: dict[str, Any]) -> np.ndarray:
        """The env's mask as one flat array of bools, once it is known to be valid."""
        mask = self.find_mask(obs, info)
        if isinstance(mask, tuple | list):  # it may have an array for each choice of a MultiDiscrete space
            mask = np.hstack(mask)
        mask = np.ravel(mask)
        if mask.size != self.mask_size:  # one for each option of each choice
            raise RunError(f"The mask has {mask.size} entries, and {self.action_space} needs {self.mask_size}.")
        legal = mask == 1
        require((legal | (mask == 0)).all(), "A mask must hold 1 or True for a legal action, and 0 or False otherwise.")
        stuck = "The mask leaves no legal action. End the episode there, or add an action that passes."
        start = 0
        for options in self.choices:
            require(legal[start : start + options].any(), stuck)
            start += options
        return legal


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
ALGORITHM = "ppo_masked"
EVAL_EVERY = 50_000
CHECKPOINT_EVERY = 100_000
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
