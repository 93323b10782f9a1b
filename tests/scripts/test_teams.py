"""Teams as they come: masks, unequal agents and wrappers in every multi-agent script, and who sees what."""

import numpy as np
import pytest
import team_envs
import torch
from harness import assert_same_run, metrics, plain, refused, spy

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
    flags |= {"eval_episodes": 0}  # evaluation has a wrapper of its own, which starts afresh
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
        ("turns", "games of turns are not supported."),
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
    ("env", "central", "critic_sees"),
    [
        (team_envs.WithState, True, [9, 0]),
        (team_envs.Pair, True, [1, 1, 1, 0, 0, 1]),
        (team_envs.WithState, False, [1, 0, 1]),
    ],
)
def test_an_actor_sees_its_own_observation_and_a_critic_the_state_or_all_or_its_own(script, env, central, critic_sees):
    args = script.args(env_id=env, central_critic=central)
    team = script.module.make_env(args)
    (learner,) = script.module.Agent(team, args).learners
    obs, _ = team.reset(seed=1)
    assert learner.actor_view(obs).tolist() == [[1, 0, 1, 0], [0, 1, 0, 1]]
    assert learner.critic_view(obs)[1].tolist() == [*critic_sees, 0, 1]


@only("central_critic")
def test_an_agent_that_left_is_credited_with_what_came_later_and_has_no_say_while_absent(script, tmp_path, monkeypatch):
    calls = spy(monkeypatch, script.module, "prepare")
    flags = {"num_envs": 1, "num_steps": 64, "total_timesteps": 64, "gamma": 0.5, "gae_lambda": 1, "norm_value": False}
    script.train_from_python(**script.flags(env_id=Signal, run_dir=tmp_path, **flags))
    (_, rollout, *_), (speaker, _) = calls[0]
    assert speaker.weight.tolist() == [2, 0] * 32
    assert speaker.target[::2].tolist() == pytest.approx(0.5 * rollout.reward.ravel()[1::2], abs=1e-6)
    assert (speaker.advantage[::2].mean(), speaker.advantage[::2].std(correction=0)) == pytest.approx((0, 1), abs=1e-5)
