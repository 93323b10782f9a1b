"""Copy the shared blocks of one script to the other scripts in its folder that have them.

plainrl dev blocks algos/sac.py
"""

import re
import sys
from pathlib import Path

from .console import say

BLOCK = re.compile(r"^# >>> shared: (?P<name>[^\n]+)\n(?:(?!^# >>> ).)*?^# <<< shared: (?P=name)\n", re.M | re.S)


def read_blocks(path: Path) -> dict[str, str]:
    """Each block's text, markers included, by name."""
    text = path.read_text(encoding="utf-8")
    blocks = {match["name"]: match[0] for match in BLOCK.finditer(text)}
    if len(re.findall(r"^# (>>>|<<<) shared", text, re.M)) != 2 * len(blocks):
        raise ValueError(f"{path} has a block marker without its partner, or a block twice.")
    return blocks


def copy_blocks(source: Path) -> list[Path]:
    """Returns the files that changed. Nothing is written if any file's markers are broken."""
    blocks = read_blocks(source)
    others = {path: read_blocks(path) for path in sorted(source.parent.glob("*.py"))}
    stale = []
    for path, own in others.items():
        if any(blocks[name] != own[name] for name in blocks.keys() & own.keys()):
            stale.append(path)
    for path in stale:
        text = BLOCK.sub(lambda match: blocks.get(match["name"], match[0]), path.read_text(encoding="utf-8"))
        path.write_text(text, encoding="utf-8", newline="\n")
    return stale


def main(script: Path, /) -> None:
    """Copy the shared blocks of the script that you edited to the others in its folder."""
    try:
        changed = copy_blocks(script.expanduser())
    except (OSError, ValueError) as error:
        say(str(error), sys.stderr)
        sys.exit(2)
    say("\n".join(f"updated {path}" for path in changed) or "All blocks agree already.")
