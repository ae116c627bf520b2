"""The README's walk-through, as it is printed."""

import re
import shlex
import shutil
import subprocess

import pytest
from support.gateway import gateway
from support.manual import blocks

pytestmark = pytest.mark.server


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_serve_and_call(tmp_path):
    handler, client = blocks("README.md", "python")
    (tmp_path / "mean.py").write_text(handler)
    (file,) = re.findall(r"^envelopes serve (.*)", "".join(blocks("README.md", "sh")), re.MULTILINE)
    with gateway(None, tmp_path / file) as running:
        (session,) = blocks("README.md", "console")
        calls = re.findall(r"^\$ (.*)\n(.*)", session.replace("localhost:8080", running.url), re.MULTILINE)
        assert len(calls) == 3
        for command, printed in calls:
            assert subprocess.run(shlex.split(command), capture_output=True, text=True).stdout == printed
        exec(client.replace("localhost:8080", running.url), {})
