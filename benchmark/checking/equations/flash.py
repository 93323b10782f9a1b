"""FlashSAC. Its critics give probabilities of the three atoms -2, 0 and 2."""

import math

import torch
from torch import nn, tensor

from ..script import Script
from ..verdicts import expect_close
from . import equation
from .stand_ins import StandIn, expect_figures, expect_untrained, gradient, table

ATOMS = tensor([-2.0, 0, 2])


@equation("renormalize")
def renormalize(script: Script) -> None:
    linear = nn.Linear(2, 2)
    batch_norm = nn.BatchNorm1d(4)
    rms_norm = nn.RMSNorm(4)
    linear.load_state_dict({"weight": tensor([[3.0, 4], [0, -2]]), "bias": tensor([7.0, 8])})
    batch_norm.weight.data = tensor([3.0, 0, 0, 0])
    batch_norm.bias.data = tensor([0.0, 4, 0, 0])
    rms_norm.weight.data = tensor([0.0, 6, 8, 0])
    script.module.renormalize(nn.Sequential(linear, nn.Sequential(batch_norm), rms_norm))
    expect_close("the weights", linear.weight, [[0.6, 0.8], [0, -1]])
    expect_close("the biases", linear.bias, [7, 8])
    expect_close("BatchNorm's gains", batch_norm.weight, [1.2, 0, 0, 0])
    expect_close("BatchNorm's shifts", batch_norm.bias, [0, 1.6, 0, 0])
    expect_close("RMSNorm's gains", rms_norm.weight, [0, 1.2, 1.6, 0])


@equation("ReturnScale")
def return_scale(script: Script) -> None:
    """The valid returns are 1, 3, -9 and -3: their mean is -2, and their variance 21."""
    scale = script.module.ReturnScale()
    scale.update(tensor([50.0]), tensor([False]))
    expect_close("the divisor before any reward", scale(5) * 1e4, 1)
    scale.update(tensor([1.0, 50, 3]), tensor([True, False, True]))
    scale.update(tensor([-9.0, -3]), tensor([True, True]))
    expect_close("the divisor, where the atoms are wide enough", scale(5), math.sqrt(21))
    expect_close("the divisor, where the largest return would not fit", scale(1.5), 6)


@equation("n_step_transitions")
def n_step_transitions(script: Script) -> None:
    """Five envs: one plays on, two terminate in steps 0 and 1, one is cut in step 1, and one terminates in step 2."""
    first = tensor([[1, 0, 0, 0, 0], [0, 1, 0, 0, 0], [0, 0, 1, 1, 0]]).bool()
    terminated = tensor([[0, 1, 0, 0, 0], [0, 0, 1, 0, 0], [0, 0, 0, 0, 1]]).bool()
    steps = []
    for t, reward in enumerate([1.0, 6, 20]):
        step = StandIn("step", obs=torch.full((5, 1), t), action=torch.full((5, 1), -t), first=first[t])
        vars(step).update(next_obs=step.obs + 1, reward=torch.full((5,), reward), terminated=terminated[t])
        steps.append(step)
    batch = script.module.n_step_transitions(steps, 0.5)
    expect_close("the rewards", batch.reward, [9, 1, 4, 4, 9])
    expect_close("the discounts", batch.discount, [0.125, 0, 0, 0.25, 0])
    expect_close("the next observations", batch.next_obs[:, 0], [3, 1, 2, 2, 3])
    expect_close("the observations and the actions", torch.cat([batch.obs, batch.action]), [[0]] * 10)


@equation("lower_distribution")
def lower_distribution(script: Script) -> None:
    """In the second row, the mean of the log-probabilities would choose the other critic."""
    probs = tensor([[[0.6, 0.3, 0.1], [0.01, 0.89, 0.1]], [[0.2, 0.3, 0.5], [0.001, 0.979, 0.02]]])
    lower = script.module.lower_distribution(probs.log(), ATOMS)
    expect_close("the distributions", lower, [[0.6, 0.3, 0.1], [0.001, 0.979, 0.02]])


