"""State that all consumers of an app share, such as the number of readers of a table."""

from typing import Any, cast

from constructs import Construct, IConstruct


class _SharedState(Construct):
    ID = "ResilientStreamConsumers"

    def __init__(self, app: Construct) -> None:
        super().__init__(app, self.ID)
        self.lists: dict[tuple[str, str], list[Any]] = {}


def get_shared_state(construct: IConstruct, key: str) -> list[Any]:
    """Return the mutable list for `construct` and `key`. Callers in every stack of the app get the same list."""
    app = construct.node.root
    state = cast("_SharedState | None", app.node.try_find_child(_SharedState.ID)) or _SharedState(cast(Construct, app))
    return state.lists.setdefault((construct.node.path, key), [])
