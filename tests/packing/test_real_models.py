"""Models from Hugging Face on a plain TorchServe with no access to the hub, against calling them directly.

The smallest always runs. ALL_REAL_MODELS=1 adds the other two, which are a download of 370 MB.
"""

import io
import os

import numpy as np
import pytest
import requests
import torch
import transformers
from packing.tools import succeeds
from PIL import Image
from support.rig import together, torchserve

from envelopes import Client

MODELS = {"embedder": "sentence-transformers/all-MiniLM-L6-v2"}
if os.environ.get("ALL_REAL_MODELS"):
    MODELS["sentiment"] = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    MODELS["resnet"] = "microsoft/resnet-50"
TEXTS = ["Fine.", "A dull, slow and joyless film that I could not finish.", "naïve café 🙂", "word " * 700, ""]

pytestmark = pytest.mark.server
opt_in = pytest.mark.skipif(len(MODELS) == 1, reason="set ALL_REAL_MODELS=1")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    (folder / "slow.yaml").write_text("maxBatchDelay: 300")  # so that concurrent requests do share a batch
    for name, model in MODELS.items():
        succeeds("pack", model, "--name", name, "--batch-size", len(TEXTS), "--config-file", "slow.yaml", cwd=folder)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "empty")}
    with torchserve({}, store=folder / "model_store", wait=list(MODELS), environment=offline) as running:
        yield running


def assert_served_as(server, model, values, output, expected):
    """Alone, in one request, and in concurrent requests."""

    def call(*items):
        with Client(server.url) as client:
            return client.infer(model, list(items))[output]

    concurrent = together(*[lambda item=item: call(item) for item in values])
    for found in (np.concatenate([call(item) for item in values]), call(*values), np.concatenate(concurrent)):
        print(model, "largest difference", np.abs(found - expected.numpy()).max())
        np.testing.assert_allclose(found, expected, atol=1e-4 * float(expected.abs().max()))


@torch.no_grad()
def test_embeddings_are_those_of_the_models_card(server):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS["embedder"])
    model = transformers.AutoModel.from_pretrained(MODELS["embedder"])
    tokens = [tokenizer(text, truncation=True, max_length=256, return_tensors="pt") for text in TEXTS]
    expected = torch.nn.functional.normalize(torch.cat([model(**one).last_hidden_state.mean(1) for one in tokens]))
    assert_served_as(server, "embedder", TEXTS, "embedding", expected)
    url = f"{server.url}/predictions/embedder"
    for answer in (
        requests.post(url, data=TEXTS[0], headers={"content-type": "text/plain"}, timeout=60).json(),
        requests.post(url, json={"instances": TEXTS[:1]}, timeout=60).json()["predictions"],
        requests.post(url, json={"inputs": TEXTS[:1]}, timeout=60).json()["outputs"],
    ):
        np.testing.assert_allclose(answer, expected[:1], atol=1e-5)


@opt_in
@torch.no_grad()
def test_sentiment_is_that_of_the_model(server):
    pipeline = transformers.pipeline("text-classification", MODELS["sentiment"])
    tokens = [pipeline.tokenizer(text, truncation=True, return_tensors="pt") for text in TEXTS]
    assert_served_as(server, "sentiment", TEXTS, "logits", torch.cat([pipeline.model(**one).logits for one in tokens]))
    found, expected = Client(server.url).infer("sentiment", TEXTS[:2]), pipeline(TEXTS[:2])
    assert found["label"].tolist() == [b"POSITIVE", b"NEGATIVE"]
    np.testing.assert_allclose(found["score"], [one["score"] for one in expected], atol=1e-5)


@opt_in
@torch.no_grad()
def test_a_jpeg_is_classified_as_by_the_model(server):
    processor = transformers.AutoImageProcessor.from_pretrained(MODELS["resnet"], backend="pil")
    model = transformers.AutoModelForImageClassification.from_pretrained(MODELS["resnet"])
    files = []
    for size in [(640, 480), (100, 300)]:
        Image.effect_mandelbrot(size, (-2, -1, 1, 1), 50).convert("RGB").save(file := io.BytesIO(), "JPEG")
        files.append(file.getvalue())
    logits = model(**processor([Image.open(io.BytesIO(file)) for file in files], return_tensors="pt")).logits
    assert_served_as(server, "resnet", files, "logits", logits)
    answer = requests.post(f"{server.url}/predictions/resnet", data=files[0], timeout=60).json()
    assert answer["label"] == [model.config.id2label[int(logits[0].argmax())]]
