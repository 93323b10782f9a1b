"""What PQN, TD7, HER and IQL have beyond the shared tests and the worked equations."""

import math
import warnings

import numpy as np
import pytest
import torch
from harness import checkpoint, plain, spy

from benchmark.checking.envs.goals import Reach
from benchmark.checking.learning import smoke_run

only = pytest.mark.only


@only("GridLayer")
def test_a_grid_is_convolved_cell_by_cell_and_a_vector_is_not(script):
    agent, env, _ = script.agent(**script.probe(obs="planes"))
    grid = np.zeros((10, 10, 4), bool)
    grid[0, 9, 2] = True
    empty, marked = agent.q[0](torch.tensor(np.stack([0 * grid.ravel(), grid.ravel()])).float())
    assert (marked != empty).view(8, 8, 16).any(2).nonzero().tolist() == [[0, 7]]
    assert env.action_space.contains(agent.act(env.reset()[0]))
    assert not isinstance(script.agent(**script.probe(obs="matrix"))[0].q[0], script.module.GridLayer)


def play(assessment, *returns):
    for value in returns:
        assessment.watch(np.array([True]), np.array([value]), np.array([True]))
    return assessment.verdict()


@only("Assessment")
def test_a_policy_is_judged_by_its_worst_episode(script):
    assessment = script.module.Assessment(script.args(assessment_episodes=3))
    assert (play(assessment), play(assessment, -100)) == ("open", "better")
    assessment.close()
    assert play(assessment, -101) == "worse"
    assessment.close()
    assessment.lengthen()
    assert assessment.best == -110
    assert (play(assessment, 50, -105), play(assessment, 60)) == ("open", "better")
    assessment.close()
    assert (assessment.best, play(assessment, 500, -106)) == (-105, "worse")


@only("Assessment")
def test_an_episode_that_another_policy_began_is_not_scored(script):
    assessment = script.module.Assessment(script.args(num_envs=2))
    assessment.watch(np.array([True, True]), np.array([1.0, 2]), np.array([True, False]))
    assessment.close()
    assessment.watch(np.array([True, False]), np.array([5.0, 2]), np.array([True, True]))
    assert assessment.scores == [5]


@only("Assessment")
def test_updates_wait_for_the_episode_and_the_kept_policy_is_the_one_that_played_it(script, tmp_path):
    made = []
    flags = script.probe(lengths=[10], pays=1) | {"num_envs": 1, "learning_starts": 0, "train_frequency": 1}
    flags["assessment_starts"] = 1000
    with script.watching(lambda run: made.append(run.parts["updates"]["made"])):
        run = script.train(tmp_path / "long", total_timesteps=25, **flags)
    assert made == [0] * 9 + [10] * 10 + [20] * 6
    earlier = script.train(tmp_path / "short", total_timesteps=15, **flags).parts["agent"]
    agent = run.parts["agent"]
    assert plain(agent.kept.state_dict()) == plain(earlier.online.state_dict()) != plain(agent.online.state_dict())
    obs = np.float32([1, 2, 3])
    assert (agent.act(obs) == earlier.to_env(earlier.explore(obs, 0))).all()


@only("Assessment")
def test_an_endless_episode_does_not_hold_up_learning(script, tmp_path):
    run = script.train(tmp_path, **script.probe(ending="never"), max_assessment_steps=32, eval_max_steps=5)
    assert run.parts["updates"]["made"] == 16 and not run.parts["agent"].has_kept


@only("Assessment")
def test_many_envs_do_not_cut_an_assessment_short(script, tmp_path):
    flags = {"num_envs": 8, "learning_starts": 0, "max_assessment_steps": 10}
    assert script.train(tmp_path, **script.probe(lengths=[9]), **flags).parts["agent"].has_kept


@only("Assessment")
def test_a_stop_among_an_episodes_updates_loses_none(script, tmp_path):
    flags = script.probe(lengths=[150]) | {"num_envs": 1, "learning_starts": 0, "train_frequency": 1}
    script.train(tmp_path / "whole", total_timesteps=155, **flags)
    script.train(tmp_path / "cut", total_timesteps=155, stop_at=150, **flags)
    assert checkpoint(tmp_path / "cut")["updates"] == {"made": 100, "due": 150}
    script.resume(tmp_path / "cut")
    assert plain(checkpoint(tmp_path / "cut")["agent"]) == plain(checkpoint(tmp_path / "whole")["agent"])


@only("sync_targets")
def test_each_encoder_moves_one_place_down_and_the_range_follows_the_targets(script, tmp_path, monkeypatch):
    targets = spy(monkeypatch, script.module, "clipped_td_target")
    agent = script.train(tmp_path, policy_checkpoints=False, target_network_frequency=7).parts["agent"]
    for count, seen in {14: agent.value_range, 20: agent.seen_range}.items():
        assert seen.tolist() == list(torch.cat([target for _, target in targets[:count]]).aminmax())
    learning, fixed = plain(agent.encoder.state_dict()), plain(agent.online.encoder.state_dict())
    script.module.sync_targets(agent)
    assert plain(agent.target.encoder.state_dict()) == fixed != learning == plain(agent.online.encoder.state_dict())