@equation("soft_target_distribution")
def soft_target_distribution(script: Script) -> None:
    """The atoms move to 0.5, 1.5 and 2.5, which is beyond the last. After a termination, all move to -0.5."""
    batch = StandIn("batch", reward=tensor([1.0, -0.5]), discount=tensor([0.5, 0]))
    next_probs = tensor([[0.4, 0.4, 0.2], [0.1, 0.2, 0.7]])
    target = script.module.soft_target_distribution(batch, next_probs, tensor([1.0, 3]), ATOMS)
    expect_close("the target", target, [[0, 0.4, 0.6], [0.25, 0.75, 0]])


@equation("critic_loss", "flash_sac")
def critic_loss(script: Script) -> None:
    """Row 0 is now, and row 1 next. The entropy bonus is 1, so the target is (0, 0.4, 0.6), as in the case above."""
    online = table(tensor([[[0.25, 0.5, 0.25], [0.1, 0.1, 0.8]], [[0.3, 0.2, 0.5], [0.8, 0.1, 0.1]]]).log())
    target = table(tensor([[[0.9, 0.05, 0.05], [0.1, 0.1, 0.8]], [[0.8, 0.1, 0.1], [0.4, 0.4, 0.2]]]).log())

    def critics(log_probs: torch.Tensor) -> StandIn:
        def forward(obs: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
            expect_close("the one batch of observations and actions", torch.stack([obs, action]), [[0, 1], [7, 11]])
            return log_probs[:, obs]

        return StandIn("critics", forward=forward)

    agent = StandIn("agent", critics=critics(online), target_critics=critics(target), atoms=ATOMS)
    vars(agent).update(log_alpha=table(math.log(0.25)), sample=lambda obs: (obs + 10, tensor([-4.0])))
    batch = StandIn("batch", obs=tensor([0]), action=tensor([7]), next_obs=tensor([1]))
    vars(batch).update(reward=tensor([1.0]), discount=tensor([0.5]))
    loss, figures = script.module.critic_loss(agent, batch)
    expect_close("the loss", loss, -(0.4 * math.log(0.5 * 0.2) + 0.6 * math.log(0.25 * 0.5)) / 2)
    expect_close("the critics' gradient", gradient(loss, online), [[[0, -0.2, -0.3], [0, 0, 0]]] * 2)
    expect_untrained("the target critics", loss, target)
    expect_figures(figures, q_values=0.2)


@equation("actor_loss", "flash_sac")
def actor_loss(script: Script) -> None:
    """Rows 0 and 1 are now, and rows 2 and 3 next. The critics' means are (-1, 0.4) and (-0.6, 0)."""
    probs = tensor([[[0.6, 0.3, 0.1], [0.3, 0.2, 0.5]], [[0.5, 0.3, 0.2], [0.25, 0.5, 0.25]]])
    log_prob = table([-1, -3, 5, 9])

    def sample(obs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        expect_close("the one batch of observations", obs, [0, 1, 2, 3])
        return obs + 10, log_prob[obs]

    def critics(obs: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        expect_close("the critics' observations and actions", torch.stack([obs, action]), [[0, 1], [10, 11]])
        return probs.log()

    agent = StandIn("agent", sample=sample, critics=critics, atoms=ATOMS, log_alpha=table(math.log(0.5)))
    loss, figures = script.module.actor_loss(agent, StandIn("batch", obs=tensor([0, 1]), next_obs=tensor([2, 3])))
    expect_close("the loss", loss, ((-0.5 + 1) + (-1.5 - 0)) / 2)
    expect_close("the gradient", gradient(loss, log_prob), [0.25, 0.25, 0, 0])
    expect_untrained("the temperature", loss, agent.log_alpha)
    expect_figures(figures, entropy=2)


@equation("gaussian_entropy")
def gaussian_entropy(script: Script) -> None:
    expected = 6 * torch.distributions.Normal(0, 0.15).entropy()
    expect_close("the entropy", script.module.gaussian_entropy(6, 0.15), expected)


@equation("zeta_law")
def zeta_law(script: Script) -> None:
    expect_close("the chances", script.module.zeta_law(3), [36 / 49, 9 / 49, 4 / 49])
