"""The `plainrl` command in this process, for the tests of what it does around a script."""

import contextlib
import json
import os
import shutil
import sys
from typing import NamedTuple
from unittest import mock

from harness import BY_NAME, FIXTURES, to_argv

from benchmark import cli

SAC = BY_NAME["sac"]


class Ending(NamedTuple):
    status: int
    errors: str


def change_flags(folder, **args):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"args": config["args"] | args}))


def old_run(name, folder):
    """A run of an earlier release, from someone else. It names its env as the checks do, so it needs no trust."""
    shutil.copytree(FIXTURES / name, folder)
    change_flags(folder, env_id="benchmark.checking.envs:Probe-v0")
    return folder


def plainrl(capture, folder, *words):
    """Runs it in the folder, and afterwards puts back all that it changes in a process."""
    with (
        contextlib.chdir(folder),
        mock.patch.dict(os.environ),
        mock.patch.multiple(sys, argv=["plainrl"], path=list(sys.path)),
    ):
        try:
            status = cli.main(list(map(str, words)))
        except SystemExit as ending:
            status = ending.code
    return Ending(status, capture.readouterr().err)


def train(capture, folder, script="sac", **flags):
    return plainrl(capture, folder, script, *to_argv(SAC.flags(run_dir="run", **flags)))


def explanation(capture, folder, status=2, **flags):
    """All that the user reads when a run with these flags fails. It is short, and has no traceback."""
    ending = train(capture, folder, **flags)
    assert ending.status == status and "Traceback" not in ending.errors, ending
    assert len(ending.errors.splitlines()) <= 5, ending.errors
    return ending.errors
