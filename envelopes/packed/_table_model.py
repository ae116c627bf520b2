"""Serves a scikit-learn, XGBoost or LightGBM model. Its recipe holds:

- `form`: what the model is given: a `frame`, an `array` of the same columns, or its one input as `matrix` or `texts`
- `dates`: columns of text that it takes as datetimes
- `floats`: columns of booleans that it takes as numbers, since a booster refuses objects
- `categories`: for each column that a booster takes as a category, the `values` that it was trained with, their
  `dtype`, and whether it `refuses_others`
"""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Mapping
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from envelopes._schema.columns import data_frame
from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import ConfigError, RequestError, quote
from envelopes.packed._graph import logger
from envelopes.packed._model import PackedModel, decoded

_TRUSTED_IN_SKOPS = re.compile(r"(sklearn|xgboost|lightgbm|scipy\.sparse)\..*|numpy\.dtype|collections\.\w*[dD]ict")
_XGBOOST_RELEASE = re.compile(rb'"version":\s*\[\s*(\d+),\s*(\d+),\s*(\d+)\s*]\s*}\s*$')
_XGBOOST_BINARY_RELEASE = re.compile(rb"\x07version\[#L\0{7}\x03i(.)i(.)i(.)", re.DOTALL)
_PLACE_IN_XGBOOST = re.compile(r"^\[[\d:]+] (WARNING: )?\S+ ")


class TableModel(PackedModel):
    def load(self, context: Any) -> None:
        estimator, remarks = load_estimator(self.folder / context.manifest["model"]["serializedFile"])
        for remark in remarks:
            logger.warning("%s", remark)
        self._scorer = Scorer(estimator, self.recipe)

    def predict(self, inputs: dict[str, Array]) -> dict[str, Any]:
        return self._scorer(inputs)


class Scorer:
    def __init__(self, estimator: Any, recipe: Mapping[str, Any]) -> None:
        import pandas
        from sklearn.pipeline import Pipeline

        self._recipe = recipe
        # Asked for classes and for their probabilities, a pipeline would prepare the columns twice.
        is_split = type(estimator) is Pipeline and len(estimator) > 1
        self._steps = (
            [step for _, step in estimator.steps[:-1] if step not in (None, "passthrough")] if is_split else []
        )
        self._estimator = estimator[-1] if is_split else estimator
        self._categories = {
            name: (pandas.CategoricalDtype(pandas.Index(one["values"], one["dtype"])), one["refuses_others"])
            for name, one in recipe["categories"].items()
        }
        is_booster = library_of(self._estimator) == "lightgbm" and not hasattr(self._estimator, "fit")
        self._objective = self._estimator.dump_model(1).get("objective", "").partition(" ")[0] if is_booster else ""

    def __call__(self, inputs: dict[str, Array]) -> dict[str, Any]:
        table = self._table(inputs)
        try:
            for step in self._steps:
                table = step.transform(table)
            return self._outputs(table)
        except ValueError as error:  # the libraries' word for a missing value, an unknown category and their like
            complaint = _first_line(error)
            gaps = [name for name, array in inputs.items() if (array != array).any()]
            where = f" ({quote(gaps)} lacks a value)" if gaps and re.search("nan|missing", complaint, re.I) else ""
            raise RequestError(f"the model cannot take these rows{where}: {complaint}") from None

    def _table(self, inputs: dict[str, Array]) -> Any:
        import pandas

        form = self._recipe["form"]
        if form in ("matrix", "texts"):
            ((name, array),) = inputs.items()
            return array if form == "matrix" else decoded(name, array)
        columns: dict[str, Any] = {**inputs, **{name: inputs[name].astype(float) for name in self._recipe["floats"]}}
        for name in self._recipe["dates"]:
            try:
                columns[name] = pandas.DatetimeIndex(pandas.to_datetime(inputs[name], format="ISO8601")).array
            except ValueError as error:
                raise RequestError(
                    f"column {quote(name)} takes dates such as 2024-12-31: {_first_line(error)}"
                ) from None
        for name, (dtype, refuses_others) in self._categories.items():
            values = inputs[name]
            codes = dtype.categories.get_indexer(values)
            if refuses_others and (others := values[(codes < 0) & (values == values)]).size:
                raise RequestError(f"column {quote(name)}: the model was trained with no {quote(others.tolist()[0])}")
            columns[name] = pandas.Categorical.from_codes(codes, dtype=dtype)
        frame = data_frame(columns, self._recipe["texts"])
        frame.columns = _labels(tuple(columns))
        return frame if form == "frame" else frame.to_numpy()

    def _outputs(self, table: Any) -> dict[str, Any]:
        prediction, scores = np.asarray(self._estimator.predict(table)), None
        if self._objective in ("binary", "multiclass", "multiclassova"):  # a bare booster gives only probabilities
            scores = np.stack([1 - prediction, prediction], axis=1) if prediction.ndim == 1 else prediction
            prediction = scores.argmax(axis=1)
        elif hasattr(self._estimator, "predict_proba"):
            scores = self._estimator.predict_proba(table)
        if isinstance(scores, list):  # one for each of several targets
            if len({one.shape for one in scores}) > 1:
                return {"prediction": prediction, **{f"probabilities-{at}": one for at, one in enumerate(scores)}}
            scores = np.stack(scores, axis=1)
        return {"prediction": prediction} if scores is None else {"prediction": prediction, "probabilities": scores}


