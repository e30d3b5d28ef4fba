"""Throughput on one shard whose backlog contains poison records."""

from __future__ import annotations

from collections.abc import Iterator

from resilient_stream_runtime import Delivery
from resilient_stream_tools.testing import Assumptions, MappingSettings

from . import inputs, synth_app
from .harness import Options, Row
from .incidents.simulation import BISECTING_MAPPING
from .simulated_sides import (
    COSTS,
    HANDLER_SECONDS,
    PLAIN_MAPPING,
    Workload,
    create_decorated_handler,
    create_plain_handler,
    create_powertools_handler,
    run_ours,
    run_peer,
)

NO_BACKOFF = Assumptions(first_backoff=0)


def run_group(options: Options) -> Iterator[Row]:
    rng = inputs.create_rng(options)
    yield Row("costs in seconds", f"handler {HANDLER_SECONDS} per record, {COSTS}")
    for shape in (inputs.generate_counter, inputs.generate_product, inputs.generate_order):
        yield from compare_without_poison(
            Workload.generate(shape, rng, inputs.generate_distinct_ids(options.scale_size(5000)))
        )
    for size in (options.scale_size(2000), options.scale_size(10_000)):
        ids = inputs.generate_distinct_ids(size)
        workload = Workload.generate(inputs.generate_product, rng, ids, poison=frozenset(rng.sample(ids, size // 100)))
        yield from compare_decorated_handlers(f"1% poison in {size:,}", workload)
        yield from compare_throwing_handlers(f"1% poison in {size:,}", workload)
    solutions_settings = MappingSettings.from_template(synth_app.synthesize_template(synth_app.import_peer_construct()))
    for name, settings in (("Lambda's defaults", PLAIN_MAPPING), ("Solutions Constructs", solutions_settings)):
        yield Row(f"1% poison in {size:,}: {name}", str(run_peer(workload, create_plain_handler, settings)))


def compare_without_poison(workload: Workload) -> Iterator[Row]:
    """Compare the consumer with a plain mapping, both running the same undecorated handler."""
    label = f"no poison, {inputs.get_shape_name(workload.shape)}"
    ours, peer = run_ours(workload, create_plain_handler), run_peer(workload, create_plain_handler, PLAIN_MAPPING)
    yield Row(f"{label}: ours / a plain mapping", f"{ours.rate:,.0f} / {peer.rate:,.0f}/s", ours.rate / peer.rate, 0.9)
    single_record = workload._replace(items=workload.items[:1])
    ours, peer = (
        run_ours(single_record, create_plain_handler),
        run_peer(single_record, create_plain_handler, PLAIN_MAPPING),
    )
    yield Row("  the delay of a single record", f"{ours.p99 * 1000:.0f} ms against {peer.p99 * 1000:.0f} ms")


def compare_decorated_handlers(label: str, workload: Workload) -> Iterator[Row]:
    peers = [
        run_peer(workload, create_powertools_handler, BISECTING_MAPPING, assumptions)
        for assumptions in (None, NO_BACKOFF)
    ]
    yield Row(f"{label}: Powertools", str(peers[0]))
    for delivery in Delivery:
        ours = run_ours(workload, create_decorated_handler, delivery)
        yield Row(f"{label}: decorated, {delivery}", str(ours))
        yield Row("  healthy records redelivered", "", ours.redelivered, at_most=0)
        for name, peer, target in zip(("Powertools", "the same, no backoff"), peers, (7, 2.5), strict=True):
            yield Row(f"  ours / {name}", f"{ours.rate:,.0f} / {peer.rate:,.0f}/s", ours.rate / peer.rate, target)


def compare_throwing_handlers(label: str, workload: Workload) -> Iterator[Row]:
    ours = run_ours(workload, create_plain_handler)
    yield Row(f"{label}: a handler that throws", str(ours))
    for name, assumptions, target in (("bisect, 2 retries", None, 2.5), ("the same, no backoff", NO_BACKOFF, None)):
        peer = run_peer(workload, create_plain_handler, BISECTING_MAPPING, assumptions)
        yield Row(f"  ours / {name}", str(peer), ours.rate / peer.rate, target)
