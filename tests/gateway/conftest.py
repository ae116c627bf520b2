"""One gateway, on the native engine, for the tests that leave it running."""

import grpc
import pytest
from support.gateway import gateway
from support.rig import HANDLERS, archive


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    store = tmp_path_factory.mktemp("a store, named=oddly")
    archive(store, "sampled", HANDLERS / "sampled.py", version="9.0", file_name="a.mar")
    archive(store, "sampled", HANDLERS / "sampled.py", {"batchSize": 4, "maxBatchDelay": 1}, "10", file_name="b.mar")
    archive(store, "tokens", HANDLERS / "probe_tensors.py", {"batchSize": 8, "maxBatchDelay": 2})
    archive(store, "rows", HANDLERS / "rows:obeys", {"jobQueueSize": 2, "responseTimeout": 5})
    (store / "not-a-model").mkdir()
    with gateway(store, "--max-bytes", "16MiB") as running:
        yield running


@pytest.fixture(scope="package")
def channel(served):
    with grpc.insecure_channel(served.grpc, [("grpc.max_receive_message_length", -1)]) as opened:
        yield opened
