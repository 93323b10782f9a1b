"""Every global generator is seeded, saved and given back."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import assert_same_run, metrics

pytestmark = pytest.mark.once


def draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def test_a_copy_that_draws_from_numpy_or_python_resumes_exactly(script, tmp_path, monkeypatch):
    def explore(agent, obs):
        return np.random.uniform(-1, 1, (len(obs), agent.action_size)) * random.random()

    monkeypatch.setattr(script.module.Agent, "explore", explore)
    script.train(tmp_path / "whole")
    script.train(tmp_path / "cut", stop_at=40)
    seed_all(5)
    script.resume(tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def test_the_caller_gets_its_generators_back_however_the_run_ends(script, tmp_path):
    finished = script.parse(run_dir=tmp_path / "finished")
    diverged = script.parse(run_dir=tmp_path / "diverged", **script.probe(fault=["reward", 5]))
    refused = script.parse(run_dir=tmp_path / "refused", env_id="NoSuchEnv-v0")
    seed_all(5)
    expected = [draws() for _ in range(3)]
    seed_all(5)
    script.module.train(*finished)
    after = [draws()]
    for settings in diverged, refused:
        with pytest.raises(script.module.RunError):
            script.module.train(*settings)
        after.append(draws())
    assert after == expected


def test_another_devices_generator_is_saved_too(script, monkeypatch):
    generator = torch.Generator()
    backend = SimpleNamespace(
        get_rng_state=lambda device: generator.get_state(),
        set_rng_state=lambda state, device: generator.set_state(state),
    )
    monkeypatch.setattr(torch, "get_device_module", lambda device: backend)
    saved = script.module.random_state("cuda:1")
    noise = torch.rand(3, generator=generator)
    script.module.set_random_state(saved, "cuda:1")
    assert torch.equal(torch.rand(3, generator=generator), noise)


def test_workers_that_draw_from_numpy_play_different_episodes_and_resume_exactly(script, tmp_path):
    flags = {"env_id": "quirks:GlobalDice", "async_envs": True}
    script.train(tmp_path / "whole", **flags)
    returns = [value for _, value in metrics(tmp_path / "whole", "charts/episodic_return")]
    assert len(set(returns)) == len(returns) == 24
    script.train(tmp_path / "cut", stop_at=42, **flags)
    script.resume(tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
