"""TorchServe's log, cut down to what handlers print and what goes wrong."""

from __future__ import annotations

import asyncio
import codecs
import re
from typing import Callable

from envelopes._engine.console import say

_LOG4J = """<Configuration status="fatal">
  <Appenders>
    <Console name="console">
      <PatternLayout charset="UTF-8" alwaysWriteExceptions="false"
                     pattern="&#x7f;%c{{1}}&#x7f;%t&#x7f;%m%notEmpty{{: {exception}}}%n"/>
    </Console>
  </Appenders>
  <Loggers>
    <Logger name="MODEL_LOG" level="info">{each_batch}</Logger>
    <Logger name="org.pytorch.serve.wlm.WorkerLifeCycle" level="info">
      <StringMatchFilter text="[METRICS]" onMatch="DENY" onMismatch="NEUTRAL"/>
    </Logger>
    <Logger name="org.pytorch.serve.ModelServer" level="info">{start_up}</Logger>
    <Root level="{level}"><AppenderRef ref="console"/></Root>
  </Loggers>
</Configuration>
"""
# Dropped in the frontend, since a worker prints these for every batch.
_EACH_BATCH = """<Filters>
  <StringMatchFilter text="Backend received inference at" onMatch="DENY" onMismatch="NEUTRAL"/>
  <StringMatchFilter text="self._entry_point=" onMatch="DENY" onMismatch="NEUTRAL"/>
</Filters>"""
_START_UP = """<Filters>
  <ThresholdFilter level="warn" onMatch="ACCEPT" onMismatch="NEUTRAL"/>
  <StringMatchFilter text="Number of GPUs" onMatch="ACCEPT" onMismatch="DENY"/>
</Filters>"""

_WORKER_THREAD = re.compile(r"W-(?P<id>\d+)-(?P<model>.+?)(?:~\d+)?-std(?:out|err)")
_GPU_COUNT = re.compile(r"Number of GPUs: (\d+)")
_HAS_STARTED = "Model server started."
_WORKER_CHATTER = re.compile(
    r"s_name_part0=|Listening on (port|addr:port): |Successfully loaded .*\.yaml|\[PID\]\d+$|Frontend disconnected"
    r"|Python runtime: |Connection accepted: |model_name: .*, batchSize: |OpenVINO is not enabled$"
    r"|proceeding without onnxruntime$|Torch TensorRT not enabled$|handle_connection_async$"
    r"|Torch worker started\.$|\s*$"
)
# No news, the frontend's side of a fault that is reported in better words, or a Java stack frame.
_FRONTEND_CHATTER = re.compile(
    r"WARNING: sun\.reflect|Your torchserve instance can access any URL|Auto recovery failed"
    r"|Load model failed: |Number or consecutive unsuccessful|nvidia-smi not available|Invalid model config in mar"
    r"|.*InvalidKeyException|.*NativeIoException|.*ClosedChannelException|\s*$"
    r"|\tat |\t\.\.\. \d+ more$"
)


def log_configuration(verbose: bool) -> str:
    if verbose:
        return _LOG4J.format(level="info", each_batch="", start_up="", exception="%ex")
    return _LOG4J.format(level="warn", each_batch=_EACH_BATCH, start_up=_START_UP, exception="%ex{1}")


class LogReader:
    """`on_worker_end` gets the worker's id, and its model's label: `name_version`."""

    def __init__(self, on_worker_end: Callable[[str, str], None], verbose: bool) -> None:
        self.has_started = asyncio.Event()
        self.gpu_count = 0  # known once it has started
        self._on_worker_end = on_worker_end
        self._verbose = verbose
        self._is_listing_settings = False

    async def read(self, stream: asyncio.StreamReader) -> None:
        decoder, unfinished = codecs.getincrementaldecoder("utf-8")("replace"), ""
        while block := await stream.read(1 << 16):
            *lines, unfinished = (unfinished + decoder.decode(block)).split("\n")
            for line in lines:
                self.take(line)

    def take(self, line: str) -> None:
        fields = line.split("\x7f", 3)
        logger, thread, message = fields[1:] if len(fields) == 4 else ("", "", line)
        worker = _WORKER_THREAD.fullmatch(thread)
        if self._verbose:
            say(f"[{worker['model'] if worker else 'TorchServe'}] {message}")
        if logger:  # the list is one message, which begins with a line break
            self._is_listing_settings = logger == "ModelServer" and not message
        if worker and logger == "MODEL_LOG":
            if not self._verbose and not _WORKER_CHATTER.match(message):
                say(f"[{worker['model']}] {message}")
        elif worker and message.startswith("Stopped Scanner"):
            if thread.endswith("stdout"):
                self._on_worker_end(worker["id"], worker["model"])
        elif message == _HAS_STARTED:
            self._is_listing_settings = False
            self.has_started.set()
        elif self._is_listing_settings:
            if count := _GPU_COUNT.fullmatch(message):
                self.gpu_count = int(count[1])
        elif not self._verbose and not _FRONTEND_CHATTER.match(message):
            say(f"[TorchServe] {message}")
