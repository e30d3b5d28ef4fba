"""The operations on every consumer of an account and Region."""
