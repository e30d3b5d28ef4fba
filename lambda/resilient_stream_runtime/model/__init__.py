"""Data types and pure functions. This package does no I/O, and ships in the handler's layer."""
