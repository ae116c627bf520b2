"""The routes of the inference port."""
