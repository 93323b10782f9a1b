"""What Ape-X, the reward machine, multi-agent DQN and Actor-Mimic add to DQN."""

import math

import numpy as np
from torch import tensor

from ..script import Script
from ..verdicts import expect_close
from . import equation
from .q_learning import DOUBLE_ERRORS, ONLINE, TARGET, at_the_actions, q_agent, transitions
from .stand_ins import StandIn, expect_figures, expect_untrained, gradient, table


@equation("actor_epsilon")
def actor_epsilon(script: Script) -> None:
    ladder = [script.module.actor_epsilon(index, 4, 0.5, 6) for index in range(4)]
    expect_close("the ladder", ladder, [1 / 2, 1 / 8, 1 / 32, 1 / 128])
    expect_close("a lone actor's epsilon", script.module.actor_epsilon(0, 1, 0.5, 6), 0.5)


@equation("first_errors")
def first_errors(script: Script) -> None:
    """Six steps, with windows of two. Step 1 terminates, step 3 is cut by a time limit, and step 5 ends the chunk."""
    steps = np.arange(6)
    reward = np.array([1.0, 2, 4, 8, 16, 32])
    q = np.array([5.0, 1, 2, 3, 4, 7])
    args = script.args(n_step=2, gamma=0.5)
    errors = script.module.first_errors(q, 100.0 * (steps + 1), reward, steps == 1, steps == 3, args)
    targets = np.array([1 + 1, 2, 4 + 4 + 100, 8 + 200, 16 + 16 + 150, 32 + 300])
    expect_close("the errors", errors, abs(targets - q))


@equation("priority")
def priority(script: Script) -> None:
    expect_close("the priorities", script.module.priority(np.array([9.0, 0.0]), 0.5), [3, 1e-3])


@equation("apex_loss")
def apex_loss(script: Script) -> None:
    online = table(ONLINE)
    target = table(TARGET)
    weight = tensor([0.5, 0.2])
    loss, figures = script.module.apex_loss(q_agent(online, target), transitions(), weight)
    expect_close("the loss", loss, (0.5 * 1**2 + 0.2 * 2.5**2) / 4)
    expect_figures(figures, q_values=1.5, errors=[1, 2.5])
    expect_close("the gradient", gradient(loss, online), at_the_actions(-weight * DOUBLE_ERRORS / 2))
    expect_untrained("the target network", loss, target)


@equation("counterfactuals")
def counterfactuals(script: Script) -> None:
    """The event a moves state 0 on, is forbidden in state 1, and ends the episode from state 2."""
    machine = script.module.parse_machine("p -> q if a reward 2\nq -> r if not a reward 3\nr -> end if a reward 5")
    step = script.module.EnvStep(np.array([7.0]), 1, 0.25, np.array([9.0]), False, frozenset("a"))
    obs, action, reward, next_obs, discount = script.module.counterfactuals(machine, range(3), step, 0.5)
    expect_close("obs", obs, [[1, 0, 0, 7], [0, 1, 0, 7], [0, 0, 1, 7]])
    expect_close("the actions", action, [1, 1, 1])
    expect_close("the rewards", reward, [2.25, 0.25, 5.25])
    expect_close("next_obs", next_obs, [[0, 1, 0, 9], [0, 1, 0, 9], [0, 0, 0, 9]])
    expect_close("the discounts", discount, [0.5, 0.5, 0])
    *_, discount = script.module.counterfactuals(machine, [1], step._replace(terminated=True), 0.5)
    expect_close("the discount after the env's own end", discount, [0])


@equation("group_transitions")
def group_transitions(script: Script) -> None:
    """Agents 1 to 3 are the group. Agent 1 has left before, agent 2 dies, and agent 3 is cut off."""
    group = script.module.Group("wolf", slice(1, 4), slice(2, 8), 1, 5)
    obs = np.array([[1, 10, 0, 0, 1, 12, 1, 13]])
    next_obs = np.array([[1, 20, 0, 0, 0, 22, 0, 23]])
    terminated = np.array([[False, True, True, False]])
    step = script.module.JointStep(obs, np.array([[0, 1, 2, 3]]), np.array([[4, 5, 6, 7]]), next_obs, terminated)
    columns = script.module.group_transitions(group, step, 0.5)
    expect_close("the two transitions", np.column_stack(columns), [[12, 2, 6, 22, 0], [13, 3, 7, 23, 0.5]])


@equation("teacher_policy")
def teacher_policy(script: Script) -> None:
    policy = script.module.teacher_policy(tensor([[1.0, 3.0], [8.0, 8.0]]).log() / 2, 0.5)
    expect_close("the policy", policy, [[0.25, 0.75], [0.5, 0.5]])


@equation("mimic_loss")
def mimic_loss(script: Script) -> None:
    """Three states of a game with two actions, where the student has three. The features are the logits."""
    taught = table([[1, 3], [4, 1], [1, 9]])
    odds = table([[1, 1.5, 50], [1, 3, 50], [1, 4, 50]])
    teacher = StandIn("teacher", own_columns=slice(1, 2), features=lambda obs: taught[obs[:, 0]])
    vars(teacher).update(values=lambda features: features.log() / 2, predictor=lambda features: features[:, :2])
    agent = StandIn("agent", features=lambda obs: odds[obs[:, 1]], logits=lambda features: features.log())
    args = script.args(temperature=0.5, feature_coef=0.1)
    loss, figures = script.module.mimic_loss(agent, teacher, tensor([[2, 0], [2, 1], [2, 2]]), args)
    pairs = [(0.25, 0.4), (0.75, 0.6), (0.8, 0.25), (0.2, 0.75), (0.1, 0.2), (0.9, 0.8)]
    policy_loss = -sum(target * math.log(own) for target, own in pairs) / 3
    feature_loss = (1.5**2 + 3**2 + 2**2 + 5**2) / 3
    expect_close("the loss", loss, policy_loss + 0.1 * feature_loss)
    expect_figures(figures, policy_loss=policy_loss, feature_loss=feature_loss, agreement=2 / 3)
    expect_untrained("the teacher", loss, taught)


@equation("epsilon_greedy", "dqn_reward_machine")
def each_row_has_its_own_epsilon(script: Script) -> None:
    agent = StandIn("agent", num_actions=4, values=lambda obs: np.eye(4)[obs])
    epsilon = np.tile([0, 0.8], 2000)
    action = script.module.epsilon_greedy(agent, np.full(4000, 2), epsilon, np.random.default_rng(0))
    expect_close("the share of greedy actions", (action.reshape(-1, 2) == 2).mean(0), [1, 0.4], tolerance=0.04)


@equation("epsilon_greedy", "actor_mimic")
def each_game_has_its_own_actions(script: Script) -> None:
    agent = StandIn("agent", num_actions=np.array([4, 2]), game_of=lambda obs: obs, act=np.zeros_like)
    action = script.module.epsilon_greedy(agent, np.ones(4000, int), 0.8, np.random.default_rng(0))
    expect_close("each action's share", np.bincount(action, minlength=4) / 4000, [0.6, 0.4, 0, 0], tolerance=0.04)
