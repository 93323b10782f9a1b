"""A script for masked actions never sends an illegal one, wherever the env puts its mask."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from harness import refused

from benchmark.policies import play

pytestmark = pytest.mark.only("mask_logits")


class Doors(gym.Env):
    """Two choices, of 3 and 4 doors. In each step, just one door of each is open. The observation does not tell."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.MultiDiscrete([3, 4], start=[1, -2])

    def __init__(self, source, mask=None):
        self.source = source
        self.fixed_mask = mask
        if source == "obs":
            self.observation_space = spaces.Dict(light=Doors.observation_space, action_mask=spaces.MultiBinary(7))
        if source == "method":
            self.action_masks = lambda: self.mask

    def show(self):
        first, second = self.np_random.integers([3, 4])
        self.open = np.array([1 + first, -2 + second])
        self.mask = np.isin(np.arange(7), [first, 3 + second]).astype(np.int8)
        light = np.zeros(1, np.float32)
        obs = {"light": light, "action_mask": self.mask} if self.source == "obs" else light
        return obs, {"action_mask": self.fixed_mask or self.mask} if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show()

    def step(self, action):
        np.testing.assert_array_equal(action, self.open)
        self.t += 1
        obs, info = self.show()
        return obs, 1.0, self.t == 5, False, info


def doors(**kwargs):
    return {"env_id": f"{__name__}:Doors", "env_kwargs": kwargs}


@pytest.mark.parametrize("source", ["method", "info", "obs"])
def test_training_resuming_evaluation_and_play_take_only_legal_actions(script, tmp_path, source):
    script.train(tmp_path, stop_at=40, norm_obs=True, eval_every=16, **doors(source=source))
    script.resume(tmp_path)
    assert play.main([str(tmp_path)]) == 0
    assert play.main([str(tmp_path), "--random"]) == 0


def test_learning_uses_the_mask_that_acting_did(script, tmp_path):
    """With one legal action there is nothing to choose, so the actor must get no gradient."""
    untrained = script.train(tmp_path / "frozen", learning_rate=0, **doors(source="info")).parts["agent"]
    trained = script.train(tmp_path / "run", **doors(source="info")).parts["agent"]
    for before, after in zip(untrained.actor.parameters(), trained.actor.parameters(), strict=True):
        assert before.equal(after)
    assert not untrained.critic[-1].bias.equal(trained.critic[-1].bias)


@pytest.mark.parametrize(
    ("kwargs", "words"),
    [
        ({"source": None}, "The env gave no mask"),
        ({"source": "info", "mask": [1, 1, 1]}, "The mask has 3 entries"),
        ({"source": "info", "mask": [1, 1, 1, 1, 1, 1, -1e9]}, "must hold 1 or True"),
        ({"source": "info", "mask": [1, 1, 1, 0, 0, 0, 0]}, "no legal action"),
    ],
)
def test_a_mask_that_cannot_work_is_refused(script, tmp_path, kwargs, words):
    assert words in refused(script, tmp_path, **doors(**kwargs))
