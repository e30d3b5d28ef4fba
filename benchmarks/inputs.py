"""Seeded input generators. Item shapes range from a single counter to 100 readings."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from decimal import Decimal
from random import Random
from typing import Any

from resilient_stream_tools.testing import ModelStream, ModelTable, VirtualClock, stream_event

from .harness import Options

Item = dict[str, Any]
Event = dict[str, Any]
Shape = Callable[[Random], Item]

WORDS = "red steel kettle oak chair lamp wool rug compact quiet garden café 茶 outdoor spare large set".split()  # noqa: SIM905


def create_rng(options: Options) -> Random:
    return Random(options.seed)


def _generate_text(rng: Random, word_count: int) -> str:
    return " ".join(rng.choices(WORDS, k=word_count))


def _generate_price(rng: Random) -> Decimal:
    return Decimal(rng.randrange(100, 100_000)) / 100


def generate_counter(rng: Random) -> Item:
    return {"count": rng.randrange(10**9)}


def generate_product(rng: Random, word_count: int = 12) -> Item:
    return {
        "name": _generate_text(rng, 3),
        "description": _generate_text(rng, word_count),
        "category": rng.choice(WORDS),
        "tags": rng.sample(WORDS, 3),
        "price": _generate_price(rng),
        "stock": rng.randrange(500),
        "active": True,
        "updated": rng.randrange(10**9, 2 * 10**9),
    }


def generate_long_product(rng: Random) -> Item:
    return generate_product(rng, word_count=400)


def generate_order(rng: Random) -> Item:
    lines = [
        {"sku": _generate_text(rng, 1), "quantity": rng.randint(1, 9), "price": _generate_price(rng)} for _ in range(12)
    ]
    return {
        "address": {"street": _generate_text(rng, 3), "city": _generate_text(rng, 1), "floor": None},
        "lines": lines,
    }


def generate_login(rng: Random) -> Item:
    return {"token": rng.randbytes(48), "roles": set(rng.sample(WORDS, 4)), "expires": rng.randrange(10**9)}


def generate_wide_row(rng: Random) -> Item:
    return {f"column{index}": _generate_price(rng) if index % 3 else _generate_text(rng, 2) for index in range(60)}


def generate_readings(rng: Random) -> Item:
    return {
        "site": {"name": _generate_text(rng, 2), "open": False},
        "values": [_generate_price(rng) for _ in range(100)],
    }


SHAPES: tuple[Shape, ...] = (
    generate_counter,
    generate_login,
    generate_product,
    generate_order,
    generate_wide_row,
    generate_readings,
)


def get_shape_name(shape: Shape) -> str:
    """Return the name of `shape` in row labels."""
    return shape.__name__.removeprefix("generate_")


def generate_distinct_ids(count: int) -> list[str]:
    return [f"item-{index:06}" for index in range(count)]


def generate_uniform_ids(rng: Random, count: int, item_count: int = 10_000) -> list[str]:
    return rng.choices(generate_distinct_ids(item_count), k=count)


def generate_items(shape: Shape, rng: Random, ids: Iterable[str]) -> list[Item]:
    """Return one item per id. The attribute `n` is its index, so that every write changes its item."""
    return [{"id": item_id, "n": index, **shape(rng)} for index, item_id in enumerate(ids)]


def generate_zipf_ids(rng: Random, count: int, item_count: int = 10_000, exponent: float = 1.1) -> list[str]:
    return rng.choices(
        generate_distinct_ids(item_count), [rank**-exponent for rank in range(1, item_count + 1)], k=count
    )


def generate_events(shape: Shape, rng: Random, ids: Iterable[str], batch_size: int) -> list[Event]:
    """Return the NEW_IMAGE stream events of one write to each of `ids`, in batches of `batch_size`."""
    table = ModelTable(ModelStream(VirtualClock()), view_type="NEW_IMAGE")
    entries = [table.put({"id": item_id, **shape(rng)}) for item_id in ids]
    records = [entry.record for entry in entries if entry]
    return [stream_event(*records[start : start + batch_size]) for start in range(0, len(records), batch_size)]
