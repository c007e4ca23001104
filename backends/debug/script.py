"""Writes a graph and its inputs as a Python script that needs nothing else."""

from __future__ import annotations

import base64
import math
import os
import sys
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from framefuse.backends.debug.copies import spans
from framefuse.graph import ops
from framefuse.graph.ir import Graph
from framefuse.graph.replay import replay_source
from framefuse.runtime.hook import is_users_file

_TEMPLATE = '''\
"""Reproduces a fault in a framefuse backend: running this raises BackendCompilerFailed."""

{imports}


{function}


def main():
{setup}
    framefuse.compile(repro, backend="debug", {arguments})(*inputs)


data = pickle.loads(zlib.decompress(base64.b85decode({data!r})))
main()
'''


def write_script(
    graph: Graph, inputs: Sequence[Any], arguments: Mapping[str, Any], folder: str | None
) -> str:
    """`arguments` are those of `framefuse.compile`. Returns the script's path."""
    spell = _Speller()
    arrays = {}
    for span in spans(inputs):
        memory = spell.stored(bytearray(span.read()))
        for array in span.arrays:
            layout = f"{array.shape}, {array.dtype.str!r}, {memory}, {span.offset(array)}"
            text = f"{spell(np.ndarray)}({layout}, {array.strides})"
            arrays[id(array)] = (
                text if span.on_host else f"{spell(sys.modules['cupy'].array)}({text})"
            )
    # The script's tracer would take a Python bool for a constant, and keep only one arm.
    tested = {node.args[0] for node in graph.nodes if node.op is ops.IF}
    inputs = [np.bool_(x) if value in tested else x for value, x in zip(graph.inputs, inputs)]
    items = [f"        {arrays.get(id(value)) or spell(value)}," for value in inputs]
    function = replay_source(graph, "repro", spell)
    if not all(isinstance(size, int) for value in graph.inputs for size in value.sizes()):
        arguments = {**arguments, "dynamic": True}
    keywords = ", ".join(f"{name}={spell(value)}" for name, value in arguments.items() if value)
    text = _TEMPLATE.format(
        function=function,
        setup="\n".join(["    inputs = [", *items, "    ]"]),
        arguments=keywords,
        imports="\n".join(spell.imports()),
        data=base64.b85encode(zlib.compress(_pickled(spell.data))),
    )
    if folder is not None:
        os.makedirs(folder, exist_ok=True)
    descriptor, path = tempfile.mkstemp(".py", "framefuse_repro_", folder)
    with os.fdopen(descriptor, "w", encoding="utf-8") as file:
        file.write(text)
    return path


def _pickled(item: Any) -> bytes:
    """A backend that is a lambda, or part of the main script, has to go by value."""
    import cloudpickle

    return cloudpickle.dumps(item)


class _Speller:
    """Gives a constant as a literal, by its importable name, or else as an item of `data`."""

    def __init__(self) -> None:
        self.modules = {"base64", "framefuse", "pickle", "zlib"}
        self.data: list[Any] = []
        self._stores_code = False

    def imports(self) -> list[str]:
        """The script lies elsewhere, so it must be told where the user's own modules are."""
        lines = [f"import {module}" for module in sorted(self.modules)]
        files = (getattr(sys.modules.get(module), "__file__", None) for module in self.modules)
        if not self._stores_code and not any(map(is_users_file, filter(None, files))):
            return lines
        installed = (sys.prefix, sys.base_prefix)
        folders = [p for p in map(os.path.abspath, sys.path) if not p.startswith(installed)]
        return ["import sys", f"sys.path += {[*filter(os.path.exists, folders)]!r}", *lines]

    def __call__(self, item: Any) -> str:
        cls = type(item)
        if cls in (bool, int, str, bytes) or item is None or item is Ellipsis:
            return repr(item)
        if cls is float:
            return repr(item) if math.isfinite(item) else f"float('{item}')"
        if cls is dict:
            return "{" + ", ".join(f"{self(k)}: {self(v)}" for k, v in item.items()) + "}"
        if isinstance(item, np.bool_ | np.integer | np.floating) and item.itemsize <= 8:
            return f"{self(cls)}({self(item.item())})"
        return self._imported(item) or self.stored(item)

    def stored(self, item: Any) -> str:
        try:
            _pickled(item)
        except Exception:  # whatever a user's `__reduce__` raises
            item = f"<a {type(item).__name__} that could not be saved: supply it here>"
        self._stores_code |= callable(item)
        self.data.append(item)
        return f"data[{len(self.data) - 1}]"

    def _imported(self, item: Any) -> str | None:
        home = getattr(getattr(item, "__objclass__", item), "__module__", None) or "numpy"
        name = getattr(item, "__qualname__", None) or getattr(item, "__name__", "")
        for module in (home.lstrip("_"), home):
            found: Any = sys.modules.get(module)
            for part in name.split("."):
                found = getattr(found, part, None)
            path = f"{module}.{name}"
            if (
                found is item
                and module != "__main__"
                and all(map(str.isidentifier, path.split(".")))
            ):
                self.modules.add(module)
                return path
        return None
