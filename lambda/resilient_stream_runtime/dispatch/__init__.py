"""Sends records to the handler function, for the relay and for replay. `BatchDispatcher` is the entry point."""
