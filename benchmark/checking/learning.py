"""Does the script learn its smoke task?"""

import contextlib
from pathlib import Path
from typing import Any
from unittest import mock

from .script import Script
from .verdicts import CannotRun, expect

Curve = list[tuple[int, float]]  # the step and the mean return of each evaluation


class Reached(Exception):
    """Ends a run at the threshold."""


def smoke_run(script: Script, folder: Path, evaluations: int = 10, **changes: Any) -> Curve:
    """A run on the smoke task, which stops once it reaches the threshold."""
    flags: dict[str, Any] = script.smoke_flags() | {"run_dir": folder, "device": "cpu"} | changes
    flags["eval_every"] = flags["total_timesteps"] // evaluations
    flags["eval_episodes"] = 40 if ":" in flags["env_id"] else 5  # those of our own envs are short
    curve: Curve = []
    log = script.module.Run.log

    def watched(run: Any, tag: str, value: Any) -> None:
        log(run, tag, value)
        if tag == "eval/return":
            curve.append((run.step, float(value)))
            if value >= script.row.threshold:
                raise Reached

    with mock.patch.object(script.module.Run, "log", watched), contextlib.suppress(Reached):
        script.module.train(*script.settings(flags))
    expect(curve, "it logs no eval/return")
    return curve


def trains(script: Script, folder: Path) -> None:
    """A tiny run. The other runs are not tried if this one fails."""
    run = script.train(folder)
    expect(run is not None and run.finished, "train() returned before its run had finished")


def ratio_starts_at_one(script: Script, folder: Path) -> None:
    """For PPO: with nothing learned, the policy in the update must be the one that acted."""
    flags = script.smoke_flags() | {"run_dir": folder, "device": "cpu", "eval_episodes": 1}
    flags |= {"learning_rate": 0, "total_timesteps": 1}
    with mock.patch.object(script.module.Run, "log", autospec=True) as log:
        script.module.train(*script.settings(flags))
    divergences = [float(call.args[2]) for call in log.call_args_list if call.args[1] == "losses/approx_kl"]
    if not divergences:
        raise CannotRun("it logs no losses/approx_kl")
    hint = "do acting and learning see different inputs or masks?"
    expect(divergences[0] < 1e-5, f"with a learning rate of 0, approx_kl is {divergences[0]:.2g}: {hint}")


def learns(script: Script, folder: Path) -> str:
    curve = smoke_run(script, folder)
    task = script.row.smoke["env_id"].rpartition(":")[2]
    step = curve[-1][0]
    best = max(value for _, value in curve)
    outcome = f"a return of {best:.4g} on {task} within {step:,} steps, where {script.row.threshold:g} is needed"
    expect(best >= script.row.threshold, f"at best {outcome}")
    return outcome
