"""Reads CSV into a model's inputs, whole or a part at a time, for the server, `infer` and `pack` alike.

The first rows show the separator and the header. What could be read in two ways is refused, with the way to make it
plain: a first line such as `sep=;`, which spreadsheets know too, or `header`, which is RFC 4180's parameter.
"""

from __future__ import annotations

import contextlib
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import filterfalse, islice, takewhile
from typing import NamedTuple, TextIO

import numpy as np

from envelopes._protocols import csv_format
from envelopes._protocols.csv_format import (
    MISSING,
    MISSING_TO_PANDAS,
    SEPARATORS,
    Layout,
    Row,
    is_boolean,
    is_integer,
    is_number,
    is_text,
)
from envelopes._protocols.json_tensors import lone_input_name
from envelopes._schema.signature import COLUMNS, FRAME, Signature
from envelopes._schema.spec import TensorSpec
from envelopes._tensors.datatypes import DATATYPES, EXACT_FLOATS, FLOATS, Array, Misfit, bytes_array, convert
from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.limits import check_input_count, check_row_count
from envelopes._tensors.settings import Settings
from envelopes._tensors.tensor import NO_PARAMETERS, Tensor, trusted_tensor

_ROWS_SEARCHED = 10
_CELLS_SEARCHED = 16  # in a row of a matrix, which may hold millions
_MOST_COLUMNS = 1 << 20  # in a header
_SEPARATOR_LINE = re.compile(rf'"?sep=([{SEPARATORS}])"?[\r\n]')
_INDEX_NAME = re.compile(r"\s*(Unnamed: \d+)?")  # pandas' index, also once it has been read and saved again
_DECIMAL_COMMA = re.compile(r"[^,]*\d,\d[^,]*")
_SIGN_OF_TEXT = re.compile(r"(?<!\d)e|[^\d\s.;|+e-]", re.IGNORECASE)  # which numbers cut at the wrong places lack
_NAME = re.compile(r"(# ?)?[^\W\d][\w./#'-]{0,40}(?<!\.)( [\w/#'()\[\]-]{1,20}){0,2}:?")
_WORD_OF_NAMES = re.compile(
    r"\b(text|name|title|description|comment|review|message|sentence|content|query|question|feedback|subject|summary"
    r"|prompt|headline|tweet|document)s?$",
    re.IGNORECASE,
)
_CODE = re.compile(r"[+-]?0\d+|\+\d{7,}", re.ASCII)  # such as a postcode or a telephone number
_NUMBER_WITH_COMMA = re.compile(r"[+-]?\d[\d.' \xa0\u202f]*,[\d.,' \xa0\u202f]*", re.ASCII)
_WHOLE_NUMBER = re.compile(r"[+-]?\d+(\.0*)?", re.ASCII)
_SAY_WHICH = "say header=present or header=absent in Content-Type (for a command, --csv-header)"

Cuts = dict[str, list[Row]]  # a file's first rows, as each likely separator cuts them


class UnknownColumn(RequestError):
    """The file has a column that the model does not take."""


class Part(NamedTuple):
    numbers: Sequence[int]  # of its rows
    arrays: dict[str, Array]
    kept: dict[str, list[str]]


def read_csv(text: str, takes: Signature, limits: Settings, header: str | None = None) -> dict[str, Tensor]:
    if takes.follows_pandas and not takes.specs:
        takes = replace(table_signature(sample_columns(text, header, limits)), sample_kind=FRAME)
    parts, rows = [], 0
    for part in read_parts(_as_file(text), takes, limits, header):
        parts.append(part.arrays)
        # A row counts once, or once for each cell if it is a row of a matrix of texts.
        rows += max(array.size if array.dtype == object else len(array) for array in part.arrays.values())
        check_row_count(rows, limits)
    tensors = {}
    for name in parts[0]:
        arrays = [part[name] for part in parts]
        if len({array.dtype for array in arrays}) > 1:  # with no schema, one float makes floats of all
            arrays = [convert(array, "FP64" if takes.follows_pandas else "FP32") for array in arrays]
        array = np.concatenate(arrays)
        if takes.specs and len(takes.by_name[name].shape) == len(array) == 1:
            array = array.ravel()  # a vector, written as one row
        tensors[name] = trusted_tensor(name, array, DATATYPES[array.dtype], NO_PARAMETERS, True)
    return tensors


