"""Handlers for DynamoDB streams that park a bad record and continue."""

from .handler.change import Change, ChangeKind
from .handler.decorators import batch_handler, record_handler
from .model.errors import PoisonRecord, RetryLater
from .model.item_ids import item_id
from .model.protocol import Delivery, OrderBy
from .model.values import decode_item, to_json

__all__ = [
    "Change",
    "ChangeKind",
    "Delivery",
    "OrderBy",
    "PoisonRecord",
    "RetryLater",
    "batch_handler",
    "decode_item",
    "item_id",
    "record_handler",
    "to_json",
]
