"""The same archives and requests on the native engine and on a real TorchServe, which is the oracle."""

import io
import re

import pytest
import requests
import torch
from PIL import Image
from support.gateway import gateway
from support.rig import HANDLERS, archive, free_ports, torchserve, wait_for

pytestmark = pytest.mark.server

STOCK = HANDLERS / "stock"
PROPERTIES = {
    "decode_input_request": "true",
    "metrics_mode": "prometheus",
    "model_metrics_auto_detect": "true",
    "blacklist_env_vars": "WITH.*",
}
FORM = "application/x-www-form-urlencoded"


def multipart(*parts):
    body = b"".join(b"--B\r\nContent-Disposition: form-data; %b\r\n" % part for part in parts) + b"--B--\r\n"
    return {"data": body, "headers": {"Content-Type": "multipart/form-data; boundary=B"}}


def picture():
    file = io.BytesIO()
    Image.radial_gradient("L").resize((8, 8)).save(file, "PNG")
    return file.getvalue()


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Ours and TorchServe's, each as its inference, management and metrics addresses."""
    folder = tmp_path_factory.mktemp("beside")
    store, variables = folder / "store", {"WITHHELD": "secret"}
    torch.manual_seed(0)
    torch.jit.script(torch.nn.Sequential(torch.nn.Conv2d(3, 2, 7), torch.nn.Flatten())).save(folder / "model.pt")
    archive(store, "witness", STOCK / "witness.py", {"batchSize": 2, "maxBatchDelay": 1, "handler": {"depth": 3}})
    archive(store, "bare", STOCK / "witness.py", {"envelope": {"enabled": False}})
    archive(store, "later", STOCK / "witness:later", {"asyncCommunication": True})
    archive(store, "pictures", STOCK / "pictures.py", options=["--serialized-file", folder / "model.pt"])
    archive(store, "bert", STOCK / "bert.py")
    (folder / "ts.properties").write_text("".join(f"{key}={value}\n" for key, value in PROPERTIES.items()))
    names = [path.stem for path in store.iterdir()]
    management, metrics = free_ports(2)
    flags = "--ts-config", folder / "ts.properties", "--management-port", management
    theirs = {**PROPERTIES, "metrics_address": f"http://127.0.0.1:{metrics}"}
    with (
        torchserve({}, store=store, wait=names, environment=variables, model_log=None, **theirs) as oracle,
        gateway(store, *flags, environment=variables) as ours,
    ):
        yield (
            (ours.url, f"http://127.0.0.1:{management}", ours.url),
            (oracle.url, oracle.management, theirs["metrics_address"]),
        )


def assert_same(servers, path, method="POST", **sent):
    def seen(url):
        response = requests.request(method, url + path, timeout=60, **sent)
        return response.status_code, *map(response.headers.get, ("content-type", "x-own")), response.content

    ours, theirs = (seen(addresses[0]) for addresses in servers)
    assert ours == theirs
    return ours[0]


@pytest.mark.parametrize("model", ["witness", "bare"])
@pytest.mark.parametrize(
    "sent",
    [
        {},
        {"data": b"\x00\xff", "headers": {"X-Mixed-Case": "é", "Content-Type": "Image/PNG; q=1"}},
        {"data": bytes(100_000)},
        {"json": {"a": [1, "é"]}},
        {"data": b'{"a": 1}', "headers": {"Content-Type": "application/json; charset=utf-8"}},
        {"data": "é".encode(), "headers": {"Content-Type": "text/plain; charset=utf-8"}},
        {"data": {"a": "1 + 1", "é": "é&", "empty": ""}},
        {"data": [("twice", "1"), ("twice", "2")]},
        {"data": b"flag&a=1", "headers": {"Content-Type": FORM}},
        {"data": b'{"sent": "by curl"}', "headers": {"Content-Type": FORM}},
        multipart(b'name="data"; filename="f.png"\r\nContent-Type: image/png\r\n\r\n\x89\r\n', b'name="n"\r\n\r\nhi'),
        multipart(b'name="a"; filename="a"\r\n\r\n1', b'name="b"; filename="b"\r\nContent-Type: text/plain\r\n\r\n2'),
        multipart(b'name="j"; filename="j"\r\nContent-Type: application/json\r\n\r\n[1]', b'name="empty"\r\n\r\n'),
        multipart(b'name="typed"\r\nContent-Type: application/json\r\n\r\n[1]'),
        {"data": b"x", "params": {"unseen": "1"}},
    ],
    ids=range(15),
)
def test_a_handler_sees_the_same_row_and_headers(servers, model, sent):
    assert assert_same(servers, f"/predictions/{model}", **sent) == 200


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("PUT", "/predictions/witness/1.0/a/b%20c"),
        ("GET", "/predictions/witness"),
        ("POST", "/explanations/witness"),
        ("POST", "/models/witness/invoke?k=a%26b&k=%C3%A9&j="),
        ("POST", "/invocations?model_name=witness&k=1"),
    ],
)
def test_a_handler_sees_the_same_of_each_route(servers, method, path):
    assert assert_same(servers, path, method, data=b"x") == 200


@pytest.mark.parametrize("model", ["witness", "bare", "later"])
@pytest.mark.parametrize("kind", ["decline", "crash", "memory", "status", "stream", "worker"])
def test_replies_and_errors_are_the_same_bytes(servers, model, kind):
    assert_same(servers, f"/predictions/{model}", data=b"x", headers={"x-kind": kind})


def test_base_handlers_predict_and_explain_alike(servers):
    form = multipart(b'name="data"; filename="p.png"\r\n\r\n' + picture())
    assert assert_same(servers, "/predictions/pictures", data=picture()) == 200
    assert assert_same(servers, "/predictions/pictures", **form) == 200
    assert assert_same(servers, "/explanations/pictures", data=picture()) == 200
    assert assert_same(servers, "/predictions/pictures", data=b"no picture") == 503
    assert (
        assert_same(servers, "/predictions/bert", data="héllo".encode(), headers={"Content-Type": "text/plain"}) == 200
    )


def test_a_handler_describes_itself_alike(servers):
    ours, theirs = (requests.get(f"{one[1]}/models/pictures?customized=true", timeout=60).json() for one in servers)
    assert ours[0]["customizedMetadata"] == theirs[0]["customizedMetadata"] == {"takes": "a picture"}


def test_metrics_have_the_same_names_labels_and_values(servers):
    def series(url):
        lines = requests.get(f"{url}/metrics", timeout=30).text.splitlines()
        found = [re.fullmatch(r"(\w+)\{(.*?),?\} (.*)", line) for line in lines]
        return {(one[1], frozenset(one[2].split(","))): float(one[3]) for one in found if one}

    for _ in range(2):
        assert_same(servers, "/predictions/witness", data=b"x", headers={"x-kind": "metrics"})
    wait_for(lambda: any(key[0] == "Spread_count" and value == 2 for key, value in series(servers[1][2]).items()))
    ours, theirs = (series(addresses[2]) for addresses in servers)
    exact = [key for key in theirs if key[0] in ("Orders", "Payload", "Spread_count", "Spread_bucket")]
    assert (len(exact) > 3, [ours.get(key) for key in exact]) == (True, [theirs[key] for key in exact])
    present = [key for key in theirs if key[0].startswith(("ts_", "PredictionTime", "HandlerTime", "QueueTime"))]
    assert (len(present) > 3, set(present) - set(ours)) == (True, set())
