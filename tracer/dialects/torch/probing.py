"""Learns what a call does by making it on stand-ins for its operands.

The stand-ins are real tensors on the real device. Meta and fake tensors take seconds to load, and
give other strides than the kernels do. They serve only for operators from outside torch, whose
kernels must not run an extra time.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from framefuse.graph.builder import NoRule
from framefuse.graph.ir import Value, map_leaves
from framefuse.graph.sizes import Size
from framefuse.graph.types import (
    INT,
    ArrayType,
    ScalarType,
    TensorType,
    contiguous_strides,
    is_native,
    scalar_type_of,
)
from framefuse.runtime.references import Exactly
from framefuse.runtime.tensors import count_writes_to_lists, is_strided, written_by
from framefuse.tracer.dialects.torch.modes import Mode
from framefuse.tracer.dialects.torch.tensors import GUESS, example_size, has_known_layout, type_of

_MOST_RESULTS = 1024
_CONSTANTS = (type(None), str, torch.dtype, torch.device)
_MASKS = (torch.bool, torch.uint8)


class Refused(Exception):
    """torch raised an exception on every stand-in."""


class _NotBuiltIn(Exception):
    """The call has reached an operator from outside torch."""


@attrs.frozen
class Operand:
    """The call returned its operand at this position."""

    position: int


@attrs.frozen
class Trial:
    """Operands are named by their positions among the distinct values of the call.

    returns: the result, with a type or an `Operand` in place of each tensor, array and number.
    reads_values: the shape of the result may follow from the values of the operands.
    changes_gradients: `requires_grad` of an operand has changed.
    is_foreign: it runs an operator from outside torch.
    is_pointwise: it runs only kernels that broadcast their operands.
    """

    returns: Any
    writes: tuple[int, ...]
    aliases: tuple[int, ...]
    reads_values: bool
    is_random: bool
    changes_gradients: bool
    is_foreign: bool
    is_pointwise: bool


@attrs.frozen
class _Slot:
    """An operand with every size known. `number` is the value of an int."""

    position: int
    kind: Any
    number: int | None


@attrs.frozen
class _Request:
    target: Callable[..., Any]
    mode: Mode
    arguments: Any = attrs.field(eq=False)
    slots: tuple[_Slot, ...]
    key: Any


def try_call(
    mode: Mode,
    target: Callable[..., Any],
    args: Any,
    kwargs: Any,
    operands: Sequence[Value],
    *,
    stretched: bool = False,
) -> Trial:
    """With `stretched`, symbolic sizes take other values than they have now."""
    measure = functools.partial(example_size, stretched=stretched)
    slots = {value: _slot(position, value, measure) for position, value in enumerate(operands)}
    mode = attrs.evolve(mode, inference=False)  # which would hide the kernels of composite calls
    arguments = map_leaves(lambda x: slots[x] if isinstance(x, Value) else x, (args, kwargs))
    return _try(_Request(target, mode, arguments, tuple(slots.values()), _key(arguments)))


def _slot(position: int, value: Value, measure: Callable[[Size], int]) -> _Slot:
    kind = value.type
    if isinstance(kind, ArrayType):
        shape = tuple(max(measure(length), 0) for length in kind.shape)
        is_known = has_known_layout(kind)
        strides = tuple(map(measure, kind.strides)) if is_known else contiguous_strides(shape)
        kind = attrs.evolve(kind, shape=shape, strides=strides)
    if isinstance(kind, TensorType):
        kind = attrs.evolve(kind, cls=None)
    return _Slot(position, kind, measure(value.size) if kind == INT else None)


def _key(item: Any) -> Any:
    if type(item) in (tuple, list):
        return type(item), *map(_key, item)
    if type(item) is dict:
        return dict, *((name, _key(part)) for name, part in item.items())
    if type(item) is slice:
        return slice, _key((item.start, item.stop, item.step))
    return item if type(item) is _Slot else Exactly(item)


@functools.lru_cache(maxsize=4096)
def _try(request: _Request) -> Trial:
    """Zeros are valid indices. Ones are valid divisors, and an identity matrix has factors."""
    for is_retry in (False, True):
        try:
            return _run(request, _Watcher(), is_retry=is_retry)
        except _NotBuiltIn:
            return _run_on_fakes(request)
        except NoRule:
            raise
        except Exception as error:
            complaint = str(error).partition("\n")[0]
    raise Refused(complaint)


def _run_on_fakes(request: _Request) -> Trial:
    from torch._subclasses.fake_tensor import FakeTensorMode

    with contextlib.suppress(Exception), FakeTensorMode(allow_fallback_kernels=False):
        return _run(request, None, is_retry=False)

    # The rule may ask for a length that only the data knows. This import takes SymPy with it.
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    try:
        with FakeTensorMode(allow_fallback_kernels=False, shape_env=ShapeEnv()):
            return attrs.evolve(_run(request, None, is_retry=False), reads_values=True)
    except Exception:
        raise NoRule("it has no fake implementation that takes these operands") from None


def _run(request: _Request, watcher: _Watcher | None, *, is_retry: bool) -> Trial:
    with torch.inference_mode(False), _unobserved():
        given = [_stand_in(slot, is_retry) for slot in request.slots]
        args, kwargs = map_leaves(
            lambda leaf: given[leaf.position] if type(leaf) is _Slot else leaf, request.arguments
        )
        tensors = {k: x for k, x in enumerate(given) if isinstance(x, torch.Tensor)}
        before = {k: (x._version, type_of(x)) for k, x in tensors.items()}
        with request.mode.entered(), watcher or contextlib.nullcontext():
            result = request.target(*args, **kwargs)
    changed = [k for k, x in tensors.items() if type_of(x) != before[k][1]]
    for k in changed:
        if attrs.evolve(before[k][1], requires_grad=given[k].requires_grad) != type_of(given[k]):
            raise NoRule("it changes the shape or the layout of a tensor in place")
    made: list[Any] = []
    returns = _describe(result, given, made)
    return Trial(
        returns,
        tuple(k for k, x in tensors.items() if x._version != before[k][0]),
        tuple(k for k, x in enumerate(given) if any(_shares_memory(x, y) for y in made)),
        reads_values=watcher is not None and watcher.reads_values,
        is_random=watcher is not None and watcher.is_random,
        changes_gradients=bool(changed),
        is_foreign=watcher is None,
        is_pointwise=watcher is not None and watcher.pointwise == {True},
    )


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """Hide the trial from the user's warning filters and hooks on saved tensors."""
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing)
    with warnings.catch_warnings(), np.errstate(all="ignore"), hooks:
        warnings.simplefilter("ignore")
        yield


