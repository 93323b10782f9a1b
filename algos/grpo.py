# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.5", "transformers>=5.27", "tokenizers<0.24", "gymnasium>=1.3,<2", "numpy>=2", "tyro>=1.0",
#   "tensorboard", "wandb>=0.32", "tqdm", "filelock>=3.30"]
# ///
"""Group Relative Policy Optimization (GRPO), for a language model.

A prompt is a state, each token an action, and a completion an episode with one reward at its end. Sample a group of
completions for each prompt, and make those that beat their group's mean more likely. That is REINFORCE with the mean
as its baseline, in PPO's clipped loss, and with no critic. Shao et al. 2024, arXiv 2402.03300.

    python grpo.py --env-id sums --max-new-tokens 4
    python grpo.py --env-id prompts.jsonl --reward my_task:reward --model Qwen/Qwen2.5-0.5B-Instruct --chat

    group_advantages    a completion's advantage, section 4.1.2
    clipped_token_loss  the clipped objective, eq. 3
    kl_estimate         the distance from the starting model, eq. 4
    token_weights       each token's share in the loss

A step is one completion. As in DAPO (arXiv 2503.14476), the loss is a mean over tokens and has no KL term. The paper's
is --average sequence --kl-coef 0.04. The trained model is in the run's folder, under `model`.
"""

import contextlib
import copy
import csv
import functools
import hashlib
import inspect
import json
import math
import os
import pkgutil
import random
import re
import shlex
import shutil
import signal
import sys
import textwrap
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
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

    env_id: str = "sums"  # the prompts: sums, a JSONL file, or my_module:function that returns the rows
    reward: str = ""  # my_module:function of the prompt, the completion and the row; without one, 1 for row["answer"]
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a causal language model: its Hugging Face name, or a folder
    chat: bool = False  # send a text prompt as a user's message, in the model's chat template
    init_from: str = ""  # a run folder or .pt file whose agent this new run starts from
    seed: Natural = 1  # fixes the whole run
    total_timesteps: Count = 1280  # completions sampled for training
    held_out: Annotated[float, 0, 0.5] = 0.125  # share of the prompts that are kept for evaluation
    num_prompts: Width = 8  # prompts in each update
    group_size: Annotated[int, 2, 1024] = 8  # completions for each prompt
    max_new_tokens: Size = 64  # where a completion is cut
    temperature: Annotated[float, 0.01, 100] = 1.0  # divides the logits, in sampling and in the loss alike
    learning_rate: NonNegative = 1e-5  # Adam's step size
    update_epochs: Count = 1  # gradient steps on each batch; the clip acts only from the second
    norm_adv: bool = True  # divide advantages by their group's standard deviation; Dr. GRPO does not
    average: Literal["token", "sequence", "constant"] = "token"  # of the loss, as in DAPO, GRPO or Dr. GRPO
    clip_coef: NonNegative = 0.2  # how far the probability ratio may fall below 1
    clip_high: NonNegative = 0.2  # how far it may rise above 1; DAPO has 0.28
    kl_coef: NonNegative = 0.0  # weight of the KL from --model; above 0, a copy of it stays in memory
    mask_cut: bool = False  # leave the completions that were cut out of the loss, as DAPO does
    max_grad_norm: NonNegative = 1.0  # clip the gradient to this norm; 0: never

    num_envs = 1  # no flag, but the run asks for it


class Prompts(NamedTuple):  # (prompts, tokens), padded on the left, so that all completions start in one column
    tokens: Tensor
    mask: Tensor


class Completions(NamedTuple):  # (prompts, group, tokens), padded on the right
    tokens: Tensor
    mask: Tensor  # true up to and with the token that ends it
    log_prob: Tensor
    was_cut: Tensor  # (prompts, group): it had not ended at --max-new-tokens


class Sample(NamedTuple):
    prompts: Prompts
    completions: Completions
    reward: Tensor  # (prompts, group)


