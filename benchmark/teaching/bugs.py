"""Copies of a script with one mistake each. None crashes, and each shows in the logged curves.

This file holds the answers to the course's "find the bug" exercises.
"""

from pathlib import Path

# For each script, in their numbers' order: the right text, and the wrong one.
BUGS = {
    "ppo_discrete": [
        ("target = batch.value + batch.advantage", "target = batch.advantage"),
        ("agent.policy.sample(output)", "agent.policy.mode(output)"),
    ],
    "dqn": [
        ("if step % args.target_network_frequency == 0:", "if step == args.target_network_frequency:"),
        ("next_obs, reward, terminated, _ = envs.step(", "next_obs, reward, _, terminated = envs.step("),
    ],
    "sac": [("alpha * (entropy - target_entropy)", "alpha * (target_entropy - entropy)")],
}
NOTE = '\nOne line of the algorithm has been changed for the worse. Find it from the curves.\n"""\n'


def bug_edition(path: Path, number: int) -> str:
    bugs = BUGS.get(path.stem, [])
    if not 1 <= number <= len(bugs):
        choices = "; ".join(f"{name} {', '.join(map(str, range(1, len(own) + 1)))}" for name, own in BUGS.items())
        raise ValueError(f"{path.stem} has no bug {number}. There are: {choices}")
    right, wrong = bugs[number - 1]
    source = path.read_text(encoding="utf-8")
    if source.count(right) != 1:
        raise ValueError(f"{path} has been edited where bug {number} goes")
    return source.replace(right, wrong).replace('"""\n\nimport', f"{NOTE}\nimport", 1)
