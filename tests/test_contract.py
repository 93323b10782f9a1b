"""What every script promises: its names, its files, and that it needs nothing beside it."""

import ast
import dataclasses
import json
import math
import os
import re
import shutil
import subprocess
import sys
import threading
import tomllib
from importlib.metadata import packages_distributions
from unittest import mock

import pytest
import torch
from harness import BY_NAME, FIXTURES, OURS, ROOT, assert_same_learning, checkpoint, flag_names, metrics, to_argv
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmark import blocks, play, report_groups, report_read

DISTRIBUTIONS = packages_distributions()


def test_every_script_has_a_row_in_the_table():
    assert {path.stem for path in (ROOT / "algos").glob("[a-z]*.py")} == set(BY_NAME)


@pytest.mark.slow
def test_a_renamed_copy_trains_alone_in_an_empty_folder(script, tmp_path):
    shutil.copy(script.path, tmp_path / "mine.py")
    env_id = "Pendulum-v1" if "box" in script.actions else "ALE/Pong-v5" if script.pixels else "CartPole-v1"
    flags = {
        "env_id": env_id,
        "env_kwargs": {"max_episode_steps": 80 if "ALE" in env_id else 10},
        "total_timesteps": 32,
    }
    forbid = "import sys; sys.modules.update(dict.fromkeys(['plainrl', 'algos', 'benchmark', 'wandb'])); import runpy"
    command = [sys.executable, "-I", "-c", f"{forbid}; runpy.run_path('mine.py', run_name='__main__')"]
    subprocess.run([*command, *to_argv(script.flags(**flags))], cwd=tmp_path, check=True)
    (folder,) = (tmp_path / "runs").glob("*__mine__1__*")
    assert any(tag.endswith("_loss") for _, tag, _ in metrics(folder))


def test_the_header_names_every_dependency(script):
    header = re.match(r"# /// script\n((?:#.*\n)+?)# ///\n", script.source)[1]
    listed = {re.match(r"[\w-]+", line)[0] for line in tomllib.loads(re.sub(r"(?m)^#", "", header))["dependencies"]}
    nodes = list(ast.walk(ast.parse(script.source)))
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    for name in {name.split(".")[0] for name in imported} - sys.stdlib_module_names:
        assert listed & {package.replace("_", "-") for package in DISTRIBUTIONS[name]}, name


def test_shared_blocks_are_identical():
    versions = {}
    for script in OURS:
        for name, text in blocks.read_blocks(script.path).items():
            versions.setdefault(name, []).append(text)
    assert len(versions["run"]) == len(OURS)
    for name, texts in versions.items():
        assert len(texts) > 1 and len(set(texts)) == 1, f"Run benchmark/blocks.py on the script whose {name} you edited"


def test_an_edited_block_is_copied_to_the_scripts_that_have_it(tmp_path):
    def block(name, body):
        return f"# >>> shared: {name}\n{body}\n# <<< shared: {name}\n"

    (tmp_path / "a.py").write_text(block("x", r"new = '\1'"))
    (tmp_path / "b.py").write_text("own = 1\n" + block("x", "old = 1") + block("x y", "other = 1"))
    (tmp_path / "c.py").write_text("own = 2\n")
    assert blocks.copy_blocks(tmp_path / "a.py") == [tmp_path / "b.py"]
    assert (tmp_path / "b.py").read_text() == "own = 1\n" + block("x", r"new = '\1'") + block("x y", "other = 1")
    (tmp_path / "c.py").write_text("# >>> shared: x\nunclosed = 1\n")
    with pytest.raises(ValueError, match=r"c\.py has a block marker without its partner"):
        blocks.copy_blocks(tmp_path / "a.py")