def _stand_in(slot: _Slot, is_retry: bool) -> Any:
    kind: Any = slot.kind
    if isinstance(kind, ScalarType):
        if slot.number is not None:
            return slot.number
        return kind.cls(0.5 if kind.dtype.kind in "fc" and not is_retry else 1)
    reach = sum((n - 1) * abs(step) for n, step in zip(kind.shape, kind.strides, strict=True))
    length = 0 if 0 in kind.shape else reach + 1
    if not isinstance(kind, TensorType):
        steps = [abs(step) * kind.dtype.itemsize for step in kind.strides]
        return np.ndarray(kind.shape, kind.dtype, np.zeros(length, kind.dtype), 0, steps)
    is_exact = kind.dtype.kind in "iu" and not kind.element.is_floating_point
    fill = int(is_retry) if is_exact else 0.5
    storage = torch.full((length,), fill, dtype=kind.element, device=kind.place)
    tensor = storage.as_strided(kind.shape, kind.strides).detach()
    if is_retry and not is_exact and kind.ndim > 1:
        tensor.diagonal(0, -2, -1).fill_(max(tensor.shape[-2:]))
    return (
        _Recorded.apply(tensor, torch.ones((), requires_grad=True))
        if kind.requires_grad
        else tensor
    )


class _Recorded(torch.autograd.Function):
    """Makes a tensor need gradients without being a leaf, which could not be written to."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()


def _describe(result: Any, given: Sequence[Any], made: list[Any]) -> Any:
    if isinstance(result, tuple | list) and type(result) is not torch.Size:
        return type(result)([_describe(part, given, made) for part in result])
    if isinstance(result, _CONSTANTS):
        return result
    if len(made) >= _MOST_RESULTS:
        raise NoRule("it has too many results")
    if isinstance(result, torch.Tensor | np.ndarray):
        for position, operand in enumerate(given):
            if operand is result:
                return Operand(position)
    made.append(result)
    if isinstance(result, torch.Tensor) and is_strided(result):
        kind = type_of(result)
        shape = tuple(n if type(n) is int else GUESS for n in kind.shape)
        if all(type(n) is int for n in kind.shape):
            return kind
        return attrs.evolve(kind, shape=shape, strides=contiguous_strides(shape))
    if type(result) is np.ndarray and is_native(result.dtype):
        steps = tuple(step // result.itemsize for step in result.strides)
        return ArrayType(result.dtype, result.shape, steps)
    if (scalar := scalar_type_of(result)) is None:
        raise NoRule(f"it returns a {type(result).__name__} that a graph cannot hold")
    return scalar


def _shares_memory(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.untyped_storage()._cdata == b.untyped_storage()._cdata
    return isinstance(a, torch.Tensor | np.ndarray) and isinstance(b, torch.Tensor | np.ndarray)


class _Watcher(TorchDispatchMode):
    """Sees the kernels that a call runs, and leaves the random streams where they were."""

    def __init__(self) -> None:
        super().__init__()
        self.reads_values = self.is_random = False
        self.pointwise: set[bool] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else torch imports its own compiler, to hide this class from it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace not in ("aten", "prim", "prims"):
            raise _NotBuiltIn
        kwargs, tags = kwargs or {}, func.tags
        count_writes_to_lists(written_by(func, args, kwargs))
        if func is not torch.ops.aten.detach.default:  # how autograd saves a result
            self.pointwise.add(torch.Tag.pointwise in tags)
        if func is torch.ops.aten.index.Tensor:
            self.reads_values |= any(key is not None and key.dtype in _MASKS for key in args[1])
        elif torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags:
            self.reads_values = True
        if torch.Tag.nondeterministic_seeded not in tags:
            return func(*args, **kwargs)
        self.is_random = True
        places = [kwargs.get("device"), *(getattr(arg, "device", None) for arg in args)]
        place = next((p for p in places if p and p.type not in ("cpu", "meta")), None)
        devices, kind = ([], "cuda") if place is None else ([place], place.type)
        with torch.random.fork_rng(devices, device_type=kind):
            return func(*args, **kwargs)
