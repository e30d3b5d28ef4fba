from tests.support.kit_fixtures import create_consumer, create_handler, template

__all__ = ["create_consumer", "create_handler", "template"]
