"""Follow a live run, and say when it has a new best policy."""

import time
from collections.abc import Iterator
from pathlib import Path

from ..reporting.folder import read_plainrl
from .policy import read_saved

POLL_SECONDS = 1.0


def has_ended(folder: Path) -> bool:
    """Whether it has reached its budget or its --stop-return. A run that was only stopped may yet resume."""
    try:
        return read_plainrl(folder, "evaluation").status != "short"
    except (OSError, ValueError):  # nothing is logged yet
        return False


def best_steps(folder: Path) -> Iterator[int]:
    """The step of the best policy, whenever that has changed, until the run ends."""
    known = None
    while True:
        ended = has_ended(folder)  # first: a run saves its best policy before it logs its end
        if (folder / "best.pt").exists():
            step = read_saved(folder / "best.pt").step
            if step != known:
                known = step
                yield step
        if ended:
            return
        time.sleep(POLL_SECONDS)
