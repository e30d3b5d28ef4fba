"""`rescue` as a subprocess, on mappings created without this library, under a role with only the manual's policy."""

import json
import signal
import subprocess
import uuid
from contextlib import contextmanager

import pytest

from local.environment import ACCOUNT
from local.mapping import DeployedMapping
from resilient_stream_runtime import record_handler
from resilient_stream_tools.testing import read_export
from tests.integration.command_line import COMMAND, run_command
from tests.integration.library import STACK
from tests.integration.plain_account import RESCUE_POLICY, PlainAccount, Proxy
from tests.support.manual import read_example

pytestmark = pytest.mark.xdist_group("library_stack")


class RescueHarness(PlainAccount):
    """A mapping that abandons every batch with a bad item at once."""

    def __init__(self, emulator, directory):
        super().__init__(emulator)
        self.emulator, self.file = emulator, directory / "orders.jsonl"
        self.name = f"source-{uuid.uuid4().hex[:8]}"
        self.url, self.queue_arn = self.create_queue(self.name)
        self.environment = emulator.build_environment(role=self.create_role(RESCUE_POLICY))

    def attach_mapping(self, *, table=None, stream=None, destination=None, **settings):
        self.table_name = table or self.name
        stream, function = stream or self.create_table(self.table_name), uuid.uuid4().hex
        mapping = self.create_mapping(
            function, stream, destination or self.queue_arn, MaximumRetryAttempts=0, **settings
        )
        self.deployed_mapping = DeployedMapping(self.emulator, mapping)
        self.deployed_mapping.skip_stream()
        return self

    def abandon_items(self, *item_ids):
        for item_id in item_ids:
            item = {"id": {"S": item_id}, "bad": {"B": b"\xff"}, "price": {"N": "1"}}
            self.get_client("dynamodb").put_item(TableName=self.table_name, Item=item)
        self.deployed_mapping.poll()

    def send_message(self, document):
        self.get_client("sqs").send_message(QueueUrl=self.url, MessageBody=json.dumps(document))

    def run_rescue(self, options="", **expected):
        return self.run_command(f"rescue {self.name} --output {self.file} --json {options}", **expected)

    def run_command(self, line, **expected):
        return run_command(self.environment, self.file.parent, line, **expected)

    def list_saved_ids(self):
        return [dead_letter.item_id for dead_letter in read_export(self.file)]

    def count_visible_messages(self):
        response = self.get_client("sqs").get_queue_attributes(QueueUrl=self.url, AttributeNames=["All"])
        return int(response["Attributes"]["ApproximateNumberOfMessages"])

    def replace_stream(self):
        """Has the same effect as trimming the whole stream."""
        self.get_client("dynamodb").delete_table(TableName=self.table_name)
        self.create_table(self.table_name + "-next")


@pytest.fixture
def harness(emulator, tmp_path):
    return RescueHarness(emulator, tmp_path)


def test_records_are_saved_once_oldest_first_in_a_file_that_the_kit_loads(harness, stream_consumer, stream_sink):
    harness.attach_mapping(BatchSize=2).abandon_items(*"abcde")
    documents = [failure.document for failure in harness.deployed_mapping.poller.failures]
    harness.get_client("sqs").purge_queue(QueueUrl=harness.url)
    for document in (*reversed(documents), {"Type": "Notification", "Message": json.dumps(documents[0])}):
        harness.send_message(document)

    command = read_example("rescue-a-queue").replace("orders-failures", harness.name)
    assert "Saved 5 new records" in harness.run_command(command.partition(" ")[2])
    assert (harness.list_saved_ids(), harness.count_visible_messages(), harness.file.stat().st_mode & 0o077) == (
        list("abcde"),
        4,
        0,
    )

    harness.abandon_items("f")
    harness.file.write_bytes(b"\xef\xbb\xbf" + harness.file.read_bytes().strip().replace(b"\n", b"\r"))
    report = harness.run_rescue("--delete")
    assert (report["new_records"], report["deleted"], harness.list_saved_ids(), harness.count_visible_messages()) == (
        1,
        5,
        list("abcdef"),
        0,
    )
    consumer = stream_consumer(record_handler(stream_sink.apply))
    consumer.load(harness.file)
    consumer.run()
    assert stream_sink.items["a"] == {"id": "a", "bad": b"\xff", "price": 1}


