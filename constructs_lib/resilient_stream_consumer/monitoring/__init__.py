"""Metrics, alarms, the dashboard and the saved log query."""
