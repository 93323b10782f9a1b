"""Starts core/blocks.py."""

import sys
from pathlib import Path

import tyro

if not __package__:
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    __package__ = "benchmark"

from .core.blocks import main

if __name__ == "__main__":
    tyro.cli(main)
