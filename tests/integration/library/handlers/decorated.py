"""Decorated handlers whose sink is a file. Flag files in its directory simulate a fix, a bad deploy and an outage."""

import os
import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from resilient_stream_runtime import PoisonRecord, RetryLater, batch_handler, record_handler, to_json

SINK_DIRECTORY = Path(os.environ["SINK"])
if (SINK_DIRECTORY / "unloadable").exists():
    (SINK_DIRECTORY / "failed").touch()
    raise ImportError("No module named 'missing'")

POOL = ThreadPoolExecutor(1)
DATABASE = sqlite3.connect(SINK_DIRECTORY / "ledger.db")


def write_price(item_id, price):
    with (SINK_DIRECTORY / "applied").open("a") as applied_file:
        applied_file.write(to_json([item_id, price]) + "\n")


def hang_in_transaction():
    """Hang in an open transaction, with work queued. Python signal handlers do not run inside sqlite3."""
    POOL.submit(time.sleep, 4)
    POOL.submit(write_price, "queued", "late")
    DATABASE.execute("CREATE TABLE IF NOT EXISTS entries (side)")
    DATABASE.execute("INSERT INTO entries VALUES ('debit')")
    DATABASE.execute("WITH RECURSIVE ones AS (SELECT 1 UNION ALL SELECT 1 FROM ones) SELECT count(*) FROM ones")


FAULTS_BY_PRICE = {
    "hang": hang_in_transaction,
    "exit": sys.exit,
    "abort": os.abort,
    "fail once": (SINK_DIRECTORY / "fixed").touch,
}


def apply_change(change):
    if (SINK_DIRECTORY / "down").exists():
        (SINK_DIRECTORY / "failed").touch()
        raise RetryLater("the sink is down")
    price = change.new and change.new["price"]
    if isinstance(price, str) and not (SINK_DIRECTORY / "fixed").exists():
        FAULTS_BY_PRICE.get(price, lambda: None)()
        raise PoisonRecord(f"price must be a number, but is {price!r}")
    write_price(change.id, price)
    DATABASE.commit()


handle_record = record_handler(apply_change)


@record_handler
def handle_record_slowly(change):
    """Log each attempt. A string `price` blocks until the fix, and is then written."""
    with (SINK_DIRECTORY / "attempts").open("a") as attempts_file:
        attempts_file.write(to_json([change.id, time.time()]) + "\n")
    time.sleep(0.5)  # The relay's hang threshold is a multiple of the usual duration, which must exceed any jitter.
    while isinstance(change.new["price"], str) and not (SINK_DIRECTORY / "fixed").exists():
        time.sleep(0.1)
    write_price(change.id, change.new["price"])


@batch_handler
def handle_batch(changes):
    failures = {}
    for change in changes:
        try:
            apply_change(change)
        except PoisonRecord as error:
            failures[change] = error
    return failures
