"""Starts sweeping/task.py. Queued Slurm jobs hold this path."""

import sys
from pathlib import Path

if not __package__:
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    __package__ = "benchmark"

from .sweeping.task import main

if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
