"""Reading, writing and deleting attributes, by the rules of `object`, `type` and `super`."""

from __future__ import annotations

import collections
import contextvars
import functools
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from framefuse.runtime.sources import MISSING, Attribute, InstanceAttribute
from framefuse.tracer import constants, recipes
from framefuse.tracer.code import intrinsics
from framefuse.tracer.code.program import program_of
from framefuse.tracer.context import Context
from framefuse.tracer.libraries import library_of
from framefuse.tracer.models import (
    cells,
    classes,
    lazy,
    numeric,
    polyfills,
    reshaping,
    sequences,
    tables,
)
from framefuse.tracer.models.calls import call, call_special, is_method
from framefuse.tracer.models.frames import inline_ours
from framefuse.tracer.models.registry import Outcome, methods, models, models_each
from framefuse.tracer.signals import GraphBreak, LeaveToRaise, Raised
from framefuse.tracer.state import Frame
from framefuse.tracer.variables import (
    ABSENT,
    FALSE,
    NONE,
    TRUE,
    Compound,
    Const,
    Data,
    Field,
    Method,
    Object,
    Range,
    Slice,
    Super,
    Traceback,
    Tuple,
    Unread,
    Variable,
    View,
    is_absent,
)

# Builtin classes whose own `__getattribute__` and `__setattr__` are those of `object`.
_GENERIC = (
    object,
    int,
    float,
    str,
    tuple,
    list,
    dict,
    set,
    BaseException,
    collections.deque,
    collections.defaultdict,
    collections.OrderedDict,
    functools.partial,
    types.SimpleNamespace,
    types.FunctionType,
    types.GeneratorType,
    types.ModuleType,
    property,
    enumerate,
    zip,
    reversed,
    *map(type, map(iter, ([], (), range(0), {}, {}.values(), {}.items()))),
    contextvars.ContextVar,
    np.ndarray,
)
_PARTS = {
    Slice: ("start", "stop", "step"),
    Range: ("start", "stop", "step"),
    Method: ("__func__", "__self__"),
}
# Attributes that builtin code stores, with the value that they start with.
_STORED: dict[str, Variable] = {
    "__cause__": NONE,
    "__context__": NONE,
    "__suppress_context__": FALSE,
    "args": ABSENT,
    "default_factory": NONE,
    "maxlen": ABSENT,
}
_DESCRIBING = (
    "__name__",
    "__qualname__",
    "__doc__",
    "__module__",
    "__mro__",
    "__flags__",
    "__bases__",
)
_OF_FUNCTIONS = (*functools.WRAPPER_ASSIGNMENTS, "__defaults__", "__kwdefaults__")
_ACCESSORS = ("fget", "fset", "fdel")
_REPLACING = (property.getter, property.setter, property.deleter)
_FIELD_OF_NAMED_TUPLE = type(collections.namedtuple("Pair", "first").first)  # type: ignore[attr-defined]


def _missing(cx: Context, owner: Variable, name: str) -> Raised:
    cls = cx.class_of(owner)
    is_foreign = constants.is_frozen_class(cls) and cls.__module__ != "builtins"
    shown = f"{cls.__module__}.{cls.__name__}" if is_foreign else classes.name_of(cx, cls)
    text = f"{shown!r} object has no attribute {name!r}"
    if isinstance(owner, Object) and issubclass(owner.cls, type):
        text = f"type object {classes.name_of(cx, owner.example)!r} has no attribute {name!r}"
    elif isinstance(owner, Object) and owner.cls is types.ModuleType:
        text = f"module {vars(owner.example).get('__name__')!r} has no attribute {name!r}"
    return Raised(
        cx.new(AttributeError, {"args": cx.wrap((text,)), "name": Const(name), "obj": owner})
    )


def _name(cx: Context, name: Variable) -> str:
    text = cx.constant(name)
    if type(text) is not str:
        raise LeaveToRaise
    return text


