"""The opcode table: each instruction of CPython 3.11 to 3.14 as steps of one small stack machine.

Between instructions the machine's stack is CPython's own, so the interpreter can take over there.
Nearly every instruction that does more than move values is an `apply` of a plain function. The
steps are listed with their handlers, in `framefuse.tracer.interpreter`.
"""

from __future__ import annotations

import builtins
import dis
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from framefuse.runtime.sources import MISSING
from framefuse.tracer.code import intrinsics

Draft = tuple[str, Any]  # a step's name and argument
Translation = Callable[[Any], Sequence[Draft]]

VERSION = sys.version_info[:2]
TRANSLATIONS: dict[str, Translation] = {}


@attrs.frozen
class Target:
    """The instruction `skip` past a label, or past the current one if there is no label."""

    label: object = None
    skip: int = 0


def translates(
    *names: str, since: tuple[int, int] = (3, 11), through: tuple[int, int] = (3, 14)
) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        if since <= VERSION <= through:
            TRANSLATIONS.update((name, translation) for name in names if name in dis.opmap)
        return translation

    return register


def apply(function: Callable[..., Any], operands: int | tuple[int, ...]) -> Draft:
    """Pop operands, call `function` with them, in stack order or the one given, and push."""
    return "apply", (function, tuple(range(operands)) if isinstance(operands, int) else operands)


POP: Draft = ("pop", None)
NULL: Draft = ("const", MISSING)
TRUTH = apply(operator.truth, 1)
NOT = apply(operator.not_, 1)
GETITEM = apply(operator.getitem, 2)
SETITEM = apply(operator.setitem, (1, 2, 0))
# Turns a callable on the stack into the pair of slots that a call expects.
CALLABLE: list[Draft] = [NULL] if VERSION >= (3, 13) else [NULL, ("swap", 2)]

_FIXED: dict[str, Sequence[Draft]] = {
    **dict.fromkeys(("NOP", "RESUME", "PRECALL", "KW_NAMES", "NOT_TAKEN", "COPY_FREE_VARS"), ()),
    **dict.fromkeys(("POP_TOP", "POP_ITER"), (POP,)),
    "PUSH_NULL": [NULL],
    "END_SEND": [("swap", 2), POP],
    "TO_BOOL": [TRUTH],
    "UNARY_NOT": [TRUTH, NOT],
    "UNARY_POSITIVE": [apply(operator.pos, 1)],
    "UNARY_NEGATIVE": [apply(operator.neg, 1)],
    "UNARY_INVERT": [apply(operator.invert, 1)],
    "BINARY_SUBSCR": [GETITEM],
    "BINARY_SLICE": [apply(slice, 2), GETITEM],
    "STORE_SUBSCR": [SETITEM, POP],
    "STORE_SLICE": [apply(slice, 2), SETITEM, POP],
    "DELETE_SUBSCR": [apply(operator.delitem, 2), POP],
    "LIST_TO_TUPLE": [apply(tuple, 1)],
    "FORMAT_SIMPLE": [apply(format, 1)],
    "FORMAT_WITH_SPEC": [apply(format, 2)],
    "GET_ITER": [apply(iter, 1)],
    "GET_YIELD_FROM_ITER": [apply(iter, 1)],
    "GET_LEN": [("copy", 1), apply(len, 1)],
    "LOAD_ASSERTION_ERROR": [("const", AssertionError)],
    "LOAD_BUILD_CLASS": [("const", builtins.__build_class__)],
    "LOAD_LOCALS": [("load_namespace", None)],
    "MATCH_KEYS": [("copy", 2), ("copy", 2), apply(intrinsics.match_keys, 2)],
    "CHECK_EXC_MATCH": [("copy", 2), apply(intrinsics.exception_matches, (1, 0))],
    "PUSH_EXC_INFO": [("begin_handler", None)],
    "POP_EXCEPT": [("end_handler", None)],
    "RERAISE": [("reraise", None)],
    "RETURN_VALUE": [("return", None)],
    "RETURN_GENERATOR": [("begin_generator", None)],
    "YIELD_VALUE": [("yield", None)],
}

