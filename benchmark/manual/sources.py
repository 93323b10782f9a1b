"""The page that is made from a script: its diff from the script that is read before it."""

import ast
import difflib
import re

from ..core.scripts import DIVIDER

FRONT_MATTER = "---\nsearch:\n  exclude: true\nhide:\n  - toc\n---\n"


def neighbours(course: str) -> dict[str, str]:
    """From the course's tables: which script each is read against."""
    return dict(re.findall(r"^\| \[`(\w+)\.py`\][^|]*\| `(\w+)\.py` \|", course, re.M))


def algorithm_lines(source: str) -> list[str]:
    """Down to the divider, without the header and the imports."""
    lines = DIVIDER.split(source)[0].rstrip().splitlines()
    docstring, *body = ast.parse(source).body
    imports = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
    return lines[docstring.lineno - 1 : docstring.end_lineno] + lines[imports[-1].end_lineno :]


def diff_page(name: str, source: str, neighbour: str, neighbours_source: str) -> str:
    lines = difflib.unified_diff(
        algorithm_lines(neighbours_source), algorithm_lines(source), f"{neighbour}.py", f"{name}.py", lineterm=""
    )
    before, after = (f"[`{script}.py`](../algorithms/{script}.md)" for script in (neighbour, name))
    intro = f"What turns the algorithm of {before} into that of {after}."
    return f"{FRONT_MATTER}# From {neighbour}.py to {name}.py\n\n{intro}\n\n````diff\n" + "\n".join(lines) + "\n````\n"


def diff_button(name: str, neighbour: str) -> str:
    return f"[The diff from {neighbour}.py](../diffs/{name}.md){{ .md-button }}"
