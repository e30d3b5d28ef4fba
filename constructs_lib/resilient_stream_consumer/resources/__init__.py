"""The tables, functions, queue, event source mapping and state machine of a consumer."""
