"""One TorchServe, called directly and through the gateway, and one native server for tables and streams."""

import shlex
from pathlib import Path

import pytest
from packing.tools import succeeds
from support.gateway import gateway
from support.manual import blocks
from support.rig import archive, together, torchserve

HANDLERS = Path(__file__).parent / "handlers"
ECHO = """
import envelopes

class Echo(envelopes.TensorHandler):
    def predict(self, inputs, parameters):
        if "refuse" in parameters:
            raise envelopes.RequestError(parameters["refuse"])
        return envelopes.Outputs(inputs, {**parameters, "version": self.manifest["model"]["modelVersion"]})
"""
ROWS = """
class Kinds:
    def initialize(self, context):
        pass

    def handle(self, rows, context):
        return [type(row["data"]).__name__ if "data" in row else {"got": row["body"]} for row in rows]
"""
TRANSLATED = """
import numpy as np
import envelopes
from dashes import Dashes

class Doubler(envelopes.TensorHandler):
    schema = envelopes.Schema.from_samples(np.array([1, 2]), np.array([2, 4]), Dashes(), Dashes())

    def predict(self, inputs):
        return inputs["input-0"] * 2
"""
DASHES = """
import numpy as np
import envelopes

class Dashes(envelopes.Translator):
    content_type = "text/x-dashes"

    def encode(self, value):
        return "-".join(map(str, value)).encode()

    def decode(self, body):
        return np.array([int(part) for part in body.split(b"-")])
"""


@pytest.fixture(scope="package")
def project(tmp_path_factory):
    """A folder whose `store` holds the manual's model, and a few handlers."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "elsewhere").mkdir()
    for name, source in {"echo": ECHO, "rows": ROWS, "translated": TRANSLATED, "elsewhere/dashes": DASHES}.items():
        Path(folder, f"{name}.py").write_text(source)

    def pack(*arguments, **options):
        succeeds("pack", *arguments, "--model-store", "store", cwd=folder, **options)

    def follow_the_manual():
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            for code in blocks("docs/packing.md", "python"):
                exec(code, {"__name__": "manual"})
        for session in blocks("docs/packing.md", "console"):
            command, _, printed = session.partition("\n")
            assert succeeds(*shlex.split(command)[2:], cwd=folder) == printed
        pack("rows.py")

    def pack_the_rest():
        pack("echo.py", "--version", 1)
        pack("echo.py", "--version", 2)
        pack("translated.py", environment={"PYTHONPATH": "elsewhere"})

    together(follow_the_manual, pack_the_rest)
    return folder


@pytest.fixture(scope="package")
def plain(project):
    streaming = {name: {"handler": HANDLERS / f"{name}.py"} for name in ("words", "chunks")}
    wait = ["m", "rows", "translated", "echo/1", "echo/2", *streaming]
    with torchserve(streaming, store=project / "store", wait=wait) as server:
        yield server


@pytest.fixture(scope="package")
def fronted(plain):
    with gateway(None, "--attach", plain.url, plain.management) as server:
        yield server


@pytest.fixture(scope="package")
def native(tmp_path_factory):
    def takes(**inputs):
        specs = [{"name": name, "datatype": kind, "shape": [-1, *rest]} for name, (kind, *rest) in inputs.items()]
        return {"envelope": {"inputs": specs}}

    store = tmp_path_factory.mktemp("native")
    models = {
        "twice": takes(x=["INT64"]),
        "matrix": takes(x=["FP32", 2]),
        "shop": takes(id=["FP64"], zip=["BYTES"], price=["FP32"], count=["INT32", 1]),
        "sizes": takes(file=["BYTES"]),
        "any": None,
    }
    together(*(lambda one=one: archive(store, one[0], HANDLERS / "tables.py", one[1]) for one in models.items()))
    for name in ("words", "chunks"):
        archive(store, name, HANDLERS / f"{name}.py")
    with gateway(store) as server:
        yield server.url


@pytest.fixture(params=["plain", "fronted"])
def url(request):
    return request.getfixturevalue(request.param).url
