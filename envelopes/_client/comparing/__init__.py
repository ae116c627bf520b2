"""Tells where two servers' answers to one request differ."""
