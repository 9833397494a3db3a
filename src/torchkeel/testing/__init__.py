"""The pytest plugin and test helpers."""
