"""Models that call models: on the native engine, on plain TorchServe, and with no server."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import requests
from support.gateway import gateway
from support.handlers import pipelines
from support.rig import archive, together, torchserve, wait_for

from envelopes import Client, ClientError
from envelopes.testing import LocalModel

ASYNC = {"asyncCommunication": True}
MODELS = {
    "double": ("Double", {"batchSize": 8, "maxBatchDelay": 5}),
    "chain": ("Chain", {"batchSize": 4, "maxBatchDelay": 5}),
    "fan": ("Fan", ASYNC),
    "early": ("Early", None),
    "any": ("Any", None),
    "other": ("Any", None),
    "words": ("Words", None),
    "shout": ("Shout", None),
    "shout_async": ("ShoutAsync", ASYNC),
    "kinds": ("kinds", None),
    "over_rows": ("over_rows", None),
}
KEY = "a-key-for-the-outside-only"


def pack(store, name, entry, config=None, **options):
    handler = store.parent / "entry.py"
    if entry[0].isupper():
        handler.write_text(f"import pipelines\n\n\nclass Entry(pipelines.{entry}):\n    pass\n")
    else:
        handler.write_text(f"from pipelines import {entry} as handle\n")
    return archive(store, name, handler, config, options=["--extra-files", pipelines.__file__], **options)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = tmp_path_factory.mktemp("pipelines") / "store"
    for name, (entry, config) in MODELS.items():
        pack(store, name, entry, config)
    return store


def copy_of(store, folder, *names):
    (folder / "store").mkdir()
    for name in names:
        shutil.copy(store / f"{name}.mar", folder / "store")
    return folder / "store"


@pytest.fixture(scope="module")
def server(store):
    (store.parent / "keys").write_text(KEY)
    flags = ["--api-key-file", store.parent / "keys", "--access-log", store.parent / "access.log"]
    with gateway(store, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def plugin(store, tmp_path_factory):
    names = ["double", "chain", "early", "any", "words", "shout"]
    with torchserve({}, "auto", store=copy_of(store, tmp_path_factory.mktemp("plugin"), *names), wait=names) as server:
        yield server


class Local:
    """Offers `Client`'s methods, and its errors."""

    def __init__(self):
        handlers = {name: getattr(pipelines, entry) for name, (entry, _) in MODELS.items()}
        self.load = lambda name: LocalModel(handlers[name], name=name, config=MODELS[name][1], models=handlers)

    def infer(self, name, inputs, parameters=None):
        try:
            return self.load(name).infer(inputs, parameters or {})
        except AssertionError as error:
            raise self.refusal(error) from None

    def stream(self, name, inputs, parameters=None):
        try:
            yield from self.load(name).stream(inputs, parameters or {})
        except AssertionError as error:
            raise self.refusal(error) from None

    def refusal(self, error):
        status, _, body = str(error).removeprefix("the model answered ").partition(": ")
        return ClientError(int(status), json.loads(body)["error"])


@pytest.fixture(params=["native", pytest.param("plugin", marks=pytest.mark.server), "local"])
def client(request):
    if request.param == "native":
        return Client(request.getfixturevalue("server").url, api_key=KEY)
    return Client(request.getfixturevalue("plugin").url) if request.param == "plugin" else Local()


def x(*values):
    return {"x": np.array([values])}


def y(client, name, value, **parameters):
    try:
        return client.infer(name, x(value), parameters=parameters)["y"].item()
    except ClientError as error:
        return error.status, error.message


def test_a_pipeline_answers_by_its_parts(client):
    assert y(client, "chain", 3) == 13
    large = np.arange(300_000).reshape(-1, 1) + 14
    np.testing.assert_array_equal(client.infer("chain", {"x": large})["y"], 4 * large + 1)


def test_a_part_may_be_called_while_its_pipeline_loads(client):
    assert y(client, "early", 10) == 15


def test_a_refusal_keeps_its_status_and_names_the_parts(client):
    assert y(client, "any", -1, route="chain") == (400, "the part 'chain': the part 'double': x is negative")
    assert y(client, "any", -1, route="double", catches=True) == 400


def test_a_missing_part_is_a_503(client):
    status, message = y(client, "any", 1, route="nowhere")
    assert (status, "the part 'nowhere'" in message) == (503, True)


def test_a_call_that_would_close_a_cycle_is_refused(client):
    status, message = y(client, "any", 1, route="any any double")
    assert (status, "cycle" in message) == (500, True)
    assert y(client, "any", 1, route="double") == 2


def test_a_stream_passes_through_with_its_error(client):
    pieces = client.stream("shout", {"text": ["one two fail three"]})
    assert [next(pieces)["word"].item() for _ in range(2)] == [b"ONE", b"TWO"]
    with pytest.raises(ClientError, match="the part 'words': a word failed") as raised:
        next(pieces)
    assert raised.value.status == 400


