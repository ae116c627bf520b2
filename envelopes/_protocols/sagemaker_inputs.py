"""These are in `sagemaker` now."""

from envelopes._protocols.sagemaker import TABLE_TYPES, is_readable, looks_like_json

__all__ = ["TABLE_TYPES", "is_readable", "looks_like_json"]
