"""`LocalModel.load` and `LocalModel.stream`."""

import asyncio
import gc
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from support.rig import archive
from support.wire import Echo, predicting

from envelopes.testing import LocalModel

HANDLER = """
from envelopes import TensorHandler

class Scaling(TensorHandler):
    def predict(self, inputs):
        import helper

        return inputs["x"] * helper.FACTOR + int(open("offset.txt").read())
"""
ROWS = "def handle(rows, context):\n    return rows and [context.metrics.add_counter('n', 1) or 'hi' for _ in rows]\n"


def packed(folder, factor, code=HANDLER):
    folder.mkdir()
    for name, text in {"handler.py": code, "helper.py": f"FACTOR = {factor}", "offset.txt": "1"}.items():
        (folder / name).write_text(text)
    extras = ["--extra-files", f"{folder}/helper.py,{folder}/offset.txt"]
    return archive(folder, "m", folder / "handler.py", {"batchSize": 2}, options=extras)


def test_archives_with_the_same_module_names_stay_apart_and_leave_no_trace(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "helper", np)
    before = os.getcwd(), list(sys.path)
    double, triple = (LocalModel.load(packed(tmp_path / str(factor), factor)) for factor in (2, 3))
    x = {"x": np.array([[10]])}
    assert [model.infer(x)["output-0"].item() for model in (double, triple, double)] == [21, 31, 21]
    double.assert_same_in_batch([x, x])
    assert ((os.getcwd(), sys.path), sys.modules["helper"], "handler" in sys.modules) == (before, np, False)
    folder = Path(double._host.context.system_properties["model_dir"])
    del double
    gc.collect()
    assert not folder.exists()


def test_a_row_handlers_archive_gets_an_envelope(tmp_path):
    model = LocalModel.load(str(packed(tmp_path / "rows", 1, ROWS)))
    assert (model.send({"instances": [1]}).json(), model.send(b"raw").body) == ({"predictions": ["hi"]}, b"hi")


def test_what_cannot_be_loaded_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"absent\.mar"):
        LocalModel.load(tmp_path / "absent.mar")
    with pytest.raises(ImportError, match="no_such_library"):
        LocalModel.load(packed(tmp_path / "broken", 1, "import no_such_library"))


def test_a_stream_is_made_as_it_is_read_and_stops_with_its_reader():
    made = []

    def predict(inputs, parameters):
        try:
            for count in range(100):
                made.append(count)
                yield {"count": np.array([count])}
        finally:
            made.append("closed")

    pieces = LocalModel(predicting(predict)).stream({"x": np.ones(1)})
    assert ([next(pieces)["count"].item() for _ in range(2)], made) == ([0, 1], [0, 1])
    pieces.close()
    assert made == [0, 1, 2, "closed"]


def test_an_error_ends_a_stream_and_a_whole_answer_is_one_piece():
    pieces = LocalModel(predicting(lambda *_: ([1 // n] for n in (1, 0)))).stream({"x": np.ones(1)})
    assert next(pieces)["output-0"].tolist() == [1]
    with pytest.raises(AssertionError, match=r"500.*ZeroDivisionError"):
        next(pieces)
    assert [piece["x"].tolist() for piece in LocalModel(Echo).stream({"x": np.ones(1)})] == [[1]]


def test_an_async_handler_runs_in_a_notebook():
    class Handler:
        def initialize(self, context):
            pass

        async def handle(self, rows, context):
            await asyncio.sleep(0)
            return [1]

    async def cell():
        return LocalModel(Handler).infer({"x": np.ones(1)})["x"].tolist()

    assert asyncio.run(cell()) == [1]
