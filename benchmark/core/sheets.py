"""Read a CSV file as a spreadsheet or an editor may have saved it.

The header is found by its names, which settles the separator and the order of the columns.
"""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

SEPARATORS = ",;\t|"
HEADER_WITHIN = 50  # lines; those above the header are a title
MAX_CELL = 100_000_000  # characters; a run's details may hold an array


@dataclass
class Header:
    line: int  # counted from 1; 0 if the file has none
    separator: str
    names: list[str]


@dataclass
class Sheet:
    """The rows below a header. A ValueError's message follows the file's name, as in "x.csv has ..."."""

    header: Header
    lines: list[int]  # where each row is in the file
    rows: list[list[str]]

    def texts(self, column: str) -> list[str]:
        index = self.header.names.index(column)
        return [row[index].strip() for row in self.rows]

    def numbers(self, *columns: str) -> np.ndarray:
        """(rows, columns). The file may have decimal points or decimal commas."""
        cells = [text for column in columns for text in self.texts(column)]
        values = None
        if self.header.separator == ",":
            with contextlib.suppress(ValueError):
                values = np.array(cells, float)  # as PlainRL writes them
        if values is None:
            values = np.array(self.only_reading(cells))
        return values.reshape(len(columns), -1).T

    def only_reading(self, cells: list[str]) -> list[float | None]:
        """The decimal mark is the one under which every cell is a number. If both would do, they must agree."""
        with_points = [read_number(text, decimal=".", thousands=",") for text in cells]
        with_commas = [read_number(text, decimal=",", thousands=".") for text in cells]
        best = min(with_points, with_commas, key=lambda values: values.count(None))
        if None in best:
            index = best.index(None)
            raise self.damaged(index, f"it needs a number such as -1200.5, not {cells[index][:40]!r}")
        if None not in with_points and None not in with_commas:
            for index, (one, other) in enumerate(zip(with_points, with_commas, strict=True)):
                if str(one) != str(other):  # NaN is not equal to itself
                    remedy = "save the file with commas between cells and no thousands separators"
                    raise self.damaged(index, f"{cells[index]!r} could mean {one} or {other}; {remedy}")
        return best

    def damaged(self, cell: int, cause: str) -> ValueError:
        """Cells are counted down one column after another."""
        return ValueError(f"has a damaged line {self.lines[cell % len(self.lines)]}: {cause}")


def read_number(text: str, decimal: str, thousands: str) -> float | None:
    whole, mark, fraction = text.replace("\N{MINUS SIGN}", "-").partition(decimal)
    if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}([{thousands}\s]\d{{3}})+", whole):
        whole = re.sub(rf"[{thousands}\s]", "", whole)
    if thousands in whole:
        return None
    try:
        return float(f"{whole}.{fraction}" if mark else whole)
    except ValueError:
        return None


def read_sheet(data: bytes, columns: Sequence[str], containing: str = "", header_optional: bool = False) -> Sheet:
    """The rows that have any text. With `containing`, no other lines are parsed, which saves most of the time.

    With `header_optional`, a file that has no header is read as `columns` with commas between them.
    """
    csv.field_size_limit(MAX_CELL)
    lines = data.splitlines(keepends=True)
    try:
        header = find_header(lines, columns, header_optional)
        needle = containing.encode()
        numbers = [n for n, line in enumerate(lines, 1) if needle in line and n > header.line]
        sheet = Sheet(header, [], [])
        for number, row in parse_rows(lines, numbers, header):
            sheet.lines.append(number)
            sheet.rows.append(row)
    except UnicodeError:
        raise ValueError("is not UTF-8 text; save it as CSV in UTF-8") from None
    except csv.Error as error:
        raise ValueError(f"is not CSV: {error}") from None
    return sheet


def column_names(cells: list[str]) -> list[str]:
    names = [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]
    while names and not names[-1]:  # a separator at the end of the line
        names.pop()
    return names


def find_header(lines: list[bytes], columns: Sequence[str], optional: bool) -> Header:
    fewest_missing = list(columns)
    for (number, line), separator in itertools.product(enumerate(lines[:HEADER_WITHIN], 1), SEPARATORS):
        cells = next(csv.reader([line.decode("utf-8-sig")], delimiter=separator, skipinitialspace=True), [])
        names = column_names(cells)
        missing = [name for name in columns if name not in names]
        if not missing:
            if repeated := [name for name in columns if names.count(name) > 1]:
                raise ValueError(f"has two columns named {repeated[0]!r}")
            return Header(number, separator, names)
        fewest_missing = min(fewest_missing, missing, key=len)
    if optional and len(fewest_missing) == len(columns):
        return Header(0, ",", list(columns))
    raise ValueError(f"has no column {fewest_missing[0]!r}; it needs a header with {','.join(columns)}")


def parse_rows(lines: list[bytes], numbers: list[int], header: Header) -> Iterator[tuple[int, list[str]]]:
    """Each row with its line's number, and with as many cells as the header has."""
    texts = (lines[number - 1].decode() for number in numbers)
    reader = csv.reader(texts, delimiter=header.separator, skipinitialspace=True)
    width = len(header.names)
    for row in reader:
        number = numbers[reader.line_num - 1]
        if not "".join(row).strip():
            continue
        if len(row) != width:
            if "".join(row[width:]).strip():
                raise ValueError(f"has a damaged line {number}: it has more cells than the header")
            row = (row + [""] * width)[:width]
        if row[0].strip().lower() == header.names[0] and column_names(row) == header.names:
            continue  # files that were joined repeat the header
        yield number, row
