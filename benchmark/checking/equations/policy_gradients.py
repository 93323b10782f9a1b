"""Returns, advantages, and the losses of REINFORCE, A2C and PPO."""

import math

import numpy as np
import torch
from torch import Tensor, tensor

from ..script import Script
from ..verdicts import expect, expect_close
from . import equation
from .stand_ins import StandIn, expect_figures, gradient, table


def actor_critic(output: Tensor, value: Tensor) -> StandIn:
    """For action 0 the log-probability is the actor's output. The entropy is minus that output."""
    policy = StandIn(
        "agent.policy",
        log_prob=lambda output, action: output - action,
        entropy=lambda output: -output,
        sample=lambda output: 3 * output,
    )
    return StandIn(
        "agent",
        policy=policy,
        actor=lambda obs: output[obs],
        value=lambda obs: value[obs],
        forward=lambda obs: (output[obs], value[obs]),
        unroll=lambda obs, first, state: obs,
    )


@equation("reward_to_go")
def reward_to_go(script: Script) -> None:
    reward = np.array([1, 2, 4])
    expect_close("the return", script.module.reward_to_go(reward, 0, 0.5), [3, 4, 4])
    expect_close("the return with 16 to follow", script.module.reward_to_go(reward, 16, 0.25), [2, 4, 8])


@equation("gae")
def gae(script: Script) -> None:
    """The same four steps in three envs: one plays on, one is cut at step 1, and one terminates there."""
    terminated = np.zeros((4, 3), bool)
    truncated = np.zeros((4, 3), bool)
    truncated[1, 1] = True
    terminated[1, 2] = True
    rollout = StandIn("rollout", reward=np.ones((4, 3)), terminated=terminated, truncated=truncated)
    value = np.full((4, 3), 2.0)
    next_value = np.full((4, 3), 20.0)  # each TD error is 1 + 5 - 2, or 1 - 2
    advantage = script.module.gae(rollout, value, next_value, 0.25, 0.5)
    expect_close("the advantage's shape", np.shape(advantage), (4, 3))
    expect_close("the advantage", advantage[:, 0], [4.5703125, 4.5625, 4.5, 4])
    expect_close("the advantage with a time limit at step 1", advantage[:, 1], [4.5, 4, 4.5, 4])
    expect_close("the advantage with a termination at step 1", advantage[:, 2], [3.875, -1, 4.5, 4])

    reward = np.array([[1.0], [2.0], [4.0]])
    values = np.array([[7.0], [-3.0], [5.0], [8.0]])
    rollout = StandIn("rollout", reward=reward, terminated=reward < 0, truncated=reward < 0)
    advantage = script.module.gae(rollout, values[:-1], values[1:], 0.5, 1)
    expect_close("with lambda 1, the n-step return", (advantage + values[:-1]).ravel(), [4, 6, 8])


@equation("explained_variance")
def explained_variance(script: Script) -> None:
    target = tensor([0.0, 2.0, 4.0])
    scores = [script.module.explained_variance(value, target) for value in (target + 5, target / 2, 0 * target)]
    expect_close("the explained variance", torch.stack(scores), [1, 0.75, 0])
    expect_close("that of a constant", script.module.explained_variance(target * 1e-4, 0 * target), 1 - 8 / 3)


@equation("policy_gradient_loss")
def mean_policy_gradient_loss(script: Script) -> None:
    expect_close("the loss", script.module.policy_gradient_loss(tensor([-1.0, -2.0]), tensor([3.0, -0.5])), 1)


@equation("policy_gradient_loss", "reinforce")
def summed_policy_gradient_loss(script: Script) -> None:
    expect_close("the loss", script.module.policy_gradient_loss(tensor([-1.0, -2.0]), tensor([3.0, -0.5])), 2)


@equation("reinforce_loss")
def reinforce_loss(script: Script) -> None:
    output = table([-1, -2])
    value = table([1, 3])
    agent = actor_critic(output, value)
    shapes = {"batch_shape": (2,), "event_shape": ()}

    def log_prob(action: Tensor) -> Tensor:
        expect(action.ndim == 1, "a Categorical takes actions of (steps,). It would broadcast those of (steps, 1)")
        return output - action

    pi = StandIn("pi", log_prob=log_prob, entropy=lambda: -output, **shapes)
    vars(agent).update(distribution=lambda obs: pi)
    vars(agent.policy).update(log_prob=lambda output, action: output - action[:, 0])  # as older copies call it
    inputs = agent, tensor([0, 1]), torch.zeros(2, 1), tensor([4.0, 2.0])  # advantages 3 and -1
    loss, figures = script.module.reinforce_loss(*inputs, script.args(num_envs=2, baseline=True))
    expect_figures(figures, policy_loss=0.5, value_loss=5, entropy=1.5)
    expect_close("the loss", loss, 5.5)
    expect_close("the actor's gradient", gradient(loss, output), [-1.5, 0.5])
    expect_close("the baseline's gradient, from its own error alone,", gradient(loss, value), [-3, 1])
    loss, _ = script.module.reinforce_loss(*inputs, script.args(num_envs=2, baseline=False))
    expect_close("the actor's gradient without a baseline", gradient(loss, output), [-2, -1])


