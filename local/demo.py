"""`make demo`: a bad record and a bad import in a plain handler, then the reference app through an outage."""

from __future__ import annotations

import random
import statistics
import sys
from collections.abc import Collection, Sequence
from typing import Any

from rich import box
from rich.table import Table

from local.classic import SHARDS, WRITE_INTERVAL_SECONDS, ClassicCase
from local.reference import Comparison, ReferenceApp
from local.terminal import Servers, console, print_comparison, report_step, run_servers
from resilient_stream_tools.operations import DeadLetterSummary
from resilient_stream_tools.testing import Poller

_SIMULATED_SECONDS = 3600
_IMPORTED_COUNT, _HEALTHY_COUNT = 500, 20
_PRODUCT_COUNT, _UPDATE_COUNT, _DELETE_COUNT = 1000, 200, 100
# In an outage replay would start 16, whose cold starts would compete with OpenSearch's start for the CPU.
_MAX_HANDLER_PROCESSES = 2


def main() -> None:
    _print_heading("Setting up")
    with run_servers() as servers:
        case = _compare_configurations(servers)
        _run_bad_import(case)
        app = _park_invalid_product(servers)
        _run_search_outage(servers, app)
        _repair_invalid_product(app)
        _print_heading("6. Table, index and cache, compared item by item")
        comparison, parked = app.compare_sinks(), app.consumer.list_summaries()
        print_comparison(comparison)
        console.print()
    report_result(comparison, parked)


def report_result(comparison: Comparison, parked: Sequence[DeadLetterSummary]) -> None:
    if comparison.differences or parked:
        sys.exit(f"Failed: {len(comparison.differences)} products differ, and {len(parked)} are still parked.")
    console.print("\nAll three are equal, and nothing is parked. To try it yourself: make local", style="bold green")


def _print_heading(text: str) -> None:
    console.print(f"\n{text}\n", style="bold")


def _build_product(product_id: str, price: object) -> dict[str, Any]:
    return {"id": product_id, "name": f"Kettle {product_id}", "category": "kitchen", "price": price}


def _compare_configurations(servers: Servers) -> ClassicCase:
    _print_heading("1. One bad record, and a Node.js handler that does not use this library")
    console.print("The handler is a loop of unmarshall and upsert: local/classic_handler.js.")
    for name, ids in SHARDS.items():
        console.print(f"Shard {name} holds {', '.join(ids)}.")
    console.print('The price of BAD is "free", so the handler throws.\n')
    products = [
        _build_product(product_id, "free" if product_id == "BAD" else 25)
        for ids in SHARDS.values()
        for product_id in ids
    ]

    with report_step("Deploying it three times with the CDK CLI"):
        case = ClassicCase(servers.emulator, servers.search)
    columns: dict[str, dict[str, str]] = {}
    for title, setup in case.configurations.items():
        with report_step(f"{title}: one simulated hour"):
            case.run(setup, products, _SIMULATED_SECONDS)
        parked = case.consumer.list_summaries() if setup.mapping is case.consumer else []
        columns[title] = _build_result_column(setup.mapping.poller, case.list_indexed_ids(setup), parked)

    table = Table("", *columns, box=box.SIMPLE_HEAD)
    for row in columns["This construct"]:
        table.add_row(row, *(column[row] for column in columns.values()))
    console.print(table)
    console.print("The textbook settings are bisect, 2 retries and an SQS destination,")
    console.print("which gets a pointer into the stream and no cause.")
    console.print("Node.js ran the handler. The poller is a model, so retries and ages are simulated.")
    _print_parked(case.consumer.list_summaries())
    return case


def _run_bad_import(case: ClassicCase) -> None:
    _print_heading(f"2. A bulk import of {_IMPORTED_COUNT} bad records, with healthy ones behind it")
    console.print("The same handler throws a TypeError on each. Nothing marks them as poison, so")
    console.print("the relay cannot tell them from an outage, and its circuit breaker opens.\n")
    configuration = case.configurations["This construct"]
    with report_step(f"Importing {_IMPORTED_COUNT} products whose price is text"):
        case.put_products(configuration, (_build_product(f"import-{n}", "9.99") for n in range(_IMPORTED_COUNT)))
    with report_step(f"Writing a healthy product to the same shard every {WRITE_INTERVAL_SECONDS} s"):
        delays = case.measure_delays(configuration, [_build_product(f"live-{n}", 25) for n in range(_HEALTHY_COUNT)])

    parked_count = sum(summary.item_id.startswith("import-") for summary in case.consumer.list_summaries())
    console.print(f"\nImported products parked: {parked_count}. Healthy products indexed: {len(delays)}.")
    console.print(
        f"Their delay from write to index: median {statistics.median(delays):.1f} s, worst {max(delays):.1f} s."
    )
    console.print("That is real time. The bound is max_blocking_time, 10 s by default, plus the")
    console.print("time to park.")