# Instructions that pass their argument on to one step.
_DIRECT = {
    **dict.fromkeys(("LOAD_CONST", "LOAD_SMALL_INT"), "const"),
    "COPY": "copy",
    "SWAP": "swap",
    "LOAD_NAME": "load_name",
    "STORE_NAME": "store_name",
    "STORE_GLOBAL": "store_global",
    "DELETE_GLOBAL": "delete_global",
    "RAISE_VARARGS": "raise",
}

# Instructions that name one variable, or two.
_ON_VARIABLES = {
    **dict.fromkeys(("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_CLOSURE"), "load"),
    **dict.fromkeys(("LOAD_FAST_LOAD_FAST", "LOAD_FAST_BORROW_LOAD_FAST_BORROW"), "load load"),
    "LOAD_FAST_AND_CLEAR": "take",
    "STORE_FAST": "store",
    "STORE_FAST_LOAD_FAST": "store load",
    "STORE_FAST_STORE_FAST": "store store",
    "DELETE_FAST": "delete",
    "MAKE_CELL": "make_cell",
    "LOAD_DEREF": "load_cell",
    "LOAD_CLASSDEREF": "load_name_or_cell",
    "STORE_DEREF": "store_cell",
    "DELETE_DEREF": "delete_cell",
}

_BUILDERS = {
    "BUILD_TUPLE": intrinsics.build_tuple,
    "BUILD_LIST": intrinsics.build_list,
    "BUILD_SET": intrinsics.build_set,
    "BUILD_STRING": intrinsics.build_string,
    "BUILD_SLICE": slice,
}

# Instructions that add the top of the stack to a container further down.
_ADDERS: dict[str, Callable[..., Any]] = {
    "LIST_APPEND": list.append,
    "LIST_EXTEND": list.extend,
    "SET_ADD": set.add,
    "SET_UPDATE": set.update,
    "DICT_UPDATE": dict.update,
    "DICT_MERGE": intrinsics.merge_keywords,
}

_BINARY = "add and_ floordiv lshift matmul mul mod or_ pow rshift sub truediv xor".split()
_BINARY += [f"i{name.rstrip('_')}" for name in _BINARY] + ["getitem"]  # indexed by NB_ constants
_CONVERSIONS = {1: str, 2: repr, 3: ascii}
_FUNCTION_ATTRIBUTES = {
    16: "__annotate__",
    8: "__closure__",
    4: "__annotations__",
    2: "__kwdefaults__",
    1: "__defaults__",
}
_COMMON_CONSTANTS = (AssertionError, NotImplementedError, tuple, all, any)


def free_name(name: str) -> str:
    """The key of a free variable among the locals: an inlined comprehension may reuse its name."""
    return f"{name} (free)"


def _variable(argument: Any) -> str:
    if isinstance(argument, str):
        return argument
    return free_name(argument.name) if type(argument).__name__ == "FreeVar" else argument.name


def _on_variables(steps: str) -> Translation:
    def translate(argument: Any) -> list[Draft]:
        variables = argument if isinstance(argument, tuple) else (argument,)
        return list(zip(steps.split(), map(_variable, variables), strict=True))

    return translate


def _register_tables() -> None:
    def register(name: str, translation: Callable[..., Sequence[Draft]], row: Any) -> None:
        translates(name)(lambda argument: translation(row, argument))

    for name, steps in _FIXED.items():
        register(name, lambda steps, _: steps, steps)
    for name, step in _DIRECT.items():
        register(name, lambda step, argument: [(step, argument)], step)
    for name, builder in _BUILDERS.items():
        register(name, lambda builder, count: [apply(builder, count)], builder)
    for name, adder in _ADDERS.items():
        register(name, lambda adder, at: [("copy", at + 1), apply(adder, (1, 0)), POP], adder)
    for name, names in _ON_VARIABLES.items():
        translates(name)(_on_variables(names))
    for direction in ("", "FORWARD_", "BACKWARD_"):
        for suffix, (test, expected) in _TESTS.items():
            register(f"POP_JUMP_{direction}IF_{suffix}", _pop_jump, (test, expected))
    for suffix, expected in (("TRUE", True), ("FALSE", False)):
        register(f"JUMP_IF_{suffix}_OR_POP", _jump_or_pop, expected)
    flags = {"SEQUENCE": intrinsics.MATCH_SEQUENCE, "MAPPING": intrinsics.MATCH_MAPPING}
    for suffix, flag in flags.items():
        steps = [("copy", 1), ("const", flag), apply(intrinsics.class_has_flag, 2)]
        register(f"MATCH_{suffix}", lambda steps, _: steps, steps)


