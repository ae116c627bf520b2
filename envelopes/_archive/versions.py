from envelopes._archive import version_order, whole_number

__all__ = ["version_order", "whole_number"]
