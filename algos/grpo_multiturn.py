# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.6", "transformers>=5.27", "tokenizers<0.24", "peft>=0.22",
#   "gymnasium>=1.2.1,<2", "numpy>=1.26", "tyro>=1.0", "tensorboard", "wandb>=0.32", "tqdm", "filelock>=3.30"]
# ///
"""Group Relative Policy Optimization (GRPO) over several turns, for a language model that calls tools or gets feedback.

The model replies to a text env, which answers with a message and a reward, until the episode ends. All that follows
the first message is one long completion, in which the env's tokens are masked. So the update is that of grpo.py, and
a group is several episodes from the same start. Shao et al. 2024, arXiv 2402.03300.

    python grpo_multiturn.py --env-id calculator --max-new-tokens 12 --lora-rank 16 --learning-rate 1e-4
    python grpo_multiturn.py --env-id my_task:Shop --model Qwen/Qwen2.5-0.5B-Instruct

    group_advantages    an episode's advantage, section 4.1.2
    clipped_token_loss  the clipped objective, eq. 3
    kl_estimate         the distance from the starting model, eq. 4
    token_weights       each token's share in the loss

A step is one episode. As in DAPO (arXiv 2503.14476), the loss is a mean over tokens and has no KL term. The trained
model is in the run's folder, under `model`.
"""

import contextlib
import copy
import csv
import functools
import gc
import hashlib
import importlib.machinery
import inspect
import json
import math
import os
import pkgutil
import platform
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import IO, Annotated, Any, Literal, NamedTuple, Self, get_args, get_origin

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

    env_id: str = "calculator"  # the text env: calculator, or my_module:Class
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # keywords for the env, as JSON
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a causal language model or a LoRA adapter: a name, or a folder
    lora_rank: Annotated[int, 0, 4096] = 0  # train only a LoRA adapter of this rank, at 10 times the usual rate; 0: all
    lora_alpha: NonNegative = 32.0  # a new adapter's output is multiplied by this over its rank
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)  # such as '{"enable_thinking": false}'
    init_from: str = ""  # a run folder or .pt file whose agent this new run starts from
    seed: Natural = 1  # fixes the whole run
    total_timesteps: Count = 1280  # episodes sampled for training
    num_prompts: Width = 8  # starts in each update
    group_size: Annotated[int, 2, 1024] = 8  # episodes from each start
    max_turns: Size = 8  # replies after which an episode is cut
    sample_batch: Natural = 0  # most completions that are sampled at once, to save memory; 0: all of an update's
    max_new_tokens: Size = 64  # where a reply is cut
    temperature: Annotated[float, 0.01, 100] = 1.0  # divides the logits, in sampling and in the loss alike
    learning_rate: NonNegative = 1e-5  # Adam's step size
    update_epochs: Count = 1  # gradient steps on each batch; the clip acts only from the second
    norm_adv: bool = True  # divide advantages by their group's standard deviation; Dr. GRPO does not
    average: Literal["token", "sequence", "constant"] = "token"  # of the loss, as in DAPO, GRPO or Dr. GRPO
    clip_coef: NonNegative = 0.2  # how far the probability ratio may fall below 1
    clip_high: NonNegative = 0.2  # how far it may rise above 1; DAPO has 0.28
    kl_coef: NonNegative = 0.0  # weight of the KL from --model; above 0, a copy of what is trained stays in memory
    mask_cut: bool = False  # leave out of the loss each episode that was cut, or had a reply cut
    max_grad_norm: NonNegative = 1.0  # clip the gradient to this norm; 0: never
    bf16: bool = field(default=False, kw_only=True)  # mixed precision: faster on hardware that has bfloat16


# >>> shared: language agent
class Prompts(NamedTuple):
    """(prompts, tokens), padded on the left, so that all completions start in one column."""

    tokens: Tensor
    mask: Tensor


class Completions(NamedTuple):
    """(prompts, group, tokens), padded on the right."""

    tokens: Tensor
    mask: Tensor  # true where the model wrote the token
    log_prob: Tensor
    was_cut: Tensor  # (prompts, group)


class Sample(NamedTuple):
    prompts: Prompts
    completions: Completions
    reward: Tensor  # (prompts, group); NaN where a completion could not be scored


@dataclass
class Completion:
    """One completion, while it is written."""

    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    was_cut: bool = False


