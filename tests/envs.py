"""Small envs for the tests. From the repository's root they run as `--env-id tests.envs:Catch-v0`."""

import itertools
import os
import signal
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

ACTIONS = {
    "box": lambda: spaces.Box(-1, 1, (2,)),
    "bounds": lambda: spaces.Box(np.float32([-1, 0, 10]), np.float32([1, 0.5, 20])),
    "matrix": lambda: spaces.Box(-2, 2, (2, 3)),
    "scalar": lambda: spaces.Box(-2, 2, ()),
    "unbounded": lambda: spaces.Box(-np.inf, np.inf, (2,)),
    "discrete": lambda: spaces.Discrete(3),
    "single": lambda: spaces.Discrete(1),
    "shifted": lambda: spaces.Discrete(3, start=-1),
    "multi": lambda: spaces.MultiDiscrete([2, 3], start=[5, -1]),
}
OBSERVATIONS = {
    "vector": lambda: spaces.Box(0, 255, (3,)),
    "image": lambda: spaces.Box(0, 255, (12, 12, 3), np.uint8),
    "grey": lambda: spaces.Box(0, 255, (12, 16), np.uint8),
    "channels first": lambda: spaces.Box(0, 255, (3, 12, 12), np.uint8),
    "planes": lambda: spaces.Box(0, 1, (10, 10, 4), bool),
    "float image": lambda: spaces.Box(0, 1, (12, 12, 1)),
    "matrix": lambda: spaces.Box(-1, 1, (2, 3)),
    "discrete": lambda: spaces.Discrete(4, start=2),
    "tuple": lambda: spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (2,))]),
    "dict": lambda: spaces.Dict({"position": spaces.Box(-1, 1, (2, 2)), "keys": spaces.MultiBinary(3)}),
}


