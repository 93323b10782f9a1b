# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.6", "gymnasium[classic-control]>=1.2.1,<2", "numpy>=1.26", "tyro>=1.0",
#   "tensorboard", "wandb>=0.32", "tqdm", "filelock>=3.30", "pettingzoo>=1.25", "psutil"]
# ///
"""AlphaZero with Gumbel search, for PettingZoo games of two players, with no chance and nothing hidden.

A search, guided by a network, finds better moves than the network alone. The network learns those moves and who won,
and so guides the next search better. Silver et al. 2018, arXiv 1712.01815. Gumbel search improves on the network even
with few simulations: Danihelka et al. 2022, Policy improvement by planning with Gumbel.

    python alphazero.py --env-id pettingzoo.classic.tictactoe_v3

    halving_schedule  sequential halving, Danihelka et al.'s algorithm 2
    completed_q       values for the moves that were never tried, eq. 10 and appendix D
    improved_policy   the policy's target, eq. 11
    inner_move        the choice below the root, eq. 14
    alphazero_loss    Silver et al.'s eq. 1

The search's constants are mctx's. The network is far smaller than the paper's, and suits a CPU.
"""

import contextlib
import copy
import csv
import ctypes
import functools
import gc
import hashlib
import importlib.machinery
import importlib.util
import inspect
import json
import math
import os
import pkgutil
import platform
import random
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import IO, Annotated, Any, NamedTuple, Self, get_args, get_origin

import filelock
import gymnasium as gym
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

# >>> shared: flag types
# A flag's type, with the least and the greatest value that it accepts.
Count = Annotated[int, 1, math.inf]
Natural = Annotated[int, 0, math.inf]
Fraction = Annotated[float, 0, 1]
NonNegative = Annotated[float, 0, math.inf]
Width = Annotated[int, 1, 16_384]  # of a layer, or of the envs side by side
Size = Annotated[int, 1, 1_000_000]  # of a batch or a rollout
# <<< shared: flag types


@dataclass
class Args:
    """What is learned."""

    env_id: str = "pettingzoo.classic.tictactoe_v3"  # a module with a function `env`, or my_module:MyGame
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # a JSON object for the env's constructor
    env_wrappers: list[str] = field(default_factory=list, kw_only=True)  # module:name ..., each with optional JSON
    init_from: str = field(default="", kw_only=True)  # a run folder or .pt file whose agent this new run starts from
    seed: Natural = 1  # fixes the whole run
    total_timesteps: Count = 100_000  # moves of both players, summed over all games
    num_envs: Width = 128  # games played side by side
    simulations: Annotated[int, 2, 100_000] = 16  # for each move of self-play
    eval_simulations: Annotated[int, 0, 100_000] = 64  # for each move of evaluation and play; 0: the network alone
    max_candidates: Count = 16  # moves that a search considers at its root
    max_opening: Natural = 6  # a game of self-play begins with up to this many random moves, which are not learned from
    hidden_size: Width = 128  # width of the dense layers
    conv_channels: Width = 32  # of the convolutions, if the observation is a board: rows x columns x channels
    num_blocks: Natural = 2  # residual blocks of two convolutions
    buffer_size: Count = 50_000  # positions kept for replay
    batch_size: Size = 256  # positions in each update
    learning_starts: Natural = 2_000  # steps before the first update
    train_frequency: Count = 64  # steps between updates
    learning_rate: NonNegative = 2e-3  # AdamW's step size
    anneal_lr: bool = True  # lower the learning rate linearly to 0
    weight_decay: NonNegative = 0.01  # AdamW's
    gamma: Fraction = 1.0  # discount for each move; below 1, a quick win is better than a slow one
    value_lambda: Fraction = 1.0  # the value's target: 1 is the game's outcome, and 0 the search's own value
    opponent: str = "random"  # in evaluation: random, the folder of an earlier run, or my_module:a_function
    eval_opening: Natural = 2  # random moves that begin an evaluation game, unless a player is random
    bf16: bool = False  # mixed precision: faster on hardware that has bfloat16


# >>> shared: game network
class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.second(self.first(x).relu())).relu()


class BoardEncoder(nn.Module):
    """Convolutions, so that a pattern that is learned in one place is known in all."""

    def __init__(self, shape: tuple[int, ...], args: Args) -> None:
        super().__init__()
        self.shape = shape
        rows, columns, channels = shape
        self.size = rows * columns * args.conv_channels
        self.layers = nn.Sequential(nn.Conv2d(channels, args.conv_channels, 3, padding=1), nn.ReLU())
        self.layers.extend(Residual(args.conv_channels) for _ in range(args.num_blocks))

    def forward(self, board: Tensor) -> Tensor:
        channels_first = board.unflatten(1, self.shape).permute(0, 3, 1, 2)
        return self.layers(channels_first).permute(0, 2, 3, 1).flatten(1)


def mask_logits(logits: Tensor, legal: Tensor) -> Tensor:
    """Not minus infinity, which would make the entropy 0 * infinity."""
    return logits.masked_fill(~legal, -1e30)


class Network(nn.Module):
    """The policy and the value, from an observation of Game."""

    def __init__(self, env: Any, args: Args) -> None:
        super().__init__()
        self.sizes = [env.num_moves, 1, gym.spaces.flatdim(env.board_space)]  # of the mask, the seat and the board
        is_board = isinstance(env.board_space, Box) and len(env.board_space.shape) == 3
        self.encoder = BoardEncoder(env.board_space.shape, args) if is_board else nn.Identity()
        self.head = nn.Sequential(
            nn.Linear(1 + getattr(self.encoder, "size", self.sizes[2]), args.hidden_size),
            nn.ReLU(),
            nn.Linear(args.hidden_size, args.hidden_size),
            nn.ReLU(),
            nn.Linear(args.hidden_size, env.num_moves + 1),
        )

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of the moves, and the value for the player to move."""
        mask, seat, board = obs.split_with_sizes(self.sizes, 1)
        output = self.head(torch.cat([seat, self.encoder(board)], 1))
        return mask_logits(output[:, :-1], mask.bool()), output[:, -1]


# <<< shared: game network
class Agent(Network):
    def __init__(self, env: Any, args: Args) -> None:
        super().__init__(env, args)
        self.args = args

    @torch.inference_mode()
    def evaluate(self, games: list["Game"]) -> tuple[np.ndarray, np.ndarray]:
        logits, value = self(to_torch(np.array([game.obs for game in games]), self))
        return logits.cpu().numpy(), value.cpu().numpy()

    def deterministic_action(self, obs: Tensor) -> Tensor:
        """The network's likeliest move."""
        logits, _ = self(obs)
        return logits.argmax(1)

    def to_env(self, move: np.ndarray) -> np.ndarray:
        return move

    @torch.inference_mode()
    def act(self, obs: np.ndarray) -> np.ndarray:
        """The network's likeliest move for an observation of Game. A search needs the game itself: see `moves`."""
        moves = self.deterministic_action(to_torch(np.atleast_2d(obs), self))
        return moves.cpu().numpy().reshape(obs.shape[:-1])

    def moves(self, games: list["Game"]) -> np.ndarray:
        """A move in each game, for a match: a search with no noise."""
        if not self.args.eval_simulations:
            return self.act(np.array([game.obs for game in games]))
        no_noise = np.zeros((len(games), self.sizes[0]))
        moves, _ = search(self.evaluate, games, no_noise, self.args.eval_simulations, self.args)
        return moves


class Node:
    """A position in a search. Its values are for the player to move in it."""

    def __init__(self, game: "Game", reward: float = 0.0, discount: float = 0.0) -> None:
        self.game = game
        self.reward = reward  # of the move that led here, for its mover
        self.discount = discount  # turns a value here into that mover's: negative if the turn passed, 0 at the end
        self.logits = np.zeros(game.num_moves)  # the network's
        self.value = 0.0  # the network's
        self.visits = np.zeros(game.num_moves)
        self.totals = np.zeros(game.num_moves)  # of the returns that followed each move
        self.children: dict[int, Node] = {}


class Statistics(NamedTuple):
    """Those of one node in each of several searches. All are (nodes, moves), but for `value`, which is (nodes, 1)."""

    logits: np.ndarray
    value: np.ndarray
    visits: np.ndarray
    q: np.ndarray


def statistics(nodes: list[Node]) -> Statistics:
    logits = np.array([node.logits for node in nodes])
    value = np.array([[node.value] for node in nodes])
    visits = np.array([node.visits for node in nodes])
    totals = np.array([node.totals for node in nodes])
    return Statistics(logits, value, visits, totals / np.maximum(visits, 1))


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def completed_q(node: Statistics) -> np.ndarray:
    """A move that was never tried gets a blend of the network's value and the values of those that were."""
    is_tried = node.visits > 0
    tried_q = (softmax(np.where(is_tried, node.logits, -1e30)) * node.q).sum(1, keepdims=True)
    count = node.visits.sum(1, keepdims=True)
    return np.where(is_tried, node.q, (node.value + count * tried_q) / (1 + count))


def improved_logits(node: Statistics) -> np.ndarray:
    """The network's, plus the values, scaled to lie between 0 and 1. The more was searched, the more those weigh."""
    q = completed_q(node)
    q = q - q.min(1, keepdims=True)
    q = q / np.maximum(q.max(1, keepdims=True), 1e-8)
    weight = 0.1 * (50 + node.visits.max(1, keepdims=True))
    return node.logits + weight * q


def improved_policy(node: Statistics) -> np.ndarray:
    return softmax(improved_logits(node))


