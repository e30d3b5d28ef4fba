import asyncio
import json

import httpx
from aws_cdk import App
from aws_cdk.assertions import Template
from handlers import notify

from app import WebhooksStack


def test_products_are_posted_concurrently_and_in_order_per_key(stream_consumer, monkeypatch):
    prices = {}

    async def handle_request(request):
        await asyncio.sleep(1)
        body = json.loads(request.content)
        prices.setdefault(body["id"], []).append(body["product"]["price"])
        return httpx.Response(204)

    monkeypatch.setattr(notify, "client", httpx.AsyncClient(transport=httpx.MockTransport(handle_request)))
    stack = WebhooksStack(App(), "Webhooks", webhook_url="https://hooks.example.com")
    consumer = stream_consumer(notify.handler, Template.from_stack(stack))
    consumer.table.put({"id": "bad", "name": "Teapot", "price": "free"})
    for price in (10, 20):
        for number in range(40):
            consumer.table.put({"id": f"p{number}", "name": "Kettle", "price": price})

    consumer.run(seconds=3)
    assert prices == {f"p{number}": ["10", "20"] for number in range(40)}
    assert consumer.parked.keys() == {"bad"}