@models(getattr)
def get_attribute(cx: Context, owner: Variable, name: Variable, *default: Variable) -> Outcome:
    if default:
        try:
            found = get_attribute(cx, owner, name)
        except Raised as raised:
            if raised.error.cls is not AttributeError:
                raise
            return default[0]
        if isinstance(found, Frame):
            return inline_ours(cx, polyfills.attribute_or, owner, name, *default)
        return found
    owner, text = cx.resolve(owner), _name(cx, name)
    if (library := library_of(owner)) is not None:
        return library.attribute(cx, owner, text)
    if text == "flat" and numeric.is_array(owner) and cx.path.frame.is_about_to_iterate():
        if program_of(lazy.elements.__code__) not in cx.opaque:
            return inline_ours(cx, lazy.elements, owner)
    if isinstance(owner, Const | Data):
        return _of_data(cx, owner, text)
    if isinstance(owner, Super):
        return _through_super(cx, owner, text)
    if isinstance(owner, Compound) and not isinstance(owner, Tuple):
        return _of_compound(cx, owner, text)
    getter = classes.special(cx, owner, "__getattribute__")
    try:
        found = call_special(cx, getter, owner, name)
    except Raised:
        if is_absent(fallback := classes.special(cx, owner, "__getattr__")):
            raise
        return call_special(cx, fallback, owner, name)
    if isinstance(found, Frame):
        if not is_absent(fallback := classes.special(cx, owner, "__getattr__")):
            return inline_ours(cx, polyfills.attribute_with_fallback, getter, fallback, owner, name)
    return found


@models(hasattr)
def _has_attribute(cx: Context, owner: Variable, name: Variable) -> Outcome:
    resolved, text = cx.resolve(owner), _name(cx, name)
    if numeric.is_array(resolved) and text != "mT":
        is_there = hasattr(cx.class_of(resolved), text)
        if is_there or library_of(resolved) is None:  # a tensor has attributes of its own too
            return Const(is_there)
    found = get_attribute(cx, owner, name, ABSENT)
    if isinstance(found, Frame):
        return inline_ours(cx, polyfills.has_attribute, owner, name)
    return FALSE if is_absent(found) else TRUE


def _of_data(cx: Context, owner: Const | Data, name: str) -> Variable:
    if isinstance(owner, Data) and numeric.is_opaque(owner):
        kind = owner.value.type
        if kind.inert and (kind.cls is None or not hasattr(kind.cls, "dtype")):
            return numeric.library_call(cx, getattr, (owner, Const(name)), {})
    cls = cx.class_of(owner)
    if name == "__class__":
        return Const(cls)
    found = getattr(cls, name, MISSING)
    is_builtin_method = isinstance(found, types.MethodDescriptorType | types.WrapperDescriptorType)
    if isinstance(owner, Const):
        if is_builtin_method and not callable(owner.value):
            return Method((Const(found), owner))
        return cx.fold(getattr, owner, Const(name))
    if found is MISSING:
        raise _missing(cx, owner, name)
    if callable(found):
        return Method((Const(found), owner))
    return numeric.apply(cx, getattr, owner, Const(name))


def _of_compound(cx: Context, owner: Compound, name: str) -> Outcome:
    names = _PARTS.get(type(owner), ())
    if name in names:
        return owner.parts[names.index(name)]
    found = getattr(cx.class_of(owner), name, None)
    if isinstance(found, types.MethodDescriptorType | types.WrapperDescriptorType):
        return Method((Const(found), owner))
    if cx.class_of(owner) is types.MethodType and name != "__class__":
        return get_attribute(cx, owner.parts[0], Const(name))
    if isinstance(owner, View) and not hasattr(cx.class_of(owner), name):
        raise _missing(cx, owner, name)
    raise GraphBreak(f"the attribute {name!r} of a {cx.class_of(owner).__name__} is not modelled")


def _through_super(cx: Context, proxy: Super, name: str) -> Outcome:
    after, instance = cx.constant(proxy.parts[0]), cx.resolve(proxy.parts[1])
    cls = cx.class_of(instance)
    if issubclass(cls, type) and after not in cls.__mro__:
        cls, instance = cx.constant(instance), ABSENT
    if after not in cls.__mro__ or name == "__class__":
        raise GraphBreak("super() is used in a way that is not modelled")
    classes.guard_bases(cx, cls)
    found = classes.lookup_among(cx, cls.__mro__[cls.__mro__.index(after) + 1 :], name)
    if is_absent(found):
        raise _missing(cx, proxy, name)
    return _bind(cx, found, instance, cls, name)


_LAZY_SUBMODULES = ("fft", "random", "polynomial", "ma", "strings", "dtypes", "exceptions")


