"""A stand-in for the CUDA driver and for CuPy, so that the launch path is tested without a GPU.

Device memory is host memory, and a kernel image is a number that names an interpreted kernel. The
arrays have CuPy's interface and the rules in which it departs from NumPy: results of no dimensions
stay arrays, index arrays wrap around, and nothing converts to NumPy implicitly.
"""

import collections
import contextlib
import ctypes
import itertools
import sys
import types
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from unittest import mock

import numpy as np

from framefuse.backends.triton import compiler, devices
from framefuse.runtime.cuda import driver

_ANSWER = POINTER(c_void_p)


class _NodeParams(ctypes.Structure):
    _fields_ = [
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("arguments", _ANSWER),
    ]


class Driver:
    """`calls` counts the calls by name, and `streams` collects where launches went."""

    def __init__(self, version=13000, capability=(9, 0)):
        self.calls, self.streams = collections.Counter(), set()
        self._objects, self._handles, self.errors = {}, itertools.count(16), []
        attributes = {16: 4, 75: capability[0], 76: capability[1], 97: 227 * 1024}
        number, params = POINTER(c_int), POINTER(_NodeParams)
        for name, (*parameters, function) in {
            "cuDriverGetVersion": (number, lambda out: _set(out, version)),
            "cuDeviceGetName": (c_void_p, lambda out: ctypes.memmove(out, b"Simulated\0", 10)),
            "cuDeviceGetAttribute": (number, c_int, lambda out, key: _set(out, attributes[key])),
            "cuDevicePrimaryCtxRetain": (_ANSWER, lambda out: _set(out, 1)),
            "cuModuleLoadData": (_ANSWER, c_char_p, lambda out, image: _set(out, int(image))),
            "cuModuleGetFunction": (_ANSWER, c_void_p, _set),
            "cuMemAlloc_v2": (POINTER(c_uint64), c_size_t, self._allocate),
            "cuMemHostAlloc": (POINTER(c_uint64), c_size_t, self._allocate),
            "cuMemcpyDtoHAsync_v2": (c_void_p, c_void_p, c_size_t, ctypes.memmove),
            "cuMemcpyHtoDAsync_v2": (c_void_p, c_void_p, c_size_t, ctypes.memmove),
            "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, _ANSWER, self._launch_one),
            "cuGraphCreate": (_ANSWER, lambda out: _set(out, self._keep({}))),
            "cuGraphAddKernelNode": (_ANSWER, c_void_p, c_void_p, c_size_t, params, self._add_node),
            "cuGraphInstantiateWithFlags": (_ANSWER, c_void_p, _set),
            "cuGraphExecKernelNodeSetParams": (c_void_p, c_void_p, params, self._set_node),
            "cuGraphLaunch": (c_void_p, c_void_p, self._launch_graph),
        }.items():
            self._export(name, parameters, function)

    def __getattr__(self, name):
        """Every other function succeeds and does nothing."""
        return self._export(name, [], lambda: None)

    def _export(self, name, parameters, function):
        def call(*arguments):
            self.calls[name] += 1
            try:
                function(*arguments)
            except BaseException as error:
                self.errors.append(error)
                return 999
            return 0

        setattr(self, name, ctypes.CFUNCTYPE(c_int, *parameters)(call))
        return getattr(self, name)

    def _keep(self, item):
        self._objects[handle := next(self._handles)] = item
        return handle

    def _allocate(self, out, size):
        _set(out, self._objects[self._keep(_Pointer.allocate(size))].ptr)

    def compile_sources(self, sources, capability):
        from framefuse.backends.triton.interpreter import InterpretedKernel

        handles = [self._keep((InterpretedKernel(source), source)) for source in sources]
        return [compiler.Image(b"%d" % handle, "kernel", 32, 0, "12.8") for handle in handles]

    def _record(self, function, programs, pointers):
        kernel, source = self._objects[function]
        arguments = []
        for position, (name, aligned) in enumerate(zip(source.signature, source.aligned)):
            word = ctypes.string_at(pointers[position], 8)
            assert not aligned or word[0] % 16 == 0, "the kernel relies on this being aligned"
            if name.startswith("*"):
                arguments.append(types.SimpleNamespace(address=int.from_bytes(word, "little")))
            else:
                arguments.append(np.frombuffer(word, f"{name[0]}{int(name[-2:]) // 8}")[0])
        return lambda: kernel(programs, *arguments)

    def _launch_one(self, function, programs, *rest):
        self.streams.add(rest[-2] or 0)
        self._record(function, programs, rest[-1])()

    def _add_node(self, out, graph, after, count, params):
        _set(out, next(self._handles))
        self._set_node(graph, out[0], params)

    def _set_node(self, graph, node, params):
        given = params[0]
        self._objects[graph][node] = self._record(given.function, given.grid[0], given.arguments)

    def _launch_graph(self, graph, stream):
        self.streams.add(stream or 0)
        for launch in self._objects[graph].values():
            launch()


def _set(out, value):
    out[0] = value


