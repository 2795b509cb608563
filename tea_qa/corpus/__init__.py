"""The example type, and reading, repairing and writing corpora."""
