"""Deep reinforcement learning in PyTorch, one self-contained script per algorithm."""

import os
from typing import Any


def load(run_dir: str | os.PathLike, best: bool = False) -> Any:
    """The run's latest or best policy, ready to `act`. This runs the folder's script.py, so it must be trusted."""
    from plainrl.benchmark.policies.loading import Policy  # here, so that listing the scripts imports no torch

    return Policy(os.fspath(run_dir), best)
