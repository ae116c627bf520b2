"""The text dialects in this process. tests/gateway has them with their real clients."""

import base64
import json

import numpy as np
import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support.handlers.text_models import Embedder, Generator, Reranker, Transcriber, schema
from support.manual import blocks
from support.wire import data, entry, events, form, outputs, per_row, predicting, v2

from envelopes import TensorHandler
from envelopes.testing import LocalModel, message

HELLO = [{"role": "user", "content": "hello"}]
IMAGE = "data:image/png;base64,AQI="
TEXT_PART, IMAGE_PART = {"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": IMAGE}}


def asking(dialect, **body):
    return message(body, {"envelopes-dialect": dialect})


def ask(handler, dialect, **body):
    return LocalModel(handler).send(asking(dialect, **body))


def said(reply, status=400):
    assert reply.status == status, reply.body
    found = reply.json().get("error") or reply.json()["message"]
    return found["message"] if isinstance(found, dict) else found


def test_openai_and_v2_callers_share_a_call_and_each_has_its_own_usage():
    handler = Embedder()
    first, second, third = LocalModel(handler, config={"batchSize": 4, "envelope": {"share_calls": True}}).send_batch(
        [
            asking("openai-embeddings", model="m", input=["a b c", "d"]),
            v2(entry("text", ["e f"], datatype="BYTES")),
            asking("openai-embeddings", input="g h", encoding_format="base64", dimensions=2, user="me"),
        ]
    )
    assert handler.call_sizes == [4]
    parsed = CreateEmbeddingResponse.model_validate(first.json())
    assert (parsed.usage.prompt_tokens, third.json()["usage"]["prompt_tokens"], parsed.model) == (4, 2, "m")
    np.testing.assert_allclose([one.embedding for one in parsed.data], Embedder.vectors([b"a b c", b"d"]), rtol=1e-6)
    assert [output["name"] for output in outputs(second)] == ["embedding"]
    cut = np.frombuffer(base64.b64decode(third.json()["data"][0]["embedding"]), "<f4")
    np.testing.assert_allclose(cut, np.array([3, 1]) / 10**0.5, rtol=1e-6)


