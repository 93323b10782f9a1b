"""What is particular to each of the scripts that add one idea to a policy gradient, or do without one."""

import json

import numpy as np
import pytest
import torch
from harness import assert_same_run, checkpoint, metrics, plain, refused, spy

from benchmark.policies import play

only = pytest.mark.only


@only("perturbed")
def test_each_policy_is_scored_on_one_whole_episode(script, tmp_path, monkeypatch):
    calls = spy(monkeypatch, script.module, "score_population")
    script.train(tmp_path, **script.probe(lengths=[3, 5], pays=3), survival_bonus=1)
    assert {tuple(sorted(scores)) for _, scores in calls} == {(6, 10)}
    assert "must be even" in refused(script, tmp_path / "odd", num_envs=3)


@only("imitation_reward")
def test_the_envs_reward_is_logged_and_never_learned_from(script, tmp_path):
    for pays in (1, -5):
        script.train(tmp_path / str(pays), **script.probe(pays=pays))
    assert plain(checkpoint(tmp_path / "1")["agent"]) == plain(checkpoint(tmp_path / "-5")["agent"])
    assert {value for _, value in metrics(tmp_path / "-5", "charts/episodic_return")} == {-35}


@only("imitation_reward")
def test_a_time_limit_and_a_death_reach_the_advantage(script, tmp_path, monkeypatch):
    calls = spy(monkeypatch, script.module, "gae")
    script.train(tmp_path, **script.probe(ending="either", lengths=[2]))
    rollouts = [inputs[0] for inputs, _ in calls]
    assert all((rollout.terminated ^ rollout.truncated)[1::2].all() for rollout in rollouts)
    assert any(rollout.terminated.any() for rollout in rollouts)
    assert any(rollout.truncated.any() for rollout in rollouts)


@only("surprise")
def test_the_bonus_is_learned_from_and_never_logged(script, tmp_path, monkeypatch):
    bonuses = spy(monkeypatch, script.module, "surprise")
    rollouts = spy(monkeypatch, script.module, "collect")
    script.train(tmp_path, **script.probe(pays=2), bonus_coef=0.5, norm_reward=False)
    np.testing.assert_allclose(rollouts[-1][1].reward, 2 + 0.5 * bonuses[-1][1], rtol=1e-6)
    assert {value for _, value in metrics(tmp_path, "charts/episodic_return")} == {14}


@only("make_lessons")
def test_only_good_episodes_are_imitated_in_the_policys_own_units(script, tmp_path):
    agent, _, args = script.agent(**script.probe(action="bounds"), gamma=0.5)
    actions = np.array([[-1, 0.25, 20], [1, 0, 15]])
    episodes = [script.module.Episode(np.full((3, 3), pay), actions, np.full(2, pay), None) for pay in (4, 2, 3)]
    lessons = script.module.make_lessons(agent, episodes, 8, args)
    assert lessons.returns.tolist() == [6, 4, 4.5, 3]
    assert lessons.action.tolist() == [[-1, 0, 1], [1, -1, 0]] * 2
    assert "No episode of --dataset" in refused(script, tmp_path, reference_score=1000)


@only("make_lessons")
@pytest.mark.parametrize(("reference", "reminders"), [(14, 3), (9, 0)])
def test_reminders_come_only_while_returns_are_low(script, tmp_path, monkeypatch, reference, reminders):
    calls = spy(monkeypatch, script.module, "imitate")
    script.train(tmp_path, **script.probe(pays=1), reference_score=reference, keep_above=0, remind_below=0.6)
    assert len(calls) == 6 + reminders


@only("make_lessons")
def test_with_no_learning_rate_playing_leaves_the_cloned_policy_alone(script, tmp_path):
    for steps in (1, 96):
        script.train(tmp_path / str(steps), learning_rate=0, total_timesteps=steps, reminder_updates=0)
    assert plain(checkpoint(tmp_path / "1")["agent"]) == plain(checkpoint(tmp_path / "96")["agent"])


