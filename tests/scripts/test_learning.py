"""Each script learns its smoke task, and would fail the test if it did not learn."""

import pytest
from harness import BY_NAME, metrics

from benchmark.checking.learning import learns


@pytest.mark.no_env
def test_learns_its_smoke_task(script, tmp_path):
    learns(script, tmp_path)


@pytest.mark.no_env
def test_fails_it_with_a_learning_rate_of_zero(script, tmp_path):
    curve = script.frozen_run(tmp_path)
    assert max(value for _, value in curve) < script.row.threshold, curve


@pytest.mark.only(lambda script: "discrete" in script.actions)
def test_learns_the_lowest_action_of_a_shifted_space(script, tmp_path):
    flags = script.known(learning_rate=0.02, gamma=0.0, total_timesteps=400, eval_epsilon=0, margin_coef=0, epsilon=0.5)
    flags |= script.known(buffer_size=400, batch_size=16, exploration_fraction=1, max_kl=0.05)
    if script.has("max_kl"):
        flags["learning_rate"] = 1
    script.train(tmp_path, **script.probe(action="shifted", pays="lowest", shows="nothing"), **flags)  # 2 would raise
    assert metrics(tmp_path, "eval/return")[-1][1] == 7


def test_ppo_without_a_memory_cannot_recall(tmp_path):
    script = BY_NAME["ppo_discrete"]
    args, options = script.settings(BY_NAME["ppo_lstm"].smoke_flags() | {"total_timesteps": 5000, "run_dir": tmp_path})
    agent, env, outcomes = script.module.train(args, options), script.module.make_env(args), {}
    for seed in range(10):
        obs, _ = env.reset(seed=seed)
        for _ in range(6):
            obs, reward, *_ = env.step(agent.act(obs))
        outcomes[env.unwrapped.cue] = reward
    assert sorted(outcomes.values()) == [-1, 1]  # it gives the same answer to both cues


def test_dqn_does_not_open_the_lock_on_the_budget_of_dqfd(tmp_path):
    script = BY_NAME["dqn"]
    flags = "--env-id envs:Lock-v0 --total-timesteps 1800 --learning-starts 0 --train-frequency 4 --n-step 10"
    script.module.train(*script.module.parse_flags([*flags.split(), f"--run-dir={tmp_path}"]))
    assert {value for _, value in metrics(tmp_path, "charts/episodic_return") + metrics(tmp_path, "eval/return")} == {0}


def test_ppo_discrete_crosses_the_frozen_lake(tmp_path):
    script = BY_NAME["ppo_discrete"]
    flags = "--env-id FrozenLake-v1 --total-timesteps 1e5 --learning-rate 2e-3 --num-envs 16 --num-steps 64"
    flags += " --eval-every 5000 --eval-episodes 100 --stop-return 0.6"  # random play gets 0.014, the best 0.74
    script.module.train(*script.module.parse_flags([*flags.split(), f"--run-dir={tmp_path}"]))
    assert metrics(tmp_path, "eval/return")[-1][1] >= 0.6
