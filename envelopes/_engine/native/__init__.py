"""The engine that needs no Java: a queue for each model, and worker processes forked from one that has torch."""
