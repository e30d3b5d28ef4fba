"""Automatic replay: which sequences to replay, and when."""
