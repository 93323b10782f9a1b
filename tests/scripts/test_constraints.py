"""PPO-Lagrangian keeps its limit, keeps only a policy that does, and refuses an env with no cost."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from harness import metrics, refused

pytestmark = pytest.mark.only("lagrangian_advantage")


def train(script, folder, **flags):
    script.train_from_python(**(script.smoke_flags() | {"run_dir": folder, "eval_every": 800} | flags))
    costs = dict(metrics(folder, "eval/sum/cost"))
    return [(step, value, costs[step]) for step, value in metrics(folder, "eval/return")]


@pytest.mark.parametrize("flags", [{}, {"pid": True, "pid_kp": 0.2, "pid_ki": 0.02}], ids=["adam", "pid"])
def test_the_cost_swings_about_the_limit_and_the_best_policy_keeps_it(script, tmp_path, flags):
    evaluations = train(script, tmp_path, **flags)
    assert np.mean([cost for _, cost in metrics(tmp_path, "charts/sum/cost")[-600:]]) < 1.5
    within = [value for _, value, cost in evaluations if cost <= 1]
    assert max(value for _, value, _ in evaluations) > max(within) > 4.9
    assert torch.load(tmp_path / "best.pt")["return"] == pytest.approx(max(within))


def test_without_a_price_the_limit_is_broken_and_no_policy_is_best_or_stops_the_run(script, tmp_path):
    evaluations = train(script, tmp_path, multiplier_lr=0, stop_return=0, total_timesteps=4000)
    step, value, cost = evaluations[-1]
    assert step == 4000
    assert value > 9
    assert cost > 4.5
    assert not (tmp_path / "best.pt").exists()


@pytest.mark.parametrize("eval_episodes", [1, 0])
def test_an_env_with_no_cost_is_refused(script, tmp_path, eval_episodes):
    with pytest.raises(script.module.RunError, match=r'no info\["cost"\].*\n.*SpeedLimit'):
        script.train(tmp_path / "run", env_id="Pendulum-v1", eval_episodes=eval_episodes)
    assert (tmp_path / "run").exists() == (eval_episodes == 0)  # with no env to spare, the first step finds it


def test_the_cost_may_have_another_key(script, tmp_path):
    class Hot(gym.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"hot": 2, "cost": 7, "sum/cost": 7}

    flags = {"env_id": "Pendulum-v1", "env_kwargs": {"max_episode_steps": 5}, "env_wrappers": [Hot]}
    script.train_from_python(run_dir=tmp_path, cost_key="hot", total_timesteps=1, num_steps=64, num_envs=1, **flags)
    assert {cost for _, cost in metrics(tmp_path, "charts/sum/cost") + metrics(tmp_path, "eval/sum/cost")} == {10}


@pytest.mark.parametrize("cost", [None, "1", np.nan, [1, 2]])
def test_a_cost_that_is_not_one_number_is_refused(script, tmp_path, cost):
    class Cost(gym.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"cost": cost}

    with pytest.raises(script.module.RunError, match="must be one finite number"):
        script.train_from_python(run_dir=tmp_path, env_id="Pendulum-v1", env_wrappers=[Cost])


@pytest.mark.parametrize("pid", [False, True])
def test_fine_tuning_starts_from_the_parents_price(script, tmp_path, pid):
    parent = script.train(tmp_path / "parent", multiplier_init=3, total_timesteps=16)
    child = script.train(tmp_path / "child", init_from=tmp_path / "parent", pid=pid, cost_limit=0, total_timesteps=16)
    assert child.parts["multiplier"].price == pytest.approx(parent.parts["multiplier"].price, abs=0.05)
    assert child.parts["multiplier"].price > 2.9


def test_an_action_repeat_hides_no_cost(script, tmp_path):
    repeat = ["benchmark.wrappers:ChosenRepeat", '{"repeats": [4]}']
    flags = {"env_id": "benchmark.checking.envs.constrained:Throttle", "env_kwargs": {}, "learning_rate": 0}
    assert "SumInfo" in refused(script, tmp_path, **flags, env_wrappers=repeat)
    script.train(tmp_path / "run", **flags, env_wrappers=["benchmark.wrappers:SumInfo", '{"keys": "cost"}', *repeat])
    assert metrics(tmp_path / "run", "eval/sum/cost") == [(96, pytest.approx(2.5, abs=0.1))]  # half throttle, on ice