@equation("a2c_loss")
def a2c_loss(script: Script) -> None:
    output = table([-1, -2])
    value = table([1, 3])
    batch = StandIn("batch", obs=tensor([0, 1]), action=torch.zeros(2))
    vars(batch).update(value=tensor([2.0, 1.0]), advantage=tensor([3.0, -0.5]))  # the targets are 5 and 0.5
    loss, figures = script.module.a2c_loss(actor_critic(output, value), batch, script.args(vf_coef=0.25, ent_coef=0.1))
    value_loss = (4**2 + 2.5**2) / 2
    expect_figures(figures, policy_loss=1, value_loss=value_loss, entropy=1.5)
    expect_close("the loss", loss, 1 + 0.25 * value_loss - 0.1 * 1.5)
    expect_close("the actor's gradient", gradient(loss, output), [-1.5 + 0.05, 0.25 + 0.05])
    expect_close("the critic's gradient", gradient(loss, value), [0.25 * -4, 0.25 * 2.5])


@equation("clipped_policy_loss")
def clipped_policy_loss(script: Script) -> None:
    ratio = table([1.5, 0.5, 1.4, 0.6])
    loss = script.module.clipped_policy_loss(ratio, tensor([2.0, 4.0, -2.0, -1.0]), 0.2)
    expect_close("the loss", loss, -(2.4 + 2 - 2.8 - 0.8) / 4)
    expect_close("the gradient, which undoes only a move the wrong way,", gradient(loss, ratio), [0, -1, 0.5, 0])


@equation("clipped_value_loss")
def clipped_value_loss(script: Script) -> None:
    """The values went far up to their target, far down to it, and away from it."""
    value = tensor([3.0, -1.0, -1.0])
    loss = script.module.clipped_value_loss(value, tensor([1.0, 2.0, 0.0]), tensor([4.0, -3.0, 3.0]), 0.5)
    expect_close("the loss", loss, (2.5**2 + 4.5**2 + 4**2) / 3)


@equation("approx_kl")
def approx_kl(script: Script) -> None:
    ratio = tensor([2, 2 / 3, 2 / 3, 2 / 3])  # samples of the policy (0.25, 0.75), which became (0.5, 0.5)
    exact = 0.25 * math.log(0.25 / 0.5) + 0.75 * math.log(0.75 / 0.5)
    expect_close("the estimate", script.module.approx_kl(ratio), exact)
    expect_close("the estimate from one sample", script.module.approx_kl(tensor([3.0])), 2 - math.log(3))
    expect_close("the estimate at a ratio of 0", script.module.approx_kl(tensor([0.0])), 30 * math.log(10) - 1)


@equation("mask_logits")
def mask_logits(script: Script) -> None:
    """The paper's example has four equal logits, of which the third is illegal. Here that one is the favourite."""
    logits = table([1, 1, 50, 1])
    log_probs = script.module.mask_logits(logits, tensor([True, True, False, True])).log_softmax(-1)
    expect_close("the probabilities", log_probs.exp(), [1 / 3, 1 / 3, 0, 1 / 3])
    expect_close("the gradient for the first action", gradient(log_probs[0], logits), [2 / 3, -1 / 3, 0, -1 / 3])
    expect_close("the entropy", -(log_probs.exp() * log_probs).sum(), math.log(3))


@equation("ppo_loss")
def ppo_loss(script: Script) -> None:
    output = table([-1, -2, -3])
    value = table([4, 3, 0])
    agent = actor_critic(output, value)
    ratio = tensor([1.5, 0.9, 0.5])
    batch = StandIn(
        "batch",
        obs=tensor([0, 1, 2]),
        action=torch.zeros(3),
        log_prob=output.detach() - ratio.log(),
        value=tensor([2.0, 1.0, 0.0]),
        advantage=tensor([5.0, -3.0, 1.0]),  # standardised: 1, -1 and 0. The targets are 7, -2 and 1
        first=None,
        state=None,
    )
    flags = {"clip_coef": 0.2, "vf_coef": 0.25, "ent_coef": 0.3}
    loss, figures = script.module.ppo_loss(agent, batch, script.args(**flags, norm_adv=False, clip_vloss=False))
    policy_loss = -(1.2 * 5 - 0.9 * 3 + 0.5) / 3
    value_loss = (3**2 + 5**2 + 1) / 3
    expect_figures(figures, policy_loss=policy_loss, value_loss=value_loss, entropy=2, clipfrac=2 / 3)
    expect_close("the loss", loss, policy_loss + 0.25 * value_loss - 0.3 * 2)
    expect_close("the actor's gradient", gradient(loss, output), [0.1, 0.9 + 0.1, -0.5 / 3 + 0.1])
    expect_close("the critic's gradient", gradient(loss, value), [-3 / 6, 5 / 6, -1 / 6])

    loss, _ = script.module.ppo_loss(agent, batch, script.args(**flags, norm_adv=True, clip_vloss=True))
    expected = -(1.2 - 0.9) / 3 + 0.25 * (4.8**2 + 5**2 + 1) / 3 - 0.3 * 2
    expect_close("the loss with --norm-adv and --clip-vloss", loss, expected)


@equation("scheduled_gamma")
def scheduled_gamma(script: Script) -> None:
    horizons = [1 / (1 - script.module.scheduled_gamma(progress, 1000)) for progress in (0, 0.3, 0.5, 0.7, 1)]
    expect_close("the horizons", horizons, [100, 100, 250, 400, 400])
    horizons = [1 / (1 - script.module.scheduled_gamma(1, time_limit)) for time_limit in (0, 50, 500, 5000)]
    expect_close("the last horizon for each time limit", horizons, [100, 100, 200, 400])
