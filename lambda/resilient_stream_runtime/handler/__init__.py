"""The decorators, which run in the handler function. They keep no state and make no AWS call."""
