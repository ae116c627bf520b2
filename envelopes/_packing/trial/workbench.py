"""The archive under trial: loads it as TorchServe's worker does, and sends it requests."""

from __future__ import annotations

import json
import logging
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from envelopes import packed
from envelopes._client.inputs import request_body
from envelopes._codecs import v2
from envelopes._core.errors import ConfigError, EnvelopeError, RequestError
from envelopes._core.messages import JSON_HEADERS, Message, Reply
from envelopes._core.tensor import Tensor
from envelopes._dialects.auto import DIALECT_HEADER, SCHEMA_QUERY
from envelopes._packing.errors import PackError
from envelopes._packing.plan import Findings, Plan
from envelopes._packing.stage import HANDLER_FILE
from envelopes._schema.schema import ARCHIVE_FILE, Schema
from envelopes._worker.hosting import host_archive

Call = Mapping[str, Tensor]

_PACKED_HANDLER = "from envelopes import packed\n\nhandle = packed.entry_point(__file__)\n"
_MAX_REASON = 500


class SampleFailed(PackError):
    def __init__(self, reason: str, cause: BaseException | None) -> None:
        super().__init__(f"the sample failed: {reason}")
        self.cause = cause


class Workbench:
    def __init__(self, folder: Path, plan: Plan) -> None:
        self.folder = folder
        self.plan = plan
        self.settings: dict[str, Any] = {}
        self.notes: list[str] = []
        self._kept = set(folder.rglob("*"))
        self._ran_sample = False
        self._last_fault = _LastFault()
        self._export_fault = _LastFault()
        logging.getLogger("torch.export").addHandler(self._export_fault)

    def write(self, name: str, content: bytes) -> None:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        self._kept.add(path)

    def load(self, handler_source: str) -> None:
        self.write(HANDLER_FILE, handler_source.encode())
        gpu_id, plan = 0 if torch.cuda.is_available() else None, self.plan
        self._host = host_archive(self.folder, plan.name, HANDLER_FILE, gpu_id=gpu_id, batch_size=plan.batch_size)
        logging.getLogger("envelopes").addHandler(self._last_fault)

    def load_packed(self, recipe: Mapping[str, Any]) -> None:
        self.write(packed._RECIPE_FILE, json.dumps({"format_version": packed._FORMAT_VERSION, **recipe}).encode())
        self.load(_PACKED_HANDLER)

    def why_not_loaded(self, error: BaseException) -> str:
        """What `torch.export.load` raises only points to its log."""
        return explained(self._export_fault.error or error, self.folder)

    def declared_schema(self) -> Schema:
        """What the handler and model-config.yaml declare."""
        (reply,) = self._host.ask([Message(b"{}", {**JSON_HEADERS, "describe": "True", DIALECT_HEADER: SCHEMA_QUERY})])
        return Schema.from_json(reply.body) if reply.headers.get(DIALECT_HEADER) == SCHEMA_QUERY else Schema()

    def run(self, call: Call, parameters: Mapping[str, Any] | None = None) -> dict[str, Tensor]:
        body, headers = request_body(call.values(), True, None, parameters or {}, ())
        reply = self.send(Message(body, {**headers, DIALECT_HEADER: "oip"}))
        try:
            return v2.read_response(Message(bytearray(reply.body), reply.headers)).outputs
        except RequestError:  # a handler that streams, or speaks a dialect of its own, shows no outputs
            return {}

    def send(self, message: Message) -> Reply:
        self._last_fault.error = None
        (reply,) = self._host.ask([message])
        if reply.status >= 400:
            cause = self._last_fault.error
            raise SampleFailed(explained(cause, self.folder) if cause else _error_text(reply), cause)
        self._ran_sample = True
        return reply

    def finish(self, schema: Schema) -> Findings:
        """Removes what the handler wrote while it ran."""
        if schema:
            self.write(ARCHIVE_FILE, schema.to_json())
        for path in set(self.folder.rglob("*")) - self._kept:
            if path.is_symlink() or not path.is_dir():
                path.unlink()
        return Findings(self.settings, self.notes, self._ran_sample)


def explained(error: BaseException, folder: Path) -> str:
    """The real error in one line, with its place in the user's code."""
    while isinstance(error, RuntimeError) and isinstance(error.__cause__, ImportError):
        error = error.__cause__
    lines = str(error).replace(f"{folder}/", "").strip().splitlines() or [""]
    # TorchScript puts a traceback of its own before the error.
    text = lines[-1] if "TorchScript" in lines[0] else " ".join(" ".join(lines).split())
    if not isinstance(error, (ConfigError, EnvelopeError)):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    frames = [(Path(frame.filename), frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    own = [(path, line) for path, line in frames if path.is_relative_to(folder) and path.name != HANDLER_FILE]
    place = f" ({own[-1][0].relative_to(folder)}, line {own[-1][1]})" if own else ""
    advice = {
        ModuleNotFoundError: "; install it, or add it with --extra-files",
        FileNotFoundError: "; add the file with --extra-files",
    }
    return f"{text:.{_MAX_REASON}}{place}{advice.get(type(error), '')}"


def _error_text(reply: Reply) -> str:
    try:
        return str(reply.json()["error"])
    except (ValueError, LookupError, TypeError):
        return f"the handler answered {reply.status}: {reply.body.decode(errors='replace'):.{_MAX_REASON}}"


class _LastFault(logging.Handler):
    """The exception that was being handled when something was logged. A reply never holds an exception's text."""

    error: BaseException | None = None

    def emit(self, record: logging.LogRecord) -> None:
        self.error = sys.exc_info()[1] or self.error
