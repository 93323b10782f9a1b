"""A checkpoint keeps its wrappers' attributes as pickles, which resuming loads. A stranger's could call anything."""

import io
import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..core.checkpoints import read_checkpoint
from ..core.trust import Untrusted

PLAIN_DATA = re.compile(
    r"builtins\.(set|frozenset|slice|range|complex|bytearray)|collections\.(deque|OrderedDict|Counter)"
    r"|numpy\.(ndarray|dtype|_core\.multiarray\.(_reconstruct|scalar)|_core\.numeric\._frombuffer)"
    r"|numpy\.random\.(_pickle\.__(bit_)?generator_ctor|_pcg64\.PCG64)"
    r"|numpy\.random\.bit_generator\.(SeedSequence|__pyx_unpickle_SeedSequence)"
    r"|gymnasium\.wrappers\.utils\.RunningMeanStd"
)


class NotPlain(Exception):
    """Holds the name of a class or a function."""


class PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if "." in name or not PLAIN_DATA.fullmatch(f"{module}.{name}"):
            raise NotPlain(f"{module}.{name}")
        return super().find_class(module, name)


def carried_pickles(state: Any, is_carried: bool = False) -> Iterator[Any]:
    if isinstance(state, dict):
        for key, value in state.items():
            yield from carried_pickles(value, is_carried or key == "carried")
    elif isinstance(state, list | tuple | set):
        for value in state:
            yield from carried_pickles(value, is_carried)
    elif is_carried:
        yield state


def pickled_code(checkpoint: Path) -> str | None:
    """The first thing that the pickles name, other than arrays, containers and NumPy's generators."""
    try:
        saved = read_checkpoint(checkpoint, mapped=True)
    except ValueError:  # the script will say that it is damaged
        return None
    try:
        for blob in carried_pickles(saved):
            PlainUnpickler(io.BytesIO(blob)).load()
    except NotPlain as name:
        return str(name)
    except Exception:
        return "something that cannot be read"
    return None


def require_plain_checkpoint(folder: Path) -> None:
    if name := pickled_code(folder / "checkpoint.pt"):
        raise Untrusted(folder, f"resuming would unpickle {name!r} from its checkpoint.pt")
