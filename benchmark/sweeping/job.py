"""One run of a sweep: its command, its process, its log, and whether it has finished."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.words import command_line
from ..running.resuming import restore_plain_metrics

PLAINRL = Path(__file__).resolve().parent.parent / "cli.py"
STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")  # at each of these, the runs are told to save


class SweepError(Exception):
    """A mistake that the user can fix. The message names it."""


@dataclass(frozen=True)
class Job:
    label: str
    env_id: str
    seed: int
    script: Path
    flags: dict[str, list[str]]  # each flag's name, and the words it becomes on the command line
    folder: Path

    def __str__(self) -> str:
        return f"{self.label} | {self.env_id} | seed {self.seed}"

    @property
    def arguments(self) -> list[str]:
        """What the script is told, apart from its folder. With `=`, a label may begin with a dash."""
        identity = [f"--exp-name={self.label}", f"--env-id={self.env_id}", f"--seed={self.seed}"]
        return identity + [word for words in self.flags.values() for word in words]

    @property
    def command(self) -> list[str]:
        return [sys.executable, str(self.script), *self.arguments, f"--run-dir={self.folder}"]

    @property
    def log(self) -> Path:
        return self.folder.with_suffix(".log")  # beside the folder: a script refuses a folder with foreign files

    def start(self, gpu: str | None = None, launcher: Sequence[str] = ()) -> subprocess.Popen[bytes]:
        """Starts the script under `plainrl`, in a session of its own: a Ctrl-C reaches it once, through the sweep."""
        command = [*launcher, sys.executable, str(PLAINRL), *self.command[1:]]
        env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
        if gpu is not None:
            env["CUDA_VISIBLE_DEVICES"] = gpu
        if launcher:  # or its ranks would all try to
            with contextlib.suppress(OSError, ValueError):  # they will name the cause
                restore_plain_metrics(self.folder)
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            log.write(os.fsencode(f"$ {command_line(command)}\n"))
            log.flush()
            return subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env, start_new_session=True
            )

    def mark_finished(self) -> None:
        self.folder.with_suffix(".done").write_text(self._receipt(), encoding="utf-8")

    def is_finished(self) -> bool:
        """True if this very command exited 0 and the folder is as it left it. Otherwise the script decides."""
        try:
            return self.folder.with_suffix(".done").read_text(encoding="utf-8") == self._receipt()
        except (OSError, ValueError):
            return False

    def _receipt(self) -> str:
        files = [self.folder / name for name in ("config.json", "metrics.csv", "checkpoint.pt")]
        sizes = {file.name: file.stat().st_size for file in files if file.exists()}
        return json.dumps({"arguments": sorted(self.arguments), "sizes": sizes})


def last_line(path: Path) -> str:
    """The last line that has any text, or "" if there is none. Reads only the end of the file."""
    try:
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - 2000))
            lines = file.read().decode(errors="replace").strip().splitlines()
    except OSError:
        return ""
    return lines[-1] if lines else ""


@contextlib.contextmanager
def caught_signals(*names: str) -> Iterator[list[int]]:
    """Yields a list that grows with each signal. A hang-up stays ignored under nohup."""
    caught: list[int] = []
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    numbers = [n for n in numbers if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]
    before = {}
    for number in numbers:
        before[number] = signal.signal(number, lambda number, _: caught.append(number))
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
