"""What ``framefuse.compile`` returns for a ``torch.nn.Module``."""

from __future__ import annotations

import copy
import types
import weakref
from typing import Any

from framefuse.runtime.directives import Compiled


class CompiledModule:
    """A second handle on a module: of a subclass of its class, and with the very same ``__dict__``.

    So parameters, hooks, attributes and the keys of ``state_dict`` are the module's own, and only
    calling it differs.
    """

    __slots__ = ()
    _compiled_call: Any

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled_call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name != "_compiled_call":
            return super().__getattr__(name)  # type: ignore[misc]
        # This one was made by calling the class, as a slice of a `Sequential` is. It runs plain.
        module: Any = object.__new__(type(self).__bases__[-1])
        object.__setattr__(module, "__dict__", vars(self))
        return module

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return compiled_module, (self._compiled_call,)

    def __copy__(self) -> Any:
        call = self._compiled_call
        module = call._target if isinstance(call, Compiled) else call
        return compiled_module(copy.deepcopy(call, {id(module): copy.copy(module)}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return compiled_module(copy.deepcopy(self._compiled_call, memo))


_classes: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


def compiled_module(call: Any) -> Any:
    """`call` is the compiled callable of the module. A plain module is returned as it is."""
    if not isinstance(call, Compiled):
        return call
    module = call._target
    base = type(module)
    if (cls := _classes.get(base)) is None:
        body = {"__slots__": ("_compiled_call",), "__module__": base.__module__}
        cls = types.new_class(base.__name__, (CompiledModule, base), {}, lambda ns: ns.update(body))
        _classes[base] = cls
    handle: Any = object.__new__(cls)
    object.__setattr__(handle, "__dict__", vars(module))
    object.__setattr__(handle, "_compiled_call", call)
    return handle
