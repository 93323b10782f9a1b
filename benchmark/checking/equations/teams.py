"""MAPPO, and what the multi-agent scripts do about rare rewards."""

import numpy as np
import torch
from torch import tensor

from ..script import Script
from ..verdicts import expect_close
from . import equation
from .stand_ins import StandIn, expect_figures, gradient, table


@equation("reward_scale", "qmix")
def reward_scale(script: Script) -> None:
    expect_close("the scale", script.module.reward_scale(np.array([0.0, -6, 0, 8])), 5)
    expect_close("the scale before any reward", script.module.reward_scale(np.zeros(3)), 1)


@equation("View")
def view(script: Script) -> None:
    """Two members, who each see two columns. Their first has had a mean of 10 and a standard deviation of 2."""
    view = script.module.View(np.array([[1, 2], [4, 3]]), script.args(norm_obs=True))
    view.normalizer.update(np.tile([[8.0, -1], [12, 1]], (5000, 1)))
    inputs = view(np.array([[99.0, 14, 3, -5, 8]]))
    expect_close("the inputs", inputs.round(2), [[[2, 3, 1, 0], [-1, -5, 0, 1]]])


@equation("ppo_loss", "mappo")
def ppo_loss(script: Script) -> None:
    """The member of the last row is absent. Action 0 has the log-probability `output`; the entropy is minus it."""
    output = table([-1, -2, -3, -4])
    value = table([[0], [0], [0], [0], [4], [3], [0], [1]])
    policy = StandIn("agent.policy", log_prob=lambda output, action: output - action, entropy=lambda output: -output)
    agent = StandIn("agent", policy=policy, output=lambda seen, mask: output[seen] * mask, critic=lambda x: value[x])
    batch = StandIn("batch", seen=torch.arange(4), mask=torch.ones(4), state=torch.arange(4, 8), action=torch.zeros(4))
    vars(batch).update(log_prob=output.detach() - tensor([1.5, 0.9, 0.5, 1]).log(), weight=tensor([4, 4, 4, 0]) / 3)
    vars(batch).update(advantage=tensor([5.0, -3, 1, 100]), target=tensor([7.0, -2, 1, 3]))
    loss, figures = script.module.ppo_loss(agent, batch, script.args(clip_coef=0.2, ent_coef=0.3))
    policy_loss = -(1.2 * 5 - 0.9 * 3 + 0.5) / 3
    value_loss = (3**2 + 5**2 + 1 + 2**2) / 4
    expect_figures(figures, policy_loss=policy_loss, value_loss=value_loss, entropy=2)
    expect_close("the loss", loss, policy_loss + value_loss - 0.3 * 2)
    expect_close("the actor's gradient", gradient(loss, output), [0.1, 0.9 + 0.1, -0.5 / 3 + 0.1, 0])
    expect_close(
        "the critic's gradient, with the absent member's,", gradient(loss, value)[4:, 0], [-1.5, 2.5, -0.5, -1]
    )
