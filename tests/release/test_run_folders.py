"""The kept run folders of format 1 open, whole."""

import dataclasses
import json
import math
import shutil

import pytest
from harness import (
    BY_NAME,
    FIXTURES,
    RELEASED,
    Script,
    assert_same_learning,
    checkpoint,
    metrics,
)

from benchmark.policies import play
from benchmark.reporting import groups as report_groups
from benchmark.reporting import read as report_read


@pytest.mark.slow
@pytest.mark.parametrize("fixtures", [FIXTURES, RELEASED], ids=["first", "974720c"])
def test_a_run_folder_of_format_1_resumes_and_plays(script, fixtures, tmp_path, monkeypatch, capsys):
    if fixtures == RELEASED and not (RELEASED / script.name).exists():
        pytest.skip("the script is newer than that release")
    others = set(BY_NAME) - {script.name}
    shutil.copytree(fixtures, tmp_path, dirs_exist_ok=True, ignore=lambda *_: others)  # data sets and teachers too
    monkeypatch.chdir(tmp_path)
    folder, before = tmp_path / script.name, metrics(tmp_path / script.name)
    assert checkpoint(folder)["step"] < 96
    assert play.main([script.name, "--best", "--episodes=1", "--trust"]) == 0
    assert math.isfinite(json.loads(capsys.readouterr().out.splitlines()[-1])["mean"])
    script.resume(folder)
    assert checkpoint(folder)["step"] >= 96 and metrics(folder)[: len(before)] == before
    assert play.main([script.name, "--episodes=1"]) == 0 and "A fresh one starts" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.no_env
@pytest.mark.only("group_advantages")
def test_a_language_models_run_folder_of_format_1_resumes(script, tmp_path, monkeypatch):
    for name in (script.name, "tiny-llama"):
        shutil.copytree(FIXTURES / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    folder, before = tmp_path / script.name, metrics(tmp_path / script.name)
    script.resume(folder)
    assert before[-1][0] < checkpoint(folder)["step"] == 96 and metrics(folder)[: len(before)] == before


@pytest.mark.slow
@pytest.mark.only(lambda script: script.name in ("dqn_atari", "ppo_continuous"))
def test_a_program_that_names_no_newer_flag_resumes_its_released_run_as_it_began(script, tmp_path):
    released = Script(RELEASED / script.name / "script.py")
    released.train(tmp_path / "whole")
    released.train(tmp_path / "resumed", stop_at=50)
    script.train_from_python(**script.flags(run_dir=tmp_path / "resumed"))
    assert_same_learning(tmp_path / "whole", tmp_path / "resumed")


@pytest.mark.slow
@pytest.mark.no_env
def test_a_report_averages_a_seed_of_format_1_with_a_new_one(script, tmp_path):
    shutil.copytree(FIXTURES / script.name, tmp_path / "old")
    shutil.copytree(FIXTURES / script.name, tmp_path / "new")
    config = json.loads((tmp_path / "new" / "config.json").read_text())
    args, _ = script.settings({"run_dir": tmp_path / "new", "seed": 2})
    flags = script.module.json_flags(args) | (script.known(orthogonal_init=False) if script.pixels else {})
    (tmp_path / "new" / "config.json").write_text(json.dumps(config | {"args": flags}))
    old, new = (report_read.read_plainrl(tmp_path / name, "evaluation") for name in ("old", "new"))
    assert [group.runs for group in report_groups.make_groups([old, new], [])] == [[old, new]]


@pytest.mark.slow
@pytest.mark.only(lambda script: script.name == "dqn_atari")
@pytest.mark.parametrize(("scale_pixels", "alike"), [(True, False), (False, True)])
def test_a_report_tells_an_old_seed_from_a_new_one_only_if_their_first_weights_differ(
    script, tmp_path, scale_pixels, alike
):
    config = json.loads((FIXTURES / script.name / "config.json").read_text())
    config["args"]["scale_pixels"] = scale_pixels
    settings = []
    for name, added in ("old", {}), ("new", {"orthogonal_init": True}):
        shutil.copytree(FIXTURES / script.name, tmp_path / name)
        (tmp_path / name / "config.json").write_text(json.dumps(config | {"args": config["args"] | added}))
        settings.append(report_read.read_plainrl(tmp_path / name, "evaluation").settings)
    assert (settings[0] == settings[1]) == alike


@pytest.mark.only(lambda script: script.name == "dqfd")
@pytest.mark.parametrize(
    ("env_id", "alike"),
    [
        ("BreakoutNoFrameskip-v4", False),
        ("ALE/Breakout-v5", False),
        ("Breakout-v4", False),
        ("ale_py:ALE/Breakout", False),
        ("CartPole-v1", True),
    ],
)
def test_a_report_tells_an_old_seed_from_one_with_auto_fire_only_on_atari(script, tmp_path, env_id, alike):
    config = json.loads((FIXTURES / script.name / "config.json").read_text())
    config["args"]["env_id"] = env_id
    settings = []
    for name, added in ("old", {}), ("new", {"auto_fire": True}):
        shutil.copytree(FIXTURES / script.name, tmp_path / name)
        (tmp_path / name / "config.json").write_text(json.dumps(config | {"args": config["args"] | added}))
        settings.append(report_read.read_plainrl(tmp_path / name, "evaluation").settings)
    assert (settings[0] == settings[1]) == alike


@pytest.mark.slow
def test_the_flags_of_format_1_are_all_still_there(script):
    config = json.loads((FIXTURES / script.name / "config.json").read_text())
    for group, saved in (script.module.Args, config["args"]), (script.module.Options, config["options"]):
        assert saved.keys() <= {field.name for field in dataclasses.fields(group)}
