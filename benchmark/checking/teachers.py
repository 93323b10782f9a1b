"""Small runs of dqn.py, for a script that learns from teachers. They are kept beside the data sets."""

import contextlib
import hashlib
import io
import os
from pathlib import Path
from typing import Any

from ..core.scripts import our_script

QUICK = "--learning-starts 200 --learning-rate 2e-3 --train-frequency 4 --target-network-frequency 100 --n-step 10"
QUICK += " --exploration-fraction 0.1 --batch-size 64 --hidden-size 64 --eval-every 500 --stop-return 100"


def train_teacher(env_id: str, env_kwargs: dict[str, Any]) -> str:
    """The run's folder. On a Probe env there is nothing to learn, so it takes one step."""
    env_kwargs = {key: value for key, value in env_kwargs.items() if key != "fault"}
    name = "teacher-" + hashlib.sha256(repr((env_id, env_kwargs)).encode()).hexdigest()[:12]
    folder = Path(os.environ["MINARI_DATASETS_PATH"], name)
    if not folder.exists():
        dqn = our_script("dqn")
        args, options = dqn.parse_flags([*QUICK.split(), f"--env-id={env_id}", f"--run-dir={folder}", "--device=cpu"])
        args.env_kwargs = env_kwargs
        args.total_timesteps = 20_000 if "pole" in env_id else 1
        options.eval_max_steps = 100
        with contextlib.redirect_stdout(io.StringIO()):
            dqn.train(args, options)
    return str(folder)
