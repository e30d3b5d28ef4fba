import os
from decimal import Decimal

import httpx
from pydantic import BaseModel

from resilient_stream_runtime import Change, record_handler

# One event loop serves every invocation, so the client and its connections are reused.
client = httpx.AsyncClient(timeout=10)


class Product(BaseModel):
    name: str
    price: Decimal


@record_handler(model=Product, concurrency=50)
async def handler(change: Change[Product]) -> None:
    response = await client.post(
        os.environ["WEBHOOK_URL"],
        json={"id": change.id, "product": change.item and change.item.model_dump(mode="json")},
        headers={"Idempotency-Key": change.event_id},
    )
    # Any error status fails the record. The relay tells an outage from a bad record by whether other keys fail too.
    response.raise_for_status()