@models(*methods(_GENERIC, "__getattribute__"))
def _of_instance(cx: Context, owner: Variable, name: Variable) -> Outcome:
    owner, text, cls = cx.resolve(owner), _name(cx, name), cx.class_of(owner)
    if not isinstance(owner, Object | Tuple) or issubclass(cls, type):
        raise GraphBreak(f"object.__getattribute__ is applied to a {cls.__name__}")
    if isinstance(owner, Object) and owner.example is np and text in _LAZY_SUBMODULES:
        getattr(np, text)  # imports it, after which it is an ordinary attribute
    found = classes.lookup(cx, cls, text)
    if isinstance(owner, Object) and not _is_data_descriptor(cx, found):
        own = _own_attribute(cx, owner, text)
        if not is_absent(own):
            return own
    if not is_absent(found):
        return _bind(cx, found, owner, cls, text)
    if issubclass(cls, types.ModuleType):
        if not is_absent(_own_attribute(cx, owner, "__getattr__")):  # type: ignore[arg-type]
            raise GraphBreak(f"the module has no attribute {text!r} of its own")
    raise _missing(cx, owner, text)


def _own_attribute(cx: Context, owner: Object, name: str) -> Variable:
    space = classes.namespace(cx, owner)
    if space is None:
        return ABSENT
    source = owner.source and InstanceAttribute(owner.source, name)
    found = tables.entry(cx, space, name, source)
    if isinstance(found, Unread) and owner.cls is types.ModuleType:
        if vars(owner.example).get("__name__") in ("math", "cmath", "numpy", "cupy"):
            return cx.inputs.read_constant(found.source)
    return found


def _is_data_descriptor(cx: Context, attribute: Variable) -> bool:
    if is_absent(attribute):
        return False
    cls = cx.class_of(attribute)
    return any(not is_absent(classes.lookup(cx, cls, name)) for name in ("__set__", "__delete__"))


@models(type.__getattribute__)
def _of_class(cx: Context, owner: Variable, name: Variable) -> Outcome:
    cls, text = cx.constant(owner), _name(cx, name)
    on_metaclass = classes.lookup(cx, type(cls), text)
    if text in _DESCRIBING and isinstance(owner := cx.resolve(owner), Object):
        assert owner.source is not None
        if type(cx.inputs.example(Attribute(owner.source, text))) in (str, tuple, int, type(None)):
            return Unread(Attribute(owner.source, text))
    if not _is_data_descriptor(cx, on_metaclass):
        found = classes.lookup(cx, cls, text)
        if not is_absent(found):
            return _bind(cx, found, ABSENT, cls, text)
    if is_absent(on_metaclass):
        raise _missing(cx, owner, text)
    return _bind(cx, on_metaclass, owner, type(cls), text)


def _bind(cx: Context, found: Variable, instance: Variable, cls: type, name: str) -> Outcome:
    """Apply the descriptor protocol. `instance` is ABSENT for access through the class."""
    kind = cx.class_of(found)
    if is_absent(classes.lookup(cx, kind, "__get__")):
        return found
    if is_method(cx, found):
        return found if is_absent(instance) else Method((found, instance))
    found = cx.resolve(found)
    if issubclass(kind, property) and kind.__get__ is property.__get__:
        kind = property
    if kind is staticmethod:
        return _held(cx, found, "__func__")
    if kind is classmethod and is_method(cx, _held(cx, found, "__func__")):
        return Method((_held(cx, found, "__func__"), cx.wrap(cls)))
    if kind in (property, _FIELD_OF_NAMED_TUPLE) and is_absent(instance):
        return found
    if kind is property:
        return call(cx, _held(cx, found, "fget"), [instance])
    if kind is _FIELD_OF_NAMED_TUPLE and isinstance(instance, Tuple):
        return instance.parts[cx.constant(found).__reduce__()[1][0]]
    if isinstance(found, Const) and not is_absent(instance):
        return _stored_attribute(cx, found.value, instance, name)
    getter = classes.special(cx, found, "__get__")
    return call_special(cx, getter, found, NONE if is_absent(instance) else instance, cx.wrap(cls))


def _held(cx: Context, descriptor: Variable, name: str) -> Variable:
    if not isinstance(descriptor, Object):
        raise GraphBreak("a builtin descriptor is not modelled")
    if descriptor.source is None:
        given: Any = cx.path.heap[descriptor][Field.ARGUMENTS]
        return given.parts[0].parts[_ACCESSORS.index(name) if descriptor.cls is property else 0]
    return Unread(Attribute(descriptor.source, name))


