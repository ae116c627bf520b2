"""Which archives the native engine cannot run."""

from __future__ import annotations

from envelopes._archive import Archive


def why_java_is_needed(archive: Archive) -> str:
    """Words that follow the archive's name; none if it runs natively."""
    config = archive.config
    if archive.is_workflow:
        return "is a workflow"
    if str(archive.manifest.get("runtime", "")).upper() == "LSP":
        return "uses the C++ runtime"
    for key in ("sequenceBatching", "continuousBatching"):
        if config.get(key) is True:
            return f"uses {key}"
    if config.get("torchrun") or str(config.get("parallelType") or "none").lower() != "none":
        return "runs on several processes (torchrun, parallelType)"
    return ""