@only("Goals")
@pytest.mark.parametrize("ends", [False, True])
def test_a_new_goal_was_achieved_later_in_the_same_episode(script, tmp_path, ends):
    """The ring has wrapped around, and the last episodes are unfinished."""
    flags = {"env_id": Reach, "env_kwargs": {"ends": ends}, "num_envs": 3, "buffer_size": 80, "batch_size": 2000}
    runs = []
    with script.watching(runs.append):
        script.train_from_python(**flags, run_dir=tmp_path, total_timesteps=132, eval_episodes=1)
    agent, buffer, goals = (
        runs[0].parts["agent"],
        runs[0].parts["buffer"],
        script.module.Goals(runs[0].eval_env, runs[0].args),
    )
    batch = script.module.sample_batch(agent, buffer, goals, runs[0].rng, runs[0].args)
    places = {}  # by the point that a step led to
    for step in range(44 - 27, 44):
        for env in range(3):
            next_obs = buffer.get(np.array([step]), np.array([env]))[3][0]
            places[next_obs[:4].tobytes()] = step, env, next_obs[4:8].tobytes()
    gaps = []
    for next_obs in batch.next_obs.numpy():
        step, env, own_goal = places[next_obs[:4].tobytes()]
        if next_obs[4:8].tobytes() != own_goal:
            later, same_env, same_goal = places[next_obs[4:8].tobytes()]
            assert (same_env, same_goal) == (env, own_goal)
            gaps.append(later - step)
    assert len(gaps) / 2000 == pytest.approx(0.8, abs=0.03) and set(gaps) == set(range(10))
    arrived = (batch.next_obs[:, :4] - batch.next_obs[:, 4:8]).norm(dim=1) < 0.3
    assert torch.equal(batch.reward, arrived.float() - 1) and torch.equal(batch.terminated.bool(), arrived & ends)
    assert torch.equal(batch.obs[:, 4:8], batch.next_obs[:, 4:8])


@only("expectile")
def test_a_data_set_of_dicts_is_flattened_as_the_env_is(script, tmp_path):
    from minari import create_dataset_from_buffers
    from minari.data_collector import EpisodeBuffer

    points = np.arange(24, dtype="f").reshape(3, 2, 4)
    obs = dict(zip(["observation", "achieved_goal", "desired_goal"], points, strict=True))
    steps = {"actions": np.zeros((1, 4), "f"), "rewards": [1.0], "terminations": [False], "truncations": [True]}
    spaces = {"observation_space": Reach.observation_space, "action_space": Reach.action_space}
    with warnings.catch_warnings(action="ignore"):  # about the description that it lacks
        create_dataset_from_buffers("dicts-v0", [EpisodeBuffer(observations=obs, **steps)], **spaces)
    args = script.args(env_id=Reach, dataset="dicts-v0")
    (episode,) = script.module.Demonstrations(script.module.make_env(args), args).episodes
    assert episode.obs[:, ::4].tolist() == [[8, 16, 0], [12, 20, 4]]


@only("expectile")
def test_offline_data_keeps_its_order_and_its_actions_are_mapped_back(script):
    agent, _, args = script.agent(**script.probe(action="bounds"), norm_reward=True)
    lows, highs = [-1, 0, 10], [1, 0.5, 20]
    episodes = [
        script.module.Episode(np.array([[0], [1], [2]]), np.array([lows, highs]), np.array([1, 2]), np.array([0, 0])),
        script.module.Episode(np.array([[7], [8]]), np.array([lows]), np.array([-1]), np.array([1])),
    ]
    columns = [column.tolist() for column in script.module.make_transitions(agent, episodes, args)]
    assert columns == [[[0], [1], [7]], [[-1] * 3, [1] * 3, [-1] * 3], [250, 500, -250], [[1], [2], [8]], [0, 0, 1]]
    agent.log_std.data = torch.tensor([0.0, -1, 9])
    obs, action = torch.randn(2, 5, 3)
    normal = torch.distributions.Normal(agent.actor(obs), torch.tensor([0.0, -1, 2]).exp())
    torch.testing.assert_close(agent.log_prob(obs, action), normal.log_prob(action).sum(1))


@only("expectile")
def test_several_data_sets_are_joined_and_the_actors_rate_follows_a_cosine(script, tmp_path, monkeypatch):
    rates = spy(monkeypatch, script.module.Minimizer, "set_learning_rate")
    made = spy(monkeypatch, script.module, "make_transitions")
    names = [script.flags(**script.probe(lengths=[length]))["dataset"] for length in (3, 5)]
    script.train(tmp_path, dataset=", ".join(names), total_timesteps=4, learning_rate=0.04)
    assert len(made[0][1][0]) == (3 + 5) * script.row.demonstrations
    half = 0.02 * math.sqrt(0.5)
    assert [args[1] for args, _ in rates] == pytest.approx([0.04, 0.02 + half, 0.02, 0.02 - half])


@only("expectile")
def test_cloning_fails_on_data_of_mixed_quality(script, tmp_path):
    assert max(value for _, value in smoke_run(script, tmp_path, beta=0)) < script.row.threshold
