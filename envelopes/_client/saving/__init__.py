"""Saves a model's answers, whole or as they come."""
