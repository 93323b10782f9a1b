"""The `plainrl` command."""

import os
import shlex
import subprocess
import sys
import tomllib

import pytest
from harness import BY_NAME, FIXTURES, ROOT, Command, assert_same_learning, checkpoint, to_argv

from benchmark import cli
from benchmark.core import scripts, words

MAIN = ROOT / "algos" / "__main__.py"


@pytest.fixture(autouse=True)
def own_arguments_and_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["plainrl"])
    monkeypatch.chdir(tmp_path)


def test_the_list_has_every_script_and_command_and_imports_no_torch():
    code = "import sys; sys.modules.update(torch=None, numpy=None); from benchmark.cli import main; sys.exit(main())"
    listed = subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, capture_output=True, text=True).stdout
    rows = dict(line.split(maxsplit=1) for line in listed.splitlines() if line.startswith("  "))
    commands = {"copy", "check", "mark", "check-env", "check-device", "play", "report", "sweep", "tune", "export"}
    assert rows.keys() == {*BY_NAME, *commands, "dataset", "migrate", "speed", "study", "dev"}
    assert list(rows)[:5] == ["ppo_continuous", "a2c", "dqn_atari", "ddpg", "sac"]
    for name, script in BY_NAME.items():
        assert rows[name] == script.module.__doc__.splitlines()[0]


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_every_listed_command_exists(name, capsys):
    with pytest.raises(SystemExit) as ended:
        cli.main([name, "--help"])
    assert ended.value.code == 0
    assert f"plainrl {name} " in capsys.readouterr().out


@pytest.mark.parametrize(("group", "name"), [(group, name) for group in cli.GROUPS for name in cli.GROUPS[group][1]])
def test_every_study_and_contributors_command_is_listed_and_exists(group, name, capsys):
    if name in ("race", "masks", "goals", "sb3"):
        pytest.importorskip("sb3_contrib")
    assert cli.main([group]) == 0
    assert f"\n  {name} " in capsys.readouterr().out
    with pytest.raises(SystemExit) as ended:
        cli.main([group, name, "--help"])
    assert ended.value.code == 0
    assert ("--algo" if name == "sb3" else f"plainrl {group} {name} ") in capsys.readouterr().out


def test_a_groups_member_gets_its_arguments(tmp_path):
    for name, text in {"edited.py": "new", "other.py": "old"}.items():
        (tmp_path / name).write_text(f"# >>> shared: x\n{text}\n# <<< shared: x\n")
    assert cli.main(["dev", "blocks", "edited.py"]) == 0
    assert "new" in (tmp_path / "other.py").read_text()


def test_a_mistyped_study_gets_a_suggestion(capsys):
    assert cli.main(["study", "mask"]) == 2
    assert "'masks'?" in capsys.readouterr().err


def test_the_contributors_commands_need_a_checkout(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cli, "ALGOS", tmp_path / "site-packages" / "plainrl")
    assert cli.main(["dev", "tables"]) == 2
    assert "edits a checkout" in capsys.readouterr().err


def test_there_is_one_version(capsys):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert cli.main(["--version"]) == 0
    assert capsys.readouterr().out == f"plainrl {version}\n"
    assert {script.module.VERSION for script in BY_NAME.values()} == {version}
    assert f"\nversion: {version}\n" in (ROOT / "CITATION.cff").read_text()
    assert (ROOT / "CHANGELOG.md").read_text(encoding="utf-8").split("\n## ")[1].startswith(f"{version}\n")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("SAC", "'sac'?"),
        ("sac.py", "'sac'?"),
        ("ppo-lstm", "'ppo_lstm'?"),
        ("ppo", "'ppo_continuous' or 'ppo_discrete'"),
        ("check_env", "'check-env'?"),
        ("--verison", "'--version'?"),
    ],
)
def test_a_mistyped_name_gets_a_suggestion(capsys, typed, meant):
    assert cli.main([typed]) == 2
    assert meant in capsys.readouterr().err


