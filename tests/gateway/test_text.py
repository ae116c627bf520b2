"""The text routes and tensor streams, through their real clients, under each engine."""

import base64
import gzip
import json
import queue

import cohere
import huggingface_hub
import numpy as np
import openai
import pytest
import requests
import tritonclient.grpc as triton
from support.gateway import gateway
from support.handlers.text_models import Embedder
from support.manual import blocks
from support.rig import HANDLERS, archive, wait_for
from support.wire import events

pytestmark = pytest.mark.server

HELLO = [{"role": "user", "content": "hello there"}]


@pytest.fixture(scope="module", params=["native", "torchserve"])
def text_server(request, tmp_path_factory):
    store = tmp_path_factory.mktemp("text")
    for name in ("embedder", "reranker", "generator", "transcriber"):
        archive(store, name, HANDLERS / f"text_models:{name}")
    with gateway(store, "--engine", request.param) as running:
        yield running


@pytest.fixture(params=["/v1", "/openai/v1"])
def sdk(request, text_server):
    with openai.OpenAI(base_url=text_server.url + request.param, api_key="unused", max_retries=0) as client:
        yield client


def post(server, path, **options):
    return requests.post(server.url + path, timeout=30, **options)


def test_models_and_embeddings(sdk):
    assert [model.id for model in sdk.models.list()] == ["embedder", "generator", "reranker", "transcriber"]
    response = sdk.embeddings.create(model="embedder", input=["a b", "ø"])
    np.testing.assert_array_equal([one.embedding for one in response.data], Embedder.vectors([b"a b", "ø".encode()]))
    assert response.usage.prompt_tokens == 3
    with pytest.raises(openai.NotFoundError, match=r"absent.*the models are \['embedder'") as refusal:
        sdk.embeddings.create(model="absent", input="x")
    assert refusal.value.code == "model_not_found"


def test_chat_and_completions(sdk):
    whole = sdk.chat.completions.create(model="generator", messages=HELLO, max_completion_tokens=1)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == ("USER:HELLO ", "length")
    with sdk.chat.completions.stream(
        model="generator", messages=HELLO, stream_options={"include_usage": True}
    ) as stream:
        final = stream.get_final_completion()
    assert (final.choices[0].message.content, final.usage.total_tokens) == ("USER:HELLO THERE ", 4)
    again = [*HELLO, final.choices[0].message, *HELLO]
    assert (
        "ASSISTANT:USER:HELLO"
        in sdk.chat.completions.create(model="generator", messages=again).choices[0].message.content
    )
    with pytest.raises(openai.BadRequestError, match="logprobs"):
        sdk.completions.create(model="generator", prompt="a", logprobs=2, stream=True)


def test_a_route_of_openais_that_is_not_served_names_those_that_are(sdk):
    with pytest.raises(openai.NotFoundError, match=r"no route /v1/responses; .* chat/completions"):
        sdk.responses.create(model="generator", input="a")


def test_an_error_in_mid_stream_is_raised(sdk):
    stream = sdk.completions.create(model="generator", prompt="a crash", stream=True)
    assert next(stream).choices[0].text == "A "
    with pytest.raises(openai.APIError, match="ValueError in request"):
        next(stream)


def test_transcriptions(sdk):
    def transcribe(**options):
        return sdk.audio.transcriptions.create(model="transcriber", file=("a.wav", b"RIFF"), **options)

    assert transcribe(language="no").text == "RIFF {'language': 'no'}"
    assert transcribe(response_format="text") == [*transcribe(stream=True)][-1].text == "RIFF {}"
    assert transcribe(response_format="srt") == "1\n00:00:00,000 --> 00:00:01,500\nRIFF\n\n"
    timed = transcribe(response_format="verbose_json", timestamp_granularities=["word", "segment"])
    assert (timed.duration, timed.segments[0].end, timed.words[0].word) == (2, 1.5, "RIFF")


@pytest.mark.parametrize("client", [cohere.Client, cohere.ClientV2])
def test_coheres_rerank(text_server, client):
    rerank = client("unused", base_url=text_server.url).rerank
    found = rerank(model="reranker", query="a b", documents=["c", "a b", "b"], top_n=2)
    assert [(one.index, one.relevance_score) for one in found.results] == [(1, 1), (2, 0.5)]
    with pytest.raises(cohere.BadRequestError, match="documents must be"):
        rerank(model="reranker", query="a", documents=[])


def test_coheres_embed(text_server):
    embed = cohere.ClientV2("unused", base_url=text_server.url).embed
    found = embed(model="embedder", texts=["a b", "ø"], input_type="search_query", embedding_types=["float", "base64"])
    expected = Embedder.vectors([b"a b", "ø".encode()])
    np.testing.assert_allclose(found.embeddings.float_, expected, rtol=1e-6)
    assert base64.b64decode(found.embeddings.base64[1]) == expected[1].tobytes()
    assert (found.texts, found.meta.billed_units.input_tokens) == (["a b", "ø"], 3)
    with pytest.raises(cohere.BadRequestError, match="int8"):
        embed(model="embedder", texts=["a"], input_type="clustering", embedding_types=["int8"])