def test_the_run_folder(script, tmp_path):
    script.train(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert list(config) == ["format", "algorithm", "args", "options", "versions"]
    assert (config["format"], config["algorithm"], config["options"]["exp_name"]) == (1, script.name, script.path.stem)
    assert config["args"].keys() | config["options"].keys() == flag_names(script.module)
    assert (tmp_path / "script.py").read_bytes() == script.path.read_bytes()
    assert (tmp_path / "metrics.csv").read_text().startswith("step,seconds,tag,value\n")
    assert set(checkpoint(tmp_path, "best.pt")) == {"agent", "step", "return"}
    board = EventAccumulator(str(tmp_path)).Reload()
    tags = set(board.Tags()["scalars"])
    assert tags > {"charts/episodic_return", "charts/episodic_length", "charts/SPS", "eval/return"}
    if script.has("ppo_loss"):
        assert tags > {f"losses/{name}" for name in ("approx_kl", "clipfrac", "entropy", "explained_variance")}
    for tag in tags:
        assert [point.value for point in board.Scalars(tag)] == pytest.approx([v for _, v in metrics(tmp_path, tag)])


def test_step_counts_and_flags_can_be_written_in_the_usual_ways(script):
    args, options = script.module.parse_flags(["--total_timesteps", "1e6", "--eval-every=2_500", "--exp-name", "1e6"])
    assert (args.total_timesteps, options.eval_every, options.exp_name) == (1_000_000, 2500, "1e6")
    assert type(args.total_timesteps) is int


def test_every_flag_has_a_line_of_help(script):
    for name in flag_names(script.module):
        assert re.search(rf"^    {name}: .* = .*  # \w", script.source, re.M), name


def test_train_works_in_a_thread_and_returns_the_agent(script, tmp_path):
    agents, (args, options) = [], script.parse(run_dir=tmp_path, total_timesteps=16)
    thread = threading.Thread(target=lambda: agents.append(script.module.train(args, options)))
    thread.start()
    thread.join()
    env = script.module.make_env(args)
    assert env.action_space.contains(agents[0].act(env.reset()[0]))


def test_progress_is_a_bar_on_a_terminal_and_rare_plain_lines_elsewhere(tmp_path, capsys, monkeypatch):
    script = BY_NAME["a2c"]
    flags = {"total_timesteps": 3000, "num_steps": 100, **script.probe(shows="nothing", pays=1)}
    script.train(tmp_path / "quick", **flags)
    assert len(capsys.readouterr().out.splitlines()) == 2  # the start, and the evaluation
    clock = iter(range(0, 10**9, 31))
    monkeypatch.setattr(script.module, "time", type("Slow", (), {"monotonic": lambda: next(clock)}))
    script.train(tmp_path / "slow", **flags)
    output = capsys.readouterr()
    assert (
        re.search(r"^step 2,000 of 3,000, return 7.0, \d+ steps/s, [\d:]+ left$", output.out, re.M) and not output.err
    )
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    script.train(tmp_path / "terminal", **flags)
    assert re.search(r"3000/3000 \[.*<.*step/s, return 7.0\]", capsys.readouterr().err)


def test_a_warning_of_mujoco_is_not_repeated_for_every_env(tmp_path):
    script = BY_NAME["a2c"]
    flags = script.flags(env_id="HalfCheetah-v4", env_kwargs={"max_episode_steps": 5}, num_envs=8)
    command = script.start(tmp_path, to_argv(flags)).wait()
    assert command.status == 0 and command.output.count("is deprecated") <= 1, command.output


def test_track_without_a_login_is_refused(script, tmp_path, monkeypatch):
    import wandb

    monkeypatch.setattr(wandb, "setup", lambda: type("Session", (), {"settings": wandb.Settings(mode="online")}))
    no_key, bad_key = False, wandb.errors.AuthenticationError("The key was rejected.")
    monkeypatch.setattr(wandb, "login", mock.create_autospec(wandb.login, side_effect=[no_key, bad_key]))
    for words in ("^--track needs a W&B login", "^The key was rejected.\n--track needs"):
        with pytest.raises(script.module.RunError, match=words):
            script.train(tmp_path / "run", track=True)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_resumed_run_is_the_same_run_in_wandb(script, tmp_path):
    script.train(tmp_path / "run", stop_at=20)
    for total in (48, 96):
        argv = ["--run-dir=run", "--track", f"--total-timesteps={total}"]
        folders = dict.fromkeys(["WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"], str(tmp_path))
        command = script.start(tmp_path, argv, environ=folders).wait()  # offline, like all the tests
        assert command.status == 0, command.output
    logs = list((tmp_path / "run" / "wandb").glob("offline-run-*/run-*.wandb"))
    assert {log.name for log in logs} == {f"run-{checkpoint(tmp_path / 'run')['id']}.wandb"}
    assert all(b"eval/return" in log.read_bytes() and b"global_step" in log.read_bytes() for log in logs)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.only(lambda script: script.name in os.environ.get("PLAINRL_COMPILE", "ppo_continuous sac dqn").split())
def test_compile_computes_the_same_losses_and_resumes_exactly(script, tmp_path):
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    script.train(tmp_path / "eager")
    script.train(tmp_path / "compiled", compile=True)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs or "compilable=False" in script.source
    eager, compiled = (
        [row for row in metrics(tmp_path / name) if "losses/" in row[1]] for name in ("eager", "compiled")
    )
    assert [row[2] for row in compiled] == pytest.approx([row[2] for row in eager], rel=1e-2, abs=1e-4) and eager
    script.train(tmp_path / "cut", compile=True, stop_at=40)
    shutil.copytree(tmp_path / "cut", tmp_path / "without")
    script.resume(tmp_path / "cut")
    assert_same_learning(tmp_path / "compiled", tmp_path / "cut")
    script.resume(tmp_path / "without", compile=False)
    assert checkpoint(tmp_path / "without")["step"] >= 96


@pytest.mark.slow
def test_a_run_folder_of_format_1_resumes_and_plays(script, tmp_path, monkeypatch, capsys):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    folder, before = tmp_path / script.name, metrics(tmp_path / script.name)
    assert checkpoint(folder)["step"] < 96
    assert play.main([script.name, "--best"]) == 0  # through the script of that time
    assert math.isfinite(json.loads(capsys.readouterr().out.splitlines()[-1])["mean"])
    script.resume(folder)  # with today's
    assert checkpoint(folder)["step"] >= 96 and metrics(folder)[: len(before)] == before
    assert play.main([script.name]) == 0 and "A fresh one starts" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_report_averages_a_seed_of_format_1_with_a_new_one(script, tmp_path):
    shutil.copytree(FIXTURES / script.name, tmp_path / "old")
    shutil.copytree(FIXTURES / script.name, tmp_path / "new")
    config = script.module.read_config(tmp_path / "new")
    script.module.write_config(tmp_path / "new", dataclasses.replace(config["args"], seed=2), config["options"])
    old, new = (report_read.read_plainrl(tmp_path / name, "evaluation") for name in ("old", "new"))
    assert [group.runs for group in report_groups.make_groups([old, new], [])] == [[old, new]]


@pytest.mark.slow
def test_the_flags_of_format_1_are_all_still_there(script):
    config = json.loads((FIXTURES / script.name / "config.json").read_text())
    for group, saved in (script.module.Args, config["args"]), (script.module.Options, config["options"]):
        assert saved.keys() <= {field.name for field in dataclasses.fields(group)}
