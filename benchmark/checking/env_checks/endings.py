"""How episodes end."""

from collections.abc import Iterator

import numpy as np

from .episodes import Episode
from .findings import Finding


def ending_findings(episodes: list[Episode]) -> Iterator[Finding]:
    ended = [episode for episode in episodes if episode.terminated or episode.truncated]
    if not ended:
        yield Finding(
            f"No episode ended in {len(episodes[0]):,} steps. Training logs a return only when one does.",
            """If it never ends, add --env-kwargs '{"max_episode_steps": 1000}'.""",
            fault=False,
        )
        return
    at_limit = piled_up(ended)
    if not at_limit or not all(episode.terminated for episode in at_limit):
        return
    what = f"{len(at_limit)} of {len(ended)} episodes are terminated at step {len(at_limit[0])}, and none lasts longer."
    remedy = "If that is a time limit, report it as truncated, not terminated, or leave it to max_episode_steps."
    if shows_the_time(at_limit) or pays_only_at_the_end(at_limit):
        yield Finding(what, f"That seems to be part of the task, and then is right.\n{remedy}", fault=False)
    else:
        yield Finding(what, f"{remedy}\nIf the task itself ends there, put the time in the observation.")


def piled_up(episodes: list[Episode]) -> list[Episode]:
    """The longest episodes, if too many share that length for chance. Natural endings thin out towards the longest."""
    longest = max(map(len, episodes))
    at_limit = [episode for episode in episodes if len(episode) == longest]
    just_short = [episode for episode in episodes if 0.75 * longest - 1 <= len(episode) < longest]
    enough = 3 if len(at_limit) == len(episodes) else 5
    return at_limit if longest > 1 and len(at_limit) >= max(enough, len(just_short)) else []


def shows_the_time(episodes: list[Episode]) -> bool:
    """Whether some number of the observation tells the last decision from every earlier one."""
    numbers = np.array([episode.numbers[:-1] for episode in episodes])  # (episodes, steps, numbers)
    earlier = numbers[:, :-1]
    last = numbers[:, -1]
    above = last.min(0) > earlier.max((0, 1))
    below = last.max(0) < earlier.min((0, 1))
    return bool(np.any(above | below))


def pays_only_at_the_end(episodes: list[Episode]) -> bool:
    rewards = np.array([episode.rewards for episode in episodes])
    return bool(rewards[:, -1].any() and not rewards[:, :-1].any())
