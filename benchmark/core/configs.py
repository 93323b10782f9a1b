"""Read a run's config.json, and other nested settings that a user may have edited."""

import json
from pathlib import Path
from typing import Any

MAX_DEPTH = 100  # levels of tables and lists; Python's own parsers give up, with a traceback, at a few hundred
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"
# What a run did if it is older than the flag: in one script, and in all of them.
ADDED_TO_ATARI = {"auto_fire": False, "grayscale": True, "round_pixels": True}
ADDED_FOR_SIMULATORS: dict[str, Any] = {"layer_sizes": [], "activation": "tanh", "init_log_std": -0.5}
ADDED_FOR_SIMULATORS |= {"clip_vloss": False, "desired_kl": None, "orthogonal_init": True}
ADDED_FLAGS: dict[str, dict[str, Any]] = {
    "dqn_atari": {"scale_pixels": True, "orthogonal_init": False, **ADDED_TO_ATARI},
    "rainbow_atari": {"orthogonal_init": False, **ADDED_TO_ATARI},
    "ppo_atari": ADDED_TO_ATARI,
    "dqfd": ADDED_TO_ATARI,
    "sac_ae": {"autoencoder_updates": 0, "round_pixels": True, "partial_obs": True, "updates_per_step": 1},
    "sac_her": {"extra_reward": "drop", "updates_per_step": 1},
    **{name: {"updates_per_step": 1} for name in ("ddpg", "td3", "sac", "td7")},
    "iql": {"held_out": 0.1},
    "ppo_continuous": {"gamma": 0.99},
    "ppo_distributed": {"privileged_critic": False, **ADDED_FOR_SIMULATORS},
    "ppo_vision": {"partial_obs": True},
    "ppo_icm": {"partial_obs": True},
    "qmix": {"norm_reward": False, "action_masks": False},
    "dqn_multiagent": {"action_masks": False},
}
ADDED_TO_ALL: dict[str, Any] = {"env_wrappers": [], "train_wrappers": [], "init_from": ""}


def too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inner: list[object] = []
        for item in level:
            if isinstance(item, dict):
                inner += item.values()
            elif isinstance(item, list):
                inner += item
        level = inner
    return any(isinstance(item, dict | list) for item in level)


def parse_object(text: str | bytes, name: str) -> dict[str, Any]:
    """A JSON object. The message of a ValueError begins with `name`."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(f"{name} {TOO_DEEP}") from None
    except UnicodeError:
        raise ValueError(f"{name} is not UTF-8 text") from None
    except ValueError as error:
        raise ValueError(f"{name} is not valid JSON ({error})") from None
    if too_deep(value):
        raise ValueError(f"{name} {TOO_DEEP}")
    if not isinstance(value, dict):
        raise ValueError(f"{name} is not a JSON object")
    return value


def read_config(folder: Path) -> dict[str, Any]:
    """A run's settings as plain values, without running its script. Raises OSError or ValueError."""
    config = parse_object((folder / "config.json").read_bytes(), "its config.json")
    if config.get("format", 1) != 1:
        raise ValueError(f"it has format {config['format']!r}, which needs a newer PlainRL")
    for group in ("args", "options"):
        if not isinstance(config.get(group, {}), dict):
            raise ValueError(f"its config.json has no JSON object under {group!r}")
    return config