def _print_parked(summaries: Sequence[DeadLetterSummary]) -> None:
    for summary in summaries:
        console.print(f"\n{summary.item_id} is parked with its cause:\n  {summary.cause.type}: {summary.cause.message}")


def _build_result_column(
    poller: Poller, indexed_ids: Collection[str], parked: Sequence[DeadLetterSummary]
) -> dict[str, str]:
    """Build one column of the results table from `indexed_ids`, `parked` and the history of `poller`."""
    history = {record.entry.record["dynamodb"]["Keys"]["id"]["S"]: record for record in poller.history}
    shard_a = [history[product_id] for product_id in SHARDS["A"]]
    bad_status = history["BAD"].fate.replace("pending", "still retried")
    column = {
        f"Indexed from {name}": " ".join(product_id for product_id in ids if product_id in indexed_ids)
        for name, ids in SHARDS.items()
    } | {
        "Shard A": "blocked" if any(record.fate == "pending" for record in shard_a) else "finished",
        "Batches from A": str(len({timestamp for record in shard_a for timestamp in record.deliveries})),
        "BAD": "parked" if "BAD" in (summary.item_id for summary in parked) else bad_status,
    }
    ages = poller.metrics.series("IteratorAge")
    column["IteratorAge, peak"] = _format_duration(max(age.value for age in ages) / 1000)
    for minutes in (1, 10, 60):
        end = ages[0].time + 60 * minutes
        recent = [age.value for age in ages if end - min(30 * minutes, 120) < age.time <= end]
        column[f"  after {minutes} min"] = _format_duration(recent[-1] / 1000) if recent else "caught up"
    return column


def _format_duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def _park_invalid_product(servers: Servers) -> ReferenceApp:
    _print_heading("3. The reference app, whose handler is decorated")
    app = servers.deploy_app(shards=2)
    app.consumer.limit_concurrency(_MAX_HANDLER_PROCESSES)
    with report_step("Writing three products, one of them BAD"):
        app.put_products([_build_product("p1", 25), _build_product("BAD", "free"), _build_product("p3", 25)])
        app.consumer.poll()
    _print_parked(app.consumer.list_summaries())
    return app


def _run_search_outage(servers: Servers, app: ReferenceApp) -> None:
    _print_heading(f"4. {_PRODUCT_COUNT:,} products through a search outage")
    rng = random.Random(0)
    ids = [f"sku-{number:04}" for number in range(_PRODUCT_COUNT)]
    ids_before, ids_during = ids[: _PRODUCT_COUNT // 2], ids[_PRODUCT_COUNT // 2 :]

    def write_products(product_ids: Sequence[str]) -> None:
        app.put_products(_build_product(product_id, rng.randint(1, 500)) for product_id in product_ids)

    def print_progress(label: str) -> None:
        pending_count = sum(record.fate == "pending" for record in app.consumer.poller.history)
        parked_count = len(app.consumer.list_summaries())
        console.print(f"\n{label}: {pending_count} records wait in the stream. Parked products: {parked_count}.\n")

    with report_step(f"Writing {len(ids_before)} products"):
        write_products(ids_before)
        app.consumer.poll()
    with report_step("Killing OpenSearch"):
        servers.search.kill()
    with report_step(f"Writing {len(ids_during)} more, updating {_UPDATE_COUNT} and deleting {_DELETE_COUNT}"):
        write_products(ids_during)
        write_products(rng.sample(ids, _UPDATE_COUNT))
        app.delete_products(rng.sample(ids, _DELETE_COUNT))

    with report_step("Delivering: the relay probes for max_blocking_time, then parks"):
        app.consumer.poll()
    print_progress("In the outage")

    with report_step("Starting OpenSearch again"):
        servers.search.start()
    with report_step("Updating p1, whose success shows the relay that the outage is over"):
        write_products(["p1"])
        app.consumer.poll()
    with report_step("Waiting for the replay that the relay starts"):
        app.consumer.wait_for_replay(remaining_count=1)  # BAD is still invalid.
    print_progress("After the outage")


def _repair_invalid_product(app: ReferenceApp) -> None:
    _print_heading("5. The repair")
    parked_count = len(app.consumer.list_summaries())
    with report_step("Correcting the price of BAD in the table"):
        app.put_products([_build_product("BAD", 30)])
        app.consumer.poll()
    with report_step("Waiting for the replay that the relay starts"):
        app.consumer.wait_for_replay()
    console.print(f"\nParked products: {parked_count} before replay, {len(app.consumer.list_summaries())} after.")


if __name__ == "__main__":
    main()