class Agent(nn.Module):
    """A language model as a policy. With LoRA, its `state_dict` holds the adapter alone."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.model, self.tokenizer = load_model(args)
        self.model.eval()  # for good: with dropout, the policy that learns would not be the one that acted
        end_tokens = np.hstack([self.model.generation_config.eos_token_id, self.tokenizer.eos_token_id])
        self.end_tokens = set(end_tokens.tolist())
        config = self.model.config.get_text_config()
        self.max_tokens = getattr(config, "max_position_embeddings", None) or 2**31
        self.layer_types = set(getattr(config, "layer_types", None) or [])
        self.can_batch = True  # until the trial in the next line is over
        self.can_batch = batches_exactly(self)
        save_adapter_alone(self)

    def forward(self, tokens: Tensor, mask: Tensor, cache: Any, count: int) -> Tensor:
        """The logits that follow each of the last `count` tokens. A cache holds all the tokens before those."""
        if not self.can_batch:
            return logits_one_by_one(self.model, tokens, mask, count)
        unread = tokens if cache is None else tokens[:, -count:]
        return self.call_model(unread, mask, cache, count).logits

    def call_model(self, unread: Tensor, mask: Tensor, cache: Any, count: int) -> Any:
        """`mask` covers the cache too. Padding must not count as a position."""
        width = unread.shape[1]
        positions = (mask.cumsum(1) - 1).clamp(0, self.max_tokens - 1)
        if self.layer_types == {"linear_attention"}:  # as in Mamba, whose cache is a state with no past to mask
            mask = mask[:, -width:]
        inputs = {"input_ids": unread, "attention_mask": mask, "position_ids": positions[:, -width:]}
        return self.model(**inputs, cache=cache, use_cache=True, logits_to_keep=count)

    def read(self, prompts: Prompts, group_size: int) -> Any:
        """A cache of all but each prompt's last token. A prompt is read once for its whole group."""
        if not self.can_batch:
            return None
        cache = self.call_model(prompts.tokens[:, :-1], prompts.mask[:, :-1], None, 1).cache
        cache.reorder_cache(to_torch(np.arange(len(prompts.mask)).repeat(group_size), self))
        return cache

    def log_prob(self, prompts: Prompts, completions: Completions, temperature: float) -> Tensor:
        """Of each token of each completion, and 0 outside its mask."""
        _, group_size, length = completions.tokens.shape
        is_recurrent = self.layer_types - {"full_attention", "sliding_attention"}
        cache = None if is_recurrent else self.read(prompts, group_size)  # a recurrent cache takes no gradient
        tokens, mask = repeated(prompts, group_size)
        written = completions.tokens.flatten(0, 1)
        tokens = torch.cat([tokens, written[:, :-1]], 1)  # each token is predicted from those before it
        mask = F.pad(mask, (0, length - 1), value=1)
        log_prob = chosen_log_probs(self(tokens, mask, cache, length), written, temperature)
        return log_prob.view_as(completions.tokens).masked_fill(~completions.mask, 0)

    def text(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode([token for token in tokens if token not in self.end_tokens])

    def has_ended(self, tokens: Sequence[int], stop: re.Pattern | None) -> bool:
        if tokens[-1] in self.end_tokens:
            return True
        return bool(stop and stop.match(self.text(tokens)))


@torch.no_grad()
def generate(agent: Agent, prompts: Prompts, stops: Sequence, size: int, greedy: bool, args: Args) -> list[Completion]:
    """Our own loop, since `model.generate` applies the model's top-k and penalties, which the loss would not know."""
    cache = agent.read(prompts, size)
    tokens, mask = repeated(prompts, size)
    completions = [Completion() for _ in range(len(tokens))]
    playing = set(range(len(tokens)))
    for _ in range(args.max_new_tokens):
        log_probs = (agent(tokens, mask, cache, 1)[:, 0] / args.temperature).log_softmax(-1)
        require(log_probs.exp().sum().isfinite(), "The model's output is NaN. The last checkpoint stays.", 1)
        token = log_probs.argmax(-1, keepdim=True) if greedy else torch.multinomial(log_probs.exp(), 1)
        tokens = torch.cat([tokens, token], 1)
        mask = F.pad(mask, (0, 1), value=1)
        chosen = token.flatten().tolist()
        chosen_log_prob = log_probs.gather(1, token).flatten().tolist()
        for row in playing:
            completions[row].tokens.append(chosen[row])
            completions[row].log_probs.append(chosen_log_prob[row])
        playing = {row for row in playing if not agent.has_ended(completions[row].tokens, stops[row // size])}
        if not playing:
            break
    for row in playing:
        completions[row].was_cut = True
    return completions


def complete(agent: Agent, prompts: list, stops: list, size: int, greedy: bool, args: Args) -> list[Completion]:
    """`size` completions for each prompt, in order, and at most --sample-batch at a time."""
    completions = []
    for rows, members in batches(len(prompts), size, args.sample_batch or len(prompts) * size):
        count = members.stop - members.start
        completions += generate(agent, pad(prompts[rows], agent), stops[rows], count, greedy, args)
    return completions


# <<< shared: language agent


def group_advantages(reward: Tensor, norm_adv: bool) -> Tensor:
    """The reward is (prompts, group). A tied group gets 0. So does a NaN, which is left out of its group."""
    advantage = reward - reward.nanmean(1, keepdim=True)
    if norm_adv:
        count = reward.isfinite().sum(1, keepdim=True)
        variance = advantage.square().nansum(1, keepdim=True) / (count - 1)
        advantage = advantage / (variance.sqrt() + 1e-4)
    return advantage.nan_to_num()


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
    """The gradient of the whole sample's loss, from `per_pass` completions at a time."""
    advantage = group_advantages(sample.reward, args.norm_adv).to(sample.completions.log_prob)
    counted = sample.completions.mask
    if args.mask_cut:
        counted = counted & ~sample.completions.was_cut[..., None]
    weight = token_weights(counted, args.average, args.max_turns * args.max_new_tokens)
    totals: dict[str, Any] = defaultdict(float)
    for rows, members in batches(len(advantage), args.group_size, per_pass):
        prompts = Prompts(*(column[rows] for column in sample.prompts))
        completions = Completions(*(column[rows, members] for column in sample.completions))
        reference_log_prob = completions.log_prob
        if reference:
            reference_log_prob = reference.log_prob(prompts, completions, args.temperature)
        batch = Batch(completions.log_prob, reference_log_prob, advantage[rows, members], weight[rows, members])
        loss, figures = grpo_loss(agent.log_prob(prompts, completions, args.temperature), batch, args)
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


class Episode:
    """A conversation with one env. Its tokens only ever grow: text that is tokenised again may give other tokens."""

    def __init__(self, env: "TextEnv", chat: "Chat") -> None:
        self.env = env
        self.chat = chat
        self.prompt = chat.encode(chat.render(env.opening))
        self.completion = Completion()  # the replies, and between them the env's messages
        self.is_over = False

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.completion.tokens

    def take_turn(self, agent: Agent, reply: Completion, args: Args) -> None:
        """Appends the reply, and unless the episode is over, the env's answer."""
        self.completion.tokens += reply.tokens
        self.completion.log_probs += reply.log_probs
        self.completion.was_cut |= reply.was_cut
        messages, terminated, truncated = self.env.step(agent.text(reply.tokens))
        if terminated or truncated or self.env.turns == args.max_turns:
            self.end(is_cut=not terminated)
            return
        answer = between_replies(self.chat, self.env.opening, reply.tokens[-1], messages)
        if len(self.tokens) + len(answer) + args.max_new_tokens > agent.max_tokens:
            self.end(is_cut=True)
            return
        self.completion.tokens += answer
        self.completion.log_probs += [math.nan] * len(answer)  # the model did not draw these, so they are masked

    def end(self, is_cut: bool) -> None:
        self.is_over = True
        self.completion.was_cut |= is_cut


def play(agent: Agent, task: "Task", seeds: Sequence[int], greedy: bool, args: Args) -> tuple[Sample, list[dict]]:
    """Returns what was played as tensors, and then each episode as text."""
    size = 1 if greedy else args.group_size
    with task.started(seeds, size) as envs:
        episodes = [Episode(env, task.chat) for env in envs]
        prompts = [episode.prompt for episode in episodes[::size]]
        replies = complete(agent, prompts, [None] * len(prompts), size, greedy, args)
        playing = episodes
        while playing:
            for episode, reply in zip(playing, replies, strict=True):
                episode.take_turn(agent, reply, args)
            playing = [episode for episode in playing if not episode.is_over]
            contexts = [episode.tokens for episode in playing]
            replies = complete(agent, contexts, [None] * len(contexts), 1, greedy, args)
    completions = [episode.completion for episode in episodes]
    records = [episode.env.record(episode.completion) for episode in episodes]
    return to_sample(agent, prompts, completions, records), records


def train(args: Args, options: "Options | None" = None) -> Agent:
    with LanguageRun(args, options or Options()) as run:
        task = run.evaluator.task
        agent = Agent(args).to(run.device)
        speed_up(run, agent.model)
        task.meet(agent)
        reference = frozen_copy(agent) if args.kl_coef else None
        optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, fused=True)
        optimizer.register_load_state_dict_pre_hook(lambda _, state: copy.deepcopy(state))  # to let go of the file
        run.begin(agent=agent, optimizer=optimizer, task=task, origin=Origin(agent, args))

        while not run.finished:
            seeds = task.training_seeds(run.step // args.group_size, args.num_prompts)
            sample, episodes = play(agent, task, seeds, False, args)
            run.step += len(episodes)
            log_groups(run, episodes)
            losses = update(agent, reference, optimizer, sample, run.completions_per_pass, args)
            run.end_iteration(losses)
    return agent


# ==== The algorithm ends here. Next is what it stands on. A marked block is the same in every script that has it ====
# >>> shared: language model
def load_model(args: Args) -> tuple[Any, Any]:
    """The model in float32, with its adapter if it has or gets one, and the tokenizer."""
    with failing("This script needs packages: pip install transformers 'tokenizers<0.24'", ImportError):
        import transformers

    transformers.logging.disable_progress_bar()
    name = os.path.expanduser(args.model)
    require(not Path(name, "checkpoint.pt").exists(), f"{name} is a run. Its model is {name}/model.")
    with failing(f"Cannot load the model {args.model}", Exception):
        if transformers.utils.find_adapter_config_file(name):
            model, base = load_adapter(name, args)
            has_tokenizer = transformers.utils.has_file(name, "tokenizer_config.json")
            name = name if has_tokenizer else base
        else:
            model = load_weights(name)
            if args.lora_rank:
                model = add_adapter(model, args)
        return model, transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def load_weights(name: str) -> Any:
    """No code comes with the download."""
    from transformers import AutoModelForCausalLM

    if os.path.isdir(name):  # an adapter names its base, and may be opened from any folder
        name = os.path.abspath(name)
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, trust_remote_code=False, use_kernels=False)


def import_peft() -> Any:
    with failing("LoRA needs a package: pip install peft", ImportError):
        import peft
    return peft


def add_adapter(model: Any, args: Args) -> Any:
    """Freezes the model, and adds a product of two thin matrices, at first 0, to each linear layer but the last."""
    peft = import_peft()
    config = peft.LoraConfig(r=args.lora_rank, lora_alpha=args.lora_alpha, task_type="CAUSAL_LM")
    config.target_modules = "all-linear"
    if any(name.endswith(".conv1d") for name, _ in model.named_modules()):
        config.exclude_modules = ["out_proj", "x_proj", "dt_proj"]  # Mamba's kernels would pass over an adapter there
    return peft.get_peft_model(model, config)


def load_adapter(name: str, args: Args) -> tuple[Any, str]:
    """The adapter on its base, ready to be trained further, and the name of that base."""
    peft = import_peft()
    config = peft.PeftConfig.from_pretrained(name)
    require(config.peft_type == "LORA", "it is an adapter, but not of LoRA.")
    require(args.lora_rank in (0, config.r), f"it is an adapter of rank {config.r}. Leave out --lora-rank.")
    base = config.base_model_name_or_path
    return peft.PeftModel.from_pretrained(load_weights(base), name, is_trainable=True), base


def save_adapter_alone(agent: Agent) -> None:
    """If it has an adapter, the agent's `state_dict` leaves out what is frozen, and loading leaves that as it is."""
    if not hasattr(agent.model, "peft_config"):
        return
    trained = {name for name, param in agent.named_parameters() if param.requires_grad}
    frozen = agent.state_dict().keys() - trained

    def leave_out(module: nn.Module, state: dict[str, Tensor], *_: Any) -> None:
        for name in frozen:
            del state[name]

    def excuse(module: nn.Module, keys: Any) -> None:
        keys.missing_keys[:] = [name for name in keys.missing_keys if name not in frozen]

    agent.register_state_dict_post_hook(leave_out)
    agent.register_load_state_dict_post_hook(excuse)


def speed_up(run: "Run", model: Any) -> None:
    """A GPU may use TF32. With --bf16, the model computes in bfloat16, but for its head. Weights stay in float32."""
    if run.device.startswith("cuda"):
        torch.set_float32_matmul_precision("high")  # TF32
    if run.args.bf16:
        head = model.get_output_embeddings()
        model.forward = functools.partial(in_bfloat16, model.forward)
        head.forward = functools.partial(in_float32, head.forward)


def in_bfloat16(forward: Callable, input_ids: Tensor, **inputs: Any) -> Any:
    with torch.autocast(input_ids.device.type, torch.bfloat16):
        return forward(input_ids=input_ids, **inputs)


def in_float32(forward: Callable, x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return forward(x.float())


def frozen_copy(agent: Agent) -> Agent:
    """The reference for the KL. Frozen weights are shared. A new adapter adds 0, so this is the model with it off."""
    shared = {id(param): param for param in agent.parameters() if not param.requires_grad}
    return copy.deepcopy(agent, shared).requires_grad_(False)


class Origin:
    """A hash of the weights that a resumed run takes from --model again: the frozen ones, and the KL's reference."""

    def __init__(self, agent: Agent, args: Args) -> None:
        self.model = args.model
        digest = hashlib.sha256()
        for name, param in agent.named_parameters():
            is_reference = args.kl_coef > 0 and "lora_A" not in name  # a new adapter's first matrix is random
            if is_reference or not param.requires_grad:
                digest.update(param.detach().cpu().contiguous().numpy().data)
        self.digest = digest.hexdigest()

    def state_dict(self) -> dict[str, Any]:
        return {"digest": self.digest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A digest of None is not known."""
        problem = f"The weights of {self.model} have changed since this run began. Put them back, or try --init-from."
        require(state["digest"] in (self.digest, None), problem)


@torch.no_grad()
def batches_exactly(agent: Agent) -> bool:
    """Whether padding and a cache leave the model's output as it is. In some, such as RecurrentGemma, they do not."""
    prompts = pad([[3, 4, 5], [5, 2, 3, 4, 1, 6]], agent)
    alone = logits_one_by_one(agent.model, *prompts, 1).log_softmax(-1)
    with contextlib.suppress(AttributeError, TypeError, ValueError, RuntimeError):  # it has no cache of the usual kind
        batched = agent(*prompts, agent.read(prompts, 1), 1).log_softmax(-1)
        if torch.allclose(batched, alone, rtol=1e-3, atol=1e-3, equal_nan=True):
            return True
    warn("padding or a cache would change this model's output. It reads each text whole and alone, which is slow.")
    return False


def logits_one_by_one(model: Any, tokens: Tensor, mask: Tensor, count: int) -> Tensor:
    """`Agent.forward`, with no padding on the left and no cache."""
    logits = []
    for row, is_token in zip(tokens, mask.bool(), strict=True):
        logits.append(model(input_ids=row[None, is_token], use_cache=False).logits[:, -count:])
    return torch.cat(logits)


def chosen_log_probs(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """Flat, one for each token. In chunks, so that the scaled logits and their gradients never exist whole."""
    chunks = zip(logits.flatten(0, 1).split(256), tokens.flatten().split(256), strict=True)
    return -torch.cat([F.cross_entropy(chunk / temperature, chosen, reduction="none") for chunk, chosen in chunks])


def batches(num_prompts: int, group_size: int, limit: int) -> Iterator[tuple[slice, slice]]:
    """Slices of the prompts and of their groups, with at most `limit` completions: whole groups, or a part of one."""
    step = max(1, limit // group_size)
    for row in range(0, num_prompts, step):
        for member in range(0, group_size, limit):
            yield slice(row, row + step), slice(member, min(member + limit, group_size))


def pad(prompts: Sequence[list[int]], agent: Agent) -> Prompts:
    width = max(2, *map(len, prompts))  # `Agent.read` takes all but the last column
    tokens = np.zeros((len(prompts), width), np.int64)
    mask = np.zeros_like(tokens)
    for row, prompt in enumerate(prompts):
        tokens[row, -len(prompt) :] = prompt
        mask[row, -len(prompt) :] = 1
    return Prompts(*all_to_torch([tokens, mask], agent))


def repeated(prompts: Prompts, times: int) -> Prompts:
    return Prompts(prompts.tokens.repeat_interleave(times, 0), prompts.mask.repeat_interleave(times, 0))


def to_sample(agent: Agent, prompts: list[list[int]], completions: list[Completion], episodes: list[dict]) -> Sample:
    """Lists as tensors. A token whose log-probability is NaN is not the model's, and is masked as padding is."""
    length = max(len(completion.tokens) for completion in completions)
    tokens = np.zeros((len(completions), length), np.int64)
    log_prob = np.full(tokens.shape, np.nan)
    for row, completion in enumerate(completions):
        tokens[row, : len(completion.tokens)] = completion.tokens
        log_prob[row, : len(completion.tokens)] = completion.log_probs
    was_cut = np.array([completion.was_cut for completion in completions])
    columns = all_to_torch([tokens, ~np.isnan(log_prob), np.nan_to_num(log_prob), was_cut], agent)
    flat = Completions(columns[0], columns[1].bool(), columns[2], columns[3].bool())
    grouped = Completions(*(column.unflatten(0, (len(prompts), -1)) for column in flat))
    reward = torch.from_numpy(returns_of(episodes)).view(len(prompts), -1)
    return Sample(pad(prompts, agent), grouped, reward)


def returns_of(episodes: Sequence[dict[str, Any]]) -> np.ndarray:
    """With NaN for None."""
    return np.array([episode["return"] for episode in episodes], float)


class Chat:
    """Turns messages into text by the model's chat template. Its calendar stays on the day that the run began."""

    CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")

    def __init__(self, tokenizer: Any, args: Args) -> None:
        self.tokenizer = tokenizer
        self.keywords = args.chat_template_kwargs
        self.dates: dict[str, str] = {}  # by their format

    def date(self, call: re.Match) -> str:
        """What stands in the template in place of a call to the clock."""
        return repr(self.dates.setdefault(call[2], time.strftime(call[2])))

    def render(self, messages: list[dict[str, Any]], keywords: dict[str, Any] | None = None) -> str:
        """Up to where the model writes on. If the last message is the assistant's, it is the start of the reply."""
        keywords = self.keywords | (keywords or {})
        is_begun = messages[-1]["role"] == "assistant"
        ending = {"continue_final_message": is_begun, "add_generation_prompt": not is_begun}
        with failing(f"Cannot put {str(messages)[:80]} into the model's chat template", Exception):
            template = self.tokenizer.get_chat_template(tools=keywords.get("tools"))
            template = self.CLOCK.sub(self.date, template)
            apply = self.tokenizer.apply_chat_template
            return apply(messages, chat_template=template, tokenize=False, **ending, **keywords)

    def encode(self, text: str) -> list[int]:
        """For text that has been through the template, which brings its own special tokens."""
        return self.tokenizer.encode(text, add_special_tokens=False)


def check_messages(place: str, messages: list[Any]) -> None:
    problem = f"{place}: each message needs a `role` (system, user, assistant or tool) and a `content`."
    for message in messages:
        require(isinstance(message, dict) and "content" in message, problem)
        require(message.get("role") in ("system", "user", "assistant", "tool"), problem)
    check_text(place, messages)


def check_text(place: str, value: Any) -> None:
    with failing(f"{place} has half of a character, such as an emoji that was cut in two", UnicodeEncodeError):
        json.dumps(value, ensure_ascii=False, default=str).encode()


def checked_reward(reward: Any, source: str, text: str) -> float:
    """A plain number, or NaN for None, which says that the text cannot be scored."""
    if reward is None:
        return math.nan
    if isinstance(reward, Tensor | np.ndarray | np.generic) and math.prod(reward.shape) == 1:
        reward = reward.item()
    is_number = isinstance(reward, int | float) and math.isfinite(reward)
    require(is_number, f"{source} must be a finite number or None, and is {reward!r} for {text[:80]!r}.", 1)
    return float(reward)


def find_callable(name: Any) -> Callable:
    """What a flag names as my_module:name. From Python, the flag may hold the function or the class itself."""
    if callable(name):
        return name
    require(".py:" not in str(name), f"Write {name} without .py.")
    with failing(f"Cannot import {name}. Write my_module:name", ImportError, AttributeError, ValueError):
        found = import_name(str(name))
    require(callable(found), f"{name} is not a function or a class.")
    return found


# <<< shared: language model
class Calculator:
    """The built-in task: a product that is too hard for a small model, and a tool that works it out.

    A first reply with two numbers and a * between them calls the tool. Any other reply is the answer, and earns 1 if
    its last number is the product. With `works` false, the tool gives no result: that is the control.
    """

    def __init__(self, works: bool = True) -> None:
        self.works = works

    def reset(self, *, seed: int) -> tuple[Any, dict[str, Any]]:
        a, b = np.random.default_rng(seed).integers([100, 10], [1000, 100]).tolist()
        self.product = a * b
        self.has_called = False
        rules = {"role": "system", "content": "Be brief."}
        return [rules, {"role": "user", "content": f"What is {a} * {b}?"}], {}

    def step(self, reply: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        call = re.search(r"(\d{1,9}) *\* *(\d{1,9})", reply)  # it is matched, and never executed
        if call and not self.has_called:
            self.has_called = True
            result = int(call[1]) * int(call[2]) if self.works else "unknown"
            return f"The answer is {result}", 0.0, False, False, {}
        numbers = re.findall(r"\d+", reply.replace(",", ""))
        is_right = numbers[-1:] == [str(self.product)]
        return "", float(is_right), True, False, {}


class TextEnv:
    """One episode of the user's env. It checks what the env returns, and keeps the conversation as text."""

    def __init__(self, env: Any, seed: int) -> None:
        self.env = env
        self.seed = seed
        started = env.reset(seed=seed)
        require(isinstance(started, tuple) and len(started) == 2, "The env's reset must return a message and an info.")
        self.opening = as_messages(started[0])
        self.messages = list(self.opening)
        self.rewards: list[float] = []
        self.info: dict[str, Any] = {}

    @property
    def turns(self) -> int:
        return len(self.rewards)

    def step(self, reply: str) -> tuple[list[dict[str, Any]], bool, bool]:
        """The env's messages, and whether it terminated or was truncated. A last message is not read."""
        outcome = self.env.step(reply)
        is_whole = isinstance(outcome, tuple) and len(outcome) == 5 and isinstance(outcome[4], dict)
        require(is_whole, "The env's step must return a message, a reward, terminated, truncated and an info.", 1)
        message, reward, terminated, truncated, self.info = outcome
        self.rewards.append(checked_reward(reward, "The env's reward", reply))
        messages = [] if terminated or truncated else as_messages(message)
        self.messages += [{"role": "assistant", "content": reply}, *messages]
        return messages, bool(terminated), bool(truncated)

    def record(self, completion: Completion) -> dict[str, Any]:
        """The episode for the logs, with the numbers of its last info. One reward of None leaves it unscored."""
        record: dict[str, Any] = {str(key): value for key, value in self.info.items() if np.isscalar(value)}
        total = sum(self.rewards)
        record["return"] = None if math.isnan(total) else total
        record["length"] = np.isfinite(completion.log_probs).sum()
        record |= {"was_cut": completion.was_cut, "turns": self.turns, "seed": self.seed, "messages": self.messages}
        return to_json(record)


def as_messages(given: Any) -> list[dict[str, Any]]:
    """An env's message is the user's text, one chat message, or a list of them. The env may change its own later."""
    if isinstance(given, str):
        given = {"role": "user", "content": given}
    messages = copy.deepcopy(given if isinstance(given, list) else [given])
    place = f"The env's message {given!a:.80}"
    check_messages(place, messages)
    require(messages and messages[-1]["role"] != "assistant", f"{place} must end with the user's turn, or a tool's.")
    return messages


def between_replies(chat: Chat, opening: list[dict], last_token: int, messages: list[dict]) -> list[int]:
    """The tokens that close a reply, show the messages and open the next. A stand-in takes the reply's place."""
    stand_in = "THE-REPLY-OF-THE-MODEL"
    text = chat.render([*opening, {"role": "assistant", "content": stand_in}, *messages])
    require(stand_in in text, "The model's chat template leaves out earlier replies.")
    text = text.partition(stand_in)[2]
    tokens = chat.encode(text.lstrip())
    is_closed = tokens[:1] == [last_token] and last_token in chat.tokenizer.added_tokens_decoder
    return tokens[1:] if is_closed else chat.encode(text)


class Task:
    """Makes the envs. An episode follows from its seed. Seeds below a million are held out, and the same in any run."""

    HELD_OUT = 1_000_000

    def __init__(self, args: Args) -> None:
        self.args = args
        self.maker = Calculator if args.env_id == "calculator" else find_callable(args.env_id)
        self.keywords = from_json(args.env_kwargs)
        with failing(f"--env-kwargs do not fit {name_of(args.env_id)}", TypeError):
            inspect.signature(self.maker).bind(**self.keywords)

    def meet(self, agent: Agent) -> None:
        """Takes the model's chat template, and tries a group's start on it before anything is written."""
        self.chat = Chat(agent.tokenizer, self.args)
        self.room = agent.max_tokens - self.args.max_new_tokens
        with self.started([self.HELD_OUT], 2):
            pass

    @contextlib.contextmanager
    def started(self, seeds: Sequence[int], size: int) -> Iterator[list[TextEnv]]:
        """`size` new envs for each seed, inside a `with` block. So a checkpoint needs no env's state."""
        with contextlib.ExitStack() as closing:
            envs = []
            for seed in seeds:
                group = [TextEnv(self.make(closing), seed) for _ in range(size)]
                self.check_start(group)
                envs += group
            yield envs

    def make(self, closing: contextlib.ExitStack) -> Any:
        env = self.maker(**copy.deepcopy(self.keywords))
        require(hasattr(env, "reset") and hasattr(env, "step"), "--env-id must give an env, with `reset` and `step`.")
        if hasattr(env, "close"):
            closing.callback(env.close)
        return env

    def check_start(self, group: list[TextEnv]) -> None:
        opening = group[0].opening
        is_same = all(env.opening == opening for env in group)
        require(is_same, "The env's first message must follow from reset's seed alone: a group shares its start.")
        length = len(self.chat.encode(self.chat.render(opening)))
        require(length <= self.room, f"A first message has {length} tokens, and --max-new-tokens leaves {self.room}.")

    def training_seeds(self, start: int, count: int) -> list[int]:
        draws = [stream_seed(self.args.seed, "start", place) for place in range(start, start + count)]
        return [self.HELD_OUT + draw % (2**31 - self.HELD_OUT) for draw in draws]

    def state_dict(self) -> dict[str, Any]:
        return {"dates": self.chat.dates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.chat.dates = state["dates"]


class Evaluator:
    """Plays the held-out episodes greedily. Called, it gives each one's figures."""

    def __init__(self, run: "LanguageRun") -> None:
        self.run = run
        self.task = Task(run.args)

    def describe(self) -> str:
        return f"with at most {self.run.args.max_turns:,} turns in an episode"

    def __call__(self, agent: Agent, seed: int) -> list[dict[str, Any]]:
        args = self.run.args
        seeds = range(self.run.options.eval_episodes)
        size = args.num_prompts * args.group_size
        episodes = []
        for start in range(0, len(seeds), size):
            _, played = play(agent, self.task, seeds[start : start + size], True, args)
            episodes += played
        self.run.log("eval/turns", np.mean([episode["turns"] for episode in episodes]))
        return evaluated(self.run, episodes)


# ==== The run: options, logs, evaluation, checkpoints and the command line. Nothing here learns ====
ALGORITHM = "grpo_multiturn"
EVAL_EVERY = 640
CHECKPOINT_EVERY = 100_000
ASYNC_ENVS = False
GPU_HIDDEN_SIZE = 0  # --device auto takes a GPU for any model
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
# >>> shared: language run
@dataclass
class Options(Options):  # type: ignore[no-redef]
    """How the run is carried out and watched. These may change when a run is resumed."""

    # For --help, tyro reads only the comments of the first class of this name.
    eval_episodes: Annotated[int, 0, 1_000_000] = field(
        default=200, metadata={"help": "held-out episodes in each evaluation, at most; 0: none"}
    )
    prompts_per_pass: Annotated[float, 0, 16_384] = field(
        default=4.0, metadata={"help": "fewer need less memory, and learn the same; 0.5: half a group"}
    )


class NothingScored(Exception):
    """The reward was None for every episode of an evaluation."""


class LanguageRun(Run):
    """An update takes seconds, so each is logged. The untrained model is evaluated, and the trained one saved."""

    options: Any

    def __init__(self, args: Args, options: Options) -> None:
        check_language_flags(args, options)
        super().__init__(args, options)
        self.model_folder = self.folder.path / "model"
        require(not self.model_folder.is_symlink(), f"{self.model_folder} is a link. Saving would replace its target.")
        self.completions_per_pass = max(1, round(self.options.prompts_per_pass * args.group_size))

    def begin(self, **parts: Any) -> None:
        super().begin(**parts)
        if self.finished and not weight_files(self.model_folder):
            save_model(self.agent, self.model_folder)
        is_untried = self.step == 0 and self.last_return == -math.inf
        if is_untried and self.options.eval_episodes:
            self.evaluate()
            self.logs.write(self.step)
            self.checkpoint()

    def evaluate(self) -> None:
        try:
            super().evaluate()
        except NothingScored:
            warn("no episode of an evaluation could be scored, so it has no return.")

    def log_episodes(self, group: str, infos: Sequence[dict[str, Any]], keys: list[str]) -> None:
        """Cuts are common here, so their share is logged even when it is 0."""
        super().log_episodes(group, infos, ["return", "cut"])

    def end_iteration(self, losses: dict[str, Any]) -> None:
        for name in sorted(losses):
            self.require_finite(f"losses/{name}", float(losses[name]))
            self.log(f"losses/{name}", losses[name])
        self.logs.write(self.step)
        super().end_iteration({})

    def checkpoint(self) -> None:
        for path in weight_files(self.model_folder):  # earlier ones must not pass for this checkpoint's
            with failing(f"Cannot remove {path}", OSError, status=1):
                path.unlink()
        if self.finished:  # first, so that a finished run cannot lack it
            save_model(self.agent, self.model_folder)
        super().checkpoint()
        if self.stop.number and not self.finished:  # last, as a job that is being stopped has little time
            save_model(self.agent, self.model_folder)


def check_language_flags(args: Args, options: Options) -> None:
    """From Python, a path may be a Path, and becomes text here."""
    for name in ("async_envs", "eval_max_steps", "compile"):
        require(not getattr(options, name), f"{flag(name)} does not apply to {ALGORITHM}.py.")
    if args.init_from:
        require(not weight_files(Path(args.init_from).expanduser()), "Give a model or an adapter as --model.")
    require(args.lora_alpha > 0, "--lora-alpha must be above 0.")
    for spec in fields(args):
        if isinstance(getattr(args, spec.name), Path):
            setattr(args, spec.name, str(getattr(args, spec.name)))


def weight_files(folder: Path) -> list[Path]:
    """Those that `save_model` writes. Any other file there may be the user's."""
    name = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
    return [path for path in folder.glob("*") if name.fullmatch(path.name)]


def save_model(agent: Agent, folder: Path) -> None:
    """As `from_pretrained` reads it: that of transformers, or for an adapter that of peft."""
    draft = folder.with_name(".model.tmp")
    weights = {name.removeprefix("model."): weight for name, weight in agent.state_dict().items()}
    with failing(f"Cannot write {folder}", Exception, status=1):
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        agent.model.save_pretrained(draft, state_dict=portable(weights), save_embedding_layers=False)
        agent.tokenizer.save_pretrained(draft)
        (draft / "README.md").unlink(missing_ok=True)  # peft's empty model card must not replace the user's
        shutil.copytree(draft, folder, copy_function=os.replace, dirs_exist_ok=True)
        shutil.rmtree(draft)


def log_groups(run: Run, episodes: Sequence[dict[str, Any]]) -> None:
    """The curves of an update's episodes, and its first group as text."""
    returns = np.ma.masked_invalid(returns_of(episodes)).reshape(-1, run.args.group_size)
    is_tied = returns.ptp(axis=1).filled(0) == 0
    was_cut = [episode["was_cut"] for episode in episodes]
    if returns.count():
        run.log("charts/episodic_return", returns.mean())
    run.log("charts/episodic_length", np.mean([episode["length"] for episode in episodes]))
    run.log("charts/cut", np.mean(was_cut))
    run.log("charts/tied_groups", np.mean(is_tied))
    for key, mean in run.logs.summarize(episodes, []).items():
        run.log(f"charts/{key}", mean)
    log_unscored(run, "charts/unscored", episodes)
    show(run, "samples/training", episodes[: run.args.group_size])
    if len({episode["return"] for episode in episodes}) == 1:
        warn(f"every completion of an update got {episodes[0]['return']}, so it taught nothing. Check the samples.")
    if all(was_cut):
        warn("every completion of an update was cut. Check the samples, and raise --max-new-tokens if they need it.")


def log_unscored(run: Run, tag: str, episodes: Sequence[dict[str, Any]]) -> None:
    """The share of the episodes whose reward was None, if there are any."""
    share = np.isnan(returns_of(episodes)).mean()
    if share:
        run.log(tag, share)


def evaluated(run: Run, episodes: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keeps an evaluation's episodes as text, and returns those that were scored, as `Run.evaluate` takes them."""
    keep_samples(run, episodes)
    log_unscored(run, "eval/unscored", episodes)
    scored = [episode for episode in episodes if episode["return"] is not None]
    if not scored:
        raise NothingScored
    return [episode | {"cut": episode["was_cut"]} for episode in scored]


def keep_samples(run: Run, episodes: Sequence[dict[str, Any]]) -> None:
    show(run, "samples/held_out", episodes[:16])
    folder = run.folder.path / "samples"
    folder.mkdir(exist_ok=True)
    write_text(folder / f"{run.step}.jsonl", as_lines(episodes))


def show(run: Run, tag: str, episodes: Sequence[dict[str, Any]]) -> None:
    """In TensorBoard, which would take text that is not indented for Markdown."""
    run.logs.board.add_text(tag, textwrap.indent(as_lines(episodes), "    "), run.step)


def as_lines(episodes: Sequence[dict[str, Any]]) -> str:
    return "".join(json.dumps(episode, default=str) + "\n" for episode in episodes)


# <<< shared: language run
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
