"""Starts studies/study_masks.py."""

import sys
from pathlib import Path

import tyro

if not __package__:
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    __package__ = "benchmark"

from .studies import study_masks

if __name__ == "__main__":
    tyro.cli(study_masks.main, description=study_masks.__doc__)
