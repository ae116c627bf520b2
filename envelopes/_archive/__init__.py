"""Reads archives and model stores, for every command. No code in an archive is run."""