def read_parts(
    file: TextIO, takes: Signature, limits: Settings, header: str | None = None, keep: Sequence[str] = ()
) -> Iterator[Part]:
    """`file` is opened with `newline=""`. The columns named in `keep` are also given as they are written."""
    if any(spec.is_opaque for spec in takes.specs):
        raise RequestError(f"the model expects {takes}, which CSV cannot hold")
    if header not in (None, "present", "absent"):
        raise RequestError(f"header={quote(header)} means nothing; {_SAY_WHICH}")
    if takes.follows_pandas and not takes.specs:
        raise RequestError("the model takes a table, and has no schema; send it whole, with a header of words")
    specs = takes.specs if takes.has_columns or len(takes.specs) == 1 else [TensorSpec(lone_input_name(takes), "", ())]
    layout, datatypes, inputs, kept = _plan(file, specs, takes, header, keep)
    taken = {position for positions in (*inputs.values(), kept.values()) for position in positions}
    # Unnamed columns before the first named one are pandas' index.
    unnamed = [position for position in range(min(taken), layout.width or 0) if position not in taken] if taken else []
    may_end_in_separators = layout.width is None and datatypes != ["BYTES"]
    for block in csv_format.read_blocks(file, layout):
        for position in unnamed:
            for number, cell in zip(block.numbers, block.column(position)):
                if cell.strip():
                    raise RequestError(f"row {number} has a value in column {position + 1}, which has no name")
        arrays = {}
        for spec, datatype in zip(specs, datatypes):
            positions = inputs.get(spec.name) or range(block.width)
            if datatype == "BYTES" and takes.follows_pandas:
                texts = [b"" if cell in MISSING_TO_PANDAS else cell.encode() for cell in block.column(positions[0])]
                arrays[spec.name] = bytes_array(texts, (len(texts),))
                continue
            if datatype == "BYTES":
                check_row_count(len(positions), limits)
            elif not datatype:
                is_whole = (
                    all(all(map(is_integer, block.column(at))) for at in positions)
                    if block.matrix is None or kept
                    else block.matrix.dtype == np.int64
                )
                datatype = "INT64" if is_whole else "FP32"
            array = block.read(datatype, positions, spec.name if takes.has_columns else "", takes.may_widen(spec.name))
            arrays[spec.name] = array[:, 0] if len(spec.shape) == len(positions) == 1 else array
        if may_end_in_separators:
            is_all_nan = block.width > 1 and bool((array[:, -1] != array[:, -1]).all())
            may_end_in_separators = is_all_nan and not "".join(block.column(block.width - 1)).strip()
        yield Part(block.numbers, arrays, {name: block.column(position) for name, position in kept.items()})
    if may_end_in_separators:
        raise RequestError(f"every row ends with {quote(layout.separator)}; remove it, or write nan if it is missing")


def _as_file(text: str) -> TextIO:
    """A StringIO would take four bytes for each character."""
    return io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline="")