@pytest.mark.parametrize("client", ["native", "local"], indirect=True)
def test_three_levels_of_streams_stop_when_the_caller_leaves(client, tmp_path):
    pieces = client.stream("shout_async", {"text": ["again"]}, parameters={"mark": str(tmp_path / "stopped")})
    assert [next(pieces)["word"].item() for _ in range(3)] == [b"AGAIN!"] * 3
    pieces.close()
    wait_for((tmp_path / "stopped").exists)


@pytest.mark.parametrize("client", ["native", "local"], indirect=True)
def test_row_handlers_are_pipelines_and_parts_too(client):
    assert client.infer("over_rows", {"text": ["a", "b"]})["text"].tolist() == [b"str", b"str"]
    assert y(client, "fan", 5) == 31


def test_each_of_many_callers_gets_its_own_answer_or_refusal(server):
    values = [*range(14, 74), -1]
    *answers, refusal = together(*[partial(y, Client(server.url, api_key=KEY), "fan", one) for one in values])
    assert answers == [6 * value + 1 for value in values[:-1]]
    assert refusal[0] == 400


def test_a_parts_crash_costs_only_the_caller_who_caused_it(server):
    guilty, *others = together(*[partial(y, Client(server.url, api_key=KEY), "chain", one) for one in (13, 1, 2, 3)])
    assert (guilty[0], "the part 'double'" in guilty[1], others) == (500, True, [5, 9, 13])


def test_two_requests_cannot_deadlock_by_calling_in_opposite_orders(server):
    client = Client(server.url, api_key=KEY)
    assert y(client, "any", 1, route="other double") == 2
    assert "other > any > other" in y(client, "other", 1, route="any double")[1]


def logged(store, request_id, count):
    def lines():
        found = [json.loads(line) for line in (store.parent / "access.log").read_text().splitlines()]
        found = [
            (line["model"], line["status"]) for line in found if line["request_id"] == request_id and line["model"]
        ]
        return found if len(found) >= count else None

    wait_for(lines)
    return lines()


def test_inner_calls_are_logged_under_the_outer_request_and_counted(server, store):
    assert y(Client(server.url, api_key=KEY, headers={"x-request-id": "mine"}), "chain", 1) == 5
    assert logged(store, "mine", 3) == [("double", 200), ("double", 200), ("chain", 200)]
    metrics = requests.get(f"{server.url}/metrics", headers={"authorization": f"Bearer {KEY}"}, timeout=10).text
    assert any('"inner"' in line and '"double"' in line for line in metrics.splitlines())


def test_a_caller_who_leaves_takes_the_inner_call_along(server, store, tmp_path):
    impatient = Client(server.url, api_key=KEY, headers={"x-request-id": "gone"}, timeout=1)
    try:
        assert y(impatient, "chain", 1, mark=str(tmp_path / "mark"))[0] is None
        assert sorted(logged(store, "gone", 2)) == [("chain", 499), ("double", 499)]
    finally:
        wait_for((tmp_path / "mark").exists)
        (tmp_path / "mark").unlink()


def is_ready(server, name):
    return requests.get(f"{server.url}/v2/models/{name}/ready", timeout=10).ok


def test_a_pipeline_follows_its_parts_and_a_stop_lets_it_finish(store, tmp_path):
    own = copy_of(store, tmp_path, "chain")
    pack(own, "ping", "Ping"), pack(own, "pong", "Pong")
    with gateway(own, "--watch", wait="/v2/health/live") as server:
        client = Client(server.url)
        wait_for(lambda: "its part 'double' is not served" in y(client, "chain", 1)[1])
        wait_for(lambda: "ping > pong > ping" in y(client, "ping", 1)[1])
        shutil.copy(store / "double.mar", own)
        wait_for(partial(is_ready, server, "chain"))

        pack(own, "double", "Triple", version="2.0", file_name="double-2.mar")
        answers = set()
        wait_for(lambda: answers.add(y(client, "chain", 1)) or 10 in answers)
        assert answers <= {5, 7, 10}  # a rollout may come between a request's two calls

        mark = Path(tmp_path, "mark")

        def stop_meanwhile():
            wait_for(mark.exists)
            server.process.terminate()
            wait_for(lambda: "Stopping" in server.output())
            mark.unlink()

        assert together(partial(y, client, "chain", 1, mark=str(mark)), stop_meanwhile)[0] == 10


def test_local_model_without_models_says_what_to_do():
    assert "LocalModel(models=" in LocalModel(pipelines.Chain).send({"instances": [[1]]}).json()["error"]
