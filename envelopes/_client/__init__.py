"""Calls a server that speaks KServe v2."""
