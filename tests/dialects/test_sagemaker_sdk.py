"""Holds the dialect to bytes that the real SageMaker SDK wrote and read. record_sagemaker_sdk.py makes them."""

import json
from base64 import b64decode
from pathlib import Path

import pytest
from support.wire import Echo, echo_for

from envelopes.testing import LocalModel

RECORDED = json.loads(Path(__file__).with_name("sagemaker_sdk.json").read_text())


@pytest.mark.parametrize("sent", RECORDED["requests"], ids=lambda sent: sent["by"])
def test_what_a_serializer_wrote_is_understood(sent):
    reply = LocalModel(Echo).send(b64decode(sent["body"]), {"Content-Type": sent["type"], "Accept": "application/json"})
    assert reply.json() == sent["means"]


@pytest.mark.parametrize("read", RECORDED["replies"], ids=lambda read: read["by"])
def test_replies_are_what_a_deserializer_understood(read):
    reply = echo_for(read["value"]).send(read["value"], {"Accept": read["accept"]})
    assert (reply.headers["content-type"], reply.body) == (read["type"], b64decode(read["body"]))
