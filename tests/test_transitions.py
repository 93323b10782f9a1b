"""What is stored, counted and logged: the faults that make an agent learn a little worse without a crash."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from envs import Probe
from harness import assert_same_learning, checkpoint, metrics, plain, spy

only = pytest.mark.only


def state_value(script, agent, obs):
    module = script.module
    if script.has("sync_target"):
        return float(agent.values(obs[None]).max())
    inputs = module.to_torch(obs[None], agent)
    if script.has("Memory"):
        return agent.value(agent.remember(inputs, torch.zeros_like(agent.state))[0]).item()
    if script.has("collect"):
        return agent.value(inputs).item()
    inputs, action = agent.encoder(inputs) if script.pixels else inputs, module.to_torch(agent.act(obs)[None], agent)
    critics = agent.critics if hasattr(agent, "critics") else agent.critic
    return (critics[0] if isinstance(critics, torch.nn.ModuleList) else critics)(inputs, action).mean().item()


@pytest.mark.parametrize("ending", ["truncate", "terminate"])
def test_a_time_limit_is_not_a_death(script, tmp_path, ending):
    """Reward 1 for ever at gamma 0.9 is worth 10. Five such rewards are worth 4.095."""
    flags = script.known(
        gamma=0.9,
        learning_rate=0.03 if script.has("collect") else 0.01,
        q_lr=0.01,
        policy_lr=0.0,
        tau=0.5,
        encoder_tau=1,
        alpha=0,
    )
    flags |= script.known(autotune=False, norm_reward=False, norm_obs=False, log_reward=False, clip_vloss=False)
    flags |= script.known(
        target_network_frequency=8,
        train_frequency=2,
        batch_size=16 if script.pixels else 128,
        num_minibatches=1,
        margin_coef=0,
        policy_frequency=1,
    )
    flags |= script.known(v_min=0, v_max=12, n_atoms=25, noisy=False, end_e=1.0, epsilon=1.0, max_kl=0.1, momentum=0.5)
    flags |= script.known(screen_size=36 if script.has("NatureCNN") else 15, autoencoder_lr=0)
    flags |= {"total_timesteps": 2000 if script.has("collect") else 500}
    if script.has("max_kl"):
        flags["learning_rate"] = 0.5
    action = "single" if script.has("sync_target") else script.actions[0]  # a maximum over several would overestimate
    run = script.train(
        tmp_path, **script.probe(shows="nothing", pays=1, lengths=[5], ending=ending, action=action), **flags
    )
    value = state_value(script, run.parts["agent"], script.module.make_env(run.args).reset()[0])
    low, high = (9, 11) if ending == "truncate" else (2, 4.1)
    assert low < value < high


def stored_pairs(script, run, collected):
    """The step counters in every obs and next_obs that the script learns from."""
    if script.has("FrameReplay"):
        buffer = run.parts["buffer"] if "buffer" in run.parts else run.parts["replay"].own
        obs, _, _, next_obs, _ = buffer.get(np.arange(len(buffer)), 1, 0.9)
    elif script.has("ReplayBuffer"):
        obs, _, _, next_obs, _ = (column[: run.step] for column in run.parts["buffer"].columns)
    else:
        parts = [part for rollout in collected for part in (rollout if isinstance(rollout, list) else [rollout])]
        obs, next_obs = (
            np.concatenate([getattr(p, name).reshape(-1, 3) for p in parts]) for name in ("obs", "next_obs")
        )
    return [(int(a.flat[-1]), int(b.flat[-1])) for a, b in zip(obs, next_obs, strict=True)]


@only(lambda script: script.name != "ppo_atari")  # it stores no next_obs; see the next test
@pytest.mark.parametrize("reuse", [False, True])
def test_every_stored_pair_is_consecutive(script, tmp_path, monkeypatch, reuse):
    calls = spy(monkeypatch, script.module, "make_batch" if script.has("make_batch") else "update")
    flags = script.known(norm_obs=False, buffer_size=96)
    run = script.train(tmp_path, **script.probe(shows="steps", lengths=[3, 5], reuse=reuse), **flags)
    kinds = getattr(script.module, "Rollout", list)
    pairs = stored_pairs(script, run, [x for args, _ in calls for x in args if isinstance(x, kinds)])
    assert set(pairs) == {(0, 1), (1, 2), (2, 3), (3, 4), (4, 5)}
    assert {value for _, value in metrics(tmp_path, "charts/episodic_length")} == {3, 5}


@only(lambda script: script.name == "ppo_atari")
def test_next_values_belong_to_the_true_next_frames(script, tmp_path, monkeypatch):
    steps, rollouts = spy(monkeypatch, script.module.Envs, "step"), spy(monkeypatch, script.module, "collect")
    run = script.train(tmp_path, **script.probe(lengths=[3, 5], reuse=True), total_timesteps=16, learning_rate=0)
    rollout, next_obs = rollouts[0][1], torch.tensor(np.array([result[0] for _, result in steps]))
    assert rollout.obs.dtype == np.uint8 and rollout.truncated.sum() == 3
    expected = run.parts["agent"].value(next_obs.flatten(0, 1)).detach().view(8, 2)
    np.testing.assert_allclose(rollout.next_value, expected, atol=1e-6)


@only(lambda script: script.name == "reinforce")
def test_reinforce_bootstraps_from_the_last_observation(script, tmp_path, monkeypatch):
    calls = spy(monkeypatch, script.module, "reward_to_go")
    run = script.train(tmp_path, **script.probe(shows="steps", lengths=[3]), total_timesteps=1, learning_rate=0)
    assert calls[0][0][1] == pytest.approx(run.parts["agent"].value(torch.full((3,), 3.0)).item())


@only("train_frequency")
@pytest.mark.parametrize("num_envs", [1, 3, 4])
def test_the_number_of_envs_does_not_change_the_number_of_updates(script, tmp_path, monkeypatch, num_envs):
    updates = []
    monkeypatch.setattr(script.module, "update", lambda *_: updates.append(1) or {})
    flags = script.known(learning_starts=0, pretrain_updates=0, train_frequency=7, buffer_size=5000)
    run = script.train(tmp_path, **script.probe(shows="steps"), total_timesteps=1200, num_envs=num_envs, **flags)
    buffer = run.parts["buffer"] if "buffer" in run.parts else run.parts["replay"].own
    assert (len(buffer) if script.has("FrameReplay") else buffer.count) == run.step == 1200
    assert len(updates) == 171


@only("collect")
@pytest.mark.parametrize("num_envs", [1, 3, 4])
def test_steps_are_transitions_summed_over_envs(script, tmp_path, monkeypatch, num_envs):
    monkeypatch.setattr(script.module, "update", lambda *_: {})
    flags = script.known(num_steps=10, num_minibatches=1) | script.probe(shows="steps", lengths=[10])
    run = script.train(tmp_path, total_timesteps=1200, num_envs=num_envs, **flags)
    assert sum(len(env.unwrapped.actions) for env in run.parts["envs"].local) == run.step == 1200


@only("sync_target")
def test_a_target_interval_need_not_be_a_multiple_of_the_training_interval(script, tmp_path, monkeypatch):
    monkeypatch.setattr(script.module, "update", lambda *_: {})
    syncs = spy(monkeypatch, script.module, "sync_target")
    flags = script.known(target_network_frequency=501, train_frequency=10, pretrain_updates=0)
    run = script.train(tmp_path, **script.probe(shows="nothing"), total_timesteps=5100, num_envs=4, **flags)
    assert (len(syncs), run.step) == (10, 5100)


def test_intervals_fire_when_they_are_crossed(script, tmp_path):
    flags = script.known(num_steps=2, num_minibatches=1) | script.probe(lengths=[2])
    script.train(tmp_path, total_timesteps=100, num_envs=3, eval_every=25, **flags)
    expected = [30, 54, 78, 102] if script.has("collect") else [27, 51, 75, 102]
    assert [step for step, _ in metrics(tmp_path, "eval/return")] == expected


def test_episodes_that_end_together_each_get_a_row(script, tmp_path):
    script.train(tmp_path, **script.probe(lengths=[8], pays=2), num_envs=4, total_timesteps=32)
    assert metrics(tmp_path, "charts/episodic_return") == [(32, 16)] * 4
    assert metrics(tmp_path, "charts/episodic_length") == [(32, 8)] * 4


@only("episodic_life")
def test_lives_and_clipping_are_for_learning_only(script, tmp_path, monkeypatch):
    rollouts = spy(monkeypatch, script.module, "collect") if script.has("collect") else None
    flags = script.probe(lives=3, lengths=[3], pays=7, ending="terminate") | script.known(
        num_steps=3, num_minibatches=1
    )
    run = script.train(tmp_path, num_envs=1, total_timesteps=3, **flags)
    assert metrics(tmp_path, "charts/episodic_return") == metrics(tmp_path, "eval/return") == [(3, 21)]
    learned = rollouts[0][1] if rollouts else run.parts["buffer"]
    assert learned.reward.ravel().tolist() == [1, 1, 1] and learned.terminated.all()


@only(lambda script: "box" in script.actions)
def test_each_dimension_keeps_its_own_bounds(script, tmp_path):
    """Probe refuses any action outside them. Here they must also be used in full, in warm-up and after it."""
    flags = script.known(learning_starts=200, exploration_noise=1.0, train_frequency=50, buffer_size=400)
    run = script.train(
        tmp_path,
        **script.probe(action="bounds"),
        num_envs=1,
        total_timesteps=400,
        **flags | script.known(num_minibatches=1),
    )
    shares = (np.array(run.parts["envs"].local[0].unwrapped.actions) - [-1, 0, 10]) / [2, 0.5, 10]
    for phase in (shares[:200], shares[200:])[: 1 if script.name == "sac_ae" else 2]:  # whose first policy is narrow
        assert (phase.min(0) < 0.35).all() and (phase.max(0) > 0.65).all()
    if script.has("ReplayBuffer"):  # the critics, and so the targets, see each range as [-1, 1]
        np.testing.assert_allclose(run.parts["buffer"].columns[1][:400], 2 * shares - 1, atol=1e-5)


def test_neighbouring_seeds_and_evaluation_share_no_episode(script, tmp_path):
    streams = []
    for seed in (0, 1):
        run = script.train(tmp_path / str(seed), seed=seed, num_envs=4)
        streams += [env.unwrapped.seeds for env in [*run.parts["envs"].local, run.eval_env]]
    seeds = [seed for stream in streams for seed in stream if seed is not None]
    assert len(streams) == 10 and all(streams) and len(set(seeds)) == len(seeds)
    assert plain(checkpoint(tmp_path / "0")["agent"]) != plain(checkpoint(tmp_path / "1")["agent"])


def test_evaluation_checkpoints_and_workers_do_not_change_what_is_learned(script, tmp_path):
    script.train(tmp_path / "plain")
    script.train(tmp_path / "busy", eval_every=10, eval_episodes=2, checkpoint_every=30, async_envs=True)
    assert_same_learning(tmp_path / "plain", tmp_path / "busy")


@only(lambda script: not script.pixels)
@pytest.mark.parametrize("obs", ["dict", "tuple", "discrete", "matrix"])
def test_any_observation_is_flattened(script, tmp_path, obs):
    run = script.train(tmp_path, **script.probe(obs=obs), total_timesteps=32)
    size = {"dict": 7, "tuple": 4, "discrete": 4, "matrix": 6}[obs]
    assert run.parts["envs"].obs.shape == (2, size) and run.finished


@only(lambda script: script.pixels)
@pytest.mark.parametrize("obs", ["grey", "channels first", "planes", "float image"])
def test_any_image_is_accepted(script, tmp_path, obs):
    run = script.train(tmp_path, **script.probe(obs=obs), total_timesteps=32)
    frames = run.parts["envs"].obs
    assert frames.dtype == np.uint8 and frames.shape[-2:] == (36, 36) and frames.max() > 100


@only(lambda script: script.name == "dqfd")
def test_dqfd_takes_images_too(script, tmp_path):
    run = script.train(tmp_path, **script.probe(obs="image"))
    assert run.parts["replay"].demos.frames.dtype == np.uint8 and run.parts["envs"].obs.shape == (2, 4, 36, 36)


def test_every_shape_of_action_arrives_as_the_env_declared_it(script, tmp_path):
    kinds = {"box": ["matrix", "scalar"], "discrete": ["shifted"], "multi": ["multi"]}
    unbounded = ["unbounded"] * script.has("Gaussian")
    for action in [kind for family in script.actions for kind in kinds[family]] + unbounded:
        script.train(tmp_path / action, **script.probe(action=action), total_timesteps=32)
        assert {taken.shape for env in Probe.made for taken in env.actions} == {Probe.made[0].action_space.shape}


def test_an_endless_env_does_not_hang(script, tmp_path):
    flags = script.known(max_episode_steps=10) | script.probe(ending="never", pays=1)
    script.train(tmp_path, eval_max_steps=50, **flags)
    assert metrics(tmp_path, "eval/return")[-1][1] == 50


@only(lambda script: script.name == "a2c")  # the block is the same in all
def test_an_endless_episode_does_not_fill_the_memory(script):
    recorder = script.module.Recorder(
        script.parse(**script.probe(ending="never", shows="nothing", action="discrete"))[0], 0
    )
    recorder.restart()
    for _ in range(30_100):
        recorder.advance(np.zeros(1, int))
    assert len(recorder.actions) == 30_000
    assert recorder.replay([recorder.record()])[1:] == (True, False)  # a fresh episode, and not the recorded one


@only("make_atari_env")
@pytest.mark.parametrize(("env_id", "sticky"), [("PongNoFrameskip-v4", 0), ("ALE/Pong-v5", 0.25)])
def test_atari_advances_four_frames_and_keeps_its_sticky_actions(script, env_id, sticky):
    env = script.module.make_env(script.module.Args(env_id=env_id))
    obs, info = env.reset(seed=0)
    assert obs.shape == (4, 84, 84) and obs.dtype == np.uint8
    assert 1 + 4 <= info["episode_frame_number"] <= 30 + 4  # the no-ops, then FIRE
    assert env.step(0)[4]["episode_frame_number"] - info["episode_frame_number"] == 4
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == sticky


@only("Rendered")
def test_an_env_without_images_is_rendered_and_its_actions_repeated(script):
    env = script.module.make_env(script.module.Args(env_id="Pendulum-v1", screen_size=32))
    reference = gym.make("Pendulum-v1")
    obs, _ = env.reset(seed=3)
    reference.reset(seed=3)
    next_obs, reward, *_ = env.step(np.float32([1]))
    assert obs.shape == (3, 3, 32, 32) and (next_obs[-1] != obs[-1]).any()
    assert reward == pytest.approx(sum(reference.step(np.float32([1]))[1] for _ in range(4)))
