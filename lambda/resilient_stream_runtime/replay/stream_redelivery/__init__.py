"""Delivers a period of the stream again, through the store."""
