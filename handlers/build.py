"""Packs the examples into model_store/, with TorchServe's own archiver."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from handlers.training import save_language_model, save_spiral_model

HERE = Path(__file__).parent
_MODELS = {"language": ("language.pt", save_language_model), "spiral": ("spiral.pt2", save_spiral_model)}


def build(store: Path) -> None:
    store.mkdir(exist_ok=True)
    for name, (file_name, save) in _MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            save(Path(scratch, file_name))
            command = [str(Path(sys.executable).with_name("torch-model-archiver")), "--model-name", name]
            command += ["--version", "1.0", "--handler", str(HERE / f"{name}.py")]
            command += ["--serialized-file", file_name, "--config-file", str(HERE / "model-config.yaml")]
            command += ["--export-path", str(store.resolve())]
            (store / f"{name}.mar").unlink(missing_ok=True)
            subprocess.run(command, cwd=scratch, env={**os.environ, "TMPDIR": scratch}, check=True)
        print(f"Packed {store / name}.mar")


if __name__ == "__main__":
    build(Path("model_store"))
