"""Works out the columns of a scikit-learn, XGBoost or LightGBM model, and tries it.

A fitted model knows its columns' names, and the types of those that it encodes. The sample tells the rest. Where the
two differ the model is right: postcodes that it learnt as text are text, though they look like numbers.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from envelopes._pack.errors import PackError
from envelopes._pack.trial import sharing
from envelopes._pack.trial.samples import cells_of, conforming, observed, sample_calls
from envelopes._pack.trial.workbench import Call, SampleFailed, Workbench
from envelopes._protocols.csv_format import MISSING_TO_PANDAS, is_number
from envelopes._protocols.csv_reader import table_signature
from envelopes._protocols.json_tensors import LONE_INPUT
from envelopes._schema.columns import pandas_values
from envelopes._schema.made_up import made_up_tensor
from envelopes._schema.schema import ARCHIVE_FILE, Schema, assemble
from envelopes._schema.signature import FRAME, Signature
from envelopes._schema.spec import TensorSpec
from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.tensor import Tensor, with_array
from envelopes.packed._table_model import Scorer, library_of, load_estimator

Cells = Mapping[str, Sequence[str]]  # the sample's, by column

_TRIED_ROWS, _EXAMPLE_ROWS = 1000, 8
_LIBRARIES = ("sklearn", "xgboost", "lightgbm")
_MODEL_SUFFIXES = (".joblib", ".skops", ".pkl")
_DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|[A-Za-z]{3,9}\.? \d\d?,? \d{4}|\d\d?[- ][A-Za-z]{3,9}[- ]\d\d")
_XGBOOST_INTEGERS = dict(enumerate(["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"], 9))
_GIVE_A_SAMPLE = "give some rows under a header, as in --sample-input rows.csv"


def try_out(bench: Workbench) -> Schema:
    model, remarks = load_estimator(bench.folder / bench.plan.details["file"])
    if not hasattr(model, "predict"):
        raise PackError(
            f"{bench.plan.details['label']} holds a {type(model).__name__}, which cannot predict; "
            "save the fitted model by itself, or give --handler"
        )
    bench.notes += remarks
    files = bench.plan.samples
    names = _names(model)
    cells = cells_of(files[0]) if files else {}
    if files and names and not cells and not files[0].csv_header:  # the names may be numbers, or one plain word
        with contextlib.suppress(RequestError):
            headed = cells_of(files[0]._replace(csv_header="present"))
            cells = headed if {*names} <= {*headed} else {}
    survey = _Survey(model, _matched(names, cells) if names else list(cells), cells)
    form, takes = _inputs(bench, model, survey, bool(names))
    if unused := [name for name in cells if _key(name) not in map(_key, takes.by_name)] if takes.follows_pandas else []:
        bench.notes.append(f"The model does not take the sample's {quote(unused)}; `envelopes infer` can --keep them.")
    call = _sample(bench, takes, unused, survey)
    is_booster = library_of(model) in ("xgboost", "lightgbm")
    recipe = {
        "kind": "table",
        "runtime": library_of(model).replace("sklearn", "scikit-learn"),
        "form": form,
        "texts": [spec.name for spec in takes.specs if spec.datatype == "BYTES"],
        "dates": survey.dates,
        "floats": [spec.name for spec in takes.specs if spec.datatype == "BOOL" and is_booster],
        "categories": survey.categories,
    }
    dated = [name for name in recipe["texts"] if name not in survey.dates and _holds_dates(call[name])]
    if dated and takes.follows_pandas and not _works(model, recipe, call, takes):
        if _works(model, with_dates := {**recipe, "dates": [*survey.dates, *dated]}, call, takes):
            recipe = with_dates
    bench.write(ARCHIVE_FILE, assemble(takes, Signature(), {}).to_json())
    bench.load_packed(recipe)
    try:
        answer = bench.run(call)
    except SampleFailed as failure:
        advice = [] if files else [f"That sample was made up; {_GIVE_A_SAMPLE}"]
        raise PackError(" ".join([f"{str(failure).rstrip('.')}.", *remarks, *advice])) from None
    gives = observed([answer], batched=answer)
    example = _first_rows(call, _EXAMPLE_ROWS)
    # Such code often fills gaps with a column's mean, or takes the format of its dates from the first.
    obstacle = (
        "the model has code from outside its library; if that treats each row by itself, set envelope.share_calls"
    )
    sharing.decide(bench, (*takes.specs, *gives), example, obstacle if survey.has_own_code else "")
    if bench.plan.optimize == "exact":
        bench.notes.append("Its own library runs it, because pack does not optimize models of tables.")
    if "probabilities" in answer and isinstance(classes := getattr(model, "classes_", None), np.ndarray):
        bench.notes.append(f"The probabilities are those of the classes {quote(classes.tolist())}.")
    return assemble(takes, Signature(gives), example)


def handlers_columns(bench: Workbench, cells: Cells) -> Signature:
    """For a handler of the user's. The models packed with it tell the types of the columns that they encode."""
    files = [path for path in sorted(bench.folder.iterdir()) if path.suffix in _MODEL_SUFFIXES and _is_of_library(path)]
    files += [bench.folder / bench.plan.details["file"]] if bench.plan.details.get("is_table") else []
    known: dict[str, str] = {}
    for file in dict.fromkeys(files):
        with contextlib.suppress(Exception):  # the handler may keep more in the file
            known |= _Survey(load_estimator(file)[0], list(cells), cells).datatypes
    takes = table_signature(cells, known)
    return replace(takes, sample_kind=FRAME) if files else takes


