"""Least-privilege policies, and IAM's quotas."""
