"""Classes defined in the traced call.

Python would make a new one on each call. The tracer makes an empty stand-in, and keeps the class's
attributes in the heap. If it or an instance must become real, its definition is a break after all.
"""

from __future__ import annotations

import builtins
from typing import Any

from framefuse.tracer import constants
from framefuse.tracer.context import Context
from framefuse.tracer.models import cells, classes, tables
from framefuse.tracer.models.frames import inline
from framefuse.tracer.models.registry import Outcome, models
from framefuse.tracer.signals import GraphBreak, Restart
from framefuse.tracer.state import CLASS_HEADER, CLASS_NAMESPACE, Frame
from framefuse.tracer.variables import NONE, Object, Tuple, Variable, is_absent

_DESCRIBING = ("__module__", "__qualname__", "__doc__")
_ACTED_ON_BY_TYPE = ("__slots__", "__new__", "__init_subclass__", "__class_getitem__")


@models(builtins.__build_class__)
def _begin(cx: Context, body: Variable, name: Variable, /, *bases: Variable) -> Outcome:
    function = cx.resolve(body)
    if not isinstance(function, Object) or function.source is not None:
        raise GraphBreak("a class is defined by a function from outside")
    for base in map(cx.constant, bases):  # the user's would list the stand-in among its subclasses
        if type(base) is not type or not (
            constants.is_frozen_class(base) or base in cx.inputs.local_classes
        ):
            raise GraphBreak("a class derives from one that was defined outside the compiled code")
    frame = inline(cx, function, (), {})
    frame.variables[CLASS_HEADER] = Tuple((name, *bases))
    frame.variables[CLASS_NAMESPACE] = tables.new_dict(cx, {})
    return frame


def namespace(frame: Frame) -> Any:
    if CLASS_NAMESPACE not in frame.variables:
        raise GraphBreak("the body of a module or a class is not traced")
    return frame.variables[CLASS_NAMESPACE]


def finish(cx: Context, frame: Frame) -> Variable:
    """The class, once its body has run."""
    header: Any = frame.variables[CLASS_HEADER]
    name, *bases = map(cx.constant, header.parts)
    attributes = tables.entries(cx, namespace(frame))
    cell = attributes.pop("__classcell__", None)
    attributes.pop("__classdictcell__", None)
    if not attributes.keys().isdisjoint(_ACTED_ON_BY_TYPE) or _wants_names(cx, attributes.values()):
        raise Restart(frame.program, "its class is more than a table of attributes")
    described = {key: cx.constant(attributes.pop(key)) for key in _DESCRIBING if key in attributes}
    try:
        stand_in = type(name, tuple(bases), described)
    except TypeError as error:
        raise Restart(frame.program, str(error)) from None
    frame.program.stand_ins.append(stand_in)
    cx.inputs.local_classes[stand_in] = frame.program
    if "__eq__" in attributes:
        attributes.setdefault("__hash__", NONE)
    made: Any = cx.wrap(stand_in)
    cx.path.heap[made] = attributes
    if cell is not None:
        cells.store(cx, cell, made)
    return made


def _wants_names(cx: Context, attributes: Any) -> bool:
    others = (cls for cls in map(cx.class_of, attributes) if cls is not property)
    return not all(is_absent(classes.lookup(cx, cls, "__set_name__")) for cls in others)
