"""Exact match and F1, per language and over languages."""
