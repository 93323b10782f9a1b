# /// script
# requires-python = ">=3.11"
# dependencies = [
#   "torch>=2.11", "gymnasium[classic-control,mujoco]>=1.2,<2", "numpy>=2", "tyro>=1.0",
#   "tensorboard", "wandb>=0.32", "tqdm", "filelock", "psutil", "opencv-python-headless",
# ]
# ///
"""Soft Actor-Critic from pixels with an autoencoder (SAC+AE), for bounded Box actions.

Reward alone is too weak a signal to teach an encoder to see. So the critics' encoder must also reconstruct its input,
and the actor borrows its convolutions without training them. Yarats et al. 2019, arXiv 1910.01741.

    python sac_ae.py --env-id Pendulum-v1

    squashed_gaussian, soft_td_target, actor_loss, temperature_loss   SAC, as in sac.py
    reconstruction_target  the 5-bit image that the decoder must match
    autoencoder_loss       the regularised autoencoder's loss; the decoder's weight decay is in its optimiser

Defaults are the authors' (pytorch_sac_ae), without their burst of 1,000 updates after the warm-up. An env without
image observations is rendered. A step is one action of the agent, which the env repeats --action-repeat times.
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

    env_id: str = "Pendulum-v1"  # a Gymnasium id, or my_module:MyEnv-v0
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # a JSON object for the env's constructor
    seed: Natural = 1  # fixes the whole run
    total_timesteps: Count = 250_000  # env transitions, summed over all envs
    num_envs: Count = 1  # envs stepped side by side
    action_repeat: Count = 4  # env steps for each action
    frame_stack: Annotated[int, 1, 100] = 3  # frames in an observation
    screen_size: Annotated[int, 15, math.inf] = 84  # frames are resized to this square
    conv_channels: Count = 32  # channels of each convolution
    latent_size: Count = 50  # size of the encoder's output
    hidden_size: Count = 1024  # width of the two hidden layers
    buffer_size: Count = 1_000_000  # transitions kept for replay
    batch_size: Count = 128  # transitions in each update
    learning_starts: Natural = 1_000  # steps of random actions before the first update
    train_frequency: Count = 1  # steps between updates
    policy_frequency: Count = 2  # critic updates for each update of the actor, the temperature and the targets
    policy_lr: NonNegative = 1e-3  # Adam's step size for the actor
    q_lr: NonNegative = 1e-3  # Adam's step size for the critics
    alpha_lr: NonNegative = 1e-4  # Adam's step size for the temperature
    autoencoder_lr: NonNegative = 1e-3  # Adam's step size for the reconstruction
    gamma: Fraction = 0.99  # discount factor
    tau: Fraction = 0.01  # how far the target critics move towards the critics in each update
    encoder_tau: Fraction = 0.05  # the same, for the target encoder
    alpha: NonNegative = 0.1  # the temperature, or its first value if it is tuned
    autotune: bool = True  # tune the temperature towards an entropy of -1 per action dimension
    latent_coef: NonNegative = 1e-6  # weight of the L2 penalty on the latent
    decoder_weight_decay: NonNegative = 1e-7  # weight decay of the decoder


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    layers = [nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, outputs)]
    return nn.Sequential(layers[0], nn.ReLU(inplace=True), layers[1], nn.ReLU(inplace=True), layers[2])


class Encoder(nn.Module):
    """From a stack of uint8 frames to features, and from those to a latent."""

    def __init__(self, shape: Any, args: Args) -> None:
        super().__init__()
        channels, self.convs = args.conv_channels, nn.Sequential()
        for inputs, stride in (math.prod(shape[:-2]), 2), (channels, 1), (channels, 1), (channels, 1):
            self.convs.extend([nn.Conv2d(inputs, channels, 3, stride), nn.ReLU(inplace=True)])
        self.grid = (channels, (shape[-2] - 13) // 2, (shape[-1] - 13) // 2)  # the features' shape
        self.head = latent_head(math.prod(self.grid), args.latent_size)

    def features(self, frames: Tensor) -> Tensor:
        frames = frames.flatten(1, -3).contiguous(memory_format=torch.channels_last)  # convolutions run faster on it
        return self.convs(frames / 255).flatten(1)

    def forward(self, frames: Tensor) -> Tensor:
        return self.head(self.features(frames))


def latent_head(features: int, size: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(features, size), nn.LayerNorm(size), nn.Tanh())


def make_decoder(shape: Any, grid: tuple[int, int, int], args: Args) -> nn.Sequential:
    """The encoder's mirror image."""
    channels = args.conv_channels
    decoder = nn.Sequential(nn.Linear(args.latent_size, math.prod(grid)), nn.ReLU(), nn.Unflatten(1, grid))
    for _ in range(3):
        decoder.extend([nn.ConvTranspose2d(channels, channels, 3), nn.ReLU(inplace=True)])
    return decoder.append(nn.ConvTranspose2d(channels, math.prod(shape[:-2]), 3, 2, output_padding=1 - shape[-1] % 2))


