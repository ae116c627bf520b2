"""A call that the user can paste, made from a model's example or its schema."""

from __future__ import annotations

import atexit
import shlex
import shutil
import tempfile
from pathlib import Path
from urllib.parse import quote as percent_encoded

from envelopes._engine.servable import Servable
from envelopes._protocols.v2 import write_request
from envelopes._schema.schema import Schema
from envelopes._server.openapi.examples import example_inputs

_LONGEST_BODY = 600
_LARGEST_EXAMPLE = 5_000_000  # numbers; a larger one would hold up the server while it is written


def suggestion(url: str, servable: Servable, needs_key: bool = False) -> str:
    schema = servable.schema or Schema()
    stored = servable.plan.archive.schema if servable.plan else Schema()
    # A worker leaves a large example out of the schema that it reports.
    call = example_call(url, servable.name, stored if stored.example and stored == schema else schema)
    if needs_key:
        call += ' -H "Authorization: Bearer $ENVELOPES_API_KEY"'
    guess = "" if schema.inputs else "The model declares no inputs, so those are a guess. "
    return f"Try:\n    {call}\n{guess}Every model can be tried in a browser, at {url}/docs"


def example_call(url: str, name: str, schema: Schema) -> str:
    """A body that is too long for a line goes in a file, which lasts as long as this process."""
    address = f"{url}/v2/models/{percent_encoded(name, safe='')}"
    tensors = example_inputs(schema, _LARGEST_EXAMPLE)
    if not tensors:
        return shlex.join(["curl", address])
    body = write_request(tensors, binary=False)[0]
    if len(body) <= _LONGEST_BODY:
        return shlex.join(["curl", f"{address}/infer", "-d", body.decode()])
    file = Path(tempfile.mkdtemp(prefix="envelopes-"), "request.json")
    atexit.register(shutil.rmtree, file.parent, ignore_errors=True)
    file.write_bytes(body)
    return shlex.join(["curl", f"{address}/infer", "-d", f"@{file}"])
