"""Runs a Python file as a command, without the seconds that a new process spends importing torch."""

import gc
import multiprocessing
import os
import runpy
import signal
import sys
import traceback
from pathlib import Path

PRELOADED = ["torch._dynamo", "torch.utils.tensorboard", "gymnasium", "tyro", "cv2", "filelock", "psutil", "pytest"]


class Command:
    """`python SCRIPT ARGV` in a process group of its own. It is forked from a server that has torch imported."""

    def __init__(self, path, argv, cwd, environ=None, prelude="", workers="fork"):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self.log = Path(cwd) / f"output-{os.urandom(4).hex()}.txt"
        job = (str(path), list(map(str, argv)), cwd, os.environ | (environ or {}), prelude, workers, self.log)
        self.process = context.Process(target=run_as_main, args=job)
        self.process.start()

    def wait(self):
        self.process.join(300)
        if self.process.is_alive():
            os.killpg(self.process.pid, signal.SIGKILL)
            raise AssertionError(f"The command hung:\n{self.log.read_text()}")
        self.status, self.output = self.process.exitcode, self.log.read_text()
        return self


def run_as_main(path, argv, cwd, environ, prelude, workers, log):
    gc.freeze()  # collecting would only copy the pages that the server has filled
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environ)
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    multiprocessing.set_start_method(workers, force=True)
    sys.argv = [path, *argv]
    exec(prelude, {})
    try:
        runpy.run_path(path, run_name="__main__")
    except Exception:
        traceback.print_exc()
        sys.exit(1)
