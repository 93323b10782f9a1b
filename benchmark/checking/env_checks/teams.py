"""What is particular to a PettingZoo parallel env, or a Gymnasium env of Tuples: making it, and which scripts fit."""

import contextlib
import dataclasses
import inspect
import io
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
from gymnasium.spaces import Tuple

from ...core.env_api import Unusable
from ...core.envs import find_env, find_wrappers, wrap
from ...core.scripts import our_script
from .findings import Finding
from .games import API, AllAgents

SCRIPTS = ("mappo", "qmix", "dqn_multiagent")
IN_PETTINGZOO = {  # a remedy's words for a Gymnasium env, and for a parallel one
    "Call super().reset(seed=seed), and draw": "In reset, make a generator from the seed. Draw",
    "self.np_random": "a generator of the env's own",
}


def bare_game(env_id: str, keywords: dict[str, Any]) -> Any:
    found: Any = find_env(env_id)
    keywords = {name: value for name, value in keywords.items() if name != "max_episode_steps"}
    if isinstance(found, str):
        return gym.make(found, disable_env_checker=True, **keywords)
    return found.entry_point(**keywords)


def has_tuples(game: Any) -> bool:
    return isinstance(game.action_space, Tuple) and isinstance(game.observation_space, Tuple)


def is_multi_agent(env_id: str, keywords: dict[str, Any]) -> bool:
    """False too if it cannot be made."""
    answer = False
    with contextlib.suppress(Exception), contextlib.closing(bare_game(env_id, keywords)) as game:
        answer = callable(game.action_space) or has_tuples(game)
    return answer


def is_gymnasiums(wrapper: Any) -> bool:
    return inspect.isclass(wrapper) and issubclass(wrapper, gym.Env)


def make_agents(env_id: str, keywords: dict[str, Any], wrapper_words: Sequence[str]) -> gym.Env:
    """Without Gymnasium's wrappers, which a script puts around an observation of its own making."""
    mappo = our_script("mappo")
    game = bare_game(env_id, keywords)
    try:
        game = mappo.as_parallel(game)
        mappo.require_parallel(game, env_id)
    except mappo.RunError as error:
        raise Unusable(str(error), "") from error
    wrappers = [pair for pair in find_wrappers(wrapper_words) if not is_gymnasiums(pair[0])]
    saved_parts = [game] if isinstance(game, mappo.ForagingGame) else []
    env = AllAgents(wrap(game, wrappers), saved_parts)
    limit = keywords.get("max_episode_steps")
    return gym.wrappers.TimeLimit(env, limit) if limit else env


def describe_agents(agents: AllAgents) -> dict[str, str]:
    """Agents with equal spaces are described together."""
    kinds: dict[str, list[str]] = {}
    for member in agents.members:
        spaces = f"sees {agents.game.observation_space(member)}, acts in {agents.game.action_space(member)}"
        kinds.setdefault(spaces, []).append(str(member))
    lines = []
    for spaces, names in kinds.items():
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        lines.append(f"{', '.join(names[:3])}{more}: {spaces}")
    state = getattr(agents.game, "state_space", None)
    return {
        "agents": ("\n" + " " * 14).join(lines),
        "state": "none, so a central critic sees all the observations" if state is None else str(state),
        "action masks": "yes" if agents.is_masked else "none",
    }


def shared_reward_findings(agents: AllAgents) -> Iterator[Finding]:
    if 0 < agents.paid_steps == agents.shared_steps:
        what = "All agents get the same reward. A return, here and in training, is their sum: it counts once for each."
        yield Finding(what, f"For the team's own score, read eval/return/{agents.members[0]}.", fault=False)


def state_findings(game: Any) -> Iterator[Finding]:
    """For an env that has been reset."""
    with contextlib.suppress(Exception):  # PettingZoo's own state() raises
        if getattr(game, "state_space", None) is None and game.state() is not None:
            what = "The env has a state() but no state_space, so no critic or mixer will see it."
            yield Finding(what, "Set self.state_space in the constructor.", fault=False)


def pettingzoo_findings(game: Any) -> Iterator[Finding]:
    """Its own test, which stops at the first rule that is broken. The scripts need only the rules checked before."""
    if not any(kind.__module__.startswith("pettingzoo.") for kind in type(game).__mro__):
        return
    from pettingzoo.test import parallel_api_test

    texts = []
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("always", UserWarning)
        try:
            parallel_api_test(game, num_cycles=100)
        except Exception as error:
            texts.append(str(error) or repr(error))
    for text in dict.fromkeys([*texts, *(str(warning.message) for warning in caught)]):
        yield Finding(f"PettingZoo's test: {text}", f"The scripts do not depend on this. {API}", fault=False)


def reworded(finding: Finding) -> Finding:
    remedy = finding.remedy
    for words, own in IN_PETTINGZOO.items():
        remedy = remedy.replace(words, own)
    return dataclasses.replace(finding, remedy=remedy)


def team_scripts(are_rivals: bool, **flags: Any) -> tuple[list[str], list[Finding]]:
    """Those that can build an agent for the env with these flags, and why if none can."""
    scripts = []
    refusals = []
    for name in SCRIPTS:
        script = our_script(name)
        args = script.Args(**flags)
        try:
            with script.make_env(args) as env:
                script.Agent(env, args)
            scripts.append(name)
        except Exception as error:
            refusals.append(f"{name}: {str(error).splitlines()[0] if str(error) else repr(error)}")
    findings = []
    if are_rivals:
        what = "The agents' rewards always sum to 0, and mappo and qmix learn from that sum alone."
        findings.append(Finding(what, "Only dqn_multiagent gives each agent its own.", fault=False))
        scripts = [name for name in scripts if name == "dqn_multiagent"]
    if not scripts:
        findings.append(Finding("No script fits.", "\n".join(refusals)))
    return scripts, findings