class _Pointer:
    def __init__(self, memory, ptr):
        self.memory, self.ptr = memory, ptr

    @classmethod
    def allocate(cls, size):
        memory = np.full(size + 16, 0xA5, np.uint8)
        return cls(memory, memory.ctypes.data)

    def __add__(self, offset):
        return _Pointer(self.memory, self.ptr + offset)


def _to_host(item):
    if type(item) in (tuple, list):
        return type(item)(map(_to_host, item))
    if type(item) is dict:
        return {key: _to_host(value) for key, value in item.items()}
    return item.host if type(item) is ndarray else item


def _to_device(item, known=()):
    if type(item) in (tuple, list):
        return type(item)(map(_to_device, item))
    if not isinstance(item, np.ndarray | np.generic):
        return item
    for array in known:
        if type(array) is ndarray and array.host is item:
            return array
    array = object.__new__(ndarray)
    array.host = np.asarray(item)
    return array


def _forward(function):
    def call(*args, **kwargs):
        with np.errstate(all="ignore"):
            result = function(*_to_host(args), **_to_host(kwargs))
        return _to_device(result, args)

    call.__name__, call.__module__ = function.__name__, "cupy"
    return call


class ndarray:
    __module__, __hash__ = "cupy", None
    device = types.SimpleNamespace(id=0)

    def __init__(self, shape, dtype, memptr, strides):
        data = (memptr.ptr, False)
        layout = {"data": data, "typestr": dtype.str, "shape": shape, "strides": strides}
        self.host = np.asarray(types.SimpleNamespace(__array_interface__=layout, owner=memptr))

    data = property(lambda self: _Pointer(self.host, self.host.ctypes.data))

    def get(self):
        return self.host.copy(order="K")

    def _wrapped(self, key):
        key = _to_host(key if type(key) is tuple else (key,))
        if any(k is None or k is ... or np.asarray(k).dtype.kind == "b" for k in key):
            return key if any(k is ... for k in key) else (*key, ...)
        wrapped = (
            k % np.int64(n) if isinstance(k, np.ndarray) else k for k, n in zip(key, self.shape)
        )
        return (*wrapped, ...)

    def __getitem__(self, key):
        return _to_device(self.host[self._wrapped(key)])

    def __setitem__(self, key, value):
        self.host[self._wrapped(key)] = _to_host(value)

    def __complex__(self):
        return complex(self.host)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        return _forward(getattr(ufunc, method))(*args, **kwargs)

    def __array_function__(self, function, classes, args, kwargs):
        return _forward(function)(*args, **kwargs)


for _name in "shape strides dtype ndim size itemsize nbytes flags T real imag".split():
    _get = _forward(getattr(np.ndarray, _name).__get__)
    setattr(ndarray, _name, property(_get))
for _name, _method in vars(np.ndarray).items():
    _is_operator = isinstance(_method, types.WrapperDescriptorType) and _name not in vars(object)
    _is_comparison = _name.strip("_") in ("eq", "ne", "lt", "le", "gt", "ge")
    _is_public = callable(_method) and not _name.startswith("_")
    if (_is_operator or _is_comparison or _is_public) and _name not in vars(ndarray):
        setattr(ndarray, _name, _forward(_method))
del ndarray.__iter__


def _ufunc(twin):
    """As in CuPy, an object that is named after its kernel."""
    members = {"__module__": "cupy", "__call__": staticmethod(_forward(twin)), "nin": twin.nin}
    ufunc = type("ufunc", (), members)()
    ufunc.__name__ = f"cupy_{twin.__name__}"
    return ufunc


def _cupy_module():
    cupy = types.ModuleType("cupy")
    cupy.exp, cupy.sqrt, cupy.maximum = map(_ufunc, (np.exp, np.sqrt, np.maximum))
    cupy.ndarray, cupy.asarray = ndarray, _forward(np.array)
    cupy.cuda = cuda = types.SimpleNamespace(alloc=_Pointer.allocate, device=0, stream=0)
    cuda.runtime = types.SimpleNamespace(getDevice=lambda: cuda.device)
    cuda.get_current_stream = lambda device: types.SimpleNamespace(ptr=cuda.stream)
    return cupy


_kept = []  # native code may call a driver's functions after its test has ended


@contextlib.contextmanager
def simulate(**machine):
    """Yields the `cupy` module, whose `driver` is the simulated one."""
    cupy = _cupy_module()
    cupy.driver = Driver(**machine)
    _kept.append(cupy.driver)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(driver, "_open_library", lambda: cupy.driver))
        stack.enter_context(
            mock.patch.object(devices, "compile_sources", cupy.driver.compile_sources)
        )
        for cached in (driver._driver, driver.device):
            cached.cache_clear()
            stack.callback(cached.cache_clear)
        for name in ("cupy", "framefuse.runtime.cuda.cupy_arrays"):
            stack.callback(_restore_module, name, sys.modules.pop(name, None))
        sys.modules["cupy"] = cupy
        try:
            yield cupy
        finally:
            if cupy.driver.errors:
                raise cupy.driver.errors[0]


def _restore_module(name, module):
    sys.modules.pop(name, None)
    if module is not None:
        sys.modules[name] = module
