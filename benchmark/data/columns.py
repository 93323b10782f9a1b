"""Which of a log's columns, or arrays, plays which role."""

import fnmatch
import re
from collections.abc import Mapping, Sequence

from ..core.words import suggestion

# Each role, with the names that it goes by unless a flag gives others.
USUAL_NAMES = {
    "observations": r"(observations?|obs)_?\d*",
    "actions": r"actions?_?\d*",
    "rewards": r"rewards?",
    "terminals": r"terminals?|terminated|terminations?",
    "timeouts": r"timeouts?|truncated|truncations?",
    "next_observations": r"next_(observations?|obs)_?\d*",
    "episode": r"episode(_id)?",
    "step": r"step",
}
REQUIRED = ("observations", "actions", "rewards")
SEVERAL = ("observations", "actions", "next_observations")  # the roles that may take more than one column

Wanted = Mapping[str, Sequence[str]]  # for each role, the names that its flag gave


class LogError(Exception):
    """What is wrong with a log or with the flags, for the user."""


def flag(role: str) -> str:
    return "--" + role.replace("_", "-")


def plain(name: str) -> str:
    """Letter case, and the choice between a space, a dash and an underscore, do not matter."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def by_number(name: str) -> list[str | int]:
    """Sorts obs_2 before obs_10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", plain(name)))]


def matching(word: str, names: Sequence[str]) -> list[str]:
    """A pattern's matches are sorted, so that the order of a file's columns does not matter."""
    exact = [name for name in names if plain(name) == plain(word)]
    return exact or sorted((name for name in names if fnmatch.fnmatchcase(plain(name), plain(word))), key=by_number)


def candidates(role: str, wanted: Wanted, names: Sequence[str]) -> list[str]:
    if wanted[role]:
        return [name for word in wanted[role] for name in matching(word, names)]
    return sorted((name for name in names if re.fullmatch(USUAL_NAMES[role], plain(name))), key=by_number)


def choose(wanted: Wanted, names: Sequence[str]) -> dict[str, list[str]]:
    """The names for each role that the log fills."""
    listing = f"It has: {', '.join(filter(None, names))[:1000] or 'nothing'}."
    claimed = {name for role in USUAL_NAMES if wanted[role] for name in candidates(role, wanted, names)}
    unclaimed = [name for name in names if name not in claimed]
    chosen = {}
    for role in USUAL_NAMES:
        for word in wanted[role]:
            if not matching(word, names):
                raise LogError(f"The log has no {word!r} for {flag(role)}{suggestion(word, names)}. {listing}")
        # A clock or a counter may well be observed too. Any other column has one role.
        found = candidates(role, wanted, names if wanted[role] or role == "step" else unclaimed)
        if not found and role in REQUIRED:
            raise LogError(f"The log has no {role!r}. Name them with {flag(role)}. {listing}")
        if len(set(map(plain, found))) < len(found):
            raise LogError(f"A name comes twice among the {role}: {', '.join(found)}.")
        if len(found) > 1 and role not in SEVERAL:
            raise LogError(f"{flag(role)} takes one column. Choose among: {', '.join(found)}.")
        if found:
            chosen[role] = found
    require_known_endings(chosen, unclaimed)
    return chosen


def require_known_endings(chosen: dict[str, list[str]], unclaimed: Sequence[str]) -> None:
    """The `done` of the old Gym API is true at a time limit too, so its name does not say how an episode ended."""
    for name in unclaimed:
        if plain(name) in ("done", "dones") and "terminals" not in chosen:
            raise LogError(
                f"{name!r} may mark true ends, or cuts such as a time limit. Say which: --terminals {name} or"
                f" --timeouts {name}. If it marks both, give --terminals {name} with --max-episode-steps."
            )
