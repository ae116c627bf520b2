"""Reads and writes `.mar` archives."""
