"""The archive under trial: loads it as TorchServe's worker does, sends it requests, and puts its errors in one line."""

from __future__ import annotations

import json
import logging
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Callable

import torch

from envelopes import packed
from envelopes._client.inputs import request_body
from envelopes._pack import handler_file
from envelopes._pack.errors import PackError
from envelopes._pack.stage import GRAPH_DATA_FILE, GRAPH_FILE, HANDLER_FILE, MODEL_CLASS_FILE
from envelopes._pack.trial_process import Findings, TrialPlan
from envelopes._protocols import v2
from envelopes._protocols.detect import DIALECT_HEADER, SCHEMA_QUERY
from envelopes._protocols.streams import V2_PIECES, read_pieces
from envelopes._schema.schema import Schema
from envelopes._tensors.errors import ConfigError, EnvelopeError, RequestError
from envelopes._tensors.messages import JSON_HEADERS, Message, Reply
from envelopes._tensors.settings import Settings
from envelopes._tensors.tensor import Tensor
from envelopes._worker.envelope import handler_of
from envelopes._worker.hosting import host_archive

Call = Mapping[str, Tensor]
MAX_REASON = 500
_ADVICE: dict[type, str] = {
    ModuleNotFoundError: "; install it, or add it with --extra-files or --requirements-file",
    FileNotFoundError: "; add the file with --extra-files",
}


class SampleFailed(PackError):
    def __init__(self, reason: str, cause: BaseException | None) -> None:
        super().__init__(f"the sample failed: {reason}")
        self.__cause__ = cause


class Workbench:
    def __init__(self, folder: Path, plan: TrialPlan, say: Callable[[str], None]) -> None:
        self.folder = folder
        self.plan = plan
        self.say = say  # of its progress
        self.handler: Any = None
        self.batching: tuple[int, float] | None = None
        self.settings: dict[str, Any] = {}
        self.notes: list[str] = []
        self.recipe: dict[str, Any] = {}
        self.parameters: Mapping[str, Any] = {}  # of the sample, which go with every call
        self.user_settings = Settings.read(plan.config.get("envelope"), {})
        self._kept = {*folder.rglob("*"), folder / GRAPH_FILE, folder / GRAPH_DATA_FILE}
        self._ran_sample = False
        self._last_fault = _LastFault()
        self._export_fault = _LastFault()
        logging.getLogger("torch.export").addHandler(self._export_fault)

    def write(self, name: str, content: bytes) -> None:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        self._kept.add(path)

    def check_module_names(self) -> None:
        """A worker's import path starts with the archive, so a file there would hide a module that it needs."""
        for path in sorted(self.folder.iterdir()):
            if (path.suffix == ".py" or (path / "__init__.py").exists()) and path.stem in sys.modules:
                raise PackError(f"{path.name} has the name of one of Python's own modules, or of torch's; rename it")

    def load(self, handler_source: str) -> None:
        self.write(HANDLER_FILE, handler_source.encode())
        gpu_id, plan = 0 if torch.cuda.is_available() else None, self.plan
        self._host = host_archive(self.folder, plan.name, HANDLER_FILE, gpu_id=gpu_id, batch_size=plan.batch_size)
        if self._host.batcher:  # the worker's own check of shared calls would hide what pack looks for
            self._host.batcher.handler.sharing.is_checked = False
        self.handler = handler_of(self._host.entry_point)
        logging.getLogger("envelopes").addHandler(self._last_fault)

    def load_packed(self, recipe: Mapping[str, Any]) -> None:
        self.recipe = {"format_version": packed._FORMAT_VERSION}
        self.amend_recipe(**recipe)
        sys.modules.pop(Path(HANDLER_FILE).stem, None)  # which holds the model of an earlier recipe
        self.load(handler_file.FOR_RECIPE)

    def amend_recipe(self, **changes: Any) -> None:
        """A handler of the user's has none."""
        if self.recipe:
            self.recipe.update(changes)
            self.write(packed._RECIPE_FILE, json.dumps(self.recipe).encode())

    def why_not_loaded(self, error: BaseException) -> str:
        """What `torch.export.load` raises only points to its log."""
        return explained(self._export_fault.error or error, self.folder)

    def declared_schema(self) -> Schema:
        """What the handler and model-config.yaml declare."""
        (reply,) = self._host.ask([Message(b"{}", {**JSON_HEADERS, "describe": "True", DIALECT_HEADER: SCHEMA_QUERY})])
        return Schema.from_json(reply.body) if reply.headers.get(DIALECT_HEADER) == SCHEMA_QUERY else Schema()

    def run(self, call: Call) -> dict[str, Tensor]:
        return self.run_batch([call])[0]

    def run_batch(self, calls: Sequence[Call]) -> list[dict[str, Tensor]]:
        """The calls as the requests of one batch."""
        replies = self.send([self._message(call, {}) for call in calls])
        return [_outputs(Message(bytearray(reply.body), reply.headers)) for reply in replies]

    def run_streamed(self, call: Call) -> list[dict[str, Tensor]]:
        """The pieces that a tensor handler yields."""
        (reply,) = self.send([self._message(call, {"accept": V2_PIECES})])
        return list(map(_outputs, read_pieces(reply.body)))

    def send(self, messages: Sequence[Message]) -> list[Reply]:
        self._last_fault.error = None
        replies = self._host.ask(messages)
        for reply in replies:
            if reply.status >= 400:
                cause = self._last_fault.error
                raise SampleFailed(explained(cause, self.folder) if cause else _error_text(reply), cause)
        self._ran_sample = True
        return replies

    def findings(self) -> Findings:
        return Findings({**self.settings}, [*self.notes], self._ran_sample, {**self.recipe}, self.batching)

    def remove_litter(self) -> None:
        """What the handler wrote while it ran."""
        for path in set(self.folder.rglob("*")) - self._kept:
            if path.is_symlink() or not path.is_dir():
                path.unlink()

    def _message(self, call: Call, more_headers: Mapping[str, str]) -> Message:
        body, headers = request_body(call.values(), True, None, self.parameters, ())
        return Message(body, {**headers, **more_headers, DIALECT_HEADER: "oip"})


