"""The image's entry point as SageMaker starts it, and /execution-parameters."""

import sys
import zipfile

import click
import pytest
import requests
from support.gateway import gateway
from support.manual import ROOT
from support.rig import HANDLERS, archive

from envelopes._cli.container import batch_settings, serve_arguments, unused_variables

ECHO = ROOT / "benchmarks/models/tensor_echo.py"
ENTRY_POINT = [sys.executable, "-m", "envelopes._cli.container"]


def takes(datatype, *shape):
    return {"envelope": {"inputs": [{"name": "x", "datatype": datatype, "shape": list(shape)}]}}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "m.mar").touch()
    return tmp_path


def test_other_arguments_are_passed_on_and_open_nothing(folder):
    assert serve_arguments(["--model-store=x"], {"SAGEMAKER_BIND_TO_PORT": "9000"}, folder) == ["--model-store=x"]


@pytest.mark.parametrize(
    ("variables", "http_port", "grpc_port"),
    [
        ({}, 8080, 0),
        ({"SAGEMAKER_BIND_TO_PORT": "9000"}, 9000, 0),
        ({"SAGEMAKER_BIND_TO_PORT": "9000", "SAGEMAKER_SAFE_PORT_RANGE": "9500-9999"}, 9000, 9500),
        ({"SAGEMAKER_BIND_TO_PORT": "9000", "SAGEMAKER_SAFE_PORT_RANGE": "9000-9999"}, 9000, 9001),
    ],
)
def test_serve_takes_sagemakers_ports(folder, variables, http_port, grpc_port):
    ports = [f"--http-port={http_port}", f"--grpc-port={grpc_port}"]
    assert serve_arguments(["serve"], variables, folder) == [f"--model-store={folder}", "--host=0.0.0.0", *ports]


def test_the_users_flags_come_last(folder):
    arguments = serve_arguments(["serve"], {"SERVE_FLAGS": "--verbose --ts-config '/my file'"}, folder)
    assert arguments[-3:] == ["--verbose", "--ts-config", "/my file"]


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("SAGEMAKER_BIND_TO_PORT", "http"),
        ("SAGEMAKER_BIND_TO_PORT", "0"),
        ("SAGEMAKER_BIND_TO_PORT", "65536"),
        ("SAGEMAKER_SAFE_PORT_RANGE", "9000"),
        ("SERVE_FLAGS", "--ts-config 'open"),
    ],
)
def test_a_bad_variable_is_named(folder, variable, value):
    with pytest.raises(click.ClickException, match=variable):
        serve_arguments(["serve"], {variable: value}, folder)


def test_a_folder_with_no_archive_says_what_it_has(tmp_path):
    (tmp_path / "model.pth").touch()
    with pytest.raises(click.ClickException, match=r"holds no archive, only \['model.pth'\]"):
        serve_arguments(["serve"], {}, tmp_path)
    with pytest.raises(click.ClickException, match=r"cannot read .*missing"):
        serve_arguments(["serve"], {}, tmp_path / "missing")


def test_the_settings_of_awss_own_images_are_named():
    variables = {"SAGEMAKER_TS_BATCH_SIZE": "8", "SAGEMAKER_MODEL_SERVER_WORKERS": "2", "SAGEMAKER_BATCH": "true"}
    named = unused_variables({**variables, "SAGEMAKER_MULTI_MODEL": "false", "SAGEMAKER_PROGRAM": ""})
    assert named == ["SAGEMAKER_MODEL_SERVER_WORKERS", "SAGEMAKER_TS_BATCH_SIZE"]


def test_only_a_batch_transform_lifts_the_limit_on_rows():
    assert batch_settings({}) == batch_settings({"SAGEMAKER_BATCH": "true", "ENVELOPES_MAX_ROWS": "5"}) == {}


@pytest.mark.server
def test_a_batch_transform_of_one_unpacked_archive(tmp_path):
    config = {**takes("INT32", -1, 2), "batchSize": 32, "maxBatchDelay": 1}
    with zipfile.ZipFile(archive(tmp_path, "echo", ECHO, config)) as zipped:
        zipped.extractall(tmp_path / "model")
    # The later --host and ports that `gateway` adds win, so nothing listens beyond loopback.
    arguments = serve_arguments(["serve"], {}, tmp_path / "model")
    with gateway(None, *arguments, command=ENTRY_POINT, environment={"SAGEMAKER_BATCH": "true"}, wait="/ping") as one:
        parameters = requests.get(f"{one.url}/execution-parameters", timeout=30).json()
        assert parameters == {"MaxConcurrentTransforms": 16, "BatchStrategy": "MULTI_RECORD", "MaxPayloadInMB": 6}
        rows = [f"{number},7" for number in range(100_001)]
        answer = requests.post(
            f"{one.url}/invocations", "\n".join(rows), headers={"Content-Type": "text/csv"}, timeout=60
        )
        assert answer.text.split() == rows


@pytest.mark.server
@pytest.mark.parametrize(
    ("handler", "config"), [(HANDLERS / "rows:obeys", {}), (ECHO, takes("BYTES", -1))], ids=["no schema", "text"]
)
def test_records_come_singly_where_lines_might_be_read_as_one(tmp_path, handler, config):
    archive(tmp_path, "m", handler, {**config, "batchSize": 3})
    with gateway(tmp_path, "--max-bytes=2.5MiB") as running:
        parameters = requests.get(f"{running.url}/execution-parameters", timeout=30).json()
    assert parameters == {"MaxConcurrentTransforms": 3, "BatchStrategy": "SINGLE_RECORD", "MaxPayloadInMB": 2}
