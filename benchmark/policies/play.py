"""Score a saved policy on fresh episodes, and watch or record it.

Of someone else's run, no code is run without --trust: neither an edited script.py, nor a module that it names.

With --random no run is needed: plainrl play --random --env-id Pendulum-v1 --dataset pendulum/random-v0
"""

import contextlib
import dataclasses
import json
import math
import re
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import tyro

from ..core.configs import parse_object
from ..core.trust import Untrusted
from ..core.words import user_path
from .episodes import ENDLESS, Outcome, info_means, play_episodes
from .outputs import NO_ENV, Demonstrations, PlayError, Video, follow_robot, prepare_rendering, registered_spec, window
from .policy import Saved, Setup, build_agent, open_run, read_saved
from .random_policy import Careless, random_policy, untrained

DEFAULT_KEYS = ("success", "is_success")  # for a run that is older than --log-info


@dataclass
class Flags:
    run_dir: tyro.conf.Positional[Path | None] = None  # the run's folder; with --random, also a script, or nothing
    best: bool = False  # play the policy of the best evaluation, not the latest
    episodes: int = 10  # how many to play
    seed: int = 0  # chooses the episodes; none was used in training or to pick the best policy
    max_steps: int | None = None  # where an episode is cut; default: the env's time limit, or else --eval-max-steps
    env_kwargs: str = "{}"  # a JSON object, laid over the run's own
    video: Path | None = None  # write the first episode to this .mp4 or .gif file
    render: bool = False  # show the episodes in a window
    dataset: str | None = None  # save the episodes as a local Minari dataset with this id, such as expert-v0
    log_info: tuple[str, ...] | None = None  # keys of an episode's last info to average; default: the run's own
    random: bool = False  # take random actions, on the env as the run or the script prepares it
    env_id: str | None = None  # the env, for --random without a run
    env_wrappers: tuple[str, ...] = ()  # its wrappers, as the scripts take them
    epsilon: float = 0.0  # the chance of a random action in each step, as for imperfect demonstrations
    watch: bool = False  # follow a live run, and record a video of each new best policy in its videos folder
    random_groups: tuple[str, ...] = ()  # for a multi-agent run: these groups act at random
    script: str | None = None  # your own copy of the run's script, to build the agent with
    trust: bool = False  # run the folder's script.py, and the modules that it names, though the run is not your own

    def __post_init__(self) -> None:
        if self.run_dir:
            self.run_dir = user_path(self.run_dir)
        if self.video:
            self.video = user_path(self.video)


def check_flags(flags: Flags) -> None:
    if flags.random and flags.best:
        raise PlayError("--random and --best each choose the policy. Leave one out.")
    if not flags.run_dir and not (flags.random and flags.env_id):
        raise PlayError("Name a run's folder. To act at random without one, give --random and --env-id.")
    if (flags.env_id or flags.env_wrappers) and flags.run_dir and flags.run_dir.is_dir():
        raise PlayError("A run has its own env. --env-id and --env-wrappers are for --random without a run.")
    if not 0 <= flags.epsilon <= 1:
        raise PlayError(f"--epsilon must be between 0 and 1, not {flags.epsilon}.")
    if flags.episodes < 1:
        raise PlayError(f"--episodes must be at least 1, not {flags.episodes}.")
    if flags.max_steps is not None and flags.max_steps < 1:
        raise PlayError(f"--max-steps must be at least 1, not {flags.max_steps}.")
    try:
        parse_object(flags.env_kwargs, "--env-kwargs")
    except ValueError as error:
        raise PlayError(f'{error}. It takes the likes of {{"wind": false}}.') from error


def play(flags: Flags) -> dict[str, float]:
    check_flags(flags)
    if flags.video or flags.render:
        prepare_rendering(flags.render)
    setup = chosen_setup(flags)
    try:
        outcomes = play_policy(setup, flags)
    except setup.script.RunError as error:
        raise PlayError(str(error), error.status) from error
    returns = [outcome.total for outcome in outcomes]
    keys = getattr(setup.options, "log_info", DEFAULT_KEYS) if flags.log_info is None else flags.log_info
    figures = info_means(outcomes, keys)
    if cut := sum(outcome.is_cut for outcome in outcomes):
        figures["cut"] = cut / len(outcomes)
    for key in flags.log_info or ():
        if key not in figures:
            print(f"Warning: no episode ended with {key!r} in its info.", file=sys.stderr)
    scores = {
        "mean": statistics.fmean(returns),
        "std": statistics.pstdev(returns),
        "min": min(returns),
        "median": statistics.median(returns),
        "max": max(returns),
        "episodes": len(returns),
    }
    return scores | {f"eval/{key}": mean for key, mean in figures.items()}


