"""The file of `resync --keys` is parsed as intended, or rejected with a line number."""

import csv
import io
import json
import random
import tracemalloc

import pytest

from resilient_stream_runtime import item_id
from resilient_stream_tools.cli.key_files import formats, validation
from resilient_stream_tools.operations import BadRequest
from resilient_stream_tools.testing import ModelStream, ModelTable, VirtualClock
from resilient_stream_tools.testing.memory_adapters import MemoryTable

SIMPLE, NUMERIC, COMPOSITE = {"id": "S"}, {"id": "N"}, {"pk": "S", "sk": "N"}
ITEMS = [{"id": {"S": name}, "n": {"N": "1"}} for name in ("p1", "p2")]


def read_key_file(content, key_types=SIMPLE, items=()):
    table = ModelTable(ModelStream(VirtualClock()), keys=list(key_types))
    for item in items:
        table.put(item)
    content = content.encode() if isinstance(content, str) else content
    return validation.read_key_file(io.BytesIO(content), MemoryTable(table, key_types))


def read_ids(content, key_types=SIMPLE, items=()):
    return read_key_file(content, key_types, items).item_ids


@pytest.mark.parametrize(
    "content",
    [
        *("p1\np2", '\ufeff p1\r\n\r\n"p2"\r\np1\r\n', "p1\rp2\r", "# from the sink\np1\n// and\np2\n", "id\np1\np2\n"),
        *("id,n\np1,1\np2,2\n", '"n","id"\n"1,5","p1"\n"a\nb","p2"\n', "sep=;\nID;n\np1;1,5\n;\np2;2\n"),
        *("Orphans, January\n\nid\tn\np1\t1\np2\t\n", '"id (S)","n (N)"\n"p1","1"\n"p2","2"', "id,n\np1,1\nid,n\np2,2"),
        '{"id": "p1"}\n{"id": {"S": "p2"}}',
        "\n".join(json.dumps({"Item": item}) for item in ITEMS),
        json.dumps({"Items": ITEMS, "Count": 2, "ConsumedCapacity": None}, indent=4),
        *(json.dumps(ITEMS), '[\n "p1",\n "p2"\n]\n', '[{"S": "p1"}, {"S": "p2"}]'),
    ],
)
def test_every_supported_format_yields_the_same_ids(content):
    assert read_ids(content) == ["p1", "p2"]


@pytest.mark.parametrize(
    "content",
    ["a|1\n", "sk,x,pk\n1.0,,a\n", '{"pk": "a", "sk": 1}', '[{"pk": {"S": "a"}, "sk": {"N": "1"}}]', "a\t1\n"],
)
def test_every_supported_format_accepts_a_composite_key(content):
    assert read_ids(content, COMPOSITE, [{"pk": "a", "sk": 1}]) == ["a|1"]


@pytest.mark.parametrize("names", [["Smith, Ann", "#1"], ["p1\tp2"], ["Big sale", "p1"]])
def test_a_line_that_is_not_a_plain_id_is_accepted_if_the_table_has_the_item(names):
    ids = "\t".join(names).split("\t")
    assert read_ids("\n".join(names), items=[{"id": name} for name in ids]) == ids