class Probe(gym.Env):
    """Any pair of spaces, with chosen observations, rewards, endings and faults. It refuses an invalid action."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}
    made: ClassVar = []  # every instance in this process
    resets = itertools.count()

    def __init__(
        self,
        obs="vector",
        action="box",
        shows="noise",  # or "steps", "nothing", or "history": noise that depends on the episodes before
        pays="noise",  # or "lowest" (1 for the lowest action), or a number
        lengths=(7,),  # instances take these in turn
        ending="truncate",  # or "terminate", "either", "never"
        lives=0,  # one is lost in every step
        reuse=False,  # return the same array every time
        fault=None,  # ["reward" | "obs" | "raise", the step of this instance at which it happens]
        render_mode=None,
    ):
        self.observation_space, self.action_space = OBSERVATIONS[obs](), ACTIONS[action]()
        self.shows, self.pays, self.ending, self.lives, self.reuse = shows, pays, ending, lives, reuse
        self.length, self.fault, self.render_mode = lengths[len(Probe.made) % len(lengths)], fault, render_mode
        self.actions, self.seeds, self.array = [], [], None
        Probe.made.append(self)

    def observe(self):
        if self.shows in ("noise", "history"):
            self.observation_space.seed(self.state + (next(Probe.resets) if self.shows == "history" else 0))
            return self.observation_space.sample()
        if self.array is None or not self.reuse:
            self.array = np.zeros(self.observation_space.shape, self.observation_space.dtype)
        self.array[:] = self.t if self.shows == "steps" else 1
        return self.array

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.t, self.state = 0, int(self.np_random.integers(2**31))
        return self.observe(), {"lives": self.lives}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action)), f"{action!r} is not in {self.action_space}"
        self.actions.append(np.copy(action))
        self.t, self.state = self.t + 1, int(self.np_random.integers(2**31)) + int(abs(np.sum(action)) * 1000)
        obs, ended = self.observe(), self.t >= self.length and self.ending != "never"
        terminated = ended and (self.ending == "terminate" or (self.ending == "either" and self.state % 2 == 0))
        if self.pays == "lowest":
            reward = float(np.all(action == self.action_space.start))
        else:
            reward = self.state % 1000 / 500 - 1 if self.pays == "noise" else self.pays
        if self.fault and len(self.actions) == self.fault[1]:
            if self.fault[0] == "raise":
                raise ZeroDivisionError("the env's own fault")
            obs, reward = (obs * np.nan, reward) if self.fault[0] == "obs" else (obs, np.nan)
        name, _, when = os.environ.get("PROBE_SIGNAL", "").partition(" ")  # not a keyword: Args must stay the same
        if when == str(len(self.actions)) and self is not Probe.made[0]:  # the first is for evaluation
            os.killpg(0, signal.Signals[name])
        return obs, reward, terminated, ended and not terminated, {"lives": max(self.lives - self.t, 0)}

    def render(self):
        return np.full((16, 16, 3), self.t * 30 % 256, np.uint8)


class Catch(gym.Env):
    """A ball falls down a 6x5 grid onto a paddle: 1 for a catch, -1 for a miss. Random play averages -0.6."""

    observation_space, action_space = spaces.Box(0, 255, (6, 5), np.uint8), spaces.Discrete(3)

    def observe(self):
        image = np.zeros((6, 5), np.uint8)
        image[5, self.paddle], image[self.row, self.ball] = 128, 255
        return image

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.ball, self.paddle = 2, self.np_random.integers(5), 2
        return self.observe(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, min(max(self.paddle + action - 1, 0), 4)
        landed = self.row == 5
        return self.observe(), landed * (1.0 if self.ball == self.paddle else -1.0), landed, False, {}


class Aim(gym.Env):
    """Point at a bar, ten times: each pays 1 less the distance. An agent that cannot see averages at most 5.4."""

    observation_space, action_space = spaces.Box(0, 255, (8, 8), np.uint8), spaces.Box(-1, 1, (1,))

    def observe(self):
        self.bar, image = self.np_random.integers(8), np.zeros((8, 8), np.uint8)
        image[:, self.bar] = 255
        return image

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        reward = 1 - abs(float(action[0]) - (self.bar - 3.5) / 4.375)
        return self.observe(), reward, False, False, {}


class Recall(gym.Env):
    """A cue is shown once, and must be repeated `delay` steps later for 1, or else -1.

    The last observation is the same for both cues, so every policy without a memory averages exactly 0.
    """

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def __init__(self, delay=5):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, int(self.np_random.integers(2))
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.t += 1
        reward = (1.0 if action == self.cue else -1.0) if self.t > self.delay else 0.0
        return np.float32([0, self.t == self.delay]), reward, self.t > self.delay, False, {}


class Lock(gym.Env):
    """A combination lock of 12 dials with 4 positions. Only opening it pays; one wrong turn ends the episode."""

    observation_space, action_space = spaces.Discrete(13), spaces.Discrete(4)
    combination = (2, 0, 3, 1, 1, 3, 0, 2, 2, 1, 0, 3)

    def __init__(self, hints=False):
        self.hints = hints  # pay for every right turn, so that a teacher can learn the combination

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.dial = 0
        return self.dial, {}

    def step(self, action):
        right = bool(action == self.combination[self.dial])
        self.dial += right
        opened = self.dial == 12
        return self.dial, float(right if self.hints else opened), opened or not right, False, {}


class Casino(gym.Env):
    """Sixteen fair bets, and lights that mean nothing. Every action in every state is worth exactly 0."""

    observation_space, action_space = spaces.Box(-1, 1, (4,)), spaces.Discrete(16)

    def observe(self):
        return self.np_random.uniform(-1, 1, 4).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), self.np_random.choice([-1.0, 1.0]), False, False, {}


if "Probe-v0" not in gym.registry:
    gym.register("Casino-v0", Casino, max_episode_steps=100)
    gym.register("Probe-v0", Probe, disable_env_checker=True)
    gym.register("Catch-v0", Catch)
    gym.register("Aim-v0", Aim, max_episode_steps=10)
    gym.register("Recall-v0", Recall, reward_threshold=0.95)
    gym.register("Lock-v0", Lock, reward_threshold=1.0)
