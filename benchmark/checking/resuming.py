"""Does a run that was stopped and resumed end as one that never stopped? If not, where do they part?"""

from pathlib import Path
from typing import Any

from .saved import differences, learned, metrics
from .script import Script
from .verdicts import Wrong, expect

STOPS = (1, 14, 50, 100)  # in warm-up, as episodes end, and after the replay has wrapped around
History = dict[int, dict[str, Any]]  # what was saved, by step


def everything_on(script: Script) -> dict[str, Any]:
    """The flags that add state to a run."""
    flags = script.known(norm_obs=True, noise="ou", n_step=3, double=True, inversion_frequency=4)
    flags |= script.probe(ending="either")
    return flags | {"eval_every": 30, "checkpoint_every": 32, "total_timesteps": 128}


def resumes(script: Script, folder: Path) -> str:
    """Leaves the two runs in the folders `whole` and `cut`."""
    flags = everything_on(script)
    with script.reloaded():
        script.train(folder / "whole", **flags)
    for step in STOPS:
        with script.reloaded():
            script.train(folder / "cut", stop_at=step, **flags)
    with script.reloaded():
        script.resume(folder / "cut")
    if learned(folder / "whole") != learned(folder / "cut"):
        raise Wrong(diagnosis(script, folder))
    expect(metrics(folder / "whole") == metrics(folder / "cut"), "it learns the same, but metrics.csv differs")
    return f"stopped {len(STOPS)} times, it ends the same, bit for bit"


def history(script: Script, folder: Path, stops: tuple[int, ...]) -> History:
    """Runs again with a checkpoint after every iteration, and keeps each."""
    flags = everything_on(script) | {"checkpoint_every": 1}
    states: History = {}

    def keep(_: Any = None) -> None:
        state = learned(folder)
        states[state["step"]] = state

    for step in (*stops, None):
        with script.reloaded(), script.watching(keep):
            script.train(folder, stop_at=step, **flags)
    keep()
    return states


def first_difference(one: History, other: History) -> tuple[int, str] | None:
    """The step, and the parts that differ there. The first is named in full."""
    for step in sorted(one):
        if step not in other:
            return step, "the step count"
        places = list(differences(one[step], other[step]))
        if places:
            parts = list(dict.fromkeys(place.split("/")[0] for place in places))
            return step, places[0] + (f" (and {', '.join(parts[1:])})" if parts[1:] else "")
    return None


def diagnosis(script: Script, folder: Path) -> str:
    whole = history(script, folder / "traced", ())
    if found := first_difference(whole, history(script, folder / "traced again", ())):
        step, parts = found
        return f"two runs with one seed differ, first in {parts} at step {step}. Draw from torch or run.rng"
    if found := first_difference(whole, history(script, folder / "traced cut", STOPS)):
        step, parts = found
        stop = max((saved for saved in stop_steps(whole) if saved < step), default=0)
        remedy = "Keep state in Agent or pass it to run.begin, and draw from torch or run.rng"
        return f"after a stop at step {stop}, the first to differ is {parts}, at step {step}. {remedy}"
    place = next(differences(learned(folder / "whole"), learned(folder / "cut")), "the checkpoint's keys")
    return f"a stopped run ends differently in {place}, though not when it saves after every iteration"


def stop_steps(whole: History) -> list[int]:
    """A stop takes effect when its iteration ends."""
    return [min(step for step in whole if step >= stop) for stop in STOPS]
