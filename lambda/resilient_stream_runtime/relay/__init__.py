"""The relay: the function between the event source mapping and the handler function."""
