"""A tape: the kernels that some calls ran, and the memory that each read and wrote.

It is taken beneath autograd and autocast, so playing it needs neither. Tensors are known by their
storage and layout, so views leave no step.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from framefuse.graph.ir import leaves, map_leaves
from framefuse.runtime.tensors import count_writes_to_lists, written_by

aten = torch.ops.aten

_CONSTANTS = (type(None), bool, int, float, complex, str)
_CONSTANTS += (torch.dtype, torch.device, torch.layout, torch.memory_format)  # type: ignore[assignment]
_ALLOCATIONS = (aten.empty, aten.empty_strided, aten.empty_like, aten.empty_permuted)
_ALLOCATIONS += (aten.new_empty, aten.new_empty_strided)  # type: ignore[assignment]
_TRANSFERS = (aten.copy_, aten._to_copy)
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# How the names begin of those whose libraries wait for the device, or keep memory of their own.
_UNRECORDABLE = tuple(
    """
    linalg_ _linalg_ cholesky _cholesky triangular_solve geqrf ormqr lu_ _fft_ _cudnn_rnn
    _cudnn_init _cudnn_ctc _ctc_ _print _pin_memory record_stream set_
    """.split()
)
_RECORDABLE = (aten.linalg_vector_norm, aten.linalg_cross)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Unrecordable(Exception):
    """Says why some calls must be made one by one."""


class Window(NamedTuple):
    """A tensor, as a layout over one of the tape's buffers."""

    buffer: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@attrs.frozen(eq=False)
class Step:
    """results: for each new buffer, its window and its place among the leaves of what is returned.
    writes: the new buffers too.
    """

    target: Callable[..., Any]
    args: Any
    kwargs: Any
    results: dict[int, Window]
    reads: frozenset[int]
    writes: frozenset[int]
    is_random: bool = False


class Tape(TorchDispatchMode):
    """complaints: why the tape is of no use; the calls are made all the same.
    suspects: buffers that the call in hand may write without saying so.
    literals: how many tensors were made from Python's data.
    """

    def __init__(self, place: torch.device) -> None:
        super().__init__()
        self.place = place
        self.steps: list[Step] = []
        self.sizes: list[int] = []  # of each buffer, in bytes
        self.complaints: list[str] = []
        self.suspects: frozenset[int] = frozenset()
        self.literals = 0
        self._buffers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else torch imports its own compiler, to hide this class from it

    def window(self, tensor: torch.Tensor) -> Window:
        """A storage that the tape has not met becomes a new buffer."""
        storage = tensor.untyped_storage()
        buffer = self._buffers.setdefault(storage, len(self.sizes))
        self.sizes[buffer : buffer + 1] = [storage.nbytes()]
        offset: Any = tensor.storage_offset()
        return Window(buffer, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)

    def empty_buffers(self) -> set[int]:
        return {buffer for buffer, size in enumerate(self.sizes) if not size}

    def knows(self, item: Any) -> bool:
        return isinstance(item, torch.Tensor) and item.untyped_storage() in self._buffers

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace not in ("aten", "prim"):
            raise Unrecordable(f"{func} is not torch's own")
        if _is_composite(func):  # inference mode hands these over whole
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if func is aten.lift_fresh.default and args[0].device == self.place:
            self.literals += 1
            self._add(aten.clone.default, (args[0].clone(),), {}, args[0], (), ())
            return args[0]
        operands = leaves((args, kwargs))
        _require_strided(func, operands)
        given = map_leaves(self._operand, (args, kwargs))
        count_writes_to_lists(changed := written_by(func, args, kwargs))
        written = [self.window(x).buffer for x in leaves(changed) if self.knows(x)]
        result = func(*args, **kwargs)
        _require_strided(func, leaves(result))
        made = [x for x in leaves(result) if isinstance(x, torch.Tensor) and not self.knows(x)]
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if not any(map(self.knows, operands)) and all(x.device != self.place for x in made):
            self._complain_if(is_random, func, "draws on the host")
        elif func.overloadpacket in _ALLOCATIONS:
            self._complain_if(result.device != self.place, func, "allocates on the host")
            self.window(result)
        elif made or written or not any(map(self.knows, leaves(result))):
            self._judge(func, operands, made, is_random)
            self._add(func, given[0], given[1], result, leaves(given), written, is_random=is_random)
        return result

    def _judge(self, func: Any, operands: list[Any], made: list[Any], is_random: bool) -> None:
        packet, tensors = func.overloadpacket, [x for x in operands if isinstance(x, torch.Tensor)]
        is_listed = packet.__name__.startswith(_UNRECORDABLE) and packet not in _RECORDABLE
        self._complain_if(is_listed, func, "keeps state of its own")
        if packet is aten.index:
            reads_values = any(x.dtype in (torch.bool, torch.uint8) for x in tensors[1:])
        else:
            reads_values = not _READS_VALUES.isdisjoint(func.tags)
        self._complain_if(reads_values, func, "reads values")
        unknown = [x for x in tensors if not self.knows(x)]
        is_number = packet not in _TRANSFERS and all(x.device != self.place for x in unknown)
        self._complain_if(any(x.ndim or not is_number for x in unknown), func, "reads other memory")
        leaves_device = not is_random and any(x.device != self.place for x in made)
        self._complain_if(leaves_device, func, "copies to another device")
        self._complain_if(
            any(x.is_conj() or x.is_neg() for x in tensors), func, "takes a lazy view"
        )
        others = (x for x in operands if not isinstance(x, (torch.Tensor, *_CONSTANTS)))
        self._complain_if(any(True for _ in others), func, "takes an object")

    def _complain_if(self, condition: bool, func: Any, reason: str) -> None:
        if condition:
            self.complaints.append(f"{func} {reason}")

    def _operand(self, item: Any) -> Any:
        if self.knows(item):
            return self.window(item)
        return item.detach().clone() if isinstance(item, torch.Tensor) and not item.ndim else item

    def _add(
        self,
        target: Any,
        args: Any,
        kwargs: Any,
        result: Any,
        operands: Iterable[Any],
        written: Iterable[int],
        *,
        is_random: bool = False,
    ) -> None:
        results = {
            position: self.window(x)
            for position, x in enumerate(leaves(result))
            if isinstance(x, torch.Tensor) and not self.knows(x)
        }
        reads = frozenset(x.buffer for x in operands if type(x) is Window)
        writes = (reads & self.suspects).union(written, (x.buffer for x in results.values()))
        self.steps.append(Step(target, args, kwargs, results, reads, writes, is_random))

    def launch(self, kernel: Any, written: Sequence[int], args: Sequence[Any]) -> None:
        """Runs a generated kernel, which torch's dispatcher does not see."""
        with torch._C._DisableTorchDispatch():
            kernel(*args)
        unknown = any(isinstance(x, torch.Tensor) and not self.knows(x) for x in args)
        self._complain_if(unknown, "a fused group", "reads other memory")
        given = tuple(self.window(x) if isinstance(x, torch.Tensor) else x for x in args)
        self._add(kernel, given, {}, None, given, [given[k].buffer for k in written])


