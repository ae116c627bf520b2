"""`envelopes compare`."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from support.rig import free_ports
from support.wire import entry, npy, v2_binary

from client.scripted import scripted
from envelopes._cli.compare import compare
from envelopes._client.comparison import content_of, differences
from envelopes._tensors.messages import Message
from envelopes.testing import message

UUIDS = ["0b9c2a1e-7c4d-4f6a-9d2b-1a2b3c4d5e6f", "1b9c2a1e-7c4d-4f6a-9d2b-1a2b3c4d5e6f"]
CSV = {"content-type": "text/csv"}


def reply(*entries, **fields):
    return {"outputs": list(entries), **fields}


def found(a, b):
    contents = [content_of(one if isinstance(one, Message) else message(one), b'{"id": "mine"}') for one in (a, b)]
    return "\n".join(one.text for one in differences(*contents, 1e-5))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (
            reply(entry("y", [1, 2.000001], [2, 1]), entry("z", []), id="a", model_version="1"),
            reply(entry("z", []), entry("y", [[1], [2]], [2, 1], parameters=None), id="b", parameters={}),
        ),
        (reply(entry("y", [float("nan")])), reply(entry("y", [None]))),
        (reply(entry("y", ['{"p": 0.5}'], datatype="BYTES")), reply(entry("y", ['{"p":0.500001}'], datatype="BYTES"))),
        ({"predictions": [123456.79]}, {"predictions": [float(np.float32(123456.79))]}),
        ({"id": UUIDS[0], "label": "cat"}, {"id": UUIDS[1], "label": "cat"}),
        (*({"id": f"c{n}", "object": "chat.completion", "created": n, "choices": []} for n in (1, 2)),),
        (message("a,1.0\n", CSV), message('"a",1.000001\r\n', CSV)),
        (npy(np.float32([1, np.inf])), npy(np.float32([1.000001, np.inf]))),
        (b"\xff", b"\xff"),
    ],
)
def test_what_is_no_difference(a, b):
    assert found(a, b) == found(b, a) == ""


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (reply(entry("y", [1, 2], [1, 2])), reply(entry("y", [1, 2])), "outputs.y.shape: A has [1, 2], B has [2]"),
        (reply(entry("y", [1])), reply(entry("y", [1], datatype="FP64")), "datatype: A has 'FP32', B has 'FP64'"),
        (reply(entry("y", [1])), reply(entry("z", [1])), "outputs.y: only in A"),
        (reply(entry("y", [1]), id="mine"), reply(entry("y", [1]), id="another's"), "id: only in A"),
        (reply(entry("y", [float("inf")])), reply(entry("y", [None])), "A has inf, B has nan"),
        (
            [[1.0, 2.0], [3.0, 4.0]],
            [[1.1, 2.0], [3.5, 4.0]],
            "2 of 4 values differ, by up to 0.5; at [1][0], A has 3.0",
        ),
        ([[1, 2]], [[1], [2]], "shape A has [1, 2], B has [2, 1]"),
        ([10**18], [10**18 + 1], "1 of 1 values differ"),
        ([1e18], [10**18 + 1], "1 of 1 values differ"),
        ([16777216.0], [16777217.0], "1 of 1 values differ"),
        ([True], [1], "[0]: A has True, B has 1"),
        ({"id": "cat"}, {"id": "dog"}, "id: A has 'cat', B has 'dog'"),
        ({"a": None}, {}, "a: only in A"),
        (message("01234\n", CSV), message("1234\n", CSV), "A has '01234', B has 1234"),
        ("x" * 500 + "one", "x" * 500 + "two", "xtwo"),
        (npy(np.float32([1])), npy(np.float64([1])), "datatype"),
    ],
)
def test_a_difference_is_placed(a, b, words):
    assert words in found(a, b)
    assert found(b, a)


def test_binary_is_compared_with_json():
    binary = v2_binary("y", np.float32([0.1]).tobytes(), [1], "FP32")
    head = binary.body.replace(b'"inputs"', b'"outputs"')
    answer = Message(head, {"inference-header-content-length": str(len(head) - 4)})
    assert found(answer, reply(entry("y", [0.1]))) == ""
    assert "differ" in found(answer, reply(entry("y", [0.2])))


@pytest.mark.parametrize(
    ("a", "b", "options", "status", "words"),
    [
        ("one", "near?key=1", "--tolerance 0.1", 0, "request.json: same"),
        ("one", "near?key=1", "", 1, "A has 1.0, B has 1.05"),
        ("one", "refuses", "", 1, "status: A has 200, B has 400\n  B answered 400: no"),
        ("refuses", "refuses", "", 2, "no file got an answer that could be compared"),
        ("empty", "empty", "", 2, "empty on both"),
        ("hollow", "hollow", "", 2, "empty on both"),
        ("broken", "broken", "", 2, "failed on both"),
        ("absent", "absent", "", 2, "failed on both"),
        ("one", "", "", 2, "with its route"),
        ("one", "one", "--tolerance nan", 2, "finite"),
    ],
)
def test_the_exit_status(tmp_path, a, b, options, status, words):
    (tmp_path / "request.json").write_bytes(b"\xef\xbb\xbf{}")
    answers = {"/one": (200, [1.0]), "/near?key=1": (200, [1.05]), "/refuses": (400, {"error": {"message": "no"}})}
    answers |= {"/empty": (200, b""), "/hollow": (200, reply()), "/broken": (200, {"error": "no GPU"})}
    with scripted(answers) as (url, seen):
        arguments = [f"{url}/{a}", f"{url}/{b}", str(tmp_path / "request.json"), *options.split()]
        result = CliRunner().invoke(compare, [*arguments, "--api-key", "k", "--header-a", "Authorization: Bearer a"])
    assert (result.exit_code, words in result.output) == (status, True), result.output
    sent = [(headers["content-type"], headers["authorization"], body) for _, headers, body in seen]
    assert sent in ([], [("application/json", f"Bearer {key}", b"\xef\xbb\xbf{}") for key in "ak"])


@pytest.mark.server
def test_real_servers(plain, fronted, tmp_path):
    (tmp_path / "r.json").write_text(json.dumps({"inputs": [entry("x", [1.5])]}))

    def status(*urls):
        return CliRunner().invoke(compare, [*urls, str(tmp_path / "r.json")]).exit_code

    assert status(f"{plain.url}/predictions/echo/1", f"{fronted.url}/v2/models/echo/versions/1/infer") == 0
    assert status(f"{plain.url}/predictions/echo/1", f"{fronted.url}/v2/models/echo/versions/2/infer") == 1
    assert status(f"{plain.url}/predictions/echo", f"127.0.0.1:{free_ports(1)[0]}/predictions/echo") == 2
