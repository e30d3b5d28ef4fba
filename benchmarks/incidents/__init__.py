"""Delay, recovery time and cost during incidents, beside a plain mapping and a bisecting one. Times are virtual."""

from .group import run_group

__all__ = ["run_group"]
