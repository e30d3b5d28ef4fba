"""The reference app's stack."""
