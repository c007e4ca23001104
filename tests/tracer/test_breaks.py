"""What the user sees at a graph break, and what must not change across one."""

import gc
import inspect
import logging
import os
import sys
import tempfile
import traceback
import warnings
import weakref

import numpy as np
import pytest
from checks import check

import framefuse


def eager(fn, **arguments):
    return framefuse.compile(fn, backend="eager", **arguments)


def test_fullgraph_names_the_line_the_cause_and_the_remedy():
    def f(x):
        return x * os.getpid()

    with pytest.raises(framefuse.Unsupported) as raised:
        eager(f, fullgraph=True)(np.ones(3))
    message = str(raised.value)
    assert f"{__file__}:{f.__code__.co_firstlineno + 1}, in f" in message
    assert "return x * os.getpid()" in message
    assert "getpid is native code" in message
    assert "custom_op" in message


@pytest.mark.parametrize("backend", ["eager", "c"])
@pytest.mark.parametrize("protected", [False, True])
def test_traceback_shows_every_inlined_frame(backend, protected):
    def inner(x, index):
        return x[index]

    def bare(x, index):
        return inner(x * 2, index)

    def guarded(x, index):
        try:
            return inner(x * 2, index)
        finally:
            x[0] = 5

    def lines(fn):
        with pytest.raises(IndexError) as raised:
            fn(np.ones(3), np.array([7]))
        entries = traceback.extract_tb(raised.value.__traceback__)[1:]
        return [(entry.name, entry.lineno) for entry in entries if entry.filename == __file__]

    fn = guarded if protected else bare
    assert lines(framefuse.compile(fn, backend=backend, fullgraph=True)) == lines(fn)


def test_callee_sees_the_frames_and_variables_of_its_callers():
    @framefuse.disable
    def look():
        frames = (info.frame for info in inspect.stack(0) if info.filename == __file__)
        seen = [frame for frame in frames if frame.f_code.co_name in ("inner", "outer")]
        return [(frame.f_code.co_name, frame.f_lineno, frame.f_locals["kept"]) for frame in seen]

    def inner(x):
        kept = x + 1
        return look()

    def outer(x):
        kept = x * 2
        return inner(x)

    check(outer, np.ones(3), backend="eager", fullgraph=False)


def test_warning_points_at_the_users_line():
    def f(x):
        y = x * 2
        warnings.warn("careful", stacklevel=1)
        return y

    with pytest.warns(UserWarning, match="careful") as caught:
        eager(f)(np.ones(3))
    assert (caught[0].filename, caught[0].lineno) == (__file__, f.__code__.co_firstlineno + 2)


def test_object_that_is_only_held_stays_alive_across_breaks():
    def f(x):
        folder = tempfile.TemporaryDirectory()
        name = folder.name
        x = x * 2
        os.getpid()
        x = x + 1
        exists = os.path.exists(name)
        folder.cleanup()
        return x, exists

    assert check(f, np.ones(3), backend="eager", fullgraph=False)[1]


def test_dropped_generator_runs_its_finally():
    def source(x, log):
        try:
            yield x + 1
            yield x + 2
        finally:
            log.append("closed")

    def f(x, log):
        for item in source(x * 2, log):
            break
        log.append("after")
        return item

    check(f, np.ones(3), [], backend="eager", fullgraph=False)


def test_builtin_iterator_that_is_returned_has_its_own_class():
    def f(x):
        return map(abs, [x * 2]), enumerate(x + 1), reversed([x]), zip(x, x), iter(range(3))

    want, got = f(np.ones(2)), eager(f)(np.ones(2))
    assert [*map(type, got)] == [*map(type, want)]
    assert [repr(list(each)) for each in got] == [repr(list(each)) for each in want]


def test_rare_break_in_a_long_loop_keeps_the_rest_compiled(caplog):
    def f(x):
        total = 0.0
        for i in range(200_000):
            total += x[i % 3]
            if i % 50_000 == 0:
                logging.getLogger("progress").info("at %d", i)
        return total

    with caplog.at_level(logging.INFO, "progress"):
        check(f, np.arange(3.0), fullgraph=False)
    assert caplog.messages[:4] == caplog.messages[4:] == [f"at {k * 50_000}" for k in range(4)]
    assert 2 <= framefuse.stats().graphs <= 3


@pytest.mark.parametrize("has_break", [False, True])
def test_recursion_goes_as_deep_as_without_compiling(has_break):
    @eager
    def descend(x, depth):
        if has_break:
            os.getpid()
        return x if depth == 0 else descend(x + 1, depth - 1)

    depth = sys.getrecursionlimit() - len(inspect.stack(0)) - 60
    assert descend(np.zeros(2), depth)[0] == depth


def test_function_with_nothing_to_compile_is_left_alone():
    @eager
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert [fibonacci(n) for n in (3, 12, 22)] == [2, 144, 17711]
    assert framefuse.stats().graphs == 0


def test_frame_past_the_budget_falls_back_with_the_reason(caplog):
    def f(x):
        words = {}
        for first in "abcdefghijklmnopqrstuvwxyz" * 4:
            for second in "abcdefghijklmnopqrstuvwxyz" * 4:
                words[second] = first
        return x * len(words)

    with caplog.at_level(logging.DEBUG, "framefuse.graph_breaks"):
        assert eager(f)(np.ones(2))[0] == 26
    assert framefuse.stats().fallbacks == 1
    assert "steps of Python with no array work" in caplog.text


def test_compiled_function_and_its_first_arguments_can_be_freed():
    namespace = {"os": os}
    exec("def f(x):\n    y = x * 2\n    os.getpid()\n    return y + 1", namespace)
    x, f = np.ones(3), eager(namespace["f"])
    references = [weakref.ref(x), weakref.ref(namespace["f"].__code__)]
    gc.disable()
    try:
        f(x)
        del x
        assert references[0]() is None
    finally:
        gc.enable()
    del f, namespace
    gc.collect()
    assert references[1]() is None


