"""Scores a table or a folder of any size: read in blocks, sent in chunks, answered in order."""
