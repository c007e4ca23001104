"""The native call path and the hook, driven by hand-made entries in place of the tracer's."""

import ctypes
import functools
import gc
import itertools
import json
import sys
import threading
import weakref

import numpy as np
import pytest

import framefuse
from framefuse.runtime import _dispatch
from framefuse.runtime.cache import RETURN_NONE, RETURN_TUPLE, RETURN_VALUE, Entry, cache_for
from framefuse.runtime.guards import HasType
from framefuse.runtime.hook import (
    call_unwatched,
    call_watched,
    get_handled_exception,
    set_handled_exception,
    skip_code,
    trace_libraries,
)
from framefuse.runtime.sources import Argument, Callee
from framefuse.runtime.toolchain import build_library


class Compiler:
    """Stands in for Settings: `make(function, args)` gives an entry, or None to close the cache."""

    def __init__(self, make):
        self.make, self.seen = make, []

    def compile_frame(self, cache, function, args):
        cache.fill(function, args, lambda: self._compile(cache, function, args))

    def _compile(self, cache, function, args):
        self.seen.append(function.__name__)
        entry = self.make(function, args)
        cache.add(entry) if entry else cache.close()

    def __call__(self, function):
        return _dispatch.Compiled(function, self, function)


def arguments(args):
    return [Argument(index, "") for index in range(len(args))]


def echoing(function, args, exit=RETURN_TUPLE):
    return Entry([], arguments(args), lambda *values: (0, *values), [exit])


def watcher():
    """A compiler that runs each function as it is, and is offered the frames beneath."""

    def make(function, args):
        skip_code(code := function.__code__.replace())
        copy = type(function)(code, function.__globals__, closure=function.__closure__)
        return Entry([], arguments(args), run=lambda *values: (0, *values), exits=[resume(copy)])

    def resume(copy):
        return lambda values: call_watched(compiler, copy, tuple(values))

    return (compiler := Compiler(make))


def through_an_exit(function, args):
    """As a graph break does: leave to Python, which goes on with the hook watching."""

    def resume(values):
        function, *args = values
        return call_watched(watcher, type(function)(code, function.__globals__), tuple(args))

    watcher, code = Compiler(lambda *_: None), function.__code__.replace()
    return Entry([], [Callee(), *arguments(args)], lambda *values: (0, *values), [resume])


@pytest.mark.parametrize(
    ("exit", "result"),
    [(RETURN_VALUE, 1), (RETURN_TUPLE, (1, 2)), (RETURN_NONE, None), (sum, 3)],
)
def test_exits(exit, result):
    compiler = Compiler(functools.partial(echoing, exit=exit))
    f = compiler(lambda a, b: "plain")
    assert [f(1, 2), f(1, 2)] == [result, result]
    assert len(compiler.seen) == 1


@pytest.mark.parametrize("returned", [None, (), (1,), (-1,), ("0",), (0,), [0, 1]])
def test_a_malformed_result_is_an_error(returned):
    f = Compiler(lambda *_: Entry([], [], lambda: returned, [RETURN_VALUE]))(lambda: 0)
    with pytest.raises(TypeError, match="backend's callable"):
        f()


@pytest.mark.parametrize(
    "parameters",
    ["", "a, b", "a, b=5", "a, /, b=5, *, c=6", "*a", "a, *b, c", "a=4, /, **b", "a, *b, c=6, **d"],
)
def test_binding_is_pythons(parameters):
    plain = eval(f"lambda {parameters}: locals()")
    compiled = Compiler(echoing)(plain)
    for count, size in itertools.product(range(4), range(4)):
        for names in itertools.permutations("abcz", size):
            args, kwargs = range(count), {name: name for name in names}
            try:
                bound = plain(*args, **kwargs)
            except TypeError as error:
                with pytest.raises(TypeError) as raised:
                    compiled(*args, **kwargs)
                assert str(raised.value) == str(error)
            else:
                expected = tuple(bound[name] for name in plain.__code__.co_varnames)
                assert compiled(*args, **kwargs) == expected
                assert call_watched(Compiler(echoing), plain, tuple(args), kwargs) == expected


