"""Teams as they come: masks, unequal agents and wrappers in every multi-agent script, and who sees what."""

import tracemalloc

import numpy as np
import pytest
import team_envs
import torch
from harness import assert_same_run, checkpoint, metrics, plain, refused, spy

from benchmark.checking.envs.games import Quiz, Signal
from benchmark.checking.learning import smoke_run

only = pytest.mark.only
pytestmark = only("read_mask")


def final_return(script, folder, env, **flags):
    quick = script.known(learning_starts=20, train_frequency=2, batch_size=32, buffer_size=400, num_steps=16)
    quick |= {"total_timesteps": 1280 if script.has("collect") else 300, "learning_rate": 0.01, "hidden_size": 16}
    script.train(folder, env_id=f"team_envs:{env}", gamma=0.1, eval_episodes=5, **quick | flags)
    return metrics(folder, "eval/return")[-1][1]


@pytest.mark.parametrize("where", ["obs", "info"])
def test_an_illegal_action_is_never_sent(script, tmp_path, where):
    assert final_return(script, tmp_path, "Masked", env_kwargs={"where": where}) == 10


@only("TupleGame")
def test_a_gymnasium_env_gives_a_mask_for_each_agent(script, tmp_path):
    assert script.train(tmp_path, env_id="team_envs:MaskedTuples").finished


@only("TeamEvaluator")
def test_the_first_line_names_the_agents_own_actions(script, tmp_path, capsys):
    script.train(tmp_path, env_id="team_envs:Unequal", stop_at=1)
    assert "1 x Discrete(2) and 1 x Discrete(3, start=-1)" in capsys.readouterr().out.splitlines()[0]


class OneEndsEarly(team_envs.MaskedTuples):
    def step(self, action):
        obs, rewards, _, is_cut, info = super().step(action)
        return obs, rewards, [True, False], [False, is_cut], info


@only("TupleGame")
def test_a_gymnasium_env_plays_on_until_all_its_agents_are_done(script, tmp_path):
    script.train(tmp_path, env_id=f"{__name__}:OneEndsEarly")
    assert {length for _, length in metrics(tmp_path, "charts/episodic_length")} == {5}


@pytest.mark.once
@pytest.mark.parametrize(
    ("mask", "words"), [([1, 1], "4 entries"), ([1, 2, 1, 1], "1 if legal"), ([0] * 4, "no legal")]
)
def test_a_bad_mask_is_refused_with_its_agent(script, tmp_path, mask, words):
    message = refused(script, tmp_path, env_id="team_envs:Masked", env_kwargs={"where": "info", "mask": mask})
    assert words in message and "scout_0" in message


@only("start_e")
def test_exploration_is_uniform_over_the_legal_actions_and_the_target_takes_none_other(script):
    agent, env, _ = script.agent(env_id="team_envs:Masked", env_kwargs={"mask": [1, 0, 0, 1]})
    obs = np.tile(env.reset(seed=0)[0], (1000, 1))
    if script.has("Mixer"):
        actions = script.module.explore(agent, obs, 1.0, np.random.default_rng(0))
        target = agent.target_q(torch.tensor(obs))
    else:
        actions = agent.epsilon_greedy(obs, 1.0)
        target = agent.learners[0].target_q(torch.tensor(agent.groups[0].unpack(obs)[1]))
    assert np.bincount(actions.ravel()) / 2000 == pytest.approx([0.5, 0, 0, 0.5], abs=0.04)
    assert target[0].isfinite().tolist() == [[True, False, False, True]] * 2


@only("TupleGame")
def test_unequal_agents_need_no_padding(script, tmp_path):
    assert final_return(script, tmp_path, "Unequal") == 10


def test_a_pettingzoo_wrapper_goes_around_the_agents(script, tmp_path):
    wrappers = ["team_envs:Padded", '{"actions": 5}']
    wrappers += ["gymnasium.wrappers:TimeLimit", '{"max_episode_steps": 2}'] * script.has("TupleGame")
    run = script.train(tmp_path, env_id="team_envs:Unequal", env_wrappers=wrappers)
    assert run.eval_env.unwrapped.game.action_space("scout_0").n == 5
    assert metrics(tmp_path, "charts/episodic_length")[0][1] == (2 if script.has("TupleGame") else 5)