@only("blend")
def test_noise_is_never_logged_and_the_estimate_takes_it_out_of_the_targets(script, tmp_path):
    flags = {"reward_noise": 5, "total_timesteps": 3000, "num_envs": 16, "norm_reward": False}
    script.train(tmp_path, **script.probe(pays=1, shows="nothing"), **flags)
    assert {value for _, value in metrics(tmp_path, "charts/episodic_return")} == {7}
    blended, sampled = (metrics(tmp_path, f"losses/{name}target_variance")[-1][1] for name in ("", "sampled_"))
    assert blended < sampled / 10


@only("span_returns")
def test_a_code_holds_for_its_span_and_a_span_ends_with_its_episode(script, tmp_path, monkeypatch):
    calls = spy(monkeypatch, script.module, "make_batches")
    script.train(tmp_path, **script.probe(lengths=[4]), span=3, num_codes=50)
    for (_, rollout, _), (spans, _) in calls:
        assert rollout.begins[:, 0].nonzero()[0].tolist() == [0, 3, 4, 7]
        assert not np.diff(rollout.code[..., 0], axis=0)[~rollout.begins[1:]].any()
        assert len(spans.obs) == 8


@only("JointGaussian")
def test_padding_changes_neither_the_action_nor_the_value(script):
    agent, env, _ = script.agent(env_id="Arm", env_kwargs={"links": [3]})
    longer, longer_env, _ = script.agent(env_id="Arm", env_kwargs={"links": [3], "rows": 8})
    longer.load_state_dict(agent.state_dict())
    obs, _ = env.reset(seed=0)
    padded, _ = longer_env.reset(seed=0)
    padded[8 + 3 * 5 : 8 + 8 * 5] = 9
    assert agent.act(obs)[:3].all()
    np.testing.assert_allclose(longer.act(padded), [*agent.act(obs), 0, 0, 0], atol=1e-7)
    torch.testing.assert_close(longer.value(torch.tensor(padded)), agent.value(torch.tensor(obs)))


@only("JointGaussian")
def test_the_arm_moves_as_worked_out_by_hand(script):
    arm = script.module.Arm(links=[2], rows=2)
    arm.reset(seed=0)
    arm.lengths = np.array([0.75, 0.25])
    arm.angles = np.array([np.pi / 2 - 0.3, -np.pi / 2 + 0.15])
    arm.target = 0.55 + 0.35j
    obs, reward, *_ = arm.step(np.array([1, -0.5]))  # now straight up, and then to the right
    np.testing.assert_allclose(obs["links"], [[0.75, 0, 1, 0.25, 0.75], [0.25, 1, 0, 0.25, 0]], atol=1e-6)
    assert reward == pytest.approx(-0.5)


@only("JointGaussian")
def test_a_longer_arm_is_played_and_recorded_and_an_impossible_one_refused(script, tmp_path, capsys):
    script.train(tmp_path / "trained", env_id="Arm")
    argv = [str(tmp_path / "trained"), "--episodes=1", f"--video={tmp_path / 'arm.gif'}"]
    assert play.main([*argv, '--env-kwargs={"links": [7], "rows": 7}']) == 0
    assert "eval/success" in json.loads(capsys.readouterr().out.splitlines()[-1])
    assert "from 1 to 5 links" in refused(script, tmp_path, env_id="Arm", env_kwargs={"links": [7]})
    assert "needs a Dict" in refused(script, tmp_path, env_id="Pendulum-v1", env_kwargs={})


@only("autoencoder_updates")
def test_the_autoencoder_can_train_alone_before_control_and_be_stopped_there(script, tmp_path, monkeypatch):
    alone = spy(monkeypatch, script.module, "update_autoencoder")
    script.train(tmp_path / "whole", autoencoder_updates=5, conv_channels=4)
    assert [len(inputs[2]) > 0 for inputs, _ in alone] == [True] * 5
    script.train(tmp_path / "cut", stop_at=16, autoencoder_updates=5, conv_channels=4)
    before = plain(checkpoint(tmp_path / "cut")["agent"])
    script.train(tmp_path / "cut", stop_at=16, autoencoder_updates=5, conv_channels=4)
    after = plain(checkpoint(tmp_path / "cut")["agent"])
    changed = {name.split(".")[0] for name in before if before[name] != after[name]}
    assert changed == {"encoder", "target_encoder", "decoder"}
    script.resume(tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
    assert "--learning-starts" in refused(script, tmp_path, autoencoder_updates=5, learning_starts=0)
