"""Reads a period of the stream in rounds. A shard is read after its parent, which keeps each item's order."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile, takewhile

from ...clock import Clock
from ...model.filters import compile_filters
from ...model.item_filter import ItemFilter
from ...model.record import StreamRecord
from ...ports import Deployment, FailureSource, SourceTable, StreamPage
from ...store import StreamScan, build_item_sequence_id, derive_collection_id

_CONCURRENT_SHARDS = 8
# The progress is saved in one row.
MAX_SHARD_COUNT = 4000
MAX_SELECTED_KEYS = 5000

RecordSelector = Callable[[list[StreamRecord]], list[StreamRecord]]


class InvalidRedelivery(ValueError):
    """The request cannot succeed as it is. The message is for the operator."""


@dataclass
class StreamScanner:
    _stream: FailureSource
    _deployment: Deployment
    _table: SourceTable
    _item_filter: ItemFilter | None
    _clock: Clock

    def check_shard_count(self, stream_arn: str) -> None:
        if (shard_count := len(self._stream.list_shards(stream_arn))) > MAX_SHARD_COUNT:
            raise InvalidRedelivery(f"The stream has {shard_count:,} shards, and the limit is {MAX_SHARD_COUNT:,}.")

    def iter_rounds(self, scan: StreamScan) -> Iterator[tuple[StreamScan, list[StreamRecord]]]:
        """Yield the selected records of each round, with the scan that continues after them."""
        select = self._build_selector(scan)
        shard_ids: list[str] = []
        while not scan.is_done:
            # Listed again once these are finished, which also finds the children of a shard that has just closed.
            shard_ids = shard_ids or _list_ready_shards(scan, self._stream.list_shards(scan.stream_arn))
            scan = scan._replace(is_done=not shard_ids)
            pages = self._clock.map_concurrently(
                partial(self._read_page, scan), shard_ids[:_CONCURRENT_SHARDS], _CONCURRENT_SHARDS
            )
            records = []
            for shard_id, page in zip(shard_ids, pages, strict=False):
                scan, records_in_period = _advance_scan(scan, shard_id, page)
                records += select(records_in_period)
            finished_ids = set(scan.finished_shard_ids)
            shard_ids = [shard_id for shard_id in shard_ids if shard_id not in finished_ids]
            scan = scan._replace(
                selected_count=scan.selected_count + len(records),
                selected_bytes=scan.selected_bytes + sum(record.size_bytes for record in records),
            )
            yield scan, records

    def _read_page(self, scan: StreamScan, shard_id: str) -> StreamPage:
        return self._stream.read_page(scan.stream_arn, shard_id, scan.positions.get(shard_id, ""), scan.starts_at)

    def _build_selector(self, scan: StreamScan) -> RecordSelector:
        matches_filters = compile_filters(self._deployment.read_filter_patterns())
        partition_key, sequence_ids = next(iter(self._table.get_key_types())), set(scan.sequence_ids)

        def is_selected(record: StreamRecord) -> bool:
            return not sequence_ids or not sequence_ids.isdisjoint(_list_sequence_ids(record, partition_key))

        def select(records: list[StreamRecord]) -> list[StreamRecord]:
            records = [record for record in records if is_selected(record) and matches_filters(record.raw)]
            return list(self._item_filter.filter_records(records)) if self._item_filter else records

        return select


def _list_sequence_ids(record: StreamRecord, partition_key: str) -> tuple[str, str]:
    return build_item_sequence_id(record.item_id), derive_collection_id(record.keys, partition_key)


def _list_ready_shards(scan: StreamScan, parents: Mapping[str, str]) -> list[str]:
    """A parent that is not listed has expired."""
    unfinished_ids = parents.keys() - scan.finished_shard_ids
    return sorted(shard_id for shard_id in unfinished_ids if parents[shard_id] not in unfinished_ids)


def _advance_scan(scan: StreamScan, shard_id: str, page: StreamPage) -> tuple[StreamScan, list[StreamRecord]]:
    """Creation times are approximate. So the period is one unbroken run of each shard, and no change is skipped."""
    has_started = shard_id in scan.started_shard_ids
    before_end = list(takewhile(lambda record: record.created_at <= scan.until, page.records))
    records = (
        before_end if has_started else list(dropwhile(lambda record: record.created_at < scan.starts_at, before_end))
    )
    if page.records:
        scan = scan._replace(positions={**scan.positions, shard_id: page.records[-1].sequence_number})
    if records and not has_started:
        scan = scan._replace(started_shard_ids=[*scan.started_shard_ids, shard_id])
    if page.is_last or len(before_end) < len(page.records):
        scan = scan._replace(
            positions={key: number for key, number in scan.positions.items() if key != shard_id},
            started_shard_ids=[key for key in scan.started_shard_ids if key != shard_id],
            finished_shard_ids=[*scan.finished_shard_ids, shard_id],
        )
    is_trimmed = scan.is_trimmed or (page.is_trimmed and has_started)
    return scan._replace(scanned_count=scan.scanned_count + len(before_end), is_trimmed=is_trimmed), records
