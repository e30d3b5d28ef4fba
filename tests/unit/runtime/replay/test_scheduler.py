"""Which sequences automatic replay attempts, and when."""

from collections import Counter
from itertools import pairwise

import pytest

from resilient_stream_runtime import Delivery, PoisonRecord
from resilient_stream_runtime.model.errors import Cause
from resilient_stream_runtime.replay.scheduler import selector
from resilient_stream_runtime.store import Lease, LeaseResult
from tests.support.scenarios import (
    ERROR_CAUSE,
    await_statuses,
    clear_failure,
    generate_item_ids,
    get_log_lines,
    get_metric_values,
    ingest_abandoned,
    inject_failure,
    inject_hang,
    invoke_replay_function,
    park_items,
    park_ordered,
    run_scheduled_replays,
)
from tests.support.simulator import Simulator

from .concurrent_simulator import LONG_DELAY, ConcurrentSimulator

UNTRIED_CAUSE, TIMEOUT_CAUSE = Cause("untried", "Untried"), Cause("timeout", "HandlerTimeout")
PROBE_COUNT = 8


def collect_attempted_ids(simulator, *, is_scheduled=True, should_fail=lambda item_id: True):
    """Run replay once, and return the ids of the items that reached the sink, in order of their first attempt."""
    attempts = simulator.record_attempts(should_fail=should_fail)
    (simulator.start_scheduled_run if is_scheduled else simulator.start_triggered_run)()
    simulator.run_for(60)
    return list(dict.fromkeys(item_id for item_id, _ in attempts))


def count_by_prefix(item_ids):
    return Counter(item_id.rstrip("0123456789") for item_id in item_ids)


def record_recovery(simulator):
    simulator.store.coordination.record_recovery(simulator.time)
    simulator.time += 1


for_each_run_type = pytest.mark.parametrize("is_scheduled", [True, False], ids=["scheduled", "triggered"])


# Untried and due sequences.


@for_each_run_type
def test_a_run_attempts_untried_sequences_immediately_and_waits_for_those_that_have_just_failed(
    simulator, is_scheduled
):
    park_ordered(simulator, [simulator.put_item("failed", 1)], ERROR_CAUSE)
    park_ordered(simulator, [simulator.put_item("untried", 1)], UNTRIED_CAUSE)
    started_at, attempts = simulator.time, simulator.record_attempts(should_fail=lambda item_id: False)
    (simulator.start_scheduled_run if is_scheduled else simulator.start_triggered_run)().finish()
    assert [(item_id, int(at - started_at)) for item_id, at in attempts] == [("untried", 0), ("failed", 5)]
    assert simulator.time - started_at < 6


def test_a_run_does_not_wait_for_a_sequence_that_is_due_after_the_next_run_starts(simulator):
    simulator.seed_sequences(["p"], attempt_count=0, due_in=62)
    simulator.seed_sequences(["leased"], attempt_count=0, lease=Lease("other", simulator.time + 62))
    started_at = simulator.time
    simulator.start_scheduled_run().finish()
    assert (simulator.time - started_at < 1, simulator.event_record_counts) == (True, [])


@for_each_run_type
def test_every_due_sequence_is_attempted_once_and_no_other(simulator, is_scheduled):
    simulator.seed_sequences(generate_item_ids("due", 30))
    simulator.seed_sequences(generate_item_ids("later", 3), due_in=1)
    assert count_by_prefix(collect_attempted_ids(simulator, is_scheduled=is_scheduled)) == {"due": 30}
    assert simulator.event_record_counts == [1] * 30


def test_a_failing_dead_letter_is_retried_after_a_fifth_of_its_age(simulator):
    park_items(simulator, ["bad"])
    parked_at, attempts = simulator.time, simulator.record_attempts(PoisonRecord)
    simulator.run_schedule(60)
    ages = [at - parked_at for _, at in attempts]
    assert (int(ages[0]), ages[-1] > 2900) == (5, True)
    for age, next_age in pairwise(ages):
        assert 0 <= next_age - age - max(60, age / 5) <= 60


def test_manual_replays_do_not_delay_the_next_retry(simulator):
    simulator.seed_sequences(["p"], created_at=simulator.time - 1000)
    inject_failure(simulator, KeyError)
    for _ in range(10):
        assert await_statuses(simulator.start_replay("p")) == ["failing"]
    assert [collect_attempted_ids(simulator) for _ in range(5)] == [[], [], [], [], ["p"]]


