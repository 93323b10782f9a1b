"""Each equation against numbers worked out by hand, or against an independent oracle."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from harness import metrics, spy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import distributions, tensor
from torch.testing import assert_close

only = pytest.mark.only


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def constant(*values):
    """Stands in for a network."""
    return lambda *_: tensor(values)


@pytest.mark.parametrize(("given", "expected"), [("f4", "f4"), ("f8", "f4"), ("?", "f4"), ("u1", "u1"), ("i8", "i8")])
def test_to_torch_makes_a_copy_in_float32_unless_it_holds_integers(script, given, expected):
    array = np.array([1, 0, 0], given)[::-1]  # an env may hand over a flipped view
    copy = script.module.to_torch(array, torch.nn.Linear(1, 1)).numpy()
    array[:] = 0
    assert (copy.tolist(), copy.dtype) == ([0, 0, 1], expected)


# Policies and statistics


@only("Gaussian")
def test_gaussian(script):
    policy = script.module.Gaussian(spaces.Box(-1, 1, (3,)))
    policy.log_std.data = tensor([-1.0, 0.0, 0.5])
    mean, action = torch.randn(2, 5, 3)
    oracle = distributions.Normal(mean, policy.log_std.exp())
    assert_close(policy.log_prob(mean, action), oracle.log_prob(action).sum(-1))
    assert_close(policy.entropy(mean).mean(), oracle.entropy().sum(-1).mean())
    samples = policy.sample(torch.ones(20_000, 3))
    assert_close(samples.mean(0), torch.ones(3), atol=0.05, rtol=0)
    assert_close(samples.std(0), policy.log_std.exp(), atol=0, rtol=0.03)


@only("Categorical")
def test_categorical(script):
    policy = script.module.Categorical(spaces.MultiDiscrete([2, 3], start=[5, -1]))
    logits, action = torch.randn(4, 5), tensor([[0, 2], [1, 0], [1, 1], [0, 0]])
    first, second = distributions.Categorical(logits=logits[:, :2]), distributions.Categorical(logits=logits[:, 2:])
    assert_close(policy.log_prob(logits, action), first.log_prob(action[:, 0]) + second.log_prob(action[:, 1]))
    assert_close(policy.entropy(logits), first.entropy() + second.entropy())
    samples = policy.sample(tensor([0.5, 0.5, 0.1, 0.2, 0.7]).log().expand(20_000, 5))
    assert_close(samples[:, 1].bincount() / 20_000, tensor([0.1, 0.2, 0.7]), atol=0.01, rtol=0)
    assert policy.to_env(np.array([1, 0])).tolist() == [6, -1]


@only("ActionScaler")
def test_action_scaler(script):
    scale = script.module.ActionScaler(spaces.Box(np.float32([-1, 0, 10, -np.inf]), np.float32([1, 0.5, 20, 3])))
    actions = np.array([[-1, -1, -1, -7], [0, 0, 0.5, 0], [9, 9, 9, 9]])
    assert scale(actions).tolist() == [[-1, 0, 10, -7], [0, 0.25, 17.5, 0], [1, 0.5, 20, 3]]


@only("Normalizer")
def test_normalizer_matches_the_statistics_of_all_it_has_seen(script):
    data = np.random.default_rng(0).normal([5, -100], [2, 30], (500, 2))
    normalizer, restored = script.module.Normalizer(2), script.module.Normalizer(2)
    for batch in np.split(data, [1, 7, 300]):
        normalizer.update(batch)
    restored.load_state_dict(normalizer.state_dict())
    np.testing.assert_allclose(restored(data), (data - data.mean(0)) / data.std(0), atol=1e-3)
    assert restored(np.array([1e9, -1e9])).tolist() == [10, -10]


@only("RewardScaler")
def test_rewards_are_scaled_by_the_spread_of_the_return(script):
    scale = script.module.RewardScaler(SimpleNamespace(gamma=0.5, num_envs=1, norm_reward=True))
    scale(np.array([[4.0], [4.0]]), np.array([[False], [False]]))
    scaled = scale(np.array([[4.0], [2.0]]), np.array([[True], [False]]))
    np.testing.assert_allclose(scaled.ravel(), np.array([4, 2]) / np.std([4, 6, 7, 2]), rtol=1e-3)


def test_gradients_are_clipped_and_reach_only_the_optimisers_parameters(script):
    ours, other = torch.zeros(2, requires_grad=True), torch.ones(2, requires_grad=True)
    eager = SimpleNamespace(compile=lambda function: function)
    minimizer = script.module.Minimizer(torch.optim.SGD([ours], 1.0), eager, 1.0)
    minimizer.minimize(lambda: ((ours * other * tensor([3.0, 4.0])).sum(), {}))
    minimizer.minimize(lambda: (0.1 * ours[0], {}))  # below the limit, and not added to the last gradient
    assert_close(ours.data, tensor([-0.7, -0.8]))
    assert other.grad is None


# Policy gradients


@only("reward_to_go")
def test_reward_to_go(script):
    assert script.module.reward_to_go(np.array([1, 2, 4]), 0, 0.5).tolist() == [3, 4, 4]
    assert script.module.reward_to_go(np.array([1, 2, 4]), 8, 0.5).tolist() == [4, 6, 8]


@only("policy_gradient_loss")
def test_policy_gradient_loss(script):
    loss = script.module.policy_gradient_loss(tensor([-1.0, -2.0]), tensor([3.0, -0.5]))
    assert loss == (2 if script.name == "reinforce" else 1)  # a sum over the episode, or a mean over the rollout


@only("reinforce_loss")
def test_the_baseline_learns_only_from_its_own_error(script):
    agent, _, args = script.agent(num_envs=1)
    obs, action, returns = torch.randn(4, 3), torch.randn(4, 2), tensor([1.0, 2.0, 3.0, 4.0])
    loss, _ = script.module.reinforce_loss(agent, obs, action, returns, args)
    (bias_grad,) = torch.autograd.grad(loss, agent.critic[-1].bias)
    assert_close(bias_grad[0], 2 * (agent.value(obs) - returns).mean())
    args.baseline = False
    expected = -(agent.policy.log_prob(agent.actor(obs), action) * returns).sum()
    assert_close(script.module.reinforce_loss(agent, obs, action, returns, args)[1]["policy_loss"], expected)


@only("gae")
def test_gae_by_hand(script):
    """The same four steps in three envs: one plays on, one is cut at step 1, and one terminates there."""
    ends = np.zeros((2, 4, 3), bool)
    ends[0, 1, 2] = ends[1, 1, 1] = True
    rollout = SimpleNamespace(reward=np.ones((4, 3)), terminated=ends[0], truncated=ends[1])
    value, next_value = np.full((4, 3), 2.0), np.full((4, 3), 10.0)  # each TD error is 1 + 5 - 2, or 1 - 2
    advantage = script.module.gae(rollout, value, next_value, 0.5, 0.5)
    assert advantage.T.tolist() == [[5.3125, 5.25, 5, 4], [5, 4, 5, 4], [3.75, -1, 5, 4]]


@only("gae")
def test_gae_with_lambda_one_is_the_n_step_return(script):
    reward, values = np.array([[1.0], [2.0], [4.0]]), np.array([[7.0], [-3.0], [5.0], [8.0]])
    rollout = SimpleNamespace(reward=reward, terminated=reward < 0, truncated=reward < 0)
    assert (script.module.gae(rollout, values[:-1], values[1:], 0.5, 1) + values[:-1]).ravel().tolist() == [4, 6, 8]


@only("explained_variance")
def test_explained_variance(script):
    target = tensor([0.0, 2.0, 4.0])
    scores = [script.module.explained_variance(value, target).item() for value in (target + 5, target / 2, 0 * target)]
    assert scores == pytest.approx([1, 0.75, 0])


@only("clipped_policy_loss")
def test_clipped_policy_loss(script):
    ratio = tensor([1.5, 0.5, 1.5, 0.5], requires_grad=True)
    loss = script.module.clipped_policy_loss(ratio, tensor([2.0, 2.0, -2.0, -2.0]), 0.2)
    assert loss.item() == pytest.approx(-(2.4 + 1 - 3 - 1.6) / 4)
    assert torch.autograd.grad(loss, ratio)[0].tolist() == [0, -0.5, 0.5, 0]  # only a move the wrong way is undone


@only("clipped_value_loss")
def test_clipped_value_loss(script):
    loss = script.module.clipped_value_loss(tensor([2.0, -1.0]), torch.zeros(2), tensor([3.0, 3.0]), 0.5)
    assert loss == (2.5**2 + 4**2) / 2


@only("approx_kl")
def test_approx_kl_is_exact_when_the_samples_follow_the_old_policy(script):
    old, new = tensor([0.25, 0.75]), tensor([0.5, 0.5])
    exact = distributions.kl_divergence(distributions.Categorical(old), distributions.Categorical(new))
    assert_close(script.module.approx_kl((new / old)[[0, 1, 1, 1]]), exact)


@only("ppo_loss")
def test_the_ratio_starts_at_one_in_every_rollout(script, tmp_path, monkeypatch):
    calls = spy(monkeypatch, script.module, "clipped_policy_loss")
    script.train(tmp_path, **script.probe(lengths=[3, 11]), learning_rate=0.01, **script.known(norm_obs=True))
    ratios = [args[0].detach() for args, _ in calls]
    assert len(ratios) == 6 * 4 and (ratios[3] - 1).abs().max() > 1e-3
    for first in ratios[::4]:
        assert_close(first, torch.ones_like(first), atol=1e-5, rtol=0)


@only("target_kl")
def test_target_kl_ends_an_update_early(script, tmp_path, monkeypatch):
    calls = spy(monkeypatch, script.module, "ppo_loss")
    script.train(tmp_path, total_timesteps=16, update_epochs=5, learning_rate=0.01, target_kl=1e-12)
    assert len(calls) == 2


@only("anneal_lr")
def test_the_learning_rate_falls_linearly(script, tmp_path, monkeypatch):
    calls = spy(monkeypatch, script.module.Minimizer, "set_learning_rate")
    script.train(tmp_path, **script.probe(lengths=[8]), total_timesteps=64, learning_rate=0.04)
    assert [args[1] for args, _ in calls] == pytest.approx([0.04, 0.03, 0.02, 0.01])


@only("a2c_loss")
def test_a2c_loss(script):
    policy = SimpleNamespace(log_prob=constant(-1.0, -2.0), entropy=constant(0.5, 1.5))
    agent = SimpleNamespace(actor=constant(0.0), value=constant(1.0, 1.0), policy=policy)
    batch = script.module.Batch(None, None, tensor([1.0, 1.0]), tensor([3.0, -1.0]))
    loss, _ = script.module.a2c_loss(agent, batch, SimpleNamespace(vf_coef=0.5, ent_coef=0.1))
    assert loss.item() == pytest.approx(0.5 + 0.5 * 5 - 0.1 * 1)


@only(lambda script: script.name == "ppo_atari")
def test_ppo_with_one_plain_step_has_the_gradient_of_a2c(script, tmp_path, monkeypatch):
    flags = {"update_epochs": 1, "num_minibatches": 1, "norm_adv": False, "clip_vloss": False, "gae_lambda": 1}
    rollouts = spy(monkeypatch, script.module, "collect")
    flags |= {"total_timesteps": 16, "learning_rate": 0, "max_grad_norm": 0, "vf_coef": 0.5}
    agent = script.train(tmp_path, **script.probe(ending="never"), **flags, eval_max_steps=1).parts["agent"]
    rollout = rollouts[0][1]
    returns = [tensor(rollout.next_value[-1])]
    for reward in tensor(rollout.reward).float().flip(0):
        returns.insert(0, reward + 0.99 * returns[0])
    logits, value = agent(tensor(rollout.obs).flatten(0, 1))
    policy, advantage = distributions.Categorical(logits=logits), torch.cat(returns[:-1]) - value
    loss = -(policy.log_prob(tensor(rollout.action).flatten()) * advantage.detach()).mean()
    loss += 0.5 * advantage.square().mean() - 0.01 * policy.entropy().mean()
    for param, expected in zip(agent.parameters(), torch.autograd.grad(loss, agent.parameters()), strict=True):
        assert_close(param.grad, expected, atol=1e-5, rtol=1e-3)


@only("Memory")
def test_unroll_equals_stepping_and_clearing_by_hand(script):
    agent, _, _ = script.agent()
    obs, first, state = torch.randn(9, 4, 3), torch.rand(9, 4) < 0.3, torch.randn(2, 4, 8)
    state[:, first[0]] = 0
    unrolled = agent.unroll(obs, first.float(), state)
    for t in range(9):
        state = agent.remember(obs[t], state * ~first[t, :, None])
        assert_close(unrolled[t], state[0])


@only("Memory")
def test_a_time_limit_bootstraps_from_the_memory_before_the_reset(script, tmp_path, monkeypatch):
    calls = spy(monkeypatch, script.module, "gae")
    run = script.train(tmp_path, **script.probe(shows="steps", lengths=[3]), total_timesteps=16, learning_rate=0)
    agent, (_, value, next_value, *_) = run.parts["agent"], calls[0][0]
    outputs, _ = agent.lstm(torch.arange(4.0)[:, None].expand(4, 3))  # the episode's observations, the last included
    expected = agent.value(outputs).tolist()
    assert value[:6, 0] == pytest.approx(expected[:3] * 2, abs=1e-6)
    assert next_value[:6, 0] == pytest.approx(expected[1:] * 2, abs=1e-6)


@only("Memory")
def test_each_evaluation_episode_starts_with_an_empty_memory(script):
    agent, env, _ = script.agent(**script.probe(shows="steps", lengths=[3]))
    script.module.evaluate(agent, env, 2, 0, 10)
    actions = np.array(env.unwrapped.actions)
    assert (actions[:3] == actions[3:]).all() and (actions[0] != agent.act(np.zeros(3))).any()


# K-FAC


@only("KFAC")
def test_the_natural_gradient_equals_solving_with_the_explicit_kronecker_product(script):
    module, inputs, output_grads, grad = script.module, torch.randn(20, 3), torch.randn(20, 2), torch.randn(2, 4)
    a, s = module.kronecker_factors(inputs, output_grads)
    with_bias = torch.cat([inputs, torch.ones(20, 1)], 1)
    assert_close(a, sum(x.outer(x) for x in with_bias) / 20)
    assert_close(s, sum(g.outer(g) for g in output_grads) / 20)
    expected = torch.linalg.solve(torch.kron(s, a) + 0.1 * torch.eye(8), grad.flatten())
    assert_close(module.precondition(grad, module.eigen(a), module.eigen(s), 0.1).flatten(), expected)


@only("KFAC")
def test_the_sampled_factors_are_the_fisher_information_and_keep_a_running_mean(script):
    agent, _, args = script.agent(factor_decay=0.75, inversion_frequency=2)
    kfac = script.module.KFAC(agent, args)
    kfac.update_factors(torch.ones(20_000, 3))
    assert_close(kfac.state[agent.actor[-1].weight]["s"], math.e * torch.eye(2), atol=0.1, rtol=0)  # 1 / variance
    assert_close(kfac.state[agent.critic[-1].weight]["s"], torch.eye(1), atol=0.05, rtol=0)
    state = kfac.state[agent.actor[0].weight]
    bases = [state["eigen_a"]]
    for _ in range(2):
        kfac.update_factors(torch.zeros(4, 3))
        bases.append(state["eigen_a"])
    assert state["a"][0, 0] == 0.75**2 and bases[0] is bases[1] is not bases[2]


@only("KFAC")
def test_a_step_moves_the_policy_as_far_as_the_trust_region_allows(script):
    assert script.module.trust_region_step(tensor([8.0, 1e-6]), 0.01, 0.25).tolist() == pytest.approx([0.05, 0.25])
    agent, _, args = script.agent(momentum=0, max_kl=1e-3, damping=1e-3)
    kfac, obs = script.module.KFAC(agent, args), torch.randn(5000, 3)
    old = distributions.Normal(agent.actor(obs).detach(), agent.policy.log_std.detach().exp())
    kfac.update_factors(obs)
    action = old.sample()
    (0 * agent.value(obs).sum() - (agent.policy.log_prob(agent.actor(obs), action) * action[:, 0]).mean()).backward()
    kfac.step()
    new = distributions.Normal(agent.actor(obs), agent.policy.log_std.exp())
    assert 0.3e-3 < distributions.kl_divergence(old, new).sum(-1).mean() < 3e-3  # K-FAC ignores links between layers


# Q-learning


@only("linear_schedule")
def test_linear_schedule(script):
    assert [script.module.linear_schedule(1, 0.2, 100, step) for step in (0, 25, 100, 500)] == [1, 0.8, 0.2, 0.2]


@only("epsilon_greedy")
def test_each_env_explores_by_its_own_coin(script):
    agent = SimpleNamespace(num_actions=4, values=lambda obs, **_: np.tile([0, 0, 1, 0], (len(obs), 1)))
    actions = script.module.epsilon_greedy(agent, np.zeros(20_000), 0.4, np.random.default_rng(0))
    assert np.bincount(actions) / 20_000 == pytest.approx([0.1, 0.1, 0.7, 0.1], abs=0.01)


@only("n_step_return")
def test_n_step_return(script):
    terminated, cut = np.zeros((2, 4, 3), bool)
    terminated[1, 1] = cut[2, 1] = cut[3, 0] = terminated[3, 1] = True  # the last one's end is in the next episode
    result = script.module.n_step_return(np.tile([1, 2, 4], (4, 1)), terminated, cut, 0.5)
    assert [column.tolist() for column in result] == [[3, 2, 2, 1], [0.125, 0, 0.25, 0.5], [3, 2, 2, 1]]


def q_agent(online_now, online_next, target_next):
    def q(obs):
        return tensor([online_next if obs == "next" else online_now])

    return SimpleNamespace(q=q, target_q=constant(target_next))


@only("dqn_loss")
@pytest.mark.parametrize(("double", "target"), [(False, 1 + 0.5 * 8), (True, 1 + 0.5 * 4)])
def test_dqn_loss(script, double, target):
    batch = script.module.Batch("now", tensor([1]), tensor([1.0]), "next", tensor([0.5]))
    loss, _ = script.module.dqn_loss(q_agent([9.0, 2.0], [3.0, 1.0], [4.0, 8.0]), batch, SimpleNamespace(double=double))
    assert loss == (target - 2) ** 2


@only("NatureCNN")
def test_the_cnn_sees_pixels_up_to_1_unless_scaling_is_off(script):
    for flags, brightest in [({}, 1.0)] + [({"scale_pixels": False}, 255.0)] * script.has("scale_pixels"):
        agent, env, _ = script.agent(**flags, **script.known(dataset="") | script.probe(obs="image"))
        cnn, seen = next(m for m in agent.modules() if isinstance(m, script.module.NatureCNN)), []
        cnn.layers.register_forward_pre_hook(lambda _, inputs, seen=seen: seen.append(inputs[0].unique().tolist()))
        cnn(torch.full((1, *env.observation_space.shape), 255, dtype=torch.uint8))
        assert seen == [[brightest]]


@only("project")
@pytest.mark.parametrize(
    ("returns", "expected"),
    [
        ([-2.0, 0.0, 2.0], [0.5, 0.3, 0.2]),  # exactly on the atoms
        ([0.0, 0.0, 0.0], [0, 1, 0]),
        ([-9.0, 2.5, 70.0], [0.5, 0, 0.5]),  # outside the support
        ([-1.0, 0.5, 2.0], [0.25, 0.25 + 0.225, 0.075 + 0.2]),
    ],
)
def test_categorical_projection(script, returns, expected):
    projected = script.module.project(tensor([returns]), tensor([[0.5, 0.3, 0.2]]), tensor([-2.0, 0.0, 2.0]))
    assert projected[0].tolist() == pytest.approx(expected)


@only("rainbow_loss")
def test_rainbow_loss(script):
    agent, _, args = script.agent(n_atoms=3, v_min=-2, v_max=2)
    low, high, now = [0.0, -99.0, -99.0], [-99.0, -99.0, 0.0], tensor([0.5, 0.25, 0.25]).log().tolist()
    stand_in = q_agent([low, now], [high, low], [low, high])  # online picks action 0, whose target return is -2
    stand_in.support, stand_in.mean = agent.support, agent.mean
    batch = script.module.Batch("now", tensor([1]), tensor([0.0]), "next", tensor([0.5]))
    loss, figures = script.module.rainbow_loss(stand_in, batch, tensor([0.1]), args)
    cross_entropy = -0.5 * math.log(0.5) - 0.5 * math.log(0.25)  # -1 lies halfway between the first two atoms
    assert (loss.item(), figures["errors"].item()) == pytest.approx((0.1 * cross_entropy, cross_entropy))
    args.double = False
    assert script.module.rainbow_loss(stand_in, batch, tensor([1.0]), args)[0].item() == pytest.approx(math.log(4))


@only("dueling", "NoisyLinear")
def test_dueling(script):
    assert script.module.dueling(tensor([[10.0]]), tensor([[1.0, 2.0, 6.0]])).tolist() == [[8, 9, 13]]


@only("NoisyLinear")
def test_noisy_linear_equals_perturbing_the_weights(script):
    layer, x = script.module.NoisyLinear(4, 2, 0.5), torch.randn(5, 4)
    torch.manual_seed(1)
    noise = torch.randn(6)
    noise = noise.sign() * noise.abs().sqrt()
    torch.manual_seed(1)
    assert_close(layer(x), x @ (layer.weight + 0.25 * noise[4:].outer(noise[:4])).T + layer.bias + 0.25 * noise[4:])
    assert_close(layer.eval()(x), x @ layer.weight.T + layer.bias)


@only("NoisyLinear")
def test_each_of_rainbows_extensions_can_be_removed(script, tmp_path):
    changes = [{}, {"n_step": 1}] + [
        {n: False} for n in ("double", "dueling", "prioritized", "distributional", "noisy")
    ]
    for i, change in enumerate(changes):
        script.train(tmp_path / str(i), learning_rate=0.01, **change)
    assert len({metrics(tmp_path / str(i), "losses/td_loss")[-1] for i in range(7)}) == 7


@only("margin_loss")
def test_margin_loss_and_signed_log(script):
    q = tensor([[1.0, 3.0], [2.5, 3.0], [3.0, 1.0]])
    assert script.module.margin_loss(q, tensor([1, 1, 1]), 0.75).tolist() == [0, 0.25, 2.75]
    assert script.module.signed_log(np.array([1 - math.e, 0, math.e**2 - 1])) == pytest.approx([-1, 0, 2])


@only("dqfd_loss")
@pytest.mark.parametrize("demo", [0.0, 1.0])
def test_dqfd_loss(script, demo):
    agent = q_agent([9.0, 2.0], [3.0, 1.0], [4.0, 8.0])
    agent.q.parameters = lambda: [tensor([1.0, 2.0])]
    one = script.module.Batch("now", tensor([1]), tensor([1.0]), "next", tensor([0.5]))  # a target of 3
    many = one._replace(reward=tensor([4.0]), discount=tensor([0.25]))  # and of 5
    args = SimpleNamespace(margin=1, n_step_coef=2, margin_coef=3, l2_coef=0.1)
    loss, _ = script.module.dqfd_loss(agent, one, many, tensor([demo]), tensor([0.5]), args)
    assert loss.item() == pytest.approx(0.5 * (1**2 + 2 * 3**2 + demo * 3 * 8) + 0.1 * 5)


@only("held_out_states")
def test_the_held_out_value_is_that_of_fixed_states(script, tmp_path):
    run = script.train(tmp_path)
    states = script.module.held_out_states(script.module.make_env(run.args), script.module.stream_seed(1, "held out"))
    expected = run.parts["agent"].q(tensor(states)).max(1).values.mean().item()
    assert metrics(tmp_path, "losses/held_out_q") == [(96, pytest.approx(expected))]


# Actor-critics with replay


@only("polyak")
def test_polyak(script):
    target, online = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    torch.nn.utils.vector_to_parameters(tensor([0.0, 8.0]), target.parameters())
    torch.nn.utils.vector_to_parameters(tensor([4.0, 0.0]), online.parameters())
    script.module.polyak(target, online, 0.25)
    assert [param.item() for param in target.parameters()] == [1, 6]


@only("td_target")
def test_td_target(script):
    batch = SimpleNamespace(reward=tensor([1.0, 1.0]), terminated=tensor([0.0, 1.0]))
    next_q = tensor([[9.0, 4.0], [4.0, 9.0]]) if script.has("smooth") else tensor([4.0, 4.0])
    assert script.module.td_target(batch, next_q, 0.5).tolist() == [3, 1]


@only("smooth")
def test_target_smoothing(script):
    assert script.module.smooth(tensor([0.0, 0.0, 0.75]), tensor([0.25, -3.0, 0.5]), 0.5).tolist() == [0.25, -0.5, 1]


@only("policy_frequency")
def test_the_actor_is_updated_less_often(script, tmp_path, monkeypatch):
    critic, actor = spy(monkeypatch, script.module, "critic_loss"), spy(monkeypatch, script.module, "actor_loss")
    script.train(tmp_path, policy_frequency=4)
    assert (len(critic), len(actor)) == (20, 5)


@only("ExplorationNoise")
def test_exploration_noise(script):
    args = SimpleNamespace(noise="ou", ou_theta=0.25, exploration_noise=2.0, num_envs=2)
    noise, ones = script.module.ExplorationNoise(1, args), SimpleNamespace(standard_normal=np.ones)
    firsts = np.array([[True, True], [False, False], [True, False]])
    assert [noise(first, ones).ravel().tolist() for first in firsts] == [[2, 2], [3.5, 3.5], [2, 4.625]]
    args.noise = "gaussian"
    noise = script.module.ExplorationNoise(1, args)
    assert [noise(first, ones).ravel().tolist() for first in firsts] == [[2, 2]] * 3


@only("squashed_gaussian")
def test_squashed_gaussian(script):
    mean, log_std, noise = 0.5 * torch.randn(3, 6, 2, dtype=torch.float64)
    action, log_prob = script.module.squashed_gaussian(mean, log_std, noise)
    oracle = distributions.TransformedDistribution(
        distributions.Normal(mean, log_std.exp()), distributions.TanhTransform()
    )
    assert_close(log_prob, oracle.log_prob(action).sum(-1))
    _, saturated = script.module.squashed_gaussian(tensor([50.0]), tensor([0.0]), tensor([0.0]))
    assert saturated.item() == pytest.approx(100 - math.log(4) - 0.5 * math.log(2 * math.pi))


@only("soft_td_target")
def test_soft_td_target(script):
    batch = SimpleNamespace(reward=tensor([1.0, 1.0]), terminated=tensor([0.0, 1.0]), discount=tensor([0.5, 0.0]))
    gamma = [] if script.pixels else [0.5]
    target = script.module.soft_td_target(batch, tensor([[9.0, 4.0], [4.0, 9.0]]), tensor([-8.0, -8.0]), 0.25, *gamma)
    assert target.tolist() == [4, 1]


@only("actor_loss")
def test_actor_loss(script):
    agent = SimpleNamespace(actor=constant(0.0), critic=constant(3.0, 5.0), log_alpha=tensor(0.5).log())
    agent.encoder = SimpleNamespace(features=constant(0.0), head=constant(0.0))
    agent.sample = lambda _: (None, tensor([-2.0, -4.0]))
    agent.critics = constant([3.0, 9.0], [9.0, 5.0]) if script.has("alpha") else [agent.critic, constant(0.0)]
    assert script.module.actor_loss(agent, None)[0].item() == pytest.approx(-4 - 1.5 * script.has("alpha"))


@only("temperature_loss")
def test_the_temperature_rises_when_entropy_is_short_and_can_be_fixed(script, tmp_path):
    log_alpha = tensor(0.5).log().requires_grad_()
    loss, _ = script.module.temperature_loss(log_alpha, tensor(-5.0), -2)
    assert torch.autograd.grad(loss, log_alpha)[0].item() == pytest.approx(-1.5)
    agent = script.train(tmp_path, autotune=False, alpha=0.3).parts["agent"]
    assert agent.log_alpha.exp().item() == pytest.approx(0.3)


@only("sample_batch")
def test_replay_holds_raw_observations_and_normalises_them_when_sampled(script, tmp_path):
    run = script.train(tmp_path, norm_obs=True, batch_size=500)
    batch = script.module.sample_batch(run.parts["agent"], run.parts["buffer"], run.rng, run.args)
    assert run.parts["buffer"].columns[0].mean() > 100
    assert max(batch.obs.mean().abs(), batch.next_obs.mean().abs()) < 0.3


@only("autoencoder_loss")
def test_autoencoder_loss(script):
    frames = tensor([0, 7, 8, 255], dtype=torch.uint8)
    assert script.module.reconstruction_target(frames, tensor(0.5)).tolist() == [-31 / 64, -31 / 64, -29 / 64, 31 / 64]
    agent = SimpleNamespace(encoder=constant([3.0, 4.0]), decoder=constant(0.5, 0.5, 0.5, 0.5))
    loss, figures = script.module.autoencoder_loss(agent, torch.zeros(1, 4, dtype=torch.uint8), 0.1)
    assert (31 / 32) ** 2 <= figures["reconstruction_loss"] <= 1
    assert (loss - figures["reconstruction_loss"]).item() == pytest.approx(0.1 * 12.5)


@only("autoencoder_loss")
def test_the_actor_does_not_train_the_convolutions_but_critic_and_decoder_do(script, tmp_path):
    run = script.train(tmp_path, conv_channels=4)
    agent, module = run.parts["agent"], script.module
    batch = module.Batch(*(module.to_torch(x, agent) for x in run.parts["buffer"].get(np.arange(8), 1, 0.9)))
    losses = (
        module.actor_loss(agent, batch.obs),
        module.critic_loss(agent, batch),
        module.autoencoder_loss(agent, batch.obs, 0),
    )
    grads = [torch.autograd.grad(loss, agent.encoder.convs[0].weight, materialize_grads=True)[0] for loss, _ in losses]
    assert [bool(grad.any()) for grad in grads] == [False, True, True]
    assert [group["weight_decay"] for group in run.parts["autoencoder"].optimizer.param_groups] == [0, 1e-7]
    (image,) = EventAccumulator(str(tmp_path)).Reload().Images("images/reconstruction")
    assert (image.height, image.width) == (36, 72)