def _new_descriptor(cx: Context, cls: type, functions: Sequence[Variable]) -> Variable:
    return cx.new(cls, {Field.ARGUMENTS: Tuple((Tuple(tuple(functions)), tables.new_dict(cx, {})))})


@models_each(staticmethod, classmethod)
def _wrap_function(cx: Context, cls: type, function: Variable, /) -> Variable:
    return _new_descriptor(cx, cls, [function])


@models(property)
def _property(
    cx: Context, fget: Variable = NONE, fset: Variable = NONE, fdel: Variable = NONE
) -> Variable:
    return _new_descriptor(cx, property, [fget, fset, fdel])


@models_each(*_REPLACING)
def _with_accessor(cx: Context, method: Any, original: Variable, function: Variable) -> Variable:
    original = cx.resolve(original)
    if cx.class_of(original) is not property or getattr(original, "source", None) is not None:
        raise GraphBreak("a property from outside is copied")
    accessors = [_held(cx, original, name) for name in _ACCESSORS]
    accessors[_REPLACING.index(method)] = function
    return _new_descriptor(cx, property, accessors)


@models(staticmethod.__call__)
def _call_static(cx: Context, wrapper: Variable, /, *args: Variable, **kwargs: Variable) -> Outcome:
    return call(cx, _held(cx, cx.resolve(wrapper), "__func__"), args, kwargs)


def _is_slot(descriptor: Any) -> bool:
    is_member = type(descriptor) is types.MemberDescriptorType
    return is_member and "__slots__" in vars(descriptor.__objclass__)


def _stored_attribute(cx: Context, descriptor: Any, owner: Variable, name: str) -> Variable:
    """One that a builtin descriptor serves from the object's own memory."""
    if name == "__class__":
        return cx.wrap(cx.class_of(owner))
    if isinstance(owner, Tuple) and name in (
        fields := getattr(cx.class_of(owner), "__match_args__", ())
    ):
        return owner.parts[fields.index(name)]
    if isinstance(owner, Object):
        if name == "__dict__" and not issubclass(owner.cls, type):
            return classes.namespace(cx, owner)  # type: ignore[return-value]
        found = cx.path.field(owner, name)
        if found is None and owner.source is not None:
            is_plain = name in _STORED or (
                owner.cls is types.FunctionType and name in (*_OF_FUNCTIONS, "__code__")
            )
            if is_plain or type(descriptor) is types.MemberDescriptorType:
                found = cx.inputs.lookup(Attribute(owner.source, name))
        elif found is None and _is_slot(descriptor):
            found = ABSENT
        elif found is None:
            found = _derived_attribute(cx, owner, name)
        if found is not None and is_absent(cx.resolve(found) if name not in _STORED else found):
            raise _missing(cx, owner, name)
        if found is not None:
            return found
    raise GraphBreak(f"the attribute {name!r} of a {cx.class_of(owner).__name__} is not modelled")


def _derived_attribute(cx: Context, owner: Object, name: str) -> Variable | None:
    if name == "__traceback__":
        return Traceback((owner,)) if cx.path.field(owner, Field.RAISED_AT) else NONE
    if name == "__context__" and cx.inputs.caller_is_handling():
        return None  # it may be the exception that a caller is handling
    if owner.cls is functools.partial and name in ("func", "args", "keywords"):
        given, keywords = cx.path.heap[owner][Field.ARGUMENTS].parts  # type: ignore[attr-defined]
        return {"func": given.parts[0], "args": Tuple(given.parts[1:]), "keywords": keywords}[name]
    if name == "maxlen":
        return Const(sequences.maximum_length(cx, owner))
    if name == "value" and owner.cls is StopIteration:
        return (*cx.field(owner, "args").parts, NONE)[0]  # type: ignore[union-attr]
    if owner.cls is types.FunctionType and name == "__module__":
        return cells.load_global(cx, owner, "__name__")
    if owner.cls is types.FunctionType and name in _OF_FUNCTIONS:
        code = cx.constant(cx.path.heap[owner]["__code__"])
        closure = tuple(types.CellType() for _ in code.co_freevars)
        found = getattr(types.FunctionType(code, {}, closure=closure), name)
        return tables.new_dict(cx, {}) if type(found) is dict else cx.wrap(found)
    return _STORED.get(name)


