"""Python's `random`, whose draws are effects with a result of a known type."""

from __future__ import annotations

import random
from typing import Any

from framefuse.graph.types import FLOAT, INT, ObjectType
from framefuse.tracer.context import Context
from framefuse.tracer.models import numeric
from framefuse.tracer.models.registry import methods, models_each
from framefuse.tracer.signals import GraphBreak
from framefuse.tracer.variables import Data, Object, Variable

_FLOATS = "random uniform gauss normalvariate expovariate lognormvariate triangular"
_DRAWS = {
    **dict.fromkeys(methods(random.Random, _FLOATS), FLOAT),
    **dict.fromkeys(methods(random.Random, "randint randrange"), INT),
}


@models_each(*_DRAWS)
def _draw(cx: Context, method: Any, stream: Variable, /, *args: Variable) -> Variable:
    stream = cx.resolve(stream)
    if not isinstance(stream, Object) or stream.cls is not random.Random or stream.source is None:
        raise GraphBreak("a subclass of random.Random is drawn from")
    if not all(numeric.is_python_number(cx.resolve(argument)) for argument in args):
        raise GraphBreak(f"random.{method.__name__} is given something other than Python numbers")
    handle = Data(cx.inputs.handle(stream.source, ObjectType(random.Random)))
    return cx.effect(method, handle, *args, returns=_DRAWS[method])
