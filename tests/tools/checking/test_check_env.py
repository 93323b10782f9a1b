"""`plainrl check-env` names each fault of an env, passes a sound one, and suggests a command that runs."""

import shlex

import gymnasium as gym
import numpy as np
import pytest
from harness import BY_NAME
from quirks import Steady

from benchmark.checking import check_env


class CarriesOver(Steady):
    def pay(self):
        return float(self.steps)


class DiesOfOldAge(Steady):
    def step(self, action):
        obs, reward, _, truncated, info = super().step(action)
        return obs, reward, truncated, False, info


class DiesByItsClock(DiesOfOldAge):
    def observe(self):
        return np.float32([self.t / 4, 0])


class Reads(Steady):
    def __init__(self, offset=0.0, spread=1.0, bound=np.inf):
        super().__init__()
        self.offset = float(offset)
        self.spread = spread
        self.observation_space = gym.spaces.Box(-bound, bound, (2,), np.float64)

    def observe(self):
        return self.offset + self.spread * self.np_random.uniform(-1, 1, 2)


class SharesItsClock(Steady):
    clock = 0

    def reset(self, *, seed=None, options=None):
        SharesItsClock.clock = 0
        return super().reset(seed=seed)

    def pay(self):
        SharesItsClock.clock += 1
        return float(SharesItsClock.clock)


class Crashes(Steady):
    def pay(self):
        return 1 / 0


def normalized_deep_inside():
    return gym.wrappers.ClipReward(gym.wrappers.NormalizeObservation(gym.make("CartPole-v1")), 0, 1)


def scaled_inside():
    return gym.wrappers.NormalizeReward(gym.make("CartPole-v1"))


def checked(capsys, env_id, *flags):
    env_id = f"{__name__}:{env_id.__name__}" if isinstance(env_id, type) else env_id
    status = check_env.main([env_id, "--steps=200", *flags])
    return status, capsys.readouterr().out


def train_as_suggested(output, folder):
    program, name, *flags = shlex.split(output.splitlines()[-1])
    assert program == "plainrl"
    module = BY_NAME[name].module
    module.train(*module.parse_flags([*flags, "--total-timesteps=1", f"--run-dir={folder}"]))
    assert (folder / "checkpoint.pt").exists()


@pytest.mark.parametrize(
    ("env_id", "first"),
    [
        ("CartPole-v1", "ppo_discrete"),
        ("Pendulum-v1", "ppo_continuous"),
        ("benchmark.checking.envs.goals:Reach", "sac_her"),
        ("Taxi-v4", "ppo_masked"),
        ("envs:Market-v0", "ppo_masked"),
        ("quirks:Cockpit", "ppo_vision"),
        ("minigrid:MiniGrid-Empty-5x5-v0", "ppo_vision"),
        ("ALE/Pong-v5", "ppo_atari"),
        (DiesByItsClock, "ppo_continuous"),
    ],
)
def test_a_sound_env_passes_and_gets_the_script_that_fits(capsys, env_id, first):
    status, output = checked(capsys, env_id)
    assert status == 0, output
    assert "steps a second" in output
    assert output.splitlines()[-1].startswith(f"plainrl {first} --env-id ")


def test_only_an_env_with_a_cost_gets_the_script_for_a_limit(capsys):
    assert "ppo_lagrangian" in checked(capsys, "benchmark.checking.envs.constrained:Throttle")[1]
    assert "ppo_lagrangian" not in checked(capsys, "Pendulum-v1")[1]


class RunsHot(Steady):
    def step(self, action):
        return *super().step(action)[:4], {"hot": 1}


class PaysNothing(Steady):
    def pay(self):
        return 0.0


@pytest.mark.parametrize(
    ("env_id", "words"),
    [
        (RunsHot, "take ppo_lagrangian with --cost-key."),
        (PaysNothing, "gail learns from demonstrations."),
        ("CartPole-v1", "remember what it saw, take ppo_lstm or dreamer."),
        ("benchmark.checking.envs.tasks:LargeCatch", "and so suits a small one) or dreamer."),
    ],
)
def test_a_need_that_random_play_cannot_show_has_its_script_named(capsys, env_id, words):
    assert words in checked(capsys, env_id)[1]


@pytest.mark.parametrize(
    ("env_id", "kwargs", "words"),
    [
        ("quirks:GlobalDice", "{}", "It draws from np.random and random"),
        (CarriesOver, "{}", "State is carried between episodes"),
        (SharesItsClock, "{}", "Two envs disturb each other"),
        (DiesOfOldAge, "{}", "report it as truncated"),
        (Reads, '{"bound": 0.5}', "obs is outside Box"),
        (Reads, '{"offset": "nan"}', "obs is NaN or infinite"),
        (Reads, '{"offset": 1e6}', "reaches 1e+06"),
        (Reads, '{"spread": 1e-5}', "no number varies by more than"),
        ("quirks:OldReset", "{}", "old Gym API"),
        ("quirks:OldStep", "{}", "step returns four values"),
        ("quirks:TwoRewards", "{}", "is not one number"),
        (f"{__name__}:normalized_deep_inside", "{}", "Use --norm-obs"),
        (f"{__name__}:scaled_inside", "{}", "Use --norm-reward"),
        (Crashes, "{}", "ZeroDivisionError"),
        ("NoSuchEnv-v0", "{}", "Cannot make NoSuchEnv-v0"),
    ],
)
def test_each_fault_is_named(capsys, env_id, kwargs, words):
    status, output = checked(capsys, env_id, "--env-kwargs", kwargs)
    assert status == 1
    assert words in output


def test_the_suggested_command_leaves_out_a_space_that_no_network_takes(capsys, tmp_path):
    _, output = checked(capsys, "quirks:Instructed")
    train_as_suggested(output, tmp_path / "run")


def test_the_suggested_command_opens_one_env_where_only_one_can_be(capsys, tmp_path):
    status, output = checked(capsys, "quirks:Exclusive", "--env-kwargs", f'{{"port": "{tmp_path.as_posix()}/port"}}')
    assert status == 0
    train_as_suggested(output, tmp_path / "run")


@pytest.mark.parametrize("flags", [["--steps=0"], ["--seconds=0"], ["--env-kwargs=[1]"]])
def test_a_bad_flag_is_named(capsys, flags):
    assert check_env.main(["CartPole-v1", *flags]) == 2
    assert flags[0].partition("=")[0] in capsys.readouterr().err
