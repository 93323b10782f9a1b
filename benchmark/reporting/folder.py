"""Read one of PlainRL's own run folders."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from ..core.configs import read_config
from ..core.metrics import rows_by_tag, rows_with_tag
from .run import RETURNS, WINDOW, Run, is_per_episode, make_curve

EVALUATION = "eval/return"
TRAINING = "charts/episodic_return"


def is_plainrl(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any((folder / name).exists() for name in ("metrics.csv", "script.py"))


def read_plainrl(folder: Path, kind: str) -> Run:
    """A run that makes no evaluations gives its training returns, whatever `kind` is."""
    config = read_config(folder)
    settings = {"algorithm": config["algorithm"], **config["args"]}
    options = config["options"]
    if not isinstance(options["exp_name"], str) or not isinstance(settings["env_id"], str):
        raise ValueError("its config.json needs text for exp_name and for env_id")
    metrics = (folder / "metrics.csv").read_bytes()
    evaluated = options.get("eval_episodes") != 0
    if not evaluated and kind in RETURNS:
        kind = "training"

    logged = rows_by_tag(metrics, "eval/" if evaluated else "")
    if kind == "training" and evaluated:
        for tag in [TRAINING, *info_tags(options)]:
            logged[tag] = rows_with_tag(metrics, tag)
    if kind not in RETURNS:
        logged[kind] = rows_with_tag(metrics, kind)
    logged = in_logged_order(logged)
    points = logged.get({"evaluation": EVALUATION, "training": TRAINING}.get(kind, kind), np.empty((0, 3)))
    if not len(points) and kind in RETURNS:
        raise ValueError(f"it has no {kind} return yet")
    if not len(points):
        raise ValueError(f"it has not logged {kind}, only {', '.join(rows_by_tag(metrics, ''))}")

    if kind == "evaluation":
        curve = make_curve(points, kind)
        figures = evaluation_figures(logged, curve[-1, 0])
    elif kind == "training":
        curve = make_curve(points, kind, WINDOW)
        figures = training_figures(logged, info_tags(options))
    else:
        curve = make_curve(points, kind, WINDOW if is_per_episode(kind) else 1)
        figures = {}
    script = folder / "script.py"
    return Run(
        exp_name=options["exp_name"],
        env_id=settings.pop("env_id"),
        seed=int(settings.pop("seed")),
        curve=curve,
        path=folder,
        kind=kind,
        status=status(logged, settings["total_timesteps"], options),
        script=hashlib.sha256(script.read_bytes()).hexdigest()[:12] if script.exists() else "",
        settings=settings,
        figures=figures,
    )


def in_logged_order(logged: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Undoes a spreadsheet's sorting. Only where an evaluation is repeated does a step back mean a resume."""
    steps = logged.get(EVALUATION, np.empty((0, 3)))[:, 0]
    if len(set(steps)) < len(steps):
        return logged
    return {tag: rows[np.argsort(rows[:, 0], kind="stable")] for tag, rows in logged.items()}


def status(logged: dict[str, np.ndarray], budget: int, options: dict[str, Any]) -> str:
    if options.get("eval_episodes") == 0:
        last_step = max(rows[-1, 0] for rows in logged.values() if len(rows))
        return "finished" if last_step >= budget else "short"
    if EVALUATION not in logged:
        return "short"
    last_step, _, last_return = logged[EVALUATION][-1]
    if last_step >= budget:
        return "finished"
    target = options.get("stop_return")
    return "stopped" if target is not None and last_return >= target else "short"


def info_tags(options: dict[str, Any]) -> list[str]:
    return [f"charts/{key}" for key in options.get("log_info", [])]


def evaluation_figures(logged: dict[str, np.ndarray], last_step: float) -> dict[str, float]:
    """What the final evaluation logged beside its return."""
    figures = {}
    for tag, rows in logged.items():
        step, _, value = rows[-1]
        if tag != EVALUATION and step == last_step:
            figures[tag] = float(value)
    return figures


def training_figures(logged: dict[str, np.ndarray], tags: list[str]) -> dict[str, float]:
    """Means over the last training episodes, as the training return is."""
    return {tag: float(logged[tag][-WINDOW:, 2].mean()) for tag in tags if len(logged.get(tag, ()))}