def _plan(
    file: TextIO, specs: Sequence[TensorSpec], takes: Signature, said: str | None, keep: Sequence[str]
) -> tuple[Layout, list[str], dict[str, Sequence[int]], dict[str, int]]:
    """Also gives each input's datatype ("" for any numbers), each one's columns (none for all), and the kept ones."""
    name, shape, datatypes = specs[0].name, specs[0].shape, [spec.datatype for spec in specs]
    is_table = takes.has_columns
    is_text_column = datatypes == ["BYTES"] and shape in ((-1,), (1,), (-1, 1))
    width = len(specs) if is_table or is_text_column else shape[1] if len(shape) == 2 and shape[1] > 0 else None
    names = [spec.name for spec in specs] if is_table else []
    wanted = list(dict.fromkeys([*names, *keep]))
    cuts, rows_above = _first_rows(file, _MOST_COLUMNS if wanted else _CELLS_SEARCHED)

    found = _named_header(cuts, wanted, datatypes + ["BYTES"] * len(keep), said) if len(wanted) > 1 or keep else None
    if keep and not found:
        raise RequestError(f"the file has no header with the columns {quote(wanted)}")
    if found:
        separator = found[0]
    elif width and width > 1 and "BYTES" in datatypes:
        separator = _fitting_separator(cuts, datatypes if is_table else datatypes * width)
    else:
        separator = next(iter(cuts)) if is_text_column and said == "absent" else _likeliest_separator(cuts, datatypes)
    rows = cuts[separator]
    if not found and len(specs) == 1 and (len(shape) == 1 or width == 1):
        found = _named_header({separator: rows}, [name], datatypes, said)
    header = found[1] if found else None
    if not found and said != "absent":
        titles = [] if is_table or "BYTES" in datatypes else _titles(rows)
        header = rows[len(titles)] if _is_header(rows[len(titles) :], datatypes, width, said) else None
        if titles and not header and not any(any(row.cells[1:]) for row in titles):
            rows_above = titles[-1].number
    rows_above = header.number if header else rows_above
    below = [row for row in rows if row.number > rows_above]

    inputs: dict[str, Sequence[int]] = {one: [position] for position, one in enumerate(names)}
    kept: dict[str, int] = {}
    if header:
        are_labels = _are_labels(header)
        if header.width > _MOST_COLUMNS:
            raise RequestError(f"the header has more than {_MOST_COLUMNS:,} columns")
        # A model may have been trained with the index, under the name that `read_csv` gave it.
        header.cells[:] = [cell or f"Unnamed: {at}" for at, cell in enumerate(header.cells)]
        taken = set(wanted)
        columns = [at for at, cell in enumerate(header.cells) if cell in taken or not _INDEX_NAME.fullmatch(cell)]
        columns += range(len(header.cells), header.width)
        if not is_table and (len(shape) == 1 or width == 1) and _folded(name) in map(_folded, header.cells):
            names = [name]
        kept = {one: _position(header, one, wanted) for one in keep}
        others = [at for at in columns if at not in kept.values()]
        if names and (found or not are_labels):
            inputs = {one: [_position(header, one, names)] for one in names}
            for at in sorted(set(others).difference(*inputs.values()))[:1]:
                raise UnknownColumn(f"column {quote(header.cells[at])} is unknown; the columns are {quote(names)}")
        elif not others or (width and len(others) != width):
            shown = quote([header.cells[at] for at in others if at < len(header.cells)])
            raise UnknownColumn(f"the header has the columns {shown}, and the model takes {width or 'one or more'}")
        else:
            inputs = {one: [at] for one, at in zip(names, others)} or {name: others}
        width = max(columns, default=0) + 1

    if datatypes == [""]:
        cells = [cell for row in below for at, cell in enumerate(row.cells) if not inputs or at in inputs[name]]
        if not any(map(is_number, cells)) and any(map(_SIGN_OF_TEXT.search, cells)):
            datatypes = ["BOOL" if all(map(is_boolean, cells)) else "BYTES"]
    advice = f"; the columns are {quote(names)}" if names else ""
    if is_text_column:
        advice = f"; the model takes one column of texts, so put quotes around a text that holds {quote(separator)}"
        advice += ", or have `envelopes infer` --keep the other columns"
    is_padded = not is_text_column or width != 1
    is_padded = is_padded and _is_padded([header, *below] if header else below)
    if is_padded and takes.follows_pandas and "BYTES" in datatypes:
        # To pandas the space is part of the text, and a model may have learnt it so. Then it is in its names too.
        if not header:
            raise RequestError(f"a space after {quote(separator)} may be part of a text; remove it, or add a header")
        is_padded = any(cell.startswith(" ") and cell not in names for cell in header.cells)
    layout = Layout(separator, rows_above, width, is_padded, "keep", advice)
    if not takes.follows_pandas:
        layout = layout._replace(empty_rows="refuse" if {*datatypes} <= {"", "BYTES", *FLOATS} else "skip")
    return layout, datatypes, inputs, kept