def test_lost_and_unreadable_messages_are_reported_and_never_deleted(harness):
    harness.attach_mapping().abandon_items("a", "b")
    harness.run_rescue()
    harness.abandon_items("c")
    pointer = harness.deployed_mapping.poller.failures[-1].document
    info = pointer["DDBStreamBatchInfo"]
    harness.get_client("sqs").purge_queue(QueueUrl=harness.url)
    harness.send_message(pointer | {"DDBStreamBatchInfo": info | {"startSequenceNumber": "0" * 21, "batchSize": 9}})
    harness.send_message(pointer | {"DDBStreamBatchInfo": info | {"streamArn": info["streamArn"] + "0"}})
    harness.send_message({"order": "not a failure record"})

    report = harness.run_rescue("--delete", exit_code=1)

    assert sorted((lost["records"], lost["found"]) for lost in report["lost"]) == [(1, 0), (9, 3)]
    assert (
        len(report["unreadable"]),
        report["deleted"],
        harness.count_visible_messages(),
        harness.list_saved_ids(),
    ) == (1, 0, 3, list("abc"))
    assert "no longer has all of 2 ranges" in harness.run_command(
        f"rescue {harness.url} -o {harness.file}", exit_code=1
    )


def test_a_batch_that_was_saved_before_trimming_is_not_reported_as_lost(harness):
    harness.attach_mapping().abandon_items("a", "b")
    harness.run_rescue()
    harness.replace_stream()
    assert harness.run_rescue("--delete")["deleted"] == 1


def test_filtered_records_and_other_tables_are_skipped(harness):
    pattern = json.dumps({"dynamodb": {"Keys": {"id": {"S": [{"prefix": "order"}]}}}})
    harness.attach_mapping(FilterCriteria={"Filters": [{"Pattern": pattern}]}).abandon_items(
        "order1", "user1", "order2"
    )
    harness.attach_mapping(table=harness.name + "-other").abandon_items("x")
    report = harness.run_rescue(f"--table {harness.name} --delete")
    assert (harness.list_saved_ids(), report["other_tables"]) == (["order1", "order2"], {harness.name + "-other": 1})
    assert harness.count_visible_messages() == 1


def to_pipe_message(document, pipe_name):
    pipe_arn = f"arn:aws:pipes:us-east-1:{ACCOUNT}:pipe/{pipe_name}"
    context = {"partnerResourceArn": pipe_arn, "condition": "RetryAttemptsExhausted"}
    return {"version": "1.0", "context": context, "DDBStreamBatchInfo": document["DDBStreamBatchInfo"]}


@pytest.mark.parametrize("is_in_sns_envelope", [False, True])
def test_the_failure_message_of_an_eventbridge_pipe_is_rescued(harness, is_in_sns_envelope):
    harness.attach_mapping().abandon_items("a", "b")
    message = to_pipe_message(harness.deployed_mapping.poller.failures[-1].document, "orders")
    harness.get_client("sqs").purge_queue(QueueUrl=harness.url)
    harness.send_message({"Type": "Notification", "Message": json.dumps(message)} if is_in_sns_envelope else message)

    assert harness.run_rescue("--delete")["deleted"] == 1
    saved = [(dead_letter.item_id, dead_letter.cause["type"]) for dead_letter in read_export(harness.file)]
    assert saved == [("a", "RetryAttemptsExhausted"), ("b", "RetryAttemptsExhausted")]


def test_the_range_of_a_filtered_pipe_is_saved_whole_and_its_extra_records_are_counted(harness):
    pattern = json.dumps({"dynamodb": {"Keys": {"id": {"S": [{"prefix": "order"}]}}}})
    harness.attach_mapping(FilterCriteria={"Filters": [{"Pattern": pattern}]}).abandon_items(
        "order1", "user1", "order2"
    )
    harness.get_client("sqs").purge_queue(QueueUrl=harness.url)
    harness.send_message(to_pipe_message(harness.deployed_mapping.poller.failures[-1].document, "orders"))
    assert (harness.run_rescue()["bystanders"], harness.list_saved_ids()) == (1, ["order1", "user1", "order2"])


def test_a_deeply_nested_message_is_unreadable_and_the_others_are_rescued(harness):
    harness.attach_mapping().abandon_items("a")
    harness.send_message(
        harness.deployed_mapping.poller.failures[-1].document | {"extra": json.loads("[" * 600 + "]" * 600)}
    )
    report = harness.run_rescue(exit_code=1)
    assert harness.list_saved_ids() == ["a"]
    assert "nested more than 100 levels" in json.dumps(report["unreadable"])


