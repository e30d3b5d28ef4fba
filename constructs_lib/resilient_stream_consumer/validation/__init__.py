"""Synthesis-time errors and warnings."""