def test_a_run_has_a_limit_of_failed_retries_that_new_sequences_do_not_share(simulator, monkeypatch):
    monkeypatch.setattr(selector, "_DUE_TOKENS", 20)
    simulator.seed_sequences(generate_item_ids("due", 50))
    simulator.seed_sequences(generate_item_ids("new", 30), attempt_count=0)
    assert count_by_prefix(collect_attempted_ids(simulator)) == {"due": 20, "new": 30}


def test_a_new_sequence_does_not_wait_for_earlier_untried_ones_or_for_retries():
    simulator = ConcurrentSimulator(records_per_second=16)
    simulator.seed_sequences(generate_item_ids("due", 200))
    simulator.seed_sequences(generate_item_ids("import", 200), UNTRIED_CAUSE, attempt_count=0)
    attempts = simulator.record_attempts()
    simulator.start_scheduled_run()
    simulator.run_for(2.5)
    park_ordered(simulator, [simulator.put_item("new", 1)], UNTRIED_CAUSE)
    simulator.run_for(4)
    counts = count_by_prefix(dict(attempts))
    assert counts["new"] == 1
    assert min(counts["due"], counts["import"]) >= 32


@pytest.mark.parametrize("delivery", Delivery)
def test_a_backlog_is_drained_in_full_events(delivery):
    simulator = Simulator(delivery)
    park_items(simulator, generate_item_ids("p", 250))
    simulator.time += 5
    run_scheduled_replays(simulator)
    assert simulator.event_record_counts == ([100] * 5 if delivery is Delivery.LATEST_STATE else [100, 100, 50])
    assert simulator.read_states() == {}


def test_retries_are_sent_one_by_one_until_one_succeeds(simulator):
    simulator.seed_sequences(generate_item_ids("p", 20))
    inject_failure(simulator, KeyError, lambda change: len(simulator.event_record_counts) <= 2)
    simulator.start_replay(*generate_item_ids("p", 20)).finish()
    assert simulator.event_record_counts == [1, 1, 1, 17]


def test_a_sequence_that_replay_leaves_unchanged_is_selected_once_in_a_run(simulator):
    simulator.seed_sequences(["p"], attempt_count=0)
    simulator.deployment.relay = None  # Ordered entries are then not sent.
    commits = []
    simulator.on_commit = lambda process, writes: commits.append(writes[0].key[1])
    run_scheduled_replays(simulator)
    assert (commits.count("head"), simulator.event_record_counts) == (2, [])


def test_an_index_that_lags_causes_no_second_attempt_and_does_not_prolong_the_run(simulator):
    simulator.seed_sequences(["good", "bad"], attempt_count=0)
    first_results = {}
    simulator.read_index = lambda index_partition, rows: iter(first_results.setdefault(index_partition, list(rows)))
    attempts = simulator.record_attempts(PoisonRecord, should_fail=lambda item_id: item_id == "bad")
    started_at = simulator.time
    simulator.start_scheduled_run().finish()
    assert (sorted(item_id for item_id, _ in attempts), simulator.time - started_at < 1) == (["bad", "good"], True)


def test_a_sequence_is_retried_when_the_lease_of_a_crashed_run_expires(simulator):
    simulator.seed_sequences(["p"])
    simulator.start_scheduled_run().run_to("before invoke").crash()
    assert [collect_attempted_ids(simulator) for _ in range(7)] == [[]] * 6 + [["p"]]


def test_without_a_due_sequence_a_run_attempts_nothing_and_records_only_the_guard(simulator):
    simulator.seed_sequences(generate_item_ids("p", 40), due_in=LONG_DELAY)
    run_scheduled_replays(simulator)
    simulator.store.backlog.save(simulator.store.backlog.count(simulator.time, lambda _: True))
    written_keys = []
    simulator.on_commit = lambda process, writes: written_keys.append(writes[0].key)
    assert (collect_attempted_ids(simulator), written_keys) == ([], [("state", "owner")])


