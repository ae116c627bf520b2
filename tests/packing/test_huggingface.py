"""Packs Hugging Face models with the command. Each task's answers are tested in tests/models."""

import json
import zipfile
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from models.tiny import BERT, alone, saved, served
from packing.tools import export, fails, loaded, succeeds, tensors_of

from envelopes._pack.errors import PackError
from envelopes._pack.hub import downloaded


def test_a_folder_is_packed_without_the_trainers_files_and_may_take_pairs(tmp_path):
    model, tokenizer = saved(tmp_path / "ranker", "BertForSequenceClassification")
    for name in ("optimizer.pt", "training_args.bin", "pytorch_model.bin", "modeling.py", "data_config.json"):
        (tmp_path / "ranker" / name).write_text("unused")
    (tmp_path / "pairs.csv").write_text("text,text_pair\na film,dull\n")
    succeeds("pack", "ranker/", "--sample-input", "pairs.csv", cwd=tmp_path)
    path = tmp_path / "model_store/ranker.mar"
    with zipfile.ZipFile(path) as file:
        assert not any(file.read(name) == b"unused" for name in file.namelist())
    found = loaded(path).infer({"text": ["a film"], "text_pair": ["fine"]})
    np.testing.assert_allclose(found["logits"], alone(model, tokenizer, "a film", "fine").logits, atol=1e-5)


def test_pack_says_when_padding_would_change_the_answers(tmp_path):
    config = transformers.ConvBertConfig(**BERT, embedding_size=8, pad_token_id=0)
    saved(tmp_path / "conv", "ConvBertForSequenceClassification", config)
    printed = succeeds("pack", "conv", cwd=tmp_path)
    assert "Each text runs through this model by itself" in printed


def test_a_model_that_cannot_be_served_says_why(tmp_path):
    saved(tmp_path, "BertForNextSentencePrediction")
    assert "no handler for BertForNextSentencePrediction" in fails("pack", tmp_path, cwd=tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "architectures": ["BertForSequenceClassification"]}))
    with pytest.raises(ValueError, match=r"no weights for .*classifier"):
        served(tmp_path, "text-classification")
    line = fails("pack", "absent/model", cwd=tmp_path, environment={"HF_HUB_OFFLINE": "1"})
    assert "'absent/model' is no file or folder here" in line


def test_a_file_that_the_hub_lists_and_does_not_give_is_named(tmp_path, monkeypatch):
    def download(model_id, name, revision=None):
        if name != "config.json":
            raise OSError("404")
        return tmp_path / name

    listed = SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in ("config.json", "vocab.txt")])
    monkeypatch.setattr(huggingface_hub, "model_info", lambda model_id: listed)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert downloaded("some/model", ["*.json"]) == tmp_path
    with pytest.raises(PackError, match=r"^could not download vocab\.txt of some/model \(OSError: 404\)$"):
        downloaded("some/model", ["*.txt"])


def test_an_exported_transformers_model_keeps_its_output_names(tmp_path):
    model, _ = saved(tmp_path, "BertForSequenceClassification")
    export(model, tmp_path / "m.pt2", (), {"input_ids": torch.ones(2, 5, dtype=torch.int64)})
    succeeds("pack", "m.pt2", cwd=tmp_path)
    assert tensors_of(Path(tmp_path, "model_store/m.mar"))[1] == {"logits": ("FP32", [2, 2])}
