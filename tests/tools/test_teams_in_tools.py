"""A multi-agent env goes through check-env, play and export."""

import json
import shlex

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from harness import BY_NAME, checkpoint
from team_envs import Crew, Pair, WithState

from benchmark.checking import check_env
from benchmark.policies import export, loading, play

needs_export = pytest.mark.skipif(torch.__version__ < "2.9", reason="exporting needs torch 2.9")


class IgnoresItsSeed(Pair):
    def reset(self, seed=None, options=None):
        return super().reset()


class DiesOfOldAge(Pair):
    def step(self, actions):
        observations, rewards, terminations, truncations, infos = super().step(actions)
        return observations, rewards, truncations, terminations, infos


class OldStep(Pair):
    def step(self, actions):
        return super().step(actions)[:4]


class Strays(Pair):
    def show(self, agent):
        return 7 if agent == "scout_1" else 0


class Blind(Pair):
    def draw(self):
        return {"scout_0": super().draw()[0]["scout_0"]}, {}


class SmallState(WithState):
    state_space = Box(0, 9, (3,))


class UndeclaredState(WithState):
    state_space = None


class Rivals(Pair):
    def pay(self, agent, action):
        return 1.0 if agent == "scout_0" else -1.0


class Slashed(Pair):
    possible_agents = ["../up", "down"]  # noqa: RUF012


def checked(capsys, env, *flags):
    module = __name__ if env in globals() else "team_envs"
    status = check_env.main([f"{module}:{env}", "--steps=100", *flags])
    return status, capsys.readouterr().out


@pytest.mark.parametrize(
    ("env", "flags", "scripts"),
    [
        ("Masked", ["--env-kwargs", '{"where": "info"}'], "mappo, qmix, dqn_multiagent"),
        ("Unequal", [], "mappo, qmix"),
        ("Unequal", ["--env-wrappers", "team_envs:Padded"], "mappo, qmix, dqn_multiagent"),
        ("MaskedTuples", [], "mappo, qmix"),
        ("AllKey", ["--env-kwargs", '{"own_flags": true}'], "mappo, qmix, dqn_multiagent"),
        ("Crew", [], "mappo"),
        ("Rivals", [], "dqn_multiagent"),
    ],
)
def test_check_env_passes_a_sound_team_with_a_command_that_runs(capsys, tmp_path, env, flags, scripts):
    status, output = checked(capsys, env, *flags)
    assert status == 0 and f"Scripts that fit: {scripts}. Start" in output, output
    _, name, *words = shlex.split(output.splitlines()[-1])
    script = BY_NAME[name].module
    short = ["--total-timesteps=1", "--num-envs=1", "--eval-episodes=1", f"--run-dir={tmp_path}"]
    assert script.train(*script.parse_flags([*words, *short])).eval_return is not None


class OneScore(Pair):
    def pay(self, agent, action):
        return float(self.bits["scout_0"])


def test_check_env_says_that_a_shared_score_counts_once_for_each_agent(capsys):
    assert "read eval/return/scout_0" in checked(capsys, "OneScore")[1]
    assert "same reward" not in checked(capsys, "Pair")[1]


@pytest.mark.parametrize(
    ("env", "flags", "words"),
    [
        ("IgnoresItsSeed", [], "make a generator from the seed"),
        ("DiesOfOldAge", [], "report it as truncated"),
        ("OldStep", [], "step does not return `observations, rewards, terminations, truncations, infos`"),
        ("Strays", [], "obs['scout_1'] is outside Discrete(2)"),
        ("Blind", [], "scout_1 is to act, but has no observation"),
        ("SmallState", [], "obs['state()'] has the shape (2,)"),
        ("Masked", ["--env-kwargs", '{"where": "info", "mask": [0, 0, 0, 0]}'], "scout_0: The action mask allows no"),
        ("AllKey", [], 'only by the key "__all__"'),
        ("AllKey", ["--env-kwargs", '{"ending": "terminations"}'], 'only by the key "__all__"'),
        ("Newcomers", [], "needs possible_agents"),
    ],
)
def test_check_env_names_a_teams_fault(capsys, env, flags, words):
    status, output = checked(capsys, env, *flags)
    assert status == 1 and words in output and "Traceback" not in output, output


def test_check_env_notes_a_state_that_no_script_would_see_and_what_pettingzoos_test_says(capsys):
    status, output = checked(capsys, "UndeclaredState")
    assert status == 0 and "no state_space" in output and "PettingZoo's test: " in output


def test_check_env_does_not_blame_foraging_for_what_a_checkpoint_holds(capsys):
    check_env.main(["lbforaging:Foraging-5x5-9p-1f-v3", "--steps=100"])
    output = capsys.readouterr().out
    assert "Scripts that fit: mappo, qmix" in output and "cannot resume exactly" not in output, output


@pytest.mark.only("read_mask")
def test_random_play_takes_only_legal_actions(script, tmp_path, capsys):
    script.train(tmp_path, env_id="team_envs:Crew" if script.name == "mappo" else "team_envs:Masked", total_timesteps=8)
    assert play.main([str(tmp_path), "--random", "--episodes=40"]) == 0
    chance = 2 * 5 / 3 + 5 * (script.name == "mappo")
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["mean"] == pytest.approx(chance, abs=0.8)


@needs_export
def test_each_actor_is_exported_and_acts_on_its_own_observation_as_it_did_in_the_team(tmp_path, capsys):
    BY_NAME["mappo"].train(tmp_path / "run", env_id="team_envs:Crew", total_timesteps=32)
    saved = checkpoint(tmp_path / "run")
    torch.manual_seed(0)
    for name, tensor in saved["agent"].items():  # so that the action depends on the observation and on the agent
        tensor += torch.randn_like(tensor) * name.endswith("weight")
    torch.save(saved, tmp_path / "run" / "checkpoint.pt")
    assert export.main([str(tmp_path / "run"), str(tmp_path / "crew.pt2")]) == 0
    assert "input action_mask: int8 ['batch', 5]" in capsys.readouterr().out
    actors = {agent: torch.export.load(tmp_path / f"crew.{agent}.pt2").module() for agent in Crew.possible_agents}
    policy = loading.Policy(tmp_path / "run")
    for seed in range(8):
        seen, infos = Crew().reset(seed)
        inputs = {agent: [seen[agent]["action_mask"], seen[agent]["observation"]] for agent in ("scout_0", "scout_1")}
        inputs |= {"pilot": [seen["pilot"]], "clerk": [seen["clerk"], np.hstack(infos["clerk"]["action_mask"])]}
        actions = [actors[agent](*(torch.tensor(x)[None] for x in own))[0].numpy() for agent, own in inputs.items()]
        expected = policy.act(policy.make_env().reset(seed=seed)[0])
        assert np.concatenate(actions, axis=None) == pytest.approx(expected, abs=1e-4)


@needs_export
def test_an_agents_name_stays_in_the_folder_and_replaces_no_file(tmp_path, capsys):
    BY_NAME["mappo"].train(tmp_path / "run", env_id=f"{__name__}:Slashed", total_timesteps=16)
    (tmp_path / "a.down.pt2").write_text("mine")
    assert export.main([str(tmp_path / "run"), str(tmp_path / "a.pt2")]) == 2
    assert export.main([str(tmp_path / "run"), str(tmp_path / "b.pt2")]) == 0
    assert {path.name for path in tmp_path.iterdir()} == {"run", "a.down.pt2", "b.___up.pt2", "b.down.pt2"}
    assert (tmp_path / "a.down.pt2").read_text() == "mine"
