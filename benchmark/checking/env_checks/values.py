"""Whether observations and rewards are in their spaces, and of a size that a network can learn from."""

import json
from collections.abc import Iterator

import gymnasium as gym
import numpy as np

from .episodes import Episode, Observer
from .findings import Finding
from .spaces import is_image, is_numeric, keys

LARGE = 100  # of an observation; a first layer's tanh is flat long before
HUGE = 10_000  # no longer a note, but a fault
SMALL = 1e-3
LARGE_REWARD = 1000


def space_findings(space: gym.Space, observer: Observer) -> Iterator[Finding]:
    others = [name for name in observer.parts if name not in observer.numeric]
    if not others:
        return
    what = f"No network can take {' or '.join(others)}, which is not a fixed number of numbers."
    kept = []
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        kept = [key for key in keys(space) if is_numeric(space[key])]
    if kept:
        wrapper = ("gymnasium.wrappers:FilterObservation", json.dumps({"filter_keys": kept}))
        remedy = "Encode it in a wrapper, or leave it out, as the command below does."
        has_image = any(map(is_image, observer.parts.values()))  # then ppo_vision.py trains, with a warning
        yield Finding(what, remedy, fault=not has_image, wrapper=wrapper)
    else:
        yield Finding(what, "Encode it as a Box in a gymnasium.ObservationWrapper, and name that in --env-wrappers.")


def stray_findings(observer: Observer, episodes: list[Episode]) -> Iterator[Finding]:
    for name, space in observer.parts.items():
        value = next((episode.strays[name] for episode in episodes if name in episode.strays), None)
        if value is None:
            continue
        shown = np.array2string(value, threshold=12, precision=4, max_line_width=1000)
        if value.dtype.kind == "f" and not np.isfinite(value).all():
            yield Finding(f"{name} is NaN or infinite: {shown}", "That stops a run. Look for a division or a log.")
        else:
            yield Finding(f"{name} is outside {space}: {shown}", "Widen the space, or clip the value.")


def scale_findings(observer: Observer, episodes: list[Episode]) -> Iterator[Finding]:
    numbers = np.array([row for episode in episodes for row in episode.numbers])
    if not np.isfinite(numbers).all():
        return
    size = np.abs(numbers).max(0)
    spread = np.ptp(numbers, axis=0)
    measured = np.array(observer.measured, bool)
    remedy = "Centre and scale it in the env, to about -1 to 1, or train with --norm-obs where a script has it."
    if np.any(measured & (size > LARGE)):
        worst = np.argmax(size * measured)
        what = f"Observations are badly scaled: {observer.names[worst]} reaches {size[worst]:.3g}."
        yield Finding(what, remedy, fault=bool(size[worst] > HUGE), norm_obs=True)
    elif 0 < spread.max(initial=0) < SMALL:
        what = f"Observations are badly scaled: no number varies by more than {spread.max():.3g}."
        yield Finding(what, remedy, norm_obs=True)


def reward_findings(episodes: list[Episode]) -> Iterator[Finding]:
    rewards = np.concatenate([episode.rewards for episode in episodes])
    size = np.abs(rewards).max()
    if not np.isfinite(size):
        yield Finding("A reward is NaN or infinite.", "That stops a run. Look for a division or a log.")
    elif size == 0:
        remedy = (
            "An agent learns nothing until it meets one. A shaped reward can go in --train-wrappers.\n"
            "If it is rare, ppo_rnd explores, for discrete actions. If there is none, gail learns from demonstrations."
        )
        yield Finding(f"Random play met no reward in {len(rewards):,} steps.", remedy, fault=False)
    elif not SMALL <= size <= LARGE_REWARD:
        remedy = "Scale them to about 1, in the env or in --train-wrappers."
        yield Finding(f"Rewards are badly scaled: the largest is {size:.3g}.", remedy, fault=False)
