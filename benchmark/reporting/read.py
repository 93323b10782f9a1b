"""Find the runs under some folders, whichever library wrote them."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .curves import CURVES, read_curves
from .folder import is_plainrl, read_plainrl
from .run import ReportError, Run
from .tensorboard import read_tensorboard

WANDB_RUN = re.compile(r"(offline-)?run-.*|latest-run")  # what W&B keeps in its folder, with copies of the logs


def find_runs(folders: list[Path], out: Path, kind: str, sb3_env: str | None, warnings: list[str]) -> list[Run]:
    """A folder that holds runs is read for those alone, since a curves.csv in it would be an old copy of them."""
    sources: dict[Path, Path] = {}  # by real path, so that overlapping folders count once
    for folder in folders:
        if not folder.exists():
            raise ReportError(f"{folder} does not exist")
        found = [folder] if folder.is_file() else list(run_folders(folder))
        if not found:
            found = list(saved_curves(folder, out))
        if not found:
            warnings.append(f"there are no runs in {folder}")
        sources |= {path.resolve(): path for path in found}
    runs: list[Run] = []
    for path in sorted(sources.values(), key=Path.is_file):  # folders first
        if path.is_file():
            runs += [saved for saved in read_curves(path) if not any(same_run(saved, run) for run in runs)]
            continue
        try:
            runs.append(read_plainrl(path, kind) if is_plainrl(path) else read_tensorboard(path, kind, sb3_env))
        except KeyError as error:
            warnings.append(f"{path} is left out: its config.json lacks {error}")
        except (OSError, ValueError, TypeError) as error:
            warnings.append(f"{path} is left out: {error}")
    return runs


def walk(root: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Follows links, each once. Passes over hidden folders and wandb's copies of the logs."""
    seen = set()
    for folder, children, files in os.walk(root, followlinks=True):
        if os.path.realpath(folder) in seen:
            children.clear()
            continue
        seen.add(os.path.realpath(folder))
        children[:] = sorted(name for name in children if not passed_over(Path(folder, name)))
        yield Path(folder), children, files


def passed_over(folder: Path) -> bool:
    """A folder named wandb may be W&B's own, or hold the runs of a variant with that label."""
    if folder.parent.name == "wandb" and WANDB_RUN.fullmatch(folder.name):
        return not is_plainrl(folder)
    return folder.name.startswith(".")


def run_folders(root: Path) -> Iterator[Path]:
    for folder, _, files in walk(root):
        if is_plainrl(folder) or any(name.startswith("events.out.tfevents.") for name in files):
            yield folder


def saved_curves(root: Path, out: Path) -> Iterator[Path]:
    for folder, children, files in walk(root):
        if CURVES in files and (folder == root or folder.resolve() != out.resolve()):
            children.clear()  # reports below this one were made from it
            yield folder / CURVES


def same_run(a: Run, b: Run) -> bool:
    same_name = (a.exp_name, a.env_id, a.seed, a.settings) == (b.exp_name, b.env_id, b.seed, b.settings)
    return same_name and np.array_equal(a.curve, b.curve)
