import os
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from tritonclient.grpc import service_pb2

from envelopes._protocols.protobuf import DESCRIPTOR_SET, messages

POOL = messages().pool
SERVICE = "inference.GRPCInferenceService"
TRITONS = service_pb2.DESCRIPTOR.pool


def test_the_shipped_descriptors_are_those_of_the_proto_files(tmp_path):
    script = Path(__file__).parents[2] / "scripts" / "compile-protos"
    subprocess.run([script, tmp_path / "fresh"], check=True, env={**os.environ, "PYTHON": sys.executable})
    fresh, shipped = (FileDescriptorSet.FromString(one.read_bytes()) for one in (tmp_path / "fresh", DESCRIPTOR_SET))
    assert shipped == fresh, "run scripts/compile-protos"


def outline(field):
    target = field.message_type or field.enum_type
    group = field.containing_oneof
    return field.number, field.type, field.is_repeated, target and target.full_name, group and group.name


def with_nested(message):
    return [message, *(one for nested in message.nested_types for one in with_nested(nested))]


@pytest.mark.parametrize(
    "name",
    [name for name, one in vars(messages()).items() if name != "pool" and one.DESCRIPTOR.file.package == "inference"],
)
def test_each_v2_field_is_as_triton_declares_it(name):
    for ours in with_nested(getattr(messages(), name).DESCRIPTOR):
        theirs = TRITONS.FindMessageTypeByName(ours.full_name).fields_by_name
        assert [outline(one) for one in ours.fields] == [outline(theirs[one.name]) for one in ours.fields]


def test_each_v2_method_is_as_triton_declares_it():
    for ours in POOL.FindServiceByName(SERVICE).methods:
        theirs = TRITONS.FindMethodByName(ours.full_name)
        assert (ours.input_type.name, ours.output_type.name) == (theirs.input_type.name, theirs.output_type.name)
