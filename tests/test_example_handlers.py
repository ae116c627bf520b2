import numpy as np
import pytest
import torch
from support.wire import entry, error, v2

from envelopes.testing import LocalModel
from handlers import training
from handlers.language import LanguageHandler
from handlers.spiral import SpiralHandler


def loaded(handler, save, file):
    save(file)
    return LocalModel(handler, config={"batchSize": 4}, model_dir=file.parent, serialized_file=file.name)


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    return loaded(LanguageHandler, training.save_language_model, tmp_path_factory.mktemp("language") / "model.pt")


@pytest.fixture(scope="module")
def spiral(tmp_path_factory):
    pytest.importorskip("torch", "2.2", "the example is exported with a dynamic axis")
    return loaded(SpiralHandler, training.save_spiral_model, tmp_path_factory.mktemp("spiral") / "model.pt2")


def test_language_of_unseen_sentences(language):
    texts = ["where is the nearest station", "où est la gare la plus proche", "wo ist der nächste Bahnhof"]
    assert language.infer({"text": texts})["text"].tolist() == [b"English", b"French", b"German"]
    language.assert_same_in_batch([{"text": texts}, {"text": [""]}, {"text": [b"guten Morgen"]}])


def test_language_still_takes_plain_requests(language):
    assert language.send("the weather was good", {"Content-Type": "text/plain"}).body == b"English"


def test_spiral_finds_the_arm(spiral):
    arms = torch.arange(30) % 3
    points = training.spiral_points(arms, torch.linspace(0.2, 0.95, 30))
    found = spiral.infer({"points": points})
    assert found["arm"].tolist() == arms.tolist()
    assert np.allclose(found["probabilities"].sum(axis=1), 1)
    spiral.assert_same_in_batch([{"points": points[:1]}, {"points": points[1:]}])


def test_spiral_refuses_a_point_at_infinity(spiral):
    assert error(spiral.send(v2(entry("points", [0, float("inf")], [1, 2]))), 400) == "points must be finite"
