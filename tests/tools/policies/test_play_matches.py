"""`plainrl play`, `check-env` and `export` on games with turns."""

import io
import json

import pytest
import torch
from harness import BY_NAME

from benchmark.checking import check_env
from benchmark.policies import export, matches, play

NIM = "benchmark.checking.envs.turns:Nim"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("games")
    for name in matches.GAME_SCRIPTS:
        BY_NAME[name].train(folder / name, env_id=NIM, snapshot_every=48)
    BY_NAME["sac"].train(folder / "sac", total_timesteps=2)
    return folder


def result(capsys, *words):
    assert play.main(list(map(str, words))) == 0
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def test_a_deep_search_beats_a_run_of_the_other_script_and_both_sides_tell_the_same(runs, capsys):
    games = ["--episodes=20", "--opening=4"]
    ours = result(capsys, runs / "alphazero", "--opponent", runs / "ppo_selfplay", "--simulations=200", *games)
    theirs = result(
        capsys, runs / "ppo_selfplay", "--opponent", runs / "alphazero", "--opponent-simulations=200", *games
    )
    assert ours["wins"] == theirs["losses"] > 15
    assert ours["wins"] + ours["draws"] + ours["losses"] == 20
    assert ours["interval"][0] < ours["score"] <= ours["interval"][1]


def test_a_run_against_itself_is_level_and_the_games_that_repeat_are_counted(runs, capsys):
    outcome = result(capsys, runs / "ppo_selfplay", "--opponent", runs / "ppo_selfplay", "--opening=0")
    assert (outcome["wins"], outcome["losses"], outcome["distinct"]) == (5, 5, 2)


def test_the_interval_is_wilsons():
    assert matches.wilson_interval(0.8, 100) == [0.711, 0.867]
    assert matches.wilson_interval(1.0, 10) == [0.722, 1.0]


def test_a_person_who_plays_perfectly_wins_and_is_asked_again_after_a_slip(runs, capsys, monkeypatch):
    answers = iter(["9", "x"])
    out = []

    def answer(prompt):
        out.append(capsys.readouterr().out)
        stones = int([line for line in "".join(out).splitlines() if line.isdigit()][-1])
        return next(answers, str(stones % 4 - 1))

    monkeypatch.setattr("builtins.input", answer)
    assert play.main([str(runs / "alphazero"), "--opponent=human", "--seat=1"]) == 0
    assert "".join(out).count("not a legal move") == 2
    assert capsys.readouterr().out.endswith("You win.\n")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["sac", "--opponent=random"], "--opponent is for one run of alphazero.py"),
        (["alphazero", "--opponent=sac"], "plays no game"),
        (["alphazero", "--opponent=missing"], "neither random"),
        (["alphazero", "--video=a.gif"], "does not take --video"),
        (["ppo_selfplay", "--simulations=5"], "does not search"),
        (["alphazero", "ppo_selfplay"], "--opponent"),
        (["alphazero", "--opponent=human"], "The input ended"),
    ],
)
def test_a_mistake_is_named(runs, capsys, monkeypatch, words, cause):
    monkeypatch.chdir(runs)
    monkeypatch.setattr("sys.stdin", io.StringIO())
    assert play.main([*words, *["--jobs=1"] * (words[1] == "ppo_selfplay")]) in (1, 2)
    assert cause in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("env_id", "scripts"),
    [("pettingzoo.classic.tictactoe_v3", "alphazero, ppo_selfplay."), ("test_games:Dice", "ppo_selfplay.")],
)
def test_check_env_names_the_scripts_for_a_game(capsys, monkeypatch, env_id, scripts):
    monkeypatch.syspath_prepend(BY_NAME["sac"].path.parent.parent / "tests" / "scripts")
    assert check_env.main([env_id]) == 0
    assert f"Scripts that fit: {scripts}" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.9", reason="exporting needs torch 2.9")
@pytest.mark.parametrize("name", matches.GAME_SCRIPTS)
def test_the_network_is_exported(name, tmp_path, capsys):
    BY_NAME[name].train(tmp_path / "run", total_timesteps=16)
    assert export.main([str(tmp_path / "run"), str(tmp_path / "policy.onnx")]) == 0
    assert "input obs: float32 ['batch', 13]: the action mask, the seat" in capsys.readouterr().out
