"""The debug backend finds a planted fault, names it, and shrinks it; effects happen once."""

import re
import subprocess
import sys

import numpy as np
import pytest
from checks import check, check_made
from faulty import cannot_compile_tanh_in_a_loop, tanh_is_sin
from scripts import run_python

import framefuse
from framefuse.backends.debug.copies import copy_arrays


def debugged(fn, backend, **options):
    return framefuse.compile(fn, backend="debug", options={"backend": backend, **options})


def failure(fn, *args):
    with pytest.raises(framefuse.BackendCompilerFailed) as caught:
        fn(*args)
    return str(caught.value)


def long_chain(header="if True:"):
    """About 200 nodes, one of them a tanh."""
    lines = [" x = np.cos(x) * y + x[::-1] / 7"] * 40
    lines[23] = " x = np.tanh(x + 1) - y"
    lines.insert(0, header)
    namespace = {"np": np}
    exec("def chain(x, y):\n    " + "\n    ".join([*lines, "return x"]), namespace)
    return namespace["chain"]


def test_prints_the_graph_and_gives_right_results(capsys):
    check(lambda x: np.exp(x).sum(axis=0), np.ones((3, 4)), backend="debug", kernels=1)
    assert "numpy.exp(" in capsys.readouterr().err


def test_effects_and_random_draws_happen_once(capsys):
    def step(x, log, rng):
        for i in range(len(x)):
            x[i] += rng.random()
            log.append(x[i] * 2)
        print("done")
        return x + rng.random()

    check(
        lambda x, log: step(x, log, np.random.default_rng(0)),
        np.ones(5),
        [],
        backend="debug",
        fullgraph=False,
    )
    assert capsys.readouterr().out == "done\n" * 2


def test_overlapping_arguments_and_uninitialised_memory_raise_no_alarm():
    def shift(a, b):
        scratch = np.empty(100)
        scratch[:5] = b
        a += scratch[:5]
        return b * 2

    def arguments():
        base = np.arange(6.0)
        return base[1:], base[:-1]

    check_made(shift, arguments, backend="debug")


def test_the_users_exception_passes_through_with_earlier_writes_kept():
    def fill(x, n):
        for i in range(n):
            x[i] = i

    check(fill, np.zeros(3), 5, backend="debug", raises=IndexError)


def test_names_the_first_wrong_node_and_its_line():
    def layer(x):
        h = x * 2 + 1
        h = np.tanh(h)
        return (h - x).sum()

    message = failure(debugged(layer, tanh_is_sin, minify=False), np.arange(4.0))
    assert "= numpy.tanh(" in message
    assert f"test_debug_backend.py:{layer.__code__.co_firstlineno + 2}" in message
    assert "h = np.tanh(h)" in message


def test_a_folder_that_cannot_be_made_does_not_hide_the_fault():
    wrong = debugged(lambda x: np.tanh(x), tanh_is_sin, repro_dir=f"{__file__}/scripts")
    assert re.search("(?s)= numpy.tanh.*No script could be written", failure(wrong, np.ones(2)))


def test_looks_inside_a_loop():
    def relax(x, n):
        for _ in range(n):
            x = x + 1
            x = np.tanh(x) * 3
        return x

    assert "= numpy.tanh(" in failure(debugged(relax, tanh_is_sin, minify=False), np.ones(4), 50)


@pytest.mark.parametrize(
    ("backend", "header"),
    [
        (tanh_is_sin, "if True:"),
        (tanh_is_sin, "for _ in range(30):"),
        (cannot_compile_tanh_in_a_loop, "for _ in range(30):"),
    ],
)
def test_shrinks_200_nodes_to_a_script_that_reproduces_it(backend, header, tmp_path):
    x = np.linspace(0, 1, 12)[::2]
    chain = debugged(long_chain(header), backend, repro_dir=tmp_path)
    message = failure(chain, x.copy(), x[::-1] + 1)
    nodes, path = re.search(r"in (\d+) nodes: python (.*)", message).groups()
    assert int(nodes) <= 5
    script = subprocess.run([sys.executable, path], capture_output=True, text=True)
    assert f"BackendCompilerFailed: backend '{backend.__name__}' is at fault" in script.stderr


def test_the_script_carries_a_backend_that_the_main_script_registered(tmp_path):
    program = """
        import sys, numpy as np, framefuse
        ERROR = 1
        @framefuse.register_backend
        def off_by_one(graph, example_inputs):
            return lambda *inputs: tuple(x + ERROR if np.ndim(x) else x for x in graph(*inputs))
        options = {"backend": "off_by_one", "repro_dir": sys.argv[1]}
        framefuse.compile(lambda x: np.exp(x * 2), backend="debug", options=options)(np.ones(3))
    """
    run_python("-c", program, tmp_path / "new")
    (script,) = tmp_path.glob("new/*.py")
    assert "backend 'off_by_one' is at fault" in run_python(script).stderr


def test_copies_keep_strides_overlap_and_identity():
    base = np.arange(24.0).reshape(4, 6)
    originals = (base[::-1, 1::2], base.T, base, base, np.broadcast_to(np.ones(3), (2, 3)), 5)
    copies = copy_arrays(originals)
    for original, copy in zip(originals[:5], copies):
        assert np.array_equal(original, copy)
        assert (original.strides, original.flags.writeable) == (copy.strides, copy.flags.writeable)
        assert not np.shares_memory(original, copy)
    assert copies[2] is copies[3]
    copies[2][3, 1] = -1
    assert copies[0][0, 0] == copies[1][1, 3] == -1


def test_tensors_are_written_once_and_compared():
    torch = pytest.importorskip("torch")

    def step(x, w):
        x.add_(1)
        return (x * w).tanh() + torch.rand(3) * 0

    def off_by_one(graph, example_inputs):
        return lambda *inputs: (0, graph(*inputs)[1] + 1)

    x, w = torch.zeros(3), torch.ones(3, requires_grad=True)
    framefuse.compile(step, backend="debug", fullgraph=True)(x, w).sum().backward()
    assert x.tolist() == [1, 1, 1]
    torch.testing.assert_close(w.grad, 1 - x.tanh() ** 2)
    wrong = debugged(lambda x: x * 2, off_by_one, minify=False)
    assert "is 3.0 at [0], not 2.0" in failure(wrong, x.bfloat16())
