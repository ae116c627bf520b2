"""A table with every kind of column, and a quick way to pack models of it."""

import io
import json
import os
from pathlib import Path

import numpy as np
import pandas
from packing.tools import loaded
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from envelopes._cli.pack import pack
from envelopes._cli.packing_options import read_order
from envelopes._pack import packer
from envelopes._pack.errors import PackError
from envelopes._pack.trial.__main__ import _answer_and_exit
from envelopes._pack.trial_process import Findings

AS_JSON = {"Content-Type": "text/csv", "Accept": "application/json"}


def _text():
    random, count = np.random.default_rng(0), 240
    table = pandas.DataFrame(
        {
            "id": 2**60 + random.integers(0, 4, count),
            "age": random.integers(18, 80, count),
            "my plan": random.choice(["basic", "plus, yearly", "på prøve", "zen", "åå"], count),
            "region": random.choice(["EU", "NA", "SA"], count),
            "zip": random.choice(["01234", "00501", "98101"], count),
            "spend": np.where(random.random(count) < 0.2, np.nan, random.random(count) * 90),
            "fine": 1 + random.integers(0, 2, count) * 1e-12,
            "is_new": random.random(count) < 0.5,
            "agreed": random.choice(np.array([True, False, None]), count),
            "joined": random.choice(pandas.date_range("2024-01-01", periods=40).strftime("%Y-%m-%d"), count),
        }
    )
    return table.to_csv(index=False)


TEXT = _text()
TABLE = pandas.read_csv(io.StringIO(TEXT))
# Every column counts, so that a misread one shows.
TARGET = (
    sum(pandas.factorize(TABLE[name])[0] % 3 for name in TABLE if name not in ("age", "spend"))
    + ((TABLE.age > 40) + 2 * (TABLE.spend.fillna(99) > 45)).to_numpy()
)
CLASSES = np.array(["leaves", "stays", "øker"])[TARGET % 3]


def encoded(estimator):
    texts = make_pipeline(SimpleImputer(strategy="constant", fill_value="?"), OneHotEncoder(handle_unknown="ignore"))
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["id", "my plan", "zip", "is_new", "agreed", "joined"]),
        (texts, ["region"]),
        (make_pipeline(SimpleImputer(), StandardScaler()), ["age", "spend", "fine"]),
        sparse_threshold=0,
    )
    return make_pipeline(columns, estimator)


class _ForkedTrial:
    """This process has imported the libraries already."""

    def run(self, plan, say):
        file = Path(plan.folder).with_name("answer")
        if not (child := os.fork()):
            _answer_and_exit(plan.to_json(), file, os.open(os.devnull, os.O_WRONLY))
        os.waitpid(child, 0)
        answer = json.loads(file.read_text())
        if "error" in answer:
            raise PackError(answer["error"])
        return Findings(**answer)


def packed(*arguments, sample=None):
    """The loaded archive, with pack's `notes`. `sample` is a CSV's text."""
    if sample is not None:
        Path("sample.csv").write_text(sample, "utf-8")
        arguments += ("--sample-input", "sample.csv")
    options = pack.make_context("pack", list(arguments)).params
    path, findings = packer.pack(
        read_order(options["model"], options, Path("store"), True, False), _ForkedTrial(), set(), print
    )
    model = loaded(path)
    model.notes = " ".join(findings.notes)
    return model


def assert_as_library(answer, model, table):
    expected = np.asarray(model.predict(table))
    found = np.array([one.decode() if isinstance(one, bytes) else one for one in answer["prediction"]])
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, 1e-6, 1e-9)
    else:
        assert found.tolist() == expected.tolist()
    assert ("probabilities" in answer) == hasattr(model, "predict_proba")
    if "probabilities" in answer:
        np.testing.assert_allclose(answer["probabilities"], model.predict_proba(table), 1e-6, 1e-9)


def scored(model, text):
    reply = model.send(text, AS_JSON)
    assert reply.status == 200, reply.body
    return reply.json() if isinstance(reply.json(), dict) else {"prediction": reply.json()}