@lru_cache(maxsize=8)
def _labels(names: tuple[str, ...]) -> Any:
    """scikit-learn looks columns up again and again, which is slow in a new index of Arrow's strings."""
    import pandas

    return pandas.Index(names, object)


def library_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def load_estimator(path: Path) -> tuple[Any, list[str]]:
    """Also gives what its user should know: above all, that another release of its library saved it."""
    content = path.read_bytes()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            return _loaded(path, content), _remarks(content, caught)
        except ImportError as error:
            if error.name in ("pandas", "sklearn", "joblib", "skops", "xgboost", "lightgbm"):
                raise ConfigError(f"the model needs {error.name}; install torchserve-envelopes[tables]") from error
            raise
        except Exception as error:
            if remarks := _remarks(content, caught):
                raise ConfigError(f"{_first_line(error)}. {' '.join(remarks)}") from None
            if "__main__" in str(error):
                raise ConfigError(
                    f"the model has code from the script that saved it ({str(error).partition(' on <')[0]}); move that "
                    "into a module, save the model again, and add the module with --extra-files"
                ) from None
            raise


def _loaded(path: Path, content: bytes) -> Any:
    if content.startswith(b"PK"):
        skops = import_module("skops.io")
        types = skops.get_untrusted_types(data=content)
        if others := [name for name in types if not _TRUSTED_IN_SKOPS.fullmatch(name)]:
            raise ConfigError(f"the skops file would run {', '.join(others)}; if you trust that, save it with joblib")
        estimator = skops.loads(content, trusted=types)
    elif content.startswith(b"tree"):
        estimator = import_module("lightgbm").Booster(model_str=content.decode().replace("\r\n", "\n"))
    elif content.lstrip().startswith(b"{"):
        estimator = import_module("xgboost").Booster(model_file=bytearray(content.lstrip()))
    else:
        estimator = import_module("joblib").load(path)
    return (
        _as_estimator(estimator) if library_of(estimator) == "xgboost" and not hasattr(estimator, "fit") else estimator
    )


def _as_estimator(booster: Any) -> Any:
    """An XGBoost booster as the estimator that saved it, or else the one that suits its objective."""
    import xgboost

    kind = json.loads(booster.attr("scikit_learn") or "{}").get("_estimator_type")
    if kind is None:
        objective = json.loads(booster.save_config())["learner"]["objective"]["name"]
        kind = "classifier" if objective in ("binary:logistic", "multi:softprob", "multi:softmax") else "regressor"
        booster.set_attr(best_iteration=None)  # a booster predicts with all its trees, and an estimator would not
    booster.set_attr(scikit_learn=None)
    estimator = xgboost.XGBClassifier() if kind == "classifier" else xgboost.XGBRegressor()
    estimator.load_model(booster.save_raw())
    return estimator.set_params(enable_categorical=True)


def _remarks(content: bytes, caught: list[warnings.WarningMessage]) -> list[str]:
    saved_by, remarks = {}, []
    for warning in (one.message for one in caught if issubclass(one.category, UserWarning)):
        if hasattr(warning, "original_sklearn_version"):
            saved_by["sklearn"] = warning.original_sklearn_version
        else:
            remarks.append(_first_line(warning))
    if content.lstrip().startswith(b"{") and (found := _XGBOOST_RELEASE.search(content[-200:])):
        saved_by["xgboost"] = b".".join(found.groups()).decode()
    elif found := _XGBOOST_BINARY_RELEASE.search(content):
        saved_by["xgboost"] = ".".join(map(str, b"".join(found.groups())))
    elif found := re.match(rb"tree\s+version=v(\d+)", content):
        saved_by["lightgbm"] = found[1].decode()
    for module, release in saved_by.items():
        own = import_module(module).__version__
        if not f"{own}.".startswith(f"{release}."):
            name = module.replace("sklearn", "scikit-learn")
            remarks.append(f"The model was saved by {name} {release}, and this is {own}, whose answers may differ.")
    return list(dict.fromkeys(remarks))


def _first_line(error: object) -> str:
    return _PLACE_IN_XGBOOST.sub("", str(error).strip().partition("\n")[0])[:300]
