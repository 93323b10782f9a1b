"""Whether an episode depends on its seed and actions alone. Exact resume replays one, and a seed must fix a run."""

import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from .episodes import Episode, Observer, play
from .findings import Finding

ONE_ENV_REMEDY = "train with --num-envs 1 --eval-episodes 0, which never has two open."
UNTIL_THEN = "Until then, a run cannot resume exactly."


def global_generators() -> dict[str, bytes]:
    """Their states, which change when an env draws from one."""
    states = {"np.random": np.random.get_state(), "random": random.getstate(), "torch": torch.get_rng_state().numpy()}
    return {name: pickle.dumps(state) for name, state in states.items()}


def first_difference(env: gym.Env, observer: Observer, episodes: list[Episode]) -> str | None:
    """Plays the episodes again, and says where one first came out differently."""
    for episode in episodes:
        again = play(env, observer, episode.seed, len(episode))
        for step, (old, new) in enumerate(zip(episode.digests, again.digests, strict=False)):
            if old != new:
                return f"at step {step}" if step else "at its reset"
    return None


def opening(episodes: list[Episode]) -> list[Episode]:
    """The first quarter of the steps, since they are played three times more."""
    steps = max(sum(map(len, episodes)) // 4, 1)
    chosen = []
    for episode in episodes:
        if steps <= 0:
            break
        chosen.append(Episode(episode.seed, episode.digests[: steps + 1], rewards=episode.rewards[:steps]))
        steps -= len(episode)
    return chosen


def repeat_findings(
    make: Callable[[], gym.Env], observer: Observer, episodes: list[Episode], on_used_env: str | None
) -> Iterator[Finding]:
    """`on_used_env` is the `first_difference` on the env that first played the episodes, which must now be closed."""
    with make() as env:
        before = global_generators()
        on_new_env = first_difference(env, observer, episodes)
        drawn = [name for name, state in global_generators().items() if state != before[name]]
    if on_new_env:
        cause = f"It draws from {' and '.join(drawn)}." if drawn else "Look for a generator, a clock or a global."
        yield Finding(
            f"The seed does not fix an episode: with the same seed and actions, a new env differs {on_new_env}.",
            f"{cause} Call super().reset(seed=seed), and draw only from self.np_random. {UNTIL_THEN}",
        )
    elif on_used_env:
        yield Finding(
            f"State is carried between episodes: with the same seed and actions, a used env differs {on_used_env}.",
            f"In reset, set anew all that step changes, and seed any generator of your own. {UNTIL_THEN}",
        )
    yield from neighbour_findings(make, observer, [] if on_new_env else episodes)


class WithNeighbour(gym.Wrapper):
    """Lets a second env begin an episode before each of this env's first steps."""

    def __init__(self, env: gym.Env, neighbour: gym.Env, observer: Observer) -> None:
        super().__init__(env)
        self.neighbour = neighbour
        self.observer = observer
        self.turns = 5  # a reset can be slow

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self.turns:
            self.turns -= 1
            play(self.neighbour, self.observer, seed=1000 + self.turns, steps=2)
        return self.env.step(action)


def neighbour_findings(make: Callable[[], gym.Env], observer: Observer, episodes: list[Episode]) -> Iterator[Finding]:
    with make() as env:
        try:
            neighbour = make()
        except Exception as error:
            what = f"A second env cannot be made while one is open: {error!r}"
            yield Finding(what, f"So {ONE_ENV_REMEDY}", fault=False, one_env=True)
            return
        with neighbour:
            difference = first_difference(WithNeighbour(env, neighbour, observer), observer, episodes)
    if difference:
        what = f"Two envs disturb each other: while a second one plays, an episode differs {difference}."
        remedy = f"Keep all state in self, and draw only from self.np_random. If they must share it, {ONE_ENV_REMEDY}"
        yield Finding(what, remedy, one_env=True)
