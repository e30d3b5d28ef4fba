"""Collects the lines that `Telemetry` writes."""

import json


class CapturedLog:
    def __init__(self):
        self._lines = []

    def write_line(self, text):
        self._lines.append(json.loads(text))

    def find_lines(self, message):
        """Return the lines with `message`, without the fields that every line has."""
        common_fields = ("timestamp", "consumer", "message")
        return [
            {name: value for name, value in line.items() if name not in common_fields}
            for line in self._lines
            if line.get("message") == message
        ]

    def list_metric_values(self, name):
        return [line[name] for line in self._lines if name in line]