def halving_schedule(candidates: int, simulations: int) -> list[int]:
    """Each simulation goes to a move with this many visits so far. After each phase, the worse half drops out."""
    phases = max(1, math.ceil(math.log2(candidates)))
    schedule: list[int] = []
    visits = 0
    while len(schedule) < simulations:
        for _ in range(max(1, simulations // (phases * candidates))):
            schedule += [visits] * candidates
            visits += 1
        candidates = max(2, candidates // 2) if candidates > 1 else 1
    return schedule[:simulations]


def root_move(root: Statistics, gumbel: np.ndarray, visits: np.ndarray) -> np.ndarray:
    """The best of the moves with this many visits. The top few logits plus Gumbel noise are a sample of the policy."""
    scores = gumbel + improved_logits(root)
    return np.where(root.visits == visits[:, None], scores, -np.inf).argmax(1)


def inner_move(node: Statistics) -> np.ndarray:
    """The move whose share of the visits lags furthest behind the improved policy."""
    share = node.visits / (1 + node.visits.sum(1, keepdims=True))
    return (improved_policy(node) - share).argmax(1)


Line = list[tuple[Node, int]]  # from the root down: each node, and the move that was chosen in it


def descend(roots: list[Node], moves: np.ndarray) -> list[Line]:
    """In each tree, a line that ends in a move that is new, or that ends the game."""
    lines = [[step] for step in zip(roots, moves.tolist(), strict=True)]
    growing = list(filter(goes_on, lines))
    while growing:
        nodes = [reached(line) for line in growing]
        for line, node, move in zip(growing, nodes, inner_move(statistics(nodes)).tolist(), strict=True):
            line.append((node, move))
        growing = list(filter(goes_on, growing))
    return lines


def goes_on(line: Line) -> bool:
    node, move = line[-1]
    return move in node.children and not node.children[move].game.is_over


def reached(line: Line) -> Node:
    node, move = line[-1]
    return node.children[move]


def expand(line: Line, gamma: float) -> Node:
    """The node that a line leads to. A new one has its own copy of the game."""
    node, move = line[-1]
    if move not in node.children:
        game = copy_game(node.game)
        _, reward, is_over, _, _ = game.step(move)
        sign = 1 if game.seat == node.game.seat else -1  # a player may move twice in a row
        node.children[move] = Node(game, reward, 0.0 if is_over else sign * gamma)
    return node.children[move]


def ask_network(evaluate: Callable, nodes: list[Node]) -> None:
    """All searches' new positions go through the network as one batch."""
    if nodes:
        all_logits, values = evaluate([node.game for node in nodes])
        for node, logits, value in zip(nodes, all_logits, values.tolist(), strict=True):
            node.logits = logits
            node.value = value


def back_up(line: Line) -> None:
    value = reached(line).value
    for node, move in reversed(line):
        child = node.children[move]
        value = child.reward + child.discount * value
        node.visits[move] += 1
        node.totals[move] += value


def search(
    evaluate: Callable, games: list["Game"], gumbel: np.ndarray, simulations: int, args: Args
) -> tuple[np.ndarray, Statistics]:
    """For each game, the move to make and the statistics of its root."""
    roots = [Node(game) for game in games]
    ask_network(evaluate, roots)
    candidates = [min(args.max_candidates, len(game.legal_moves)) for game in games]
    schedules = np.array([halving_schedule(count, simulations) for count in candidates])
    for visits in schedules.T:
        lines = descend(roots, root_move(statistics(roots), gumbel, visits))
        leaves = [expand(line, args.gamma) for line in lines]
        ask_network(evaluate, [leaf for leaf in leaves if not leaf.game.is_over])
        for line in lines:
            back_up(line)
    root = statistics(roots)
    return root_move(root, gumbel, root.visits.max(1)), root


def search_value(root: Statistics) -> np.ndarray:
    """What the improved policy can expect."""
    return (improved_policy(root) * completed_q(root)).sum(1)


def outcomes(rewards: np.ndarray, seats: np.ndarray, values: np.ndarray, gamma: float, lam: float) -> np.ndarray:
    """For each move of a finished game, its mover's return. With `lam` below 1, the searches' values are mixed in."""
    signs = 1 - 2 * seats  # turn a mover's reward into that of seat 0, and back
    returns = np.zeros(len(rewards) + 1)
    for t in reversed(range(len(rewards))):
        played = signs[t] * rewards[t] + gamma * returns[t + 1]
        returns[t] = lam * played + (1 - lam) * signs[t] * values[t]
    return returns[:-1] * signs


def alphazero_loss(agent: Agent, obs: Tensor, policy: Tensor, outcome: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    logits, value = agent(obs)
    policy_loss = F.cross_entropy(logits, policy)
    value_loss = F.mse_loss(value, outcome)
    return policy_loss + value_loss, {"policy_loss": policy_loss, "value_loss": value_loss}


def train(args: Args, options: "Options | None" = None) -> Agent:
    with Run(args, options or Options()) as run:
        require_searchable(args)
        agent = Agent(run.eval_env, args).to(run.device)
        speed_up(run, agent.encoder)
        adamw = torch.optim.AdamW(agent.parameters(), args.learning_rate, weight_decay=args.weight_decay, fused=True)
        optimizer = Minimizer(adamw, run)
        games = Games(run, args.max_opening)
        replay = GameReplay(run.eval_env, args)
        run.begin(agent=agent, optimizer=optimizer, games=games, replay=replay)

        losses: dict[str, Any] = {}
        while not run.finished:
            if args.anneal_lr:
                optimizer.set_learning_rate(args.learning_rate * (1 - run.step / args.total_timesteps))
            obs = games.obs
            seats = games.seats
            gumbel = run.rng.gumbel(size=(args.num_envs, games.games[0].num_moves))
            moves, root = search(agent.evaluate, games.games, gumbel, args.simulations, args)
            rewards, ended = games.step(moves)
            replay.add(ended, obs, improved_policy(root), rewards, seats, search_value(root))

            for step in run.new_steps:
                if step > args.learning_starts and step % args.train_frequency == 0 and replay.count:
                    batch = all_to_torch(replay.sample(args.batch_size, run.rng), agent)
                    losses |= optimizer.minimize(alphazero_loss, agent, *batch)
            run.end_iteration(losses)
    return agent


# ==== The algorithm ends here. Next is what it stands on. A marked block is the same in every script that has it ====
# >>> shared: minimizer
class Minimizer:
    """Takes gradient steps: `minimize(loss_fn, *inputs)` returns the figures that `loss_fn` gives beside its loss."""

    def __init__(self, optimizer: Any, run: "Run", max_grad_norm: float = 0.0, compilable: bool = True) -> None:
        self.optimizer = optimizer
        self.max_grad_norm = max_grad_norm
        self.params: list[Tensor] = []
        for group in optimizer.param_groups:
            self.params += [param for param in group["params"] if param.requires_grad]
        self.compiled_backward = run.compile(self.backward) if compilable else self.backward

    def backward(self, loss_fn: Callable, *inputs: Any) -> dict[str, Tensor]:
        """Computes the loss, and leaves its clipped gradient in the parameters."""
        loss, figures = loss_fn(*inputs)
        loss.backward(inputs=self.params)
        if self.max_grad_norm:  # as clip_grad_norm_ does, in fewer calls
            grads = [param.grad for param in self.params if param.grad is not None]
            norm = torch.cat([grad.flatten() for grad in grads]).norm()
            scale = self.max_grad_norm / (norm + 1e-6)
            torch._foreach_mul_(grads, scale.clamp(max=1))
        return {name: value.detach() for name, value in figures.items()}

    def minimize(self, loss_fn: Callable, *inputs: Any) -> dict[str, Tensor]:
        self.optimizer.zero_grad()
        figures = self.compiled_backward(loss_fn, *inputs)
        torch.set_flush_denormal(True)  # a dead ReLU's momentum decays to under 1e-38, where Intel CPUs are slow
        self.optimizer.step()
        torch.set_flush_denormal(False)
        return figures

    def set_learning_rate(self, learning_rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(copy.deepcopy(state))  # a copy lets go of the checkpoint's file


# <<< shared: minimizer
# >>> shared: large networks
def speed_up(run: "Run", *trunks: nn.Module) -> None:
    """What pays only for convolutions and wide layers. With --bf16, the trunks compute in bfloat16."""
    if run.device.startswith("cuda"):
        torch.set_float32_matmul_precision("high")  # TF32
    keep_freed_memory()
    if run.args.bf16:
        for trunk in trunks:
            trunk.forward = functools.partial(in_bfloat16, trunk.forward)


def in_bfloat16(forward: Callable, x: Tensor) -> Tensor:
    """Weights and the output stay in float32. For a single input, casting the weights would cost more than it saves."""
    with torch.autocast(x.device.type, torch.bfloat16, enabled=len(x) > 1):
        return forward(x).float()


def keep_freed_memory() -> None:
    """Linux's malloc gives large tensors back after each update, and takes a third of the next to get them again."""
    library, _ = platform.libc_ver()
    if library == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-1, 2**30)  # M_TRIM_THRESHOLD: keep this many free bytes
        mallopt(-3, 2**25)  # M_MMAP_THRESHOLD: of blocks up to this size, which is the most that it allows


# <<< shared: large networks
# >>> shared: memory
def require_memory(size: float) -> None:
    """Refuses a replay buffer of this many bytes now, if it would run out of memory hours later."""
    machine = psutil.virtual_memory().total
    memory = float(os.environ.get("PLAINRL_MEMORY_BYTES", machine))  # a container or a Slurm job may have less
    require(size < memory, f"Replay needs {size / 1e9:,.1f} GB of {memory / 1e9:,.1f} GB. Lower --buffer-size.")


# <<< shared: memory
class GameReplay:
    """The latest positions of finished games, in a ring: the observation, the policy's target and the outcome."""

    def __init__(self, game: Any, args: Args) -> None:
        self.args = args
        shapes = [game.observation_space.shape, (game.num_moves,), ()]
        require_memory(4 * args.buffer_size * sum(map(math.prod, shapes)))
        self.columns = [np.zeros((args.buffer_size, *shape), np.float32) for shape in shapes]
        self.count = 0  # of all that were ever added
        self.unfinished: list[list[tuple]] = [[] for _ in range(args.num_envs)]  # each game's moves so far

    def add(self, ended: np.ndarray, *move: np.ndarray) -> None:
        """A move is obs, the policy's target, reward, seat and value, each with a row for each game."""
        for index, record in enumerate(self.unfinished):
            record.append(tuple(column[index] for column in move))
            if ended[index]:
                self.store(record)
                record.clear()

    def store(self, record: list[tuple]) -> None:
        """Adds a finished game."""
        obs, policy, rewards, seats, values = map(np.array, zip(*record, strict=True))
        outcome = outcomes(rewards, seats, values, self.args.gamma, self.args.value_lambda)
        rows = np.arange(self.count, self.count + len(obs)) % len(self.columns[0])
        for column, values in zip(self.columns, (obs, policy, outcome), strict=True):
            column[rows] = values
        self.count += len(obs)

    def sample(self, size: int, rng: np.random.Generator) -> list[np.ndarray]:
        rows = rng.integers(min(self.count, len(self.columns[0])), size=size)
        return [column[rows] for column in self.columns]

    def state_dict(self) -> dict[str, Any]:
        columns = [column[: self.count] for column in self.columns]
        return {"count": self.count, "columns": columns, "unfinished": self.unfinished}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        for column, saved in zip(self.columns, state["columns"], strict=True):
            column[: len(saved)] = saved.numpy()
        for record, moves in zip(self.unfinished, state["unfinished"], strict=True):
            for obs, policy, *numbers in moves:
                record.append((obs.numpy().copy(), policy.numpy().copy(), *numbers))


def copy_game(game: "Game") -> "Game":
    """The same position, in a game that can go its own way."""
    twin = object.__new__(Game)
    vars(twin).update(vars(game), aec=copy_aec(game.aec))
    return twin


def copy_aec(aec: Any) -> Any:
    """By the env's own `clone`, or else attribute by attribute: a deep copy of a PettingZoo game is a fresh game."""
    if hasattr(type(aec), "clone"):  # of the type, since a wrapper would pass the question on to its env
        return aec.clone()
    twin = object.__new__(type(aec))
    attributes = vars(aec)
    known = {id(aec): twin}  # what deepcopy takes as copied already
    for name, value in attributes.items():
        if is_spaces(value):  # these never change, and are slow to copy
            known[id(value)] = value
        elif name == "env" and hasattr(value, "agent_iter"):  # the game inside a wrapper
            known[id(value)] = copy_aec(value)
    vars(twin).update(copy.deepcopy(attributes, known))
    return twin


def is_spaces(value: Any) -> bool:
    """Whether it is a space, or a dict of them."""
    parts = list(value.values()) if isinstance(value, dict) else [value]
    return bool(parts) and all(isinstance(part, gym.Space) for part in parts)


def outlook(game: "Game", move: int) -> tuple:
    """Makes a move, and returns all that comes of it."""
    obs, reward, is_over, _, _ = game.step(move)
    return obs.tobytes(), reward, is_over


def require_searchable(args: Args) -> None:
    """Plays a few random games. A search would cheat in a game with chance or secrets, and be misled by a bad copy."""
    other = "Use ppo_selfplay.py, which needs no search."
    has_secrets = False
    with seeded(0), make_env(args) as game, make_env(args) as again:
        for seed in range(10):
            game.reset(seed=seed)
            again.reset(seed=seed + 100)
            chance = f"The same moves led to different positions, so the game has chance.\n{other}"
            require(np.array_equal(game.obs, again.obs), chance)
            while not game.is_over:
                move = random.choice(game.legal_moves.tolist())
                in_copy = try_in_copy(game, move)
                has_secrets |= hides_moves(game)
                in_game = outlook(game, move)
                require(in_game == outlook(again, move), chance)
                require(in_game == in_copy, f"A move had another outcome in a copy of the game.\n{CLONE} {other}")
    require(not has_secrets, f"A player cannot see which move the other has made.\n{other}")


CLONE = "Give it a method `clone` that returns an independent copy."


def try_in_copy(game: "Game", move: int) -> tuple:
    before = game.obs
    with failing(f"{CLONE}\nThe game cannot be copied", TypeError, AttributeError):
        twin = copy_game(game)
    require(np.array_equal(twin.observe(), before), f"A copy of the game has another position.\n{CLONE}")
    outcome = outlook(twin, move)
    require(np.array_equal(game.observe(), before), f"A move in a copy of the game changed the game.\n{CLONE}")
    return outcome


def hides_moves(game: "Game") -> bool:
    """Whether two moves look alike to the opponent, though the same play then leads to different things."""
    if len(game.legal_moves) < 2:
        return False
    twins = [copy_game(game), copy_game(game)]
    moves = random.sample(game.legal_moves.tolist(), 2)
    if outlook(twins[0], moves[0]) != outlook(twins[1], moves[1]):
        return False
    while not twins[0].is_over:
        move = random.choice(twins[0].legal_moves.tolist())
        if outlook(twins[0], move) != outlook(twins[1], move):
            return True
    return False


# >>> shared: wrappers
def with_keywords(words: Sequence[Any]) -> list[tuple[Any, dict[str, Any]]]:
    """Pairs each wrapper with its keywords. They follow it as a JSON object, in the same word or in the next."""
    pairs: list[tuple[Any, dict[str, Any]]] = []
    for word in words:
        wrapper, keywords = split_word(word)
        if wrapper:
            pairs.append((wrapper, dict(keywords)))
        else:
            require(pairs, f"Cannot apply {word}: keywords must follow their wrapper's name.")
            _, last_keywords = pairs[-1]
            last_keywords.update(keywords)
    return pairs


def split_word(word: Any) -> tuple[Any, dict[str, Any]]:
    """A word of --env-wrappers as a wrapper and keywords. Either may be empty."""
    if isinstance(word, dict):
        return "", word
    if callable(word) or "{" not in word:
        return word, {}
    start = word.index("{")
    name = word[:start].strip(" :=")  # people write name={...} and name:{...} too
    return name, parse_json(word[start:])


def apply_wrappers(env: Any, words: Sequence[Any]) -> Any:
    """The env in the wrappers that the words name, the first innermost."""
    mistakes = (ImportError, AttributeError, TypeError, ValueError, AssertionError)
    for name, keywords in with_keywords(words):
        with failing(f"Cannot apply {name_of(name)}", *mistakes):
            wrapper = name if callable(name) else import_name(name)
            env = wrapper(env, **from_json(keywords))
    return env


def wrappers_of(env: Any) -> list[Any]:
    """The outermost comes first."""
    wrappers = []
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        wrappers.append(env)
        env = env.env
    return wrappers


# <<< shared: wrappers
# >>> shared: games
CHECKING_WRAPPERS = ("OrderEnforcingWrapper", "AssertOutOfBoundsWrapper", "TerminateIllegalWrapper")  # PettingZoo's


def make_env(args: Args, **kwargs: Any) -> "Game":
    """The user's game, in its --env-wrappers. Keywords go to its constructor."""
    with failing(f"Cannot make {name_of(args.env_id)}", ImportError, AttributeError, TypeError, ValueError):
        maker = args.env_id if callable(args.env_id) else import_name(args.env_id)
        env = getattr(maker, "env", maker)(**from_json(args.env_kwargs) | kwargs)  # a module has a function `env`
    while type(env).__name__ in CHECKING_WRAPPERS:  # they are slow, and no move of ours is illegal
        env = env.env
    return Game(apply_wrappers(env, args.env_wrappers))


class Game(gym.Env):
    """A PettingZoo AEC env for two players. Each step is a move by the player in `seat`, 0 or 1, and pays that player.

    An observation is one vector, for the player to move: the action mask, the seat, and the flattened observation.
    """

    MAX_MOVES = 10_000  # after which a game is taken never to end

    def __init__(self, aec: Any) -> None:
        others = "For one agent, or agents that move at once, `plainrl check-env` names a script."
        require(hasattr(aec, "agent_iter"), f"{type(aec).__name__} is not a PettingZoo AEC env.\n{others}")
        self.aec = aec
        self.players = list(aec.possible_agents)
        require(len(self.players) == 2, f"The game must have two players, not {len(self.players)}.")
        sees = [aec.observation_space(player) for player in self.players]
        does = [aec.action_space(player) for player in self.players]
        require(sees[0] == sees[1] and does[0] == does[1], "One network plays both seats, so their spaces must agree.")
        require(isinstance(does[0], Discrete) and does[0].start == 0, f"Moves must be Discrete from 0, not {does[0]}.")
        self.is_nested = isinstance(sees[0], gym.spaces.Dict) and set(sees[0]) == {"observation", "action_mask"}
        self.board_space = sees[0]["observation"] if self.is_nested else sees[0]
        self.action_space = does[0]
        self.num_moves = int(does[0].n)
        self.observation_space = Box(-np.inf, np.inf, (self.num_moves + 1 + gym.spaces.flatdim(self.board_space),))

    @property
    def legal_moves(self) -> np.ndarray:
        return np.flatnonzero(self.obs[: self.num_moves])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        self.aec.reset(seed=seed)
        self.moves: tuple[int, ...] = ()
        self.is_over = False
        return self.observe(), {}

    def observe(self) -> np.ndarray:
        """Reads whose turn it is, and what that player sees. With no mask, every move is legal."""
        player = self.aec.agent_selection
        self.seat = self.players.index(player)
        seen = self.aec.observe(player)
        shows_mask = isinstance(seen, dict) and "action_mask" in seen
        source = seen if shows_mask else self.aec.infos[player]
        mask = np.asarray(source["action_mask"]) if "action_mask" in source else np.ones(self.num_moves)
        if mask.shape != (self.num_moves,) or not mask.any():
            raise RunError(f"The action mask must have {self.num_moves} entries, and a 1 among them, not {mask}.")
        board: Any = gym.spaces.flatten(self.board_space, seen["observation"] if self.is_nested else seen)
        self.obs = np.concatenate([mask, [self.seat], board], dtype=np.float32)
        return self.obs

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """A game that a limit on its moves cuts short has ended too, as a draw does."""
        if not (0 <= action < self.num_moves and self.obs[action]):
            raise RunError(f"The move {action} is not legal here. These are: {self.legal_moves.tolist()}.")
        self.aec.step(int(action))
        self.moves += (int(action),)
        rewards = [float(self.aec.rewards.get(player, 0)) for player in self.players]
        if not math.isclose(rewards[0], -rewards[1], rel_tol=1e-6):
            raise RunError(f"What one player wins, the other must lose, but a move paid them {rewards}.")
        reward = rewards[self.seat]
        self.is_over = any(self.aec.terminations.values()) or any(self.aec.truncations.values())
        if not self.is_over:
            require(len(self.moves) < self.MAX_MOVES, "A game has not ended in 10,000 moves. Give it a limit.")
            self.observe()
        return self.obs, reward, self.is_over, False, {}

    def open_at_random(self, seed: int, moves: int) -> None:
        """Begins a game with this many random moves, or with fewer if those would end it."""
        rng = np.random.default_rng(seed)
        self.reset(seed=seed)
        while len(self.moves) < moves and not self.is_over:
            self.step(rng.choice(self.legal_moves))
        if self.is_over:
            self.open_at_random(seed, len(self.moves) - 1)

    def close(self) -> None:
        self.aec.close()


class Games:
    """The training games, side by side. A checkpoint holds each one's seed and moves, which are then played again."""

    def __init__(self, run: "Run", max_opening: int = 0) -> None:
        self.run = run
        self.max_opening = max_opening
        self.games = [run.enter_context(make_env(run.args)) for _ in range(run.args.num_envs)]
        self.seeds = [0] * len(self.games)
        for index in range(len(self.games)):
            self.restart(index)

    @property
    def obs(self) -> np.ndarray:
        return np.array([game.obs for game in self.games])

    @property
    def seats(self) -> np.ndarray:
        return np.array([game.seat for game in self.games])

    def restart(self, index: int) -> None:
        seed = stream_seed(self.run.args.seed, "train", index, self.run.step)
        self.seeds[index] = seed
        self.games[index].open_at_random(seed, seed % (self.max_opening + 1))

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One move in each game. Returns the mover's reward, and whether the game ended. Then another begins."""
        self.run.step += len(self.games)
        rewards = np.zeros(len(self.games))
        ended = np.zeros(len(self.games), bool)
        for index, game in enumerate(self.games):
            _, rewards[index], ended[index], _, _ = game.step(actions[index])
            if ended[index]:
                self.run.log("charts/episodic_length", len(game.moves))
                self.restart(index)
        return rewards, ended

    def state_dict(self) -> dict[str, Any]:
        return {"seeds": self.seeds, "moves": [game.moves for game in self.games], "obs": self.obs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seeds = state["seeds"]
        for index, game in enumerate(self.games):
            game.reset(seed=self.seeds[index])
            for move in state["moves"][index]:
                if not game.is_over and move in game.legal_moves:
                    game.step(move)
            if game.is_over or not np.array_equal(game.obs, state["obs"][index].numpy()):
                warn("a game in progress came out differently, as its chance does not follow its seed. Another begins.")
                self.restart(index)


Player = Callable[[list[Game]], Any]  # from games in which it is to move, to a move in each


def random_player(games: list[Game]) -> list[int]:
    return [random.choice(game.legal_moves.tolist()) for game in games]


def find_opponent(name: Any, game: Game) -> Player:
    """The name is "random", the folder of an earlier run of this script, or a function from the env to a move."""
    if name == "random":
        return random_player
    if not callable(name) and Path(name).expanduser().is_dir():
        folder = Path(name).expanduser()
        with failing(f"--opponent {name} does not fit", RunError, RuntimeError, KeyError):
            agent = Agent(game, saved_flags(read_config(folder))[0])
            agent.load_state_dict(load(folder / "checkpoint.pt")["agent"])
        return agent.moves
    problem = f"--opponent {name} is neither random, a run's folder, nor a module:function"
    with failing(problem, ImportError, AttributeError, ValueError):
        function = name if callable(name) else import_name(name)

    def checked_move(game: Game) -> int:
        move = function(game.aec)
        legal = game.legal_moves.tolist()
        is_legal = isinstance(move, int | np.integer) and move in legal
        require(is_legal, f"--opponent {name_of(name)} chose {move!r}, where the legal moves are {legal}.")
        return move

    return lambda games: [checked_move(game) for game in games]


def play_match(games: list[Game], player: Player, opponent: Player, seed: int, opening: int) -> np.ndarray:
    """The player's return in each game. It has seat 0 and seat 1 in turn, and two such games begin alike."""
    returns = np.zeros(len(games))
    for index, game in enumerate(games):
        game.open_at_random(stream_seed(seed, index // 2), opening)
    while not all(game.is_over for game in games):
        for is_opponent, mover in enumerate((player, opponent)):
            sign = -1 if is_opponent else 1
            turns = []
            for index, game in enumerate(games):
                movers_seat = (index + is_opponent) % 2
                if not game.is_over and game.seat == movers_seat:
                    turns.append(index)
            if not turns:
                continue
            moves = mover([games[index] for index in turns])
            for index, move in zip(turns, moves, strict=True):
                _, reward, *_ = games[index].step(move)
                returns[index] += sign * reward
    return returns


class Evaluator:
    """Plays --opponent from both seats. Against itself, a player's return would always be 0."""

    def __init__(self, run: "Run") -> None:
        self.run = run
        self.env = run.enter_context(make_env(run.args))
        with seeded(0):  # so that the opponent does not change what is learned
            self.opponent = find_opponent(run.args.opponent, self.env)
            play_match([self.env], random_player, self.opponent, 0, 0)  # a faulty one fails now, and not after training

    def describe(self) -> str:
        return f"with {self.env.num_moves} moves, evaluated against {name_of(self.run.args.opponent)}"

    def __call__(self, agent: Any, seed: int) -> list[dict[str, Any]]:
        args = self.run.args
        is_varied = self.opponent is random_player or getattr(args, "sample_moves", False)
        opening = 0 if is_varied else args.eval_opening  # or all games would be the same two
        pairs = math.ceil(self.run.options.eval_episodes / 2)
        with contextlib.ExitStack() as stack:
            games = [stack.enter_context(make_env(args)) for _ in range(2 * pairs)]
            returns = play_match(games, agent.moves, self.opponent, seed, opening)
        episodes = []
        for total in returns.tolist():
            outcome = {"sum/win": total > 0, "sum/draw": total == 0, "sum/loss": total < 0}
            episodes.append(outcome | {"return": total, "cut": False})
        return episodes


# <<< shared: games
# ==== The run: options, logs, evaluation, checkpoints and the command line. Nothing here learns ====
ALGORITHM = "alphazero"
EVAL_EVERY = 10_000
CHECKPOINT_EVERY = 100_000
ASYNC_ENVS = False
GPU_HIDDEN_SIZE = 256  # below this --hidden-size, --device auto stays on the CPU
# >>> shared: run
VERSION = "0.3.0"  # of the PlainRL that this script came from
FORMAT = 2  # of the run folder
LOG_EVERY = 1000  # steps between the rows of losses
SUCCESS_KEYS = ["success", "is_success"]  # of an info; they are logged by default, where an env has them
CHECKPOINT_SECONDS = 120  # a slow env may take days to reach --checkpoint-every
SCRIPT = globals().get("__file__")  # None where this was pasted into a notebook's cell
SOURCE = Path(SCRIPT).read_bytes().decode() if SCRIPT else ""  # read now, as the file may be edited while it runs
STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")]


@dataclass
class Options:
    """How the run is carried out and watched. These may change when a run is resumed."""

    run_dir: str | None = None  # the run's folder; a run that is already there is resumed
    exp_name: str = Path(SCRIPT or ALGORITHM).stem  # the label of this variant
    eval_every: Natural = EVAL_EVERY  # steps between evaluations; 0: only at the end
    eval_episodes: Annotated[int, 0, 1_000_000] = 10  # episodes in each evaluation; 0: none
    eval_max_steps: Natural = 0  # where evaluation cuts an episode that has no time limit; 0: only if it seems endless
    stop_return: float | None = None  # end the run once an evaluation reaches this mean return
    checkpoint_every: Natural = CHECKPOINT_EVERY  # most steps between checkpoints; 0: only when the run stops
    async_envs: bool = ASYNC_ENVS  # step the envs in worker processes
    device: str = "auto"  # cpu, cuda, cuda:1 or mps; auto: a CUDA GPU, unless the networks are small
    threads: Annotated[int, 1, 1024] = 1  # torch's CPU threads
    compile: bool = False  # use torch.compile, which needs a C++ compiler
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "plainrl"  # the W&B project
    wandb_entity: str | None = None  # the W&B team
    log_info: list[str] = field(default_factory=SUCCESS_KEYS.copy)  # keys of an episode's last info
    snapshot_every: Natural = 0  # steps between copies of the policy that are kept, to evaluate later; 0: none


class Run(contextlib.ExitStack):
    """Counts steps, and between iterations decides to log, evaluate, save or stop.

    It is an ExitStack: whatever is entered into it is closed when its `with` statement ends.
    """

    def __init__(self, args: Args, options: Options, make_evaluator: Callable | None = None) -> None:
        super().__init__()
        check_flags(args, options)
        WARNINGS_SHOWN.clear()
        self.args = args
        self.options = options
        self.make_evaluator: Callable = make_evaluator or Evaluator
        self.device = set_up_torch(args, options)
        self.folder = Folder(args, options)
        self.logs = Logs(options)
        self.stop = StopSignal()
        self.rng = np.random.default_rng(stream_seed(args.seed, "agent"))
        self.step = 0
        self.previous = 0  # the step at which this iteration began
        self.last_return = -math.inf  # of the latest evaluation
        self.next_checkpoint = time.monotonic() + CHECKPOINT_SECONDS

    def __enter__(self) -> Self:
        try:
            self.enter_context(seeded(stream_seed(self.args.seed, "global"), self.device))
            self.evaluator = self.make_evaluator(self)
        except BaseException:
            self.close()
            raise
        return self

    @property
    def eval_env(self) -> gym.Env:
        return self.evaluator.env

    @property
    def finished(self) -> bool:
        has_won = self.options.stop_return is not None and self.last_return >= self.options.stop_return
        return has_won or self.step >= self.args.total_timesteps

    @property
    def new_steps(self) -> range:
        """The steps taken in this iteration, counted from 1."""
        return range(self.previous + 1, self.step + 1)

    def crossed(self, interval: int) -> bool:
        """Whether this iteration passed a multiple of the interval."""
        return interval > 0 and self.step // interval > self.previous // interval

    def compile(self, function: Callable) -> Callable:
        """The function, compiled if --compile asks for that."""
        if not self.options.compile:
            return function
        torch._dynamo.config.trace_autograd_ops = True  # lets `backward` into the graph
        settings: Any = {"cpp_wrapper": self.device == "cpu", "fallback_random": True}
        return torch.compile(function, dynamic=False, options=settings)

    def require_finite(self, source: str, values: Any) -> None:
        if np.count_nonzero(~np.isfinite(values)):  # faster than .any() on small arrays
            raise Diverged(f"{source} is NaN or infinite at step {self.step}. The last checkpoint stays.", 1)

    def log(self, tag: str, value: Any) -> None:
        self.logs.add(self.step, tag, float(value))

    def log_episodes(self, group: str, infos: Sequence[dict[str, Any]], keys: list[str]) -> None:
        """Logs the mean of each of these keys, and of those of --log-info, over the episodes' last infos."""
        for key, mean in self.logs.summarize(infos, keys).items():
            self.log(f"{group}/{key}", mean)

    def begin(self, **parts: Any) -> None:
        """Takes the folder. Each part is saved in every checkpoint, and is restored now if there is one."""
        self.parts = parts
        self.agent = parts["agent"]
        self.enter_context(self.labelling_agent())
        parent = {}
        if self.args.init_from and not self.folder.has_progress():
            parent = start_from(Path(self.args.init_from).expanduser(), parts)
        self.enter_context(self.folder.claimed())
        is_resumed = self.folder.has_progress()
        if is_resumed:
            self.restore(load(self.folder.path / "checkpoint.pt"))
        self.enter_context(self.stop.listening())
        state = "already finished" if self.finished else "training"
        say(f"{self.folder.path}: {state} at step {self.step:,}, on {self.device}, {self.evaluator.describe()}")
        if self.finished:
            return
        self.folder.write_config()
        if is_resumed:
            self.folder.compare_script()
        else:
            self.folder.write_origin(parent)
            self.checkpoint()
        self.enter_context(self.logs.opened(self.folder, self.args, self.step))

    @contextlib.contextmanager
    def labelling_agent(self) -> Iterator[None]:
        """However the run ends, its caller gets the agent, and learns where it is saved and what it scored."""
        try:
            yield
        except RunError as error:
            error.agent = self.agent
            raise
        finally:
            self.agent.run_dir = self.folder.path
            self.agent.eval_return = self.last_return if math.isfinite(self.last_return) else None

    def checkpoint(self) -> None:
        """Saves all that is needed to resume."""
        self.require_finite("A network weight", [param.sum().item() for param in self.agent.parameters()])
        start = time.monotonic()
        state = {
            "id": self.folder.id,
            "step": self.step,
            "seconds": self.logs.seconds,
            "last_return": self.last_return,
            "rng": self.rng.bit_generator.state,
            "global_rng": random_state(self.device),
        }
        for name, part in self.parts.items():
            require(name not in state, f"A checkpoint has its own {name!r}. Give that part another name in run.begin.")
            state[name] = part if isinstance(part, dict) else part.state_dict()
        save(self.folder.path / "checkpoint.pt", state)
        duration = time.monotonic() - start
        self.next_checkpoint = start + max(CHECKPOINT_SECONDS, 20 * duration)  # a large replay is slow to write

    def restore(self, saved: dict[str, Any]) -> None:
        """Undoes `checkpoint`. Of a finished run, only the agent is needed."""
        problem = f"The checkpoint does not fit this script. Use {self.folder.path}/script.py, if you trust it"
        with failing(problem, KeyError, RuntimeError):
            self.step = saved["step"]
            self.previous = saved["step"]
            self.last_return = saved["last_return"]
            names = ["agent"] if self.finished else list(self.parts)
            for name in names:
                restore_part(self.parts[name], saved[name])
            self.logs.earlier_seconds = saved["seconds"]
            self.rng.bit_generator.state = saved["rng"]
            set_random_state(saved["global_rng"], self.device)  # last, since replaying an episode may draw

    def snapshot(self) -> None:
        """Keeps the policy as it is now."""
        self.folder.keep_snapshot({"agent": self.agent.state_dict(), "step": self.step})

    def evaluate(self) -> None:
        seed = stream_seed(self.args.seed, "eval", self.step)
        with seeded(seed, self.device):  # so that evaluating cannot change what is learned
            episodes = self.evaluator(self.agent, seed)
        self.last_return = sum(episode["return"] for episode in episodes) / len(episodes)
        self.require_finite("The env's return in evaluation", self.last_return)
        was_cut = any(episode["cut"] for episode in episodes)
        self.log_episodes("eval", episodes, ["return", "cut"] if was_cut else ["return"])
        self.logs.name_missing_keys()
        remark = " (cut before its end)" if was_cut else ""
        reader_has_left = say(f"step {self.step:,}: evaluation return {self.last_return:.6g}{remark}")
        if reader_has_left:  # as `head` does; the run stops as other programs would, but saves first
            self.stop.number = StopSignal.BROKEN_PIPE
        self.keep_if_best(episodes)

    def keep_if_best(self, episodes: list[dict[str, Any]]) -> None:
        """The best policy is the one with the highest return. A subclass may ask more of the episodes."""
        self.folder.keep_if_best({"agent": self.agent.state_dict(), "step": self.step, "return": self.last_return})

    def poll(self) -> tuple[int, bool]:
        """What comes from outside the loop: a stop signal's number or 0, and whether the clock wants a checkpoint."""
        is_overdue = self.options.checkpoint_every > 0 and time.monotonic() > self.next_checkpoint
        return self.stop.number, is_overdue

    def end_iteration(self, losses: dict[str, Any]) -> None:
        """Call with the latest losses, when all parts agree with `step`."""
        reading_is_free = self.device == "cpu"  # a GPU would have to finish its work first
        if reading_is_free or self.crossed(LOG_EVERY) or self.finished:
            for name in losses:
                losses[name] = float(losses[name])  # in place, since a loop may pass the same losses for many steps
                if not math.isfinite(losses[name]):  # asking NumPy in every step would be slow
                    self.require_finite(f"losses/{name}", losses[name])

        evaluation_is_due = self.crossed(self.options.eval_every) or self.finished
        if evaluation_is_due and self.options.eval_episodes:
            self.evaluate()
        if self.crossed(self.options.snapshot_every):
            self.snapshot()
        if self.crossed(LOG_EVERY) or self.finished:
            for name in sorted(losses):
                self.log(f"losses/{name}", losses[name])
            self.log("charts/SPS", self.step / self.logs.seconds)
            self.logs.write(self.step)

        stop_signal, is_overdue = self.poll()
        is_last = stop_signal or self.finished
        if is_last or is_overdue or self.crossed(self.options.checkpoint_every):
            self.logs.write(self.step)
            self.checkpoint()
            if not is_last:
                self.logs.print_progress(self.step)
        if stop_signal:
            message = f"Stopped and saved at step {self.step:,}. To resume:\n{self.folder.resume_command()}"
            raise Interrupted(message, 128 + stop_signal)
        self.previous = self.step


def restore_part(part: Any, saved: Any) -> None:
    """A part loads itself, unless it is a plain dict. There, a value that starts as an array comes back as one."""
    if not isinstance(part, dict):
        part.load_state_dict(saved)
        return
    for key, value in copy.deepcopy(saved).items():
        is_array = isinstance(part.get(key), np.ndarray)
        part[key] = np.asarray(value) if is_array else value


def start_from(path: Path, parts: dict[str, Any]) -> dict[str, Any]:
    """Loads the agent of --init-from, and returns where it came from. A part or a module may `inherit` more."""
    if path.is_dir():
        path = path / "checkpoint.pt"
    agent = parts["agent"]
    with failing("--init-from does not fit", RunError, RuntimeError, LookupError, TypeError):
        parent = load(path)
        agent.load_state_dict(parent["agent"])
    for heir in [*agent.modules(), *parts.values()]:
        if hasattr(heir, "inherit"):
            heir.inherit(parent)
    return {"path": str(path.resolve()), "step": parent.get("step"), "id": parent.get("id")}


class StopSignal:
    """Notes a signal that asks the run to stop, so that the iteration can finish and be saved."""

    BROKEN_PIPE = 13  # the number of SIGPIPE, which Windows lacks

    def __init__(self) -> None:
        self.number = 0
        self.time = 0.0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Handles the stop signals inside a `with` block. Python lets only the main thread do so."""
        handlers = {}
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                is_under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
                if not is_under_nohup:
                    handlers[number] = signal.signal(number, self.note)
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def note(self, number: int, frame: Any) -> None:
        if not self.number:
            self.number = number
            self.time = time.monotonic()
            with contextlib.suppress(OSError):  # `print` is not safe in a handler, and the terminal may be gone
                os.write(2, b"\nSaving once this iteration ends. A second Ctrl-C stops at once.\n")
            return
        is_echo = time.monotonic() < self.time + 0.1  # a launcher may pass on the signal that we got too
        if number == signal.SIGINT and not is_echo:
            raise KeyboardInterrupt


# ---- The logs ----
class Logs:
    """One stream of numbers, written to metrics.csv, TensorBoard and W&B."""

    HEADER = "step,seconds,tag,value"
    ALWAYS_LOGGED = ("return/", "sum/")  # keys of an info with these prefixes need no --log-info

    def __init__(self, options: Options) -> None:
        self.options = options
        self.rows: list[tuple[int, str, str, float]] = []  # that are still to be written
        self.seen_keys: set[str] = set()  # of the episodes' infos
        self.logged_keys: set[str] = set()  # those that have a row, such as `success` for eval/success
        self.earlier_seconds = 0.0  # that the run had taken before it was resumed
        self.start = time.monotonic()
        self.tracker: Any = None

    @property
    def seconds(self) -> float:
        return self.earlier_seconds + time.monotonic() - self.start

    @contextlib.contextmanager
    def opened(self, folder: "Folder", args: Args, step: int) -> Iterator[None]:
        """Keeps all outputs open inside a `with` block. What was logged after `step` is forgotten."""
        self.path = folder.path / "metrics.csv"
        self.cut_back_to(step)
        self.start = time.monotonic()
        with contextlib.ExitStack() as outputs:
            self.board = outputs.enter_context(SummaryWriter(str(folder.path), purge_step=step + 1, max_queue=1000))
            self.bar = outputs.enter_context(tqdm(total=args.total_timesteps, initial=step, disable=None))
            if self.options.track:
                self.tracker = outputs.enter_context(self.tracking(folder, args))
            outputs.callback(self.write)  # after a crash too, the last rows are worth seeing
            yield
        self.name_missing_keys()

    @contextlib.contextmanager
    def tracking(self, folder: "Folder", args: Args) -> Iterator[Any]:
        """The run in Weights & Biases, where a stop does not count as a failure."""
        import wandb

        tracker = wandb.init(
            project=self.options.wandb_project_name,
            entity=self.options.wandb_entity,
            id=folder.id,
            name=folder.path.name,
            group=self.options.exp_name,
            job_type=ALGORITHM,
            dir=folder.path,
            config=json_flags(args),
            resume="allow",
        )
        tracker.define_metric("*", step_metric="global_step")
        try:
            yield tracker
        except BaseException as error:
            tracker.finish(exit_code=0 if isinstance(error, Interrupted) else 1)
            raise
        tracker.finish(exit_code=0)

    def cut_back_to(self, step: int) -> None:
        text = self.path.read_text("utf-8") if self.path.exists() else ""
        header, *lines = (text or self.HEADER).split("\n")
        require(header == self.HEADER, f"{self.path} was saved in another form. Resume with `plainrl`.")
        kept = [header]
        for line in lines:
            cells = line.split(",")
            is_whole = len(cells) >= 4  # a kill may have cut the last one
            if is_whole and int(cells[0]) <= step:
                kept.append(line)
                _, _, key = cells[2].partition("/")
                self.logged_keys.add(key)
        write_text(self.path, "\n".join(kept) + "\n")

    def add(self, step: int, tag: str, value: float) -> None:
        self.rows.append((step, f"{self.seconds:.3f}", tag, value))

    def summarize(self, infos: Sequence[dict[str, Any]], keys: list[str]) -> dict[str, float]:
        """The mean over the infos of each of these keys, and of those that the user has asked for."""
        wanted = [*keys, *self.options.log_info]
        for info in infos:
            wanted += [key for key in info if str(key).startswith(self.ALWAYS_LOGGED)]
            self.seen_keys.update(info.keys() - keys)
        means = {}
        for key in wanted:
            values = [np.asarray(info[key]) for info in infos if key in info]
            numbers = [value.item() for value in values if is_one_number(value)]
            if numbers:
                is_success = "success" in key and set(numbers) <= {0, 1}
                count = len(infos) if is_success else len(numbers)  # an episode that is silent on success has failed
                means[key] = sum(numbers) / count
            elif key in SUCCESS_KEYS and key in self.logged_keys:  # all are silent, in an env that does report success
                means[key] = 0.0
        self.logged_keys.update(means)
        return means

    def name_missing_keys(self) -> None:
        """Warns of a key of --log-info that no episode has had."""
        seen = ", ".join(sorted(map(str, self.seen_keys))) or "none"
        for key in self.options.log_info:
            if key not in self.seen_keys and key not in SUCCESS_KEYS:
                warn(f"--log-info {key}: no episode so far has that key in its last info. They have: {seen}.")

    def write(self, step: int | None = None) -> None:
        """Writes out the rows so far, and moves the progress bar to the step."""
        rows = self.rows
        with failing("The last checkpoint stays. Cannot write the logs", OSError, status=1):
            with self.path.open("a", encoding="utf-8", newline="") as file:
                csv.writer(file, lineterminator="\n").writerows(rows)
            self.rows = []
            self.plot(rows)
        if step is not None:
            self.bar.update(step - self.bar.n)

    def plot(self, rows: list[tuple[int, str, str, float]]) -> None:
        """TensorBoard and W&B show one point for each step, so they get the mean of its rows."""
        points = defaultdict(list)
        for step, _, tag, value in rows:
            points[step, tag].append(value)
        for (step, tag), values in points.items():
            mean = sum(values) / len(values)
            self.board.add_scalar(tag, mean, step)
            if self.tracker:
                self.tracker.log({tag: mean, "global_step": step})

    def print_progress(self, step: int) -> None:
        """With no terminal, a line stands in for the progress bar."""
        if self.bar.disable:
            say(tqdm.format_meter(step, self.bar.total, self.seconds, ncols=0))


def is_one_number(value: np.ndarray) -> bool:
    return value.size == 1 and value.dtype.kind in "biuf"  # a bool, an int, an unsigned int or a float


# ---- The folder ----
class Folder:
    """A run's folder: its lock, its config.json, and the files that say where the run came from."""

    def __init__(self, args: Args, options: Options) -> None:
        self.args = args
        self.options = options
        self.id = os.urandom(4).hex()
        name = f"{name_of(args.env_id)[-80:]}__{options.exp_name[:40]}__{args.seed}__{self.id}"
        safe_name = re.sub(r"[^\w.-]", "_", name)
        self.path = Path(options.run_dir or f"runs/{safe_name}").expanduser()
        self.join_saved_run()

    def join_saved_run(self) -> None:
        """If the folder holds a run, its flags must be ours. Only --total-timesteps may change."""
        self.config = read_config(self.path)
        self.is_new = not self.config
        if self.is_new:
            return
        self.id = self.config["id"]
        self.adopt_added_args()
        saved_args, _ = saved_flags(self.config)
        for name, new in json_flags(self.args).items():
            old = getattr(saved_args, name)
            if name != "total_timesteps":
                require(old == new, f"{flag(name)} is {old} in {self.path}, and cannot change.")

    def adopt_added_args(self) -> None:
        """A flag that is newer than the run, and was left at its default, gets the value that the run began with."""
        for name, value in self.config["added_args"].items():
            is_default = getattr(self.args, name) == getattr(Args(), name)
            if is_default and not may_name_code(value):
                setattr(self.args, name, value)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other processes out inside a `with` block."""
        with failing(f"Cannot use {self.path}", OSError):
            lock = self.lock()
        with lock:
            if self.is_new:  # another job may have begun its run here since we looked
                self.join_saved_run()
            yield

    def lock(self) -> contextlib.AbstractContextManager:
        try:
            return filelock.FileLock(self.path / ".lock", fallback_to_soft=False).acquire(timeout=0)
        except filelock.Timeout:
            raise RunError(f"{self.path} is in use by another process.") from None
        except OSError:  # some cluster file systems cannot lock; a lease runs out when its holder dies
            return filelock.SoftFileLease(self.path / ".lease", lease_duration=15, timeout=23).acquire()

    def has_progress(self) -> bool:
        """Logs count too, so that a run whose checkpoint is lost is not overwritten."""
        return (self.path / "checkpoint.pt").exists() or (self.path / "metrics.csv").exists()

    def write_config(self) -> None:
        args = json_flags(self.args)
        if not self.is_new:  # it keeps to the flags that its script.py knows
            args = {name: args[name] for name in self.config["args"]}
        versions = {package.__name__: package.__version__ for package in (torch, gym, np)}
        self.config = {
            "format": FORMAT,
            "algorithm": ALGORITHM,
            "id": self.id,
            "args": args,
            "added_args": self.config.get("added_args", {}),
            "options": json_flags(self.options),
            "versions": versions | {"plainrl": VERSION, "python": platform.python_version()},
        }
        remember_as_own(self.config)
        write_text(self.path / "config.json", json.dumps(self.config, indent=2))

    def write_origin(self, parent: dict[str, Any]) -> None:
        """Keeps the script that begins the run, and names the agent of --init-from."""
        write_text(self.path / "script.py", own_source())
        if parent:
            write_text(self.path / "parent.json", json.dumps(parent, indent=2))

    def compare_script(self) -> None:
        first = self.path / "script.py"
        if first.exists() and first.read_bytes() != own_source().encode():
            warn(f"this script differs from {first}, which began the run.")

    def keep_if_best(self, policy: dict[str, Any]) -> None:
        """A tie goes to the later policy. Where an env pays nothing, the first would stay for good."""
        best = self.path / "best.pt"
        if not best.exists() or policy["return"] >= load(best)["return"]:
            save(best, policy)

    def keep_snapshot(self, policy: dict[str, Any]) -> None:
        with failing(f"Cannot write {self.path / 'snapshots'}", OSError, status=1):
            (self.path / "snapshots").mkdir(exist_ok=True)
        save(self.path / "snapshots" / f"{policy['step']}.pt", policy)

    def resume_command(self) -> str:
        script = SCRIPT or str(self.path / "script.py")
        return command_line([sys.executable, script, "--run-dir", str(self.path)])


def read_config(folder: Path) -> dict[str, Any]:
    """The folder's config.json, or an empty dict if the folder is free. Hidden files, such as a lock, do not count."""
    if not any(folder.glob("[!.]*")):
        return {}
    with failing(f"Choose a new --run-dir. {folder} has no config.json for this script", Exception):
        config = json.loads((folder / "config.json").read_bytes())
        require(config["algorithm"] == ALGORITHM, f"it holds a run of {config['algorithm']}.")
        require(config["format"] <= FORMAT, f"it is in format {config['format']}, of a later PlainRL.")
    if config["format"] < FORMAT:
        config = migrated_config(folder)
    with failing(f"{folder / 'config.json'} does not fit this script", TypeError, KeyError, AttributeError):
        saved_flags(config)
    return config


def migrated_config(folder: Path) -> dict[str, Any]:
    """A script reads only today's format. The `plainrl` command knows the earlier ones."""
    command = [sys.executable, "-P", "-m", "plainrl", "migrate", str(folder)]  # -P: import nothing from this folder
    outcome = subprocess.run(command, stdout=subprocess.PIPE)
    remedy = "It needs PlainRL to be installed, or else resumes with its own script.py, if you trust that."
    require(outcome.returncode == 0, f"{folder} is from an earlier release, and could not be migrated.\n{remedy}")
    return json.loads(outcome.stdout)


def saved_flags(config: dict[str, Any]) -> tuple[Args, Options]:
    """The Args and Options in a config. `added_args` holds the flags that are newer than the run."""
    args = config["args"] | config["added_args"]
    known = {spec.name for spec in fields(Options)}
    options = {name: value for name, value in config["options"].items() if name in known}
    return Args(**args), Options(**options)


def own_source() -> str:
    """The text of this script, be it a file or a notebook's cell."""
    if SCRIPT:
        return SOURCE
    lines, _ = inspect.findsource(train)
    return "".join(lines)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Writes beside the old file and then swaps them, so that whatever happens, one of the two is whole."""
    draft = path.with_name(f".{path.name}.tmp")
    with failing(f"Cannot write {path}", OSError, status=1):
        draft.unlink(missing_ok=True)  # in a stranger's folder, it might be a link to any file of yours
        try:
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            move_into_place(draft, path)
        finally:
            draft.unlink(missing_ok=True)


def move_into_place(draft: Path, path: Path) -> None:
    """On Windows, a file cannot be replaced while a reader has it open. This waits up to five minutes for that."""
    for _ in range(300):
        with contextlib.suppress(PermissionError):
            draft.replace(path)
            return
        warn(f"waiting for another program to close {path}.")
        gc.collect()  # the reader may be ourselves, through tensors that were mapped from it
        time.sleep(1)
    draft.replace(path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def save(path: Path, state: dict[str, Any]) -> None:
    with replacing(path) as file:
        try:
            torch.save(portable(state), file)
        except RuntimeError as error:  # torch's own error hides the cause, such as a full disk
            raise OSError(error.__context__ or error) from error


def load(path: Path) -> dict[str, Any]:
    """Runs no code that the file may name. The file is mapped, so that a large replay is not in memory twice."""
    with failing(f"{path} is missing or damaged", Exception):
        return torch.load(path, weights_only=True, mmap=True)


def portable(state: Any, place: str = "") -> Any:
    """With CPU tensors in place of arrays, a checkpoint loads anywhere. `place` is the way to `state`, for an error."""
    if isinstance(state, dict):
        return {portable(key, place): portable(item, f"{place}/{key}") for key, item in state.items()}
    if type(state) in (list, tuple, set):
        return type(state)(portable(item, place) for item in state)
    if isinstance(state, np.generic):
        return state.item()
    if isinstance(state, np.ndarray | Tensor):
        return torch.as_tensor(state).cpu()
    if not isinstance(state, int | float | str | bytes | None):
        raise RunError(f"A checkpoint cannot hold {place}: {type(state)}")
    return state


# ---- Whose run it is. People share run folders, and a stranger's flags could name any code to import ----
OWN_RUNS = "~/.plainrl_trusted"  # a fingerprint of each config and each script that this user has trained with
OUTBOUND_OPTIONS = ("track", "wandb_project_name", "wandb_entity")  # they reach outside this machine


def fingerprint(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def remember_as_own(config: dict[str, Any]) -> None:
    """Where the home folder is read-only, the run will count as a stranger's."""
    with contextlib.suppress(OSError), open(os.path.expanduser(OWN_RUNS), "a") as file:
        print(fingerprint(json.dumps(config, sort_keys=True)), file=file)
        print(fingerprint(own_source()), file=file)  # by this, `plainrl play` knows that it may run script.py


def is_own(config: dict[str, Any]) -> bool:
    try:
        record = Path(os.path.expanduser(OWN_RUNS)).read_text(errors="replace")
    except OSError:
        return False
    return fingerprint(json.dumps(config, sort_keys=True)) in record


def may_name_code(value: Any) -> bool:
    """Numbers and plain words are harmless. A name is imported only if it has a colon, or a dot before a letter."""
    if isinstance(value, dict):
        return may_name_code(list(value.values()))
    if isinstance(value, list):
        return any(may_name_code(item) for item in value)
    if not isinstance(value, str):
        return False
    dot_before_name = re.search(r"\.(?!\d)\w", value)  # the dot of 0.5 does not count
    return ":" in value or bool(dot_before_name)


def strangers_flags(folder: Path, config: dict[str, Any], argv: list[str]) -> tuple[Args, Options]:
    """The saved flags, if the user has given again each that may name code. No outbound option is taken."""
    args, options = saved_flags(config)
    given = given_flags(argv)
    repeat = []
    for name, value in json_flags(args).items():
        if may_name_code(value) and flag(name) not in given:
            repeat += flag_words(name, value)
    unknown = f"{folder} is not known as a run of your own"
    require(not repeat, f"{unknown}, and may name code to run.\nIf you trust that code, add: {command_line(repeat)}")
    if options.track and "--track" not in given:
        warn(f"{unknown}. To log to Weights & Biases, add --track.")
    defaults = {name: getattr(Options(), name) for name in OUTBOUND_OPTIONS}
    return args, replace(options, **defaults)


def is_in_current_folder(package: str) -> bool:
    """As Python sees it: there, a folder with no __init__.py gives way to an installed package."""
    here = importlib.machinery.PathFinder.find_spec(package, [os.getcwd()])
    if here is None or package in sys.modules:
        return False
    if here.has_location:  # a .py file, or a folder with an __init__.py
        return True
    is_installed = importlib.util.find_spec(package) is not None
    return not is_installed


def import_module(name: str) -> None:
    """The current folder, which may hold a stranger's files, joins the import path only if the module lies there."""
    package = name.partition(".")[0]
    if os.getcwd() not in sys.path and is_in_current_folder(package):
        sys.path.insert(0, os.getcwd())
    importlib.import_module(name)


def import_name(name: str) -> Any:
    """The class or function that module:name stands for."""
    if not may_name_code(name):  # nothing is imported that `strangers_flags` would have let through
        raise ValueError("write it as module:name")
    import_module(re.split("[.:]", name)[0])
    return pkgutil.resolve_name(name)


# ---- Flags ----
def parse_flags(argv: list[str]) -> tuple[Args, Options]:
    """Flags that are not given come from the run in --run-dir, if there is one."""
    refuse_repeated_lists(argv)
    args, options = parse_with_defaults(argv)
    folder = Path(options.run_dir or "").expanduser()
    config = read_config(folder) if options.run_dir else {}
    if config:
        defaults = saved_flags(config) if is_own(config) else strangers_flags(folder, config, argv)
        args, options = parse_with_defaults(argv, defaults)
    check_flags(args, options)
    return args, options


def parse_with_defaults(argv: list[str], defaults: Any = tyro.MISSING_NONPROP) -> tuple[Args, Options]:
    """Calls tyro, and teaches it to read 1e6 as a count, and a JSON object as keywords."""
    count: Any = tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT",
        instance_from_str=lambda words: parse_count(words[0]),
        is_instance=np.isscalar,
        str_from_instance=lambda number: [str(number)],
    )
    keywords: Any = tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="JSON",
        instance_from_str=lambda words: parse_json(words[0]),
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda value: [json.dumps(value)],
    )
    readers = {int: count, dict[str, Any]: keywords}
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda info: readers.get(info.type))
    algorithm_group: Any = Annotated[Args, tyro.conf.arg(name="algorithm")]  # the name is a heading in --help
    run_group: Any = Annotated[Options, tyro.conf.arg(name="run")]
    groups: Any = tuple[algorithm_group, run_group]
    style: Any = [tyro.conf.OmitArgPrefixes]
    return tyro.cli(groups, args=argv, default=defaults, description=__doc__, registry=registry, config=style)


def parse_count(word: str) -> int:
    """Reads 1e6 as well as 1000000."""
    if word.isdigit():
        return int(word)  # a float would round a large seed
    if not float(word).is_integer():
        raise ValueError(f"it must be a whole number, not {word}")
    return int(float(word))


def parse_json(text: str) -> dict[str, Any]:
    depth = 0
    for bracket in re.findall(r"[\[\]{}]", text):
        depth += 1 if bracket in "[{" else -1
        require(depth <= 32, "JSON may be nested at most 32 deep.")
    problem = f"""Keywords must be a JSON object, such as '{{"wind": false}}', not {text[:200]}"""
    with failing(problem, ValueError):
        keywords = json.loads(text)
    require(isinstance(keywords, dict), problem)
    return keywords


def given_flags(argv: list[str]) -> list[str]:
    """The flags on the command line, without their values, and spelled with dashes."""
    names = [word.partition("=")[0] for word in argv if word.startswith("--")]
    return [name.replace("_", "-") for name in names]


def refuse_repeated_lists(argv: list[str]) -> None:
    """Of a flag that is given twice, tyro would silently keep the second list alone."""
    given = given_flags(argv)
    for spec in [*fields(Args), *fields(Options)]:
        if get_origin(spec.type) is list:
            require(given.count(flag(spec.name)) <= 1, f"Give {flag(spec.name)} once, with all its values after it.")


def check_flags(args: Args, options: Options) -> None:
    check_limits(args)
    check_limits(options)
    num_envs = getattr(args, "num_envs", 1)
    num_steps = getattr(args, "num_steps", 1)
    require(num_envs * num_steps <= 1e7, "--num-envs times --num-steps must be at most 1e7.")
    if options.async_envs:
        require(num_envs <= 1024, "With --async-envs, --num-envs must be at most 1,024.")
    if options.stop_return is not None:
        require(options.eval_episodes, "--stop-return needs --eval-episodes above 0.")


def check_limits(flags: Any) -> None:
    """Holds each flag to the limits in its type, and makes it a plain int or float."""
    for spec in fields(flags):
        value = getattr(flags, spec.name)
        if get_origin(spec.type) is not Annotated or value is None:
            continue
        kind, low, high = get_args(spec.type)
        is_within = low <= value <= high and value != math.inf  # a `high` of infinity means any finite number
        require(is_within, f"{flag(spec.name)} must be between {low} and {high:,}, not {value}.")
        is_whole = kind in (int, int | None)
        if is_whole:
            require(value % 1 == 0, f"{flag(spec.name)} must be a whole number, not {value}.")
        setattr(flags, spec.name, int(value) if is_whole else float(value))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def flag_words(name: str, value: Any) -> list[str]:
    """A flag and its value, as they are typed."""
    items = value if isinstance(value, list) else [value]
    words = [flag(name)]
    for item in items:
        words.append(item if isinstance(item, str) else json.dumps(item))
    return words


def command_line(words: list[str]) -> str:
    """The words, quoted for this system's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def name_of(maker: Any) -> Any:
    """From Python, a flag may hold a class or a function in place of its module:name."""
    if not callable(maker):
        return maker
    return f"{maker.__module__}:{getattr(maker, '__qualname__', '<unnamed>')}"


def json_flags(flags: Any) -> dict[str, Any]:
    """Args or Options as config.json holds them."""
    values = {}
    for name, value in vars(flags).items():
        if name.endswith("_wrappers"):
            value = [name_of(word) for word in value]
        values[name] = to_json(name_of(value))
    return values


def to_json(value: Any) -> Any:
    """An array is marked as one. So is what JSON cannot hold, so that it is never passed off as text."""
    if isinstance(value, np.ndarray) and value.ndim > 0:
        return {"__array__": value.tolist(), "dtype": value.dtype.str}
    if isinstance(value, np.ndarray | np.generic):
        return value.item()
    if isinstance(value, dict) and has_text_keys(value):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, int | float | str | None):
        return value
    return {"__unsaved__": re.sub(r" at 0x\w+", "", str(value))}  # an address would differ in the next process


def has_text_keys(mapping: dict) -> bool:
    return all(isinstance(key, str) for key in mapping)


def from_json(value: Any) -> Any:
    """Undoes the marks of `to_json`. What has none is passed on as the same object, which its owner may share."""
    if not has_marks(value):
        return value
    if isinstance(value, list):
        return [from_json(item) for item in value]
    require("__unsaved__" not in value, f"config.json cannot hold {value}. Use this run from Python.")
    if "__array__" in value:
        return np.array(value["__array__"], value["dtype"])
    return {key: from_json(item) for key, item in value.items()}


def has_marks(value: Any) -> bool:
    if isinstance(value, dict):
        return "__array__" in value or "__unsaved__" in value or has_marks(list(value.values()))
    if isinstance(value, list):
        return any(has_marks(item) for item in value)
    return False


# ---- Devices and random numbers ----
def set_up_torch(args: Args, options: Options) -> str:
    """Returns the device."""
    device = options.device
    if device == "auto":
        is_large = getattr(args, "hidden_size", 0) >= GPU_HIDDEN_SIZE
        takes_gpu = is_large and torch.cuda.is_available()
        device = "cuda" if takes_gpu else "cpu"
    with failing(f"--device {device} is not available", Exception):
        torch.zeros(1, device=device).item()
    torch.set_num_threads(options.threads)
    torch.backends.cudnn.deterministic = True  # or a convolution's gradient may differ from one run to the next
    return device


def to_torch(array: np.ndarray, module: nn.Module) -> Tensor:
    """A copy on the module's device, in float32. Integers, such as pixels, keep their type."""
    return all_to_torch([array], module)[0]


def all_to_torch(arrays: Sequence[np.ndarray], module: nn.Module) -> list[Tensor]:
    """`to_torch` for each column of a batch. Columns of one type go to a GPU in one transfer."""
    device = next(module.parameters()).device
    tensors = []
    for array in arrays:
        is_integer = array.dtype.kind in "iu"
        copied = array.astype(array.dtype if is_integer else np.float32)
        tensors.append(torch.from_numpy(copied))
    if device.type == "cpu":
        return tensors
    dtypes = {tensor.dtype for tensor in tensors}
    if len(tensors) == 1 or len(dtypes) > 1:
        return [tensor.to(device) for tensor in tensors]
    joined = torch.cat([tensor.flatten() for tensor in tensors]).to(device)
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def stream_seed(*names: int | str) -> int:
    """A seed of its own for each list of names. With `seed + index`, neighbouring runs would share their envs."""
    text = " ".join(str(name) for name in names)
    digest = hashlib.sha256(text.encode()).digest()
    return int.from_bytes(digest[:4])


def random_state(device: str) -> dict[str, Any]:
    """The state of the global generators: Python's, NumPy's, and torch's on the CPU and on the device."""
    numpy_state: Any = np.random.get_state(legacy=False)
    numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()  # a checkpoint would turn it into a tensor
    state = {"python": random.getstate(), "numpy": numpy_state, "cpu": torch.get_rng_state()}
    if device != "cpu":
        state[torch.device(device).type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: str) -> None:
    state = random_state(device) | state  # a checkpoint from another device lacks some
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"].clone())
    if device != "cpu":
        device_state = state[torch.device(device).type]
        torch.get_device_module(device).set_rng_state(device_state.clone(), device)


def seed_all(seed: int, device: str = "cpu") -> None:
    """Seeds the global generators. A run on the CPU leaves those of the GPUs alone."""
    random.seed(seed)
    np.random.seed(seed)
    if device == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)


@contextlib.contextmanager
def seeded(seed: int, device: str = "cpu") -> Iterator[None]:
    """Seeds the global generators for a `with` block, and then gives them back as they were."""
    before = random_state(device)
    seed_all(seed, device)
    try:
        yield
    finally:
        set_random_state(before, device)


# ---- Messages ----
WARNINGS_SHOWN: set[str] = set()


class RunError(Exception):
    """Ends a run with a message for its user. `status` is the command line's exit status."""

    agent: Any = None  # as far as it was trained

    def __init__(self, message: str, status: int = 2) -> None:
        super().__init__(message)
        self.status = status


class Diverged(RunError):
    """A NaN or an infinity ended the run."""


class Interrupted(RunError):
    """A signal ended the run, which was saved first."""


def require(condition: Any, message: str, status: int = 2) -> None:
    if not condition:
        raise RunError(message, status)


@contextlib.contextmanager
def failing(problem: str, *kinds: type[Exception], status: int = 2) -> Iterator[None]:
    """Turns an exception of these kinds into a RunError, which names the problem and then the cause, on one line."""
    try:
        yield
    except kinds as error:
        cause = " ".join(str(error).split()) or repr(error)
        raise RunError(f"{problem}: {cause[:400]}", status) from error


def say(message: str, stream: Any = None) -> bool:
    """Prints above the progress bar. Returns whether the reader of a pipe has left."""
    stream = stream or sys.stdout
    try:
        with tqdm.external_write_mode():
            print(message, file=stream, flush=True)
    except OSError as error:  # neither that nor a closed terminal may end a run unsaved, so the rest goes nowhere
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, stream.fileno())
        return isinstance(error, BrokenPipeError)
    return False


def warn(message: str) -> None:
    """Shows each warning once in a run."""
    if message not in WARNINGS_SHOWN:
        WARNINGS_SHOWN.add(message)
        say(f"Warning: {message}", sys.stderr)


# <<< shared: run
# >>> shared: main
if __name__ == "__main__":
    try:
        agent = train(*parse_flags(sys.argv[1:])) if SCRIPT else train(Args())  # a notebook's argv is its kernel's
    except RunError as stopped:
        agent = stopped.agent  # for a notebook's next cell
        say(str(stopped), sys.stderr)
        if SCRIPT:
            sys.exit(stopped.status)
    except Exception as error:
        error.add_note("To have common failures explained, run this with `plainrl` in place of `python`.")
        raise
# <<< shared: main
