"""What every script promises: its names, its files, and that it needs nothing beside it."""

import ast
import json
import re
import shutil
import statistics
import subprocess
import sys
import threading
import tomllib
from importlib.metadata import packages_distributions

import pytest
from harness import (
    BY_NAME,
    ROOT,
    Command,
    board_points,
    checkpoint,
    flag_names,
    metrics,
    to_argv,
)

DISTRIBUTIONS = packages_distributions()
FORBID = """
import sys
ours = {"plainrl", "algos", "benchmark", "envs", "wandb"}
sys.modules.update(dict.fromkeys([*ours, *(name for name in sys.modules if name.split(".")[0] in ours)]))
"""


def test_every_script_has_a_row_in_the_table():
    assert {path.stem for path in (ROOT / "algos").glob("[a-z]*.py")} == set(BY_NAME)


COSTLY = """
from gymnasium.envs.classic_control import PendulumEnv

class Pendulum(PendulumEnv):
    def step(self, action):
        return *super().step(action)[:4], {"cost": 0}
"""


def lone_argv(script, folder):
    if script.has("Calculator"):
        return to_argv(script.flags(env_id="calculator", total_timesteps=16))
    if script.has("group_advantages"):
        return to_argv(script.flags(env_id="sums", reward="", total_timesteps=16))
    env_id = "Pendulum-v1" if "box" in script.actions else "ALE/Pong-v5" if script.pixels else "CartPole-v1"
    env_id = script.module.Args.env_id if script.name in ("ppo_masked", "ppo_vision", "ppo_morphology") else env_id
    if script.has("Team") or script.has("Goals"):
        return to_argv(script.flags(env_id=script.module.Args.env_id, total_timesteps=48))
    if script.has("play_match"):
        return to_argv(script.flags(env_id=script.module.Args.env_id, total_timesteps=48))
    if script.has("cost_limit"):  # none of Gymnasium's envs has a cost, so it gets a user's own
        (folder / "costly.py").write_text(COSTLY)
        return to_argv(script.flags(env_id="costly:Pendulum", total_timesteps=48, eval_max_steps=10))
    if script.has("Crowd"):
        return to_argv(
            script.flags(env_id=script.module.Args.env_id, env_kwargs={"max_cycles": 10}, total_timesteps=32)
        )
    limit = 80 if "ALE" in env_id else 10
    return to_argv(script.flags(env_id=env_id, env_kwargs={"max_episode_steps": limit}, total_timesteps=48))


def assert_trained(tmp_path):
    (folder,) = (tmp_path / "runs").glob("*__mine__1__*")
    assert any(tag.endswith(("_loss", "step_norm")) for _, tag, _ in metrics(folder))


@pytest.mark.ours_only
@pytest.mark.no_env
def test_a_renamed_copy_trains_alone_in_an_empty_folder(script, tmp_path):
    shutil.copy(script.path, tmp_path / "mine.py")
    command = Command(tmp_path / "mine.py", lone_argv(script, tmp_path), tmp_path, prelude=FORBID).wait()
    assert command.status == 0, command.output
    assert_trained(tmp_path)


@pytest.mark.ours_only
@pytest.mark.once
def test_a_copy_trains_in_a_python_that_has_imported_nothing(script, tmp_path):
    shutil.copy(script.path, tmp_path / "mine.py")
    program = FORBID + "import runpy; runpy.run_path('mine.py', run_name='__main__')"
    subprocess.run([sys.executable, "-I", "-c", program, *lone_argv(script, tmp_path)], cwd=tmp_path, check=True)
    assert_trained(tmp_path)


@pytest.mark.no_env
def test_the_header_names_every_dependency(script):
    header = re.match(r"# /// script\n((?:#.*\n)+?)# ///\n", script.source)[1]
    listed = {re.match(r"[\w-]+", line)[0] for line in tomllib.loads(re.sub(r"(?m)^#", "", header))["dependencies"]}
    nodes = list(ast.walk(ast.parse(script.source)))
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    for name in {name.split(".")[0] for name in imported} - sys.stdlib_module_names:
        assert listed & {package.replace("_", "-") for package in DISTRIBUTIONS[name]}, name


def test_the_run_folder(script, tmp_path):
    script.train(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert set(config) == {"format", "algorithm", "id", "args", "added_args", "options", "versions"}
    assert (config["format"], config["algorithm"], config["options"]["exp_name"]) == (2, script.name, script.path.stem)
    assert config["args"].keys() | config["options"].keys() == flag_names(script.module)
    assert (tmp_path / "script.py").read_bytes() == script.path.read_bytes()
    assert (tmp_path / "metrics.csv").read_text().startswith("step,seconds,tag,value\n")
    assert set(checkpoint(tmp_path, "best.pt")) == {"agent", "step", "return"}
    points = board_points(tmp_path)
    tags = set(points)
    assert tags > {"charts/SPS", "eval/return"}
    assert (tags > {"charts/episodic_return", "charts/episodic_length"}) == script.has("Envs")
    if script.has("ppo_loss"):
        assert tags > {f"losses/{name}" for name in ("approx_kl", "clipfrac", "entropy", "explained_variance")}
    for tag in tags:
        assert mean_by_step(points[tag]) == pytest.approx(mean_by_step(metrics(tmp_path, tag)), rel=1e-6, abs=1e-6)


def mean_by_step(points):
    return {step: statistics.fmean(value for at, value in points if at == step) for step, _ in points}


@pytest.mark.no_env
def test_every_flag_has_a_line_of_help(script, capsys):
    with pytest.raises(SystemExit):
        script.module.parse_flags(["--help"])
    entries = re.split(r"^. --(?=\w)", capsys.readouterr().out, flags=re.M)[1:]
    assert len(entries) == len(flag_names(script.module))
    for entry in entries:
        described, _, _ = entry.partition("(default")
        assert re.search(r"\s[A-Za-z]*[a-z]", described), entry  # a word, besides the flag and its METAVAR


def test_train_works_in_a_thread_and_returns_the_agent(script, tmp_path):
    agents, (args, options) = [], script.parse(run_dir=tmp_path, total_timesteps=16)
    thread = threading.Thread(target=lambda: agents.append(script.module.train(args, options)))
    thread.start()
    thread.join()
    env = script.module.make_env(args)
    assert env.action_space.contains(agents[0].act(env.reset()[0]))
