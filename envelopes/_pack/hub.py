"""Fetches some of a model's files from the Hugging Face hub into its cache."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from envelopes._pack.errors import PackError


def downloaded(model_id: str, patterns: Sequence[str]) -> Path:
    """The folder of the cache that now holds the files which match `patterns`, as `Path.glob` reads them."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        return _fetched(model_id, patterns)
    except PackError:
        raise
    except Exception as error:  # the hub's errors have changed their base classes along with its HTTP library
        raise PackError(
            f"{model_id!r} is no file or folder here, and Hugging Face did not give it ({_reason(error)}); "
            "check the name, and set HF_TOKEN for a private model"
        ) from None


def _fetched(model_id: str, patterns: Sequence[str]) -> Path:
    """File by file, as `from_pretrained` does. `snapshot_download` needs a listing that some mirrors do not serve."""
    import huggingface_hub

    try:
        model = huggingface_hub.model_info(model_id)
    except Exception:  # offline, this gives what the cache has; otherwise it says what is wrong
        return Path(huggingface_hub.snapshot_download(model_id, allow_patterns=list(patterns)))
    names = [file.rfilename for file in model.siblings or ()]
    if "config.json" not in names:
        raise FileNotFoundError("it has no config.json, so it is not a transformers model")
    folder = Path(huggingface_hub.hf_hub_download(model_id, "config.json")).parent
    for name in names:
        if any(PurePosixPath("/", name).match(f"/{pattern}") for pattern in patterns):
            try:
                huggingface_hub.hf_hub_download(model_id, name, revision=folder.name)  # which is the commit's hash
            except Exception as error:
                raise PackError(f"could not download {name} of {model_id} ({_reason(error)})") from None
    return folder


def _reason(error: Exception) -> str:
    first_sentence = re.split(r"\.\s|\n", str(error).strip())[0]
    return f"{type(error).__name__}: {first_sentence:.200}"