def _is_of_library(path: Path) -> bool:
    if path.suffix != ".pkl":
        return path.is_file()
    with path.open("rb") as file:
        start = file.read(1 << 16)
    return any(f"{library}.".encode() in start for library in _LIBRARIES)


def _inputs(bench: Workbench, model: Any, survey: _Survey, has_names: bool) -> tuple[str, Signature]:
    names, cells = survey.names, survey.cells
    if not has_names and _takes_texts(model):
        return "texts", Signature((TensorSpec(names[0] if len(names) == 1 else "text", "BYTES", (-1,)),), "text/plain")
    width = getattr(model, "n_features_in_", None) or getattr(model, "num_feature", lambda: None)()
    if not names:
        if not bench.plan.samples and (survey.is_unsure or not width):
            raise PackError(f"the model does not tell its columns; {_GIVE_A_SAMPLE}")
        return "matrix", Signature((TensorSpec(LONE_INPUT, "FP64", (-1, int(width or -1))),))
    if not has_names and width not in (None, len(names)):
        raise PackError(f"the model takes {width} columns by their order, and the sample has {quote(names)}")
    if not cells and survey.is_unsure and (unknown := [name for name in names if name not in survey.datatypes]):
        raise PackError(f"the model does not tell the types of the columns {quote(unknown)}; {_GIVE_A_SAMPLE}")
    known = {name: survey.datatypes.get(name, "FP64") for name in names}
    takes = table_signature({name: survey.sample_of(name) for name in names}, known)
    with_gaps = [name for name in survey.with_gaps if takes.datatype_of(name) == "BOOL"]
    takes = replace(takes, sample_kind=FRAME, with_gaps=tuple(dict.fromkeys([*takes.with_gaps, *with_gaps])))
    return "frame" if has_names or not width else "array", takes


def _sample(bench: Workbench, takes: Signature, unused: Sequence[str], survey: _Survey) -> Call:
    whole = replace(takes, specs=(*takes.specs, *(TensorSpec(name, "BYTES", (-1,)) for name in unused)))
    for call in sample_calls(bench.plan.samples, whole):
        used = {name: call[name] for name in call if name not in unused}
        return conforming([_first_rows(used, _TRIED_ROWS)], takes)[0]
    call = {spec.name: made_up_tensor(spec, takes) for spec in takes.specs}
    return {**call, **{name: Tensor(name, [value]) for name, value in survey.examples.items()}}


def _first_rows(call: Call, count: int) -> Call:
    return {name: with_array(tensor, np.atleast_1d(tensor.numpy())[:count]) for name, tensor in call.items()}


def _works(model: Any, recipe: Mapping[str, Any], call: Call, takes: Signature) -> bool:
    with contextlib.suppress(Exception):
        return bool(Scorer(model, recipe)(pandas_values({name: one.numpy() for name, one in call.items()}, takes)))
    return False


def _holds_dates(tensor: Tensor) -> bool:
    texts = [text.decode(errors="replace") for text in tensor.numpy().flat if text]
    return bool(texts) and 2 * sum(bool(_DATE.match(text)) for text in texts) > len(texts)


def _takes_texts(model: Any) -> bool:
    model = getattr(model, "best_estimator_", model)
    if hasattr(model, "steps") or hasattr(model, "transformer_list"):
        return _takes_texts((getattr(model, "steps", None) or model.transformer_list)[0][1])
    return hasattr(model, "build_analyzer")


