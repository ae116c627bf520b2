"""What TEI's and Cohere's routes ask of a packed model, and repositories whose only weights are an ONNX graph."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from models.tiny import BERT, TEXTS, edit, saved, served, served_by_recipe
from packing.tools import loaded, succeeds
from sentence_transformers import SentenceTransformer

from envelopes._pack import huggingface, onnx_files
from envelopes._pack.errors import PackError
from envelopes._pack.order import find_model
from envelopes._pack.stage import Stage
from envelopes.testing import message

PROMPTS = {"query": "this is ", "document": "example . "}


def ask(handler, dialect, status=200, **body):
    reply = handler.send(message(body, {"envelopes-dialect": dialect}))
    assert reply.status == status, reply.body
    return reply.json()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Unlike the library's default, it pools by the first token, reads 12, and scales its vectors."""
    folder = tmp_path_factory.mktemp("original")
    saved(folder, "BertModel")
    edit(folder / "tokenizer_config.json", padding_side="right")  # or the library's answers depend on its batch
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    files = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(kinds.items())
        ],
        "1_Pooling/config.json": {"embedding_dimension": 8, "pooling_mode": "cls"},
        "sentence_bert_config.json": {"max_seq_length": 12},
        "config_sentence_transformers.json": {"prompts": PROMPTS},
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


@pytest.fixture(scope="module")
def embedder(original):
    return served(original, "sentence-embedding"), SentenceTransformer(str(original))


def test_teis_embed(embedder):
    handler, library = embedder
    found = ask(handler, "tei-embed", inputs=TEXTS, prompt_name="query")
    np.testing.assert_allclose(found, library.encode_query(TEXTS), atol=1e-5)
    raw = library.encode(TEXTS[0], output_value="token_embeddings")[:1]
    np.testing.assert_allclose(ask(handler, "tei-embed", inputs=TEXTS[0], normalize=False), raw, atol=1e-5)
    found = ask(handler, "tei-embed", inputs="dull " * 20 + "fine " * 10, truncate=True, truncation_direction="Left")
    np.testing.assert_allclose(found, library.encode(["fine " * 10]), atol=1e-5)
    assert "over 12 tokens" in ask(handler, "tei-embed", 400, inputs=TEXTS, truncate=False)["error"]


def test_coheres_embed(embedder):
    handler, library = embedder
    for asked, expected in [
        ({"texts": TEXTS, "input_type": "search_query"}, library.encode_query(TEXTS)),
        ({"texts": TEXTS, "input_type": "search_document"}, library.encode_document(TEXTS)),
        ({"texts": TEXTS, "input_type": "clustering"}, library.encode(TEXTS)),
        ({"texts": ["a fine dull film"], "max_tokens": 4}, library.encode(["a fine"])),
        ({"texts": ["a fine dull film"], "max_tokens": 4, "truncate": "START"}, library.encode(["dull film"])),
    ]:
        np.testing.assert_allclose(ask(handler, "cohere-embed", **asked)["embeddings"]["float"], expected, atol=1e-5)
    assert "over 4" in ask(handler, "cohere-embed", 400, texts=["a a a"], max_tokens=4, truncate="NONE")["message"]


def test_tokens_have_their_places_in_bytes_and_are_not_cut(embedder):
    handler, _ = embedder
    first, second = ask(handler, "tei-tokenize", inputs=["先 Fíne", "a " * 50])
    assert [tuple(token.values()) for token in first] == [
        (2, "[CLS]", True, None, None),
        (1, "先", False, 0, 3),
        (6, "Fíne", False, 4, 9),
        (3, "[SEP]", True, None, None),
    ]
    assert ([*first[0]], len(second)) == (["id", "text", "special", "start", "stop"], 52)
    (found,) = ask(handler, "tei-tokenize", inputs="a", add_special_tokens=False, prompt_name="query")
    assert [token["text"] for token in found] == ["this", "is", "a"]
    assert "send less" in ask(handler, "tei-tokenize", 400, inputs="a" * 200_001)["error"]


