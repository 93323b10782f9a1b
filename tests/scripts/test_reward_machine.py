"""Reward machines: the file that a user writes, the Office world, and what counterfactuals are good for."""

import collections

import pytest
from harness import BY_NAME, assert_same_run, metrics, refusal, refused

pytestmark = pytest.mark.only("Machine")
CLEAN = "out -> back if a and not b\nback -> end if b reward 2.5\nback -> back reward -1\n"


def test_the_first_rule_that_fits_is_taken_and_otherwise_the_state_stays(script):
    machine = script.module.parse_machine(CLEAN)
    steps = [machine.step(state, frozenset(events)) for state in range(2) for events in ("", "a", "ab")]
    assert steps == [(0, 0), (1, 0), (0, 0), (1, -1), (1, -1), (2, 2.5)]


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").upper().encode(),
        ("# There and back\n\n" + CLEAN.replace(" -> ", "->").replace(" ", " \t").replace("\n", " # why\n\n")).encode(),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_machine(script, tmp_path, saved):
    (tmp_path / "task.txt").write_bytes(saved)
    args, _ = script.parse(machine=tmp_path / "task.txt")
    assert script.module.parse_machine(args.machine).rules == script.module.parse_machine(CLEAN).rules


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("back => end", "cannot read 'back => end'"),
        ("out -> bakc if c", "no rule starts from bakc"),
        ("bakc -> end if c", "no rule leads to bakc"),
        ("end -> out", "`end` ends the episode"),
        ("out -> end if c or d", "for `or`, add a rule"),
        ("out -> end if c and not c", "also forbids"),
        ("out -> end if c reward 1,5", "the reward 1,5 is not a number"),
        ("out -> end if c reward nan", "not a number"),
        ("back -> out if c", "never taken"),
    ],
)
def test_a_malformed_machine_is_refused_with_its_line(script, tmp_path, line, words):
    (tmp_path / "task.txt").write_text(f"# A task\n{CLEAN}{line}\n")
    message = refused(script, tmp_path, machine=tmp_path / "task.txt")
    assert f"{tmp_path / 'task.txt'}, line 5: " in message
    assert words in message


def test_a_missing_empty_or_huge_file_is_refused(script, tmp_path):
    assert "Cannot read --machine nowhere.txt" in refused(script, tmp_path, machine="nowhere.txt")
    for text, words in ("", "has no rules"), ("a -> end\n" * 1001, "at most 1,000 rules"):
        (tmp_path / "task.txt").write_text(text)
        assert words in refused(script, tmp_path, machine=tmp_path / "task.txt")


def test_the_offices_task_is_not_given_to_another_env(script, tmp_path):
    assert "--machine FILE" in refused(script, tmp_path, machine=script.module.COFFEE)


def test_a_run_keeps_its_machine_when_the_file_changes(script, tmp_path):
    task = tmp_path / "task.txt"
    task.write_text("a -> b reward 1\nb -> a")
    script.train(tmp_path / "whole", machine=task)
    script.train(tmp_path / "cut", stop_at=40, machine=task)
    task.write_text("a -> b reward 2\nb -> a")
    assert "cannot change" in refusal(script, lambda: script.train(tmp_path / "cut", machine=task))
    script.resume(tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def test_a_bonus_reaches_every_counterfactual_and_no_logged_return(script, tmp_path):
    flags = script.probe(pays=2) | {"machine": "a -> b reward 1\nb -> a", "train_wrappers": ["quirks:Bonus"]}
    run = script.train(tmp_path, **flags)
    assert {value for _, value in metrics(tmp_path, "charts/episodic_return")} == {7 * 2 + 4}
    assert run.parts["buffer"].columns[2].tolist() == [103, 102] * 20
    assert run.parts["counts"]["visits"].tolist() == [54, 42]  # of each 7 steps, 4 start in a


def test_an_event_that_never_comes_is_named(script, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(script.module.EventWatch, "PATIENCE", 90)
    script.train(tmp_path, env_id=script.smoke_flags()["env_id"], machine="p -> end if a and not bb", num_envs=1)
    assert "has never held: bb." in capsys.readouterr().err


def test_the_shortest_way_to_bring_coffee_in_the_office_takes_15_steps(script):
    env = script.module.make_env(script.module.Args())
    env.reset()
    queue = collections.deque([(env.unwrapped.cell, 0)])
    distances = {queue[0]: 0}
    paid_after = []
    while queue:
        place = queue.popleft()
        for action in range(4):
            env.unwrapped.cell, env.state = place
            _, reward, terminated, _, _ = env.step(action)
            paid_after += [distances[place] + 1] * int(reward)
            reached = (env.unwrapped.cell, env.state)
            if not terminated and reached not in distances:
                distances[reached] = distances[place] + 1
                queue.append(reached)
    assert min(paid_after) == 15


def test_dqn_fails_the_corridor_on_that_budget_even_if_it_sees_the_machines_state(script, tmp_path):
    flags = script.smoke_flags()
    args = script.args(env_id=flags["env_id"], machine=flags.pop("machine"))
    flags |= {"env_id": lambda: script.module.make_env(args), "run_dir": tmp_path, "eval_every": 300}
    flags["double"] = True
    BY_NAME["dqn"].train_from_python(**flags)
    assert {value for _, value in metrics(tmp_path, "eval/return")} == {0}