def _names(model: Any) -> list[str]:
    """Nothing for a model that was fitted on an array."""
    names = model.feature_name() if hasattr(model, "feature_name") else getattr(model, "feature_names_in_", ())
    return [] if all(name == f"Column_{at}" for at, name in enumerate(names)) else list(map(str, names))


def _key(name: str) -> str:
    """LightGBM writes an underscore for each space, and a CSV's header is read in any case."""
    return re.sub(r"\s", "_", name).strip("_").casefold()


def _matched(names: list[str], cells: Cells) -> list[str]:
    by_key = {_key(name): name for name in cells}
    if cells and (lacking := [name for name in names if _key(name) not in by_key and not name.startswith("Unnamed:")]):
        raise PackError(f"the sample lacks the model's columns {quote(lacking)}")
    spelt = [name if name in cells else by_key.get(_key(name), name) for name in names]
    return [own if " " in own and "_" in name and " " not in name else name for name, own in zip(names, spelt)]


class _Survey:
    """What the fitted parts of a model tell of its columns, up to any code of the user's, which may change them."""

    def __init__(self, model: Any, names: list[str], cells: Cells) -> None:
        self.names, self.cells = names, cells
        self.datatypes: dict[str, str] = {}
        self.examples: dict[str, Any] = {}
        self.categories: dict[str, dict[str, Any]] = {}
        self.dates: list[str] = []
        self.with_gaps: list[str] = []
        self.is_unsure = False  # whether a column that is not in `datatypes` may be anything but numbers
        self._own_parts = 0
        self._columns = {**{_key(name): name for name in names}, **{name: name for name in names}}
        self._cells = {**{_key(name): column for name, column in cells.items()}, **cells}
        self._visit(model, ())

    @property
    def has_own_code(self) -> bool:
        return self._own_parts > 0

    def sample_of(self, name: str) -> Sequence[str]:
        return self._cells.get(name) or self._cells.get(_key(name), ())

    def _visit(self, part: Any, features: Sequence[str]) -> None:
        """`features` are the columns that an imputer has passed on without their names."""
        library = library_of(part)
        if isinstance(part, (list, tuple, dict)):
            for item in part.values() if isinstance(part, dict) else part:
                self._visit(item, ())
        elif library not in _LIBRARIES or _has_own_function(part):
            if hasattr(part, "transform") or hasattr(part, "predict"):
                self._own_parts, self.is_unsure = self._own_parts + 1, True
        elif library == "xgboost":
            self._xgboost(part)
        elif library == "lightgbm":
            self._lightgbm(getattr(part, "_Booster", part))
        elif hasattr(part, "steps"):
            own_parts = self._own_parts
            for _, step in part.steps:
                self._visit(step, features)
                if self._own_parts > own_parts:
                    break
                is_imputer = hasattr(step, "statistics_") and hasattr(step, "feature_names_in_")
                features = step.get_feature_names_out() if is_imputer else ()
        elif hasattr(part, "transformers_"):
            for _, step, columns in part.transformers_:
                chosen = np.atleast_1d(columns)  # names, positions or a mask
                self.is_unsure |= step == "drop" and bool(chosen.any() if chosen.dtype == bool else chosen.size)
                if isinstance(columns, str) and _takes_texts(step):
                    self._learn(columns, ["text"])
                self._visit(step, ())
        elif hasattr(part, "categories_"):
            features = getattr(part, "feature_names_in_", features)
            self.is_unsure |= not len(features)
            for feature, values in zip(features, part.categories_):
                self._learn(
                    feature, list(values) if values.dtype.kind == "M" else values.tolist(), values.dtype == object
                )
        else:
            self._visit(getattr(part, "__dict__", ()), ())

    def _column(self, feature: str) -> str | None:
        """A ColumnTransformer puts a prefix before the names that it passes on."""
        spellings = (feature, _key(feature), _key(feature.partition("__")[2]))
        return next((self._columns[one] for one in spellings if one in self._columns), None)

    def _learn(self, feature: str, values: list[Any], are_objects: bool = False) -> None:
        name, present = self._column(feature), [one for one in values if one is not None and one == one]
        if name is None or not present:
            self.is_unsure = True
        elif name not in self.datatypes:
            first = present[0]
            is_date = isinstance(first, np.datetime64) or hasattr(first, "to_datetime64")
            self.datatypes[name] = {bool: "BOOL", int: "INT64", float: "FP64"}.get(type(first), "BYTES")
            self.examples[name] = str(first) if self.datatypes[name] == "BYTES" else first
            self.dates += [name] * is_date
            self.with_gaps += [name] * are_objects

    def _category(self, name: str, values: list[Any], dtype: str | None, refuses_others: bool) -> None:
        self._learn(name, values)
        self.categories[name] = {"values": values, "dtype": dtype, "refuses_others": refuses_others}

    def _xgboost(self, model: Any) -> None:
        booster = getattr(model, "_Booster", None)
        if booster is None or "c" not in (booster.feature_types or ()):
            return
        saved = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
        stored = saved.get("gbtree", saved)["model"].get("cats", {}).get("enc", [])
        for at, (feature, kind) in enumerate(zip(booster.feature_names or (), booster.feature_types)):
            name = self._column(feature)
            if kind != "c" or name is None or name in self.datatypes:
                continue
            if not stored or not stored[at]["values"]:
                raise PackError(
                    f"the model does not hold the categories of {quote(name)}, so their codes cannot be known; "
                    "train it with XGBoost 3.1 or later, or give --handler"
                )
            if "type" in stored[at]:
                self._category(name, stored[at]["values"], _XGBOOST_INTEGERS[stored[at]["type"]], True)
            else:
                self._category(name, self._xgboost_texts(name, **stored[at]), None, True)

    def _xgboost_texts(self, name: str, values: list[int], offsets: list[int]) -> list[str]:
        """XGBoost 3.2 counts characters where it means bytes, and so garbles texts that are not ASCII, and drops
        the last. It then takes one for another, unless it is given the very list that it was trained with.
        """
        stored, bounds = bytes(value % 256 for value in values), list(zip(offsets, offsets[1:]))
        seen = {cell for cell in self.sample_of(name) if cell not in MISSING_TO_PANDAS}
        texts = [stored[start:end].decode(errors="replace") for start, end in bounds]
        if stored.isascii() or (seen <= {*texts} and not "".join(seen).isascii()):
            return texts
        whole = stored.decode(errors="ignore")
        texts = [whole[start:end] for start, end in bounds if end <= len(whole)]
        lost = sorted(seen.difference(texts))
        texts += lost
        is_in_order = len(lost) == 1 or texts == sorted(texts)
        if list(map(len, texts)) != [end - start for start, end in bounds] or not is_in_order:
            raise PackError(
                f"XGBoost saved only part of the categories of {quote(name)}; give a sample that has them all"
            )
        return texts

    def _lightgbm(self, booster: Any) -> None:
        """It lists the categories of each column that had that dtype, and does not say which columns those were."""
        if not (lists := getattr(booster, "pandas_categorical", None)):
            return
        names = [self._column(feature) for feature in booster.feature_name()]
        found = re.search(r"^\[categorical_feature: ([\d,]*)]", booster.model_to_string(1), re.MULTILINE)
        declared = {int(at) for at in found[1].split(",") if at} if found else set()
        samples = [[cell for cell in self.sample_of(name or "") if cell not in MISSING_TO_PANDAS] for name in names]
        texts = {at for at, cells in enumerate(samples) if not all(map(is_number, cells))}
        texts -= {at for at in texts if {cell.lower() for cell in samples[at]} <= {"true", "false"}}
        for positions in map(sorted, (declared | texts, texts)):
            pairs = list(zip(positions, lists))
            if len(positions) == len(lists) and all(names[at] and _overlap(samples[at], one) for at, one in pairs):
                for at, values in pairs:
                    self._category(str(names[at]), values, None, False)
                return
        advice = "give --handler" if self.cells else _GIVE_A_SAMPLE
        raise PackError(f"the model does not tell which of its columns have the categories {quote(lists)}; {advice}")


def _has_own_function(part: Any) -> bool:
    """Of a FunctionTransformer. numpy's ufuncs, such as `log1p`, look at one number at a time."""
    function = getattr(part, "func", None)
    module = getattr(getattr(function, "func", function), "__module__", None) or ""
    return not (function is None or isinstance(function, np.ufunc) or module.startswith("sklearn."))


def _overlap(cells: Sequence[str], categories: Sequence[Any]) -> bool:
    values = {
        *cells,
        *(float(cell) for cell in cells if is_number(cell)),
        *(cell.lower() == "true" for cell in cells if cell.lower() in ("true", "false")),
    }
    return not cells or not values.isdisjoint(categories)