def test_the_schedule_replays_the_ordered_entries_of_a_sequence_but_not_its_abandoned_ones(simulator):
    simulator.seed_sequences(["p"])
    ingest_abandoned(simulator, simulator.put_item("p", -1))
    run_scheduled_replays(simulator)
    state = simulator.read_states()["p"]
    assert (state.ordered.entry_count, state.abandoned.entry_count) == (0, 1)


def test_pause_stops_automatic_replay_but_not_metrics_or_requested_replay():
    simulator = ConcurrentSimulator("LATEST_STATE")
    park_items(simulator, ["a", "b"])
    assert invoke_replay_function(simulator, {"action": "pause"}) == {"paused": True}
    run_scheduled_replays(simulator, 3)
    simulator.start_triggered_run().finish()
    assert get_metric_values(simulator, "Backlog") == [2, 2, 2]
    assert get_metric_values(simulator, "BacklogAge")[-1] == 120
    assert await_statuses(simulator.start_replay("a")) == ["healed"]

    assert invoke_replay_function(simulator, {"action": "resume"}) == {"paused": False}
    run_scheduled_replays(simulator)
    assert get_metric_values(simulator, "Backlog")[-1] == 0


def test_pause_stops_a_run_in_the_middle_of_a_sequence():
    simulator = ConcurrentSimulator(records_per_second=10)
    park_ordered(simulator, [simulator.put_item("p", n) for n in range(100)])
    run = simulator.start_scheduled_run()
    simulator.run_for(2.5)
    simulator.store.backlog.set_paused(True)
    simulator.run_for(2)
    state = simulator.read_states()["p"]
    assert (run.outcome, state.lease, state.dead_letter_count + len(simulator.sink.log)) == ("returned", None, 100)
    assert 30 <= len(simulator.sink.log) <= 40


# Retries before the due time.


@for_each_run_type
@pytest.mark.parametrize("is_function_updated", [True, False], ids=["function", "settings"])
def test_a_deployment_retries_every_sequence_once(simulator, is_scheduled, is_function_updated):
    simulator.seed_sequences(generate_item_ids("p", 30), due_in=LONG_DELAY, created_at=simulator.time - LONG_DELAY)
    if is_function_updated:
        simulator.deployment.revision += 1
    else:
        simulator.deploy_replay(batch_size=50)
    assert len(collect_attempted_ids(simulator, is_scheduled=is_scheduled)) == len(simulator.event_record_counts) == 30
    assert (simulator.read_scheduler().deployed_at, collect_attempted_ids(simulator)) == (0, [])


def test_the_retries_of_a_deployment_continue_in_the_next_run():
    simulator = ConcurrentSimulator(records_per_second=1)
    item_ids = generate_item_ids("p", 70)
    simulator.seed_sequences(item_ids, due_in=LONG_DELAY, created_at=simulator.time - LONG_DELAY)
    simulator.deployment.revision += 1
    attempts = simulator.record_attempts()
    simulator.run_schedule(3)
    assert sorted(item_id for item_id, _ in attempts) == sorted(item_ids)


@pytest.mark.parametrize("is_attempt_ended_in_run", [True, False])
def test_an_attempt_that_began_before_a_deployment_is_repeated(simulator, is_attempt_ended_in_run):
    simulator.seed_sequences(["p"], due_in=LONG_DELAY, created_at=simulator.time - LONG_DELAY)
    inject_failure(simulator, KeyError)
    attempt = simulator.start_replay("p").run_to("after invoke")
    simulator.time += 1
    simulator.deployment.revision += 1
    clear_failure(simulator)
    run_scheduled_replays(simulator, 0 if is_attempt_ended_in_run else 1)
    assert await_statuses(attempt) == ["failing"]
    run_scheduled_replays(simulator)
    assert simulator.read_states() == {}


def test_replay_continues_if_the_function_revision_cannot_be_read(simulator):
    simulator.seed_sequences(["p"])
    simulator.should_inject_fault = lambda fault: fault == "deployment error"
    run_scheduled_replays(simulator)
    assert simulator.read_states() == {}
    assert get_log_lines(simulator, "reading the function's configuration failed")[0]["cause"] == "InjectedFault"


