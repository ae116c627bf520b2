"""Each Hugging Face task, on a tiny model with random weights, against calling that model directly."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from packing.tools import export, fails, loaded, succeeds, tensors_of
from PIL import Image

from envelopes import packed
from envelopes._packing import huggingface
from envelopes.testing import LocalModel

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "fine", "dull", "film"]
TEXTS = ["a fine fine film", "dull", "", "a dull film " * 30]
SIZES = {"vocab_size": len(WORDS), "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT = {**SIZES, "intermediate_size": 8, "max_position_embeddings": 32, "initializer_range": 0.5}


def saved(folder, architecture, config=None):
    torch.manual_seed(0)
    model = getattr(transformers, architecture)(config or transformers.BertConfig(**BERT)).eval()
    model.save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    tokenizer = transformers.BertTokenizer.from_pretrained(folder, padding_side="left", model_max_length=32)
    tokenizer.save_pretrained(folder)
    return model.requires_grad_(False), tokenizer


def served(folder, recipe):
    """`recipe` is spelled out by each test, since archives hold it and so it may never change."""
    assert huggingface.recipe(folder) == recipe
    (folder / "envelopes-model.json").write_text(json.dumps({"format_version": 1, **recipe}))
    return LocalModel(packed.entry_point(str(folder / "handler.py")), model_dir=folder, config={"batchSize": 4})


def alone(model, tokenizer, *texts):
    return model(**tokenizer(*texts, truncation=True, return_tensors="pt"))


def test_a_classifier_answers_each_text_of_a_batch_as_alone(tmp_path):
    model, tokenizer = saved(tmp_path, "BertForSequenceClassification")
    handler = served(tmp_path, {"kind": "text-classification"})
    found = handler.infer({"text": TEXTS * 10})
    logits = torch.cat([alone(model, tokenizer, text).logits for text in TEXTS * 10])
    np.testing.assert_allclose(found["logits"], logits, atol=1e-5)
    np.testing.assert_allclose(found["score"], logits.softmax(1).amax(1), atol=1e-5)
    assert found["label"].tolist() == [b"LABEL_%d" % index for index in logits.argmax(1)]
    handler.assert_same_in_batch([{"text": ["dull"]}, {"text": [b"\xff"]}, {"text": TEXTS}])
    with pytest.raises(AssertionError, match=r"400.*element 1 is not UTF-8"):
        handler.infer({"text": [b"a", b"\xff"]})


def test_a_long_text_is_cut_to_the_positions_that_roberta_can_use(tmp_path):
    config = transformers.RobertaConfig(**BERT, pad_token_id=0)
    model, tokenizer = saved(tmp_path, "RobertaForSequenceClassification", config)
    found = served(tmp_path, {"kind": "text-classification"}).infer({"text": TEXTS[3:]})
    expected = model(**tokenizer(TEXTS[3], truncation=True, max_length=31, return_tensors="pt")).logits
    np.testing.assert_allclose(found["logits"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("switch", "mode", "pool"),
    [
        ("cls_token", "cls", lambda vectors: vectors[0]),
        ("max_tokens", "max", lambda vectors: vectors.amax(0)),
        ("mean_tokens", "mean", lambda vectors: vectors.mean(0)),
        ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", lambda vectors: vectors.sum(0) / len(vectors) ** 0.5),
        ("weightedmean_tokens", "weightedmean", lambda v: np.average(v.numpy(), 0, range(1, len(v) + 1))),
        ("lasttoken", "lasttoken", lambda vectors: vectors[-1]),
    ],
)
def test_embeddings_are_pooled_as_the_model_says(tmp_path, switch, mode, pool):
    model, tokenizer = saved(tmp_path, "BertModel")
    steps = [{"type": "models.Transformer", "path": ""}, {"type": "models.Pooling", "path": "1"}]
    (tmp_path / "modules.json").write_text(json.dumps(steps))
    (tmp_path / "1").mkdir()
    (tmp_path / "1/config.json").write_text(json.dumps({f"pooling_mode_{switch}": True}))
    settings = {"pooling": [mode], "normalize": False, "max_tokens": None, "lower_case": False, "prompt": ""}
    found = served(tmp_path, {"kind": "text-embedding", **settings}).infer({"text": TEXTS})
    expected = [pool(alone(model, tokenizer, text).last_hidden_state[0]) for text in TEXTS]
    np.testing.assert_allclose(found["embedding"], np.stack(expected), atol=1e-4)


def test_a_mask_is_filled(tmp_path):
    model, tokenizer = saved(tmp_path, "BertForMaskedLM")
    handler = served(tmp_path, {"kind": "fill-mask"})
    found = handler.infer({"text": ["a fine fine [MASK]", "[MASK] film"]})
    scores, ids = alone(model, tokenizer, "[MASK] film").logits[0, 1].softmax(0).topk(5)
    np.testing.assert_allclose(found["score"][1], scores, atol=1e-5)
    assert found["token"][1].tolist() == [WORDS[id].encode() for id in ids]
    with pytest.raises(AssertionError, match=r"400.*must hold \[MASK\] once"):
        handler.infer({"text": ["a film"]})


def test_tokens_are_classified(tmp_path):
    model, tokenizer = saved(tmp_path, "BertForTokenClassification")
    pipeline = transformers.pipeline("ner", model, tokenizer=tokenizer, aggregation_strategy="simple")
    handler = served(tmp_path, {"kind": "token-classification"})
    found = handler.send({"instances": [{"text": text} for text in TEXTS]}).json()["predictions"]
    assert [entity["word"] for entity in found[0]] == [entity["word"] for entity in pipeline(TEXTS[0])] != []
    assert found[2] == []


def test_text_is_generated_greedily(tmp_path):
    config = transformers.GPT2Config(**SIZES, n_positions=32, initializer_range=1.0, bos_token_id=2, eos_token_id=3)
    model, tokenizer = saved(tmp_path, "GPT2LMHeadModel", config)
    handler = served(tmp_path, {"kind": "text-generation"})
    ids = tokenizer("a fine", return_tensors="pt")["input_ids"]
    expected = tokenizer.decode(model.generate(ids, max_new_tokens=5)[0, ids.shape[1] :], skip_special_tokens=True)
    found = handler.infer({"text": ["dull", "a fine"]}, {"max_new_tokens": 5})
    assert found["generated_text"][1].decode() == expected != ""
    for inputs, parameters in [({"text": TEXTS[3:]}, {}), ({"text": ["a"]}, {"max_new_tokens": 0})]:
        with pytest.raises(AssertionError, match="400"):
            handler.infer(inputs, parameters)


def encoded(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
    model = transformers.ResNetForImageClassification(config).eval().requires_grad_(False)
    model.save_pretrained(folder)
    settings = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 16}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    handler = served(folder, {"kind": "image-classification"})
    return handler, lambda image: model(**processor(image, return_tensors="pt")).logits[0]


PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8))


def test_pictures_are_read_upright_and_in_colour(vision):
    handler, directly = vision
    sideways = Image.Exif()
    sideways[0x0112] = 6
    files = [
        encoded(PICTURE.transpose(Image.Transpose.ROTATE_90), "PNG", exif=sideways),
        encoded(PICTURE.convert("RGBA"), "PNG"),
        encoded(PICTURE.convert("L"), "BMP"),
    ]
    expected = [directly(PICTURE), directly(PICTURE), directly(PICTURE.convert("L").convert("RGB"))]
    np.testing.assert_allclose(handler.infer({"image": files})["logits"], np.stack(expected), atol=1e-5)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"\xff\x00", "element 1 is not an image"),
        (b"aGVsbG8=", "mark base64"),
        (encoded(PICTURE, "JPEG")[:-200], "element 1 is a damaged image"),
        (encoded(Image.new("1", (1, 500)), "PNG"), "is 1 by 500 pixels"),
        (encoded(Image.new("1", (9000, 9000)), "PNG"), "is 9000 by 9000 pixels"),
    ],
    ids=["noise", "base64", "cut", "thin", "huge"],
)
def test_a_bad_picture_is_the_callers_fault(vision, file, cause):
    with pytest.raises(AssertionError, match=f"400.*{cause}"):
        vision[0].infer({"image": [encoded(PICTURE, "JPEG"), file]})


def test_a_folder_is_packed_without_the_trainers_files_and_may_take_pairs(tmp_path):
    model, tokenizer = saved(tmp_path / "ranker", "BertForSequenceClassification")
    for name in ("optimizer.pt", "training_args.bin", "pytorch_model.bin", "modeling.py", "train.json"):
        (tmp_path / "ranker" / name).write_text("unused")
    (tmp_path / "pairs.csv").write_text("text,text_pair\na film,dull\n")
    succeeds("pack", "ranker/", "--sample-input", "pairs.csv", cwd=tmp_path)
    path = tmp_path / "model_store/ranker.mar"
    with zipfile.ZipFile(path) as file:
        assert not any(file.read(name) == b"unused" for name in file.namelist())
    found = loaded(path, tmp_path / "unpacked").infer({"text": ["a film"], "text_pair": ["fine"]})
    np.testing.assert_allclose(found["logits"], alone(model, tokenizer, "a film", "fine").logits, atol=1e-5)


def test_a_model_that_cannot_be_served_says_why(tmp_path):
    saved(tmp_path, "BertForQuestionAnswering")
    assert "no handler for BertForQuestionAnswering" in fails("pack", tmp_path, cwd=tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "architectures": ["BertForSequenceClassification"]}))
    with pytest.raises(ValueError, match=r"no weights for .*classifier"):
        served(tmp_path, {"kind": "text-classification"})
    line = fails("pack", "absent/model", cwd=tmp_path, environment={"HF_HUB_OFFLINE": "1"})
    assert "'absent/model' is no file or folder here" in line


def test_an_exported_transformers_model_keeps_its_output_names(tmp_path):
    model, _ = saved(tmp_path, "BertForSequenceClassification")
    export(model, tmp_path / "m.pt2", (), {"input_ids": torch.ones(2, 5, dtype=torch.int64)})
    succeeds("pack", "m.pt2", cwd=tmp_path)
    assert tensors_of(Path(tmp_path, "model_store/m.mar"))[1] == {"logits": ("FP32", [2, 2])}
