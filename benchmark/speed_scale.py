"""Starts studies/speed_scale.py."""

import sys
from pathlib import Path

import tyro

if not __package__:
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    __package__ = "benchmark"

from .studies import speed_scale

if __name__ == "__main__":
    tyro.cli(speed_scale.main, description=speed_scale.__doc__)
