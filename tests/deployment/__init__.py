"""Deploys the examples with their own tools. `make examples` runs these tests, and `make test` does not."""
