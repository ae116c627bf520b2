"""Builds protobuf message classes from short declarations, in a pool of our own.

Generated code would claim these names in the default pool, where tritonclient's and TensorFlow's stubs claim them
too, and would tie us to the protobuf release that generated it.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_DECLARATION = re.compile(
    r"(?:(?P<repeated>repeated )|oneof (?P<oneof>\w+) )?"
    r"(?:map<(?P<value>\w+)>|(?P<type>\w+)) (?P<name>\w+) = (?P<number>\d+)"
)


def build(package: str, messages: Mapping[str, str], enums: Mapping[str, Mapping[str, int]]) -> Any:
    """A namespace of classes. Each message is its fields, as `[repeated | oneof GROUP] TYPE NAME = NUMBER; ...`.

    `map<TYPE>` has string keys. Only numbers and types reach the wire, so nested messages are declared side by side.
    """
    file = descriptor_pb2.FileDescriptorProto(name=f"{package}.proto", package=package, syntax="proto3")
    for name, values in enums.items():
        enum = file.enum_type.add(name=name)
        for label, number in values.items():
            enum.value.add(name=label, number=number)
    for name, declarations in messages.items():
        message = file.message_type.add(name=name)
        for declaration in filter(None, map(str.strip, declarations.split(";"))):
            _declare(message, declaration)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    described = {name: pool.FindMessageTypeByName(f"{package}.{name}") for name in messages}
    return SimpleNamespace(**{name: message_factory.GetMessageClass(one) for name, one in described.items()})


def _declare(message: Any, declaration: str) -> None:
    parts = _DECLARATION.fullmatch(declaration)
    if parts is None:
        raise ValueError(f"not a field: {declaration}")
    name, type_name = parts["name"], parts["type"]
    if parts["value"]:
        type_name = name.title().replace("_", "") + "Entry"
        entry = message.nested_type.add(name=type_name, options={"map_entry": True})
        _declare(entry, "string key = 1")
        _declare(entry, f"{parts['value']} value = 2")
    label = _Field.LABEL_REPEATED if parts["repeated"] or parts["value"] else _Field.LABEL_OPTIONAL
    field = message.field.add(name=name, number=int(parts["number"]), label=label)
    if type_name.islower():
        field.type = _Field.Type.Value(f"TYPE_{type_name.upper()}")
    else:
        field.type_name = type_name
    if parts["oneof"]:
        if parts["oneof"] not in [group.name for group in message.oneof_decl]:
            message.oneof_decl.add(name=parts["oneof"])
        field.oneof_index = [group.name for group in message.oneof_decl].index(parts["oneof"])
