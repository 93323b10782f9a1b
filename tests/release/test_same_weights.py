"""Today's scripts learn what the released ones did, bit for bit. Both run here, so no number is stored."""

import pytest
from harness import RELEASED, Script, assert_same_learning, checkpoint, metrics

from benchmark.checking.resuming import everything_on

pytestmark = pytest.mark.slow


def assert_same_as_released(script, folder, flags):
    released = Script(RELEASED / script.name / "script.py")
    released.train(folder / "released", **flags)
    script.train(folder / "today", **flags, **script.as_released)
    assert_same_learning(folder / "released", folder / "today")
    assert metrics(folder / "today") == metrics(folder / "released")

    released.train(folder / "resumed", stop_at=50, **flags)
    assert checkpoint(folder / "resumed")["step"] < checkpoint(folder / "released")["step"]
    script.resume(folder / "resumed")
    assert_same_learning(folder / "released", folder / "resumed")


@pytest.mark.only(lambda script: (RELEASED / script.name).exists())
def test_it_learns_as_released_and_resumes_a_released_run(script, tmp_path):
    assert_same_as_released(script, tmp_path, everything_on(script))


@pytest.mark.only(lambda script: script.name in ("sac", "dqn_atari"))
def test_so_it_does_in_a_real_simulator(script, tmp_path):
    flags = {"env_id": "Hopper-v4", "norm_obs": True}
    if script.pixels:  # stopped in its second game, whose sticky actions come from the emulator's saved state
        flags = {"env_id": "ALE/Breakout-v5", "env_kwargs": {"max_episode_steps": 140}, "num_envs": 1, "end_e": 1.0}
    assert_same_as_released(script, tmp_path, flags | {"total_timesteps": 64})
