"""The native queue on CuPy's arrays: on a GPU, and on a simulated driver that counts its calls."""

import logging
import sys
import threading
from unittest import mock

import numpy as np
import pytest
import simulated_gpu
from gpu_machines import machine_named, machines
from scripts import run_python

import framefuse
from framefuse.backends.triton import backend, compiler, contention, contest
from framefuse.runtime.cuda import driver

machine = machines("simulated cupy", "gpu cupy")

COLUMNS = np.arange(12) * 7 % 10


@pytest.fixture
def simulated():
    with machine_named("simulated cupy") as opened:
        yield opened


@pytest.fixture
def gpu():
    with machine_named("gpu cupy") as opened:
        yield opened


def diffuse(u, steps):
    for step in range(steps):
        u[1:-1] = (u[:-2] + u[2:]) / 2 + step
    return u


def test_arrays_are_used_in_place(machine):
    def f(x):
        x[::2] *= 2
        return x, x[3:], x.sum()

    x = machine.place(np.arange(20.0))
    same, tail, total = machine.compile(f)(x)
    assert same is x and tail.data.ptr == x.data.ptr + 24
    assert type(total) is machine.cupy.ndarray and total.get() == 280


def test_cupys_own_ufuncs_are_fused(machine):
    cupy, x = machine.cupy, np.linspace(0, 1, 50, dtype=np.float32)
    machine.check(lambda x: cupy.maximum(cupy.exp(x), 2) + 1, x, kernels=1)
    machine.check(lambda x: (x / cupy.sqrt(len(x)), cupy.sqrt(4.0)), x, library_calls=None)


def test_index_arrays_wrap_around(machine):
    def f(x, where):
        x[where] = -x[where + 1]

    machine.check(f, np.arange(20.0), np.array([0, 25, -33, 62] * 3), exact=True)


def test_scattered_float_sums_are_atomic(machine):
    def f(sums, where, x):
        np.add.at(sums, where, x * 2)

    machine.check(f, np.zeros(10, np.float32), COLUMNS, np.arange(12, dtype=np.float32), kernels=1)


def test_updates_of_a_small_array_are_spread_over_copies(machine, monkeypatch):
    def f(sums, highest, where, x):
        np.add.at(sums, where, x)
        np.maximum.at(highest, where, where * 3)
        return np.bincount(where, x, minlength=3), np.bincount(where)

    monkeypatch.setattr(contention, "_FEWEST_UPDATES", 100)
    where, sums = np.arange(700) ** 2 % 11, np.full((12, 1), -0.0)
    machine.check(f, sums[:, 0], np.full(12, 4), where, np.arange(700.0), exact=True)
    assert len(machine.sources) >= framefuse.stats().kernels + 8


def test_a_kernel_writes_its_scalars_where_the_host_reads_them(simulated):
    simulated.check(lambda x: bool((x * x).sum() > 3), np.arange(40.0))
    calls = simulated.cupy.driver.calls
    assert calls["cuStreamSynchronize"] == 1 and not calls["cuMemcpyDtoHAsync_v2"]


def test_numpy_arrays_serve_as_subscripts(machine):
    def f(x):
        rows = np.arange(len(x))
        x[rows, COLUMNS] -= 1
        return x[rows, COLUMNS], rows

    machine.check(f, np.arange(120.0).reshape(12, 10), exact=True, library_calls=None)


def test_short_axes_are_unrolled(machine):
    def pull(points):
        offsets = points[:, None] - points
        return (offsets / (1 + (offsets * offsets).sum(axis=-1))[..., None]).sum(axis=1)

    machine.check(pull, np.random.default_rng(0).random((40, 3)), kernels=1)
    assert machine.sources[0].text.count("tl.store") == 3


def test_a_replay_takes_the_new_arguments_and_overwrites_no_result(machine):
    def f(x, rate):
        for step in range(30):
            x = x[::-1] * rate + step
        return x

    inputs = [(np.arange(24.0) + shift, 1 + shift / 8) for shift in range(7)]
    compiled = machine.compile(f)
    results = [compiled(*machine.place(args)) for args in inputs]
    assert all(np.array_equal(got.get(), f(*args)) for got, args in zip(results, inputs))


def test_a_misaligned_array_gets_a_kernel_of_its_own(machine):
    compiled, x = machine.compile(lambda x: x * 2), machine.place(np.arange(1030.0))
    for start in (0, 1, 2):
        assert np.array_equal(
            compiled(x[start : start + 1024]).get(), 2.0 * (np.arange(1024) + start)
        )
    assert framefuse.stats().graphs == 1


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_loop_goes_out_as_graphs_and_never_waits(simulated, mode):
    simulated.check(diffuse, np.arange(40.0), 96, exact=True, mode=mode)
    calls = simulated.cupy.driver.calls
    assert calls["cuGraphLaunch"] == 3 and calls["cuLaunchKernel"] == 48
    assert not calls["cuStreamSynchronize"]


def test_graphs_can_be_turned_off(simulated):
    simulated.check(diffuse, np.arange(40.0), 60, options={"cuda_graphs": False})
    assert not simulated.cupy.driver.calls["cuGraphLaunch"]