def watch(flags: Flags) -> None:
    """--video gives the videos' folder, name and format. Each has its policy's step after the name."""
    from .watching import best_steps

    if not flags.run_dir or flags.random or flags.dataset:
        raise PlayError("--watch needs a run's folder, and goes with neither --random nor --dataset.")
    prepare_rendering(flags.render)
    setup = chosen_setup(flags)
    pattern = flags.video or flags.run_dir / "videos" / "best.gif"
    if pattern.suffix.lower() not in (".gif", ".mp4"):
        raise PlayError(f"--video must end in .mp4 or .gif, not {pattern}.")
    if not setup.options.eval_episodes:
        raise PlayError(f"{flags.run_dir} makes no evaluations, so it will have no best policy.")
    if not flags.video:
        pattern.parent.mkdir(exist_ok=True)
    print(f"Watching {flags.run_dir} until its run finishes. Ctrl-C ends the watch, and not the run.", flush=True)
    for step in best_steps(flags.run_dir):
        video = pattern.with_stem(f"{pattern.stem}-{step}")
        if video.exists():
            print(f"{video} is there already.", flush=True)
            continue
        scores = play(dataclasses.replace(flags, best=True, video=video))
        print(json.dumps(scores | {"video": str(video)}), flush=True)


def chosen_setup(flags: Flags) -> Setup:
    if flags.run_dir and (flags.run_dir.is_dir() or not flags.random):
        setup = open_run(flags.run_dir, flags.script, flags.trust)
    else:
        setup = untrained(flags.run_dir, flags.env_id, flags.env_wrappers)
    setup.args.env_kwargs |= parse_object(flags.env_kwargs, "--env-kwargs")
    if flags.random_groups:
        if not hasattr(setup.args, "random_groups"):
            raise PlayError("--random-groups is for a run of dqn_multiagent.py.")
        setup.args.random_groups = [*setup.args.random_groups, *flags.random_groups]
    return setup


def chosen_weights(flags: Flags) -> Saved | None:
    if flags.random or not flags.run_dir:
        return None
    if flags.best and not (flags.run_dir / "best.pt").exists():
        raise PlayError(f"{flags.run_dir} has no best.pt, as it has not been evaluated. Leave out --best.")
    return read_saved(flags.run_dir / ("best.pt" if flags.best else "checkpoint.pt"))


def play_policy(setup: Setup, flags: Flags) -> list[Outcome]:
    script = setup.script
    saved = chosen_weights(flags)
    torch.set_num_threads(1)
    with contextlib.ExitStack() as stack:
        env = stack.enter_context(open_env(script, setup.args, pictures=bool(flags.video or flags.render)))
        follow_robot(env.unwrapped)
        max_steps = flags.max_steps or (env.spec and env.spec.max_episode_steps) or setup.options.eval_max_steps
        agent = build_agent(setup, env, saved) if saved else random_policy(script, env, flags.seed)
        if flags.epsilon:
            agent = Careless(agent, random_policy(script, env, flags.seed), flags.epsilon)
        if flags.dataset:
            demonstrations = Demonstrations(env, flags.dataset, registered_spec(setup.args))
            env = demonstrations
        if flags.video:
            env = stack.enter_context(Video(env, flags.video))
        if flags.render:
            env = stack.enter_context(window(env))
        outcomes = []
        seed = script.stream_seed(flags.seed, "play")
        for outcome in play_episodes(script, agent, env, flags.episodes, seed, max_steps):
            outcomes.append(outcome)
            if outcome.is_cut:
                cut = f"Episode {len(outcomes)} was cut after {max_steps or ENDLESS:,} steps, before its end."
                print(f"{cut} --max-steps sets the cap.", flush=True)
        if not all(math.isfinite(outcome.total) for outcome in outcomes):
            raise PlayError("The env's reward is NaN or infinite.", 1)
        if flags.dataset:
            steps = demonstrations.save()
            print(f"Saved {steps} steps as the Minari dataset {flags.dataset}.")
    policy = f"The policy of step {saved.step:,}" if saved else "A random policy"
    print(f"{policy} on {setup.args.env_id}:")
    return outcomes


def open_env(script: ModuleType, args: Any, pictures: bool) -> Any:
    if args.env_id == NO_ENV:
        raise PlayError("This run has no env to play in. To use its policy, take plainrl export or plainrl.load.")
    if not pictures:
        return script.make_env(args)
    try:
        return script.make_env(args, render_mode="rgb_array")
    except (TypeError, script.RunError) as error:
        if not re.search("keyword argument 'render_mode'|takes no arguments", str(error)):
            raise
        raise PlayError(f"{args.env_id} cannot draw itself: its constructor takes no render_mode.") from error


def main(argv: list[str] | None = None) -> int:
    flags = tyro.cli(Flags, args=argv, description=__doc__)
    try:
        if flags.watch:
            watch(flags)
        else:
            print(json.dumps(play(flags)))
    except Untrusted as error:
        print(error.for_command(["plainrl", "play", *(sys.argv[1:] if argv is None else argv)]), file=sys.stderr)
        return 2
    except PlayError as error:
        print(error, file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        return 130
    return 0
