"""Gymnasium's own checker."""

import re
import warnings
from collections.abc import Iterator

import gymnasium as gym
from gymnasium.utils.env_checker import check_env

from .findings import Finding
from .masks import LegalOnly

# Advice that does not apply here: scripts rescale actions, take unbounded observations, and need the env's wrappers.
IRRELEVANT = re.compile("symmetric and normalized|is -?infinity|different from the unwrapped")


def gymnasium_findings(env: gym.Env) -> Iterator[Finding]:
    """It stops at the first rule that is broken. Its checks of render and close are left out: they open more envs."""
    broken = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            check_env(LegalOnly(env), skip_render_check=True, skip_close_check=True)
        except (AssertionError, gym.error.Error) as error:
            broken = error
    if broken:
        remedy = "The rules are at https://gymnasium.farama.org/api/env/"
        yield Finding(f"Gymnasium's checker: {broken}", remedy)
    texts = [re.sub(r"\x1b\[\d+m|WARN: ", "", str(warning.message)) for warning in caught]
    for text in dict.fromkeys(texts):
        if not IRRELEVANT.search(text):
            yield Finding(f"Gymnasium's checker: {text}", fault=False)
