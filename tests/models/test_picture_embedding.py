"""Embeddings of pictures, and of texts in the same space, against transformers."""

import base64
import io

import numpy as np
import pytest
import torch
import transformers
from models.test_pictures import PICTURE, encoded, saved_with_processor
from models.tiny import BERT, WORDS, served, word_tokenizer
from packing.tools import loaded, succeeds
from PIL import Image

from envelopes.testing import message

PICTURES = [PICTURE, PICTURE.rotate(90, expand=True), Image.new("RGB", (50, 20), "red")]
FILES = [encoded(picture, "PNG") for picture in PICTURES]
URIS = [f"data:image/png;base64,{base64.b64encode(file).decode()}" for file in FILES]
TEXTS = ["a fine film", "dull", "a dull film " * 30]
VISION = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 8}
PROCESSOR = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}


def embed(handler, **body):
    reply = handler.send(message(body, {"envelopes-dialect": "cohere-embed"}))
    assert reply.status == 200, reply.body
    return reply.json()["embeddings"]["float"]


@pytest.mark.parametrize(
    ("name", "sizes", "output"),
    [
        ("Dinov2Model", VISION, "pooler_output"),
        ("ResNetModel", {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}, "pooler_output"),
        ("CLIPVisionModelWithProjection", {**VISION, "projection_dim": 5}, "image_embeds"),
    ],
)
def test_a_backbone_gives_its_pooled_output(tmp_path, name, sizes, output):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**sizes))
    processor = saved_with_processor(tmp_path, model, **PROCESSOR)
    expected = model(**processor(PICTURES, return_tensors="pt"))[output].flatten(1)
    handler = served(tmp_path, "image-embedding")
    np.testing.assert_allclose(handler.infer({"image": FILES})["embedding"], expected, atol=1e-5)
    np.testing.assert_allclose(embed(handler, images=URIS, input_type="image"), expected, atol=1e-5)


def test_a_pooler_that_would_be_random_is_refused(tmp_path):
    model = transformers.ViTModel(transformers.ViTConfig(**VISION), add_pooling_layer=False)
    saved_with_processor(tmp_path, model, **PROCESSOR)
    with pytest.raises(ValueError, match=r"no weights for .*pooler"):
        served(tmp_path, "image-embedding")


@pytest.mark.parametrize(("name", "padding"), [("CLIPModel", True), ("SiglipModel", "max_length")])
def test_texts_and_pictures_share_a_space(tmp_path, name, padding):
    kind, folder = getattr(transformers, name), tmp_path / "both"
    torch.manual_seed(0)
    text = {**BERT, "eos_token_id": WORDS.index("[SEP]"), "bos_token_id": 2, "pad_token_id": 0}
    model = kind(kind.config_class(text_config=text, vision_config={**VISION, "intermediate_size": 8}))
    processor = saved_with_processor(folder, model, **PROCESSOR)
    tokenizer = word_tokenizer(model_input_names=["input_ids", "attention_mask"][: 1 + (name == "CLIPModel")])
    tokenizer.padding_side = "right"
    tokenizer.save_pretrained(folder)
    tokens = tokenizer(TEXTS, padding=padding, truncation=True, return_tensors="pt")
    expected = model(**tokens, **processor(PICTURES, return_tensors="pt"))
    succeeds("pack", folder, cwd=tmp_path)
    handler = loaded(tmp_path / "model_store/both.mar")
    for inputs, vectors in [({"text": TEXTS}, expected.text_embeds), ({"image": FILES}, expected.image_embeds)]:
        np.testing.assert_allclose(
            handler.infer(inputs, {"normalize_embeddings": True})["embedding"], vectors, atol=1e-5
        )
    found = [embed(handler, texts=TEXTS, input_type="search_query", truncate="END"), embed(handler, images=URIS)]
    texts, pictures = (torch.nn.functional.normalize(torch.tensor(one)) for one in found)
    np.testing.assert_allclose(texts @ pictures.T, expected.text_embeds @ expected.image_embeds.T, atol=1e-5)
    for sent, vectors in zip((TEXTS, URIS), found):  # with no modality
        reply = handler.send(message({"input": sent}, {"envelopes-dialect": "openai-embeddings"}))
        np.testing.assert_allclose([one["embedding"] for one in reply.json()["data"]], vectors, atol=1e-5)
    whole = handler.send(message(FILES[0], {"content-type": "image/png", "accept": "application/x-npy"}))
    np.testing.assert_allclose(np.load(io.BytesIO(whole.body))[0], found[1][0], atol=1e-5)
    for inputs in ({"text": ["a"], "image": FILES[:1]}, {"words": ["a"]}, {"text": np.ones(1)}):
        with pytest.raises(AssertionError, match=r"400.*one BYTES input, named text or image"):
            handler.infer(inputs)


@pytest.mark.slow
def test_the_real_dinov2(tmp_path):
    succeeds("pack", "facebook/dinov2-small", "--name", "m", cwd=tmp_path)
    processor = transformers.AutoImageProcessor.from_pretrained("facebook/dinov2-small", backend="pil")
    pipeline = transformers.pipeline("image-feature-extraction", "facebook/dinov2-small", image_processor=processor)
    expected = np.concatenate(pipeline(PICTURES, pool=True))
    np.testing.assert_allclose(embed(loaded(tmp_path / "model_store/m.mar"), images=URIS), expected, atol=1e-3)


@pytest.mark.slow
def test_the_real_siglip(tmp_path):
    name = "google/siglip-base-patch16-224"
    succeeds("pack", name, "--name", "m", cwd=tmp_path)
    handler, model = loaded(tmp_path / "model_store/m.mar"), transformers.AutoModel.from_pretrained(name)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        TEXTS, padding="max_length", truncation=True, return_tensors="pt"
    )
    pixels = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")(PICTURES, return_tensors="pt")
    with torch.no_grad():
        expected = model(**tokens, **pixels)
    for inputs, vectors in [({"text": TEXTS}, expected.text_embeds), ({"image": FILES}, expected.image_embeds)]:
        np.testing.assert_allclose(
            handler.infer(inputs, {"normalize_embeddings": True})["embedding"], vectors, atol=1e-5
        )
