"""A relabelled step keeps whatever did not depend on the goal."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from harness import assert_same_run, refusal, refused

pytestmark = pytest.mark.only("Goals")


class Line(gym.Env):
    """A point moves towards a goal on a line. A step costs 1 until it is there."""

    observation_space = Dict({key: Box(-1, 1, (1,)) for key in ("observation", "achieved_goal", "desired_goal")})
    action_space = Box(-1, 1, (1,))

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (np.abs(achieved - desired).sum(-1) > 0.1)

    def observe(self):
        return {"observation": self.place, "achieved_goal": self.place, "desired_goal": self.goal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-0.9, 0.9, (2, 1)).astype("f")
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.place = (self.place + 0.5 * action).clip(-1, 1)
        self.steps += 1
        info = {"effort": float(action[0] ** 2)}
        reward = float(self.compute_reward(self.place, self.goal, info))
        return self.observe(), reward, False, self.steps == 10, info


class Cliff(Line):
    """Arriving ends an episode. So does touching an edge, which costs 100."""

    def compute_terminated(self, achieved, desired, info):
        return np.abs(achieved - desired).sum(-1) <= 0.1

    def step(self, action):
        obs, reward, _, truncated, info = super().step(action)
        fell = bool(abs(self.place[0]) == 1)
        return obs, reward - 100 * fell, fell or reward == 0, truncated, info


class GoalsAtTheEdge(Cliff):
    """A step often arrives and falls at once."""

    def reset(self, **keywords):
        super().reset(**keywords)
        self.goal = np.float32([self.np_random.choice([0.95, 0, 0.1])])
        return self.observe(), {}


class Bonus(Cliff):
    """Arriving pays more than compute_reward says."""

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + 5 * (reward == 0), *rest


class EffortInInfo(Line):
    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, desired, info) - info["effort"]


class EffortWithDefault(Line):
    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, desired, info) - info.get("effort", 0)


class EffortInStep(Line):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward - action[0] ** 2, *rest


class OneGoalAtATime(Line):
    def compute_reward(self, achieved, desired, info):
        return 0.0 if abs(achieved - desired) <= 0.1 else -1.0


def flags_for(env, **flags):
    return {"env_id": f"{__name__}:{env.__name__}", "buffer_size": 200, "extra_reward": "refuse"} | flags


def relabelled_batch(script, folder, env, **flags):
    """With whether each step has reached its goal, old or new."""
    run = script.train(folder, **flags_for(env, learning_starts=999, batch_size=500, **flags))
    goals = script.module.Goals(run.eval_env, run.args)
    batch = script.module.sample_batch(run.parts["agent"], run.parts["buffer"], goals, run.rng, run.args)
    return batch, (batch.next_obs[:, 0] - batch.next_obs[:, 1]).abs() <= 0.1


@pytest.mark.parametrize("env", [Cliff, GoalsAtTheEdge])
def test_a_fall_still_ends_the_episode_and_still_costs(script, tmp_path, env):
    batch, arrived = relabelled_batch(script, tmp_path, env, total_timesteps=900)
    fell = batch.next_obs[:, 0].abs() == 1
    assert (fell & arrived).any()
    assert torch.equal(batch.reward, arrived.float() - 1 - 100 * fell)
    assert torch.equal(batch.terminated.bool(), arrived | fell)


@pytest.mark.parametrize(
    ("env", "extra"), [(EffortInInfo, "refuse"), (EffortWithDefault, "refuse"), (EffortInStep, "keep")]
)
def test_a_step_keeps_its_own_cost_of_effort(script, tmp_path, env, extra):
    batch, arrived = relabelled_batch(script, tmp_path, env, extra_reward=extra)
    torch.testing.assert_close(batch.reward, arrived.float() - 1 - batch.action[:, 0] ** 2)


def test_a_reward_that_takes_no_batch_is_asked_for_each_goal(script, tmp_path):
    batch, arrived = relabelled_batch(script, tmp_path, OneGoalAtATime, num_envs=4)
    assert torch.equal(batch.reward, arrived.float() - 1)


def test_the_kept_infos_survive_a_resume(script, tmp_path):
    script.train(tmp_path / "whole", **flags_for(EffortInInfo))
    script.train(tmp_path / "cut", stop_at=40, **flags_for(EffortInInfo))
    script.resume(tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.parametrize(
    "flags",
    [
        flags_for(EffortInStep),
        flags_for(Line, env_wrappers=["gymnasium.wrappers:ClipReward", '{"min_reward": -0.5}']),
        flags_for(Bonus, total_timesteps=900, learning_starts=999),
    ],
)
def test_any_other_difference_between_step_and_compute_reward_is_refused(script, tmp_path, flags):
    assert "--extra-reward keep" in refusal(script, lambda: script.train(tmp_path, **flags))


def test_an_env_without_goals_is_named(script, tmp_path):
    assert "try sac.py" in refused(script, tmp_path, env_id="Pendulum-v1", env_kwargs={})
