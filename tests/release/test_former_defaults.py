"""A run that began under a default which has changed since goes on with it, however it is continued."""

import json

import pytest
from harness import FIXTURES, Script, assert_same_learning

from benchmark.sweeping.check import check_jobs
from benchmark.sweeping.job import Job, SweepError

CHANGED = {
    "apex_dqn": ("buffer_size", 200_000),
    "dqn": ("buffer_size", 10_000),
    "rainbow_atari": ("noisy_std", 0.5),
}
pytestmark = [pytest.mark.slow, pytest.mark.only(lambda script: script.name in CHANGED)]


def train_with_default(script, folder, **flags):
    """As a Python program does that never names the changed flag."""
    name, _ = CHANGED[script.name]
    return script.train(folder, **{name: getattr(script.module.Args, name)}, **flags)


def test_a_python_program_continues_its_released_run(script, tmp_path, capsys):
    name, former = CHANGED[script.name]
    released = Script(FIXTURES / script.name / "script.py")
    train_with_default(released, tmp_path / "whole")
    train_with_default(released, tmp_path / "continued", stop_at=50)
    train_with_default(script, tmp_path / "continued")
    assert_same_learning(tmp_path / "whole", tmp_path / "continued")
    assert json.loads((tmp_path / "continued" / "config.json").read_text())["args"][name] == former
    assert f"keeps --{name.replace('_', '-')} {former}" in capsys.readouterr().err


def test_any_other_change_of_that_flag_is_refused(script, tmp_path):
    name, former = CHANGED[script.name]
    script.train(tmp_path / "former", stop_at=50, **{name: former})
    with pytest.raises(script.module.RunError, match="cannot become"):
        script.train(tmp_path / "former", **{name: 2 * former})
    script.train(tmp_path / "other", stop_at=50, **{name: 2 * former})
    with pytest.raises(script.module.RunError, match="cannot become"):
        train_with_default(script, tmp_path / "other")


def test_a_sweep_goes_on_unless_its_file_changes_the_flag(script, tmp_path):
    name, former = CHANGED[script.name]
    released = Script(FIXTURES / script.name / "script.py").module
    released.write_config(tmp_path, released.Args(), released.Options())

    def job(flags):
        return Job("old", released.Args.env_id, 1, script.path, flags, tmp_path)

    assert tmp_path in check_jobs([job({})])
    flag = name.replace("_", "-")
    with pytest.raises(SweepError, match=f"holds a run with {former}"):
        check_jobs([job({flag: [f"--{flag}={getattr(script.module.Args, name)}"]})])