def _outputs(response: Message) -> dict[str, Tensor]:
    try:
        return v2.read_response(response).outputs
    except RequestError:  # a row handler that streams, or speaks a dialect of its own, shows no outputs
        return {}


def _error_text(reply: Reply) -> str:
    try:
        return str(reply.json()["error"])
    except (ValueError, LookupError, TypeError):
        return f"the handler answered {reply.status}: {reply.body.decode(errors='replace'):.{MAX_REASON}}"


class _LastFault(logging.Handler):
    """The exception that was being handled when something was logged. A reply never holds an exception's text."""

    error: BaseException | None = None

    def emit(self, record: logging.LogRecord) -> None:
        self.error = sys.exc_info()[1] or self.error


def explained(error: BaseException, folder: Path) -> str:
    """The error, and the one that began its chain, each with its place in the user's code."""
    chain = causes_of(error)
    if len(chain) > 1 and _files_and_lines(error)[-1:] and _files_and_lines(error)[-1][0] == folder / HANDLER_FILE:
        del chain[0]  # our own wrapping of an ImportError
    last, first = chain[0], chain[-1]
    text = _described(last, folder)
    if first is not last:
        text += f", first caused by {_described(first, folder)}"
    return text + (_ADVICE.get(type(last)) or _ADVICE.get(type(first), ""))


def causes_of(error: BaseException) -> list[BaseException]:
    """`error`, and those that Python's traceback would show before it, back to the first."""
    chain = [error]
    while cause := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
        if cause in chain:
            break
        chain.append(error := cause)
    return chain


def _described(error: BaseException, folder: Path) -> str:
    lines = str(error).replace(f"{folder}/", "").strip().splitlines() or [""]
    # TorchScript puts a traceback of its own before the error.
    text = lines[-1] if "TorchScript" in lines[0] else " ".join(" ".join(lines).split())
    if not isinstance(error, (ConfigError, EnvelopeError)):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    places = [
        f" ({path.relative_to(folder)}, line {line})"
        for path, line in _files_and_lines(error)
        if path.is_relative_to(folder) and path.name not in (HANDLER_FILE, MODEL_CLASS_FILE)
    ]
    return f"{text:.{MAX_REASON}}{''.join(places[-1:])}"


def _files_and_lines(error: BaseException) -> list[tuple[Path, int | None]]:
    return [(Path(frame.filename), frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