@only("TupleGame")
def test_one_that_went_around_the_team_is_told_where_to_go(script, tmp_path):
    assert "by its class, first" in refused(
        script, tmp_path, env_id="team_envs:Pair", env_kwargs={}, env_wrappers=["team_envs:padded"]
    )


def test_a_pettingzoo_wrapper_keeps_its_state_across_a_resume(script, tmp_path, capsys):
    flags = {"env_id": "team_envs:Pair", "env_wrappers": ["team_envs:Curriculum", "team_envs:Padded"]}
    flags |= {"eval_every": 20}  # evaluation has a wrapper of its own
    script.train(tmp_path / "whole", **flags)
    script.train(tmp_path / "cut", stop_at=44, **flags)
    script.resume(tmp_path / "cut")
    assert metrics(tmp_path / "cut") == metrics(tmp_path / "whole")
    assert metrics(tmp_path / "cut", "charts/episodic_return")[-1][1] >= 90
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("env", "ending"),
    [
        ("Newcomers", "needs possible_agents: a list of all that may ever act."),
        ("turns", "use ppo_selfplay.py or alphazero.py."),
        ("in_turn", "Name parallel_env and not env."),
    ],
)
def test_what_is_no_parallel_env_is_refused_with_a_remedy_only_if_there_is_one(script, tmp_path, env, ending):
    assert refused(script, tmp_path, env_id=f"team_envs:{env}", env_kwargs={}).endswith(ending)


@only("TupleGame")
def test_what_is_no_team_is_named(script, tmp_path):
    assert "try dqn.py" in refused(script, tmp_path, env_id="CartPole-v1", env_kwargs={})
    assert "Cannot make Foraging-v0" in refused(script, tmp_path, env_id="Foraging-v0", env_kwargs={})


@only("Mixer")
def test_a_sum_of_values_finds_only_7_in_the_two_step_game(script, tmp_path):
    assert smoke_run(script, tmp_path, evaluations=1, mixer=False)[-1][1] == 7


@only("Mixer")
def test_qmix_learns_the_same_from_rewards_of_any_size(script, tmp_path):
    runs = [script.train(tmp_path / str(pays), **script.probe(pays=pays)) for pays in (1, 2**-10)]
    assert plain(runs[0].agent.state_dict()) == plain(runs[1].agent.state_dict())


@only("Mixer")
def test_an_agent_sees_only_its_own_observation_and_the_mixer_the_state(script):
    agent, env, _ = script.agent(env_id="team_envs:WithState", hidden_size=64)
    obs = torch.tensor(env.reset(seed=1)[0])[None].requires_grad_()
    assert obs.tolist() == [[1, 1, 1, 1, 9, 0, 1, 0, 0, 1]]
    outputs = {(8, 9): agent.q(obs)[0, 1].sum(), (4, 5): agent.mixer(torch.ones(1, 2), obs).sum()}
    for columns, output in outputs.items():
        assert tuple(torch.autograd.grad(output, obs)[0][0].nonzero().flatten().tolist()) == columns


class Parrots(Quiz):
    possible_agents = ("parrot_0", "parrot_1")


@only("Mixer")
def test_an_agent_that_has_left_shows_zeros_and_a_cut_is_no_end(script):
    env = script.module.make_env(script.args(env_id=Parrots))
    obs, _ = env.reset(seed=0)
    for _ in range(5):
        obs, reward, terminated, truncated, _ = env.step(np.array([obs[6:9].argmax(), (obs[9:].argmax() + 1) % 3]))
    assert (obs[9:].tolist(), reward, terminated, truncated) == ([0, 0, 0], 1, False, True)


@only("central_critic")
def test_at_a_time_limit_the_critic_sees_who_would_have_played_on(script):
    env = script.module.make_env(script.args(env_id=Parrots))
    (group,) = env.unwrapped.groups
    obs, _ = env.reset(seed=0)
    for _ in range(5):
        obs, _, terminated, truncated, _ = env.step((obs[group.own].argmax(1) + np.arange(2)) % 3)
    assert (obs[group.present].tolist(), obs[group.own].sum(1).tolist()) == ([1, 0], [1, 0])
    assert (terminated, truncated) == (False, True)