def _first_rows(file: TextIO, most_cells: int) -> tuple[Cuts, int]:
    """Also gives the number of rows above them, which is 1 if a line states the separator."""
    file.seek(0)
    start = file.read(1 << 14)
    stated = _SEPARATOR_LINE.match(start)
    cuts: Cuts = {one: [] for one in (stated[1] if stated else SEPARATORS) if one == "," or one in start}
    for separator, rows in cuts.items():
        with contextlib.suppress(RequestError):  # quotes look broken under the wrong separator
            rows += islice(csv_format.read_rows(file, separator, most_cells), bool(stated), _ROWS_SEARCHED)
    return cuts, int(bool(stated))


def _likeliest_separator(cuts: Cuts, datatypes: Sequence[str]) -> str:
    """The one that makes most rows equally wide, and then most cells values. Failing both, the comma."""

    def evidence(separator: str) -> tuple[int, float]:
        rows = cuts[separator]
        even = len(list(takewhile(lambda row: row.width == rows[-1].width > 1, reversed(rows))))
        share = 0 if datatypes == ["BYTES"] else max(map(_share_of_values, rows), default=0)
        return even if even > 1 and 2 * even >= len(rows) else 0, share

    return max(cuts, key=evidence) if len(cuts) > 1 else next(iter(cuts))


def _share_of_values(row: Row) -> float:
    """How much of a row of several cells is numbers, booleans or missing; 0 unless that is most of it."""
    words = [cell for cell in row.cells if cell.strip() and not is_boolean(cell)]
    # NA is a missing number only beside a number.
    values = len(row.cells) - (sum(map(is_text, words)) if any(map(is_number, words)) else len(words))
    return values / len(row.cells) if 2 * values > len(row.cells) > 1 else 0


def _fitting_separator(cuts: Cuts, datatypes: Sequence[str]) -> str:
    """For columns that hold text: the one separator that gives rows of these datatypes.

    Text seldom holds tabs, so a tab that fits is the separator. Commas that fit may be decimal commas, as in
    `Ada;1,5`, so they give way to another separator that fits, or that leaves such a number in an even table.
    """
    fitting = [one for one, rows in cuts.items() if rows and rows[0].width == len(datatypes)]
    typed = [one for one in fitting if all(_could_be_data(row, datatypes) for row in cuts[one])]
    if not typed or "\t" in typed:
        return "\t" if typed else fitting[0] if fitting else _likeliest_separator(cuts, datatypes)
    even = [one for one, rows in cuts.items() if len({row.width for row in rows}) == 1 and rows[0].width > 1]
    decimal = [one for one in even if any(_DECIMAL_COMMA.fullmatch(x[:512]) for row in cuts[one] for x in row.cells)]
    if len(rivals := list(dict.fromkeys(typed + decimal))) > 1:
        raise RequestError(
            f"the separator could be {' or '.join(map(quote, rivals))}; start with a header or a line such as sep=, "
            "and write numbers with a decimal point"
        )
    return typed[0]


def _named_header(cuts: Cuts, names: list[str], datatypes: Sequence[str], said: str | None) -> tuple[str, Row] | None:
    """The separator, and the row that names the columns, or else many of them. Only titles may stand above it."""
    wanted, incomplete = set(map(_folded, filterfalse(_INDEX_NAME.fullmatch, names))) or {*names}, None
    for separator, rows in cuts.items() if said != "absent" else ():
        data = None
        for row in rows:
            filled = [cell.strip() for cell in row.cells if cell.strip()]
            named = len(wanted.intersection(map(_folded, filled)))
            if named and not said and all(map(is_number, filled)) and (data or filled != names):
                named = 0  # columns may be named by numbers, as pandas names them by default
            if named == len(wanted) and (said or not data):
                return separator, row
            if named == len(wanted) and data and not incomplete:
                raise RequestError(
                    f"row {row.number} looks like the header, but row {data.number} above it could be data; "
                    f"start with the header, or {_SAY_WHICH}"
                )
            if not data and (2 * named > len(wanted) or (named and not any(map(is_number, filled)))):
                incomplete = incomplete or (separator, row)
            data = data or (row if _could_be_data(row, datatypes) and not _is_padded_title(row) else None)
    return incomplete


