"""Runs of `torch._foreach_*` calls as one kernel. Without a GPU, Triton's interpreter runs it."""

import functools
import os
import types

import pytest
import torch
from torch import optim

import framefuse
from framefuse.backends.torch.foreach import kernel, runs
from framefuse.backends.triton.compiler import compile_sources

pytest.importorskip("triton")

DEVICE = os.environ.get("ACCEPTANCE_DEVICE", "cpu")
SHAPES = [(3, 1500), (5,), (), (0, 2), (2048,)]


def interpreted_device():
    from framefuse.backends.triton.devices import Interpreter
    from framefuse.backends.triton.interpreter import InterpreterQueue

    queue = InterpreterQueue()
    queue.adopt = lambda tensor: types.SimpleNamespace(address=tensor.data_ptr(), tensor=tensor)
    runner = types.SimpleNamespace(open_queue=lambda: queue)

    def load(sources):
        compile_sources(sources, 90)
        return Interpreter().load(sources)

    return types.SimpleNamespace(load=load, runner=lambda batched: runner)


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """For each attempt, whether the kernel ran."""
    if DEVICE == "cpu":
        monkeypatch.setattr(runs, "DEVICES", ("cpu",))
        monkeypatch.setattr(kernel, "_device", interpreted_device)
        monkeypatch.setattr(kernel, "_is_watched", lambda: False)
        monkeypatch.setattr(kernel, "_upload", lambda table, place: torch.from_numpy(table))
    call, found = kernel.Kernel.__call__, []

    def noted(*args):
        found.append((made := call(*args)) is not None)
        return made

    monkeypatch.setattr(kernel.Kernel, "__call__", noted)
    return found


def tensors(dtype=torch.float32):
    return [torch.randn(shape, device=DEVICE, dtype=dtype) for shape in SHAPES]


def same_as_eager(script):
    results = []
    for wrap in (lambda f: f, framefuse.compile):
        torch.manual_seed(0)
        results.append(script(wrap))
    torch.testing.assert_close(results[1], results[0], equal_nan=True)


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (optim.AdamW, torch.float32),
        (functools.partial(optim.Adam, amsgrad=True, maximize=True), torch.float32),
        (functools.partial(optim.SGD, momentum=0.9, weight_decay=0.1), torch.float32),
        (functools.partial(optim.RMSprop, centered=True), torch.float32),
        pytest.param(
            optim.AdamW,
            torch.bfloat16,
            marks=pytest.mark.skipif(DEVICE == "cpu", reason="a CPU rounds the numbers too"),
        ),
    ],
)
def test_optimisers(make, dtype, launched):
    def script(wrap):
        parameters = [torch.nn.Parameter(x) for x in tensors(dtype)]
        optimiser = make(parameters, lr=0.01, foreach=True)
        step, changed = wrap(optimiser.step), []
        for _ in range(4):
            for parameter, gradient in zip(parameters, tensors(dtype)):
                parameter.grad = gradient
            version = parameters[0]._version
            step()
            changed.append(parameters[0]._version > version)
            optimiser.param_groups[0]["lr"] *= 0.5
        return parameters, optimiser.state_dict()["state"], changed

    same_as_eager(script)
    assert len(launched) >= 3 and all(launched)


def update(xs, ys, factors, divisor):
    torch._foreach_mul_(xs, factors)
    roots = torch._foreach_sqrt(torch._foreach_sub(xs, ys, alpha=(inverse := 1 / divisor)))
    torch._foreach_lerp_(ys, torch._foreach_minimum(torch._foreach_abs(xs), 0.5), 0.75)
    return roots, inverse


def test_results_and_numbers_that_outlive_the_run(launched):
    def script(wrap):
        xs, ys = tensors(), tensors()
        return wrap(update)(xs, ys, [2.0] * 5, 4.0), xs, ys

    same_as_eager(script)
    assert launched == [True]


@pytest.mark.parametrize("surprise", ["factors", "offset", "repeat", "overlap", "error"])
def test_torch_makes_the_calls_that_the_kernel_cannot(surprise, launched):
    def script(wrap):
        xs, ys, factors, function = tensors(), tensors(), [2.0] * 5, wrap(update)
        function(xs, ys, factors, 4.0)
        if surprise == "error":
            with pytest.raises(ZeroDivisionError):
                function(xs, ys, factors, 0.0)
            return xs, ys
        factors[1] += surprise == "factors"
        others = {
            "offset": torch.randn(6, device=DEVICE)[1:],
            "repeat": xs[1],
            "overlap": xs[4][:5],
        }
        ys[1] = others.get(surprise, ys[1])
        return function(xs, ys, factors, 4.0), xs, ys

    same_as_eager(script)
    assert launched[0] and not any(launched[1:])
