"""Delivers the dead letters of leased sequences."""