def _is_header(rows: list[Row], datatypes: list[str], width: int | None, said: str | None) -> bool:
    """Whether the first row is a header, though it has none of the model's names."""
    if said or len(rows) < 2:
        return bool(said and rows)
    first, below = rows[0], rows[1:]
    has_index = first.width > 1 and not first.cells[0]
    is_counted = has_index and [row.cells[0] for row in below] == list(map(str, range(len(below))))
    if _are_labels(first):
        if is_counted or (has_index and first.width - 1 == width):
            return True
        raise RequestError(f"row {first.number} may be data, or the column numbers that pandas saves; {_SAY_WHICH}")
    if not _are_words(first):
        if has_index and all(first.cells[1:]) and "BYTES" not in datatypes:  # columns named by years, say
            if is_counted and not width:
                raise RequestError(f"row {first.number} may be data, or a header beside pandas' index; {_SAY_WHICH}")
            return first.width - 1 == width
        return False
    if datatypes == [""] and not any(is_number(cell) or is_boolean(cell) for row in below for cell in row.cells):
        datatypes = ["BYTES"]
    if {*datatypes} != {"BYTES"}:
        return not _could_be_data(first, datatypes if len(datatypes) > 1 else datatypes * len(first.cells))
    if is_counted or (has_index and first.width - 1 == width and any(row.cells[0] for row in below)):
        return True
    if first.width == (width or first.width) and _look_like_names(rows):
        raise RequestError(
            f"row {first.number}, {quote(', '.join(first.cells))}, may be a header or data; "
            f"head the file with the model's own input names, or {_SAY_WHICH}"
        )
    return False


def _are_labels(row: Row) -> bool:
    """pandas numbers the columns of a plain matrix from 0, and by default saves an unnamed index before them."""
    labels = row.cells[not row.cells[0] :]
    return bool(labels) and all(label == str(number) for number, label in enumerate(labels))


def _are_words(row: Row) -> bool:
    starts = (cell.strip().lstrip("#_ ")[:1] for cell in filter(is_text, row.cells))
    return not any(map(is_number, row.cells)) and any(map(str.isalpha, starts))


def _look_like_names(rows: list[Row]) -> bool:
    """Whether the first of some rows of text may be a header: one word, or a few that are unlike those below."""
    first, *below = ([cell.strip() for cell in row.cells] for row in rows)
    if not all(map(_NAME.fullmatch, first)):
        return False
    for name, *cells in zip(first, *below):
        alike = sum(bool(_NAME.fullmatch(cell)) and cell.count(" ") <= name.count(" ") + 1 for cell in cells)
        if 2 * alike < len(cells) or (_WORD_OF_NAMES.search(name) and not all(map(_WORD_OF_NAMES.search, cells))):
            return True
    return len(first) == 1 and " " not in first[0]


def _titles(rows: list[Row]) -> list[Row]:
    """The first rows, if they start with text and are narrower than the table."""
    is_wide = any(any(row.cells[1:]) for row in rows)  # rather than one column whose rows end in a separator

    def is_title(row: Row) -> bool:
        return is_text(row.cells[0]) and (row.width < rows[-1].width or (is_wide and _is_padded_title(row)))

    return list(takewhile(lambda row: is_title(row) and not row.cells[0][:1].isdigit(), rows[:-1]))


def _is_padded_title(row: Row) -> bool:
    """A spreadsheet fills a title's row with empty cells."""
    return row.width > 1 and not any(row.cells[1:]) and not is_number(row.cells[0])


def _could_be_data(row: Row, datatypes: Sequence[str]) -> bool:
    fits = all(datatype == "BYTES" or not is_text(cell) for datatype, cell in zip(datatypes, row.cells))
    return fits and row.width >= len(datatypes)