def launch_on_tape(kernel: Any, written: Sequence[int], may_wait: bool, *args: Any) -> None:
    """`kernel(*args)` under any dispatch mode. It changes those at the positions `written`."""
    tape = _get_current_dispatch_mode()
    if not isinstance(tape, Tape):
        kernel(*args)
        return
    if may_wait:
        tape.complaints.append("a fused group checks values")
    tape.launch(kernel, written, args)


def _is_composite(func: Any) -> bool:
    if not torch.is_inference_mode_enabled() or func.namespace != "aten":
        return False
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return has(func.name(), _COMPOSITE) and not has(func.name(), "CUDA")


def _require_strided(func: Any, items: Iterable[Any]) -> None:
    for item in items:
        if isinstance(item, torch.Tensor) and (
            item.layout is not torch.strided or item.is_nested or item.is_quantized
        ):
            raise Unrecordable(f"{func} works on a tensor that is not strided")


class Memory:
    """The storages of a tape's buffers, while it is played."""

    def __init__(self, tape: Tape, storages: dict[int, Any]) -> None:
        self.storages, self._sizes, self._place = storages, tape.sizes, tape.place

    def tensor(self, item: Any) -> Any:
        """A buffer that was only allocated is so when it is first used."""
        if type(item) is not Window:
            return item
        if item.buffer not in self.storages:
            blank = torch.empty(self._sizes[item.buffer], dtype=torch.uint8, device=self._place)
            self.storages[item.buffer] = blank.untyped_storage()
        storage = self.storages[item.buffer]
        tensor = torch.empty(0, dtype=item.dtype, device=storage.device)
        return tensor.set_(storage, item.offset, item.shape, item.strides)

    def play(self, step: Step) -> None:
        args, kwargs = map_leaves(self.tensor, (step.args, step.kwargs))
        returned = leaves(step.target(*args, **kwargs))
        for position, window in step.results.items():
            tensor = returned[position]
            if (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()) != window[1:]:
                raise Unrecordable(f"{step.target} lays its result out differently each time")
            self.storages[window.buffer] = tensor.untyped_storage()