@for_each_run_type
def test_a_recovery_retries_every_sequence_while_they_succeed(simulator, is_scheduled):
    simulator.seed_sequences(generate_item_ids("p", 150), due_in=LONG_DELAY)
    record_recovery(simulator)
    collect_attempted_ids(simulator, is_scheduled=is_scheduled, should_fail=lambda item_id: False)
    assert simulator.read_states() == {}


def test_a_recovery_that_fixes_no_dead_letter_costs_a_few_probes_once(simulator):
    simulator.seed_sequences(generate_item_ids("p", 30), due_in=LONG_DELAY, created_at=simulator.time - LONG_DELAY)
    record_recovery(simulator)
    assert [len(collect_attempted_ids(simulator)) for _ in range(2)] == [PROBE_COUNT, 0]


def test_a_recovery_does_not_retry_a_sequence_that_has_failed_since(simulator):
    record_recovery(simulator)
    simulator.seed_sequences(["p"], due_in=LONG_DELAY)
    assert collect_attempted_ids(simulator) == []


@pytest.mark.parametrize(("attempt_count", "retry_count"), [(5, PROBE_COUNT + 2 * 4), (0, 0)])
def test_each_successful_retry_allows_four_early_retries_and_a_first_attempt_none(
    simulator, attempt_count, retry_count
):
    simulator.seed_sequences(generate_item_ids("fixed", 2), attempt_count=attempt_count)
    simulator.seed_sequences(generate_item_ids("bad", 40), due_in=LONG_DELAY)
    attempted_ids = collect_attempted_ids(simulator, should_fail=lambda item_id: item_id.startswith("bad"))
    assert count_by_prefix(attempted_ids) == Counter(fixed=2, bad=retry_count)


def test_a_sequence_that_failed_just_before_a_success_is_retried_in_the_same_run(simulator):
    simulator.seed_sequences(generate_item_ids("p", 7), created_at=simulator.time - LONG_DELAY)
    collect_attempted_ids(simulator, should_fail=lambda item_id: len(simulator.event_record_counts) <= 3)
    assert simulator.read_states() == {}


# Outages.


@pytest.mark.parametrize(("is_scheduled", "retry_count"), [(True, PROBE_COUNT), (False, 0)])
def test_in_an_outage_untried_sequences_are_attempted_but_due_ones_only_probed(simulator, is_scheduled, retry_count):
    simulator.report_outage()
    simulator.seed_sequences(generate_item_ids("due", 30))
    simulator.seed_sequences(generate_item_ids("new", 30), UNTRIED_CAUSE, attempt_count=0)
    attempted_ids = collect_attempted_ids(simulator, is_scheduled=is_scheduled)
    assert count_by_prefix(attempted_ids) == Counter(due=retry_count, new=30)


@pytest.mark.parametrize(("is_scheduled", "attempted_count"), [(True, 2), (False, 0)])
def test_in_an_outage_of_hangs_untried_sequences_are_only_probed_too(simulator, is_scheduled, attempted_count):
    simulator.report_outage(TIMEOUT_CAUSE)
    simulator.seed_sequences(generate_item_ids("p", 30), UNTRIED_CAUSE, attempt_count=0)
    assert len(collect_attempted_ids(simulator, is_scheduled=is_scheduled)) == attempted_count


def test_due_sequences_are_retried_again_when_no_relay_probes_the_outage(simulator):
    simulator.report_outage(probed_for=0)
    simulator.seed_sequences(generate_item_ids("p", 30))
    assert len(collect_attempted_ids(simulator)) == 30
    assert simulator.store.coordination.read_outage()


def test_a_successful_probe_ends_the_outage_and_the_run_drains_the_backlog(simulator):
    simulator.seed_sequences(generate_item_ids("due", 50))
    simulator.seed_sequences(generate_item_ids("later", 50), due_in=LONG_DELAY)
    simulator.report_outage()
    started_at = simulator.time
    run_scheduled_replays(simulator)
    outage = simulator.store.coordination.read_outage()
    assert (simulator.read_states(), bool(outage), int(outage.recovered_at - started_at)) == ({}, False, 0)


def test_a_success_ends_the_outage_before_a_long_sequence_is_drained():
    simulator = ConcurrentSimulator(records_per_second=1)
    park_ordered(simulator, [simulator.put_item("p", n) for n in range(10)])
    simulator.report_outage()
    simulator.start_scheduled_run()
    simulator.run_for(2)
    assert (bool(simulator.store.coordination.read_outage()), list(simulator.read_states())) == (False, ["p"])


