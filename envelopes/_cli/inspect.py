"""`envelopes inspect`."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from envelopes._cli.connecting import Connection, connection_options
from envelopes._cli.printing import echo, one_line_for, printable

_ADDRESS = re.compile(r"\w+://.*|(localhost|[\d.]{7,}|[^/\\\s]+:\d+)(/.*)?", re.IGNORECASE)
_DETAILS = {"archive": "archive", "batch_size": "batch size", "workers": "workers", "ready": "ready"}


@click.command()
@click.argument("target", default="http://127.0.0.1:8080")
@click.argument("models", nargs=-1)
@click.option("--json", "as_json", is_flag=True, help="Print a list of v2 metadata objects.")
@connection_options
def inspect(target: str, models: tuple[str, ...], as_json: bool, connection: Connection) -> None:
    """Show the models and schemas of an archive, a model store or a server.

    TARGET is an archive (.mar, .tar.gz, .war or unpacked), a folder of them, or a server's address (by default
    http://127.0.0.1:8080). MODELS narrows the list. No code in an archive is run.
    """
    from envelopes._client.errors import ClientError

    with one_line_for(ClientError, ValueError):
        path = Path(target).expanduser()
        faults: list[str] = []
        if path.exists():
            found = _stored(path, models, faults)
        elif _ADDRESS.fullmatch(target.strip()):
            found = _served(target, models, connection, faults)
        else:
            raise ValueError(
                f"there is no file or folder {target}; for a server, write an address such as localhost:8080"
            )
        if as_json:
            echo(*json.dumps(found, indent=2).splitlines())
        else:
            for position, metadata in enumerate(found):
                echo(*[""][:position], *described(metadata))
        if faults or not found:
            raise ValueError("; ".join(faults) or f"{target} has no models")


def described(metadata: Mapping[str, Any]) -> list[str]:
    """v2 metadata as lines of text."""
    versions = ", ".join(map(str, metadata.get("versions") or ()))
    details = [f"{label} {_word(metadata[key])}" for key, label in _DETAILS.items() if metadata.get(key) is not None]
    if metadata.get("optimize"):
        details.append(f"runtime {metadata['runtime']}, optimize {metadata['optimize']}")
    rows = [
        (role, printable(str(tensor.get("name"))), str(tensor.get("datatype")), str(tensor.get("shape")))
        for role in ("input", "output")
        for tensor in metadata.get(f"{role}s") or ()
    ]
    width = max((len(row[1]) for row in rows), default=0)
    table = [f"  {role:6}  {name:{width}}  {datatype:6}  {shape}" for role, name, datatype, shape in rows]
    heading = f"{metadata.get('name')} {versions}".rstrip() + (f" ({', '.join(details)})" if details else "")
    return [heading, *(table or ["  no schema"])]


def archive_metadata(path: Path) -> dict[str, Any]:
    from envelopes._archive import read_archive

    archive = read_archive(path)
    packed, file = archive.manifest.get("envelopes") or {}, archive.manifest.get("model", {}).get("serializedFile")
    return {
        **archive.schema.v2_metadata(archive.name, [archive.version]),
        "archive": str(path),
        "handler": archive.handler,
        "batch_size": archive.config.get("batchSize", packed.get("batch_size")),
        "runtime": packed.get("runtime", "onnxruntime" if str(file).endswith(".onnx") else "torch"),
        "optimize": packed.get("optimize"),
        "workers": archive.config.get("minWorkers"),
        "formats": archive.schema.formats(),
    }


def _word(value: Any) -> str:
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)


def _stored(path: Path, models: tuple[str, ...], faults: list[str]) -> list[dict[str, Any]]:
    from envelopes._archive import archives_in, is_archive, kserve_layout
    from envelopes._tensors.errors import ConfigError

    found = []
    for one in archives_in(kserve_layout(path)[0]) if path.is_dir() and not is_archive(path) else [path]:
        try:
            found.append(archive_metadata(one))
        except ConfigError as error:
            faults.append(str(error))
    faults += [f"{path} has no {name!r}" for name in models if all(one["name"] != name for one in found)]
    return [metadata for metadata in found if not models or metadata["name"] in models]


def _served(url: str, models: tuple[str, ...], connection: Connection, faults: list[str]) -> list[dict[str, Any]]:
    from envelopes._client.errors import ClientError

    found = []
    with connection.client(url) as client:
        try:
            names = models or client.models()
        except ClientError as error:
            if error.status not in (400, 404, 405, 501):
                raise
            raise ValueError(f"{error.message}; name the model after the address") from None
        for name in names:
            try:
                found.append({**client.metadata(name), "ready": client.is_ready(name)})
            except ClientError as error:
                if error.status is None:
                    raise
                faults.append(f"{name}: {error}")
    return found
