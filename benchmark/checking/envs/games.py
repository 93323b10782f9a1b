"""Tasks for several agents, several games, or a sequence of events."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv

from .probe import Probe

Outcome = tuple[dict[str, Any], ...]  # observations, rewards, terminations, truncations and infos, each by agent


class Solo:
    """A Probe as the only agent of a PettingZoo parallel env."""

    def __init__(self, **keywords: Any) -> None:
        self.probe = Probe(**keywords)
        self.possible_agents = ["solo_0"]
        self.metadata = self.probe.metadata
        self.render_mode = self.probe.render_mode
        self.render = self.probe.render
        self.close = self.probe.close

    def observation_space(self, agent: str) -> gym.Space:
        return self.probe.observation_space

    def action_space(self, agent: str) -> gym.Space:
        return self.probe.action_space

    def reset(self, seed: int | None = None) -> Outcome:
        self.agents = ["solo_0"]
        return tuple({"solo_0": part} for part in self.probe.reset(seed=seed))

    def step(self, actions: dict[str, Any]) -> Outcome:
        return tuple({"solo_0": part} for part in self.probe.step(actions["solo_0"]))


class Quiz:
    """Three parrots must repeat a number that each is shown, and two owls must add 1 to it. A right answer pays 1.

    Whoever is wrong leaves. After 5 rounds the rest are cut off, so the best play scores 25, and chance about 2.
    """

    possible_agents = ("parrot_0", "owl_0", "parrot_1", "owl_1", "parrot_2")

    def observation_space(self, agent: str) -> spaces.Discrete:
        return spaces.Discrete(3 if "parrot" in agent else 4)

    def action_space(self, agent: str) -> spaces.Discrete:
        return spaces.Discrete(3) if "parrot" in agent else spaces.Discrete(4, start=1)

    def ask(self) -> dict[str, int]:
        self.numbers = {agent: int(self.rng.integers(self.observation_space(agent).n)) for agent in self.agents}
        return self.numbers

    def reset(self, seed: int | None = None) -> Outcome:
        self.rng = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.round = 0
        return self.ask(), {}

    def step(self, actions: dict[str, Any]) -> Outcome:
        if set(actions) != set(self.agents):
            raise AssertionError(f"{list(actions)} acted, and {self.agents} are present")
        self.round += 1
        right = {agent: action == self.numbers[agent] + ("owl" in agent) for agent, action in actions.items()}
        observations = self.ask()
        cut = {agent: right[agent] and self.round == 5 for agent in right}
        self.agents = [agent for agent in self.agents if right[agent] and not cut[agent]]
        return observations, right, {agent: not right[agent] for agent in right}, cut, {}

    def close(self) -> None:
        pass


def pole() -> gym.Env:
    return gym.wrappers.TimeLimit(CartPoleEnv(), 100)


def mirrored_pole() -> gym.Env:
    """It looks the same, and its actions are swapped."""
    env = pole()
    swap: Callable = lambda action: 1 - action  # noqa: E731
    return gym.wrappers.TransformAction(env, swap, env.action_space)


class Corridor(gym.Env):
    """Nine cells, with the events a and b at the ends. It starts in the middle, and pays nothing itself."""

    observation_space = spaces.Discrete(9)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.cell = 4
        self.steps = 0
        return self.cell, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.cell = min(max(self.cell + 2 * int(action) - 1, 0), 8)
        self.steps += 1
        return self.cell, 0.0, False, self.steps == 30, {"events": {"a": self.cell == 0, "b": self.cell == 8}}


class TwoSteps:
    """The game of the QMIX paper, section 5. The first agent chooses a game, and then both play it.

    Game A pays 7. Game B pays 8 if both take action 1, 1 if one does, and 0 if neither: no sum of two values fits that.
    """

    possible_agents = ("first", "second")
    PAYOFFS = (((7, 7), (7, 7)), ((0, 1), (1, 8)))

    def observation_space(self, agent: str) -> spaces.Discrete:
        return spaces.Discrete(3)

    def action_space(self, agent: str) -> spaces.Discrete:
        return spaces.Discrete(2)

    def reset(self, seed: int | None = None) -> Outcome:
        self.agents = list(self.possible_agents)
        self.stage = 0
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions: dict[str, Any]) -> Outcome:
        is_over = self.stage > 0
        reward = self.PAYOFFS[self.stage - 1][actions["first"]][actions["second"]] if is_over else 0
        self.stage = self.stage or 1 + actions["first"]
        self.agents = [] if is_over else self.agents
        shares = (self.stage, reward / 2, is_over, False)
        return *(dict.fromkeys(self.possible_agents, share) for share in shares), {}

    def close(self) -> None:
        pass


class Signal:
    """A speaker sees one of 3 colours, says one of 6 words, and leaves. Then a listener, who heard it, names a colour.

    The right one pays 1, and chance scores 1/3. No word means anything until both agree on it. The listener's action
    0 is to wait, and its mask allows that only while the speaker speaks.
    """

    possible_agents = ("speaker", "listener")

    def observation_space(self, agent: str) -> spaces.Discrete:
        return spaces.Discrete(3 if agent == "speaker" else 7)

    def action_space(self, agent: str) -> spaces.Discrete:
        return spaces.Discrete(6 if agent == "speaker" else 4)

    def reset(self, seed: int | None = None, options: Any = None) -> Outcome:
        self.agents = list(self.possible_agents)
        self.colour = int(np.random.default_rng(seed).integers(3))
        return {"speaker": self.colour, "listener": 6}, {"listener": {"action_mask": np.array([1, 0, 0, 0])}}

    def step(self, actions: dict[str, Any]) -> Outcome:
        if list(actions) != self.agents or (actions["listener"] == 0) != ("speaker" in actions):
            raise AssertionError(f"{actions} is illegal while {self.agents} are present")
        leaving = self.agents.pop(0)
        observations = {"listener": actions.get("speaker", 6)}
        rewards = {"listener": float(actions["listener"] == 1 + self.colour)}
        infos = {"listener": {"action_mask": np.array([0, 1, 1, 1])}}
        return observations, rewards, {agent: agent == leaving for agent in actions}, {}, infos

    def close(self) -> None:
        pass
