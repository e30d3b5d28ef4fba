"""Parse and validate the key file of `resync --keys`."""
