"""`--optimize` on Hugging Face models."""

import io
import re
import zipfile

import numpy as np
import onnx
import pytest
import torch
import transformers
from models.tiny import BERT, TEXTS, alone, saved, word_tokenizer
from packing.tools import loaded, succeeds
from PIL import Image

from envelopes._archive import read_archive
from envelopes._cli.packing_options import FLAGS, read_order
from envelopes._engine.plan import plan_for
from envelopes._pack import packer
from envelopes._pack.trial_process import TrialProcess

WIDE = {**BERT, "hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.1}


@pytest.fixture
def trial():
    with TrialProcess(False, is_reused=True) as process:
        yield process


def packed(folder, level):
    said = succeeds("pack", folder / "m", "--optimize", level, "--name", level, cwd=folder)
    assert level == "off" or "times as fast" in said, said
    return loaded(folder / f"model_store/{level}.mar")


def mean_vectors(model, tokenizer):
    return torch.cat([alone(model, tokenizer, text).last_hidden_state.mean(1) for text in TEXTS])


def test_an_embedder_is_exported_once_for_two_starts_and_holds_its_weights_once(tmp_path, caplog, trial):
    expected = mean_vectors(*saved(tmp_path / "m", "BertModel", transformers.BertConfig(**WIDE)))
    options = {**dict.fromkeys(FLAGS), "sample_input": (), "extra_files": (), "optimize": "exact"}
    order = read_order(str(tmp_path / "m"), options, tmp_path / "store", True, False)._replace(cache=tmp_path / "cache")

    def is_exported():
        progress = []
        _, findings = packer.pack(order, trial, set(), progress.append)
        assert "It runs on ONNX Runtime" in findings.notes[-1]
        return bool(progress)

    assert [is_exported(), is_exported()] == [True, False]
    path = tmp_path / "store/m.mar"
    sizes = {one.filename: one.file_size for one in zipfile.ZipFile(path).infolist()}
    assert sizes["envelopes-graph.data"] < sizes["model.safetensors"] / 20
    graph = onnx.load_from_string(zipfile.ZipFile(path).read("envelopes-graph.onnx")).graph
    (attention,) = [node for node in graph.node if node.op_type == "Attention"]
    assert onnx.helper.get_node_attr_value(attention, "q_num_heads") == 2
    model = loaded(path)
    np.testing.assert_allclose(model.infer({"text": TEXTS})["embedding"], expected, atol=1e-5)
    model.assert_same_in_batch([{"text": [text]} for text in TEXTS])
    assert "torch" not in caplog.text

    changed = transformers.AutoModel.from_pretrained(tmp_path / "m").requires_grad_(False)
    changed.embeddings.position_embeddings.weight[31] += 1  # which the sample does not reach
    changed.save_pretrained(tmp_path / "m")
    assert is_exported()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("Qwen3Model", transformers.Qwen3Config(**WIDE, num_key_value_heads=1, head_dim=16)),  # rotary positions
        ("T5EncoderModel", transformers.T5Config(vocab_size=13, d_model=32, d_kv=8, d_ff=32, num_layers=1)),  # a bias
    ],
)
def test_other_kinds_of_attention_are_exported(tmp_path, architecture, config):
    words = word_tokenizer(model_input_names=["input_ids", "attention_mask"])
    expected = mean_vectors(*saved(tmp_path / "m", architecture, config, words))
    np.testing.assert_allclose(packed(tmp_path, "exact").infer({"text": TEXTS})["embedding"], expected, atol=1e-5)


@pytest.mark.parametrize("level", ["int8", "bf16"])
def test_a_lossy_embedder_is_close(tmp_path, level):
    expected = mean_vectors(*saved(tmp_path / "m", "BertModel", transformers.BertConfig(**WIDE)))
    model = packed(tmp_path, level)
    found = model.infer({"text": TEXTS})["embedding"]
    assert 1e-5 < np.abs(found - expected.numpy()).max() < 0.05
    if level == "int8":
        assert found.tolist() == [model.infer({"text": [text]})["embedding"][0].tolist() for text in TEXTS]


def test_a_slow_model_gets_a_batch_size_that_torchserve_reads_too(tmp_path):
    saved(tmp_path / "m", "BertModel", transformers.BertConfig(**{**BERT, "num_hidden_layers": 30}))
    succeeds("pack", "m", "--optimize", "off", cwd=tmp_path)
    archive = read_archive(tmp_path / "model_store/m.mar")
    assert archive.config == {"batchSize": 32, "maxBatchDelay": 1}
    settings = plan_for(archive, {"default_response_timeout": "600"}).settings
    assert (settings.batch_size, settings.max_batch_delay, settings.response_timeout) == (32, 0, 600)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "inputs"),
    [
        ("BertForSequenceClassification", {"text": TEXTS}),
        ("BertForTokenClassification", {"text": TEXTS}),
        ("BertForMaskedLM", {"text": [f"[MASK] {text}" for text in TEXTS]}),
        ("BertForQuestionAnswering", {"question": ["a"], "context": ["film", TEXTS[0], TEXTS[3]]}),
        ("ResNetForImageClassification", None),
    ],
)
def test_each_task_keeps_its_answers(tmp_path, caplog, architecture, inputs):
    if inputs:
        saved(tmp_path / "m", architecture)
    else:
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
        transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "m")
        transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}).save_pretrained(tmp_path / "m")
        Image.linear_gradient("L").save(file := io.BytesIO(), "PNG")
        inputs = {"image": [file.getvalue()] * 5}
    found, expected = (packed(tmp_path, level).infer(inputs) for level in ("exact", "off"))
    for name, array in expected.items():
        if array.dtype.kind == "f":
            np.testing.assert_allclose(found[name], array, atol=1e-4)
        else:
            assert without_scores(found[name]) == without_scores(array)
    assert "on torch" not in caplog.text


def without_scores(array):
    return re.sub(r"\d\.\d+", "", str(array.tolist()))
