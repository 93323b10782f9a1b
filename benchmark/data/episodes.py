"""Find a log's episodes. Minari keeps one observation more than an episode has steps, and most logs lack that one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .columns import LogError
from .reading import Log

GAP = 1.5  # a counter that advances by more than this many usual steps has skipped a row


@dataclass
class Episodes:
    """Each array but `rows` has an entry for each episode."""

    log: Log
    rows: np.ndarray  # the log's rows, in order
    starts: np.ndarray  # in `rows`
    lengths: np.ndarray  # in the log
    terminated: np.ndarray
    broken: np.ndarray  # cut where rows are missing
    has_last: np.ndarray  # whether the log tells the observation that followed the last step

    @property
    def steps(self) -> np.ndarray:
        """A cut episode's value goes on from its last observation. If that is unknown, the last row serves as it."""
        return self.lengths - ~(self.terminated | self.has_last)

    @property
    def returns(self) -> np.ndarray:
        return np.add.reduceat(self.log.arrays["rewards"][self.rows], self.starts, dtype=float)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Minari's columns. After a termination an unknown observation has no value, so the one before it stands in."""
        arrays = self.log.arrays
        steps = self.steps
        for episode in np.flatnonzero(steps):
            rows = self.rows[self.starts[episode] :][: self.lengths[episode]]
            last = arrays["next_observations" if self.has_last[episode] else "observations"][rows[-1:]]
            rows = rows[: steps[episode]]
            is_last = np.arange(len(rows)) == len(rows) - 1
            yield {
                "observations": np.concatenate([arrays["observations"][rows], last]),
                "actions": arrays["actions"][rows],
                "rewards": arrays["rewards"][rows].astype(float),
                "terminations": is_last & self.terminated[episode],
                "truncations": is_last & ~self.terminated[episode],
            }


def find_episodes(log: Log, max_steps: int | None = None, all_terminate: bool = False) -> Episodes:
    """Each mask here has an entry for each row, in order, and is about what follows that row."""
    rows = put_in_order(log)
    unmarked = np.zeros(len(log), bool)
    terminals = log.arrays.get("terminals", unmarked)[rows]
    timeouts = log.arrays.get("timeouts", unmarked)[rows]
    ends = terminals | timeouts
    ends[-1] = True
    if "episode" in log.arrays:
        is_same = np.diff(log.arrays["episode"][rows]) == 0
        require_single_marks(log, rows, terminals | timeouts, is_same)
        ends[:-1] |= ~is_same
    advance = np.append(np.diff(log.arrays["step"][rows].astype(float)), 0) if "step" in log.arrays else 1 - unmarked
    ends |= advance < 0
    require_no_repeats(log, rows, (advance == 0) & ~ends)
    usual = np.median(advance[~ends] if not ends.all() else 1)
    if max_steps:
        skipped = np.where(~ends & (advance > GAP * usual), np.round(advance / usual) - 1, 0).astype(int)
        at_limit = steps_so_far(ends, skipped) % max_steps == 0
        ends |= at_limit
        if not timeouts.any():  # then `terminals` may mark both kinds of end
            terminals &= ~at_limit
    if all_terminate:
        terminals |= ends & ~timeouts
    broken = ~ends & (advance > GAP * usual)
    has_last = unmarked
    if "next_observations" in log.arrays:
        has_last = jumps(log, rows, ends)  # where it does not jump, it may be the reset of a vector env
        broken |= has_last & ~ends
    lasts = np.flatnonzero(ends | broken)
    lengths = np.diff(lasts, prepend=-1)
    episodes = Episodes(log, rows, lasts + 1 - lengths, lengths, terminals[lasts], broken[lasts], has_last[lasts])
    if not (timeouts.any() or max_steps or all_terminate):
        require_no_hidden_limit(episodes)
    require_something_to_learn(episodes, max_steps)
    return episodes