STOP_AT_STEP_20 = """
import os, signal
from gymnasium.envs.classic_control import CartPoleEnv as Env
step, steps = Env.step, []
def counted(env, action):
    steps.append(action)
    if len(steps) == 20:
        os.kill(os.getpid(), signal.SIGTERM)
    return step(env, action)
Env.step = counted
"""


def test_a_script_runs_stops_and_goes_on_as_it_does_under_python(tmp_path):
    script = BY_NAME["a2c"]
    flags = script.flags(env_id="CartPole-v1", num_envs=1)
    stopped = Command(MAIN, ["a2c", *to_argv(flags), "--run-dir=run"], tmp_path, prelude=STOP_AT_STEP_20).wait()
    assert stopped.status == 143, stopped.output
    assert checkpoint(tmp_path / "run")["step"] == 24
    assert shlex.split(stopped.output.splitlines()[-1])[1:] == [str(script.path), "--run-dir", "run"]
    resumed = Command(MAIN, ["a2c", "--run-dir=run", "--async-envs"], tmp_path, workers="spawn").wait()
    assert resumed.status == 0, resumed.output
    script.train(tmp_path / "direct", **flags)
    assert_same_learning(tmp_path / "run", tmp_path / "direct")
    assert (tmp_path / "run/script.py").read_bytes() == script.path.read_bytes()
    refused = Command(MAIN, ["a2c", "--gamma=2"], tmp_path).wait()
    assert refused.status == 2
    assert "Traceback" not in refused.output


def test_a_copy_is_the_script_byte_for_byte_and_never_replaces_a_file(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cli.main(["copy", "sac", "~/mine.py"]) == 0
    assert cli.main(["copy", "td3", "mine.py"]) == 2
    assert "mine.py exists already" in capsys.readouterr().err
    assert cli.main(["copy", "mine.py", "second.py"]) == 0
    for name in ("mine.py", "second.py"):
        assert (tmp_path / name).read_bytes() == BY_NAME["sac"].path.read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sacc mine.py", "did you mean 'sac'"),
        ("sac mine", "ends in .py"),
        ("sac random.py", "would hide Python's own module"),
        ("sac absent/mine.py", "there is no folder absent"),
    ],
)
def test_a_copy_that_cannot_be_made_leaves_nothing(tmp_path, capsys, arguments, message):
    assert cli.main(["copy", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_script_is_found_by_name_or_by_a_path_from_a_folder():
    assert scripts.ours() == {name: script.path for name, script in BY_NAME.items()}
    assert scripts.find_script("sac", FIXTURES) == BY_NAME["sac"].path
    assert scripts.find_script("sac/script.py", FIXTURES) == FIXTURES / "sac" / "script.py"


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        (r"C:\runs\it's", r"C:\runs\it's"),
        ("my runs", '"my runs"'),
        ("a&b", "a^&b"),
        ("50% %PATH%", '^"50^% ^%PATH^%^"'),
        ('{"a": "x|y"}', r'^"{\^"a\^": \^"x^|y\^"}^"'),
    ],
)
def test_on_windows_a_printed_command_is_quoted_for_cmd(monkeypatch, word, quoted):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        line = words.command_line([r"C:\Program Files\python.exe", word])
    assert line == rf'"C:\Program Files\python.exe" {quoted}'


@pytest.mark.parametrize("command", [["copy", "sac", "mine.py"], ["check-env", "CartPole-v1"]])
def test_a_tool_ends_well_though_its_reader_has_left(command):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        ended = subprocess.run([sys.executable, MAIN, *command], stdout=closed, stderr=subprocess.PIPE, text=True)
    assert ended.returncode == 0
    assert "BrokenPipeError" not in ended.stderr


def test_a_scripts_help_names_its_two_groups_of_flags(capsys):
    with pytest.raises(SystemExit):
        BY_NAME["sac"].module.parse_flags(["--help"])
    shown = capsys.readouterr().out
    assert shown.index("algorithm options") < shown.index("--gamma") < shown.index("run options")
