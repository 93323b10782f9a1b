"""Ape-X: the actors are real processes that work while the learner does, and losing one loses nothing."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import quirks
from harness import assert_same_learning, assert_same_run, checkpoint, refusal, spy

pytestmark = pytest.mark.only("Actors")


class Waits(quirks.Steady):
    """Its ninth step, the first of the second chunk, waits until the learner says that it is learning."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)

    def pay(self):
        if self.steps == 9:
            (self.folder / f"actor {os.getpid()}").touch()
            wait_for(lambda: (self.folder / "learning").exists())
        return 1.0


class Dies(quirks.Dies):
    action_space = gym.spaces.Discrete(2)


def wait_for(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "the two sides take turns"
        time.sleep(0.01)


def test_the_learner_updates_while_each_actor_is_in_a_step(script, tmp_path, monkeypatch):
    def update(*_):
        wait_for(lambda: len(list(tmp_path.glob("actor *"))) == 2)
        (tmp_path / "learning").touch()
        return {}

    monkeypatch.setattr(script.module, "update", update)
    env = {"env_id": f"{__name__}:Waits", "env_kwargs": {"folder": str(tmp_path)}}
    script.train(tmp_path / "run", async_envs=True, learning_starts=0, eval_episodes=0, **env)
    assert not (tmp_path / f"actor {os.getpid()}").exists()


def test_workers_resume_exactly(script, tmp_path):
    script.train(tmp_path / "whole")
    script.train(tmp_path / "cut", stop_at=40, async_envs=True)
    script.resume(tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def test_a_dead_actor_is_named_and_the_checkpoint_stays(script, tmp_path):
    flags = {"env_id": f"{__name__}:Dies", "async_envs": True, "checkpoint_every": 1}
    assert "A worker died" in refusal(script, lambda: script.train(tmp_path, **flags), status=1)
    assert checkpoint(tmp_path)["step"] == 32


def test_the_actors_priorities_go_to_their_own_transitions(script, tmp_path):
    run = script.train(tmp_path, **script.probe(ending="either"), learning_starts=999, gamma=0, buffer_size=96)
    obs, action, reward, _, _ = run.parts["buffer"].get(np.arange(96), 1, 0)
    errors = abs(reward - run.parts["agent"].values(obs)[np.arange(96), action])
    np.testing.assert_allclose(run.parts["priorities"].leaves[:96], errors**0.6, rtol=1e-3)


def test_a_replay_that_is_too_small_grows_to_a_chunk_of_every_actor(script, tmp_path):
    run = script.train(tmp_path / "small", num_envs=3, num_steps=8, buffer_size=5)
    script.train(tmp_path / "fitting", num_envs=3, num_steps=8, buffer_size=24)
    assert len(run.parts["buffer"]) == 24
    assert_same_learning(tmp_path / "small", tmp_path / "fitting")


def test_actors_lag_by_one_chunk(script, tmp_path, monkeypatch):
    started = []
    start = script.module.Actors.start

    def recording(actors, weights, step):
        started.append(weights["layers.4.bias"].copy())
        start(actors, weights, step)

    monkeypatch.setattr(script.module.Actors, "start", recording)
    chunks = spy(monkeypatch, script.module, "explore")
    run = script.train(tmp_path, learning_starts=0)
    actor = chunks[-1][0][0]
    assert actor.agent.q.layers[4].bias.tolist() == started[-1].tolist() != started[-2].tolist()
    assert started[-1].tolist() != run.parts["agent"].q.layers[4].bias.tolist()
