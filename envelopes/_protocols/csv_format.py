"""CSV's syntax: text as rows of cells, cells as values, and outputs as text. `csv_reader` says what the rows mean.

Text is read a block at a time, so memory does not grow with a file. The `csv` module is not used, because its bound on
a cell's length can be lifted only for the whole process, which is the handler's too. Instead each quoted cell is
lifted out of its block and leaves a NUL, which no CSV may hold. What remains can be cut with `str.split`.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, repeat
from typing import Any, Literal, NamedTuple, TextIO

import numpy as np

from envelopes._protocols.json_tensors import describe_shapes, row_count
from envelopes._tensors.datatypes import DTYPES, EXACT_FLOATS, FLOATS, Array, Misfit, bytes_array, convert
from envelopes._tensors.errors import LimitError, NotAcceptable, RequestError, quote
from envelopes._tensors.json_reader import exact_number, read_numbers
from envelopes._tensors.json_writer import writable, write_json
from envelopes._tensors.tensor import Tensor
from envelopes._tensors.values import to_array

SEPARATORS = ",;\t|"
# What `pandas.read_csv` takes for missing, even among texts.
MISSING_TO_PANDAS = frozenset(
    {"", "NA", "N/A", "n/a", "#N/A", "#N/A N/A", "#NA", "<NA>", "null", "NULL", "None"}
    | {"nan", "NaN", "-nan", "-NaN", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"}
)
MISSING = MISSING_TO_PANDAS | {"\\N"}  # among numbers, with databases' word for it

_BLOCK_CHARACTERS = 1 << 16
_MOST_QUOTES = 1 << 21  # in a row; the pattern below takes memory for each
_QUOTED = {
    one: re.compile(rf'"(?:(?<![^{one}\r\n]")|(?<=[{one}] "))([^"]*(?:""[^"]*)*)"?') for one in SEPARATORS
}  # from a quote that starts a cell
_MAX_DIGITS = 400  # `int` takes quadratic time
_NUMBER = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.ASCII | re.IGNORECASE)
_INTEGER = re.compile(rf"[+-]?\d{{1,{_MAX_DIGITS}}}", re.ASCII)
_BOOLEANS = {"true": True, "false": False}
_BOOLEANS_AS_NUMBERS = {"true": "1", "false": "0"}
_MISSING_AS_NAN = dict.fromkeys(MISSING, "nan")
_NEGATIVE_ZERO = re.compile(rb"-0[, ]")  # JSON reads it as the integer 0, which has no sign
_RUN_TOGETHER = re.compile(r"\d[,;' \xa0\u202f]+-?\d")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NEEDS_QUOTES = re.compile(r'[,"\r\n]')


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def is_integer(cell: str) -> bool:
    return _INTEGER.fullmatch(cell.strip()) is not None


def is_boolean(cell: str) -> bool:
    return cell.strip().lower() in _BOOLEANS


def is_text(cell: str) -> bool:
    return not (is_number(cell) or cell.strip() in MISSING or is_boolean(cell))


class Row(NamedTuple):
    number: int  # as a spreadsheet shows it: from 1, counting blank rows
    width: int
    cells: list[str]  # the first ones


class Layout(NamedTuple):
    separator: str
    rows_above: int  # the header, and whatever stands above it
    width: int | None  # None: that of the first row of data
    is_padded: bool  # typed as `a, b`, so that spaces after a separator belong to no cell
    empty_rows: Literal["skip", "refuse", "keep"]  # what to do with a row of empty cells
    advice: str  # for a row of another width


@dataclass
class Block:
    """Rows of equal width."""

    numbers: Sequence[int]
    width: int
    text: str  # all their cells, with a separator between each two
    quoted: list[str]
    layout: Layout

    @cached_property
    def cells(self) -> list[str]:
        cells = self.text.split(self.layout.separator)
        if len(cells) == len(self.quoted):
            return self.quoted
        return _unmasked([cell.lstrip(" ") for cell in cells] if self.layout.is_padded else cells, self.quoted)

    @cached_property
    def matrix(self) -> Array | None:
        """Nothing but numbers is JSON, and is read with no Python object for a cell. INT64 if all are integers."""
        separator = self.layout.separator
        if self.quoted or (separator != "," and "," in self.text):
            return None
        values = _json_numbers(b",%b," % self.text.replace(separator, ",").encode())
        return None if values is None else values.reshape(-1, self.width)

    def column(self, position: int) -> list[str]:
        return self.cells[position :: self.width]

    def read(self, datatype: str, positions: Sequence[int], name: str = "", may_widen: bool = False) -> Array:
        """Those columns, in rising order, as a matrix. With `may_widen` it is FP64 if `datatype` cannot hold them."""
        is_all = len(positions) == self.width
        if datatype not in ("BOOL", "BYTES") and self.matrix is not None:
            values = self.matrix if is_all else self.matrix.take(positions, axis=1)
            try:
                return convert(values.astype(np.float64, copy=False) if datatype in FLOATS else values, datatype)
            except Misfit:
                pass  # the way below finds the same cell, and has its text
        if is_all or len(positions) == 1:
            cells = self.cells if is_all else self.column(positions[0])
        else:
            cells = np.array(self.cells, object).reshape(-1, self.width)[:, positions].ravel().tolist()
        try:
            with contextlib.suppress(*[Misfit] * may_widen):
                return read_cells(cells, datatype).reshape(-1, len(positions))
            numbers = [_BOOLEANS_AS_NUMBERS.get(cell.strip().lower(), cell) for cell in cells]
            return read_cells(numbers, "FP64").reshape(-1, len(positions))
        except Misfit as misfit:
            row, at = divmod(misfit.index, len(positions))
            cell, column = cells[misfit.index], f"column {positions[at] + 1}" + (f" ({quote(name)})" if name else "")
            hint = "; if it is a header, say header=present" if self.numbers[row] == 1 and is_text(cell) else ""
            if datatype != "BOOL" and _RUN_TOGETHER.search(cell):
                hint = "; write numbers with a decimal point and no grouping, between commas"
            raise RequestError(f"row {self.numbers[row]}, {column}: {quote(cell)} {misfit.problem}{hint}") from None


def read_rows(file: TextIO, separator: str, most_cells: int) -> Iterator[Row]:
    """The rows that hold anything, from the top."""
    for first, lines, quoted in _masked(file, separator):
        rest = iter(quoted)
        for number, line in enumerate(lines, first):
            cells = line.split(separator, most_cells)[:most_cells]
            cells = _unmasked(cells, list(islice(rest, line.count("\0"))) if quoted else [])
            if line.strip(f"{separator} \t"):
                yield Row(number, line.count(separator) + 1, cells)


def read_blocks(file: TextIO, layout: Layout) -> Iterator[Block]:
    """The rows of data."""
    separator, width, has_data = layout.separator, layout.width, False
    blank = f"{separator} \t"
    for first, lines, quoted in _masked(file, separator):
        if (above := layout.rows_above + 1 - first) > 0:
            first, lines, quoted = first + above, lines[above:], quoted["".join(lines[:above]).count("\0") :]
        width = width or next((line.count(separator) + 1 for line in lines if line.strip(blank)), None)
        numbers: Sequence[int] = range(first, first + len(lines))
        text = "\n".join(["", *lines, ""])
        counts = set(map(str.count, lines, repeat(separator))) if separator in text else {0}
        if counts != {(width or 0) - 1} or re.search(f"\n[{blank}]*\n", text):
            lines = [_evened(number, line, width or 0, layout) for number, line in zip(numbers, lines)]
            numbers, lines = [number for number, line in zip(numbers, lines) if line], list(filter(None, lines))
        if width and lines:
            has_data = True
            yield Block(numbers, width, separator.join(lines), quoted, layout)
    if not has_data:
        raise RequestError("the CSV has no rows of data")


def _masked(file: TextIO, separator: str) -> Iterator[tuple[int, list[str], list[str]]]:
    """For each block: the number of its first row, a line for each row, and the quoted cells that they lack."""
    file.seek(0)
    number, text = 1, ""
    while more := file.read(max(_BLOCK_CHARACTERS, len(text))) + file.readline():
        text += more if more.endswith(("\n", "\r")) else f"{more}\n"
        if "\0" in more:
            raise RequestError("the CSV holds NUL characters; save it as UTF-8, or name its charset in Content-Type")
        if len(text) > _MOST_QUOTES and text.count('"') > _MOST_QUOTES:
            raise LimitError(f"the count of quotes in a row near row {number}", None, _MOST_QUOTES)
        parts = _QUOTED[separator].split(text) if '"' in text else [text]
        masked = "\0".join(parts[::2])
        if "\r" in masked:
            masked = masked.replace("\r\n", "\n").replace("\r", "\n")
        stray = re.search(rf"\0(?! *[{separator}\n])", masked) if len(parts) > 1 else None
        if stray:
            number_at_fault = number + masked.count("\n", 0, stray.end())
            if stray.end() < len(masked):
                break
            continue  # a quoted cell may go on past this block
        lines = masked.split("\n")[:-1]
        yield (
            number,
            lines,
            [cell.replace('""', '"') for cell in parts[1::2]] if len(parts) > 1 and '""' in text else parts[1::2],
        )
        number, text = number + len(lines), ""
    if text:
        raise RequestError(f"row {number_at_fault} is not valid CSV; check its quotes")


def _unmasked(cells: list[str], quoted: list[str]) -> list[str]:
    rest = iter(quoted)
    return [next(rest) if "\0" in cell else cell for cell in cells] if quoted else cells


def _evened(number: int, line: str, width: int, layout: Layout) -> str:
    """The line with no spare separators at its end; nothing if it is blank."""
    separator = layout.separator
    filled, count = line.rstrip(f"{separator} \t"), line.count(separator) + 1
    if not filled and 1 < width <= count and layout.empty_rows != "skip":  # a spreadsheet's blank row, or a row of NaN
        if layout.empty_rows == "keep":
            return separator * (width - 1)
        raise RequestError(f"row {number} has only empty cells; remove it, or write nan if they are missing values")
    if not filled or count == width:
        return filled and line
    if count < width or filled.count(separator) >= width or not layout.width:
        raise RequestError(f"row {number} has {count} cells where {width} are expected{layout.advice}")
    return separator.join(line.split(separator, width)[:width])


def _json_numbers(cells: bytes) -> Array | None:
    """`cells` has a comma at both ends. None unless each is a plain number, or missing in a common way."""
    if b"n" in cells or b"N" in cells:
        for missing in (b",nan,", b",NaN,", b",NA,"):
            cells = cells.replace(missing, b",,").replace(missing, b",,")  # neighbours share a comma
    if cells.translate(None, b"0123456789+-.eE ,") or _NEGATIVE_ZERO.search(cells):
        return None
    if (values := read_numbers(b"[%b]" % cells[1:-1])) is not None:
        return values
    characters = np.frombuffer(cells, np.uint8)
    commas = np.flatnonzero(characters == ord(","))
    is_empty = np.diff(commas) == 1
    values = read_numbers(b"[%b]" % np.insert(characters, commas[1:][is_empty], ord("0"))[1:-1].tobytes())
    if values is None or np.abs(values.astype(np.float64)).max() >= EXACT_FLOATS:
        return None
    return np.where(is_empty, np.nan, values)


def read_cells(cells: Sequence[str], datatype: str) -> Array:
    """A flat array. Raises `Misfit`, with the index of the first cell that does not fit."""
    if datatype == "BYTES":
        return bytes_array(list(map(str.encode, cells)), (len(cells),))
    joined = "".join(cells)
    # Underscores and other scripts' digits aside, `float` and `int` take just what `_value` does, and far sooner.
    if joined.isascii() and "_" not in joined:
        try:
            if datatype in FLOATS:
                floats = np.fromiter(map(float, map(_MISSING_AS_NAN.get, cells, cells)), np.float64, len(cells))
                if not np.isinf(floats).any():
                    return convert(floats, datatype)
            elif datatype != "BOOL" and max(map(len, cells)) <= _MAX_DIGITS:
                return to_array(list(map(int, cells)), datatype)
        except ValueError:
            pass
    return to_array([_value(cell, datatype) for cell in cells], datatype)


def _value(cell: str, datatype: str) -> Any:
    """The cell as a JSON value; as it is, if it is no number or boolean."""
    word = cell.strip()
    if datatype not in FLOATS and _INTEGER.fullmatch(word):
        return bool(int(word)) if datatype == "BOOL" and word in ("0", "1") else int(word)
    if _NUMBER.fullmatch(word):
        if math.isinf(float(word)) and "n" not in word.lower():
            return 10**400  # 1e999 overflows, and is no infinity
        return float(word) if datatype in FLOATS else exact_number(word)
    return None if word in MISSING and datatype in FLOATS else _BOOLEANS.get(word.lower(), cell)


def write_csv(outputs: Mapping[str, Tensor], with_header: bool) -> bytes:
    """One row for each index of axis 0. Several outputs stand side by side."""
    rows = write_rows(outputs)
    return write_header(column_names(outputs)) + rows if with_header else rows


def column_names(outputs: Mapping[str, Tensor]) -> list[str]:
    widths = {name: math.prod(tensor.shape[1:]) for name, tensor in outputs.items()}
    return [name if width == 1 else f"{name}[{index}]" for name, width in widths.items() for index in range(width)]


def write_header(names: Iterable[str]) -> bytes:
    return f"{','.join(_quoted(inert(name)) for name in names)}\n".encode()


def write_rows(outputs: Mapping[str, Tensor], leading_columns: Iterable[Sequence[str]] = ()) -> bytes:
    """The cells of `leading_columns` are written as they are."""
    if len(outputs) > 1 and row_count(outputs) is None and any(tensor.size != 1 for tensor in outputs.values()):
        raise NotAcceptable(f"CSV needs outputs with the same number of rows, and these are {describe_shapes(outputs)}")
    matrices = {name: _matrix(tensor) for name, tensor in outputs.items()}
    columns = [list(map(_quoted, cells)) for cells in leading_columns]
    columns += [_lines(name, matrix) for name, matrix in matrices.items() if matrix.shape[1]]
    if not columns:
        return b"\n" * (row_count(outputs) or 0)
    # A lone empty cell would be a blank line, which readers skip.
    return "".join([(",".join(parts) or '""') + "\n" for parts in zip(*columns)]).encode()


def inert(text: str) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe. A signed number is left as it is."""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) and len(text) > 1 and not _NUMBER.fullmatch(text) else text


def _matrix(tensor: Tensor) -> Array:
    if tensor.datatype not in DTYPES or sum(size > 1 for size in tensor.shape[1:]) > 1:
        raise NotAcceptable(
            f"output {quote(tensor.name)}, {tensor.datatype} {list(tensor.shape)}, is not rows by columns"
        )
    return tensor.numpy().reshape(math.prod(tensor.shape[:1]), math.prod(tensor.shape[1:]))


def _lines(name: str, matrix: Array) -> list[str]:
    """Each row's cells, joined."""
    if matrix.dtype == object:
        try:
            return [",".join([_quoted(inert(element.decode())) for element in row]) for row in matrix.tolist()]
        except UnicodeDecodeError:
            raise NotAcceptable(f"output {quote(name)} is not UTF-8 text, which CSV needs") from None
    values = writable(matrix)
    text = write_json(values).decode()
    if "null" in text:
        words = map(str, values[~np.isfinite(values)].tolist())
        text = re.sub("null", lambda _: next(words), text)
    return text[2:-2].split("],[") if len(matrix) else []


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES.search(cell) else cell
