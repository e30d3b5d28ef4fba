"""`discard`, `pause` and the commands that `status` prints destroy or deliver only what the operator selected."""

import json
from unittest.mock import patch

import pytest

from resilient_stream_runtime import PoisonRecord, record_handler
from tests.support.cli_harness import CliHarness
from tests.support.workloads import HOUR, MINUTE, get_applied_values

EMAIL = "ann@example.com"


@pytest.fixture
def start_consumer(create_consumer, stream_sink):
    """An item with the attribute `error` is rejected with that message."""

    def apply_change(change):
        stream_sink.check(change.id)
        if change.new and "error" in change.new:
            raise PoisonRecord(change.new["error"])
        received.append(change.raw)
        stream_sink.apply(change)

    received = []

    def start(name="Every", create_handler=record_handler):
        consumer = create_consumer(create_handler(apply_change), name=name)
        consumer.received = received
        return consumer, CliHarness(consumer)

    return start


def find_discard_commands(operator):
    return [command for command in operator.get_status()["next_commands"] if " discard " in command]


def dump_store(consumer):
    operator = CliHarness(consumer)
    store, sequence_ids = operator.store, [item.sequence_id for item in operator.items()]
    states = list(store.read_states(sequence_ids).values())
    entries = [(entry.cause, entry.payload) for key in sequence_ids for entry in store.entries.iter_all(key)]
    return repr((states, entries, store.entries.read_last_images(states)))


@pytest.mark.parametrize("other_message", ["unknown customer tier", "Unknown Customer", "an unknown customer"])
def test_a_printed_command_selects_only_the_group_that_was_described(start_consumer, other_message):
    consumer, operator = start_consumer()
    for item_id, message in [("a", "unknown customer"), ("b", "unknown customer"), ("c", other_message)]:
        consumer.table.put({"id": item_id, "error": message})
    consumer.run()

    (command,) = find_discard_commands(operator)
    operator.run_command(f"{command} --yes", exit_code=0)

    assert list(consumer.parked) == ["c"]


@pytest.mark.parametrize("is_parked_again", [True, False])
def test_an_item_that_changes_at_the_prompt_is_not_discarded(start_consumer, stream_sink, is_parked_again):
    consumer, operator = start_consumer("Latest")
    consumer.faults.schedule_stopped = consumer.faults.intake_stalled = True
    consumer.table.put({"id": "item", "error": "no price"})
    consumer.run()

    def update_item(*arguments, **options):
        stream_sink.outage(10 if is_parked_again else 0)
        consumer.table.put({"id": "item", "price": 1})
        consumer.run(20)

    with patch("click.confirm", update_item), patch("resilient_stream_tools.cli.commands.write.sys"):
        output = operator.run_command("discard --key item", exit_code=1)

    assert "changed" in output
    assert (consumer.replay(), stream_sink.items) == ({"item": "healed"}, consumer.table.items())


@pytest.mark.parametrize("name", ["Every", "Latest"])
@pytest.mark.parametrize("fault", ["throttled", "fails_to_import"])
def test_a_record_that_the_handler_never_received_needs_force(start_consumer, name, fault):
    consumer, operator = start_consumer(name)
    setattr(consumer.function, fault, True)
    consumer.table.put({"id": "healthy"})
    consumer.run(10 * MINUTE)

    assert "--force" in operator.run_command("discard --all --yes", exit_code=1)
    assert consumer.discard("healthy") == {"healthy": "unverified"}
    assert not find_discard_commands(operator)
    operator.run_command("discard --all --yes --force", exit_code=0)
    assert consumer.parked == {}


def test_an_abandoned_record_that_was_overtaken_needs_no_force(start_consumer):
    consumer, operator = start_consumer("ShortMaxAge")
    consumer.relay_function.throttled = True
    consumer.table.put({"id": "item", "n": 1})
    consumer.run(HOUR + 10 * MINUTE)
    consumer.table.put({"id": "item", "n": 2})

    assert operator.run_command("discard --all --dry-run --json")["unverified"] == 0
    assert consumer.discard("item") == {"item": "discarded"}


def test_an_abandoned_record_that_replay_can_deliver_needs_force(start_consumer):
    consumer, _ = start_consumer("ShortMaxAge")
    consumer.relay_function.throttled = True
    consumer.table.put({"id": "healthy"})
    consumer.run(HOUR + 10 * MINUTE)

    assert CliHarness(consumer).run_command("discard --all --dry-run --json")["unverified"] == 1
    assert consumer.discard("healthy") == {"healthy": "unverified"}
    assert consumer.discard("healthy", force=True) == {"healthy": "discarded"}


@pytest.mark.parametrize("error", [KeyError, PoisonRecord])
@pytest.mark.parametrize("seconds_after_failure", [20, 10 * MINUTE, 3 * HOUR])
def test_status_reports_a_deploy_that_preceded_the_failures(start_consumer, error, seconds_after_failure):
    def fail(change):
        raise error("type")

    consumer, operator = start_consumer()
    consumer.run(10 * MINUTE)
    consumer.handler = record_handler(fail)
    for index in range(12):
        consumer.table.put({"id": f"item-{index}"})
    consumer.run(seconds_after_failure)
    operator.run_command("replay --all")

    report = operator.get_status()

    assert "was deployed at 2027-01-15T08:10:00Z" in report["next_step"]
    assert "discard" not in json.dumps(report["next_commands"])