@pytest.mark.parametrize(
    ("content", "key_types", "message"),
    [
        ("p1,1\np2,2", SIMPLE, "line 1: 'p1,1' has no item.*line 2"),
        ("sku,n\np1,1", SIMPLE, "line 1: .* header with id"),
        ("Product\np1\np2", SIMPLE, "line 1"),
        ("p1\np2\nTotal: 2", SIMPLE, "line 3"),
        ("id,n\np1,1\nTotal,1", SIMPLE, "line 3"),
        ("```\np1\n```", SIMPLE, "line 1"),
        ("p1\n#todo", SIMPLE, "line 2"),
        ("p1\t1\n", SIMPLE, "line 1"),
        ("p1\n" + "x" * 3000, SIMPLE, "line 2: .* at most 2,048 bytes"),
        ("a|" + "1" * 39, COMPOSITE, "line 1: .* 38 digits"),
        ("p1\n\na\n", COMPOSITE, "line 1: .* line 3: "),
        ("id,n\n1.23457E+11,1", SIMPLE, "line 2: .* as text"),
        ('pk,sk\na,"1,000"', COMPOSITE, "line 2: .* plain number"),
        ("id,n\np1,1\n,2", SIMPLE, "line 3: .* empty"),
        ("id,n\np1,1,5", SIMPLE, "line 2: it has 3 cells"),
        ('id,n\n"p1,1\np2,2', SIMPLE, "not CSV"),
        ("id,id\np1,p2", SIMPLE, "two columns"),
        ('p1\n{"id": ', SIMPLE, "line 2: this is not JSON"),
        ('{"sku": "p2"}', SIMPLE, "line 1: .* needs id"),
        ('{"id": 7}', SIMPLE, "line 1: .* not a key of this table"),
        ('["p1", null]', SIMPLE, "entry 2"),
        ('"\\ud800"', SIMPLE, "line 1"),
        (json.dumps({"Items": ITEMS, "NextToken": "x"}), SIMPLE, "only one page"),
        ("p1\n".encode("utf-16"), SIMPLE, "not UTF-8"),
        ("p1\n".encode("utf-16-le"), SIMPLE, "line 1"),
        ("id\n\n", SIMPLE, "has no keys"),
        ("id;n\n7;1\n1.200;1", NUMERIC, "line 3: .* thousands separator. Write 1200, or 1.2000"),
        ('id\tn\n"1.234"\t1', NUMERIC, "line 2: .* thousands separator"),
        ("id\n-12.500", NUMERIC, "line 2: .* thousands separator"),
        ("7\n1.200", NUMERIC, "line 2"),
        ("7\n1.234", NUMERIC, "line 2: .* thousands separator"),
        ("| id |\n|----|\n| p1 |", SIMPLE, "line 2"),
        ("-------\n|Scan |\n+--+--+\n|id|n |\n+--+--+\n|p1|1 |", SIMPLE, "line 5"),
        ("cache:a|1", COMPOSITE, "line 1"),
        ('[\n"p1",\n"p2"\n', SIMPLE, "line 4: this is not JSON"),
        ('[\n"p1",\n]', SIMPLE, "line 3: this is not JSON"),
        ('[\n"p1"]\n[\n"p2"]', SIMPLE, "line 3: this is not JSON"),
        ('{\n"Items": [],\n7: 1}', SIMPLE, "line 3: this is not JSON"),
        ('"p1" # stale', SIMPLE, "line 1: this is not JSON"),
        ("[1e99999999999999999999]", NUMERIC, "line 1: .* out of range"),
        pytest.param("x" * 100_000 + "\\", COMPOSITE, "line 1: .* 100,001 characters", id="long id"),
    ],
)
def test_a_file_that_could_be_misparsed_is_rejected(content, key_types, message):
    with pytest.raises(BadRequest, match=message):
        read_ids(content, key_types)


@pytest.mark.parametrize("seed", range(20))
def test_arbitrary_ids_round_trip_through_csv_and_json(seed):
    rng = random.Random(seed)

    def generate_text():
        return "".join(rng.choices('ab,;|\\"#{ é\n\t', k=rng.randint(1, 6)))

    keys = [{"pk": generate_text(), "sk": number} for number in range(10)]
    csv_file = io.StringIO()
    writer = csv.DictWriter(csv_file, ["sk", "pk"], delimiter=rng.choice(",;\t"), quoting=csv.QUOTE_ALL)
    writer.writeheader()
    writer.writerows(key | {"pk": key["pk"].strip() or "a"} for key in keys)
    assert read_ids(csv_file.getvalue(), COMPOSITE) == [item_id(key | {"pk": key["pk"].strip() or "a"}) for key in keys]
    assert read_ids("\n".join(map(json.dumps, keys)), COMPOSITE) == list(map(item_id, keys))