@pytest.mark.parametrize("path", ["", "/embed", "/tei/embedder"])
def test_teis_embed_through_the_hubs_client(text_server, path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    client = huggingface_hub.InferenceClient(text_server.url + path, token="unused")
    found = client.feature_extraction("a b", normalize=True, truncate=True, truncation_direction="right")
    np.testing.assert_allclose(found, Embedder.vectors([b"a b"]), rtol=1e-6)


def test_teis_info_is_of_the_model_that_is_named(text_server):
    def info(path):
        return requests.get(text_server.url + path, timeout=30).json()

    assert "['embedder', 'reranker']" in info("/info")["error"]
    assert [*info("/tei/reranker/info")["model_type"]] == ["reranker"]
    found = info("/info?model=embedder")
    assert (found["model_id"], found["model_type"]) == ("embedder", {"embedding": {"pooling": None}})
    assert (found["version"], found["tokenization_workers"]) == (info("/v2")["version"], 1)
    assert post(text_server, "/tei/embedder/embed", json={"inputs": "a", "model": "reranker"}).status_code == 400


def test_a_request_that_names_no_model_gets_the_only_one_that_fits(text_server):
    body = gzip.compress(json.dumps({"query": "a b", "texts": ["c", "b"]}).encode())
    response = post(text_server, "/rerank", data=body, headers={"Content-Encoding": "gzip"})
    assert response.json() == [{"index": 1, "score": 0.5}, {"index": 0, "score": 0}]


@pytest.mark.parametrize("body", ["", "{", "[]", "3", '{"model": []}', '{"model": "reranker", "input": "a"}'])
def test_a_bad_body_is_a_400_in_openais_form(text_server, body):
    response = post(text_server, "/v1/embeddings", data=body)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


def test_generate_as_curl_sends_it(text_server):
    options = {"data": '{"text_input": "a b"}', "headers": {"Content-Type": "application/x-www-form-urlencoded"}}
    whole = post(text_server, "/v2/models/generator/generate", **options).json()
    assert whole == {"model_name": "generator", "model_version": "1.0", "text_output": "A B "}
    streamed = events(post(text_server, "/v2/models/generator/versions/1.0/generate_stream", **options))
    assert [one["text_output"] for one in streamed] == ["A ", "B "]


def test_tritons_grpc_client_streams_tensor_pieces(text_server):
    def text(value):
        return [triton.InferInput("text", [1], "BYTES").set_data_from_numpy(np.array([value], object))]

    heard = queue.Queue()
    with triton.InferenceServerClient(text_server.grpc) as client:
        assert client.infer("generator", text(b"a b")).as_numpy("generated_text").tolist() == [b"A B "]
        client.start_stream(lambda result, error: heard.put(error or result.as_numpy("generated_text")))
        client.async_stream_infer("generator", text(b"a " * 200 + b"crash"))
        *pieces, error = [heard.get(timeout=30) for _ in range(201)]
    assert ([piece.tolist() for piece in pieces], "ValueError" in str(error)) == ([[b"A "]] * 200, True)


def test_a_slow_reader_holds_back_its_own_stream_and_no_other_call_of_an_async_worker(tmp_path):
    archive(tmp_path, "flood", HANDLERS / "probe_calls:flood", {"asyncCommunication": True})
    with gateway(tmp_path) as server:

        def count():
            body = {"text_input": "count"}
            return requests.post(f"{server.url}/v2/models/flood/generate", json=body, timeout=5).json()["text_output"]

        with post(server, "/v2/models/flood/generate_stream", json={"text_input": ""}, stream=True) as stream:
            held_at = wait_for(lambda: (made := count()) == count() == count() and int(made), 8)
            assert len(stream.raw.read(100_000 * (held_at + 5))) > 100_000 * held_at


def test_the_manuals_examples(text_server, capsys):
    exec("\n".join(blocks("docs/text.md", "python")).replace("http://127.0.0.1:8080", text_server.url), {})
    assert capsys.readouterr().out.endswith("CAPITAL OF FRANCE? 0\n")


def test_json_that_inflates_past_the_routes_limit_is_not_parsed(text_server):
    body = gzip.compress(b'{"model": "absent", "input": [%b1]}' % (b"1," * (9 << 20)))
    response = post(text_server, "/v1/embeddings", data=body, headers={"Content-Encoding": "gzip"})
    assert (response.status_code, "fewer texts" in response.json()["error"]["message"]) == (413, True)
