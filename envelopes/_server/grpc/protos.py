"""Loads the message classes that `scripts/compile-protos` compiled from proto/*.proto, into a pool of our own.

Generated code would claim these names in the default pool, where tritonclient's and TensorFlow's stubs claim them
too, and would tie us to the protobuf release that generated it.
"""

from __future__ import annotations

from importlib.resources import files
from types import SimpleNamespace
from typing import Any

from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, message_factory, wrappers_pb2

DESCRIPTOR_SET = files("envelopes._protocols") / "proto" / "descriptors.binpb"

POOL = descriptor_pool.DescriptorPool()
for _imported in (any_pb2, wrappers_pb2):
    POOL.AddSerializedFile(_imported.DESCRIPTOR.serialized_pb)
for _file in descriptor_pb2.FileDescriptorSet.FromString(DESCRIPTOR_SET.read_bytes()).file:
    POOL.AddSerializedFile(_file.SerializeToString())


def messages_in(*file_names: str) -> Any:
    """A namespace with a class for each message of those files."""
    described = [one for name in file_names for one in POOL.FindFileByName(name).message_types_by_name.values()]
    return SimpleNamespace(**{one.name: message_factory.GetMessageClass(one) for one in described})
