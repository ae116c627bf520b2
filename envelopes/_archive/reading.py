from envelopes._archive import MANIFEST, WORKFLOW_VERSION, Archive, read_archive

__all__ = ["MANIFEST", "WORKFLOW_VERSION", "Archive", "read_archive"]
