"""PQN, TD7, HER, IQL and QMIX."""

import math

import numpy as np
import torch
from torch import tensor

from ..script import Script
from ..verdicts import expect, expect_close
from . import equation
from .actor_critics import ACTION, GAMMA, NEXT_ACTION, NEXT_Q, Q, look_up, transitions
from .stand_ins import StandIn, expect_figures, expect_untrained, gradient, next_noise, table


@equation("lambda_returns")
def lambda_returns(script: Script) -> None:
    """The same three steps in three envs: one plays on, one is cut at step 1, and one terminates there."""
    at_step_1 = np.arange(3)[:, None] == 1
    reward = np.array([[1.0], [2], [4]]).repeat(3, 1)
    rollout = StandIn("rollout", reward=reward, truncated=at_step_1 & [False, True, False])
    vars(rollout).update(terminated=at_step_1 & [False, False, True])
    returns = script.module.lambda_returns(rollout, np.array([[8.0], [16], [40]]).repeat(3, 1), 0.5, 0.25)
    expect_close("the returns", returns[:, 0], [1 + 3 + 11 / 8, 2 + 6 + 24 / 8, 24])
    expect_close("the returns with a time limit at step 1", returns[:, 1], [1 + 3 + 10 / 8, 10, 24])
    expect_close("the returns with a termination at step 1", returns[:, 2], [1 + 3 + 2 / 8, 2, 24])


@equation("pqn_loss")
def pqn_loss(script: Script) -> None:
    values = table([[1, 5], [2, 9]])
    batch = StandIn("batch", obs=tensor([0, 1]), action=tensor([1, 0]), target=tensor([2.0, 3]))
    loss, figures = script.module.pqn_loss(StandIn("agent", q=lambda obs: values[obs]), batch)
    expect_close("the loss", loss, 5)
    expect_figures(figures, q_values=3.5)
    expect_close("the gradient", gradient(loss, values), [[0, 3], [-1, 0]])


@equation("avg_l1_norm")
def avg_l1_norm(script: Script) -> None:
    rows = tensor([[1.0, -3], [10, 0], [0, 0]])
    expect_close("the embeddings", script.module.avg_l1_norm(rows), [[0.5, -1.5], [2, 0], [0, 0]])


@equation("encoder_loss")
def encoder_loss(script: Script) -> None:
    zs = table([1, 2, 3, 2, 0, 7])
    encoder = StandIn("encoder", state=lambda obs: look_up(zs, obs), state_action=lambda z, action: z + 2 * action)
    loss, _ = script.module.encoder_loss(encoder, transitions())
    expect_close("the loss", loss, (0 + 1 + 16) / 3)
    expect_close("the gradient, of which the next state gets none,", gradient(loss, zs), [0, 2 / 3, -8 / 3, 0, 0, 0])


@equation("clipped_td_target")
def clipped_td_target(script: Script) -> None:
    target = script.module.clipped_td_target(transitions(), NEXT_Q, tensor([5.0, 6]), GAMMA)
    expect_close("the target", target, [1 + 6 / 4, 3 + 5 / 4, -1])
    target = script.module.clipped_td_target(transitions(), NEXT_Q, tensor([0.0, 20]), GAMMA)
    expect_close("the target in a wide range", target, [1 + 8 / 4, 3 + 4 / 4, -1])


@equation("lap_priority")
def lap_priority(script: Script) -> None:
    errors = np.array([[0.5, -9, 4], [0.25, 4, 16]])
    expect_close("the priorities", script.module.lap_priority(errors, 0.5), [1, 3, 4])


