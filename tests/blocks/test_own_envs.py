"""A user's env is taken as it is, or refused with a remedy that works."""

import json

import numpy as np
import pytest
import quirks
from harness import assert_same_run, checkpoint, metrics, refusal, refused, to_argv

only = pytest.mark.only
pytestmark = pytest.mark.once


def values(folder, tag):
    return {value for _, value in metrics(folder, tag)}


def train_from_python(script, folder, **args):
    tiny, options = script.parse(env_id="unused", run_dir=folder)
    return script.module.train(script.module.replace(tiny, **args), options)


@pytest.mark.parametrize("name", ["Steady", "make_steady"])
def test_a_class_or_a_function_needs_no_registration(script, tmp_path, name):
    script.train(tmp_path / "named", env_id=f"quirks:{name}", env_kwargs={"level": 3})
    assert quirks.Steady.given == {"level": 3} and values(tmp_path / "named", "eval/return") == {4}
    train_from_python(script, tmp_path / "passed", env_id=getattr(quirks, name), env_kwargs={"level": 3})
    assert_same_run(tmp_path / "named", tmp_path / "passed")
    script.resume(tmp_path / "passed", total_timesteps=100)
    assert checkpoint(tmp_path / "passed")["step"] == 100


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"env_id": "quirks:Stedy"}, "has no attribute 'Stedy'"),
        ({"env_id": "quirks.py:Steady"}, "Cannot import quirks.py"),
        ({"env_id": "quirks:Exclusive"}, "port"),
        ({"env_id": "quirks:NotAnEnv"}, "must inherit from the gymnasium.Env"),
        ({"env_wrappers": ["Bonus"]}, "Cannot apply Bonus"),
        ({"env_wrappers": ["quirks:Bonus", '{"sise": 1}']}, "sise"),
        ({"env_wrappers": ["quirks:Bonus", "{size: 1}"]}, "must be a JSON object"),
        ({"env_wrappers": ['{"size": 1}']}, "Cannot apply {"),
        ({"train_wrappers": ["gymnasium.wrappers:FrameStackObservation", '{"stack_size": 2}']}, "Use --env-wrappers"),
        ({"eval_episodes": 0, "stop_return": 1}, "--stop-return needs --eval-episodes"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_an_env_or_a_wrapper_that_cannot_work_is_refused(script, tmp_path, flags, words):
    assert words in refused(script, tmp_path, **flags | ({"env_kwargs": {}} if "env_id" in flags else {}))


@pytest.mark.filterwarnings("ignore")
def test_a_reward_may_be_an_array_of_one(script, tmp_path):
    script.train(tmp_path, env_id="quirks:ColumnReward")
    assert values(tmp_path, "charts/episodic_return") == values(tmp_path, "eval/return") == {2}


def test_where_all_evaluations_tie_the_best_policy_is_the_latest(script, tmp_path):
    script.train(tmp_path, env_id="quirks:Steady", eval_every=10)
    steps = [step for step, _ in metrics(tmp_path, "eval/return")]
    assert len(steps) > 1 and values(tmp_path, "eval/return") == {4}
    assert checkpoint(tmp_path, "best.pt")["step"] == steps[-1]


def test_a_space_of_the_envs_own_gets_the_flag_that_leaves_it_out(script, tmp_path):
    message = refused(script, tmp_path, env_id="quirks:Instructed", env_kwargs={})
    wrapper = ["gymnasium.wrappers:FilterObservation", '{"filter_keys": ["reading"]}']
    assert "no fixed size" in message and f"--env-wrappers {wrapper[0]}" in message
    assert script.train(tmp_path, env_id="quirks:Instructed", env_wrappers=wrapper).finished


@pytest.mark.parametrize("words", [["quirks:Bonus", '{"size": 2}'], ['quirks:Bonus {"size": 2}']])
def test_env_wrappers_apply_in_order_everywhere_and_after_a_resume(script, tmp_path, words):
    script.train(tmp_path, stop_at=20, env_id="quirks:Steady", env_wrappers=[*words, "quirks:doubled"])
    script.resume(tmp_path)
    assert values(tmp_path, "charts/episodic_return") == values(tmp_path, "eval/return") == {4 * (1 + 2) * 2}


@pytest.mark.parametrize("workers", [False, True])
def test_train_wrappers_change_what_is_learned_from_and_nothing_that_is_logged(script, tmp_path, workers):
    script.train(tmp_path, stop_at=20, env_id="quirks:Steady", train_wrappers=["quirks:Bonus"], async_envs=workers)
    script.resume(tmp_path)
    _, _, rewards, *_ = checkpoint(tmp_path)["buffer"]["columns"]
    assert rewards.unique().tolist() == [101]
    assert values(tmp_path, "charts/episodic_return") == values(tmp_path, "eval/return") == {4}


def test_wrappers_passed_from_python_are_recorded_by_name(script, tmp_path):
    train_from_python(script, tmp_path, env_id=quirks.Steady, env_wrappers=[quirks.Bonus, {"size": 1}])
    script.resume(tmp_path, total_timesteps=112)
    assert values(tmp_path, "eval/return") == {8} and checkpoint(tmp_path)["step"] == 112


def test_success_is_logged_unasked_and_other_figures_when_named(script, tmp_path, capsys):
    script.train(tmp_path / "usual", env_id="quirks:Steady")
    assert values(tmp_path / "usual", "charts/is_success") == values(tmp_path / "usual", "eval/is_success") == {1}
    assert not metrics(tmp_path / "usual", "charts/distance") and not capsys.readouterr().err
    script.train(tmp_path / "named", env_id="quirks:Steady", log_info=["distance"])
    assert values(tmp_path / "named", "charts/distance") == values(tmp_path / "named", "eval/distance") == {0.25}


@pytest.mark.parametrize("workers", [False, True])
def test_a_variant_can_read_the_info_that_came_with_the_observation(script, tmp_path, workers):
    seen = []

    def watch(run):
        envs = run.parts["envs"]
        seen.append((envs.infos[0]["t"], envs.current_infos[0]["t"]))

    with script.watching(watch):
        script.module.train(*script.parse(run_dir=tmp_path, env_id="quirks:Steady", async_envs=workers))
    assert seen[:5] == [(1, 1), (2, 2), (3, 3), (4, 0), (1, 1)]


@pytest.mark.parametrize("workers", [False, True])
def test_with_no_evaluation_only_one_env_is_ever_open(script, tmp_path, workers):
    port = tmp_path / "port"
    env = {"env_id": "quirks:Exclusive", "env_kwargs": {"port": str(port)}}
    script.train(tmp_path / "run", stop_at=10, **env, num_envs=1, eval_episodes=0, async_envs=workers)
    script.resume(tmp_path / "run")
    assert checkpoint(tmp_path / "run")["step"] == 96 and not port.exists()
    assert not metrics(tmp_path / "run", "eval/return") and not (tmp_path / "run" / "best.pt").exists()


def test_evaluation_does_not_change_what_is_learned_when_it_is_off(script, tmp_path):
    script.train(tmp_path / "on")
    script.train(tmp_path / "off", eval_episodes=0)
    assert metrics(tmp_path / "on", "losses/qf_loss") == metrics(tmp_path / "off", "losses/qf_loss")


def test_numpy_keywords_keep_their_values_through_a_resume(script, tmp_path):
    keywords = {"flag": np.False_, "prices": np.arange(2000, dtype=np.int16), "rate": np.float32(0.5)}
    train_from_python(script, tmp_path, env_id="quirks:Steady", env_kwargs=keywords)
    quirks.Steady.given = None
    script.resume(tmp_path, total_timesteps=100)
    given = quirks.Steady.given
    assert given["flag"] is False and given["rate"] == 0.5
    np.testing.assert_array_equal(given["prices"], keywords["prices"], strict=True)


def test_a_keyword_that_json_cannot_hold_is_never_passed_as_text(script, tmp_path):
    keywords = {"sizes": {1, 2}}
    train_from_python(script, tmp_path, env_id="quirks:Steady", env_kwargs=keywords)
    assert "config.json cannot hold" in refusal(script, lambda: script.resume(tmp_path, total_timesteps=100))
    train_from_python(script, tmp_path, env_id="quirks:Steady", env_kwargs=keywords, total_timesteps=100)
    assert checkpoint(tmp_path)["step"] == 100 and quirks.Steady.given == keywords


CALLER = """
import gymnasium as gym
import quirks
from algos import a2c

if __name__ == "__main__":
    gym.register("Mine-v0", quirks.Steady)
    a2c.train(*a2c.parse_flags({argv}))
"""


@pytest.mark.ours_only
@only(lambda script: script.name == "a2c")
def test_a_spawned_worker_finds_an_env_that_the_caller_registered(script, tmp_path):
    from forked import Command

    argv = to_argv(script.flags(env_id="Mine-v0", run_dir="run", async_envs=True, num_envs=1))
    (tmp_path / "caller.py").write_text(CALLER.format(argv=json.dumps(argv)))
    command = Command(tmp_path / "caller.py", [], tmp_path, workers="spawn").wait()
    assert command.status == 0, command.output
    assert values(tmp_path / "run", "charts/episodic_return") == {4}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"env_wrappers": ["gymnasium.wrappers:NormalizeObservation"]}, "--norm-obs"),
        ({"env_wrappers": ["gymnasium.wrappers:RepeatAction", '{"num_repeats": "4"}']}, "Cannot apply"),
        ({"train_wrappers": ["quirks:Bonus", "size=3"]}, "Cannot apply size=3"),
    ],
)
def test_a_flag_as_people_mistype_it_gets_its_remedy(script, tmp_path, flags, words):
    assert words in refused(script, tmp_path, **flags)


def test_a_list_that_is_given_twice_is_refused_and_not_halved(script):
    argv = ["--env-wrappers", "quirks:Bonus", "--env_wrappers=quirks:doubled"]
    assert "once, with all its values" in refusal(script, lambda: script.module.parse_flags(argv))
