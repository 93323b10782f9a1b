"""Shared by the tests of reports: small run folders with known numbers."""

import csv
import json

import pytest

from benchmark.reporting import report


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    """For a test file to import. Drawing takes most of a report's time, and has tests of its own."""
    monkeypatch.setattr(report, "write_figures", lambda *_: None)


def write_run(root, label="a", seed=1, returns=(1, 2), env="Env-v0", every=100, options=None, name=None, **args):
    """One evaluation every `every` steps, among other rows. The run is finished unless total_timesteps says not."""
    folder = root / (name or f"run-{len(list(root.glob('run-*')))}")
    folder.mkdir(parents=True)
    args = {
        "env_id": env,
        "env_kwargs": {},
        "seed": seed,
        "total_timesteps": every * len(returns),
        "gamma": 0.99,
    } | args
    config = {"format": 1, "algorithm": "ppo", "args": args, "options": {"exp_name": label, **(options or {})}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "script.py").write_text("")
    lines = ["step,seconds,tag,value"]
    for index, value in enumerate(returns, 1):
        start = f"{index * every},{index * (1 + seed / 10)}"
        lines += [f"{start},charts/episodic_return,{-index}", f"{start},eval/return,{value}", f"{start},losses/x,9"]
    (folder / "metrics.csv").write_text("\n".join(lines) + "\n")
    return folder


def log(folder, *rows):
    """Adds rows of (step, tag, value)."""
    with (folder / "metrics.csv").open("a") as metrics:
        for step, tag, value in rows:
            metrics.write(f"{step},9,{tag},{value}\n")


def read_table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def summarize(out, *arguments):
    """Runs a report, and returns {(label, env): (seeds, mean)}."""
    assert report.main([*map(str, arguments), "--out", str(out)]) == 0
    rows = read_table(out / "summary.csv")
    return {(row["exp_name"], row["env_id"]): (int(row["seeds"]), float(row["mean"])) for row in rows}
