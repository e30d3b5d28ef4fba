from aws_cdk import App
from aws_cdk.assertions import Template
from handlers import join

from app import CatalogStack


def test_a_document_matches_its_product_and_reviews_after_an_outage(stream_consumer, stream_sink, monkeypatch):
    stack = CatalogStack(App(), "Catalog", search_url="https://search.example.com")
    consumer = stream_consumer(join.handler, Template.from_stack(stack))
    table = consumer.table

    def read_collection(partition_key):
        return [item for item in table.items().values() if item["pk"] == partition_key]

    monkeypatch.setattr(join, "read_collection", read_collection)
    monkeypatch.setattr(join, "write_document", lambda key, document, _version: stream_sink.upsert(key, document))

    table.put({"pk": "USER#1", "sk": "PROFILE", "entity": "user"})
    table.put({"pk": "PRODUCT#1", "sk": "PRODUCT", "entity": "product", "name": "Kettle"})
    table.put({"pk": "PRODUCT#1", "sk": "REVIEW#1", "entity": "review", "text": "Boils fast"})
    table.put({"pk": "PRODUCT#1", "sk": "REVIEW#2", "entity": "review", "text": "Buy my pills"})
    consumer.run()
    assert stream_sink.items["PRODUCT#1"]["reviews"] == ["Boils fast", "Buy my pills"]

    stream_sink.outage(seconds=300)
    table.update({"pk": "PRODUCT#1", "sk": "REVIEW#2", "entity": "spam"})
    consumer.run(seconds=600)
    assert stream_sink.items == {"PRODUCT#1": {"key": "PRODUCT#1", "name": "Kettle", "reviews": ["Boils fast"]}}
    assert {key for key, _ in stream_sink.applied} == {"PRODUCT#1"}