@pytest.mark.parametrize(
    ("handler", "dialect", "body", "cause"),
    [
        (Embedder, "openai-embeddings", {}, "input is missing"),
        (Embedder, "openai-embeddings", {"input": []}, "one or more strings"),
        (Embedder, "openai-embeddings", {"input": ["a", 1]}, "one or more strings"),
        (Embedder, "openai-embeddings", {"input": [[1, 2]]}, "token ids"),
        (Embedder, "openai-embeddings", {"input": list(range(5000))}, "token ids"),
        (Embedder, "openai-embeddings", {"input": "\ud800"}, "surrogate"),
        (Embedder, "openai-embeddings", {"input": "a", "dimensions": 4}, "embeddings have 3"),
        (Embedder, "openai-embeddings", {"input": "a", "dimensions": True}, "dimensions must be"),
        (Embedder, "openai-embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        (Embedder, "openai-embeddings", {"input": "a", "input_type": "query"}, "'input_type' is not supported"),
        (Embedder, "openai-embeddings", {"input": "a", "prompt_name": "q"}, "takes no parameters"),
        (Embedder, "openai-embeddings", {"input": "a", "modality": "image"}, "data URI"),
        (Embedder, "tei-embed", {"inputs": [[101, 102]]}, "token ids"),
        (Embedder, "tei-embed", {"inputs": "a", "truncation_direction": "Left"}, "truncation_direction"),
        (Embedder, "tei-embed", {"inputs": "a", "encoding_format": "base64"}, "encoding_format"),
        (Embedder, "tei-tokenize", {"inputs": "a"}, "packed embedder"),
        (Generator, "tei-info", {}, "an embedder"),
        (Embedder, "cohere-embed", {"texts": []}, "one of the fields"),
        (Embedder, "cohere-embed", {"texts": ["a"], "images": ["b"]}, "one of the fields"),
        (Embedder, "cohere-embed", {"inputs": list(range(5000))}, "one of the fields"),
        (Embedder, "cohere-embed", {"inputs": [{"content": [TEXT_PART] * 2}]}, "one text or one image"),
        (Embedder, "cohere-embed", {"inputs": [{"content": [TEXT_PART]}, {"content": [IMAGE_PART]}]}, "both"),
        (Embedder, "cohere-embed", {"images": [IMAGE]}, "takes 'image'"),
        (Embedder, "cohere-embed", {"images": [IMAGE + "é"]}, "images[0] is not valid base64"),
        (Embedder, "cohere-embed", {"texts": ["a"], "input_type": "image"}, "input_type must be"),
        (Embedder, "cohere-embed", {"texts": ["a"], "embedding_types": ["float", "int8"]}, "not 'int8'"),
        (Embedder, "cohere-embed", {"texts": ["a"], "truncate": "START"}, "takes no parameters"),
        (Embedder, "cohere-embed", {"texts": ["a"], "max_tokens": 3}, "max_tokens"),
        (Embedder, "openai-chat", {"messages": HELLO}, "gives 'generated_text'"),
        (Reranker, "cohere-rerank", {"query": "q", "documents": []}, "one or more"),
        (Reranker, "cohere-rerank", {"query": "q", "documents": [{"title": "t"}]}, "documents[0]"),
        (Reranker, "cohere-rerank", {"query": "q", "documents": ["d"], "top_n": 0}, "top_n"),
        (Reranker, "cohere-rerank", {"query": "q", "documents": ["d"], "max_tokens_per_doc": 9}, "max_tokens_per_doc"),
        (
            Reranker,
            "tei-rerank",
            {"query": "q", "texts": ["d"], "truncation_direction": "left"},
            "truncation_direction",
        ),
        (Generator, "generate", {"prompt": "a"}, "text_input is missing"),
        (Generator, "generate", {"text_input": "a", "stream": True}, "generate_stream"),
        (Generator, "generate", {"text_input": "a", "k": 1, "parameters": {"k": 2}}, "twice"),
        (Generator, "openai-completions", {"prompt": "a", "n": 2}, "'n'"),
        (Generator, "openai-completions", {"prompt": "a", "logprobs": 0}, "'logprobs'"),
        (Generator, "openai-completions", {"prompt": "a", "echo": True}, "'echo'"),
        (Generator, "openai-completions", {"prompt": "a", "temperature": "hot"}, "temperature must be"),
        (Generator, "openai-chat", {"messages": HELLO, "tools": [{}]}, "'tools'"),
        (Generator, "openai-chat", {"messages": HELLO, "response_format": {"type": "json_object"}}, "response_format"),
        (Generator, "openai-chat", {"messages": HELLO, "max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        (Generator, "openai-chat", {"messages": [{"role": "tool", "content": ""}]}, "role 'tool'"),
        (Generator, "openai-chat", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        (Generator, "openai-chat", {"messages": [{**HELLO[0], "tool_calls": [{}]}]}, "messages[0].tool_calls"),
        (predicting(dict), "openai-chat", {"messages": HELLO}, "no chat template"),
        (per_row(str), "generate", {"text_input": "a"}, "schema"),
        (Transcriber, "openai-transcriptions", {"file": "a"}, "multipart form"),
    ],
)
def test_what_is_wrong_or_unsupported_is_named(handler, dialect, body, cause):
    assert cause in said(ask(handler, dialect, **body))


def test_errors_have_the_shape_of_the_callers_protocol():
    def shape(dialect):
        return {key: type(value) for key, value in ask(Reranker, dialect).json().items()}

    assert shape("openai-chat") == {"error": dict}
    assert shape("cohere-rerank") == {"message": str}
    assert shape("tei-rerank") == {"error": str, "error_type": str}
    assert shape("generate") == {"error": str}


@pytest.mark.parametrize(
    ("asked", "vector"),
    [({}, [0.6, 0, 0.8]), ({"dimensions": 2}, [1, 0]), ({"normalize": False, "dimensions": 2}, [3, 0])],
)
def test_teis_embeddings_have_length_1_unless_told(asked, vector):
    handler = predicting(lambda *_: {"embedding": np.float32([[3, 0, 4], [0, 0, 0]])})
    np.testing.assert_allclose(ask(handler, "tei-embed", inputs=["a", ""], **asked).json(), [vector, [0] * len(vector)])


def test_coheres_bits_are_signs_with_the_first_highest():
    handler = predicting(lambda *_: {"embedding": np.float32([[1, -1, 0, 0, 0, 0, 0, 2, *[-3] * 7, 3]])})
    found = ask(handler, "cohere-embed", texts=["a"], embedding_types=["binary", "ubinary"])
    assert found.json()["embeddings"] == {"binary": [[1, -127]], "ubinary": [[129, 1]]}


@pytest.mark.parametrize(
    ("dialect", "body"),
    [
        ("cohere-embed", {"images": [IMAGE], "input_type": "image", "truncate": "END"}),
        ("cohere-embed", {"inputs": [{"content": [IMAGE_PART]}], "input_type": "search_document"}),
        ("openai-embeddings", {"input": IMAGE}),
    ],
)
def test_a_picture_reaches_the_model_as_its_file(dialect, body):
    class Bytes(TensorHandler):
        schema = schema(["image"], embedding="FP32")

        def predict(self, inputs):
            return {"embedding": np.float32([list(file) for file in inputs["image"]])}

    found = ask(Bytes, dialect, **body).json()
    assert (found["data"][0]["embedding"] if "data" in found else found["embeddings"]["float"][0]) == [1, 2]


def test_rerank():
    document = {"text": "a b", "id": 2**70, "title": "\ud83d", "pages": list(range(2000))}
    sent = {"query": "a b", "documents": ["c", document, "b"], "top_n": 2, "return_documents": True}
    assert ask(Reranker, "cohere-rerank", **sent).json()["results"] == [
        {"index": 1, "relevance_score": 1, "document": document},
        {"index": 2, "relevance_score": 0.5, "document": {"text": "b"}},
    ]
    assert ask(Reranker, "tei-rerank", query="a b", texts=["c", "b"], raw_scores=True, return_text=True).json() == [
        {"index": 1, "score": 1, "text": "b"},
        {"index": 0, "score": 0, "text": "c"},
    ]
    assert [one["index"] for one in ask(Reranker, "tei-rerank", query="b", texts=["c", "b"], top_n=1).json()] == [1]


def test_the_confidence_of_a_classifier_is_no_relevance():
    handler = predicting(lambda *_: {"score": np.ones(1), "logits": np.ones((1, 3))})
    assert "classifier" in said(ask(handler, "cohere-rerank", query="q", documents=["d"]))


@pytest.mark.parametrize("result", [np.array([[np.nan]]), np.ones((2, 3)), np.ones((1, 2, 3)), ["a"]])
def test_what_is_no_embedding_is_not_sent_as_one(result):
    assert "embedding" in said(ask(predicting(lambda *_: {"embedding": result}), "openai-embeddings", input="a"), 500)


def test_one_vector_is_not_spread_over_as_many_texts():
    handler = predicting(lambda *_: {"embedding": np.ones(2)})
    assert "one vector" in said(ask(handler, "openai-embeddings", input=["a", "b"]), 500)


def test_a_completion_has_a_choice_for_each_prompt_whole_or_streamed():
    sent = {"prompt": ["a b c", "d"], "max_tokens": 2, "n": 1, "logprobs": None, "presence_penalty": 0}
    whole = Completion.model_validate(ask(Generator, "openai-completions", **sent).json())
    assert [(one.text, one.finish_reason) for one in whole.choices] == [("A B ", "length"), ("D ", "stop")]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (4, 3)
    *chunks, done = events(ask(Generator, "openai-completions", **sent, stream=True))
    pieces = [(one["index"], one["text"], one["finish_reason"]) for chunk in chunks for one in chunk["choices"]]
    assert pieces == [(0, "A ", None), (1, "D ", None), (0, "B ", None), (0, "", "length"), (1, "", "stop")]
    assert done == "[DONE]"


def test_a_chat_goes_through_the_handlers_template():
    sent = [{"role": "developer", "content": [{"type": "text", "text": "be"}]}, *HELLO]
    whole = ChatCompletion.model_validate(ask(Generator, "openai-chat", messages=sent).json())
    assert whole.choices[0].message.content == "SYSTEM:BE USER:HELLO "
    reply = ask(Generator, "openai-chat", messages=sent, stream=True, stream_options={"include_usage": True})
    *chunks, last = map(ChatCompletionChunk.model_validate, events(reply)[:-1])
    deltas = [(chunk.choices[0].delta.role, chunk.choices[0].delta.content) for chunk in chunks]
    assert deltas == [("assistant", "SYSTEM:BE "), (None, "USER:HELLO "), (None, None)]
    assert (last.choices, last.usage) == ([], whole.usage)


def test_parameters_reach_the_handler_as_sent():
    handler = predicting(lambda _, parameters: {"generated_text": [repr(parameters)]})
    reply = ask(handler, "openai-completions", prompt="", max_completion_tokens=3, temperature=0, stop="x")
    assert reply.json()["choices"][0]["text"] == repr({"max_tokens": 3, "temperature": 0, "stop": ["x"]})
    reply = ask(handler, "generate", text_input="", id="mine", k=1, parameters={"j": 2, "stream": False})
    assert (reply.json()["id"], reply.json()["text_output"]) == ("mine", repr({"j": 2, "k": 1}))


def test_a_character_is_never_split_between_events():
    handler = predicting(lambda *_: ({"generated_text": [bytes([byte])]} for byte in "é😀".encode()))
    assert [one["text_output"] for one in events(ask(handler, "generate_stream", text_input=""))] == ["é", "😀"]
    assert ask(handler, "generate", text_input="").json()["text_output"] == "é😀"


def test_an_error_in_mid_stream_is_in_the_callers_protocol():
    first, last = events(ask(Generator, "openai-completions", prompt="a crash", stream=True))
    assert (first["choices"][0]["text"], last["error"]["type"]) == ("A ", "server_error")


def test_a_row_handler_with_a_schema_speaks_them_too():
    specs = schema(["text"], generated_text="BYTES")
    declared = {"inputs": [specs.inputs[0].to_json()], "outputs": [specs.outputs[0].to_json()]}
    model = LocalModel(per_row(lambda row: row["data"].upper()), "oip", config={"envelope": declared})
    assert [one["text_output"] for one in events(model.send(asking("generate_stream", text_input="a")))] == ["A"]
    assert data(model.send(v2(entry("text", ["a"], datatype="BYTES")))) == ["A"]


def transcribe(handler=Transcriber, **fields):
    sent = [("file", "audio/wav", b"RIFF"), *((name, "", value.encode()) for name, value in fields.items())]
    return form(LocalModel(handler), sent, {"envelopes-dialect": "openai-transcriptions"})


def test_transcriptions():
    assert transcribe(model="m", language="no", temperature="0").json() == {"text": "RIFF {'language': 'no'}"}
    assert transcribe(response_format="text", prompt="12").body == b"RIFF {'prompt': '12'}"
    assert [one["type"] for one in events(transcribe(stream="true"))] == [
        "transcript.text.delta",
        "transcript.text.done",
    ]
    assert "response_format" in said(transcribe(response_format="diarized_json"))
    assert "needs the response_format" in said(transcribe(**{"timestamp_granularities[]": "word"}))
    assert "'char'" in said(transcribe(response_format="verbose_json", timestamp_granularities="char"))
    assert "a stream has no timestamps" in said(transcribe(response_format="vtt", stream="true"))


def test_a_model_without_timestamps_gives_verbose_json_but_no_subtitles():
    class Plain(TensorHandler):
        def predict(self, inputs):
            return {"text": ["hi"]}

    assert transcribe(Plain, response_format="verbose_json").json() == {"task": "transcribe", "text": "hi"}
    assert "no segment timestamps" in said(transcribe(Plain, response_format="srt"))
    assert "no word" in said(transcribe(Plain, response_format="verbose_json", timestamp_granularities="word"))


def test_a_subtitles_text_stays_text():
    segments = [{"start": 0, "end": 1, "text": " "}, {"start": 59.9996, "end": 3723.5, "text": " <b>\n\n--> é"}]
    handler = predicting(lambda *_: {"text": [""], "envelopes.transcript": [json.dumps({"segments": segments})]})
    srt, vtt = (transcribe(handler, response_format=format).body.decode() for format in ("srt", "vtt"))
    assert srt == "1\n00:01:00,000 --> 01:02:03,500\n<b> -> é\n\n"
    assert vtt == "WEBVTT\n\n00:01:00.000 --> 01:02:03.500\n&lt;b&gt; --&gt; é\n\n"


def test_the_manuals_own_text_model():
    (example,) = [code for code in blocks("docs/text.md", "python") if "LocalModel" in code]
    exec(example, {})
