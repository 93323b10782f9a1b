"""Which scripts fit an env, and a command to start with."""

import numbers
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from ...core.scripts import our_script
from ...core.words import command_line
from ...wrappers import HybridActions, MultiDiscreteActions, is_hybrid
from .findings import Finding
from .spaces import is_image, leaves

ANY_ACTION = ["ppo_lstm", "a2c", "acktr", "reinforce"]
RECURRENT = ["ppo_lstm", "dreamer"]
CHOICES = "plainrl.benchmark.wrappers:MultiDiscreteActions"
HYBRID = "plainrl.benchmark.wrappers:HybridActions"
ATARI = ["ppo_atari", "dqn_atari", "rainbow_atari"]


def has_goals(env: gym.Env) -> bool:
    """Whether it has what hindsight relabelling needs."""
    space = env.observation_space
    parts = space.spaces if isinstance(space, gym.spaces.Dict) else {}
    shows_goals = all(isinstance(parts.get(key), Box) for key in ("achieved_goal", "desired_goal"))
    return shows_goals and env.has_wrapper_attr("compute_reward")


def fitting_scripts(env: gym.Env, masked: bool, has_cost: bool) -> list[str]:
    """Those that see the whole observation and can act in the env, with the one to try first in front."""
    space = env.action_space
    continuous = isinstance(space, Box) and space.low.dtype.kind == "f"
    bounded = isinstance(space, Box) and continuous and space.is_bounded()
    if not continuous and not isinstance(space, Discrete | MultiDiscrete | MultiBinary):
        return []
    if masked and not continuous:
        return ["ppo_masked"]
    observed = env.observation_space
    if any(is_image(part) for _, part in leaves(observed)):
        if type(env.unwrapped).__name__ == "AtariEnv" and isinstance(space, Discrete):
            return ATARI
        one_image = isinstance(observed, Box) and len(observed.shape) <= 3 and observed.is_bounded()
        if one_image and bounded:
            return ["ppo_vision", "sac_ae", "dreamer"]
        if one_image and isinstance(space, Discrete):
            return ["ppo_vision", "dreamer"]
        return ["ppo_vision"]
    ppo = ["ppo_continuous", "ppo_lagrangian"] if has_cost else ["ppo_continuous"]
    if bounded:
        hindsight = ["sac_her"] if has_goals(env) else []
        return [*hindsight, *ppo, "sac", "td3", "ddpg", "dreamer", *ANY_ACTION]
    if continuous:
        return [*ppo, *ANY_ACTION]
    if isinstance(space, Discrete):
        return ["ppo_discrete", "dqn", "dreamer", *ANY_ACTION]
    return ["ppo_discrete", *ANY_ACTION]


def alternatives(scripts: list[str], info: dict[str, Any]) -> list[str]:
    """For the needs that random play cannot show. `info` is that of an episode's last step."""
    lines = []
    recurrent = [name for name in RECURRENT if name in scripts]
    if "ppo_vision" in scripts:
        recurrent.insert(0, "ppo_lstm --norm-obs (which flattens an image, and so suits a small one)")
    if recurrent:
        lines.append(f"If the agent must remember what it saw, take {' or '.join(recurrent)}.")
    values = [value for key, value in info.items() if key not in ("success", "is_success")]
    has_figure = any(isinstance(value, numbers.Real | np.bool_) for value in values)
    if has_figure and "ppo_continuous" in scripts:
        lines.append("If a figure in the info must stay under a limit, take ppo_lagrangian with --cost-key.")
    return lines


def with_usable_actions(env: gym.Env) -> gym.Env | None:
    """The env in the wrapper that turns its actions into a Box or into choices, if that can."""
    wrapper = HybridActions if is_hybrid(env.action_space) else MultiDiscreteActions
    try:
        return wrapper(env)
    except ValueError:
        return None


def needs_wrapper(space: gym.Space) -> Finding:
    wrapper = CHOICES
    effect = "presents each of its numbers as a choice"
    if is_hybrid(space):
        wrapper = HYBRID
        effect = "presents it as one Box: the parameters, and a score for each option of a choice"
    remedy = f"Add --env-wrappers {wrapper}, which {effect}."
    return Finding(f"The scripts cannot act in {space} as it is.", remedy, fault=False, wrapper=(wrapper,))


def no_script(space: gym.Space) -> Finding:
    remedy = "Offer a Box of floats, Discrete or MultiDiscrete in a gymnasium.ActionWrapper, named in --env-wrappers."
    return Finding(f"No script can act in {space}.", remedy)


def first_command(script: str, env_flags: list[str], findings: list[Finding]) -> str:
    """`env_flags` ends with the user's --env-wrappers, if there are any, so that a remedy's wrapper can join them."""
    words = ["plainrl", script, *env_flags]
    defaults = our_script(script).Args()
    for finding in findings:
        if finding.wrapper:
            if "--env-wrappers" not in words:
                words.append("--env-wrappers")
            words += finding.wrapper
    if any(finding.norm_obs for finding in findings) and not getattr(defaults, "norm_obs", True):
        words.append("--norm-obs")
    if any(finding.one_env for finding in findings):
        words += ["--num-envs", "1", "--eval-episodes", "0"]
        if hasattr(defaults, "num_steps"):
            words += ["--num-steps", str(defaults.num_envs * defaults.num_steps)]  # a rollout of the usual size
    return command_line(words)
