"""One gateway for the tests that leave it running, and the helpers that they share."""

from pathlib import Path

import grpc
import pytest
from support.gateway import gateway
from support.rig import HANDLERS, SCRIPTS, archive, run_archiver, wait_for

OWN_HANDLERS = Path(__file__).parent / "handlers"
WORKFLOW = """
models:
  min-workers: 1
  max-workers: 1
  shout:
    url: shout.mar
dag:
  shout: [last]
"""


class Hold:
    """The test's end of a request that a handler holds until it is released."""

    def __init__(self, folder):
        self.folder = folder

    def request(self, name="hold"):
        return {"inputs": [{"name": name, "shape": [1], "datatype": "BYTES", "data": [str(self.folder)]}]}

    def wait(self):
        wait_for((self.folder / "held").exists)

    def release(self):
        (self.folder / "release").touch()


@pytest.fixture
def hold(tmp_path_factory):
    held = Hold(tmp_path_factory.mktemp("hold"))
    yield held
    held.release()


@pytest.fixture(scope="session")
def own_handlers():
    return OWN_HANDLERS


@pytest.fixture(scope="session")
def rows_store(tmp_path_factory):
    store = tmp_path_factory.mktemp("rows-store")
    archive(store, "rows", OWN_HANDLERS / "rows:obeys")
    return store


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    store = tmp_path_factory.mktemp("a store, named=oddly")
    archive(store, "sampled", OWN_HANDLERS / "sampled.py", version="9.0", file_name="a.mar")
    archive(
        store, "sampled", OWN_HANDLERS / "sampled.py", {"batchSize": 4, "maxBatchDelay": 1}, "10", file_name="b.mar"
    )
    # TorchServe mistakes a management path with `/token` in it for a request for a token.
    archive(store, "tokens", HANDLERS / "probe_tensors.py", {"batchSize": 8, "maxBatchDelay": 2})
    archive(store, "rows", OWN_HANDLERS / "rows:obeys", {"jobQueueSize": 2, "responseTimeout": 5})
    sequences = {"sequenceBatching": True, "sequenceMaxIdleMSec": 60_000, "sequenceTimeoutMSec": 600_000}
    declared = {"inputs": [{"name": "x", "datatype": "INT32", "shape": [1]}]}
    archive(store, "totals", HANDLERS / "probe_rows:accumulates", {**sequences, "envelope": declared})
    archive(store, "shout", OWN_HANDLERS / "rows:shouts")
    scratch = store / "not-a-model"
    scratch.mkdir()
    (scratch / "flow.yaml").write_text(WORKFLOW)
    (scratch / "steps.py").write_text("def last(rows, context):\n    return rows and [bytes(rows[0]['body']) + b'!']\n")
    command = [SCRIPTS / "torch-workflow-archiver", "--workflow-name", "flow", "--spec-file", "flow.yaml"]
    run_archiver([*command, "--handler", "steps.py", "--export-path", store], cwd=scratch)
    with gateway(store, "--max-bytes", "16MiB") as running:
        yield running


@pytest.fixture(scope="package")
def channel(served):
    with grpc.insecure_channel(served.grpc, [("grpc.max_receive_message_length", -1)]) as opened:
        yield opened
