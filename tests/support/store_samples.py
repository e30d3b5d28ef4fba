"""The sample files of the stored format. Each has raw DynamoDB rows that one commit wrote, and never changes."""

import base64
import json
import zlib
from pathlib import Path

SAMPLE_DIRECTORY = Path(__file__).parents[1] / "compatibility" / "samples"
SAMPLE_NAMES = sorted(path.stem for path in SAMPLE_DIRECTORY.glob("*.json"))
PAGE_TYPES = ("held", "kept")


def read_sample_file(sample_name):
    return json.loads((SAMPLE_DIRECTORY / f"{sample_name}.json").read_text())


def read_sample_rows(sample_name):
    """Return the rows by `(pk, sk)`, in the form that boto3's DynamoDB client takes."""
    rows = read_sample_file(sample_name)["rows"]
    for row in rows:
        if "body" in row:
            row["body"] = {"B": base64.b64decode(row["body"]["B"])}
    return {(row["pk"]["S"], row["sk"]["S"]): row for row in rows}


def get_row_type(key):
    """Return "head", "held", "kept", "part", "marks", "gate", "receipts", "run", "position", or the row's `sk`."""
    return key[1].replace("marks#0gate", "gate").partition("#")[0]


def parse_data(row):
    return json.loads(row["data"]["S"])


def get_body(row):
    return row.get("body", {}).get("B", b"")


def get_format(row):
    return int(row["format"]["N"])


def _decode_body(rows, inline_bytes, name, part_count):
    parts = [get_body(rows[f"part#{name}#{number}", "part"]) for number in range(1, part_count + 1)]
    return json.loads(zlib.decompress(b"".join([inline_bytes, *parts])))


def decode_entries(rows, key):
    """Decode a `held` or `kept` row without the library's code. Each entry has the fields that it has in format 2."""
    data = parse_data(rows[key])
    content = _decode_body(rows, get_body(rows[key]), data["name"], data["parts"] - 1)
    if get_format(rows[key]) == 1:
        return [{"number": 0, "identity": data["identity"], "cause": data["cause"], "payload": content}]
    return content


def decode_records(rows, key):
    """Return the payloads of a `held` or `kept` row, or the last image of a `head` row. Any other row has none."""
    if get_row_type(key) in PAGE_TYPES:
        return [entry["payload"] for entry in decode_entries(rows, key)]
    data = parse_data(rows[key])
    return [_decode_body(rows, b"", data["image_name"], data["image_parts"])] if data.get("image_name") else []
