"""Score runs of sac_her.py beside Stable-Baselines3's SAC with its HerReplayBuffer.

The peer is trained with each run's seed, budget and settings. Both play the episodes of the run's last evaluation.
"""

import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ..core.scripts import find_script, load_script


def train_peer(env: Any, args: Any) -> Any:
    from stable_baselines3 import SAC, HerReplayBuffer

    peer = SAC(
        "MultiInputPolicy",
        env,
        replay_buffer_class=HerReplayBuffer,
        replay_buffer_kwargs={"n_sampled_goal": args.n_sampled_goal, "goal_selection_strategy": "future"},
        learning_rate=args.q_lr,
        buffer_size=min(args.buffer_size, args.total_timesteps),
        learning_starts=args.learning_starts,
        batch_size=args.batch_size,
        tau=args.tau,
        gamma=args.gamma,
        train_freq=args.train_frequency,
        ent_coef=f"auto_{args.alpha}" if args.autotune else args.alpha,
        policy_kwargs={"net_arch": [args.hidden_size] * 2},
        seed=args.seed,
        device="cpu",
    )
    return peer.learn(args.total_timesteps)


def compare(script: Any, folder: Path) -> dict[str, dict[str, float]]:
    """For each contestant, the mean return and the means of the logged keys of info."""
    config = script.read_config(folder)
    script.require(config, f"{folder} is not a run of sac_her.py.")
    args = config["args"]
    options = config["options"]
    saved = script.load(folder / "checkpoint.pt")
    seed = script.stream_seed(args.seed, "eval", saved["step"])

    def score(agent: Any, env: Any) -> dict[str, float]:
        return script.Evaluator(env, options, script.InfoReader(options.log_info)).measure(agent, seed)

    env = script.make_env(args)
    ours = script.Agent(env, args)
    ours.load_state_dict(saved["agent"])
    peer = train_peer(script.gym_make(args), args)
    player = SimpleNamespace(act=lambda obs: peer.predict(obs, deterministic=True)[0])
    return {"sac_her": score(ours, env), "Stable-Baselines3": score(player, script.gym_make(args))}


def main(folders: list[Path], /) -> None:
    script = load_script(find_script("sac_her"))
    torch.set_num_threads(1)
    for folder in folders:
        try:
            scores = compare(script, folder)
        except script.RunError as error:
            print(error, file=sys.stderr)
            sys.exit(2)
        for name, figures in scores.items():
            print(f"{folder}: {name}:", ", ".join(f"{key} {value:.3g}" for key, value in figures.items()), flush=True)
