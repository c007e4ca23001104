from collections.abc import Callable
from typing import Any

KIND_CONSTANT: int
KIND_OBJECT: int
KIND_BOOL: int
KIND_INT: int
KIND_FLOAT: int
KIND_COMPLEX: int
KIND_SCALAR: int
KIND_ARRAY: int
KIND_WORD: int
KIND_INPUT: int

class Function:
    def __init__(
        self,
        address: int,
        formats: tuple[tuple[int, Any, int, bool], ...],
        inputs: tuple[int, ...],
        sites: tuple[tuple[Any, tuple[int, ...], tuple[int, ...]], ...],
        cell_count: int,
        replay: Callable[..., tuple[Any, ...]],
        owner: object,
        deferrals: tuple[tuple[int, int], ...],
        draws: tuple[tuple[Any, bool, int], ...],
        /,
    ) -> None: ...
    def __call__(self, *inputs: Any) -> tuple[Any, ...]: ...
    def give_way_to(self, successor: Function, /) -> None: ...

def set_thread_count(count: int, /) -> None: ...
def trim() -> int: ...
def has_matmul(type_number: int, /) -> bool: ...
def know_team(run: int, size: int, member_number: int, /) -> None: ...
def on_team(function: Callable[..., Any], /, *arguments: Any) -> Any: ...
def advise(address: int, byte_count: int, /) -> None: ...
def multiply(
    item_size: int,
    a: int,
    b: int,
    result: int,
    bias: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    /,
) -> bool: ...