def test_the_current_stream_and_device_are_honoured(simulated):
    compiled, x = simulated.compile(lambda x: x + 1), simulated.place(np.ones(20))
    simulated.cupy.cuda.stream = 77
    compiled(x)
    simulated.cupy.cuda.device = 1
    assert compiled(x).get()[0] == 2
    assert simulated.cupy.driver.streams == {77}
    assert simulated.cupy.driver.calls["cuLaunchKernel"] == 1


def test_threads_on_their_own_streams(gpu):
    compiled, start = gpu.compile(diffuse), np.arange(100_000.0)
    compiled(gpu.place(start), 100)
    results = []

    def work():
        with gpu.cupy.cuda.Stream(non_blocking=True):
            results.extend(compiled(gpu.place(start), 100).get() for _ in range(5))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    expected = diffuse(start, 100)
    assert len(results) == 20 and all(np.array_equal(result, expected) for result in results)


def test_more_than_two_billion_elements(gpu):
    x = gpu.cupy.zeros(2**31 + 5, np.int8)
    x[-2] = 3
    y, total = gpu.compile(lambda x: (x + 1, x.sum()))(x)
    assert y[-3:].get().tolist() == [1, 4, 1] and total.get() == 3


def test_a_failed_allocation_raises_memory_error(gpu):
    with pytest.raises(MemoryError):
        gpu.compile(lambda x: x[:, None] + x)(gpu.cupy.ones(400_000))


def test_autotuning_leaves_the_inputs_alone_and_is_remembered(gpu):
    def f(x):
        x *= 2
        return x.sum(axis=0)

    x = np.random.default_rng(0).random((700, 900))
    gpu.check(f, x, mode="max-autotune")
    framefuse.reset()
    with mock.patch.object(compiler.workers, "run_jobs", side_effect=AssertionError):
        gpu.check(f, x, mode="max-autotune")


@pytest.mark.parametrize("mode", [None, "max-autotune"])
def test_a_large_product_is_measured_against_the_library(gpu, caplog, mode):
    a, b = np.random.default_rng(0).random((2, 2, 600, 600)).astype(np.float16)
    with caplog.at_level(logging.DEBUG, "framefuse.cache"):
        gpu.check(lambda a, b: a @ b[0].T + 1, a, b, mode=mode, library_calls=None)
    assert "us in CuPy" in caplog.text


@pytest.mark.parametrize(
    "faults, sentence",
    [
        ({"version": 11080}, r"supports CUDA 11\.8 but .* need CUDA 12\.0: update the driver"),
        ({"capability": (7, 0)}, r"Simulated has compute capability 7\.0 but .* 8\.0 or newer"),
    ],
)
def test_an_unusable_gpu_is_named_before_any_launch(faults, sentence):
    pytest.importorskip("triton")
    with simulated_gpu.simulate(**faults) as cupy:
        with pytest.raises(framefuse.BackendCompilerFailed, match=sentence):
            framefuse.compile(lambda x: x + 1)(cupy.asarray(np.ones(9)))
        assert not cupy.driver.calls["cuModuleLoadData"]


def test_a_driver_older_than_the_kernel_image_is_named():
    with simulated_gpu.simulate(version=12040):
        with pytest.raises(framefuse.FramefuseError, match=r"CUDA 12\.4 but .* CUDA 13\.0"):
            driver.Module(driver.device(0), b"1", "kernel", 0, "13.0")


def test_without_triton_it_warns_once_and_runs_uncompiled():
    compiler.triton_version.cache_clear()
    compiled = framefuse.compile(lambda x: x + 1, backend="triton")
    with mock.patch.dict(sys.modules, triton=None), framefuse.config.patch(suppress_errors=True):
        with pytest.warns(UserWarning, match=r"pip install 'framefuse\[gpu\]'"):
            assert compiled(np.ones(9))[0] == 2


def test_a_kernel_that_fails_tritons_layout_pass_is_built_without_it():
    pytest.importorskip("triton")
    script = """
from unittest import mock
from triton._C.libtriton import passes
from framefuse.backends.triton import compiler, source
text = source.function_text("fill", ["a"], ["tl.store(a + tl.arange(0, 256), 1)"])
kernel = source.KernelSource(text, "fill", ("*i32",), (True,), 4)
with mock.patch.object(passes.ttgpuir, "add_remove_layout_conversions", side_effect=RuntimeError):
    print(b"ELF" in compiler._build(kernel, 90))
"""
    assert run_python("-c", script).stdout == "True\n"


@pytest.mark.parametrize(("function", "calls"), [(lambda x: x @ x.T, 1), (lambda x: np.cov(x), 0)])
def test_a_lost_contest_gives_cupy_only_a_product(simulated, function, calls):
    def plan_only(graph, example_inputs):
        backend._plan(graph, "cupy", None)
        return lambda x: (0, x)

    with mock.patch.object(contest.Contest, "is_won", return_value=False):
        framefuse.compile(function, backend=plan_only)(
            simulated.cupy.asarray(np.ones((40, 50_000)))
        )
    assert framefuse.stats().library_calls == calls