def test_info(embedder, tmp_path):
    found = ask(embedder[0], "tei-info")
    assert (found["model_type"], found["max_input_length"]) == ({"embedding": {"pooling": "cls"}}, 12)
    assert (found["model_dtype"], found["auto_truncate"]) == ("float32", True)
    saved(tmp_path, "BertForSequenceClassification", transformers.BertConfig(**BERT, id2label={0: "no", 1: "yes"}))
    labels = {"id2label": {"0": "no", "1": "yes"}, "label2id": {"no": 0, "yes": 1}}
    assert ask(served(tmp_path, "text-classification"), "tei-info")["model_type"] == {"classifier": labels}


def converted(source, folder, kind=transformers.AutoModel, **outputs):
    """The folder as it would be after a conversion. Each output is a function of the model's first."""

    class Front(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = kind.from_pretrained(source, attn_implementation="eager")

        def forward(self, ids, mask, types):
            found = self.model(input_ids=ids, attention_mask=mask, token_type_ids=types)[0]
            return tuple(output(found) for output in outputs.values())

    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", "mod*", "*sentence*", "1_*", "env*"))
    (folder / "onnx").mkdir()
    names, sample = ["input_ids", "attention_mask", "token_type_ids"], torch.tensor([[1, 1, 1], [1, 1, 0]])
    torch.onnx.export(
        Front().eval(),
        (sample, sample.clone(), sample.clone()),
        folder / "onnx/model.onnx",
        input_names=names,
        output_names=list(outputs),
        dynamic_axes={name: [0, 1] for name in names},
        dynamo=False,
    )
    return folder


def staged(folder):
    stage = Stage(folder.with_name("stage"), folder.with_name("store"), set())
    recipe = huggingface.add_files(find_model(str(folder)), folder, stage, huggingface.recipe(folder)["kind"])
    return served_by_recipe(stage.folder, recipe)


@pytest.mark.filterwarnings("ignore")
class TestAGraphAlone:
    def test_takes_the_settings_of_the_model_that_it_was_made_from(self, original, embedder, tmp_path, monkeypatch):
        folder = converted(original, tmp_path / "m", last_hidden_state=lambda found: found)
        edit(folder / "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])
        (folder / "README.md").write_text("---\nbase_model:\n- some/original\n---\n")
        monkeypatch.setattr(onnx_files, "downloaded", lambda name, _: {"some/original": original}[name])
        found = ask(staged(folder), "tei-embed", inputs=TEXTS, prompt_name="query")
        np.testing.assert_allclose(found, embedder[1].encode_query(TEXTS), atol=1e-5)

        def absent(*_):
            raise PackError("404")

        monkeypatch.setattr(onnx_files, "downloaded", absent)
        with pytest.raises(PackError, match=r"how to pool .* some/original"):
            staged(folder)

    def test_may_do_its_own_pooling(self, original, embedder, tmp_path):
        outputs = {"token_embeddings": lambda found: found, "sentence_embedding": lambda found: found[:, 0] * 2}
        found = ask(staged(converted(original, tmp_path / "m", **outputs)), "tei-embed", inputs=TEXTS[:2])
        np.testing.assert_allclose(found, embedder[1].encode(TEXTS[:2]), atol=1e-5)

    def test_reranks(self, tmp_path):
        saved(tmp_path / "a", "BertForSequenceClassification", transformers.BertConfig(**BERT, num_labels=1))
        kind = transformers.AutoModelForSequenceClassification
        folder = converted(tmp_path / "a", tmp_path / "reranker", kind, logits=lambda found: found)
        pairs = {"text": ["a film"] * len(TEXTS), "text_pair": TEXTS}
        expected = served_by_recipe(tmp_path / "a", {"kind": "reranking"}).infer(pairs)["score"]
        np.testing.assert_allclose(staged(folder).infer(pairs)["score"], expected, atol=1e-5)

    def test_is_refused_if_its_outputs_mean_nothing(self, original, tmp_path):
        with pytest.raises(PackError, match=r"gives other; .*--handler"):
            staged(converted(original, tmp_path / "m", other=lambda found: found))


@pytest.mark.slow
def test_the_real_minilm_for_transformers_js(tmp_path):
    succeeds("pack", "Xenova/all-MiniLM-L6-v2", "--name", "m", cwd=tmp_path)
    texts = ["Når går fergen? 先生", *("tides and ferries " * count for count in (1, 50, 400))]
    found = loaded(tmp_path / "model_store/m.mar").infer({"text": texts})["embedding"]
    np.testing.assert_allclose(
        found, SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(texts), atol=1e-5
    )
