"""The `envelopes` command. Its modules import only click until a command runs, so that help answers at once."""
