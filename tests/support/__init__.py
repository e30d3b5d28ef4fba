"""Helpers that several test directories share. No test directory imports another."""
