"""Plot the value that DQN runs give their held-out states, against the true value."""

import sys
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from ..core.metrics import rows_with_tag
from ..core.words import user_path
from ..reporting.figures import COLOURS, COLUMN_WIDTH, STYLE
from ..reporting.read import find_runs
from ..reporting.run import ReportError


def read_values(folder: Path) -> dict[str, list[np.ndarray]]:
    """By label, each run's rows of step, seconds and value."""
    curves: dict[str, list[np.ndarray]] = {}
    for run in find_runs([folder], folder, "evaluation", None, []):
        rows = rows_with_tag((run.path / "metrics.csv").read_bytes(), "losses/held_out_q")
        if len(rows):
            curves.setdefault(run.exp_name, []).append(rows)
    if not curves:
        raise ReportError(f"no run in {folder} has logged losses/held_out_q")
    return curves


@matplotlib.rc_context(STYLE)
def draw(curves: dict[str, list[np.ndarray]], true_value: float, out: Path) -> None:
    figure = Figure(figsize=(COLUMN_WIDTH, 2.6), layout="constrained")
    axes = figure.add_subplot(xlabel="Environment steps", ylabel="Mean value of held-out states")
    for index, (label, runs) in enumerate(curves.items()):
        for run in runs:
            axes.plot(run[:, 0], run[:, 2], color=COLOURS[index % len(COLOURS)])
        axes.lines[-1].set_label(f"{label}, {len(runs)} seeds")
    axes.axhline(true_value, color="black", linestyle=":", label="true value")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(loc="outside lower center", ncols=2, columnspacing=1)
    figure.savefig(out, dpi=250)


def main(folder: Path, /, true_value: float, out: Path = Path("values.png")) -> None:
    try:
        curves = read_values(user_path(folder))
        draw(curves, true_value, user_path(out))
    except (ReportError, OSError, ValueError) as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    for label, runs in curves.items():
        print(f"{label}: ends at", ", ".join(f"{run[-1, 2]:.3g}" for run in runs))