def test_new_code_and_defaults_are_noticed():
    def f(a=1):
        pass

    compiled = Compiler(echoing)(f)
    assert compiled() == (1,)
    f.__code__, f.__defaults__ = (lambda a, b: 0).__code__, (7, 8)
    assert compiled() == (7, 8)


def test_a_closed_cache_keeps_its_entries_until_reset():
    def only_ints(function, args):
        if type(args[0]) is int:
            return Entry([HasType(Argument(0, "x"), int)], [], lambda: (0, "hit"), [RETURN_VALUE])

    compiler = Compiler(only_ints)
    f = compiler(lambda x: "plain")
    assert [f(1), f(1.0), f("a"), f(2)] == ["hit", "plain", "plain", "hit"]
    assert len(compiler.seen) == 2
    framefuse.reset()
    assert f(1) == "hit"
    assert len(compiler.seen) == 3


def test_caches_die_with_their_code_and_keep_no_argument():
    function, compiler = eval("lambda x, *rest, **named: 0"), Compiler(echoing)
    array = np.zeros(3)
    compiler(function)(array, array, k=array)
    call_watched(compiler, function, (array, array), {"k": array})
    array, cache = weakref.ref(array), weakref.ref(cache_for(function.__code__, compiler))
    assert array() is None
    assert cache() is not None
    del function
    gc.collect()
    assert cache() is None


def test_the_hook_sees_the_users_frames_and_only_those():
    def callback(value):
        return value

    def skipped():
        return np.apply_along_axis(lambda row: 0, 0, [1])

    def generator():
        yield json.loads("{}", object_hook=callback)

    def unseen():
        return _dispatch.hook_is_installed()

    def outer():
        class Body:
            skipped()

        return [value for value in generator()], call_unwatched(unseen)  # noqa: C416

    compiler = watcher()
    skip_code(skipped.__code__)
    assert compiler(outer)() == ([{}], False)
    assert compiler.seen == ["outer", "<lambda>", "callback"]
    trace_libraries(True)
    try:
        call_watched(refuser := Compiler(lambda *_: None), json.loads, ("{}",))
    finally:
        trace_libraries(False)
    assert refuser.seen == ["loads"]


def test_the_hook_is_lifted_under_a_frame_that_was_given_up():
    assert call_watched(watcher(), lambda: _dispatch.hook_is_installed())
    assert not call_watched(Compiler(lambda *_: None), lambda: _dispatch.hook_is_installed())


def test_the_hook_acts_only_in_the_watching_thread():
    def in_other_thread():
        pass

    def start():
        thread = threading.Thread(target=in_other_thread)
        thread.start()
        thread.join()

    compiler = watcher()
    compiler(start)()
    assert compiler.seen == ["start"]


def test_replaced_frames_are_popped_at_every_stack_height():
    big = eval(f"lambda x, {', '.join(f'v{n}=0' for n in range(200))}: x")
    compiler = Compiler(functools.partial(echoing, exit=RETURN_VALUE))
    token = object()

    def at_height(height):
        return at_height(height - 1) if height else call_watched(compiler, big, (token,))

    before = sys.getrefcount(token), sys.getrefcount(big)
    for height in range(400):
        assert at_height(height) is token
    assert (sys.getrefcount(token), sys.getrefcount(big)) == before


def test_an_error_of_the_compiler_passes_through_the_hook():
    with pytest.raises(ZeroDivisionError):
        call_watched(Compiler(lambda *_: 1 / 0), lambda: 0)


