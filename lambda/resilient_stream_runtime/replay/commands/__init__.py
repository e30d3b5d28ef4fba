"""Operators' commands: replay, discard and erase."""
