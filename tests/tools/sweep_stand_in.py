"""A script with the command line and the run folder of an algorithm, but no torch: it only counts steps."""

import json
import os
import signal
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import tyro


@dataclass
class Args:
    env_id: str = "Count-v0"
    env_kwargs: str = "{}"
    seed: int = 1
    total_timesteps: int = 3
    learning_rate: float = 0.1
    anneal_lr: bool = True
    widths: tuple[int, ...] = (8,)


@dataclass
class Options:
    run_dir: str = ""
    exp_name: str = ""
    threads: int = 0
    wait_for: str = ""
    """after its first step, the run waits for this file or a signal"""


def parse_flags(argv):
    args, options = tyro.cli(tuple[Args, Options], args=argv, config=(tyro.conf.OmitArgPrefixes,))
    if args.learning_rate <= 0:
        raise ValueError("--learning-rate must be positive")
    return args, options


def main():
    args, options = parse_flags(sys.argv[1:])
    if args.env_id == "Broken-v0":
        sys.exit("the env is broken")
    signals = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    folder = Path(options.run_dir)
    folder.mkdir(exist_ok=True)
    checkpoint = folder / "checkpoint.pt"
    step = int(checkpoint.read_text()) if checkpoint.exists() else 0
    env = {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")}
    config = {"args": asdict(args), "options": asdict(options), "env": env}
    (folder / "config.json").write_text(json.dumps(config | {"memory": os.environ.get("PLAINRL_MEMORY_BYTES")}))
    (folder / "script.py").write_bytes(Path(__file__).read_bytes())
    print(f"starting at step {step}")
    while step < args.total_timesteps and not signals:
        step += 1
        with (folder / "metrics.csv").open("a") as metrics:
            metrics.write("step,seconds,tag,value\n" * (step == 1) + f"{step},0.000,eval/return,{step}\n")
        while options.wait_for and not Path(options.wait_for).exists() and not signals:
            time.sleep(0.02)
    checkpoint.write_text(str(step))
    sys.exit(128 + signals[0] if signals else 0)


if __name__ == "__main__":
    main()