def deepest(function):
    low, high = 0, 2 * sys.getrecursionlimit()
    while high - low > 1:
        try:
            function(middle := (low + high) // 2)
            low = middle
        except RecursionError:
            high = middle
    return low


@pytest.mark.parametrize("make", [lambda *_: None, through_an_exit])
@pytest.mark.parametrize("limit", [1000, 40_000])
def test_recursion_goes_as_deep_as_plain(make, limit):
    namespace = {}
    exec("def down(n): return n and down(n - 1) + 1", namespace)
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(limit)
    try:
        depth = deepest(namespace["down"])
        assert Compiler(make)(namespace["down"])(depth - 1) == depth - 1
        down = namespace["down"] = Compiler(make)(namespace["down"])
        assert down(depth - 1) == depth - 1
        with pytest.raises(RecursionError):
            down(3 * limit)
    finally:
        sys.setrecursionlimit(before)


def test_a_trace_function_sees_the_plain_code():
    f, events = Compiler(echoing)(lambda: "plain"), []
    assert f() == ()
    before = sys.gettrace()
    sys.settrace(lambda frame, event, arg: events.append(frame.f_code.co_name))
    try:
        result = f()
    finally:
        sys.settrace(before)
    assert (result, events, f()) == ("plain", ["<lambda>"], ())


@pytest.mark.skipif(not hasattr(sys, "monitoring"), reason="new in Python 3.12")
@pytest.mark.parametrize(("tool", "result"), [(0, "plain"), (1, "plain"), (2, ())])
def test_debuggers_and_coverage_see_the_plain_code_and_profilers_the_compiled(tool, result):
    sys.monitoring.use_tool_id(tool, "test")
    try:
        assert Compiler(echoing)(lambda: "plain")() == result
    finally:
        sys.monitoring.free_tool_id(tool)


def test_the_disable_setting_acts_at_once():
    f = Compiler(echoing)(lambda: "plain")
    with framefuse.config.patch(disable=True):
        assert f() == "plain"
    assert f() == ()


def test_handled_exception():
    saved, error = get_handled_exception(), ValueError()
    set_handled_exception(error)
    try:
        assert sys.exception() is get_handled_exception() is error
    finally:
        set_handled_exception(saved)
    assert sys.exception() is None


def test_a_compiler_that_calls_the_function_gets_the_plain_one():
    def make(function, args):
        assert f() == "plain"
        return echoing(function, args)

    f = Compiler(make)(lambda: "plain")
    assert f() == ()


def test_a_hit_runs_no_python_frame():
    entry = Entry([], [Argument(0, "")], tuple, [RETURN_VALUE])
    f, events = Compiler(lambda *_: entry)(lambda x: 0), []
    f([0, 5])
    sys.setprofile(lambda frame, event, arg: events.append(event))
    result = f([0, 5])
    sys.setprofile(None)
    assert result == 5
    assert "call" not in events


OTHER_HOOK = """
typedef void *(*Evaluator)(void *, void *, int);
void *PyInterpreterState_Get(void);
Evaluator _PyInterpreterState_GetEvalFrameFunc(void *);
void _PyInterpreterState_SetEvalFrameFunc(void *, Evaluator);
static Evaluator next;
static int frames;
static void *count(void *thread, void *frame, int n) { frames++; return next(thread, frame, n); }
void install(void) {
    next = _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get());
    _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState_Get(), count);
}
void uninstall(void) { _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState_Get(), next); }
int seen(void) { int before = frames; frames = 0; return before; }
"""


@pytest.mark.parametrize("arrives_while_ours_is_on", [False, True])
def test_another_hook_keeps_working(arrives_while_ours_is_on):
    library = build_library(OTHER_HOOK)
    install, uninstall, seen = (
        ctypes.PYFUNCTYPE(ctypes.c_int)(library.address(name))
        for name in ("install", "uninstall", "seen")
    )
    call_watched(watcher(), install) if arrives_while_ours_is_on else install()
    try:
        assert call_watched(Compiler(echoing), lambda x: "plain", (1,)) == (1,)
        compiler, plain = Compiler(lambda *_: Entry([])), lambda: "plain"
        for call in (plain, functools.partial(call_watched, compiler, plain)):
            call()
            seen()
            call()
            assert seen() == 1
    finally:
        uninstall()
    assert call_watched(Compiler(echoing), lambda x: "plain", (1,)) == (1,)
