"""Draws the learning curves on each algorithm's page, from the saved baselines and the pages' published scores.

It also draws the README's comparison with Stable-Baselines3.

plainrl dev pictures
"""

import io
import re
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from PIL import Image

from ..reporting import curves as saved
from ..reporting.efficiency import draw_iqm_curves
from ..reporting.figures import COLOURS, STYLE
from ..reporting.groups import make_groups
from ..reporting.report import select
from ..reporting.scores import read_ranges
from .baselines import CURVES, ROOT, STEP_NAMES, Curves, first_word, read_curves, script_pages


class Panel(NamedTuple):
    task: str  # the title; as in the tables, its first word is part of the env's id
    labels: list[str]  # of the baselines
    controls: tuple[str, ...] = ()  # baselines that are drawn without their own sources
    env: str = ""  # a pattern for the env's id, where the first word does not fit


class Source(NamedTuple):
    label: str
    task: str
    step: int
    name: str
    score: str
    comparable: bool


CARTPOLE = "CartPole-v1"
CHEETAH = "HalfCheetah-v4"
DOOR_KEY = "MiniGrid-DoorKey-5x5-v0"
FORAGING = "Foraging-5x5-2p-1f-v3"
COOP = "Foraging-5x5-2p-1f-coop-v3"
BREAKOUT = "Breakout, of MinAtar"
ERRAND = "dqn_reward_machine, errand"
ROBOTS = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")
PEERS = {"sb3_a2c", "sb3_ppo", "sb3_sac", "sb3_trpo"}  # they have baselines, but no page

