"""Messages are short and say where, why, at what cost and what to do; each log topic speaks."""

import re
import tempfile
import traceback
import zlib

import numpy as np
import pytest

import framefuse
from framefuse.runtime.logs import TOPICS
from framefuse.tracer import context

X = np.arange(8.0)


@pytest.fixture
def logged(caplog):
    """The messages of a topic so far."""
    caplog.set_level("DEBUG", "framefuse")
    return lambda topic: [r.getMessage() for r in caplog.records if r.name == f"framefuse.{topic}"]


def assert_complete(message, source, cause, cost, remedy):
    place, quoted, *rest = message.splitlines()
    assert len(rest) <= 13
    number = int(re.search(r"test_messages.py:(\d+), in ", place)[1])
    with open(__file__, encoding="utf-8") as file:
        assert source in quoted
        assert quoted.strip() == file.readlines()[number - 1].strip()
    for label, words in (("Cause", cause), ("Cost", cost), ("Remedy", remedy)):
        assert any(line.startswith(f"  {label}:") and words in line for line in rest), message


def checksum(x):
    return zlib.crc32(x)


def scale(x):
    return x * 2.0


def test_a_break_deep_in_calls(logged):
    namespace = {"level0": checksum}
    for depth in range(20):
        exec(f"def level{depth + 1}(x): return level{depth}(x * 2)", namespace)
    framefuse.compile(namespace["level20"], backend="eager")(X)
    (message,) = logged("graph_breaks")
    assert_complete(message, "zlib.crc32(x)", "native code", "nothing is fused", "custom_op")


def test_a_break_in_a_loop_names_the_loop_and_shows_none_of_our_frames():
    def function(x):
        for _ in range(100):
            x = x * 2
            zlib.crc32(x)

    with pytest.raises(framefuse.Unsupported) as raised:
        framefuse.compile(function, fullgraph=True)(X)
    loop = f"loop at line {function.__code__.co_firstlineno + 1}"
    assert_complete(str(raised.value), "zlib.crc32(x)", "native code", loop, "custom_op")
    assert "".join(traceback.format_exception(raised.value)).count("\n") <= 15


def test_a_break_inside_a_library_leads_with_the_users_line(logged):
    file = "/lib/site-packages/scipy/checks.py"
    digest = eval(compile("lambda x: zlib.crc32(x)", file, "eval"))

    def function(x):
        return digest(x * 2)

    framefuse.compile(function, backend="eager")(X)
    (message,) = logged("graph_breaks")
    assert_complete(message, "digest(x * 2)", "zlib.crc32", "nothing is fused", "custom_op")
    assert f"inside {file}:1, in <lambda>" in message


def test_a_recompile_and_one_too_many(logged):
    compiled = framefuse.compile(scale, backend="eager")
    with framefuse.config.patch(recompile_limit=2):
        for dtype in "dfe":
            compiled(X.astype(dtype))
    (again,), (over,) = logged("recompiles"), logged("graph_breaks")
    assert_complete(again, "def scale", "x.dtype was float64, is now float32", "of at", "dtype")
    assert_complete(over, "def scale", "is now float16", "interpreter", "recompile_limit")


def test_an_int_that_changes_once_needs_no_remedy(logged):
    compiled = framefuse.compile(lambda x, n: x[:n] * 2, backend="eager")
    for n in 2, 3, 4:
        compiled(X, n)
    (message,) = logged("recompiles")
    assert_complete(message, "lambda", "n was 2, is now 3", "version 2", "becomes a variable")


def test_a_frame_that_is_too_large(logged, monkeypatch):
    monkeypatch.setattr(context, "MAX_STEPS", 0)
    assert framefuse.compile(scale)(X)[1] == 2
    (message,) = logged("graph_breaks")
    assert_complete(message, "def scale", "steps", "interpreter", "the functions that it calls")


@pytest.mark.parametrize("verbose", [False, True])
def test_a_compiler_failure(verbose, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def backend(graph, inputs):
        raise RuntimeError("a long story\n" * 200)

    with framefuse.config.patch(suppress_errors=True, verbose=verbose):
        with pytest.warns(framefuse.FramefuseWarning) as caught:
            framefuse.compile(scale, backend=backend)(X)
    message, _, internals = str(caught[0].message).partition("\nTraceback")
    assert_complete(message, "def scale", "a long story", "interpreter", "FRAMEFUSE_VERBOSE")
    assert ("in backend" in internals) == ("To reproduce it" in internals) == verbose
    assert len(list(tmp_path.glob("*.py"))) == verbose
    assert caught[0].filename == __file__


def exercise_every_topic():
    @framefuse.compile
    def function(x):
        y = x * 2.0
        with memoryview(y):
            try:
                zlib.crc32(y)
            finally:
                y += 1.0
        return y

    for length in (3, 4):
        function(np.ones(length))
    with framefuse.config.patch(recompile_limit=1), pytest.raises(KeyError):
        framefuse.compile(lambda x: (x * 2.0, {}[0]))(X)


def test_every_topic_speaks(logged):
    exercise_every_topic()
    assert [topic for topic in TOPICS if not logged(topic)] == []


def test_every_topic_is_quiet_by_default(capfd):
    exercise_every_topic()
    assert capfd.readouterr() == ("", "")
