"""A real embedder on a plain TorchServe with no access to the hub, against sentence-transformers."""

import numpy as np
import pytest
import requests
from packing.tools import succeeds
from sentence_transformers import SentenceTransformer
from support.rig import together, torchserve

from envelopes import Client

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["Fine.", "A dull, slow and joyless film that I could not finish.", "naïve café 🙂", "word " * 700, ""]

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    (folder / "slow.yaml").write_text("maxBatchDelay: 300")  # so that concurrent requests do share a batch
    succeeds(
        "pack",
        MODEL,
        "--name",
        "embedder",
        "--optimize",
        "off",
        "--batch-size",
        len(TEXTS),
        "--config-file",
        "slow.yaml",
        cwd=folder,
    )
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "empty")}
    with torchserve({}, store=folder / "model_store", wait=["embedder"], environment=offline) as running:
        yield running.url


def test_embeddings_alone_together_and_in_every_dialect(url):
    def call(*texts):
        with Client(url) as client:
            return client.infer("embedder", list(texts))["embedding"]

    expected = SentenceTransformer(MODEL).encode(TEXTS)
    concurrent = together(*[lambda text=text: call(text) for text in TEXTS])
    for found in (np.concatenate([call(text) for text in TEXTS]), call(*TEXTS), np.concatenate(concurrent)):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    route = f"{url}/predictions/embedder"
    for answer in (
        requests.post(route, data=TEXTS[0], headers={"content-type": "text/plain"}, timeout=60).json(),
        requests.post(route, json={"instances": TEXTS[:1]}, timeout=60).json()["predictions"],
        requests.post(route, json={"inputs": TEXTS[:1]}, timeout=60).json()["outputs"],
    ):
        np.testing.assert_allclose(answer, expected[:1], atol=1e-5)
    as_openai = requests.post(
        route, json={"input": TEXTS[0]}, headers={"envelopes-dialect": "openai-embeddings"}, timeout=60
    )
    np.testing.assert_allclose(as_openai.json()["data"][0]["embedding"], expected[0], atol=1e-5)