# A script that is not named here gets a panel for each env on which it has a baseline of its own name.
PANELS = {
    "a2c": [Panel(env_id, ["a2c"], ("sb3_a2c",)) for env_id in ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")],
    "a2c_hierarchical": [
        Panel("MiniGrid-Empty-16x16-v0", ["a2c_hierarchical, room"], ("a2c, room",)),
        Panel("MountainCar-v0", ["a2c_hierarchical"], ("a2c", "a2c, repeat 8")),
    ],
    "a2c_imitation": [Panel("Lock", ["a2c_imitation"], ("a2c",))],
    "a2c_reward_estimation": [Panel(f"{CARTPOLE}, with noise", ["a2c_reward_estimation"], ("a2c, noisy",))],
    "actor_mimic": [Panel("Breakout and SpaceInvaders", ["actor_mimic"], ("dqn, in turn",), "Breakout|in_turn")],
    "apex_dqn": [Panel(CARTPOLE, ["apex_dqn, defaults"]), Panel(BREAKOUT, ["apex_dqn"])],
    "ddpg": [Panel(CHEETAH, ["ddpg, whole run"]), Panel(CHEETAH, ["ddpg"]), Panel("Hopper-v4", ["ddpg"])],
    "dreamer": [
        Panel("Pendulum-v1", ["dreamer"], ("sac, beside Dreamer", "ppo_continuous, short horizon")),
        Panel("LargeCatch", ["dreamer, pixels"]),
        Panel("pendulum_without_speed", ["dreamer, memory"], ("sac, no memory",)),
    ],
    "dqfd": [Panel("MountainCar-v0", ["dqfd, defaults"])],
    "dqn": [Panel(CARTPOLE, ["dqn", "dqn, one minute"])],
    "dqn_atari": [Panel("PongNoFrameskip-v4", ["dqn_atari", "dqn_atari, raw pixels"])],
    "dqn_multiagent": [Panel("tiger_deer_v4", ["dqn_multiagent"])],
    "dqn_reward_machine": [Panel("Office, the errand", [ERRAND, f"{ERRAND}, no counterfactuals"])],
    "flash_sac": [Panel(CHEETAH, ["flash_sac"], ("sac", "td7"))],
    "gail": [Panel(CHEETAH, ["gail"], ("a2c_imitation, cloning",))],
    "grpo": [Panel("sums", ["grpo", "grpo, LoRA"]), Panel("unsorted_digits", ["grpo, own reward"])],
    "grpo_multiturn": [Panel("calculator", ["grpo_multiturn"], ("grpo_multiturn, no tool",))],
    "iql": [Panel(CHEETAH, ["iql", "iql, cloning"])],
    "mappo": [Panel(task, ["mappo", "mappo, IPPO"]) for task in ("speaker_listener_v4", "spread_v4", COOP)],
    "ppo_continuous": [Panel(robot, ["ppo_continuous"], ("sb3_ppo",)) for robot in ROBOTS],
    "ppo_discrete": [Panel(CARTPOLE, ["ppo_discrete"]), Panel("FrozenLake-v1", ["ppo_discrete"])],
    "ppo_icm": [Panel("MiniGrid-DoorKey-8x8-v0", ["ppo_icm, large"], ("ppo_discrete, large",))],
    "ppo_lstm": [Panel("Recall", ["ppo_lstm"]), Panel(CARTPOLE, ["ppo_lstm, defaults"])],
    "ppo_masked": [Panel("Taxi-v4", ["ppo_masked"], ("ppo_discrete",))],
    "ppo_morphology": [Panel("Arm, 2 to 4 links", ["ppo_morphology"], ("ppo_continuous, padded",))],
    "ppo_vision": [Panel(DOOR_KEY, ["ppo_vision"], ("ppo_discrete",))],
    "pqn": [Panel(CARTPOLE, ["pqn"]), Panel("Acrobot-v1", ["pqn"]), Panel(BREAKOUT, ["pqn, MinAtar"])],
    "qmix": [Panel(COOP, ["qmix"], env=COOP), Panel(FORAGING, ["qmix", "qmix, raw rewards"], env=FORAGING)],
    "reinforce": [Panel(CARTPOLE, ["reinforce, defaults"])],
    "sac": [Panel("Hopper-v4", ["sac, whole run"]), Panel("Hopper-v4", ["sac, longer"]), Panel(CHEETAH, ["sac"])],
    "sac_her": [Panel("PointMaze_UMaze-v3", ["sac_her", "sac_her, no hindsight"])],
    "trpo": [
        Panel("Hopper-v5", ["trpo"], ("sb3_trpo",)),
        Panel("Swimmer-v5", ["trpo, long horizon"], ("sb3_trpo, long horizon",)),
    ],
    "tqc": [Panel("HalfCheetah-v5", ["tqc"], ("sac, shorter",))],
    "crossq": [Panel("HalfCheetah-v5", ["crossq, narrow"], ("crossq, narrow, separate batches", "sac, shorter"))],
    "qr_dqn": [Panel(BREAKOUT, ["qr_dqn"], ("dqn, beside QR-DQN",))],
    "sac_discrete": [
        Panel(CARTPOLE, ["sac_discrete, defaults"]),
        Panel("Acrobot-v1", ["sac_discrete"], ("sac_discrete, lower critic",)),
    ],
    "ppo_rnd": [Panel("Tunnel", ["ppo_rnd"], ("ppo_icm", "ppo_discrete", "a2c_hierarchical"))],
    "ppo_lagrangian": [Panel(CHEETAH, ["ppo_lagrangian", "ppo_lagrangian, PID"], ("ppo_continuous, no limit",))],
    "flow_bc": [Panel("Obstacle", ["flow_bc"], ("flow_bc, regression",))],
    "fql": [
        Panel("Pendulum-v1", ["fql", "fql, alpha 0.03"], ("iql, narrow", "flow_bc, no chunks")),
        Panel("Obstacle", ["fql, online"]),
    ],
    "rlpd": [Panel("MountainCarContinuous-v0", ["rlpd"], ("rlpd, no data", "sac, beside RLPD"))],
    "alphazero": [Panel("tictactoe_v3", ["alphazero"]), Panel("ConnectFour", ["alphazero, Connect Four"])],
    "ppo_selfplay": [Panel("connect_four_v3", ["ppo_selfplay"])],
    "td7": [Panel(CHEETAH, ["td7"], ("td3", "sac"))],
}


def read_sources(page: str) -> list[Source]:
    """The rows of the tables whose columns are Script, Task, Steps, Source, Score and Comparable."""
    rows = re.findall(r"^\| (`.*) \| (.*) \| ([\d,]+) \| (.*) \| (.*) \| (yes|no: .*) \|$", page, re.M)
    return [
        Source(re.sub(r"`|\.py", "", script), task, int(step.replace(",", "")), name, score, verdict == "yes")
        for script, task, step, name, score, verdict in rows
    ]


def draw_baseline(axes: Axes, label: str, seeds: list[np.ndarray], colour: str) -> None:
    """Seeds may be evaluated a few steps apart, so each is read at the steps of the first."""
    steps = seeds[0][:, 0]
    returns = np.array([np.interp(steps, *points.T) for points in seeds])
    returns[:, -1] = [points[-1, 1] for points in seeds]
    mean = returns.mean(axis=0)
    decimals = sum(abs(mean[-1]) < limit for limit in (9, 100))
    entry = f"{label}, 1 seed: {mean[-1]:,.{decimals}f}"
    if len(seeds) > 1:
        deviation = returns.std(axis=0, ddof=1)
        axes.fill_between(steps, mean - deviation, mean + deviation, color=colour, alpha=0.2, linewidth=0)
        entry = f"{label}, {len(seeds)} seeds: {mean[-1]:,.{decimals}f} ± {deviation[-1]:,.{decimals}f}"
    axes.plot(steps, mean, color=colour, marker="o", markevery=[-1], label=entry)


def draw_panel(axes: Axes, panel: Panel, curves: Curves, sources: list[Source]) -> None:
    word = first_word(panel.task)
    env = panel.env or (panel.task if (panel.labels[0], panel.task) in curves else word)
    for label, colour in zip([*panel.labels, *panel.controls], COLOURS, strict=False):
        (key,) = [(name, env_id) for name, env_id in curves if name == label and re.search(env, env_id)]
        draw_baseline(axes, label, [np.array(points) for points in curves[key].values()], colour)
    others = [source for source in sources if source.label in panel.labels and re.search(env, source.task)]
    for source, marker in zip(others, "Ds^vP<>", strict=False):
        score = float(source.score.split()[0].replace(",", ""))
        entry = f"{source.name}: {source.score}" + ("" if source.comparable else ", not comparable")
        face = "black" if source.comparable else "none"
        axes.plot(source.step, score, marker, color="black", markerfacecolor=face, markersize=5, label=entry)
    axes.set_title(panel.task)
    axes.set_xlim(left=-0.02 * axes.get_xlim()[1])
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.legend(loc="upper left", bbox_to_anchor=(-0.17, -0.25), handlelength=1.4, handletextpad=0.4)


def draw(name: str, curves: Curves, sources: list[Source]) -> Figure:
    own = [Panel(env_id.split(":")[-1], [name]) for label, env_id in curves if label == name]
    panels = PANELS.get(name, own)
    figure = Figure(figsize=(3.3 * len(panels), 1.9))
    for index, panel in enumerate(panels):
        axes = figure.add_axes((index / len(panels), 0, 0.82 / len(panels), 1))
        draw_panel(axes, panel, curves, sources)
        axes.set_xlabel(STEP_NAMES.get(name, "environment steps").capitalize())
    figure.axes[0].set_ylabel("Evaluation return, mean ± s.d.")
    return figure


def draw_comparison() -> Figure:
    runs = select(saved.read_curves(CURVES), ("ppo_continuous", "sb3_ppo"), ROBOTS)
    scale = read_ranges(ROOT / "benchmark" / "experiments" / "compare-ppo-scale.csv")
    return draw_iqm_curves(make_groups(runs, []), scale)


def save(figure: Figure, name: str) -> None:
    buffer = io.BytesIO()
    figure.savefig(buffer, dpi=140, bbox_inches="tight")
    small = Image.open(buffer).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)  # with fewer, pale bands merge
    small.save(ROOT / "docs" / "img" / f"{name}.png", optimize=True)


def main() -> None:
    curves = read_curves()
    sources = read_sources("".join(script_pages().values()))
    with matplotlib.rc_context(STYLE):
        for name in sorted({first_word(label) for label, _ in curves} - PEERS):
            save(draw(name, curves, sources), name)
        save(draw_comparison(), "compare-ppo")