def test_failure_objects_in_a_bucket_are_rescued_and_deleted(harness):
    s3 = harness.get_client("s3")
    s3.create_bucket(Bucket=harness.name)
    harness.attach_mapping(destination=f"arn:aws:s3:::{harness.name}", BatchSize=1).abandon_items(*"abcd")
    s3.put_object(Bucket=harness.name, Key="reports/mine", Body=b"{}")
    harness.replace_stream()

    command = read_example("rescue-a-bucket").replace("order-failures", harness.name)
    assert "4 deleted" in harness.run_command(command.partition(" ")[2])
    assert harness.list_saved_ids() == list("abcd")
    assert [s3_object["Key"] for s3_object in s3.list_objects_v2(Bucket=harness.name)["Contents"]] == ["reports/mine"]


@contextmanager
def run_until_signal(harness, operation, call_number, signal_number):
    """Run with --delete, send `signal_number` before call `call_number` of `operation`, and yield the exit code."""
    with Proxy(harness.emulator) as proxy:
        line = [COMMAND, "rescue", harness.name, "-o", harness.file, "--delete", "--endpoint-url", proxy.url]

        def send_signal_on_match(name):
            if (name, proxy.requests[name]) == (operation, call_number):
                process.send_signal(signal_number)
                return "ThrottlingException"
            return None

        proxy.fault_hook = send_signal_on_match
        process = subprocess.Popen(
            line, env=harness.environment, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        )
        yield process.wait()


def test_an_interrupted_rescue_loses_nothing_and_saves_nothing_twice(harness):
    ids = [f"p{number:02}" for number in range(70)]
    harness.attach_mapping(BatchSize=1).abandon_items(*ids)
    with run_until_signal(harness, "DeleteMessageBatch", 3, signal.SIGINT) as exit_code:
        assert (exit_code, harness.list_saved_ids(), harness.count_visible_messages()) == (130, ids[:50], 50)
    with harness.file.open("a") as file:  # Simulate a kill in the middle of a write.
        file.write(harness.file.read_text()[:100])
    assert harness.run_rescue()["new_records"] == 20
    assert harness.list_saved_ids() == ids

    with run_until_signal(harness, "GetRecords", 1, signal.SIGKILL):
        assert harness.run_rescue(exit_code=1)["unseen"] == 50


def test_an_output_file_in_another_format_is_rejected_and_unchanged(harness):
    harness.attach_mapping().abandon_items("a")
    harness.file.write_text("plain text")
    assert "line 1" in harness.run_rescue("--delete", exit_code=2)
    assert (harness.file.read_text(), harness.count_visible_messages()) == ("plain text", 1)
    assert "no queue 'absent'" in harness.run_command("rescue absent -o x", exit_code=2)


@pytest.mark.parametrize("name", ["Every", "Latest"])
def test_records_become_a_consumers_dead_letters_once(harness, harness_factory, library_outputs, name):
    consumer, role = harness_factory(name), library_outputs["SupplierRole"].rpartition("/")[2]
    harness.attach_mapping(table=consumer.settings.table, stream=consumer.settings.stream_arn, BatchSize=2)
    harness.abandon_items("a", "b", "c")
    harness.attach_mapping().abandon_items("of another table")
    iam = harness.get_client("iam")
    iam.put_role_policy(RoleName=role, PolicyName="rescue", PolicyDocument=json.dumps(RESCUE_POLICY))
    harness.environment = harness.emulator.build_environment(role=library_outputs["SupplierRole"])
    line = f"rescue {harness.queue_arn} --stack {STACK} --consumer {name} --json"
    try:
        assert harness.run_command(line)["new_records"] == 3
        assert [(item.item_id, item.letters) for item in consumer.list_summaries()] == [("a", 1), ("b", 1), ("c", 1)]
        assert (consumer.replay_all(), consumer.read_prices()) == ([], dict.fromkeys("abc", 1))
        second_report = harness.run_command(f"{line} --delete")
    finally:
        iam.delete_role_policy(RoleName=role, PolicyName="rescue")
    assert (
        second_report["new_records"],
        second_report["deleted"],
        consumer.list_summaries(),
        harness.count_visible_messages(),
    ) == (0, 2, [], 1)
    assert harness.emulator.count_log_matches(consumer.operations.replay_log_group, "storing a supplied record")


@pytest.mark.parametrize("tail", ["[" * 100_000, '"' + "x" * 8_000_000], ids=["deep", "long"])
def test_an_output_file_with_an_oversized_line_is_rejected_and_unchanged(harness, tail):
    content = '{"format": 1, "item_id": ' + tail
    harness.file.write_text(content)
    assert "line 1" in harness.run_command(f"rescue {harness.name} -o {harness.file}", exit_code=2)
    assert harness.file.read_text() == content