_IS_NONE = [("const", None), apply(operator.is_, 2)]
_TESTS = {
    "TRUE": ([TRUTH], True),
    "FALSE": ([TRUTH], False),
    "NONE": (_IS_NONE, True),
    "NOT_NONE": (_IS_NONE, False),
}


def _pop_jump(row: tuple[list[Draft], bool], label: object) -> list[Draft]:
    test, expected = row
    return [*test, ("branch", (Target(label), expected))]


def _jump_or_pop(expected: bool, label: object) -> list[Draft]:
    return [("copy", 1), TRUTH, ("branch", (Target(label), expected)), POP]


_register_tables()


@translates("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
def _jump(label: object) -> list[Draft]:
    return [("jump", (Target(label),))]


@translates("FOR_ITER")
def _for_iter(label: object) -> list[Draft]:
    # From 3.12 an exhausted loop steps over the instructions at its label that pop the iterator.
    end = Target(label, skip={(3, 11): 0, (3, 12): 1}.get(VERSION, 2))
    return [("copy", 1), ("const", intrinsics.EXHAUSTED), apply(next, 2), ("next_item", (end,))]


@translates("SEND")
def _send(label: object) -> list[Draft]:
    drop_receiver: list[Draft] = [("swap", 2), POP] if VERSION == (3, 11) else []
    step = [("copy", 2), apply(intrinsics.send_step, (1, 0)), ("spread", None)]
    return [*step, ("branch", (Target(skip=1), False)), *drop_receiver, *_jump(label)]


@translates("RETURN_CONST")
def _return_const(constant: object) -> list[Draft]:
    return [("const", constant), ("return", None)]


@translates("LOAD_COMMON_CONSTANT")
def _common_constant(index: int) -> list[Draft]:
    return [("const", _COMMON_CONSTANTS[index])]


@translates("LOAD_GLOBAL")
def _load_global(argument: tuple[bool, str]) -> list[Draft]:
    to_call, name = argument
    return [("load_global", name), *(CALLABLE if to_call else ())]


@translates("LOAD_ATTR", through=(3, 11))
def _attribute(name: str) -> list[Draft]:
    return [("const", name), apply(getattr, 2)]


@translates("LOAD_METHOD", through=(3, 11))
def _method(name: str) -> list[Draft]:
    return [*_attribute(name), *CALLABLE]


@translates("LOAD_ATTR", since=(3, 12))
def _attribute_or_method(argument: tuple[Any, ...]) -> Sequence[Draft]:
    return (_method if argument[0] else _attribute)(argument[-1])


@translates("LOAD_SUPER_ATTR")
def _super_attribute(argument: tuple[bool, bool, str]) -> list[Draft]:
    return [apply(operator.call, 3), *_attribute_or_method(argument)]


@translates("STORE_ATTR")
def _store_attribute(name: str) -> list[Draft]:
    return [("const", name), apply(setattr, (1, 2, 0)), POP]


@translates("DELETE_ATTR")
def _delete_attribute(name: str) -> list[Draft]:
    return [("const", name), apply(delattr, 2), POP]


@translates("BINARY_OP")
def _binary(index: int) -> list[Draft]:
    return [apply(getattr(operator, _BINARY[index]), 2)]


@translates("COMPARE_OP")
def _compare(comparison: Any) -> list[Draft]:
    name, _, to_bool = comparison.name.partition("_")
    return [apply(getattr(operator, name.lower()), 2), *([TRUTH] if to_bool else [])]


@translates("IS_OP")
def _is(inverted: int) -> list[Draft]:
    return [apply(operator.is_, 2), *([NOT] if inverted else [])]


@translates("CONTAINS_OP")
def _contains(inverted: int) -> list[Draft]:
    return [apply(operator.contains, (1, 0)), *([NOT] if inverted else [])]


@translates("BUILD_MAP")
def _build_map(count: int) -> list[Draft]:
    return [apply(intrinsics.build_dict, 2 * count)]


@translates("BUILD_CONST_KEY_MAP")
def _build_const_key_map(count: int) -> list[Draft]:
    return [apply(intrinsics.build_dict_with_keys, (count, *range(count)))]


@translates("MAP_ADD")
def _map_add(at: int) -> list[Draft]:
    return [("copy", at + 2), apply(dict.__setitem__, (2, 0, 1)), POP]


def _unpack(before: int, after: int | None) -> list[Draft]:
    return [("const", before), ("const", after), apply(intrinsics.unpack, 3), ("spread", None)]


translates("UNPACK_SEQUENCE")(lambda count: _unpack(count, None))
translates("UNPACK_EX")(lambda counts: _unpack(counts & 0xFF, counts >> 8))


@translates("CONVERT_VALUE")
def _convert(conversion: int) -> list[Draft]:
    return [apply(_CONVERSIONS[conversion], 1)] if conversion else []


@translates("FORMAT_VALUE")
def _format_value(flags: int) -> list[Draft]:
    spec: list[Draft] = [] if flags & 4 else [("const", "")]
    return [*spec, ("swap", 2), *_convert(flags & 3), apply(format, (1, 0))]


@translates("CALL")
def _call(argument: tuple[int, tuple[str, ...]]) -> list[Draft]:
    return [("call", argument)]  # the decoder pairs the count with the names from KW_NAMES


@translates("CALL_KW")
def _call_with_names(count: int) -> list[Draft]:
    return [("call", (count, None))]  # the names are on the stack


@translates("CALL_FUNCTION_EX")
def _call_unpacked(flags: Any) -> list[Draft]:
    keywords: list[Draft] = [] if VERSION >= (3, 14) or flags & 1 else [NULL]
    return [*keywords, ("swap", 2), apply(tuple, 1), ("swap", 2), ("call_unpacked", None)]


@translates("CALL_INTRINSIC_1")
def _intrinsic(intrinsic: Any) -> Sequence[Draft]:
    name = intrinsic.name.removeprefix("INTRINSIC_")
    return _FIXED.get(name, [("unsupported", name)])


@translates("SET_FUNCTION_ATTRIBUTE")
def _function_attributes(flags: int) -> list[Draft]:
    return [("function_attribute", name) for k, name in _FUNCTION_ATTRIBUTES.items() if flags & k]


@translates("MAKE_FUNCTION")
def _make_function(flags: int) -> list[Draft]:
    return [("make_function", None), *(_function_attributes(flags) if VERSION < (3, 13) else ())]


def _context_method(name: str) -> list[Draft]:
    return [("const", name), apply(intrinsics.context_method, 2)]


@translates("BEFORE_WITH")
def _before_with(_: object) -> list[Draft]:
    methods = [*_context_method("__enter__"), ("swap", 2), *_context_method("__exit__")]
    return [("copy", 1), *methods, ("swap", 2), apply(operator.call, 1)]


@translates("LOAD_SPECIAL")
def _load_special(method: Any) -> list[Draft]:
    return [*_context_method(f"__{method.name.lower()}__"), *CALLABLE]


@translates("WITH_EXCEPT_START")
def _exit_with_error(_: object) -> list[Draft]:
    method = 5 if VERSION >= (3, 14) else 4
    return [("copy", method), ("copy", 2), apply(intrinsics.call_exit, 2)]


@translates("MATCH_CLASS")
def _match_class(count: int) -> list[Draft]:
    return [("const", count), apply(intrinsics.match_class, 4)]


@translates("LOAD_FROM_DICT_OR_DEREF")
def _load_from_namespace_or_cell(argument: Any) -> list[Draft]:
    return [("load_name_or_cell", _variable(argument)), ("swap", 2), POP]


@translates("IMPORT_NAME")
def _import_name(name: str) -> list[Draft]:
    return [("load_function", None), ("const", name), apply(intrinsics.import_name, 4)]


@translates("IMPORT_FROM")
def _import_from(name: str) -> list[Draft]:
    return [("copy", 1), ("const", name), apply(intrinsics.import_from, 2)]
