"""Score saved policies on fresh episodes, on their own env or a changed one, and watch or record one.

The scores of several runs, or of a changed env or a snapshot, are saved with the runs, where plainrl report finds them.

Of someone else's run, no code is run without --trust: neither an edited script.py, nor a module that it names.

A run of alphazero.py or ppo_selfplay.py plays a match against --opponent, who may be you.

With --random no run is needed: plainrl play --random --env-id Pendulum-v1 --dataset pendulum/random-v0
"""

import dataclasses
import json
import sys

import tyro

from ..core.console import say
from ..core.trust import Untrusted
from .changes import EnvChanges
from .many import play_many
from .matches import asks_for_match, play_match
from .outputs import PlayError, prepare_rendering
from .play_flags import Flags, check_flags
from .scoring import chosen_setup, has_run, play
from .tasks import make_task


def asks_for_many(flags: Flags) -> bool:
    if len(flags.runs) > 1:
        return True
    has_settings = bool(flags.axes) or len(flags.snapshot) > 1
    if not has_run(flags):
        if has_settings:
            raise PlayError("--grid needs a run, to save the scores with. For one setting, give --env-kwargs.")
        return False
    is_above_runs = flags.runs[0].is_dir() and not (flags.runs[0] / "config.json").exists()
    return has_settings or is_above_runs


def keeps_score(flags: Flags) -> bool:
    """For one run. A look at it on its own env leaves nothing behind, and nor does a video."""
    is_changed = flags.changes != EnvChanges() or bool(flags.snapshot)
    return has_run(flags) and is_changed and not flags.shows_episodes


def play_one(flags: Flags) -> None:
    task = make_task(flags) if keeps_score(flags) else None
    played = play(flags)
    for warning in played.warnings:
        say(warning, sys.stderr)
    if task:
        try:
            task.save(played)
        except PlayError as error:  # the score is still worth printing
            say(f"Warning: {error}", sys.stderr)
    say(json.dumps(played.results))


def watch(flags: Flags) -> None:
    """--video gives the videos' folder, name and format. Each has its policy's step after the name."""
    from .watching import best_steps

    if flags.random or flags.dataset or flags.snapshot:
        raise PlayError("--watch needs a run's folder, and goes with neither --random, --dataset nor --snapshot.")
    (folder,) = flags.runs
    prepare_rendering(flags.render)
    setup = chosen_setup(flags)
    pattern = flags.video or folder / "videos" / "best.gif"
    if pattern.suffix.lower() not in (".gif", ".mp4"):
        raise PlayError(f"--video must end in .mp4 or .gif, not {pattern}.")
    if not setup.options.eval_episodes:
        raise PlayError(f"{folder} makes no evaluations, so it will have no best policy.")
    if not flags.video:
        pattern.parent.mkdir(exist_ok=True)
    say(f"Watching {folder} until its run finishes. Ctrl-C ends the watch, and not the run.")
    for step in best_steps(folder):
        video = pattern.with_stem(f"{pattern.stem}-{step}")
        if video.exists():
            say(f"{video} is there already.")
            continue
        played = play(dataclasses.replace(flags, best=True, video=video))
        for warning in played.warnings:
            say(warning, sys.stderr)
        say(json.dumps(played.results | {"video": str(video)}))


def main(argv: list[str] | None = None) -> int:
    flags = tyro.cli(Flags, args=argv, description=__doc__)
    try:
        check_flags(flags)
        if asks_for_match(flags):
            play_match(flags)
            return 0
        if asks_for_many(flags):
            return play_many(flags)
        if flags.watch:
            watch(flags)
        else:
            play_one(flags)
    except Untrusted as error:
        say(error.for_command(["plainrl", "play", *(sys.argv[1:] if argv is None else argv)]), sys.stderr)
        return 2
    except PlayError as error:
        say(str(error), sys.stderr)
        return error.status
    except KeyboardInterrupt:
        return 130
    return 0
