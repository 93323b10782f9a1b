"""A multi-agent env as one Gymnasium env, so that the checks of a single agent's env can run on it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from ...core.env_api import Unusable
from ...core.masks import legal_action
from ...core.scripts import our_script

API = "The rules are at https://pettingzoo.farama.org/api/parallel/"
STATE = "state()"  # its key beside the agents' observations


def blank(space: gym.Space) -> Any:
    """Stands in for the observation of an agent that is still to come."""
    if isinstance(space, Dict):
        return {key: blank(part) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(map(blank, space))
    if isinstance(space, Box):
        return np.zeros(space.shape).clip(space.low, space.high)
    space = copy.deepcopy(space)
    space.seed(0)
    return space.sample()


def require_dicts(method: str, result: Any, names: list[str]) -> None:
    if not isinstance(result, tuple) or len(result) != len(names) or not all(isinstance(x, Mapping) for x in result):
        raise Unusable(f"{method} does not return `{', '.join(names)}`, each a dict by agent.", API)


class AllAgents(gym.Env):
    """Shows every agent's latest observation, and pays the sum of their rewards.

    An action is a seed, from which each agent that is present draws a legal action of its own. `saved_parts` carry
    state between episodes, which a checkpoint holds. That is no fault, so each episode starts from their first state.
    """

    def __init__(self, game: Any, saved_parts: Sequence[Any] = ()) -> None:
        self.game = game
        self.script = our_script("mappo")
        self.first_states = [(part, part.state_dict()) for part in saved_parts]
        self.members = list(game.possible_agents)
        self.choices = {member: copy.deepcopy(game.action_space(member)) for member in self.members}
        spaces = {str(member): game.observation_space(member) for member in self.members}
        if getattr(game, "state_space", None) is not None:
            spaces[STATE] = game.state_space
        self.observation_space: Dict = Dict(spaces)
        self.action_space = Discrete(2**31)
        self.shown: dict[str, Any] = {}
        self.is_masked = False
        self.paid_steps = 0
        self.zero_sum_steps = 0  # of those
        self.shared_steps = 0  # of those too: several agents were all paid alike

    def observe(self, observations: Mapping, infos: Mapping, left: set[Any]) -> dict[str, Any]:
        self.acting = [agent for agent in self.game.agents if agent not in left]
        self.masks = {}
        for agent in self.acting:
            if agent not in self.members:
                raise Unusable(f"{agent} is in agents, but not in possible_agents.", "List all that may ever act.")
            if agent not in observations:
                raise Unusable(f"{agent} is to act, but has no observation.", "Return one for each in agents.")
            for part in observations[agent], infos.get(agent):
                if isinstance(part, Mapping) and "action_mask" in part:
                    self.masks[agent] = part["action_mask"]
        self.is_masked |= bool(self.masks)
        self.shown = self.shown | {str(agent): obs for agent, obs in observations.items()}
        if STATE in self.observation_space.keys():  # noqa: SIM118  `in` asks a space about a value
            self.shown[STATE] = self.game.state()
        return self.shown

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        for part, state in self.first_states:
            part.load_state_dict(state)
        result = self.game.reset(seed=seed)
        require_dicts("reset", result, ["observations", "infos"])
        if not getattr(self.game, "agents", None):
            raise Unusable("No agent is present after a reset.", "In reset, set self.agents to those that begin.")
        self.shown = blank(self.observation_space)
        return self.observe(result[0], result[1], set()), {}

    def draw(self, agent: Any, seed: int) -> Any:
        space = self.choices[agent]
        space.seed(seed + self.members.index(agent))
        try:
            action = legal_action(space, None if isinstance(space, Box) else self.masks.get(agent))
        except Unusable as error:
            raise Unusable(f"{agent}: {error.what}", error.remedy) from error
        return int(action) if isinstance(space, Discrete) else action

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = {agent: self.draw(agent, int(action)) for agent in self.acting}
        result = self.game.step(actions)
        require_dicts("step", result, ["observations", "rewards", "terminations", "truncations", "infos"])
        observations, rewards, terminations, truncations, infos = result
        for agent, reward in rewards.items():
            if np.size(reward) != 1 or np.asarray(reward).dtype.kind not in "biuf":
                raise Unusable(f"The reward {reward!r} of {agent} is not one number.", "Put its parts in its info.")
        paid = np.array([np.asarray(reward).item() for reward in rewards.values()], float)
        self.paid_steps += bool(paid.any())
        self.zero_sum_steps += bool(paid.any() and abs(paid.sum()) < 1e-6 * abs(paid).max())
        self.shared_steps += bool(paid.any() and len(paid) > 1 and np.all(paid == paid[0]))
        ended = {agent for agent in actions if terminations.get(agent)}
        cut = {agent for agent in actions if truncations.get(agent)} - ended
        obs = self.observe(observations, infos, ended | cut)
        try:
            self.script.require_own_endings(actions, self.acting, terminations, truncations)
        except self.script.RunError as error:
            raise Unusable(str(error), f"That key is RLlib's. {API}") from error
        info = self.script.merge_infos({agent: own for agent, own in infos.items() if isinstance(own, Mapping)})
        info.pop("action_mask", None)  # the checks would take it for that of the seed
        return obs, paid.sum(), not (self.acting or cut), bool(cut) and not self.acting, info

    def close(self) -> None:
        self.game.close()
