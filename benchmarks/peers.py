"""Runs another project's server for the length of a benchmark."""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import requests
from support.rig import stop, wait_for


@contextlib.contextmanager
def running(
    command: Sequence[str | Path],
    port: int,
    probe: str,
    variables: Mapping[str, str],
    folder: Path | None = None,
    seconds: int = 120,
) -> Iterator[tuple[str, Path]]:
    """Yields its URL and its log, once a GET of `probe` succeeds."""
    url, environment = f"http://127.0.0.1:{port}", {**os.environ, "AWS_EC2_METADATA_DISABLED": "true", **variables}
    with tempfile.NamedTemporaryFile() as file:
        process, log = subprocess.Popen(command, cwd=folder, env=environment, stdout=file, stderr=file), Path(file.name)

        def answers() -> bool:
            assert process.poll() is None, log.read_text()
            return requests.get(url + probe, timeout=10).ok

        try:
            wait_for(answers, seconds, log.read_text)
            yield url, log
        finally:
            stop(process)
