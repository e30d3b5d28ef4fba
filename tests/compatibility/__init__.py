"""Contracts with deployed stacks and users' code: the stored format, templates, events, `--json` and public names.

The files in `samples/` never change. After an intended change of a contract, regenerate the files in `snapshots/`
and review their diff:

    UPDATE_SNAPSHOTS=1 pytest tests/compatibility
"""
