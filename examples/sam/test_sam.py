from pathlib import Path

EXAMPLE_DIRECTORY = Path(__file__).parent


def test_a_bad_order_is_parked_and_another_order_is_delivered_once(stream_consumer):
    consumer = stream_consumer(EXAMPLE_DIRECTORY / "src/audit.mjs", EXAMPLE_DIRECTORY / "consumer.json", keys=["id"])
    consumer.table.put({"id": "good", "status": "PAID"})
    consumer.table.put({"id": "bad"})
    consumer.run()

    assert consumer.function.logs.count('{"order":"good","status":"PAID"}') == 1
    assert consumer.parked.keys() == {"bad"}
    assert consumer.parked["bad"].cause.type == "TypeError"
