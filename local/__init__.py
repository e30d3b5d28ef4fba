"""The local deployment: an AWS emulator, real sinks and the poller model, with no account and no Docker.

All workarounds for differences between the emulator and AWS are in this package.
"""
