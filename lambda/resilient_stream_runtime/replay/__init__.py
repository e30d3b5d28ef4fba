"""The replay function: intake, automatic replay, resync and operators' commands."""