# Sequences that may hang.


@pytest.mark.parametrize("attempt_count", [0, 5])
@pytest.mark.parametrize("cause", [TIMEOUT_CAUSE, ERROR_CAUSE._replace(kind="unexplained")])
def test_only_a_scheduled_run_attempts_sequences_that_may_hang_and_one_per_event(simulator, cause, attempt_count):
    simulator.seed_sequences(generate_item_ids("p", 12), cause, attempt_count=attempt_count)
    assert simulator.start_triggered_run().finish().outcome == "returned"
    assert simulator.event_record_counts == []
    run_scheduled_replays(simulator)
    assert (simulator.event_record_counts, simulator.read_states()) == ([1] * 12, {})


def test_eight_hanging_sequences_run_at_a_time_and_delay_no_other(simulator):
    simulator.seed_sequences(generate_item_ids("hang", 20), TIMEOUT_CAUSE)
    simulator.seed_sequences(["due"])
    started_at, start_seconds = simulator.time, {}

    def should_hang(change):
        start_seconds.setdefault(change.id, int(simulator.time - started_at))
        return change.id.startswith("hang")

    inject_hang(simulator, should_hang)
    simulator.start_scheduled_run()
    simulator.run_for(3.5)
    assert sum(state.lease is not None for state in simulator.read_states().values()) == 8
    park_ordered(simulator, [simulator.put_item("new", 1)], UNTRIED_CAUSE)
    simulator.run_for(56)
    assert (start_seconds.pop("due"), start_seconds.pop("new")) == (0, 4)
    assert Counter(start_seconds.values()) == {0: 8, 10: 8, 20: 4}


def test_a_run_that_has_no_more_work_waits_for_its_hanging_invocations(simulator):
    simulator.seed_sequences(["p"], TIMEOUT_CAUSE)
    inject_hang(simulator)
    simulator.start_scheduled_run().finish()
    state = simulator.read_states()["p"]
    assert (state.lease, state.retry.attempt_count) == (None, 6)


@pytest.mark.parametrize("trigger", ["recovery", "deployment"])
def test_the_schedule_makes_the_early_retries_of_hanging_sequences_that_a_triggered_run_skipped(simulator, trigger):
    simulator.seed_sequences(["p"], TIMEOUT_CAUSE, due_in=LONG_DELAY)
    if trigger == "recovery":
        record_recovery(simulator)
    else:
        simulator.deployment.revision += 1
    simulator.start_triggered_run().finish()
    run_scheduled_replays(simulator)
    assert simulator.read_states() == {}


@pytest.mark.parametrize("sequence_count", [60, 80])
def test_a_deployment_retries_more_hanging_sequences_than_one_run_can(simulator, sequence_count):
    item_ids, attempted_ids = generate_item_ids("p", sequence_count), []
    simulator.seed_sequences(item_ids, TIMEOUT_CAUSE, due_in=LONG_DELAY, created_at=simulator.time - LONG_DELAY)
    simulator.deployment.revision += 1
    inject_hang(simulator, lambda change: attempted_ids.append(change.id) or True)
    for _ in range(3):
        simulator.start_scheduled_run()
        simulator.run_for(65)  # The schedule is not exact.
    assert sorted(attempted_ids) == sorted(item_ids)


def test_a_sequence_that_another_run_claims_first_and_releases_unchanged_is_selected_again(simulator):
    simulator.seed_sequences(["contested"], attempt_count=0)
    lease, sequence_ids = Lease("other run", simulator.time + 300), simulator.build_sequence_ids("contested")
    read_rows, is_contested = simulator.backend.read, True

    def claim_just_before_the_run(keys):
        nonlocal is_contested
        if not is_contested or keys != [(sequence_ids[0], "head")]:
            return read_rows(keys)
        is_contested = False
        simulator.store.claim(sequence_ids, lease, only_due=False)
        rows = read_rows(keys)
        simulator.store.release(lease, {sequence_ids[0]: LeaseResult()})
        return rows

    simulator.backend.read = claim_just_before_the_run

    assert collect_attempted_ids(simulator, should_fail=lambda item_id: False) == ["contested"]
    assert not is_contested
