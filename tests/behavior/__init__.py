"""The guarantees of the construct, tested through the public test kit."""
