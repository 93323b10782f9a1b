"""`plainrl SCRIPT` runs a script or a copy, and explains a mistake in its env or wrappers."""

import subprocess
import sys

import gymnasium as gym
import pytest
from harness import ROOT, Command, checkpoint, to_argv
from quirks import Steady
from running_helpers import SAC, explanation, plainrl, train

MAIN = ROOT / "algos" / "__main__.py"
pytestmark = pytest.mark.filterwarnings("ignore")


class OldWrapper(gym.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated or truncated, info


class BrokenConstructor(Steady):
    def __init__(self):
        self.size = len(3)


class LostLater(Steady):
    made = 0

    def __init__(self):
        super().__init__()
        LostLater.made += 1

    def pay(self):
        if self.steps == 10:
            raise ConnectionError("simulator lost")
        return 1.0


def test_a_copy_runs_by_its_path_and_may_import_its_neighbours(tmp_path, capsys):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "neighbour_of_a_copy.py").write_text("")
    (tmp_path / "code" / "mine.py").write_text(SAC.source.replace("\nimport ", "\nimport neighbour_of_a_copy, ", 1))
    assert train(capsys, tmp_path, "code/mine.py") == (0, "")
    assert "neighbour_of_a_copy" in (tmp_path / "run" / "script.py").read_text()
    assert "Did you mean: `Hopper`" in explanation(capsys, tmp_path / "code", script="mine.py", env_id="Hoper-v4")


def test_before_a_script_starts_nothing_slow_is_imported(tmp_path):
    (tmp_path / "mine.py").write_text("import sys\nprint(*sys.modules)")
    code = f"from benchmark.cli import main; main([{str(tmp_path / 'mine.py')!r}, '--device=cpu', '--run-dir=new'])"
    imported = subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, capture_output=True, text=True).stdout
    assert "runpy" in imported.split() and not {"torch", "numpy", "gymnasium", "wandb", "tyro"} & set(imported.split())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"env_id": "Hoper-v4"}, "Did you mean: `Hopper`"),
        ({"env_id": "CartPole-v9"}, "v9"),
        ({"env_id": "no_such_module:Foo-v0"}, "No module named 'no_such_module'. Install it, or start in its folder"),
        ({"env_id": "not an id"}, "Check --env-id"),
        ({"env_id": "quirks:Stedy"}, "quirks has no class or function Stedy"),
        ({"env_id": "quirks.py:Steady"}, "without .py"),
        ({"env_id": "quirks:Exclusive"}, "port"),
        ({"env_id": "quirks:NotAnEnv"}, "shimmy"),
        ({"env_kwargs": {"wnid": False}}, "wnid"),
        ({"env_wrappers": ["Bonus"]}, "must be written module:name"),
        ({"env_wrappers": ["quirks:Bonsu"]}, "quirks has no class or function Bonsu"),
        ({"env_wrappers": ["quirks:Bonus", '{"sise": 1}']}, "sise"),
        ({"env_wrappers": ["quirks:Bonus", "{size: 1}"]}, "must be a JSON object"),
        ({"env_wrappers": ['{"size": 1}']}, "must follow their wrapper's name"),
        ({"env_wrappers": ["quirks:forgets_to_return"]}, "must return an env"),
        ({"env_wrappers": ["gymnasium.wrappers:RepeatAction", '{"num_repeats": "4"}']}, "Cannot apply"),
        ({"train_wrappers": ["quirks:Bonus", "size=3"]}, "keywords are JSON"),
    ],
)
def test_a_mistyped_env_or_wrapper_is_named_and_leaves_no_folder(tmp_path, capsys, flags, words):
    assert words in explanation(capsys, tmp_path, **flags)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"env_id": "quirks:OldReset"}, "shimmy"),
        ({"env_id": "quirks:ResetWithoutInfo"}, "shimmy"),
        ({"env_id": "quirks:OldStep"}, "shimmy"),
        ({"env_wrappers": [f"{__name__}:OldWrapper"]}, "shimmy"),
        ({"env_id": "quirks:TwoRewards"}, "one number"),
    ],
)
def test_the_old_gym_api_and_a_reward_of_several_numbers_get_their_remedies(tmp_path, capsys, flags, words):
    assert words in explanation(capsys, tmp_path, **flags)


@pytest.mark.parametrize(("name", "words"), [("OldStep", "shimmy"), ("TwoRewards", "one number")])
def test_so_they_do_in_workers(tmp_path, name, words):
    flags = SAC.flags(run_dir="run", env_id=f"quirks:{name}", async_envs=True)
    failed = Command(MAIN, ["sac", *to_argv(flags)], tmp_path).wait()
    assert failed.status == 2 and words in "\n".join(failed.output.splitlines()[-3:]), failed.output


def test_a_missing_package_of_envs_gets_the_command_that_installs_it(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "highway_env", None)
    assert "pip install highway_env" in explanation(capsys, tmp_path, env_id="highway_env:highway-v0")


def test_an_env_module_of_another_version_is_not_taken_for_a_missing_package(tmp_path, capsys):
    (tmp_path / "fleet").mkdir()
    (tmp_path / "fleet" / "__init__.py").touch()
    (tmp_path / "fleet" / "convoy_v3.py").touch()
    message = explanation(capsys, tmp_path, env_id="fleet.convoy_v2:env")
    assert "The package fleet has no module convoy_v2 (did you mean 'convoy_v3'?)" in message


def test_a_missing_import_is_named_with_its_line(tmp_path, capsys, monkeypatch):
    (tmp_path / "needs_more.py").write_text("import math\nimport absent_simulator\n")
    message = explanation(capsys, tmp_path, env_id="needs_more:Env")
    assert f"Line 2 of {tmp_path / 'needs_more.py'} imports absent_simulator" in message
    monkeypatch.setitem(sys.modules, "cv2", None)
    (tmp_path / "mine.py").write_text("import cv2\n")
    status, errors = plainrl(capsys, tmp_path, "mine.py")
    assert status == 2 and errors.endswith("imports cv2, which is missing: pip install opencv-python-headless\n")


def test_a_fault_in_the_users_constructor_keeps_its_traceback(tmp_path, capsys):
    status, errors = train(capsys, tmp_path, env_id=f"{__name__}:BrokenConstructor")
    assert status in (1, 2) and "self.size = len(3)" in errors


def test_a_later_fault_keeps_its_traceback_and_no_env_is_made_to_look_for_a_cause(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(LostLater, "made", 0)
    status, errors = train(capsys, tmp_path, env_id=f"{__name__}:LostLater", num_envs=1, eval_episodes=1)
    assert status == 1 and errors.endswith("ConnectionError: simulator lost\n") and "runpy" not in errors
    assert LostLater.made == 2  # for training, and for evaluation


def test_a_killed_worker_is_named(tmp_path):
    flags = SAC.flags(run_dir="run", env_id="quirks:Dies", async_envs=True, checkpoint_every=8)
    failed = Command(MAIN, ["sac", *to_argv(flags)], tmp_path).wait()
    assert failed.status == 1 and "Traceback" not in failed.output, failed.output
    assert "died (Killed)" in failed.output and checkpoint(tmp_path / "run")["step"] >= 32
