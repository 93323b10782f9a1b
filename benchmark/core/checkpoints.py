"""Read a run's .pt files, without running any code that they may name."""

from pathlib import Path
from typing import Any

import numpy as np
import torch


def read_checkpoint(path: Path, mapped: bool = False) -> dict[str, Any]:
    """With `mapped`, only the tensors that are used are read, and the file stays open while they live."""
    dtypes = [type(np.dtype(code)) for code in "?bhilqBHILQefd"]
    make_scalar = np.float64(0).__reduce__()[0]  # the function by which pickle rebuilds one
    numpy_scalars: list[Any] = [make_scalar, np.dtype, *dtypes]  # older checkpoints may hold them
    try:
        with torch.serialization.safe_globals(numpy_scalars):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except Exception as error:
        raise ValueError(f"{path} is missing or damaged") from error