@pytest.mark.parametrize("template", ["p1\n{}\n", "id\n{}\n", "id;n\n{};1\n"])
@pytest.mark.parametrize(
    "text",
    [
        *("- p2", "* p2", "• p2", "-p2", "2. p2", "p2.", "'p2'", "'p2", "`p2`", "“p2”", "p2 # stale", "p2 (old)"),
        *('2) "p2"', "product:p2", "id=p2", "=p2", "(2 rows)", "(empty array)", "None", "TOTAL", "---", "...", "#N/A"),
        *("1.200", "1.200.000", "1.23457E+11", "p2\u200b", "\ufeffp2", "\x1b[32mp2"),
    ],
)
def test_an_unquoted_id_with_no_item_is_rejected_unless_it_is_plain(template, text):
    with pytest.raises(BadRequest, match="line 2: "):
        read_ids(template.format(text), items=[{"id": "p1"}])


@pytest.mark.parametrize(
    "item_id",
    ["gone", "007", "ORDER#12", "ann+x@example.com", "a/b_c-d.e", "2026-01-02T03:04:05Z", "10.0.0.1", "注文1"],
)
def test_a_plain_id_with_no_item_is_reported_with_its_line(item_id):
    result = read_key_file(f"p1\n\n{item_id}\n{item_id}", items=[{"id": "p1"}])
    assert (result.item_ids, list(result.absent_ids)) == (["p1", item_id], [("line 3", item_id)])


@pytest.mark.parametrize("content", ['"- a b"', 'id\n"- a b"', 'n,id\n1,"- a b"', '{"id": "- a b"}', '["- a b"]'])
def test_a_quoted_id_with_no_item_is_taken_literally(content):
    assert [absent.item_id for absent in read_key_file(content).absent_ids] == ["- a b"]


def test_only_the_cell_that_is_not_plain_needs_quotes():
    assert read_ids('pk,sk\n"Smith, Ann",a1', {"pk": "S", "sk": "S"}) == ["Smith, Ann|a1"]


@pytest.mark.parametrize("content", ["id,n\n1.125,1", "id;n\n1.1250;1", '"1.125"', "[1.125]"])
def test_an_unambiguous_decimal_fraction_is_accepted(content):
    assert read_ids(content, NUMERIC) == ["1.125"]


@pytest.mark.parametrize("depth", [600, 980, 100_000])
@pytest.mark.parametrize("template", ["%s", '{"id": %s}', '{"id": {"S": %s}}', 'p1\n{"id": %s}', '{"Items": [%s]}'])
def test_deeply_nested_json_is_rejected(template, depth):
    with pytest.raises(BadRequest, match=r"line \d"):
        read_ids(template % ("[" * depth + "]" * depth))


def test_the_limits_on_size_and_key_count_are_reported(monkeypatch):
    monkeypatch.setattr(validation, "MAX_FILE_BYTES", 10**6)
    monkeypatch.setattr(validation, "MAX_KEY_COUNT", 2)
    assert read_ids("p1\np2\n") == ["p1", "p2"]
    with pytest.raises(BadRequest, match="limit of 2 keys"):
        read_ids("p1\np2\np3\n")
    with pytest.raises(BadRequest, match="limit of 1 MB"):
        read_ids("p" * (10**6 + 1))


@pytest.mark.parametrize(
    "content",
    [
        "," * 1000,
        "id,n\np1," + '"\n",' * 1000,
        json.dumps([[{}] * 1000]),
        json.dumps(["x" * 1000]),
        json.dumps(dict.fromkeys(map(str, range(1000)))),
    ],
    ids=["line", "row", "array", "string", "object"],
)
def test_an_entry_over_the_length_limit_is_rejected(monkeypatch, content):
    monkeypatch.setattr(formats, "MAX_ENTRY_LENGTH", 100)
    with pytest.raises(BadRequest, match=r"line \d: .*limit of 100 characters"):
        read_ids(content)


@pytest.mark.parametrize("indent", [None, 4])
def test_a_json_document_is_parsed_in_bounded_memory(monkeypatch, indent):
    monkeypatch.setattr(formats, "MAX_ENTRY_LENGTH", 20_000)
    item_ids = [f"p{number}" for number in range(300)]
    items = [{"id": {"S": item_id}, "values": {"L": [{"N": "1"}] * 100}} for item_id in item_ids]
    content = json.dumps({"Count": len(items), "Items": items}, indent=indent).encode()
    tracemalloc.start()
    try:
        assert read_ids(content) == item_ids
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 5 * len(content)
