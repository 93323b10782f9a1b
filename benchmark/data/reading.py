"""From a file to a Log: an array for each role, with a row for each step, and nothing in them but finite numbers."""

import contextlib
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .columns import SEVERAL, LogError, Wanted, by_number, choose
from .csv_files import read_csv

TRUTH = {"true": "1", "yes": "1", "false": "0", "no": "0"}


@dataclass
class Source:
    """An open file."""

    columns: Any  # gives a name's values
    names: list[str]
    row_numbers: np.ndarray | None = None  # a CSV file's, as in a spreadsheet; other files count from 0
    decimal: str = "."

    def place(self, index: int) -> str:
        return f"index {index}" if self.row_numbers is None else f"row {self.row_numbers[index]}"


@dataclass
class Log:
    source: Source
    names: dict[str, list[str]]  # by role
    arrays: dict[str, np.ndarray] = field(default_factory=dict)  # by role
    choices: list[str] = field(default_factory=list)  # the actions' names, if they were words

    def __len__(self) -> int:
        return len(self.arrays["rewards"])


@contextlib.contextmanager
def open_source(path: Path, wanted: Wanted, decimal: str | None) -> Iterator[Source]:
    suffix = path.suffix.lower()
    if suffix == ".npz":
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:  # it never unpickles
            yield Source(arrays, list(arrays))
    elif suffix in (".h5", ".hdf5"):
        import h5py

        with h5py.File(path) as group:
            names: list[str] = []
            group.visit(names.append)
            yield Source(group, [name for name in names if isinstance(group[name], h5py.Dataset)])
    elif suffix == ".parquet":
        table = pd.read_parquet(path).rename(columns=str)
        table = table.reset_index(drop=not any(table.index.names))  # the episode and the step may be its index
        yield Source(table, list(table))
    elif suffix in (".csv", ".tsv", ".txt"):
        table, names, decimal = read_csv(path, wanted, decimal)
        yield Source(table, names, table.index.to_numpy(), decimal)
    else:
        raise LogError(f"A log's name must end in .npz, .h5, .hdf5, .csv, .tsv, .txt or .parquet, unlike {path.name}.")


def read_log(path: Path, wanted: Wanted, decimal: str | None = None) -> Log:
    try:
        with open_source(path, wanted, decimal) as source:
            log = Log(source, choose(wanted, source.names))
            columns = {name: read_column(source, name) for names in log.names.values() for name in names}
    except ImportError as error:
        raise LogError("Reading Parquet needs a package: pip install pyarrow") from error
    except (OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise LogError(f"Cannot read {path}: {error}") from error
    source.columns = None
    require_equal_lengths(columns)
    for role, names in log.names.items():
        parts = [convert(log, role, name, columns[name]) for name in names]
        log.arrays[role] = parts[0] if len(parts) == 1 else np.hstack([part.reshape(len(part), -1) for part in parts])
    return log


def read_column(source: Source, name: str) -> np.ndarray:
    try:
        values = np.atleast_1d(source.columns[name])
    except ValueError as error:
        raise LogError(f"Cannot read {name!r}: {error}. It must be one array, with a row for each step.") from error
    if values.dtype != object or not len(values) or not isinstance(values[0], np.ndarray):
        return values
    for index, cell in enumerate(values):  # each cell of this Parquet column is a list
        if np.shape(cell) != values[0].shape:
            raise LogError(f"{name!r} has {np.size(cell)} numbers at index {index}, and {values[0].size} at index 0.")
    return np.stack(list(values))


def require_equal_lengths(columns: dict[str, np.ndarray]) -> None:
    lengths = {name: len(values) for name, values in columns.items()}
    if len(set(lengths.values())) > 1:
        listing = ", ".join(f"{name} {length:,}" for name, length in lengths.items())
        raise LogError(f"Each array needs one row for each step, but their lengths are: {listing}.")
    if not any(lengths.values()):
        raise LogError("The log has no rows.")


def convert(log: Log, role: str, name: str, values: np.ndarray) -> np.ndarray:
    def require(is_fine: Any, need: str) -> None:
        if not np.all(is_fine):
            first = np.unravel_index(np.argmin(is_fine), np.shape(is_fine))
            shown = "empty or NaN" if pd.isna(values[first]) else repr(str(values[first])[:40])
            raise LogError(f"At {log.source.place(int(first[0]))}, {name!r} is {shown}. It must be {need}.")

    if values.size == len(values):
        values = values.reshape(len(values))
    elif role not in SEVERAL or not values.size:
        raise LogError(f"{name!r} has the shape {values.shape}. It needs a row for each step, episode after episode.")
    if role == "episode" or (role == "actions" and len(log.names[role]) == 1 and are_words(values)):
        require(pd.notna(values), "a number or a word")
        numbers, words = number_the_words(values, ignore_case=role == "actions")
        log.choices = words if role == "actions" else log.choices
        return numbers
    numbers = to_numbers(values, log.source.decimal)
    if role in ("terminals", "timeouts"):
        require((numbers == 0) | (numbers == 1), "1, 0, true or false")
        return numbers.astype(bool)
    if role in SEVERAL and (numbers.dtype != np.uint8 or numbers.ndim < 3):  # an image stays small
        with np.errstate(over="ignore"):
            numbers = numbers.astype(np.float32, copy=False)
    require(np.isfinite(numbers), f"a finite number, such as -1200{log.source.decimal}5")
    return numbers


def are_words(values: np.ndarray) -> bool:
    """One word among numbers is a damaged cell, and not a choice."""
    if values.ndim > 1 or values.dtype.kind not in "OU":
        return False
    cells = {str(cell).strip().lower() for cell in pd.unique(values) if pd.notna(cell)}
    return bool(cells - TRUTH.keys()) and not any(re.match(r"\W*\d", cell) for cell in cells)


def number_the_words(values: np.ndarray, ignore_case: bool) -> tuple[np.ndarray, list[str]]:
    """Each value's place among the sorted words, and those words."""
    codes, cells = pd.factorize(values)
    words = [unicodedata.normalize("NFKC", str(cell)).strip() for cell in cells]
    if ignore_case:
        words = [word.lower() for word in words]
    ordered = sorted(sorted(set(words)), key=by_number)
    return pd.Index(ordered).get_indexer(words)[codes], ordered


def to_numbers(values: np.ndarray, decimal: str) -> np.ndarray:
    """NaN stands for whatever is not a number."""
    if values.dtype.kind in "biuf":
        return values
    if values.dtype.kind in "mM":  # times, in seconds
        return (values - values[0]) / np.timedelta64(1, "s")
    numbers = (read_number(cell, decimal) for cell in values.flat)
    return np.fromiter(numbers, float, values.size).reshape(values.shape)


def read_number(cell: Any, decimal: str) -> float:
    if isinstance(cell, str):
        text = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
        whole, mark, fraction = TRUTH.get(text, text).partition(decimal)
        if re.fullmatch(r"[+-]?[1-9]\d{0,2}([\s.,']\d{3})+", whole):
            whole = re.sub(r"[\s.,']", "", whole)
        cell = None if "." in whole or "_" in text else f"{whole}{'.' * len(mark)}{fraction}"
    try:
        return float(cell)
    except (TypeError, ValueError):
        return np.nan