def _is_padded(rows: list[Row]) -> bool:
    """Whether the file is typed as `a, b`. If not, a space at the start of a text is part of it."""
    spaced = ((row, cell) for row in rows for cell in row.cells[1:] if cell.startswith(" "))
    return any(row is rows[0] or is_number(cell) for row, cell in spaced)


def _position(header: Row, name: str, names: Sequence[str]) -> int:
    cells, key = header.cells, name
    if name not in cells:
        cells, key = list(map(_folded, cells)), _folded(name)
    if cells.count(key) != 1:
        problem = "repeats" if key in cells else "lacks"
        raise RequestError(
            f"the header in row {header.number} {problem} column {quote(name)}; the columns are {quote(list(names))}"
        )
    return cells.index(key)


def _folded(name: str) -> str:
    return name.strip().casefold().replace(" ", "_")  # as LightGBM saves a name


def sample_columns(text: str, header: str | None = None, limits: Settings | None = None) -> dict[str, list[str]]:
    """For a file that no schema describes: its cells by column, or nothing if it has no header."""
    cuts, _ = _first_rows(_as_file(text), _MOST_COLUMNS)
    rows = cuts[_likeliest_separator(cuts, [""])]
    rows = rows[len(_titles(rows)) :]
    if len(rows) < 2 or header == "absent" or not (header or _are_words(rows[0])):
        return {}
    if rows[0].width == 1 and not (header or _look_like_names(rows) or any(is_number(row.cells[0]) for row in rows)):
        return {}
    limits = limits or Settings(max_rows=len(text), max_inputs=len(text))
    check_input_count(rows[0].width, limits)
    specs = tuple(TensorSpec(cell.strip(), "BYTES", (-1,)) for cell in rows[0].cells if not _INDEX_NAME.fullmatch(cell))
    tensors = read_csv(text, Signature(specs, None, COLUMNS), limits, "present") if specs else {}
    return {name: [cell.decode() for cell in tensor.numpy()] for name, tensor in tensors.items()}


def table_signature(columns: Mapping[str, Sequence[str]], known: Mapping[str, str] | None = None) -> Signature:
    """The schema of a sample table: for each column, a datatype that keeps its codes, ids and missing values.

    `known` has a model's own word on some columns. One that it takes as text is text, whatever the sample holds. The
    others are read as pandas reads them, for which `01234` is a number.
    """
    specs, with_gaps = [], []
    for name, cells in columns.items():
        present = [cell for cell in map(str.strip, cells) if cell not in MISSING]
        hint, has_gaps = (known or {}).get(name), len(present) < len(cells)
        datatype = (hint or "BYTES") if hint == "BYTES" or not present else _datatype(name, present, has_gaps, not hint)
        specs.append(TensorSpec(name, datatype, (-1,)))
        with_gaps += [name] * (datatype == "BOOL" and has_gaps)
    return Signature(tuple(specs), "text/csv", COLUMNS, with_gaps=tuple(with_gaps)) if specs else Signature()


def _datatype(name: str, cells: Sequence[str], has_gaps: bool, keeps_codes: bool) -> str:
    if all(map(is_boolean, cells)):
        return "BOOL"
    others = [cell for cell in cells if not is_number(cell)]
    if others and all(map(_NUMBER_WITH_COMMA.fullmatch, others)):
        raise RequestError(
            f"column {quote(name)} holds {quote(others[0])}; write numbers with a decimal point and no grouping, "
            "or declare the column as BYTES"
        )
    if others or (keeps_codes and any(map(_CODE.fullmatch, cells))):
        return "BYTES"
    is_long = all(map(_WHOLE_NUMBER.fullmatch, cells)) and max(abs(float(cell)) for cell in cells) >= EXACT_FLOATS
    if not (is_long and keeps_codes) and (has_gaps or not all(map(is_integer, cells))):
        return "FP64"
    for datatype in () if has_gaps else ("INT64", "UINT64"):
        with contextlib.suppress(Misfit):
            csv_format.read_cells(cells, datatype)
            return datatype
    return "BYTES"  # no number holds all its digits, so it is an id