@equation("critic_loss", "td7")
def td7_critic_loss(script: Script) -> None:
    """An embedding is its row's number plus 10, and the target's plus 20. The networks read the row from it."""
    values = table(Q - ACTION)
    next_values = table(NEXT_Q)
    target = StandIn("agent.target", encoder=StandIn("encoder", state=lambda obs: obs + 20))
    vars(target).update(action=lambda obs, zs: NEXT_ACTION[(zs - obs).long() - 20 + torch.arange(3)])
    vars(target).update(q=lambda obs, zs, action: next_values[:, (2 * obs - zs).long() + 17] + 4 * action)
    online = StandIn("agent.online", q=lambda obs, zs, action: values[:, (2 * obs - zs).long() + 10] + action)
    agent = StandIn("agent", online=online, target=target, value_range=tensor([0.0, 7]))
    args = script.args(gamma=GAMMA, policy_noise=0.1, noise_clip=0.2)
    next_action = NEXT_ACTION + (0.1 * next_noise(3)).clamp(-0.2, 0.2)
    loss, figures = script.module.critic_loss(agent, transitions(), tensor([10.0, 11, 12]), args)
    expected = tensor([1 + 7 / 4, 3 + (4 + 4 * next_action[1]) / 4, -1])
    error = Q - expected
    expect_close("the loss", loss, torch.where(error.abs() < 1, error**2 / 2, error.abs() - 0.5).sum() / 3)
    expect_figures(figures, q_values=3, error=error, target=expected)
    expect_close("the critics' gradient", gradient(loss, values), error.clamp(-1, 1) / 3)
    expect_untrained("the target critics", loss, next_values)


@equation("actor_loss", "td7")
def td7_actor_loss(script: Script) -> None:
    """Both critics count, and not the lower or the first."""
    actions = table([1, 2])
    networks = StandIn("networks", action=lambda obs, zs: actions * obs + zs)
    vars(networks).update(q=lambda obs, zs, action: torch.stack([action, 3 * action + obs * zs]))
    loss, _ = script.module.actor_loss(networks, tensor([1.0, 2]), tensor([0.0, 1]))
    expect_close("the loss", loss, -(1 + 5 + 3 + 17) / 4)
    expect_close("the actor's gradient", gradient(loss, actions), [-1, -2])


@equation("future_steps")
def future_steps(script: Script) -> None:
    steps = script.module.future_steps(np.full(6000, 2), np.full(6000, 4), np.random.default_rng(0))
    expect_close("how often each step is drawn", np.bincount(steps) / 6000, [0, 0, 1 / 3, 1 / 3, 1 / 3], 0.02)


@equation("relabel")
def relabel(script: Script) -> None:
    """An observation is what was achieved, the goal, and something else. The second step is a fall, which cost 100."""
    goals = StandIn("goals", achieved=slice(0, 1), desired=slice(1, 2))
    vars(goals).update(
        reward=lambda got, goal, infos: (got - 2 * goal)[:, 0] - infos,
        terminated=lambda got, goal, infos: (got == goal)[:, 0],
        keeps_extra_reward=lambda failed: failed,
        failed=lambda next_obs, reward, terminated, infos: (terminated > 0) & (next_obs[:, 0] != next_obs[:, 1]),
    )
    obs = [[1.0, 9, 5], [2, 1, 5], [1, 2, 5]]
    next_obs = [[4.0, 9, 6], [7, 1, 6], [2, 2, 6]]
    stored = [np.array(column) for column in (obs, [[0.5]] * 3, [-14.0, -96, -2], next_obs, [0.0, 1, 1])]
    relabelled = script.module.relabel(stored, np.array([[4.0], [3], [5]]), goals, np.array([0, 1, 0]))
    expected: dict = {"obs": [[1, 4, 5], [2, 3, 5], [1, 5, 5]], "action": [[0.5]] * 3, "reward": [-4, -100, -8]}
    expected |= {"next_obs": [[4, 4, 6], [7, 3, 6], [2, 5, 6]], "terminated": [1, 1, 0]}
    for column, (name, values) in zip(relabelled, expected.items(), strict=True):
        expect_close(name, column, values)
    expect(stored[0][0, 1] == stored[3][0, 1] == 9, "the stored transition has lost its own goal")


@equation("expectile_loss")
def expectile_loss(script: Script) -> None:
    expect_close("the loss", script.module.expectile_loss(tensor([2.0, -4, 0.5]), 0.75), (3 + 4 + 0.1875) / 3)


@equation("value_loss")
def value_loss(script: Script) -> None:
    values = table([1, 6])
    agent = StandIn("agent", value=lambda obs: values[obs])
    loss, _ = script.module.value_loss(agent, tensor([0, 1]), tensor([3.0, 2]), script.args(expectile=0.75))
    expect_close("the loss", loss, (3 + 4) / 2)
    expect_close("the gradient", gradient(loss, values), [-1.5, 1])