@torch.no_grad()
def initialize(layer: Any) -> None:
    """Orthogonal weights. A convolution starts with only its centre, so an image passes through unblurred."""
    if isinstance(layer, nn.Linear):
        nn.init.orthogonal_(layer.weight)
        layer.bias.zero_()
    elif isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
        layer.weight.zero_()[:, :, 1, 1] = nn.init.orthogonal_(torch.empty(layer.weight.shape[:2]), math.sqrt(2))
        layer.get_parameter("bias").zero_()


class Critics(nn.Module):
    """Two independent estimates of Q(obs, action), stacked as (2, batch)."""

    def __init__(self, obs_size: int, action_size: int, hidden: int) -> None:
        super().__init__()
        self.twins = nn.ModuleList(mlp(obs_size + action_size, hidden, 1) for _ in range(2))

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        inputs = torch.cat([obs, action], -1)
        return torch.stack([critic(inputs) for critic in self.twins]).squeeze(-1)


class Agent(nn.Module):
    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__()
        self.to_env = ActionScaler(env.action_space)
        require(self.to_env.bounded.all(), f"SAC needs bounded actions, not {env.action_space}. Try ppo_continuous.py.")
        shape, self.action_size = env.observation_space.shape, gym.spaces.flatdim(env.action_space)
        self.encoder = Encoder(shape, args)
        self.decoder = make_decoder(shape, self.encoder.grid, args)
        head = latent_head(math.prod(self.encoder.grid), args.latent_size)  # the actor's own, on shared convolutions
        self.actor = head + mlp(args.latent_size, args.hidden_size, 2 * self.action_size)
        self.critics = Critics(args.latent_size, self.action_size, args.hidden_size)
        self.apply(initialize)
        self.target_encoder = copy.deepcopy(self.encoder).requires_grad_(False)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(max(args.alpha, 1e-30)).log())

    def gaussian(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean, spread = self.actor(features).chunk(2, -1)
        return mean, 6 * spread.tanh() - 4  # a log std between -10 and 2

    def sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.gaussian(features)
        return squashed_gaussian(mean, log_std, torch.randn_like(mean))

    @torch.inference_mode()
    def explore(self, obs: np.ndarray) -> np.ndarray:
        return self.sample(self.encoder.features(to_torch(obs, self)))[0].cpu().numpy()

    @torch.inference_mode()
    def act(self, obs: np.ndarray) -> np.ndarray:
        """The env's action for the env's observation, without exploration."""
        mean, _ = self.gaussian(self.encoder.features(to_torch(obs[None], self)))
        return self.to_env(mean[0].tanh().cpu().numpy())


class Batch(NamedTuple):
    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    discount: Tensor  # gamma, or 0 after a termination; a time limit is not one


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action tanh(u), with u = mean + std * noise, and its log-probability."""
    u = mean + log_std.exp() * noise
    gaussian_log_prob = -0.5 * (noise * noise + math.log(2 * math.pi)) - log_std
    log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 - tanh(u)^2), which stays finite for a large u
    return u.tanh(), (gaussian_log_prob - log_slope).sum(-1)


def soft_td_target(batch: Batch, next_q: Tensor, next_log_prob: Tensor, alpha: Tensor) -> Tensor:
    """The lower critic is used because the actor seeks out, and so inflates, a single critic's errors."""
    return batch.reward + batch.discount * (next_q.amin(0) - alpha * next_log_prob)


def critic_loss(agent: Agent, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    with torch.no_grad():
        next_action, next_log_prob = agent.sample(agent.encoder.features(batch.next_obs))
        next_q = agent.target_critics(agent.target_encoder(batch.next_obs), next_action)
        target = soft_td_target(batch, next_q, next_log_prob, agent.log_alpha.exp())
    q = agent.critics(agent.encoder(batch.obs), batch.action)
    loss = F.mse_loss(q, target.expand_as(q))
    return loss, {"qf_loss": loss, "q_values": q.mean()}


def actor_loss(agent: Agent, obs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    with torch.no_grad():  # the actor's gradient would pull the convolutions from under the critics
        features = agent.encoder.features(obs)
        latent = agent.encoder.head(features)
    action, log_prob = agent.sample(features)
    loss = (agent.log_alpha.detach().exp() * log_prob - agent.critics(latent, action).amin(0)).mean()
    return loss, {"actor_loss": loss, "entropy": -log_prob.mean()}


def temperature_loss(log_alpha: Tensor, entropy: Tensor, target_entropy: float) -> tuple[Tensor, dict[str, Tensor]]:
    """Alpha falls while the policy has more entropy than the target, and rises while it has less."""
    alpha = log_alpha.exp()
    return alpha * (entropy - target_entropy), {"alpha": alpha}


def reconstruction_target(frames: Tensor, noise: Tensor) -> Tensor:
    """Pixels cut to 5 bits, spread over their bins by uniform noise, and moved to [-0.5, 0.5]."""
    return (frames // 8 + noise) / 32 - 0.5


def autoencoder_loss(agent: Agent, obs: Tensor, latent_coef: float) -> tuple[Tensor, dict[str, Tensor]]:
    latent = agent.encoder(obs)
    image = agent.decoder(latent).view(obs.shape)
    reconstruction_loss = F.mse_loss(image, reconstruction_target(obs, torch.rand_like(image)))
    latent_loss = 0.5 * latent.square().sum(1).mean()
    return reconstruction_loss + latent_coef * latent_loss, {"reconstruction_loss": reconstruction_loss}


@torch.no_grad()
def polyak(target: nn.Module, online: nn.Module, tau: float) -> None:
    """target += tau * (online - target), for all parameters in one call."""
    torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), tau)


def update(agent: Agent, optimizers: dict[str, "Minimizer"], batch: Batch, step: int, args: Args) -> dict[str, Tensor]:
    losses = optimizers["critics"].minimize(critic_loss, agent, batch)
    if step // args.train_frequency % args.policy_frequency == 0:
        losses |= optimizers["actor"].minimize(actor_loss, agent, batch.obs)
        if args.autotune:
            target_entropy = -agent.action_size
            losses |= optimizers["alpha"].minimize(temperature_loss, agent.log_alpha, losses["entropy"], target_entropy)
        polyak(agent.target_critics, agent.critics, args.tau)
        polyak(agent.target_encoder, agent.encoder, args.encoder_tau)
    return losses | optimizers["autoencoder"].minimize(autoencoder_loss, agent, batch.obs, args.latent_coef)


@torch.no_grad()
def reconstruction(agent: Agent, obs: np.ndarray) -> Tensor:
    """A picture of the newest frame beside the decoder's version of it."""
    frames = to_torch(obs[None], agent)
    decoded = (agent.decoder(agent.encoder(frames)).view(frames.shape) + 0.5).clamp(0, 1)
    picture = torch.cat([frames / 255, decoded], -1)[0, -1]
    return picture if picture.shape[:-2] == (3,) else picture.flatten(0, -2)[None]


def make_optimizers(agent: Agent, run: "Run") -> dict[str, "Minimizer"]:
    args, adam, encoder = run.args, functools.partial(torch.optim.Adam, fused=True), list(agent.encoder.parameters())
    decoder: dict[str, Any] = {"params": list(agent.decoder.parameters()), "weight_decay": args.decoder_weight_decay}
    return {
        "actor": Minimizer(adam(agent.actor.parameters(), args.policy_lr), run),
        "critics": Minimizer(adam([*encoder, *agent.critics.parameters()], args.q_lr), run),
        "alpha": Minimizer(adam([agent.log_alpha], args.alpha_lr, betas=(0.5, 0.999)), run),
        "autoencoder": Minimizer(adam([{"params": encoder}, decoder], args.autoencoder_lr), run),
    }


def train(args: Args, options: "Options | None" = None) -> Agent:
    with Run(args, options or Options()) as run:
        agent = Agent(run.eval_env, args).to(run.device)
        buffer = FrameReplay(run.eval_env, min(args.buffer_size, args.total_timesteps), args.num_envs)
        optimizers, envs = make_optimizers(agent, run), Envs(run)
        run.begin(agent=agent, buffer=buffer, envs=envs, **optimizers)

        losses: dict[str, Any] = {}
        while not run.finished:
            obs, first = envs.obs, envs.first
            if run.step < args.learning_starts:
                action = run.rng.uniform(-1, 1, (args.num_envs, agent.action_size))
            else:
                action = agent.explore(obs)
            next_obs, reward, terminated, _ = envs.step(agent.to_env(action))
            buffer.add(first, obs, action, reward, next_obs, terminated)

            for step in run.new_steps:  # one for each env, so that --num-envs does not change the number of updates
                if step > args.learning_starts and step % args.train_frequency == 0:
                    columns = buffer.get(run.rng.integers(len(buffer), size=args.batch_size), 1, args.gamma)
                    losses |= update(agent, optimizers, Batch(*(to_torch(x, agent) for x in columns)), step, args)
            if run.crossed(run.options.eval_every) or run.finished:
                run.logs.board.add_image("images/reconstruction", reconstruction(agent, obs[0]), run.step)
            run.end_iteration(losses)
    return agent


# ======================================================================================================================
# The algorithm ends here. Next is what it stands on. A marked block is the same in every script that has it.
# ======================================================================================================================


class ActionRepeat(gym.Wrapper):
    def __init__(self, env: gym.Env, repeats: int) -> None:
        super().__init__(env)
        self.repeats = repeats

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(self.repeats):
            obs, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return obs, total, terminated, truncated, info


class Rendered(gym.ObservationWrapper):
    """Shows the agent the env's picture in place of its state."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = Box(0, 255, self.reset(seed=0)[0].shape, np.uint8)

    def observation(self, state: Any) -> Any:
        if viewer := getattr(getattr(self.unwrapped, "mujoco_renderer", None), "viewer", None):
            viewer.make_context_current()  # or MuJoCo draws into the OpenGL context of whichever env was made last
        return self.render()


def make_env(args: Args, **kwargs: Any) -> gym.Env:
    """One env whose observations are its latest frames. Keywords go to `gym.make`."""
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
    env = gym_make(args, **kwargs)
    if len(env.observation_space.shape or ()) in (2, 3):
        env = ActionRepeat(env, args.action_repeat)
    else:
        can_render = "rgb_array" in env.metadata.get("render_modes", ())
        require(can_render, f"{args.env_id} has no images, and cannot render any. Try sac.py.")
        view: dict[str, Any] = {"render_mode": "rgb_array"}
        if "mujoco_renderer" in vars(env.unwrapped):
            view |= {"width": args.screen_size, "height": args.screen_size}
            if not {"camera_id", "camera_name"} & args.env_kwargs.keys():
                view["camera_name"] = "track"  # the default camera stands still while the robot runs out of the picture
        env.close()
        env = Rendered(ActionRepeat(gym_make(args, **kwargs | view), args.action_repeat))
    return gym.wrappers.FrameStackObservation(Frames(env, args.screen_size, grey=False), args.frame_stack)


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


# >>> shared: action scaler
class ActionScaler:
    """Maps the agent's flat actions onto a Box: [-1, 1] becomes each dimension's own range, if it has one."""

    def __init__(self, space: Any) -> None:
        require(isinstance(space, Box) and np.issubdtype(space.dtype, np.floating), wrong_actions(space))
        self.space, self.bounded = space, (space.low > np.float64(-1e30)) & (space.high < np.float64(1e30))
        low, high = np.where(self.bounded, space.low, -1.0), np.where(self.bounded, space.high, 1.0)
        self.center, self.radius = (high + low) / 2, (high - low) / 2

    def __call__(self, action: np.ndarray) -> np.ndarray:
        action = self.center + self.radius * action.reshape(action.shape[:-1] + self.space.shape)
        return np.minimum(np.maximum(action, self.space.low), self.space.high).astype(self.space.dtype)


# <<< shared: action scaler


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

ALGORITHM, EVAL_EVERY, CHECKPOINT_EVERY = "sac_ae", 10_000, 50_000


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
