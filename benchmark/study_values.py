"""Starts studies/study_values.py."""

import sys
from pathlib import Path

import tyro

if not __package__:
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    __package__ = "benchmark"

from .studies import study_values

if __name__ == "__main__":
    tyro.cli(study_values.main, description=study_values.__doc__)