def test_a_deploy_long_before_the_failure_is_not_reported(start_consumer):
    consumer, operator = start_consumer()
    consumer.handler = consumer.handler
    consumer.run(2 * HOUR)
    consumer.table.put({"id": "healthy"})
    consumer.table.put({"id": "item", "error": "no price"})
    consumer.run()

    assert "was deployed" not in operator.get_status()["next_step"]
    assert find_discard_commands(operator)


@pytest.mark.parametrize("name", ["Every", "Latest", "ShortMaxAge"])
def test_erasure_delivers_a_stored_delete_with_keys_only(start_consumer, stream_sink, name):
    consumer, operator = start_consumer(name)
    consumer.faults.schedule_stopped = True
    consumer.table.put({"id": "user", "email": EMAIL})
    consumer.run()
    stream_sink.poison("user")
    consumer.relay_function.throttled = name == "ShortMaxAge"
    consumer.table.put({"id": "user", "email": EMAIL, "n": 2})
    consumer.table.delete({"id": "user"})
    consumer.run()
    stream_sink.restore()

    operator.run_command("discard --key user --erase --yes", exit_code=0)

    assert (stream_sink.items, consumer.parked) == ({}, {})
    (delete,) = consumer.received[1:]
    assert (delete["eventName"], delete["dynamodb"]["OldImage"]) == ("REMOVE", {"id": {"S": "user"}})


@pytest.mark.parametrize("name", ["Every", "Latest"])
def test_a_delete_that_fails_during_erasure_stays_without_the_item(start_consumer, stream_sink, name):
    consumer, operator = start_consumer(name)
    consumer.table.put({"id": "user", "email": EMAIL})
    consumer.run()
    consumer.table.put({"id": "user", "error": EMAIL})
    consumer.run()
    stream_sink.poison("user")
    consumer.table.delete({"id": "user"})
    consumer.run()
    assert EMAIL in dump_store(consumer)

    operator.run_command("discard --key user --erase --yes", exit_code=1)

    assert EMAIL not in dump_store(consumer)
    stream_sink.restore()
    consumer.run(10 * MINUTE)
    assert (stream_sink.items, consumer.parked) == ({}, {})


def test_an_erased_items_delete_keeps_its_position_in_its_collection(start_consumer, stream_sink):
    consumer, operator = start_consumer("Outbox")
    consumer.table.put({"order": "a", "line": 1, "email": EMAIL})
    consumer.table.put({"order": "a", "line": 2, "error": "no price"})
    consumer.table.delete({"order": "a", "line": 1})
    consumer.run()

    assert "waits behind" in operator.run_command("discard --key '1|a' --erase --yes", exit_code=1)
    assert EMAIL not in dump_store(consumer)
    consumer.discard("a")
    consumer.run(2 * MINUTE)
    assert (stream_sink.items, consumer.parked) == ({}, {})


def test_a_live_write_delivers_no_held_change_while_replay_is_paused(start_consumer, stream_sink):
    consumer, operator = start_consumer()
    consumer.table.put({"id": "item", "error": "no price"})
    for value in range(50):
        consumer.table.put({"id": "item", "n": value})
    consumer.run()
    operator.run_command("pause")
    consumer.discard("item")
    consumer.table.put({"id": "item", "n": 50})
    consumer.run(5 * MINUTE)
    assert stream_sink.applied == []

    operator.run_command("resume")
    consumer.run(2 * MINUTE)
    assert get_applied_values(stream_sink, "item") == list(range(51))


@pytest.mark.parametrize("key_count", [1, 1000])
def test_pause_stops_a_scheduled_run_that_is_in_progress(start_consumer, stream_sink, key_count):
    consumer, operator = start_consumer()
    consumer.faults.intake_stalled = True  # Otherwise a triggered run would make the first attempts.
    stream_sink.outage(30, PoisonRecord)
    for value in range(1000):
        consumer.table.put({"id": f"item-{value % key_count}", "n": value})
    consumer.run(30)
    stream_sink.latency = 0.04
    consumer.run(32)
    operator.run_command("pause")
    consumer.run(10)  # The invocations in flight end.
    applied_count = len(stream_sink.applied)

    consumer.run(5 * MINUTE)

    assert 0 < len(stream_sink.applied) == applied_count < 1000


@pytest.mark.parametrize(
    ("name", "item"), [("Every", {"id": EMAIL}), ("Latest", {"id": EMAIL}), ("Outbox", {"order": EMAIL, "line": 1})]
)
def test_logs_have_a_key_digest_that_selects_the_dead_letter(start_consumer, name, item):
    consumer, operator = start_consumer(name)
    consumer.table.put(item | {"error": "no price"})
    consumer.table.put(dict.fromkeys(item, "other") | {"error": "no price"} | ({"line": 1} if "line" in item else {}))
    consumer.run(2 * MINUTE)
    key_digest = next(json.loads(line)["key_digest"] for line in consumer.relay_function.logs if "key_digest" in line)

    assert operator.list_item_ids(f"--key {key_digest}") == [EMAIL]
    operator.run_command(f"discard --key {key_digest} --yes", exit_code=0)

    logs = "".join(consumer.function.logs + consumer.relay_function.logs + consumer.replay_function.logs)
    assert (list(consumer.parked), EMAIL in logs) == (["other"], False)
