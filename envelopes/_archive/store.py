from envelopes._archive import archives_in, is_archive, kserve_layout

__all__ = ["archives_in", "is_archive", "kserve_layout"]
