"""PPO with a weight for each step. tests/scripts/test_ranks.py compares several ranks with one."""

import math

import torch
from gymnasium.spaces import Box, MultiDiscrete
from torch import tensor
from torch.distributions import Categorical, Normal, kl_divergence

from ..script import Script
from ..verdicts import expect_close
from . import equation
from .policy_gradients import actor_critic
from .stand_ins import StandIn, expect_figures, gradient, table


@equation("batch_weights")
def batch_weights(script: Script) -> None:
    expect_close("the weights", script.module.batch_weights(tensor([True, False, True])), [0.5, 0, 0.5])
    expect_close("the weights with no valid step", script.module.batch_weights(tensor([False, False])), [0, 0])


@equation("moments")
def moments(script: Script) -> None:
    mean, variance = script.module.moments(tensor([[1.0, 3], [50, 50], [5, 3]]), tensor([0.25, 0, 0.75]))
    expect_close("the mean", mean, [4, 3])
    expect_close("the variance", variance, [3, 0])


@equation("standardized")
def standardized(script: Script) -> None:
    advantage = script.module.standardized(tensor([1.0, 9, 5]), tensor([0.5, 0, 0.5]))
    expect_close("the advantages", advantage, [-1, 3, 1])
    expect_close("equal advantages", script.module.standardized(tensor([2.0, 2]), tensor([0.5, 0.5])), [0, 0])


@equation("clipped_objective")
def clipped_objective(script: Script) -> None:
    ratio = table([1.5, 0.5, 1.4, 0.6])
    objective = script.module.clipped_objective(ratio, tensor([2.0, 4.0, -2.0, -1.0]), 0.2)
    expect_close("the objective", objective, [2.4, 2, -2.8, -0.8])
    expect_close("the gradient", gradient(objective.sum(), ratio), [0, 4, -2, 0])


@equation("ppo_loss", "ppo_distributed")
def weighted_ppo_loss(script: Script) -> None:
    """The last step is not valid."""
    output = table([-1, -2, -3, -4])
    value = table([4, 3, 0, 9])
    ratio = tensor([1.5, 0.9, 0.5, 1])
    batch = StandIn("batch", obs=torch.arange(4), action=torch.zeros(4), log_prob=output.detach() - ratio.log())
    vars(batch).update(advantage=tensor([5.0, -3, 1, 7]), target=tensor([7.0, -2, 1, 0]))
    vars(batch).update(weight=tensor([0.5, 0.25, 0.25, 0]))
    args = script.args(clip_coef=0.2, vf_coef=0.25, ent_coef=0.4)
    loss, figures = script.module.ppo_loss(actor_critic(output, value), batch, args)
    policy_loss = -(6 / 2 - 2.7 / 4 + 0.5 / 4)
    value_loss = 9 / 2 + 25 / 4 + 1 / 4
    kl = (0.5 - math.log(1.5)) / 2 + (-0.1 - math.log(0.9)) / 4 + (-0.5 - math.log(0.5)) / 4
    expect_figures(figures, policy_loss=policy_loss, value_loss=value_loss, entropy=1.75, clipfrac=0.75, approx_kl=kl)
    expect_close("the loss", loss, policy_loss + 0.25 * value_loss - 0.4 * 1.75)
    expect_close("the actor's gradient", gradient(loss, output), [0.2, 2.7 / 4 + 0.1, -0.5 / 4 + 0.1, 0])
    expect_close("the critic's gradient", gradient(loss, value), [-3 / 4, 5 / 8, -1 / 8, 0])
    vars(batch).update(value=tensor([3.0, 2.9, 0.5, 0]))  # only the first has moved too far towards its target
    _, figures = script.module.ppo_loss(actor_critic(output, value), batch, script.args(clip_coef=0.2, clip_vloss=True))
    expect_figures(figures, value_loss=3.8**2 / 2 + 25 / 4 + 1 / 4)
    vars(batch).update(log_prob=output.detach() + 200)
    _, figures = script.module.ppo_loss(actor_critic(output, value), batch, args)
    expect_figures(figures, approx_kl=30 * math.log(10) - 1)  # at a ratio of 0


@equation("combine_gradients")
def combine_gradients(script: Script) -> None:
    layer = torch.nn.Linear(1, 1)
    for max_norm, expected in {0: [3, -4], 10: [3, -4], 2: [1.2, -1.6]}.items():
        layer.weight.grad = tensor([[3.0]])
        layer.bias.grad = tensor([-4.0])
        script.module.combine_gradients(layer, max_norm)
        gradients = torch.cat([layer.weight.grad[0], layer.bias.grad])
        expect_close(f"the gradient under a limit of {max_norm}", gradients, expected)


@equation("exact_kl")
def exact_kl(script: Script) -> None:
    """Against torch's own distributions."""
    old_output, output = torch.randn(2, 4, 5)
    old, new = (script.module.Gaussian(Box(-1, 1, (5,))) for _ in range(2))
    for policy in old, new:
        torch.nn.init.normal_(policy.log_std)
    expected = kl_divergence(Normal(old_output, old.log_std.exp()), Normal(output, new.log_std.exp())).sum(-1)
    expect_close("the KL of Gaussians", script.module.exact_kl(old, old_output, new, output), expected)
    choices = script.module.Categorical(MultiDiscrete([3, 2]))
    pairs = zip(old_output.split(3, -1), output.split(3, -1), strict=True)
    expected = torch.stack([kl_divergence(Categorical(logits=p), Categorical(logits=q)) for p, q in pairs]).sum(0)
    expect_close("the KL of choices", script.module.exact_kl(choices, old_output, choices, output), expected)


@equation("adapted_rate")
def adapted_rate(script: Script) -> None:
    rates = [script.module.adapted_rate(3e-3, kl, 0.01) * 1000 for kl in (0.021, 0.019, 0.006, 0.004, 0)]
    expect_close("the rates, in thousandths", rates, [2, 3, 3, 4.5, 3])
    expect_close("the least rate, in millionths", script.module.adapted_rate(1.2e-5, 1, 0.01) * 1e6, 10)
    expect_close("the greatest rate", script.module.adapted_rate(9e-3, 1e-3, 0.01), 0.01)