@only("central_critic")
def test_agents_of_every_kind_learn_together_and_equal_ones_share_a_network(script, tmp_path):
    assert final_return(script, tmp_path, "Crew", total_timesteps=2560) == 20
    groups = [learner.group.members for learner in script.latest_agent.learners]
    assert groups == [["scout_0", "scout_1"], ["pilot"], ["clerk"]]


@only("central_critic")
def test_a_crew_resumes_exactly(script, tmp_path):
    script.train(tmp_path / "whole", env_id="team_envs:Crew")
    script.train(tmp_path / "cut", env_id="team_envs:Crew", stop_at=40)
    script.resume(tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


@only("central_critic")
@pytest.mark.parametrize(
    ("env", "flags", "critic_sees"),
    [
        (team_envs.WithState, {}, [9, 0, 1]),
        (team_envs.WithState, {"value_per_agent": True}, [9, 0, 0, 1]),
        (team_envs.Pair, {}, [1, 1, 1, 0, 0, 1, 1]),
        (team_envs.WithState, {"central_critic": False}, [1, 0, 1, 0, 1]),
    ],
)
def test_an_actor_sees_its_own_observation_and_a_critic_the_state_or_all_or_its_own(script, env, flags, critic_sees):
    args = script.args(env_id=env, **flags)
    team = script.module.make_env(args)
    (learner,) = script.module.Agent(team, args).learners
    obs, _ = team.reset(seed=1)
    assert learner.actor_view(obs).tolist() == [[1, 0, 1, 0], [0, 1, 0, 1]]
    assert learner.critic_view(obs)[-1].tolist() == critic_sees


@only("central_critic")
def test_an_agent_that_left_is_credited_with_what_came_later_and_has_no_say_while_absent(script, tmp_path, monkeypatch):
    calls = spy(monkeypatch, script.module, "prepare")
    flags = {"num_envs": 1, "num_steps": 64, "total_timesteps": 64, "gamma": 0.5, "gae_lambda": 1, "norm_value": False}
    script.train_from_python(**script.flags(env_id=Signal, run_dir=tmp_path, **flags))
    (_, rollout, *_), (speaker, _) = calls[0]
    assert speaker.weight.tolist() == [2, 0] * 32
    assert speaker.target[::2].tolist() == pytest.approx(0.5 * rollout.reward.ravel()[1::2], abs=1e-6)
    assert (speaker.advantage[::2].mean(), speaker.advantage[::2].std(correction=0)) == pytest.approx((0, 1), abs=1e-5)


@pytest.mark.slow
def test_by_default_a_reward_that_comes_50_steps_late_is_waited_for(script, tmp_path):
    steps = {"mappo": 8000, "qmix": 20_000, "dqn_multiagent": 30_000}[script.name]
    flags = {"env_id": team_envs.Savers, "total_timesteps": steps, "num_envs": 16, "eval_episodes": 1, "eval_every": 0}
    assert script.train_from_python(run_dir=tmp_path, **flags).eval_return == 2


def test_the_default_discount_prefers_that_late_reward_by_far(script):
    assert script.module.Args().gamma ** 49 > 0.5


@pytest.mark.parametrize("winner", [0, 1, 2, 3])
def test_the_teams_mean_and_each_agents_return_are_logged_whoever_succeeds(script, tmp_path, winner):
    script.train(tmp_path, env_id="team_envs:Relay", env_kwargs={"winner": winner}, total_timesteps=16)
    for part in "charts", "eval":
        assert {value for _, value in metrics(tmp_path, f"{part}/success")} == {0.25}
        for number in range(4):
            assert {value for _, value in metrics(tmp_path, f"{part}/return/runner_{number}")} == {number + 1}


class OneReward(team_envs.MaskedTuples):
    def step(self, action):
        obs, rewards, *rest = super().step(action)
        return obs, sum(rewards), *rest


@only("TupleGame")
def test_an_env_of_tuples_has_returns_by_agent_only_if_it_has_rewards_by_agent(script, tmp_path):
    script.train(tmp_path / "each", env_id="team_envs:MaskedTuples")
    script.train(tmp_path / "one", env_id=f"{__name__}:OneReward")
    each = [metrics(tmp_path / "each", f"charts/return/{agent}") for agent in (0, 1)]
    sums = [(step, first + second) for (step, first), (_, second) in zip(*each, strict=True)]
    assert each[0] != each[1]
    assert sums == metrics(tmp_path / "one", "charts/episodic_return")
    assert not [tag for _, tag, _ in metrics(tmp_path / "one") if "return/" in tag]


@pytest.mark.parametrize(("ending", "leave"), [("terminations", False), ("truncations", False), ("truncations", True)])
def test_an_episode_that_ends_only_by_rllibs_key_is_refused(script, tmp_path, ending, leave):
    with pytest.raises(script.module.RunError, match="__all__"):
        script.train(tmp_path, env_id="team_envs:AllKey", env_kwargs={"ending": ending, "leave": leave})


@pytest.mark.parametrize("keywords", [{"own_flags": True}, {"ending": "terminations", "leave": True}])
def test_that_key_does_no_harm_where_the_agents_end_too(script, tmp_path, keywords):
    script.train(tmp_path, env_id="team_envs:AllKey", env_kwargs=keywords)
    assert {length for _, length in metrics(tmp_path, "charts/episodic_length")} == {5}


@only("TupleGame")
def test_foraging_resumes_exactly_though_its_episodes_depend_on_the_last(script, tmp_path, capsys):
    flags = {"env_id": "lbforaging:Foraging-5x5-9p-1f-v3", "env_kwargs": {"max_episode_steps": 3}, "eval_every": 16}
    flags |= {"total_timesteps": 64}  # with nine players, nearly every start is in the way of an old position
    whole = script.train(tmp_path / "whole", **flags)
    script.train(tmp_path / "cut", stop_at=40, **flags)
    script.resume(tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
    assert "Warning" not in capsys.readouterr().err
    ends = [checkpoint(tmp_path / name)["envs"]["eval_wrappers"] for name in ("whole", "cut")]
    assert ends[0] == ends[1] == [script.module.wrapper_state(whole.eval_env.unwrapped.game)]


@only("central_critic")
def test_more_agents_need_no_more_memory_for_an_image_state(script, tmp_path):
    peaks = []
    for size in 1, 1, 10:  # the first run also imports modules
        tracemalloc.start()
        script.train(
            tmp_path / str(len(peaks)), env_id="team_envs:WithImageState", env_kwargs={"size": size}, total_timesteps=16
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


@only("central_critic")
def test_an_epoch_has_each_members_step_once_and_each_state_once(script):
    rows = dict.fromkeys(script.module.Batch._fields, torch.arange(12))
    batch = script.module.Batch(**rows | dict.fromkeys(["state", "target"], torch.arange(4)))
    first, second = script.module.minibatches(batch, 2)
    assert sorted([*first.seen, *second.seen]) == list(range(12))
    assert sorted([*first.state, *second.state]) == list(range(4))
    assert first.state.tolist() == first.target.tolist() and len(first.state) == 2


@only("Mixer")
def test_a_window_of_steps_stays_in_its_env_and_its_episode(script):
    """Env 0 counts from 0 and terminates in its second step. Env 1 counts from 10, and is cut in its third."""
    buffer = script.module.RowReplay(8, [np.zeros(1), np.zeros(1), 0.0, np.zeros(1), 0.0], 8)
    obs = np.array([[0, 10, 1, 11, 2, 12, 3, 20]]).T
    rewards = 2.0 ** np.arange(8)
    buffer.add(obs, 0 * obs, rewards, obs + 1, np.arange(8) == 2)
    args = script.args(num_envs=2, n_step=3, gamma=0.5)
    _, _, total, next_obs, discount = script.module.n_step_rows(buffer, np.array([0, 1, 3, 4, 7]), args)
    assert total.tolist() == [1 + 4 / 2, 2 + 8 / 2 + 32 / 4, 8 + 32 / 2, 16 + 64 / 2, 128]
    assert discount.tolist() == [0, 0.125, 0.25, 0.25, 0.5]
    assert next_obs[1:, 0].tolist() == [13, 13, 4, 21]