@models(setattr)
def _set_attribute(cx: Context, owner: Variable, name: Variable, value: Variable) -> Outcome:
    owner = cx.resolve(owner)
    if numeric.is_array(owner) and cx.constant(name) == "shape":
        return reshaping.set_shape(cx, owner, value)  # type: ignore[arg-type]
    if (library := library_of(owner)) is not None:
        return library.set_attribute(cx, owner, _name(cx, name), value)
    if isinstance(owner, Data):
        return numeric.apply(cx, setattr, owner, name, value)
    return call_special(cx, classes.special(cx, owner, "__setattr__"), owner, name, value)


@models(delattr)
def _delete_attribute(cx: Context, owner: Variable, name: Variable) -> Outcome:
    return call_special(cx, classes.special(cx, owner, "__delattr__"), owner, name)


@models(*methods(_GENERIC, "__setattr__ __delattr__"))
def _change_instance(cx: Context, owner: Variable, name: Variable, *value: Variable) -> Outcome:
    """Set the attribute, or with no value delete it."""
    owner, text = cx.resolve(owner), _name(cx, name)
    if not isinstance(owner, Object) or issubclass(owner.cls, type):
        raise GraphBreak(f"an attribute of a {cx.class_of(owner).__name__} is changed")
    found = classes.lookup(cx, owner.cls, text)
    if _is_data_descriptor(cx, found):
        return _change_through(cx, cx.resolve(found), owner, text, value)
    space = classes.namespace(cx, owner)
    if space is None and owner.cls.__dictoffset__:
        raise GraphBreak(f"an attribute is added to a {owner.cls.__name__}")
    if space is None or (not value and is_absent(tables.remove(cx, space, text))):
        raise LeaveToRaise
    if value:
        tables.store(cx, space, text, *value)
    return NONE


def _change_through(
    cx: Context, descriptor: Variable, owner: Object, name: str, value: tuple[Variable, ...]
) -> Outcome:
    if cx.class_of(descriptor) is property:
        accessor = cx.resolve(_held(cx, descriptor, "fset" if value else "fdel"))
        return call(cx, accessor, (owner, *value))
    if not isinstance(descriptor, Const):
        method = classes.special(cx, descriptor, "__set__" if value else "__delete__")
        return call_special(cx, method, descriptor, owner, *value)
    if value and name == "__traceback__" and isinstance(cx.resolve(value[0]), Traceback):
        if cx.resolve(value[0]).parts == (owner,):  # type: ignore[attr-defined]
            return NONE
    describes = owner.cls is types.FunctionType and name in _OF_FUNCTIONS and not cx.is_real(owner)
    if not value or not (describes or _is_slot(descriptor.value)):
        raise GraphBreak(f"the attribute {name!r} of a {owner.cls.__name__} is changed")
    cx.write(owner, recipes.native_base(owner.cls).__setattr__, Const(name), *value)
    cx.path.set_field(owner, name, *value)
    return NONE


@models(type.__setattr__)
def _change_class(cx: Context, owner: Variable, name: Variable, value: Variable) -> Outcome:
    owner, text = cx.resolve(owner), _name(cx, name)
    if not isinstance(owner, Object) or text.startswith("__"):
        raise GraphBreak(f"the attribute {text!r} of a class is changed")
    if _is_data_descriptor(cx, classes.lookup(cx, owner.cls, text)):
        raise GraphBreak(f"the metaclass controls the attribute {text!r}")
    if owner.cls is not type or owner.example not in cx.inputs.local_classes:
        cx.write(owner, type.__setattr__, name, value)
    cx.path.set_field(owner, text, value)
    return NONE


@models(intrinsics.context_method)
def _context_method(cx: Context, manager: Variable, name: Variable) -> Outcome:
    cls, text = cx.class_of(manager), _name(cx, name)
    found = Const(getattr(cls, text)) if cls is np.errstate else classes.lookup(cx, cls, text)
    if is_absent(found):
        raise LeaveToRaise
    return _bind(cx, found, cx.resolve(manager), cls, text)


@models(intrinsics.import_from)
def _import_from(cx: Context, module: Variable, name: Variable) -> Outcome:
    try:
        return get_attribute(cx, module, name)
    except Raised:
        raise GraphBreak("a submodule is imported") from None


@models(vars)
def _vars(cx: Context, owner: Variable) -> Outcome:
    return get_attribute(cx, owner, Const("__dict__"))
