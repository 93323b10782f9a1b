"""The interquartile mean across envs as training goes on: the sample-efficiency curve of Agarwal et al. (2021)."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from .figures import PAGE_WIDTH, STYLE, legend_entry, line_styles, time_unit
from .groups import Group
from .run import ReportError
from .scores import Ranges, normalise, shared_ranges
from .stats import interquartile_mean

POINTS = 20


def iqm_curve(groups: list[Group], ranges: Ranges, column: int) -> np.ndarray:
    """Rows of x, IQM, low and high, for one variant. A run that has ended keeps its final score."""
    curves = [run.curve for group in groups for run in group.runs]
    first = max(curve[0, column] for curve in curves)
    last = max(curve[-1, column] for curve in curves)
    rows = []
    for x in np.linspace(first, last, POINTS):
        scores = []
        for group in groups:
            returns = np.array([np.interp(x, run.curve[:, column], run.curve[:, 2]) for run in group.runs])
            scores.append(normalise(returns, *ranges[group.env_id]))
        rows.append([x, *interquartile_mean(scores)])
    return np.array(rows)


def draw_iqm_curves(groups: list[Group], reference: Ranges | None, width: float | None = None) -> Figure:
    ranges = shared_ranges(groups, reference)
    if not ranges:
        raise ReportError("--iqm-curves needs an env that every variant ran. Choose some with --labels")
    groups = [group for group in groups if group.env_id in ranges]
    unit, unit_name = time_unit(max(run.curve[-1, 1] for group in groups for run in group.runs))
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(width or PAGE_WIDTH, 2.5), layout="constrained")
        by_steps, by_time = figure.subplots(1, 2, sharey=True)
        for label, style in line_styles(groups).items():
            own = [group for group in groups if group.label == label]
            for column, axes in enumerate([by_steps, by_time]):
                x, iqm, low, high = iqm_curve(own, ranges, column).T
                x = x / unit if column else x
                axes.plot(x, iqm, markevery=[-1], label=legend_entry(own), **style)
                axes.fill_between(x, low, high, color=style["color"], alpha=0.18, linewidth=0)
        for axes in by_steps, by_time:
            axes.set_xlim(left=0)
            axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        by_steps.set(xlabel="Environment steps", ylabel="IQM of normalised scores")
        by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))
        by_time.set(xlabel=f"Training time ({unit_name})")
        figure.legend(*by_steps.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def write_iqm_curves(figure: Figure, folder: Path) -> None:
    with matplotlib.rc_context(STYLE):
        figure.savefig(folder / "iqm_curves.png", dpi=250)
        figure.savefig(folder / "iqm_curves.pdf", metadata={"CreationDate": None})
