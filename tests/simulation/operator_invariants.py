"""Checks what `redeliver` and `replay --record` promise, in addition to the guarantees of every run."""

from collections import defaultdict
from dataclasses import dataclass

from tests.support.process import assert_in_scheduler

EDITED_ATTRIBUTE = "is_edited"


def get_partition_key(item_id):
    return item_id.partition("|")[0]


def build_edited_record(record):
    change = record["dynamodb"]
    image_name = "NewImage" if "NewImage" in change else "OldImage"
    return record | {"dynamodb": change | {image_name: change[image_name] | {EDITED_ATTRIBUTE: {"BOOL": True}}}}


def is_edited(change):
    return EDITED_ATTRIBUTE in (change.new or change.old)


@dataclass(eq=False)
class RedeliveryRequest:
    since: int
    keys: list[str]  # Item ids and partition keys. If there are none, every key is selected.
    has_new_event_ids: bool
    tick: int
    written: list  # The changes that preceded the request.
    live_position: float  # The time of the oldest change that live delivery had not yet passed, or infinity.

    def is_key_selected(self, change):
        return not self.keys or change.id in self.keys or get_partition_key(change.id) in self.keys

    def is_selected(self, change):
        return self.is_key_selected(change) and change.version >= self.since


class RedeliveryChecker:
    """A request counts once its job is stored, whatever becomes of the command that made it."""

    def __init__(self, simulator):
        self._simulator = simulator
        self._requests_by_process = {}
        self._accepted_requests = []

    def on_request(self, process, request):
        self._requests_by_process[process] = request

    def on_accepted(self, process):
        request = self._requests_by_process.get(process)
        if request and request not in self._accepted_requests:
            self._accepted_requests.append(request)
            self._simulator.event_counts[
                "redelivery of selected keys" if request.keys else "redelivery of all keys"
            ] += 1

    def on_enqueued(self, change):
        is_selected = any(
            request.is_key_selected(change) and change.version >= min(request.since, request.live_position)
            for request in self._accepted_requests
        )
        assert_in_scheduler(is_selected, f"{change} was enqueued, but no redelivery selects it")

    def may_have_new_event_id(self, change):
        return any(request.has_new_event_ids and request.is_selected(change) for request in self._accepted_requests)

    def check_changes_delivered_again(self, discarded_numbers):
        for request, change in self._iter_selected_changes():
            if change.sequence_number in discarded_numbers:
                continue
            earlier_ids, later_ids = {change.event_id}, set()
            for other, tick in self._simulator.sink.received[change.id]:
                if other.sequence_number == change.sequence_number and (other.is_replay or tick < request.tick):
                    (earlier_ids if tick < request.tick else later_ids).add(other.event_id)
            assert later_ids, f"{change} was not delivered again"
            has_expected_id = later_ids - earlier_ids if request.has_new_event_ids else change.event_id in later_ids
            assert has_expected_id, f"{change} has the wrong event id for new_event_ids={request.has_new_event_ids}"
            self._simulator.event_counts[f"changes redelivered with new_event_ids={request.has_new_event_ids}"] += 1

    def check_items_sent_again(self, is_expected):
        """`is_expected` returns False for a change that the item filter hides, or whose item was discarded."""
        for request, change in self._iter_selected_changes():
            if is_expected(change):
                received = self._simulator.sink.received[change.id]
                is_sent = any(other.is_replay and tick > request.tick for other, tick in received)
                assert is_sent, f"{change.id} has changed since {request.since}, but was not sent again"
                self._simulator.event_counts["changes whose items were sent again"] += 1

    def _iter_selected_changes(self):
        for request in self._accepted_requests:
            yield from ((request, change) for change in request.written if request.is_selected(change))


class EditChecker:
    """An edit covers the copies that were stored before its request. The stream can supply the original again."""

    def __init__(self, simulator):
        self._simulator = simulator
        self.edited_numbers = set()
        self._append_ticks = defaultdict(int)  # By sequence number, for the last copy.
        self._acknowledged_edits = {}  # (tick of the request, tick of the response), by sequence number.

    def on_request(self, number):
        self.edited_numbers.add(number)

    def on_acknowledged(self, process, number):
        self._acknowledged_edits[number] = process.start_tick, self._simulator.tick()
        self._simulator.event_counts["edit acknowledged"] += 1

    def on_appended(self, number):
        self._append_ticks[number] = self._simulator.tick()

    def check_write(self, function, change):
        if change.is_replay and change.sequence_number in self._acknowledged_edits and not is_edited(change):
            request_tick, response_tick = self._acknowledged_edits[change.sequence_number]
            is_other_copy = self._append_ticks[change.sequence_number] > request_tick
            message = f"the stored original of {change} was sent after its edit"
            assert_in_scheduler(is_other_copy or function.start_tick < response_tick, message)