@equation("critic_loss", "iql")
def iql_critic_loss(script: Script) -> None:
    critics = table(Q - ACTION)
    values = table([50, 50, 50, 8, 4, 20])
    agent = StandIn("agent", value=lambda obs: look_up(values, obs), critics=lambda obs, a: look_up(critics, obs) + a)
    loss, figures = script.module.critic_loss(agent, transitions(), script.args(gamma=GAMMA))
    expect_close("the loss", loss, (Q - tensor([3, 4, -1])).square().mean())
    expect_figures(figures, q_values=3)
    expect_untrained("the value", loss, values)


@equation("advantage_weights")
def advantage_weights(script: Script) -> None:
    weights = script.module.advantage_weights(tensor([-1.0, 0.5, 100]), 2, 20)
    expect_close("the weights", weights, [math.exp(-2), math.e, 20])


@equation("actor_loss", "iql")
def iql_actor_loss(script: Script) -> None:
    values = table([1, 1, 2])
    log_probs = table([-1, -2, -4])
    agent = StandIn("agent", value=lambda obs: look_up(values, obs))
    vars(agent).update(log_prob=lambda obs, action: look_up(log_probs, obs) + action - ACTION)
    args = script.args(beta=math.log(2), max_weight=6)
    loss, figures = script.module.actor_loss(agent, transitions(), tensor([0.0, 3, 9]), args)
    expect_close("the loss", loss, (0.5 + 8 + 24) / 3)
    expect_figures(figures, weight=3.5)
    expect_untrained("the value", loss, values)


@equation("reward_scale")
def reward_scale(script: Script) -> None:
    expect_close("the scales", [script.module.reward_scale(returns) for returns in ([100, -150, 0], [7, 7])], [4, 1])


@equation("mix")
def mix(script: Script) -> None:
    """Two agents and three hidden units, whose inputs come to 8, 2 and -1."""
    w1 = tensor([[[1.0, -2, 0], [-3, 0, 1]]])
    team = script.module.mix(tensor([[1.0, 2]]), w1, tensor([[1.0, 0, -3]]), tensor([[-0.5, 3, 2]]), tensor([10.0]))
    expect_close("the team's value", team, [4 + 6 + 2 * (math.exp(-1) - 1) + 10])


@equation("qmix_loss")
def qmix_loss(script: Script) -> None:
    """Rows 0 and 1 lead to rows 2 and 3, and the second step terminates. The networks like other next actions."""
    online = table([[[1, 2], [3, 5]], [[0, 4], [6, 1]], [[9, 0], [0, 9]], [[1, 0], [1, 0]]])
    target = table([[[0, 0], [0, 0]], [[0, 0], [0, 0]], [[2, 8], [12, 4]], [[5, 5], [5, 5]]])
    agent = StandIn("agent", q=lambda obs: online[obs], target_q=lambda obs: target[obs])
    vars(agent).update(mixer=lambda values, obs: values @ tensor([1.0, 2]) + obs)
    vars(agent).update(target_mixer=lambda values, obs: values @ tensor([3.0, 1]) + obs)
    batch = StandIn("batch", obs=tensor([0, 1]), action=tensor([[1, 0], [0, 1]]), next_obs=tensor([2, 3]))
    vars(batch).update(reward=tensor([1.0, 6]), terminated=tensor([0.0, 1]))
    loss, figures = script.module.qmix_loss(agent, batch, script.args(gamma=0.25, double=True))
    expect_close("the loss", loss, ((8 - 4) ** 2 + (3 - 6) ** 2) / 2)
    expect_figures(figures, q_values=5.5)
    expect_close("the gradient", gradient(loss, online)[:2], [[[0, 4], [8, 0]], [[-3, 0], [0, -6]]])
    expect_untrained("the target", loss, target)
    loss, _ = script.module.qmix_loss(agent, batch, script.args(gamma=0.25, double=False))
    expect_close("the loss with --no-double", loss, ((8 - 10.5) ** 2 + (3 - 6) ** 2) / 2)
