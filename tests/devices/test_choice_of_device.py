"""What --device auto chooses where torch reports a GPU. None is here, so choosing it is an error."""

import pytest
import torch
from harness import BY_NAME, refused


@pytest.mark.parametrize(
    ("name", "hidden_size", "takes_gpu"),
    [
        ("ppo_continuous", 64, False),
        ("ppo_continuous", 256, True),
        ("dqn_atari", 8, True),
        ("ppo_distributed", 8, True),
    ],
)
def test_auto_takes_a_gpu_only_for_a_network_that_gains_by_it(tmp_path, monkeypatch, name, hidden_size, takes_gpu):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    script = BY_NAME[name]
    if takes_gpu:
        assert "--device cuda is not available" in refused(script, tmp_path, device="auto", hidden_size=hidden_size)
    else:
        with script.module.Run(*script.parse(run_dir=tmp_path, device="auto", hidden_size=hidden_size)) as run:
            assert run.device == "cpu"


@pytest.mark.once
def test_a_run_asks_cudnn_for_repeatable_kernels(script, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    script.train(tmp_path, total_timesteps=2)
    assert torch.backends.cudnn.deterministic
