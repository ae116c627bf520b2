"""An archive must load in every later release. `fixtures/format-1.mar` was written by 0.1.0: never write it again."""

import importlib.util
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from envelopes import packed
from envelopes.testing import LocalModel

ARCHIVE = Path(__file__).parent / "fixtures" / "format-1.mar"
INPUTS = {"xs.0": np.float32([[1, 2]]), "xs.1": np.float32([[10, 20]]), "by.ids": np.int64([[2]]), "k": np.int64(3)}


def stored(folder, **changes):
    """Its model gives `{"sum": (xs[0] + xs[1]) * k, "found": [10, 20, 30][by["ids"]]}`."""
    with zipfile.ZipFile(ARCHIVE) as file:
        file.extractall(folder)
    recipe = folder / "envelopes-model.json"
    recipe.write_text(json.dumps({**json.loads(recipe.read_text()), **changes}))
    spec = importlib.util.spec_from_file_location("stored_handler", folder / "envelopes_handler.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return LocalModel(module.handle, model_dir=folder, serialized_file="model.pt")


def test_format_1_loads_and_answers(tmp_path):
    outputs = stored(tmp_path).infer(INPUTS)
    assert {name: array.tolist() for name, array in outputs.items()} == {"sum": [[33, 66]], "found": [[30]]}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"axes": [{"input": "xs.0", "axis": 0, "min": 3, "max": None, "symbol": "s0"}]}, "at least 3"),
        ({"table_sizes": {"by.ids": 2}}, "0 to 1"),
    ],
)
def test_format_1_keeps_the_limits_of_an_export(tmp_path, changes, cause):
    with pytest.raises(AssertionError, match=f"400.*{cause}"):
        stored(tmp_path, **changes).infer(INPUTS)


@pytest.mark.parametrize("changes", [{"format_version": 3}, {"kind": "speech"}])
def test_a_later_format_asks_for_an_upgrade(tmp_path, changes):
    with pytest.raises(ValueError, match="upgrade torchserve-envelopes"):
        stored(tmp_path, **changes)


def test_archives_can_depend_on_one_name_only():
    assert packed.__all__ == ["entry_point"]
