import io
import json
import zipfile
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support.wire import CSV, JSON, NPY, Echo, data, entry, error, npy, per_row, predicting, v2

from envelopes import Schema
from envelopes.testing import LocalModel

ECHO = LocalModel(Echo)
NPZ = {"Content-Type": "application/x-npz"}
TRITON = "application/vnd.sagemaker-triton.binary+json"


def npz(save=np.savez, **named):
    file = io.BytesIO()
    save(file, **named)
    return file.getvalue()


@given(
    arrays.arrays(
        arrays.boolean_dtypes() | arrays.integer_dtypes() | arrays.unsigned_integer_dtypes() | arrays.floating_dtypes(),
        arrays.array_shapes(min_dims=0, min_side=0),
    ),
    st.sampled_from("CF"),
)
def test_npy_round_trips(array, order):
    returned = np.load(io.BytesIO(ECHO.send(npy(np.array(array, order=order)), NPY).body))
    assert (returned.dtype, returned.shape) == (array.dtype.newbyteorder("="), array.shape)
    assert np.array_equal(returned, array, equal_nan=True)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_holds_named_tensors(save):
    returned = np.load(io.BytesIO(ECHO.send(npz(save, a=np.eye(2), b=np.array(["é"])), NPZ).body))
    assert {name: returned[name].tolist() for name in returned} == {"a": [[1, 0], [0, 1]], "b": ["é"]}


@pytest.mark.parametrize(
    ("body", "headers", "words"),
    [
        (npy(np.array([{}]), allow_pickle=True), NPY, "pickled"),
        (npz(a=np.array([{}])), NPZ, "pickled"),
        (npy(np.zeros(2)).replace(b"(2,), }      ", b"(9999999,), }"), NPY, "16 bytes follow"),
        (npy(np.zeros(2, complex)), NPY, "must hold numbers"),
        (npz(a=np.zeros(1)), {"Content-Type": "tensor/pt"}, "torch.save"),
        (b"1,2", NPY, "numpy.save"),
        (b"1,2", NPZ, "npz"),
        (b"[1]\n\n[2\n", {"Content-Type": "application/jsonlines"}, "line 3"),
    ],
    ids=["object npy", "object npz", "claimed shape", "complex", "zip", "not npy", "not npz", "json lines"],
)
def test_bad_bodies(body, headers, words):
    assert words in error(ECHO.send(body, headers), 400)


def test_an_npz_file_is_held_to_the_size_limit_before_it_is_inflated():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", bytes(1 << 20))
    model = LocalModel(Echo, config={"envelope": {"max_request_bytes": 1 << 16}})
    assert "max_request_bytes" in error(model.send(file.getvalue(), NPZ), 413)


@pytest.mark.parametrize(
    ("accept", "media_type"),
    [
        (None, "text/csv; charset=utf-8"),
        ("*/*", "text/csv; charset=utf-8"),
        ("text/csv", "text/csv"),
        ("application/json;q=0.4, application/x-npy;q=0.5", "application/x-npy"),
        ("text/csv;q=0, */*", "application/json"),
        ("text/html, text/*;q=0.1", "text/csv; charset=utf-8"),
        ("APPLICATION/JSONLINES", "application/jsonlines"),
    ],
)
def test_accept(accept, media_type):
    assert ECHO.send("1,2", {**CSV, **({"Accept": accept} if accept else {})}).headers["content-type"] == media_type


@pytest.mark.parametrize("accept", ["text/csv", "text/plain", "application/jsonlines"])
def test_text_that_is_not_ascii_names_its_charset(accept):
    reply = ECHO.send("Åse", {"Content-Type": "text/plain", "Accept": accept})
    assert (reply.headers["content-type"], "Åse" in reply.body.decode()) == (f"{accept}; charset=utf-8", True)


def test_with_no_accept_the_schemas_format_comes_first():
    model = LocalModel(predicting(lambda inputs, _: inputs["input-0"], Schema.from_samples([[1]], np.array([[1]]))))
    assert model.send("7", CSV).body == npy(np.array([[7]]))


