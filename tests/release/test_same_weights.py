"""Today's scripts learn what the released ones did, bit for bit. Both run here, so no number is stored."""

import pytest
import torch
from harness import FIXTURES, Script, assert_same_learning, checkpoint, metrics

from benchmark.checking.resuming import everything_on

RELEASED = {"a2c", "acktr", "ddpg", "dqfd", "dqn", "dqn_atari", "ppo_atari", "ppo_continuous", "ppo_discrete"}
RELEASED |= {"ppo_lstm", "rainbow_atari", "reinforce", "sac", "sac_ae", "td3"}
pytestmark = pytest.mark.slow


def assert_same_as_released(script, folder, flags):
    released = Script(FIXTURES / script.name / "script.py")
    flags = script.known(noisy_std=0.5) | flags  # a default that has been corrected since
    released.train(folder / "released", **flags)
    unflagged = script.known(orthogonal_init=False, auto_fire=False)  # others, which had no flag
    script.train(folder / "today", **flags, **unflagged)
    assert_same_learning(folder / "released", folder / "today")
    assert metrics(folder / "today", "eval/return") == metrics(folder / "released", "eval/return")

    released.train(folder / "continued", stop_at=50, **flags)
    assert checkpoint(folder / "continued")["step"] < checkpoint(folder / "released")["step"]
    script.resume(folder / "continued")
    assert_same_learning(folder / "released", folder / "continued")


@pytest.mark.only(lambda script: script.name in RELEASED)
def test_it_learns_as_released_and_continues_a_released_run(script, tmp_path):
    assert_same_as_released(script, tmp_path, everything_on(script))


@pytest.mark.only(lambda script: script.name == "reinforce")
def test_with_torchs_own_categorical_it_differs_from_the_release_only_by_rounding(script, tmp_path):
    flags = {"env_id": "CartPole-v1", "total_timesteps": 500}
    Script(FIXTURES / script.name / "script.py").train(tmp_path / "released", **flags)
    script.train(tmp_path / "today", **flags)
    assert metrics(tmp_path / "today", "charts/episodic_return") == metrics(
        tmp_path / "released", "charts/episodic_return"
    )
    torch.testing.assert_close(checkpoint(tmp_path / "today")["agent"], checkpoint(tmp_path / "released")["agent"])


@pytest.mark.only(lambda script: script.name in ("sac", "dqn_atari"))
def test_so_it_does_in_a_real_simulator(script, tmp_path):
    flags = {"env_id": "Hopper-v4", "norm_obs": True}
    if script.pixels:  # stopped in its second game, whose sticky actions come from the emulator's saved state
        flags = {"env_id": "ALE/Breakout-v5", "env_kwargs": {"max_episode_steps": 140}, "num_envs": 1, "end_e": 1.0}
    assert_same_as_released(script, tmp_path, flags | {"total_timesteps": 64})
