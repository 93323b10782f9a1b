"""What a search leaves: a table of its trials, a plot of what mattered, and an experiment file for the winner."""

import math
import os
import warnings
from pathlib import Path
from typing import Any

import matplotlib
import optuna
import tomli_w
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter
from optuna.distributions import CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from ...core.scripts import ours
from ...reporting.figures import COLOURS, PAGE_WIDTH, STYLE
from ...reporting.text import write_csv
from ..file import find_script
from .file import Search
from .study import counted_trials


def write_trials(study: optuna.Study, search: Search) -> None:
    rows = []
    for trial in counted_trials(study):
        is_complete = trial.state == TrialState.COMPLETE
        outcome = trial.user_attrs.get("note", "complete").partition(":")[0]
        folder = search.jobs(trial.params)[0].label
        values = [trial.params[name] for name in search.ranges]
        rows.append([trial.number, outcome, trial.value if is_complete else None, *values, folder])
    write_csv(search.out / "trials.csv", ["trial", "outcome", "score", *search.ranges, "folder"], rows)


def importances(study: optuna.Study, search: Search) -> dict[str, float]:
    """Shares that sum to 1, by PED-ANOVA. Empty if the complete trials are too few to tell."""
    if len({trial.value for trial in study.get_trials(states=[TrialState.COMPLETE])}) < 2:
        return {}
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.3)
        return optuna.importance.get_param_importances(study, evaluator=evaluator, params=list(search.ranges))


def draw_flag(axes: Any, name: str, kind: Any, trials: list[FrozenTrial]) -> None:
    is_choice = isinstance(kind, CategoricalDistribution)
    for state, label, style in (
        (TrialState.PRUNED, "pruned, at its score by then", {"marker": "x", "color": "0.6"}),
        (TrialState.COMPLETE, "complete", {"marker": "o", "color": COLOURS[0]}),
    ):
        shown = [trial for trial in trials if trial.state == state and trial.value is not None]
        places = [kind.choices.index(trial.params[name]) if is_choice else trial.params[name] for trial in shown]
        axes.plot(places, [trial.value for trial in shown], linestyle="", label=label, **style)
    if is_choice:
        axes.set_xticks(range(len(kind.choices)), [choice[:20] for choice in kind.choices], parse_math=False)
        axes.set_xlim(-0.5, len(kind.choices) - 0.5)
    elif kind.log:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")  # the usual labels need maths, which the style turns off
        axes.xaxis.set_minor_formatter(LogFormatter())


@matplotlib.rc_context(STYLE)
def write_plot(study: optuna.Study, search: Search) -> None:
    """A panel for each flag, the most important first."""
    shares = importances(study, search)
    names = sorted(search.ranges, key=lambda name: -shares.get(name, 0))
    columns = min(len(names), 3)
    rows = math.ceil(len(names) / columns)
    figure = Figure(figsize=(PAGE_WIDTH, 0.4 + 1.8 * rows), layout="constrained")
    for index, name in enumerate(names):
        axes = figure.add_subplot(rows, columns, index + 1, ylabel="" if index % columns else "Score")
        axes.set_title(f"{name}: importance {shares[name]:.0%}" if name in shares else name)
        draw_flag(axes, name, search.ranges[name], counted_trials(study))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(search.out / "importance.png", dpi=150)


def write_winner(study: optuna.Study, search: Search) -> Path:
    """The winner's score was picked as the highest of many, and flatters it. Only fresh seeds can say what it gains."""
    script = search.top["script"]
    if script not in ours():
        script = Path(os.path.relpath(find_script(script, search.base), search.out)).as_posix()
    experiment = {"script": script, "envs": search.top["envs"], "seeds": search.fresh_seeds}
    experiment |= {key: search.top[key] for key in ("flags", "slurm") if key in search.top}
    experiment["variants"] = [{"label": "default"}, {"label": "tuned", "flags": search.flags(study.best_params)}]
    path = search.out / "best.toml"
    path.write_text(tomli_w.dumps(experiment), encoding="utf-8")
    return path
