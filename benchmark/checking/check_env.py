"""Test an env before training on it: Gymnasium's or PettingZoo's own checker, and what hurts learning or a resumed run.

It plays at random, names each fault with its remedy, and gives a command to start with. It takes vectorised envs and
games with turns too. The exit status is 1 if there is a fault, and 0 if there are only notes.
"""

import contextlib
import functools
import statistics
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import ale_py
import gymnasium as gym
import tyro

from ..core.configs import parse_object
from ..core.console import say
from ..core.env_api import Unusable
from ..core.envs import EnvMistake, look_in_current_folder, make_user_env
from .env_checks import teams, turns, vectors
from .env_checks.advice import (
    alternatives,
    first_command,
    fitting_scripts,
    needs_wrapper,
    no_script,
    with_usable_actions,
)
from .env_checks.endings import ending_findings
from .env_checks.episodes import Episode, Observer, survey
from .env_checks.findings import Finding
from .env_checks.repeats import first_difference, opening, repeat_findings
from .env_checks.standard import gymnasium_findings
from .env_checks.values import reward_findings, scale_findings, space_findings, stray_findings


@dataclass
class Flags:
    env_id: tyro.conf.Positional[str]  # a Gymnasium id, my_module:MyEnv-v0, or my_module:name of a class or function
    env_kwargs: str = "{}"  # a JSON object for the env's constructor
    env_wrappers: list[str] = field(default_factory=list)  # each module:name, with a JSON object after it if need be
    steps: int = 5000  # of random play; the checks then repeat up to three quarters as many
    seconds: float = 20.0  # end the random play after this long, if the env is slow


@dataclass
class Report:
    """Filled as the checks go, so that one which cannot finish loses nothing of the others."""

    facts: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    scripts: list[str] = field(default_factory=list)
    alternatives: list[str] = field(default_factory=list)  # to the first script, each with its condition


def env_flags(flags: Flags) -> list[str]:
    """The env as a script's command line names it."""
    words = ["--env-id", flags.env_id]
    if flags.env_kwargs != "{}":
        words += ["--env-kwargs", flags.env_kwargs]
    if flags.env_wrappers:
        words += ["--env-wrappers", *flags.env_wrappers]
    return words


def checked_keywords(flags: Flags) -> dict[str, Any]:
    """Raises ValueError at a bad flag."""
    if flags.env_id == "sums" or flags.env_id.lower().endswith(".jsonl"):
        raise ValueError("This checks envs, and does not apply to prompts. `plainrl grpo` checks those as it starts")
    if flags.steps < 1:
        raise ValueError(f"--steps must be at least 1, not {flags.steps}")
    if not flags.seconds > 0:
        raise ValueError(f"--seconds must be above 0, not {flags.seconds}")
    return parse_object(flags.env_kwargs, "--env-kwargs")


def describe_play(episodes: list[Episode]) -> dict[str, str]:
    steps = sum(map(len, episodes))
    ended = [episode for episode in episodes if episode.terminated or episode.truncated]
    facts = {"random play": f"{steps:,} steps"}
    if ended:
        length = statistics.fmean(map(len, ended))
        score = sum(sum(episode.rewards) for episode in ended) / len(ended)
        facts["random play"] += f"; episodes {len(ended):,}, mean length {length:,.1f}, mean return {score:.4g}"
        if ended[0].last_info:
            facts["last info"] = ", ".join(map(str, ended[0].last_info))
    speed = steps / sum(episode.seconds for episode in episodes)
    facts["speed"] = f"{speed:,.{0 if speed >= 10 else 2}f} steps a second in one env, resets included"
    return facts


def refuse_normalizers(env: Any) -> None:
    """At any depth, as the scripts do. Running statistics would also make every episode differ from its repetition."""
    while isinstance(env, gym.Wrapper):
        if hasattr(env, "obs_rms") and getattr(env, "update_running_mean", True):
            what = "NormalizeObservation learns in training, and would start afresh in evaluation and in play."
            raise Unusable(what, "Take it out. Use --norm-obs, which is saved with the agent, or a fixed scale.")
        if hasattr(env, "return_rms"):
            what = "NormalizeReward would distort the returns of evaluation."
            raise Unusable(what, "Take it out. Use --norm-reward, or name it in --train-wrappers.")
        env = env.env


def play_findings(observer: Observer, episodes: list[Episode]) -> Iterator[Finding]:
    yield from stray_findings(observer, episodes)
    yield from scale_findings(observer, episodes)
    yield from reward_findings(episodes)
    yield from ending_findings(episodes)