class Agent(nn.Module):
    def __init__(self, args: Args) -> None:
        super().__init__()
        with failing("This script needs a package: pip install transformers 'tokenizers<0.24'", ImportError):
            from transformers import AutoModelForCausalLM, AutoTokenizer, logging

        logging.disable_progress_bar()
        name = os.path.expanduser(args.model)
        require(not Path(name, "checkpoint.pt").exists(), f"{name} is a run. Its model is {name}/model.")
        with failing(f"Cannot load the model {args.model}", Exception):
            settings = {"trust_remote_code": False, "use_kernels": False}  # no code comes with the download
            self.model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **settings)
            self.tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self.model.eval()  # for good: with dropout, the policy that learns would not be the one that acted
        end_tokens = np.hstack([self.model.generation_config.eos_token_id, self.tokenizer.eos_token_id])
        self.end_tokens = set(end_tokens.tolist())
        layers = getattr(self.model.config.get_text_config(), "layer_types", None) or []
        self.is_recurrent = not set(layers) <= {"full_attention", "sliding_attention"}

    def pad(self, prompts: Sequence[list[int]]) -> Prompts:
        width = max(2, *map(len, prompts))  # `read` takes all but the last column
        tokens = np.array([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = np.array([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        return Prompts(*all_to_torch([tokens, mask], self))

    def forward(self, tokens: Tensor, mask: Tensor, cache: Any = None, keep: int = 0) -> Any:
        """`tokens` follow those in the cache, and `mask` covers both. Padding must not count as a position."""
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        inputs = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}
        return self.model(**inputs, cache=cache, use_cache=True, logits_to_keep=keep)

    def read(self, prompts: Prompts, group_size: int) -> tuple[Tensor, Tensor, Any]:
        """A prompt is read once for its whole group. Returns its last token, its mask, and the cache of the rest."""
        cache = self(prompts.tokens[:, :-1], prompts.mask[:, :-1], keep=1).cache
        cache.reorder_cache(to_torch(np.arange(len(prompts.mask)).repeat(group_size), self))
        tokens, mask = (column.repeat_interleave(group_size, 0) for column in prompts)
        return tokens[:, -1:], mask, cache

    def log_prob(self, prompts: Prompts, completions: Completions, temperature: float) -> Tensor:
        """Of each token of each completion, and 0 in the padding."""
        _, group_size, length = completions.tokens.shape
        if self.is_recurrent:  # such layers change their cache in place, so no gradient can pass through it
            unread, mask = (column.repeat_interleave(group_size, 0) for column in prompts)
            cache = None
        else:
            unread, mask, cache = self.read(prompts, group_size)
        tokens = completions.tokens.flatten(0, 1)
        inputs = torch.cat([unread, tokens[:, :-1]], 1)  # each token is predicted from the one before
        logits = self(inputs, F.pad(mask, (0, length - 1), value=1), cache, keep=length).logits
        log_prob = -F.cross_entropy(logits.flatten(0, 1) / temperature, tokens.flatten(), reduction="none")
        return log_prob.view_as(completions.tokens).masked_fill(~completions.mask, 0)

    def text(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode([token for token in tokens if token not in self.end_tokens])

    def has_ended(self, tokens: Sequence[int], stop: str | None) -> bool:
        return tokens[-1] in self.end_tokens or bool(stop and stop in self.text(tokens))


@torch.no_grad()
def generate(agent: Agent, prompts: Prompts, stops: Sequence[Any], size: int, greedy: bool, args: Args) -> Completions:
    """Our own loop, since `model.generate` applies the model's top-k and penalties, which the loss would not know."""
    token, mask, cache = agent.read(prompts, size)
    written: list[list[int]] = [[] for _ in range(len(token))]
    playing = set(range(len(token)))
    steps: list[tuple[Tensor, Tensor]] = []
    while playing and len(steps) < args.max_new_tokens:
        log_probs = (agent(token, mask, cache).logits[:, -1] / args.temperature).log_softmax(-1)
        require(log_probs.exp().sum().isfinite(), "The model's output is NaN. The last checkpoint stays.", 1)
        token = log_probs.argmax(-1, keepdim=True) if greedy else torch.multinomial(log_probs.exp(), 1)
        steps.append((token, log_probs.gather(1, token)))
        mask = F.pad(mask, (0, 1), value=1)
        chosen = token.flatten().tolist()
        for row in playing:
            written[row].append(chosen[row])
        playing = {row for row in playing if not agent.has_ended(written[row], stops[row // size])}
    tokens, log_prob = (torch.cat(column, 1) for column in zip(*steps, strict=True))
    is_written = to_torch(np.arange(len(steps)) < np.array([[len(row)] for row in written]), agent).bool()
    was_cut = to_torch(np.array([row in playing for row in range(len(written))]), agent).bool()
    columns = tokens, is_written, log_prob.masked_fill(~is_written, 0), was_cut
    return Completions(*(column.unflatten(0, (-1, size)) for column in columns))


def group_advantages(reward: Tensor, norm_adv: bool) -> Tensor:
    """The reward is (prompts, group). Where a whole group scores the same, there is nothing to learn, and all are 0."""
    advantage = reward - reward.mean(1, keepdim=True)
    return advantage / (reward.std(1, keepdim=True) + 1e-4) if norm_adv else advantage


def clipped_token_loss(ratio: Tensor, advantage: Tensor, clip_low: float, clip_high: float) -> Tensor:
    """PPO's loss for each token. All tokens of a completion have its advantage."""
    advantage = advantage[..., None]
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip_low, 1 + clip_high) * advantage)


def kl_estimate(log_prob: Tensor, other_log_prob: Tensor) -> Tensor:
    """Of KL(policy, other), from a token that the policy drew: unbiased, and never negative."""
    log_ratio = other_log_prob - log_prob
    return log_ratio.exp() - log_ratio - 1


def token_weights(mask: Tensor, average: str, max_new_tokens: int) -> Tensor:
    """Of the whole batch, so that its parts' losses add up. By sequence, a long completion's tokens each count less."""
    completions = mask[..., 0].numel()
    if average == "token":
        return mask / mask.sum().clamp(min=1)
    if average == "sequence":
        return mask / (mask.sum(-1, keepdim=True).clamp(min=1) * completions)
    return mask / (max_new_tokens * completions)


class Batch(NamedTuple):
    old_log_prob: Tensor  # as sampled
    reference_log_prob: Tensor
    advantage: Tensor
    weight: Tensor


def grpo_loss(log_prob: Tensor, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    ratio = (log_prob - batch.old_log_prob).exp()
    policy_loss = (batch.weight * clipped_token_loss(ratio, batch.advantage, args.clip_coef, args.clip_high)).sum()
    approx_kl = (batch.weight * kl_estimate(batch.old_log_prob, log_prob)).sum()
    figures = {"policy_loss": policy_loss, "approx_kl": approx_kl}
    if not args.kl_coef:
        return policy_loss, figures
    kl = (batch.weight * kl_estimate(log_prob, batch.reference_log_prob)).sum()
    return policy_loss + args.kl_coef * kl, figures | {"reference_kl": kl}


def accumulate_gradient(agent: Agent, reference: Agent | None, sample: Sample, per_pass: int, args: Args) -> dict:
    prompts, completions, reward = sample
    advantage = group_advantages(reward, args.norm_adv).to(completions.log_prob)
    counted = completions.mask & ~completions.was_cut[..., None] if args.mask_cut else completions.mask
    weight = token_weights(counted, args.average, args.max_new_tokens)
    totals: dict[str, Any] = defaultdict(float)
    for start in range(0, len(reward), per_pass):
        rows = slice(start, start + per_pass)
        part = Prompts(*(column[rows] for column in prompts)), Completions(*(column[rows] for column in completions))
        old_log_prob = completions.log_prob[rows]
        reference_log_prob = reference.log_prob(*part, args.temperature) if reference else old_log_prob
        batch = Batch(old_log_prob, reference_log_prob, advantage[rows], weight[rows])
        loss, figures = grpo_loss(agent.log_prob(*part, args.temperature), batch, args)
        loss.backward()
        for name, value in figures.items():
            totals[name] += value.detach()
    return totals


def update(agent: Agent, reference: Agent | None, optimizer: Any, sample: Sample, per_pass: int, args: Args) -> dict:
    for _ in range(args.update_epochs):
        losses = accumulate_gradient(agent, reference, sample, per_pass, args)
        losses["grad_norm"] = nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm or math.inf)
        optimizer.step()
        optimizer.zero_grad()
    return losses | {"entropy": -sample.completions.log_prob.sum() / sample.completions.mask.sum()}


def play(agent: Agent, task: "Task", rows: Sequence[int], greedy: bool, args: Args) -> tuple[Sample, list[dict]]:
    """Returns what was played as tensors, and then each episode as text."""
    size = 1 if greedy else args.group_size
    prompts = agent.pad([task.tokens[row] for row in rows])
    completions = generate(agent, prompts, [task.rows[row].get("stop") for row in rows], size, greedy, args)
    tokens = completions.tokens.flatten(0, 1).tolist()
    lengths = completions.mask.sum(-1).flatten().tolist()
    episodes = []
    for index, was_cut in enumerate(completions.was_cut.flatten().tolist()):
        text = agent.text(tokens[index][: lengths[index]])
        episodes.append(task.score(rows[index // size], text, was_cut) | {"length": lengths[index]})
    reward = torch.tensor([episode["return"] for episode in episodes], dtype=torch.float64).view(-1, size)
    return Sample(prompts, completions, reward), episodes


def train(args: Args, options: "Options | None" = None) -> Agent:
    with LanguageRun(args, options or Options()) as run:
        task = run.eval_env
        agent = Agent(args).to(run.device)
        task.tokenize(agent)
        reference = copy.deepcopy(agent).requires_grad_(False) if args.kl_coef else None
        optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, fused=True)
        optimizer.register_load_state_dict_pre_hook(lambda _, state: copy.deepcopy(state))  # to let go of the file
        run.begin(agent=agent, optimizer=optimizer, task=task)

        while not run.finished:
            rows = task.training_rows(run.step // args.group_size, args.num_prompts)
            sample, episodes = play(agent, task, rows, False, args)
            run.step += len(episodes)
            run.log_groups(episodes)
            losses = update(agent, reference, optimizer, sample, run.options.prompts_per_pass, args)
            run.end_iteration(losses)
    return agent


# ==== The algorithm ends here. Next is what it stands on. A marked block is the same in every script that has it ====
def sums() -> list[dict[str, Any]]:
    terms = range(10, 50)
    return [{"prompt": f"12 + 35 = 47\n{a} + {b} =", "answer": a + b, "stop": "\n"} for a in terms for b in terms]


def exact_match(prompt: Any, completion: str, row: dict[str, Any]) -> float:
    answer = row["answer"]
    is_whole = isinstance(answer, float) and answer.is_integer()  # a table may have saved 2 as 2.0
    return float(completion.strip() in (str(answer).strip(), str(int(answer)) if is_whole else None))


def find_function(name: Any) -> Callable:
    sys.path[:0] = {os.getcwd()} - set(sys.path)  # the module may lie in the current folder
    require(".py:" not in str(name), f"Write {name} without .py.")
    with failing(f"Cannot import {name}. Write my_module:function", ImportError, AttributeError, ValueError):
        found = name if callable(name) else pkgutil.resolve_name(name)
    require(callable(found), f"{name} is not a function. Write my_module:function.")
    return found


def read_rows(source: Any) -> Iterator[tuple[str, Any]]:
    """Each row, with the words that say where it is."""
    if callable(source) or source == "sums" or re.fullmatch(r"[\w.]+:\w+", source):
        rows = sums() if source == "sums" else find_function(source)()
        holds_rows = isinstance(rows, Iterable) and not isinstance(rows, str | Mapping) and not hasattr(rows, "columns")
        require(holds_rows, f"{name_of(source)} must return a list of rows, not a {type(rows).__name__}.")
        yield from ((f"Row {number} of {name_of(source)}", row) for number, row in enumerate(rows, 1))
        return
    with failing("--env-id must be sums, a JSONL file, or my_module:function", OSError):
        lines = Path(source).expanduser().read_bytes().splitlines()
    for number, line in enumerate(lines, 1):
        with failing(f"Line {number} of {source} is not JSON", ValueError, RecursionError):
            if line.strip():
                yield f"Line {number} of {source}", json.loads(line)


def checked_row(place: str, given: Any, needs_answer: bool) -> dict[str, Any]:
    given = {"prompt": given} if isinstance(given, str | list) else given
    require(isinstance(given, dict), f"""{place} must be an object, such as {{"prompt": "1 + 1 =", "answer": 2}}.""")
    row = {str(key).strip().lower(): value for key, value in given.items()} | given
    has_prompt = isinstance(row.get("prompt"), str | list) and row["prompt"]
    require(has_prompt, f"{place} needs a `prompt`: some text, or a list of chat messages. It has {[*given]}.")
    has_answer = isinstance(row.get("answer"), str | int | float | np.number)
    require(has_answer or not needs_answer, f"{place} has no `answer` of text or a number. Give one, or a --reward.")
    if isinstance(row["prompt"], list):
        roles = [
            isinstance(message, dict) and "content" in message and message.get("role") for message in row["prompt"]
        ]
        is_chat = all(role in ("system", "user", "assistant", "tool") for role in roles) and roles[-1] != "assistant"
        require(is_chat, f"{place}: each message needs a `role` and a `content`, and the last must be the user's.")
    require(isinstance(row.get("stop") or "", str), f"{place} has a `stop` that is not text.")
    return row


class Task:
    """The prompts and their reward. A prompt's own text decides whether it is held out, so every seed has the same."""

    def __init__(self, args: Args) -> None:
        self.args = args
        self.reward = find_function(args.reward) if args.reward else exact_match
        with failing("--reward must take a prompt, a completion and a row", TypeError):
            inspect.signature(self.reward).bind("prompt", "completion", "row")
        self.rows = [checked_row(place, row, not args.reward) for place, row in read_rows(args.env_id)]
        prompts = [json.dumps(row["prompt"], sort_keys=True, default=str) for row in self.rows]
        distinct = sorted(set(prompts), key=lambda prompt: (stream_seed(prompt), prompt))
        require(len(distinct) >= 2, f"{name_of(args.env_id)} needs 2 or more different prompts.")
        count = sum(stream_seed(prompt) < args.held_out * 2**32 for prompt in distinct)
        count = np.clip(
            count, args.held_out > 0, len(distinct) - 1
        )  # chance may leave a short list with one side empty
        first_row = {prompt: index for index, prompt in reversed([*enumerate(prompts)])}
        self.held_out = [first_row[prompt] for prompt in distinct[:count]]
        kept = set(distinct[count:])
        self.training = [index for index, prompt in enumerate(prompts) if prompt in kept]
        contents = [{str(key).strip().lower(): value for key, value in row.items()} for row in self.rows]
        self.digest = stream_seed(json.dumps(to_json(contents), sort_keys=True))

    def tokenize(self, agent: Agent) -> None:
        self.tokens = []
        for row in self.rows:
            prompt = row["prompt"]
            if self.args.chat and isinstance(prompt, str):
                prompt = [{"role": "user", "content": prompt}]
            is_text = isinstance(prompt, str)
            with failing(f"Cannot put {str(prompt)[:80]} into the model's chat template", Exception):
                if not is_text:  # the template brings its own special tokens
                    prompt = agent.tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
            self.tokens.append(agent.tokenizer.encode(prompt, add_special_tokens=is_text))
            require(self.tokens[-1], f"The prompt {prompt[:80]!r} has no tokens.")
        longest = max(map(len, self.tokens)) + self.args.max_new_tokens
        limit = getattr(agent.model.config, "max_position_embeddings", math.inf)
        require(longest <= limit, f"The longest prompt and --max-new-tokens make {longest} tokens, of at most {limit}.")
        vocabulary = agent.model.get_input_embeddings().num_embeddings
        self.observation_space = gym.spaces.Box(0, vocabulary, (longest,), np.int64)  # for the run's first line
        self.action_space = gym.spaces.Discrete(vocabulary)

    def training_rows(self, start: int, count: int) -> list[int]:
        """Each epoch has an order of its own, which follows from the seed."""
        places = [divmod(place, len(self.training)) for place in range(start, start + count)]
        seeds = {epoch: stream_seed(self.args.seed, "order", epoch) for epoch, _ in places}
        orders = {epoch: np.random.default_rng(seed).permutation(self.training) for epoch, seed in seeds.items()}
        return [int(orders[epoch][index]) for epoch, index in places]

    def score(self, index: int, text: str, was_cut: bool) -> dict[str, Any]:
        row = self.rows[index]
        completion = text.partition(row["stop"])[0] if row.get("stop") else text
        reward = self.reward(row["prompt"], completion, row | {"was_cut": was_cut})
        is_number = isinstance(reward, int | float | np.number | np.bool_) and math.isfinite(reward)
        require(is_number, f"The reward must be a finite number, and is {reward!r} for {completion[:80]!r}.", 1)
        return {"prompt": row["prompt"], "completion": completion, "return": float(reward), "was_cut": was_cut}

    def state_dict(self) -> dict[str, Any]:
        return {"digest": self.digest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require(state["digest"] == self.digest, "The rows have changed since this run began. Try --init-from.")


def make_env(args: Args) -> Any:  # the run opens the task as it would an env, which has no wrappers
    return contextlib.nullcontext(Task(args))


def wrappers_of(task: Task) -> list[Any]:
    return []


# ==== The run: options, logs, evaluation, checkpoints and the command line. Nothing here learns ====
ALGORITHM = "grpo"
EVAL_EVERY = 640
CHECKPOINT_EVERY = 100_000
ASYNC_ENVS = False
GPU_HIDDEN_SIZE = 0  # --device auto takes a GPU for any model
# >>> shared: run
VERSION = "0.2.0"  # of the PlainRL that this script came from
CHECKPOINT_SECONDS = 120  # a slow env may take days to reach --checkpoint-every
SCRIPT = globals().get("__file__")  # None where this was pasted into a notebook's cell
STOP_SIGNALS = [stop for stop in signal.Signals if stop.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")]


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
    log_info: list[str] = field(default_factory=lambda: ["success", "is_success"])  # keys of an episode's last info


class RunError(Exception):  # it ends a run with a message, and the command line with this exit status
    def __init__(self, message: str, status: int = 2) -> None:
        super().__init__(message)
        self.status = status


class Diverged(RunError): ...  # a NaN or an infinity ended the run


class Interrupted(RunError): ...  # a signal ended the run, which was saved first


def require(condition: Any, message: str, status: int = 2) -> None:
    if not condition:
        raise RunError(message, status)


@contextlib.contextmanager
def failing(problem: str, *kinds: type[Exception], status: int = 2) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise RunError(f"{problem}: {' '.join(str(error).split())[:400] or repr(error)}", status) from error


def say(message: str, stream: Any = None) -> bool:  # returns whether the reader of a pipe has left
    try:
        with tqdm.external_write_mode():
            print(message, file=stream, flush=True)
    except OSError as error:  # neither that nor a closed terminal may end a run unsaved
        os.dup2(os.open(os.devnull, os.O_WRONLY), (stream or sys.stdout).fileno())
        return isinstance(error, BrokenPipeError)
    return False


@functools.cache  # each only once in a run
def warn(message: str) -> None:
    say(f"Warning: {message}", sys.stderr)


def to_torch(array: np.ndarray, module: nn.Module) -> Tensor:  # a copy, on the module's device
    dtype = array.dtype if array.dtype.kind in "iu" else np.float32  # integers, such as pixels, keep their type
    if "first_parameter" not in vars(module):  # finding it each time would cost as much as a small layer
        vars(module)["first_parameter"] = next(module.parameters())
    return torch.from_numpy(array.astype(dtype)).to(vars(module)["first_parameter"].device)


def all_to_torch(arrays: Sequence[np.ndarray], module: nn.Module) -> list[Tensor]:
    return [to_torch(array, module) for array in arrays]


def stream_seed(*names: int | str) -> int:  # with `seed + index`, neighbouring runs would share their envs
    return int.from_bytes(hashlib.sha256(" ".join(map(str, names)).encode()).digest()[:4])


def random_state(device: str) -> dict[str, Any]:
    own = {} if device == "cpu" else {torch.device(device).type: torch.get_device_module(device).get_rng_state(device)}
    return {"python": random.getstate(), "numpy": np.random.get_state(False), "cpu": torch.get_rng_state(), **own}


def set_random_state(state: dict[str, Any], device: str) -> None:
    state = random_state(device) | state  # a checkpoint from another device lacks some
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"].clone())
    if device != "cpu":
        torch.get_device_module(device).set_rng_state(state[torch.device(device).type].clone(), device)


def seed_all(seed: int, device: str = "cpu") -> contextlib.ExitStack:
    undo = contextlib.ExitStack()  # in a `with` statement, this gives the global generators back as they were
    undo.callback(set_random_state, random_state(device), device)
    random.seed(seed)
    np.random.seed(seed)
    (torch.default_generator if device == "cpu" else torch).manual_seed(seed)
    return undo


def portable(state: Any, place: str = "") -> Any:  # so that a file loads anywhere, and without running code
    if isinstance(state, dict):
        return {portable(key, place): portable(item, f"{place}/{key}") for key, item in state.items()}
    if type(state) in (list, tuple, set):
        return type(state)(portable(item, place) for item in state)
    if isinstance(state, np.ndarray | Tensor | np.generic):
        return state.tolist() if isinstance(state, np.generic) or state.dtype == "u4" else torch.as_tensor(state).cpu()
    require(isinstance(state, int | float | str | bytes | None), f"A checkpoint cannot hold {place}: {type(state)}")
    return state


def save(path: Path, content: dict[str, Any] | str) -> None:
    draft = path.with_name(f".{path.name}.tmp")  # beside the old file, so that whatever happens one of the two is whole
    with failing(f"Cannot write {path}", OSError, RuntimeError, status=1), contextlib.ExitStack() as undo:
        undo.callback(draft.unlink, missing_ok=True)
        with draft.open("wb") as file:
            file.write(content.encode()) if isinstance(content, str) else torch.save(portable(content), file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def load(path: Path) -> dict[str, Any]:
    with failing(f"{path} is missing or damaged", Exception):
        return torch.load(path, weights_only=True, mmap=True)  # mapped, so a large replay is not in memory twice


class Run(contextlib.ExitStack):  # it counts steps, and between iterations logs, evaluates, checkpoints and stops
    def __init__(self, args: Args, options: Options, make_eval_env: Callable | None = None) -> None:
        super().__init__()
        check_flags(args, options)
        self.args = args
        self.options = options
        wants_gpu = getattr(args, "hidden_size", 0) >= GPU_HIDDEN_SIZE and torch.cuda.is_available()
        self.device = {"auto": "cuda" if wants_gpu else "cpu"}.get(options.device, options.device)
        with failing(f"--device {self.device} is not available", Exception):
            torch.zeros(1, device=self.device).item()
        torch.set_num_threads(options.threads)
        torch.backends.cudnn.deterministic = True  # or a convolution's gradient may differ from one run to the next
        warn.cache_clear()
        self.id = os.urandom(4).hex()
        name = re.sub(r"[^\w.-]", "_", f"{name_of(args.env_id)[-80:]}__{options.exp_name[:40]}__{args.seed}__{self.id}")
        self.folder = Path(options.run_dir or f"runs/{name}").expanduser()
        self.config = read_config(self.folder)
        vars(args).update({k: v for k, v in self.config.get("added", {}).items() if vars(args)[k] == vars(Args)[k]})
        for name, new in json_flags(args).items():
            old = getattr(self.config["flags"][0], name) if self.config and name != "total_timesteps" else new
            require(old in (new, str(new)), f"--{name.replace('_', '-')} is {old} in {self.folder}, and cannot change.")
        self.step = self.previous = 0  # now, and when this iteration began
        self.signal = 0  # one that has asked the run to stop
        self.last_return = -math.inf
        self.rows: list[tuple[int, str, str, float]] = []  # that are still to be written
        self.rng = np.random.default_rng(stream_seed(args.seed, "agent"))
        with seed_all(stream_seed(args.seed, "global"), self.device) as undo, contextlib.ExitStack() as closing:
            self.eval_env = closing.enter_context((make_eval_env or make_env)(args))
            learns = [getattr(x, "update_running_mean", hasattr(x, "obs_rms")) for x in wrappers_of(self.eval_env)]
            require(self.config or not any(learns), "A normaliser spoils evaluation. Use --norm-obs or --norm-reward.")
            self.push(undo.pop_all())  # from here on, it is the run's end that gives the generators back
            if options.eval_episodes:  # or else only the env's spaces are needed, and a robot allows one connection
                self.push(closing.pop_all())

    @property
    def finished(self) -> bool:
        has_won = self.options.stop_return is not None and self.last_return >= self.options.stop_return
        return has_won or self.step >= self.args.total_timesteps

    @property
    def new_steps(self) -> range:
        return range(self.previous + 1, self.step + 1)

    def crossed(self, interval: int) -> bool:
        return interval > 0 and self.step // interval > self.previous // interval  # in this iteration

    def compile(self, fn: Callable) -> Callable:
        if not self.options.compile:
            return fn
        torch._dynamo.config.trace_autograd_ops = True  # lets `backward` into the graph
        return torch.compile(fn, dynamic=False, options={"cpp_wrapper": self.device == "cpu", "fallback_random": True})

    def require_finite(self, source: str, values: Any) -> None:
        if np.count_nonzero(~np.isfinite(values)):  # faster than .any() on small arrays
            raise Diverged(f"{source} is NaN or infinite at step {self.step}. The last checkpoint stays.", 1)

    def begin(self, **parts: Any) -> None:
        """Takes the folder. Each part is saved in every checkpoint, and is restored now if there is one."""
        self.parts = parts
        self.agent = parts["agent"]
        self.push(self.hand_over)
        resuming = (self.folder / "checkpoint.pt").exists() or (self.folder / "metrics.csv").exists()
        parent = self.start_from(Path(self.args.init_from).expanduser()) if self.args.init_from and not resuming else {}
        with failing(f"Cannot use {self.folder}", OSError):
            try:
                self.enter_context(filelock.FileLock(self.folder / ".lock", timeout=0, fallback_to_soft=False))
            except OSError as error:  # some cluster file systems cannot lock; a lease runs out when its holder dies
                require(not isinstance(error, filelock.Timeout), f"{self.folder} is in use by another process.")
                self.enter_context(filelock.SoftFileLease(self.folder / ".lease", lease_duration=15, timeout=23))
        seconds = self.restore(load(self.folder / "checkpoint.pt")) if resuming else 0.0
        self.started = time.monotonic() - seconds
        self.due = time.monotonic() + CHECKPOINT_SECONDS
        self.listen()
        setup = f"on {self.device}, from inputs {self.eval_env.observation_space.shape} to {self.eval_env.action_space}"
        say(f"{self.folder}: {'already finished' if self.finished else 'training'} at step {self.step:,}, {setup}")
        if not self.finished:
            self.write_config(resuming, parent)
            self.open_logs()

    def hand_over(self, kind: Any, error: Any, trace: Any) -> None:
        self.agent.run_dir = self.folder
        self.agent.eval_return = self.last_return if math.isfinite(self.last_return) else None
        if error:
            error.agent = self.agent

    def start_from(self, path: Path) -> dict[str, Any]:
        path = path / "checkpoint.pt" if path.is_dir() else path
        with failing("--init-from does not fit", RunError, RuntimeError, LookupError, TypeError):
            saved = load(path)
            self.agent.load_state_dict(saved["agent"])
        is_raw = any(getattr(module, "enabled", False) and module.count < 1 for module in self.agent.modules())
        require(not is_raw, f"{path} was trained on raw observations. Add --no-norm-obs.")
        if "reward_scaler" in saved.keys() & self.parts.keys() and self.parts["reward_scaler"].spread.enabled:
            self.parts["reward_scaler"].spread.load_state_dict(saved["reward_scaler"]["spread"])  # the critic's unit
        return {"path": str(path.resolve()), "step": saved.get("step"), "id": saved.get("id")}

    def listen(self) -> None:
        def note(number: int, frame: Any) -> None:
            if self.signal and number == signal.SIGINT and time.monotonic() > self.due + 0.1:  # a launcher may echo one
                raise KeyboardInterrupt
            self.signal = number
            self.due = time.monotonic()

        for stop in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []:
            if stop.name != "SIGHUP" or signal.getsignal(stop) != signal.SIG_IGN:  # nohup keeps its SIGHUP
                self.callback(signal.signal, stop, signal.signal(stop, note))

    def write_config(self, resuming: bool, parent: dict[str, Any]) -> None:
        versions = {package.__name__: package.__version__ for package in (torch, gym, np)}
        versions |= {"plainrl": VERSION, "python": sys.version.split()[0]}
        config: dict[str, Any] = {"format": 1, "algorithm": ALGORITHM, "versions": versions}
        for group, flags in ("args", json_flags(self.args)), ("options", to_json(vars(self.options))):
            config[group] = {name: flags[name] for name in self.config.get(group, flags)}  # those that script.py knows
        save(self.folder / "config.json", json.dumps(config, indent=2))
        source = Path(SCRIPT).read_bytes().decode() if SCRIPT else "".join(inspect.findsource(train)[0])
        digest = hashlib.sha256((source + json.dumps(config["args"], sort_keys=True)).encode()).hexdigest()
        with contextlib.suppress(OSError, RuntimeError), (Path.home() / ".plainrl_trusted").open("a") as file:
            print(digest, file=file)  # tells `plainrl play` that this run's code is yours, and not a stranger's
        if parent:
            save(self.folder / "parent.json", json.dumps(parent, indent=2))
        if not resuming:
            save(self.folder / "script.py", source)
            self.checkpoint()
        elif any(path.read_bytes() != source.encode() for path in self.folder.glob("script.py")):
            warn(f"this script differs from {self.folder / 'script.py'}, which began the run.")

    def open_logs(self) -> None:
        path = self.folder / "metrics.csv"
        header, *lines = path.read_text("utf-8").split("\n") if path.exists() else ["step,seconds,tag,value"]
        require(header == "step,seconds,tag,value", f"{path} was saved in another form. Resume with `plainrl`.")
        kept = [line for line in lines if line.count(",") >= 3 and int(line.partition(",")[0]) <= self.step]
        save(path, "\n".join([header, *kept, ""]))  # what was logged after the checkpoint is forgotten
        self.board = self.enter_context(SummaryWriter(str(self.folder), purge_step=self.step + 1, max_queue=1000))
        self.bar = self.enter_context(tqdm(total=self.args.total_timesteps, initial=self.step, disable=None))
        if self.options.track:
            import wandb

            names: Any = {"project": self.options.wandb_project_name, "entity": self.options.wandb_entity}
            names |= {"id": self.id, "name": self.folder.name, "group": self.options.exp_name, "job_type": ALGORITHM}
            self.wandb = wandb.init(**names, dir=self.folder, config=json_flags(self.args), resume="allow")
            self.wandb.define_metric("*", step_metric="global_step")
            self.callback(lambda: self.wandb.finish(exit_code=int(sys.exc_info()[0] not in (None, Interrupted))))
        self.callback(self.write_logs)  # after a crash too, the last rows are worth seeing

    def log(self, tag: str, value: Any) -> None:
        self.rows.append((self.step, f"{time.monotonic() - self.started:.3f}", tag, float(value)))

    def log_episodes(self, group: str, infos: Sequence[dict[str, Any]], *keys: str) -> None:
        parts_of_return = [key for info in infos for key in info if str(key).startswith("return/")]
        for key in dict.fromkeys([*keys, *self.options.log_info, *parts_of_return]):
            arrays = [np.asarray(info.get(key)) for info in infos]
            if values := [array.item() for array in arrays if array.size == 1 and array.dtype.kind in "biuf"]:
                self.log(f"{group}/{key}", sum(values) / len(infos if "success" in key else values))  # unsaid: failed

    @failing("The last checkpoint stays. Cannot write the logs", OSError, status=1)
    def write_logs(self) -> None:
        with (self.folder / "metrics.csv").open("a", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(self.rows)
        points = defaultdict(list)  # TensorBoard and W&B show one point for each step
        for step, _, tag, value in self.rows:
            points[step, tag].append(value)
        self.rows.clear()
        for (step, tag), values in points.items():
            self.board.add_scalar(tag, sum(values) / len(values), step)
            if self.options.track:
                self.wandb.log({tag: sum(values) / len(values), "global_step": step})

    def checkpoint(self) -> None:
        self.require_finite("A network weight", [param.sum().item() for param in self.agent.parameters()])
        start = time.monotonic()
        state = {name: part if isinstance(part, dict) else part.state_dict() for name, part in self.parts.items()}
        state = dict(**state, id=self.id, step=self.step, seconds=start - self.started, last_return=self.last_return)
        state = dict(**state, rng=self.rng.bit_generator.state, global_rng=random_state(self.device))
        save(self.folder / "checkpoint.pt", state)
        self.due = start + max(CHECKPOINT_SECONDS, 20 * (time.monotonic() - start))  # a large replay is slow to write

    def restore(self, saved: dict[str, Any]) -> float:
        with failing(f"The checkpoint does not fit this script. Use {self.folder}/script.py", KeyError, RuntimeError):
            vars(self).update({name: saved[name] for name in ("id", "step", "last_return")}, previous=saved["step"])
            for name, part in [("agent", self.agent)] if self.finished else self.parts.items():
                if isinstance(part, dict):
                    arrays = {key: np.asarray(saved[name][key]) for key in part if isinstance(part[key], np.ndarray)}
                    dict.update(part, copy.deepcopy(saved[name] | arrays))
                else:
                    part.load_state_dict(saved[name])
        self.rng.bit_generator.state = saved["rng"]
        set_random_state(saved.get("global_rng") or {"cpu": saved["torch_rng"]}, self.device)  # last: replaying draws
        return saved["seconds"]

    def play_episode(self, seed: int) -> dict[str, Any]:
        obs, _ = self.eval_env.reset(seed=seed)
        if hasattr(self.agent, "reset"):  # a recurrent agent
            self.agent.reset()
        total = 0.0
        for _ in range(getattr(self.eval_env.spec, "max_episode_steps", 0) or self.options.eval_max_steps or 200_000):
            obs, reward, terminated, truncated, info = self.eval_env.step(self.agent.act(obs))
            total += np.asarray(reward).item()
            if terminated or truncated:
                break
        return info | {"return": total, "cut": not (terminated or truncated)}

    def evaluate(self) -> None:
        seed = stream_seed(self.args.seed, "eval", self.step)
        with seed_all(seed, self.device):  # so that evaluating cannot change what is learned
            infos = [self.play_episode(stream_seed(seed, 0))]
            while len(infos) < self.options.eval_episodes and (self.options.eval_max_steps or not infos[-1]["cut"]):
                infos.append(self.play_episode(stream_seed(seed, len(infos))))  # one that seems endless is the last
        self.last_return = sum(info["return"] for info in infos) / len(infos)
        self.require_finite("The env's return in evaluation", self.last_return)
        cut = ["cut"] if any(info["cut"] for info in infos) else []
        self.log_episodes("eval", infos, "return", *cut)
        if say(f"step {self.step:,}: evaluation return {self.last_return:.6g}{' (cut before its end)' if cut else ''}"):
            self.signal = 13  # SIGPIPE, which Windows lacks
        best = self.folder / "best.pt"
        if not best.exists() or self.last_return > load(best)["return"]:
            save(best, {"agent": self.agent.state_dict(), "step": self.step, "return": self.last_return})

    def wishes(self) -> tuple[int, bool]:
        return self.signal, self.options.checkpoint_every > 0 and time.monotonic() > self.due  # to stop, and to save

    def end_iteration(self, losses: dict[str, Any]) -> None:
        for name in losses if self.device == "cpu" or self.crossed(1000) or self.finished else []:  # a GPU would wait
            losses[name] = float(losses[name])  # in place, since a loop may pass the same losses for many steps
            if not math.isfinite(losses[name]):
                self.require_finite(f"losses/{name}", losses[name])
        if self.options.eval_episodes and (self.crossed(self.options.eval_every) or self.finished):
            self.evaluate()
        if self.crossed(1000) or self.finished:
            for name in sorted(losses):
                self.log(f"losses/{name}", losses[name])
            self.log("charts/SPS", self.step / (time.monotonic() - self.started))
            self.write_logs()
            self.bar.update(self.step - self.bar.n)
        stop, is_late = self.wishes()
        if stop or is_late or self.finished or self.crossed(self.options.checkpoint_every):
            self.write_logs()
            self.checkpoint()
            if self.bar.disable and not (stop or self.finished):  # with no terminal, this line stands in for the bar
                say(tqdm.format_meter(self.step, self.args.total_timesteps, time.monotonic() - self.started, ncols=0))
        if stop:
            command = shlex.join([sys.executable, SCRIPT or f"{self.folder}/script.py", "--run-dir", str(self.folder)])
            raise Interrupted(f"Stopped and saved at step {self.step:,}. To resume:\n{command}", 128 + stop)
        self.previous = self.step


def name_of(maker: Any) -> str:
    return f"{maker.__module__}:{getattr(maker, '__qualname__', '<unnamed>')}" if callable(maker) else maker


def parse_json(text: str) -> dict[str, Any]:
    require(all(np.cumsum([(c in "[{") - (c in "]}") for c in text]) <= 32), "JSON may be nested at most 32 deep.")
    with failing(f"""Keywords must be a JSON object, such as '{{"wind": false}}', not {text[:200]}""", Exception):
        return {**json.loads(text)}


def to_json(value: Any) -> Any:  # what JSON cannot hold is marked, and never passed off as text
    if isinstance(value, np.ndarray | np.generic):
        return {"__array__": value.tolist(), "dtype": value.dtype.str} if value.ndim else value.item()
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    item = str(value) if isinstance(value, Path) else value
    return item if isinstance(item, int | float | str | None) else {"__unsaved__": re.sub(r" at 0x\w+", "", str(item))}


def from_json(keywords: dict[str, Any]) -> dict[str, Any]:
    def unmark(item: dict[str, Any]) -> Any:
        return np.array(item["__array__"], item["dtype"]) if "__array__" in item else item

    require("'__unsaved__'" not in str(keywords), f"config.json cannot hold {keywords}. Use this run from Python.")
    return json.loads(json.dumps(keywords), object_hook=unmark) if "'__array__'" in str(keywords) else keywords


def json_flags(args: Args) -> dict[str, Any]:
    wrappers = {name: [*map(name_of, getattr(args, name))] for name in vars(args) if name.endswith("_wrappers")}
    return to_json(vars(args) | wrappers | {name: name_of(x) for name, x in vars(args).items() if callable(x)})


def check_flags(args: Args, options: Options) -> None:
    for group, spec in [(flags, spec) for flags in (args, options) for spec in fields(flags)]:
        problem = f"--{spec.name.replace('_', '-')} must be"
        if get_origin(spec.type) is Annotated and (value := getattr(group, spec.name)) is not None:
            kind, low, high = get_args(spec.type)
            require(low <= value <= high and value < math.inf, f"{problem} between {low} and {high:,}, not {value}.")
            require(kind is not int or value % 1 == 0, f"{problem} a whole number, not {value}.")
            setattr(group, spec.name, int(value) if kind is int else float(value))
    require(args.num_envs * getattr(args, "num_steps", 1) <= 1e7, "--num-envs times --num-steps must be at most 1e7.")
    require(args.num_envs <= 1024 or not options.async_envs, "With --async-envs, --num-envs must be at most 1,024.")
    require(options.eval_episodes or options.stop_return is None, "--stop-return needs --eval-episodes above 0.")


def read_config(folder: Path) -> dict[str, Any]:  # empty if it is free; a newer flag or default yields to the run's
    if not any(folder.glob("[!.]*")):
        return {}
    with failing(f"Choose a new --run-dir. {folder} has no config.json for this script", Exception):
        config = json.loads((folder / "config.json").read_bytes())
        kind = f"{config['algorithm']} in format {config['format']}"
        require(kind == f"{ALGORITHM} in format 1", f"it holds a run of {kind}.")
        former = {x.name: x.metadata["was"] for x in fields(Args) if x.metadata}
        added = {name: value for name, value in former.items() if config["args"].get(name, value) == value}
        return config | {"added": added, "flags": (Args(**added | config["args"]), Options(**config["options"]))}


def parse_flags(argv: list[str]) -> tuple[Args, Options]:
    given = [word.partition("=")[0].replace("_", "-") for word in argv if re.match(r"--\w+.(wrappers|info)", word)]
    require(len(set(given)) == len(given), f"Give each of {given} once, with all its values after it.")
    spec: Any = tyro.constructors.PrimitiveConstructorSpec
    count = spec(1, "INT", lambda words: (int if words[0].isdigit() else float)(words[0]), np.isscalar, lambda n: [n])
    json_object = spec(1, "JSON", lambda words: parse_json(words[0]), lambda _: True, lambda value: [json.dumps(value)])
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda info: {int: count, dict[str, Any]: json_object}.get(info.type))
    parse = functools.partial(tyro.cli, tuple[Args, Options], args=argv, description=__doc__, registry=registry)
    args, options = parse(config=[tyro.conf.OmitArgPrefixes])
    if options.run_dir and (config := read_config(Path(options.run_dir).expanduser())):
        args, options = parse(config=[tyro.conf.OmitArgPrefixes], default=config["flags"])  # the run's own
    check_flags(args, options)
    return args, options


# <<< shared: run


@dataclass
class Options(Options):  # type: ignore[no-redef]
    """How the run is carried out and watched. These may change when a run is resumed."""

    eval_episodes: Annotated[int, 0, 1_000_000] = 200  # held-out prompts in each evaluation, at most; 0: none
    prompts_per_pass: Width = 4  # gradient accumulation: fewer need less memory, and learn the same


def as_lines(episodes: Sequence[dict[str, Any]]) -> str:
    return "".join(json.dumps(episode, default=str) + "\n" for episode in episodes)


class LanguageRun(Run):
    """An update takes seconds, so each is logged. Evaluation is greedy, and begins with the untrained model."""

    options: Any

    def __init__(self, args: Args, options: Options) -> None:
        for name in ("async_envs", "eval_max_steps", "compile"):
            require(not getattr(options, name), f"--{name.replace('_', '-')} does not apply to grpo.py.")
        require(args.held_out or not options.eval_episodes, "With --held-out 0, add --eval-episodes 0.")
        for name in ("env_id", "model"):
            if isinstance(getattr(args, name), Path):
                setattr(args, name, str(getattr(args, name)))
        require(
            not Path(args.init_from, "model.safetensors").exists() or not args.init_from, "Give a model as --model."
        )
        super().__init__(args, options)

    def begin(self, **parts: Any) -> None:
        super().begin(**parts)
        if self.finished and not (self.folder / "model").exists():
            self.save_model()
        if self.options.eval_episodes and not self.step and self.last_return == -math.inf:
            self.evaluate()
            self.write_logs()
            self.checkpoint()

    def show(self, tag: str, episodes: Sequence[dict[str, Any]]) -> None:
        code_block = textwrap.indent(as_lines(episodes), "    ")  # or TensorBoard would take the text for Markdown
        self.board.add_text(tag, code_block, self.step)

    def log_groups(self, episodes: Sequence[dict[str, Any]]) -> None:
        returns = np.reshape([episode["return"] for episode in episodes], (-1, self.args.group_size))
        self.log("charts/episodic_return", returns.mean())
        self.log("charts/episodic_length", np.mean([episode["length"] for episode in episodes]))
        self.log("charts/cut", np.mean([episode["was_cut"] for episode in episodes]))
        self.log("charts/tied_groups", np.mean(np.ptp(returns, axis=1) == 0))
        self.show("samples/training", episodes[: self.args.group_size])
        if not np.ptp(returns):
            warn(f"every completion of an update got {returns.flat[0]:g}, so it taught nothing. Check the samples.")
        if all(episode["was_cut"] for episode in episodes):
            warn("every completion of an update was cut. Raise --max-new-tokens, or give the rows a `stop`.")

    def evaluate(self) -> None:
        rows = self.eval_env.held_out[: self.options.eval_episodes]
        size = self.args.num_prompts * self.args.group_size
        episodes = []
        with seed_all(stream_seed(self.args.seed, "eval", self.step), self.device):  # a reward function may draw
            for start in range(0, len(rows), size):
                episodes += play(self.agent, self.eval_env, rows[start : start + size], True, self.args)[1]
        self.last_return = float(np.mean([episode["return"] for episode in episodes]))
        self.log("eval/return", self.last_return)
        self.log("eval/cut", np.mean([episode["was_cut"] for episode in episodes]))
        self.show("samples/held_out", episodes[:16])
        (self.folder / "samples").mkdir(exist_ok=True)
        save(self.folder / "samples" / f"{self.step}.jsonl", as_lines(episodes))
        if say(f"step {self.step:,}: evaluation return {self.last_return:.6g}, on {len(rows)} held-out prompts"):
            self.signal = 13  # SIGPIPE, which Windows lacks
        best = self.folder / "best.pt"
        if not best.exists() or self.last_return > load(best)["return"]:
            save(best, {"agent": self.agent.state_dict(), "step": self.step, "return": self.last_return})

    def end_iteration(self, losses: dict[str, Any]) -> None:
        for name in sorted(losses):
            self.require_finite(f"losses/{name}", float(losses[name]))
            self.log(f"losses/{name}", losses[name])
        self.write_logs()
        self.bar.update(self.step - self.bar.n)
        super().end_iteration({})

    def checkpoint(self) -> None:
        if self.finished:  # first, so that a finished run cannot lack it
            self.save_model()
        else:  # an earlier one must not pass for this checkpoint's
            shutil.rmtree(self.folder / "model", ignore_errors=True)
        super().checkpoint()
        if self.signal and not self.finished:  # last, as a job that is being stopped has little time
            self.save_model()

    def save_model(self) -> None:
        draft = self.folder / ".model.tmp"
        with failing(f"Cannot write {self.folder / 'model'}", Exception, status=1):
            self.agent.model.save_pretrained(draft, state_dict=portable(self.agent.model.state_dict()))
            self.agent.tokenizer.save_pretrained(draft)
            shutil.rmtree(self.folder / "model", ignore_errors=True)
            draft.replace(self.folder / "model")


# >>> shared: main
if __name__ == "__main__":
    try:
        agent = train(*parse_flags(sys.argv[1:])) if SCRIPT else train(Args())  # a notebook's argv is its kernel's
    except RunError as stopped:
        agent = vars(stopped).get("agent")  # type: ignore[assignment]
        say(str(stopped), sys.stderr)
        if SCRIPT:
            sys.exit(stopped.status)
    except Exception as error:
        error.add_note("To have common failures explained, run this with `plainrl` in place of `python`.")
        raise
# <<< shared: main