def put_in_order(log: Log) -> np.ndarray:
    """With an episode and a step for each row, rows may come in any order, as when several machines share a log."""
    if "episode" not in log.arrays:
        return np.arange(len(log))
    episode = log.arrays["episode"]
    if "step" in log.arrays:
        return np.lexsort((log.arrays["step"], episode))
    rows = np.argsort(episode, kind="stable")
    returning = rows[1:][(np.diff(episode[rows]) == 0) & (np.diff(rows) > 1)]
    if len(returning):
        raise LogError(
            f"At {log.source.place(returning.min())}, an earlier episode's id comes back. Give each episode an id of"
            " its own. If the rows of several are mixed, name the column that counts their steps with --step."
        )
    return np.arange(len(log))


def require_single_marks(log: Log, rows: np.ndarray, marks: np.ndarray, is_same: np.ndarray) -> None:
    twice = marks[:-1] & marks[1:] & is_same
    if twice.any():
        place = log.source.place(rows[twice.argmax()])
        raise LogError(f"At {place} an episode ends, and in its next row it ends again. Mark only its last row.")


def require_no_repeats(log: Log, rows: np.ndarray, repeats: np.ndarray) -> None:
    if repeats.any():
        one, other = (log.source.place(row) for row in rows[repeats.argmax() :][:2])
        raise LogError(f"The same step of one episode is at {one} and at {other}. Remove one, or give it another id.")


def steps_so_far(ends: np.ndarray, skipped: np.ndarray) -> np.ndarray:
    """Within each episode, counted from 1, with the rows that are missing after each row."""
    count = np.cumsum(1 + np.append(0, skipped[:-1]))
    return count - np.append(0, np.maximum.accumulate(count * ends)[:-1])


def jumps(log: Log, rows: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Where a row's next observation is not the observation of the row that follows."""
    obs, next_obs = log.arrays["observations"], log.arrays["next_observations"]
    if obs.shape != next_obs.shape:
        raise LogError(f"The observations have the shape {obs.shape}, and the next observations {next_obs.shape}.")
    jumped = np.append((next_obs[rows[:-1]] != obs[rows[1:]]).any(tuple(range(1, obs.ndim))), True)
    within = jumped & ~ends
    if within.sum() > (~ends).sum() / 2:
        raise LogError(
            f"At {log.source.place(rows[within.argmax()])}, and in most rows, the next observation is not that of the"
            " following row. Put the rows in the order of time, and both kinds of observation in the same order."
        )
    return jumped


def require_no_hidden_limit(episodes: Episodes) -> None:
    """Many loggers mark a time limit as a termination."""
    longest = episodes.lengths.max()
    count = episodes.terminated[episodes.lengths == longest].sum()
    if longest > 1 and count > 2:
        raise LogError(
            f"{count:,} episodes terminate at step {longest}, and none is longer. If that is a time limit, give"
            f" --max-episode-steps {longest}. If nothing could have followed, give any larger number."
        )


def require_something_to_learn(episodes: Episodes, max_steps: int | None) -> None:
    log = episodes.log
    tells_ends = log.arrays.keys() & {"timeouts", "episode", "step", "next_observations"}
    if len(episodes.starts) == 1 and not (tells_ends or max_steps or episodes.terminated[0]):
        raise LogError(
            "The log has no 'timeouts', and marks no end of an episode. Name a column with --episode, --terminals or"
            " --timeouts. If episodes have one length, or it is one unbroken run, cut it with --max-episode-steps."
        )
    is_rewarded = log.arrays["rewards"][episodes.rows] != 0
    lost = (episodes.starts + episodes.steps)[episodes.steps < episodes.lengths]
    if not episodes.steps.any() or 0 < is_rewarded.sum() == is_rewarded[lost].sum():
        raise LogError(
            "Only the last rows of cut episodes have a reward, and the log does not tell what followed those rows. If"
            " nothing follows an episode's end, give --all-terminate. Otherwise log the next observations."
        )
