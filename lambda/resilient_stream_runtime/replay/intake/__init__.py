"""Stores the batches that Lambda has abandoned as dead letters."""
