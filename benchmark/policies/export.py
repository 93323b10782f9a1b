"""Write a run's policy as a file that needs no PlainRL: the env's observation goes in, and its action comes out.

The file is checked against the agent on real episodes before it is kept. Of someone else's run, no code is run
without --trust.
"""

import os
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from ..core.console import say
from ..core.scores import NO_ENV
from ..core.trust import Untrusted
from ..core.words import user_path
from .exporting import formats
from .exporting.actors import actors
from .exporting.graph import Graph
from .exporting.precision import REMAINDER
from .exporting.verify import Trace, blank_state, needs_remainder, record, verify
from .loading import Policy
from .matches import GAME_SCRIPTS
from .outputs import PlayError, prepare_rendering

UNSEEN = ("OrderEnforcing", "PassiveEnvChecker", "TimeLimit", "EpisodeCost")  # wrappers that leave observations alone
PREPARATION_FLAGS = ("screen_size", "frame_stack", "action_repeat", "frame_skip")


@dataclass
class Flags:
    run_dir: tyro.conf.Positional[Path]  # the run's folder
    file: tyro.conf.Positional[
        Path
    ]  # the new file: policy.onnx, or policy.pt2 for torch.export; a team gets one for each agent
    best: bool = False  # the policy of the best evaluation, not the latest
    snapshot: int | None = None  # the policy that --snapshot-every kept at this step
    script: str | None = None  # your own copy of the run's script, to build the agent with
    trust: bool = False  # run the folder's script.py, and the modules that it names, though the run is not your own


def preparation(policy: Policy) -> list[str]:
    """What lies between the bare env and the file, innermost first. Whoever uses the file must do the same."""
    steps: list[str] = []
    with policy.make_env() as outermost:
        env: Any = outermost
        while hasattr(env, "env"):
            name = type(env).__name__
            if name not in UNSEEN:
                summary = (type(env).__doc__ or "").strip().partition("\n")[0]
                steps.insert(0, f"{name}, which gives the shape {env.observation_space.shape}. {summary}".strip())
            env = env.env
    return steps


def describe(policy: Policy, graph: Graph) -> dict[str, Any]:
    inputs = {part.name: part.form for part in graph.reshape.inputs}
    if policy.script.ALGORITHM in GAME_SCRIPTS:
        inputs["obs"] += ": the action mask, the seat as 0 or 1, and the flattened observation. There is no search"
    if graph.takes_remainder:
        inputs[REMAINDER] = f"{inputs['obs']}: obs - float32(obs), as one float32 has too few digits for this policy"
    if graph.noise_size:
        inputs["noise"] = f"float32 {['batch', graph.noise_size]}: fresh standard normal numbers in each step"
    outputs = ["action"]
    if graph.state_shape:
        inputs["state"] = f"float32 {['batch', *graph.state_shape]}: zeros as an episode begins, and then next_state"
        outputs.append("next_state")
    return {
        "env_id": policy.args.env_id,
        "step": policy.step,
        "inputs": inputs,
        "outputs": outputs,
        "preparation": preparation(policy),
        "settings": {name: value for name, value in vars(policy.args).items() if name in PREPARATION_FLAGS},
    }


def write_checked(graph: Any, trace: Trace, description: dict[str, Any], draft: Path, path: Path) -> list[str]:
    """Writes the draft of `path`, and returns the lines to print."""
    trace = trace.without_float64()
    examples = [*(np.resize(column, (3, *column.shape[1:])) for column in trace.inputs), *blank_state(graph, 3)]
    with formats.quietly():
        try:
            formats.write(graph, examples, description, draft)
            run = formats.runner(draft)
        except Exception as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
            raise PlayError(f"Cannot export this agent as {path.suffix}: {cause}", 1) from error
        largest = verify(run, graph, trace)
    steps = f"{len(trace.actions)} {'made-up' if description['env_id'] == NO_ENV else 'real'} steps"
    lines = [f"Wrote {path}. In {steps} it differs from the agent by at most {largest:.1g}."]
    lines += [f"input {name}: {form}" for name, form in description["inputs"].items()]
    lines.append(f"outputs: {', '.join(description['outputs'])}")
    lines += [f"Not in the file: {step}" for step in description["preparation"]]
    lines += [f"{name}: {value}" for name, value in description["settings"].items()]
    return lines


def write_single(policy: Policy, folder: Path, path: Path) -> list[str]:
    """Writes the draft for a lone agent into the folder."""
    graph = Graph(policy)
    trace = record(policy, graph)
    if needs_remainder(graph, trace):
        graph = Graph(policy, takes_remainder=True)
        trace = trace.with_remainder()
    return write_checked(graph, trace, describe(policy, graph), folder / path.name, path)


def write_team(policy: Policy, folder: Path, path: Path) -> list[str]:
    """Writes a draft for each agent into the folder: policy.AGENT.onnx for policy.onnx."""
    lines = []
    names = [str(word).partition("{")[0].strip(" :=") for word in policy.args.env_wrappers]  # keywords may hold paths
    wrappers = [name for name in names if name]
    shared = {"env_id": policy.args.env_id, "step": policy.step, "outputs": ["action"], "preparation": wrappers}
    for member, actor, trace in actors(policy):
        own = path.with_stem(path.stem + "." + re.sub(r"[^\w-]", "_", str(member))[:80])
        if own.exists() or (folder / own.name).exists():
            raise PlayError(f"Cannot write {own} for {member}: that name is taken. Nothing was written.")
        if actor and trace:
            description = shared | {"inputs": actor.inputs, "settings": {"agent": str(member)}}
            lines += write_checked(actor, trace, description, folder / own.name, own)
        else:
            lines.append(f"No file for {member}, which never acted, so that none could be checked.")
    return lines


def export(policy: Policy, path: Path) -> list[str]:
    """Returns the lines to print. Files appear only once all have passed."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        if policy.script.ALGORITHM == "mappo":
            lines = write_team(policy, Path(folder), path)
        else:
            lines = write_single(policy, Path(folder), path)
        for draft in list(Path(folder).iterdir()):
            draft.replace(path.with_name(draft.name))
    return lines


def main(argv: list[str] | None = None) -> int:
    flags = tyro.cli(Flags, args=argv, description=__doc__)
    path = user_path(flags.file)
    prepare_rendering(needs_window=False)
    try:
        formats.require_format(path)
        if path.exists() or not os.access(path.parent, os.W_OK):
            raise PlayError(f"Cannot write {path}. Name a new file, in a folder that exists.")
        policy = Policy(flags.run_dir, flags.best, flags.script, flags.trust, flags.snapshot)
        say("\n".join(export(policy, path)))
    except Untrusted as error:
        say(error.for_command(["plainrl", "export", *(sys.argv[1:] if argv is None else argv)]), sys.stderr)
        return 2
    except PlayError as error:
        say(str(error), sys.stderr)
        return error.status
    return 0
