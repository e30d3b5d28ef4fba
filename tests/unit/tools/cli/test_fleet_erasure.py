"""`discard --all-stacks --erase` erases a key from every consumer, and spares unrelated items with that key."""

from unittest.mock import patch

import pytest

from resilient_stream_runtime import PoisonRecord, record_handler

from .fake_account import FakeAccount

ERASE = "discard --all-stacks --erase"
ITEMS = {"Profiles": {"id": "42"}, "Orders": {"order": "42", "line": 1}, "Products": {"id": "42"}}


@record_handler
def reject_writes(change):
    if change.new:
        raise PoisonRecord("rejected")


@pytest.fixture
def account(create_consumer):
    """Each consumer has dead letters for the keys 42 and 7. Only the unrelated product 42 is still in its table."""
    account = FakeAccount()
    for name, keys in ITEMS.items():
        model = create_consumer(reject_writes, name="Outbox" if name == "Orders" else "Every")
        model.table.put(keys)
        model.table.put(keys | {next(iter(keys)): "7"})
        if name != "Products":
            model.table.delete(keys)
        model.run(1)
        account.add_consumer(name, model)
    return account


def list_consumers_with_key(account, key="42"):
    return [name for name in ITEMS if key in account.consumers[f"{name}Store"].model.parked]


def erase(account, options, exit_code):
    results = account.run_command(f"{ERASE} {options} --json", exit_code=exit_code)
    return {result["consumer"].removesuffix("/Sync"): result["state"] for result in results}


def test_an_item_that_is_still_in_its_table_is_skipped_and_reported(account):
    plan, _, results = account.run_command(f"{ERASE} --key 42 --yes", exit_code=1).partition("\n\n")

    assert "planned  Orders/Sync (table OrdersTable)\n  42 (2 dead letters): planned" in plan
    assert "incomplete  Products/Sync (table ProductsTable)\n  42 (1 dead letter): still_in_table" in results
    assert "3 consumers: 1 incomplete, 2 erased." in results
    assert (list_consumers_with_key(account), list_consumers_with_key(account, "7")) == (["Products"], list(ITEMS))


def test_a_collection_is_skipped_only_if_a_selected_item_is_still_in_its_table(account):
    model = account.consumers["OrdersStore"].model
    model.table.put({"order": "42", "line": 2})
    model.run(1)
    assert erase(account, "--key 42 --dry-run", 1)["Orders"] == "incomplete"
    assert erase(account, "--key '1|42' --dry-run", 0)["Orders"] == "planned"


def test_named_tables_are_erased_even_if_they_have_the_item(account):
    options = "--key 42 --table ProductsTable --table OrdersTable --yes"
    assert erase(account, options, 0) == {"Orders": "erased", "Products": "erased"}
    assert list_consumers_with_key(account) == ["Profiles"]
    assert erase(account, options, 0) == {"Orders": "no match", "Products": "no match"}


def test_a_json_key_applies_only_to_tables_with_its_attributes(account):
    states = erase(account, """--key '{"order": "42"}' --yes""", 0)
    assert states == {"Orders": "erased", "Products": "no match", "Profiles": "no match"}


@pytest.mark.parametrize("denied_name", ["OrdersStore", "OrdersTable", "OrdersReplay"])
def test_a_consumer_that_cannot_be_checked_fails_the_command_but_not_the_others(account, denied_name):
    account.denied.add(denied_name)
    assert erase(account, "--key 42 --yes", 3) == {
        "Orders": "unchecked",
        "Products": "incomplete",
        "Profiles": "erased",
    }


def test_a_consumer_with_an_unknown_table_is_unchecked_despite_table(account):
    account.consumers["OrdersStore"].replay_function["Environment"] = {}
    assert erase(account, "--key 42 --table ProfilesTable --yes", 3) == {"Orders": "unchecked", "Profiles": "erased"}


def test_a_delete_that_the_handler_rejects_makes_the_erasure_incomplete(account):
    account.consumers["ProfilesStore"].model.handler = lambda _event, _context: 1 / 0
    assert erase(account, "--key 42 --table ProfilesTable --yes", 1) == {"Profiles": "incomplete"}


def test_nothing_is_erased_without_confirmation(account):
    assert erase(account, "--key 42 --dry-run", 1)["Profiles"] == "planned"
    with patch("resilient_stream_tools.cli.commands.write.sys"):  # Its `stdin.isatty()` is truthy.
        output = account.run_command(f"{ERASE} --key 42", exit_code=1, input="n\n")
    assert output.index("Profiles/Sync") < output.index("Drop the planned dead letters of 2 consumers?")
    assert list_consumers_with_key(account) == list(ITEMS)
    assert "Invoke" not in account.count_requests()


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        (f"{ERASE} --key 42", "Pass --yes"),
        (f"{ERASE} --all --yes", "needs --erase and --key"),
        (f"{ERASE} --key 42 --cause price --yes", "no other selection"),
        (f"{ERASE} --key 42 --limit 1 --yes", "no other selection"),
        (f"{ERASE} --key 42 --table Absent --yes", "No consumer reads the table 'Absent'"),
        ("discard --all-stacks --key 42 --yes", "needs --erase and --key"),
        ("discard --stack Shop --key 42 --table OrdersTable --yes", "--table needs --all-stacks"),
    ],
)
def test_invalid_usage_is_rejected(line, expected_text):
    account = FakeAccount()
    account.add_consumer("Orders")
    assert expected_text in account.run_command(line, exit_code=2)