@pytest.mark.parametrize(
    ("body", "media_type"),
    [("héllo".encode(), "text/plain"), (b"\xff\xd8\0", "image/jpeg"), (b"\xff\0", "application/octet-stream")],
)
def test_text_and_raw_bytes_are_one_element(body, media_type):
    assert ECHO.send(body, {"Content-Type": media_type, "Accept": "application/octet-stream"}).body == body


def test_json_objects_and_lines_name_their_tensors():
    assert ECHO.send({"a": [1], "b": [2]}).json() == {"a": [1], "b": [2]}
    lines = b'{"a":1,"b":"x"}\n{"a":2,"b":"y"}\n'
    assert (
        ECHO.send(b"\xef\xbb\xbf" + lines.replace(b"\n", b"\r\n\r\n"), {"Content-Type": "application/jsonlines"}).body
        == lines
    )


def test_a_json_document_reaches_the_handler_whole():
    sample = {"query": "a", "options": {"top": 1}}
    model = LocalModel(
        predicting(
            lambda inputs, _: {"got": json.loads(inputs["input-0"][0])}, Schema.from_samples(sample, {"got": sample})
        )
    )
    assert model.send({"query": "b"}).json() == {"got": {"query": "b"}}


def test_tritons_framing_is_answered_in_kind():
    head = json.dumps(
        {
            "inputs": [entry("x", None, [2], "UINT8", parameters={"binary_data_size": 2})],
            "parameters": {"binary_data_output": True},
        }
    )
    reply = ECHO.send(head.encode() + b"\7\10", {"Content-Type": f"{TRITON};json-header-size={len(head)}"})
    assert (reply.headers["content-type"], reply.body[-2:]) == (
        f"{TRITON};json-header-size={len(reply.body) - 2}",
        b"\7\10",
    )


def test_a_row_handler_under_sagemaker():
    model = LocalModel(per_row(lambda row: np.sum(row["data"], axis=1)), "sagemaker")
    assert model.send("1,2\n3,4", CSV).body == b"3\n7\n"
    assert model.send("[[1,2]]", JSON).json() == [3]
    assert data(model.send(v2(entry("x", [1, 2], [1, 2])))) == [3]


@pytest.mark.parametrize("dialect", ["auto", "sagemaker", "oip"])
@pytest.mark.parametrize("body", [b"[1, 2]", b'{"a": "b"}', zlib.compress(b'["hello"]')])
def test_bytes_that_look_like_json_stay_bytes(dialect, body):
    assert LocalModel(Echo, dialect).send(body, {"Content-Type": "application/octet-stream"}).body == body


def test_a_text_model_takes_any_text():
    model = LocalModel(predicting(lambda inputs, _: inputs["input-0"], Schema.from_samples("text", "text")))
    assert model.send('{"instances": [1]}', {"Content-Type": "text/plain"}).body == b'{"instances": [1]}'
    assert model.send({"inputs": "one"}).json() == {"outputs": ["one"]}


@pytest.mark.parametrize(
    ("accept", "media_type"),
    [("", "image/png"), ("image/*", "image/png"), ("application/x-image", "application/x-image")],
)
def test_an_image_can_be_the_answer(accept, media_type):
    reply = ECHO.send(b"\x89PNG\0", {"Content-Type": "image/png", "Accept": accept})
    assert (reply.headers["content-type"], reply.body) == (media_type, b"\x89PNG\0")


def test_a_label_for_an_image_is_not_sent_as_an_image():
    assert LocalModel(predicting(lambda *_: ["cat"])).send(b"\x89PNG", {"Content-Type": "image/png"}).json() == ["cat"]


def test_a_name_that_no_zip_file_can_hold():
    assert "name of a file" in error(ECHO.send({"\ud800": [1]}, {"Accept": "application/x-npz"}), 406)
