"""Loads a handler from its file, as Lambda would at a cold start."""

import importlib.util
import sys
from os import PathLike
from pathlib import Path
from unittest.mock import patch

from .function import Handler
from .node import NodeHandler


def load_handler(file: str | PathLike[str], name: str, runtime: str = "") -> Handler:
    """Every call executes `file`, so tests share no module state. `runtime` is Lambda's, such as "nodejs22.x"."""
    path = Path(file)
    if not path.is_file():
        raise ValueError(f"There is no handler file {path.resolve()}. A relative path is in the working directory.")
    if path.suffix in (".js", ".mjs", ".cjs"):
        handler = NodeHandler(path, name)
        handler.set_default_runtime(runtime)
        handler.load()
        return handler
    spec = importlib.util.spec_from_file_location(f"stream_handler_{path.stem}", path)
    if not (spec and spec.loader and path.suffix == ".py"):
        raise ValueError(f"{path.name} is not a .py, .js, .mjs or .cjs file. Compile it to JavaScript first.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with patch.object(sys, "path", [str(path.parent), *sys.path]):
        spec.loader.exec_module(module)
    function: Handler | None = getattr(module, name, None)
    if not callable(function):
        raise ValueError(f"{path} has no function named {name}, which is the handler in the template.")
    return function