def examine_one_agent(make: Callable[[], gym.Env], flags: Flags, report: Report) -> None:
    with make() as env:
        report.facts["observations"] = str(env.observation_space)
        report.facts["actions"] = str(env.action_space)
        refuse_normalizers(env)
        observer = Observer(env.observation_space)
        episodes = survey(env, observer, flags.steps, flags.seconds)
        report.facts |= describe_play(episodes)
        report.findings += space_findings(env.observation_space, observer)
        report.findings += play_findings(observer, episodes)
        repeated = opening(episodes)
        on_used_env = first_difference(env, observer, repeated)
        report.findings += gymnasium_findings(env)
        masked = any(episode.masked for episode in episodes)
        has_cost = any("cost" in episode.last_info for episode in episodes)
        scripts = fitting_scripts(env, masked, has_cost)
        if not scripts and (wrapped := with_usable_actions(env)):
            report.findings.append(needs_wrapper(env.action_space))
            scripts = fitting_scripts(wrapped, masked, has_cost)
        if not scripts:
            report.findings.append(no_script(env.action_space))
    report.findings += repeat_findings(make, observer, repeated, on_used_env)
    report.scripts = scripts
    report.alternatives = alternatives(scripts, episodes[0].last_info)


def examine_team(flags: Flags, keywords: dict[str, Any], report: Report) -> None:
    make = functools.partial(teams.make_agents, flags.env_id, keywords, flags.env_wrappers)
    with make() as env:
        agents: Any = env.unwrapped
        observer = Observer(env.observation_space)
        episodes = survey(env, observer, flags.steps, flags.seconds)
        report.facts |= teams.describe_agents(agents) | describe_play(episodes)
        report.findings += play_findings(observer, episodes)
        report.findings += teams.shared_reward_findings(agents)
        report.findings += teams.state_findings(agents.game)
        repeated = opening(episodes)
        on_used_env = first_difference(env, observer, repeated)
        report.findings += teams.pettingzoo_findings(agents.game)
    report.findings += map(teams.reworded, repeat_findings(make, observer, repeated, on_used_env))
    are_rivals = 0 < agents.paid_steps == agents.zero_sum_steps
    script_flags = {"env_id": flags.env_id, "env_kwargs": keywords, "env_wrappers": flags.env_wrappers}
    report.scripts, findings = teams.team_scripts(are_rivals, **script_flags)
    report.findings += findings


def examine_vector(vector: Any, flags: Flags, report: Report) -> None:
    with contextlib.closing(vector.env):
        observer = Observer(vector.env.single_observation_space)
        found = vectors.survey(vector, observer, flags.steps, flags.seconds)
    report.facts |= vectors.describe(vector) | describe_play(found.episodes)
    report.findings += map(vectors.reworded, play_findings(observer, found.episodes))
    report.findings += vectors.autoreset_findings(vector, found)
    report.findings += vectors.use_findings(vector)
    report.scripts = vectors.fitting_scripts(vector)


def examine(flags: Flags, keywords: dict[str, Any], report: Report) -> None:
    """No multi-agent env passes for one agent's. Asking first would open every env once more."""
    if turns.has_turns(flags.env_id, keywords):
        report.scripts = turns.examine(flags.env_id, keywords, flags.env_wrappers, report.facts, report.findings)
        return
    if vector := vectors.open_vector(flags.env_id, keywords, flags.env_wrappers):
        examine_vector(vector, flags, report)
        return
    try:
        examine_one_agent(functools.partial(make_user_env, flags.env_id, keywords, flags.env_wrappers), flags, report)
        return
    except Exception:
        if not teams.is_multi_agent(flags.env_id, keywords):
            raise
    report.facts.clear()
    report.findings.clear()
    examine_team(flags, keywords, report)


def show(report: Report, flags: Flags) -> None:
    for name, fact in report.facts.items():
        say(f"{name:<14}{fact}")
    for finding in sorted(report.findings, key=lambda finding: not finding.fault):
        say(f"\n{finding}")
    faults = sum(finding.fault for finding in report.findings)
    say(f"\n{flags.env_id}: {faults or 'no'} {'fault' if faults == 1 else 'faults'} found.")
    for line in report.alternatives:
        say(line)
    if report.scripts:
        say(f"Scripts that fit: {', '.join(report.scripts)}. Start with:")
        say(first_command(report.scripts[0], env_flags(flags), report.findings))


def main(argv: list[str] | None = None) -> int:
    words = [word for word in (sys.argv[1:] if argv is None else argv) if word != "--env-id"]  # the scripts' habit
    flags = tyro.cli(Flags, args=words, description=__doc__)
    try:
        keywords = checked_keywords(flags)
    except ValueError as error:
        say(f"{error}.", sys.stderr)
        return 2
    gym.register_envs(ale_py)
    look_in_current_folder()
    report = Report()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="gymnasium")  # its checker repeats them, and they become notes
            examine(flags, keywords, report)
    except Unusable as error:
        report.findings.append(Finding(error.what, error.remedy))
    except EnvMistake as error:
        report.findings.append(Finding(str(error)))
    except Exception:
        report.findings.append(Finding(traceback.format_exc().strip(), "Fix this, and check again."))
    show(report, flags)
    return int(any(finding.fault for finding in report.findings))
