"""Printing that cannot end a tool: its terminal may close, or its pipe break, while there is work to save."""

import io
import os
import sys
from typing import TextIO


def prepare_streams() -> None:
    """Call once, where a command starts."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal may lack a label's letters
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # it was closed before Python started
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115  (open until the exit)


def say(text: str, stream: TextIO | None = None) -> None:
    """Prints a line. Once the reader has gone, this and all later output to the stream is dropped."""
    stream = stream or sys.stdout
    try:
        print(text, file=stream, flush=True)
    except OSError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())  # or Python's last flush would change the exit status