def test_custom_op_stays_in_the_graph_and_declares_its_writes():
    @framefuse.custom_op(result=lambda x, out: (x.shape, np.float32), writes="out")
    def halve(x, out):
        os.getpid()
        out[:] = x / 2
        return x.astype(np.float32)

    def f(x):
        out = np.zeros_like(x)
        before = out + 1
        return halve(x * 2, out) + 1, before, out * 3

    check(f, np.arange(4.0))


def test_op_without_a_rule_is_a_break_that_says_so():
    opaque = framefuse.allow_in_graph(lambda x: x + 1)
    with pytest.raises(framefuse.Unsupported, match="no rule for the type of its result"):
        eager(lambda x: opaque(x) * 2, fullgraph=True)(np.ones(2))


def test_directives():
    def f(x):
        inside = framefuse.is_compiling()
        x = x + 1
        framefuse.graph_break()
        return x * 2, inside

    assert eager(f)(np.ones(2))[1]
    assert (framefuse.stats().graphs, framefuse.stats().graph_breaks) == (2, 1)


def test_recompile_is_explained_in_the_users_words(caplog):
    f = eager(lambda x: x + 1)
    with caplog.at_level(logging.DEBUG, "framefuse.recompiles"):
        f(np.ones(2))
        f(np.ones(2, np.float32))
    assert "x.dtype was float64, is now float32" in caplog.text


def test_marked_axis_is_symbolic_from_the_first_call():
    f, first = eager(lambda x: x.sum(axis=0)), np.ones((4, 3))
    framefuse.mark_dynamic(first, 0)
    assert [f(x)[0] for x in (first, np.ones((9, 3)))] == [4, 9]
    assert framefuse.stats().graphs == 1


def test_hook_compiles_a_callback_from_native_code():
    def key(x):
        return float((x * x).sum())

    def f(rows):
        return sorted(iter(rows), key=key)[0]

    check(f, np.arange(6.0)[::-1].reshape(3, 2), backend="eager", fullgraph=False)


@pytest.mark.parametrize("interruption", [os.getpid, sys._getframe])
def test_a_variable_deleted_after_a_break_is_freed(interruption):
    look = framefuse.disable(lambda reference: reference())

    def f(x):
        big = x * 2
        seen = weakref.ref(big)
        interruption()
        del big
        return look(seen) is None

    assert eager(f)(np.ones(3))


def test_breaks_that_lead_to_little_array_work_are_mostly_left_to_the_interpreter():
    def idle():
        return os.getpid() and framefuse.is_compiling()

    def working(x):
        os.getpid()
        return x + framefuse.is_compiling()

    idle, working = eager(idle), eager(working)
    assert sum(idle() for _ in range(1000)) < 50
    assert all(working(np.zeros(50_000))[0] for _ in range(100))
    assert sum(eager(working, dynamic=False)(np.zeros(1))[0] for _ in range(1000)) < 50


def test_the_rest_of_a_loop_is_counted_again_after_a_rare_break():
    def f(x, rows):
        for step, row in enumerate(rows):
            x = x * 0.5 + row
            if step % 200 == 0:
                os.getpid()
        return x

    runs = []

    def counting(graph, example_inputs):
        return lambda *inputs: runs.append(None) or graph(*inputs)

    check(
        f, np.ones(3), np.sin(np.arange(3000.0)).reshape(-1, 3), backend=counting, fullgraph=False
    )
    assert len(runs) == 6


def test_an_error_in_a_loop_closes_the_generator_that_drives_it():
    def source(log):
        try:
            yield from (1, 2)
        finally:
            log.append("closed")

    def f(x, index, log):
        return sum([x[index] * factor for factor in source(log)])

    log = []
    with pytest.raises(IndexError):
        eager(f, fullgraph=True)(np.ones(3), np.int64(7), log)
    gc.collect()
    assert log == ["closed"]


def test_a_function_that_keeps_running_plain_stops_checking_its_guards(monkeypatch):
    checks = []

    def is_enabled(logger, level):
        return checks.append(level)

    monkeypatch.setattr(logging.Logger, "isEnabledFor", is_enabled)
    logger = logging.getLogger("quiet")
    monkeypatch.setattr(logger, "level", 0)

    @eager
    def scale(x):
        logger.debug("scaling")
        return x * 2 + framefuse.is_compiling()

    assert not any(scale(0.0) for _ in range(2000))
    assert len(checks) < 2200  # the plain function makes one for each call
    assert scale(np.zeros(3))[0]


def test_a_first_call_with_a_short_loop_does_not_leave_long_ones_plain():
    @eager
    def triangle(n):
        return sum(k for k in range(n)), framefuse.is_compiling()

    assert [triangle(3), triangle(1000)] == [(3, False), (499500, True)]


def test_work_that_is_long_past_does_not_keep_a_break_compiled():
    large, compiled = [np.zeros(50_000)], eager(lambda x: x + 1)

    @eager
    def mostly_idle():
        os.getpid()
        return large and compiled(large.pop())[0], framefuse.is_compiling()

    assert sum(mostly_idle()[1] for _ in range(3000)) < 1200


def test_a_call_with_too_many_mixes_of_types_is_left_to_python():
    def f(x):
        scale = 1j if x[0] > 0 else 2.0
        return np.array([item * scale for item in x])

    x = np.arange(30.0)
    np.testing.assert_array_equal(framefuse.compile(f, backend="eager")(x), f(x))
    assert framefuse.stats().fallbacks == 1
