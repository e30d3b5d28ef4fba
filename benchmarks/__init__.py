"""`make bench`: each module that defines `run_group` is a group of comparisons. See docs/benchmarks.md."""
