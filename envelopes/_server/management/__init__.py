"""Changes the models of a running server: on a management call, or as its store changes."""
