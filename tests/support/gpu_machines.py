"""The places where the Triton backend can run, and one check that works in all of them."""

import contextlib
from unittest import mock

import attrs
import pytest
import simulated_gpu
from compare import Comparison
from gpukit import has_gpu, to_device, to_host

import framefuse
from framefuse.backends.triton import compiler, programs

WITHOUT_GPU = ["interpreter", "simulated cupy"]
WITH_GPU = ["gpu numpy", "gpu cupy"]


@attrs.define
class Machine:
    """`cupy` is None where the arrays are NumPy's. `sources` collects the kernels made."""

    cupy: object
    sources: list = attrs.Factory(list)

    def place(self, args):
        return to_device(args, self.cupy.asarray if self.cupy else lambda x: x.copy(order="K"))

    def compile(self, fn, **options):
        return framefuse.compile(fn, backend="triton", fullgraph=True, **options)

    def check(self, fn, *args, kernels=None, library_calls=0, exact=False, rtol=None, **options):
        """Compiled equals plain, in results and arguments, on the same library's arrays."""
        plain, own = self.place(args), self.place(args)
        before = framefuse.stats()
        want, got = fn(*plain), self.compile(fn, **options)(*own)
        Comparison(exact, rtol).check(to_host((want, plain)), to_host((got, own)))
        after = framefuse.stats()
        assert after.graphs and not after.fallbacks
        assert kernels is None or after.kernels - before.kernels == kernels
        assert library_calls is None or after.library_calls - before.library_calls == library_calls
        return got


@contextlib.contextmanager
def machine_named(name):
    """Where there is no GPU, every kernel that was made is also compiled for sm_90."""
    pytest.importorskip("triton")
    if name in WITH_GPU and not has_gpu():
        pytest.skip("needs a GPU and CuPy")
    if name in WITHOUT_GPU and compiler.triton_version().startswith("3.6"):
        pytest.skip("this Triton's interpreter does not run on NumPy 2.4")
    load = programs.Builder.load

    def load_and_collect(builder, rendered):
        machine.sources += [source for program in rendered for source in program.sources]
        return load(builder, rendered)

    with contextlib.ExitStack() as stack:
        interpret = str(int(name == "interpreter"))
        stack.enter_context(mock.patch.dict("os.environ", TRITON_INTERPRET=interpret))
        stack.enter_context(mock.patch.object(programs.Builder, "load", load_and_collect))
        if name == "simulated cupy":
            machine = Machine(stack.enter_context(simulated_gpu.simulate()))
        else:
            machine = Machine(pytest.importorskip("cupy") if name == "gpu cupy" else None)
        yield machine
    if name in WITHOUT_GPU:
        images = compiler.compile_sources(list(dict.fromkeys(machine.sources)), 90)
        assert all(image.cubin.startswith(b"\x7fELF") for image in images)


def machines(*names):
    """A fixture that runs a test on each of these."""

    @pytest.fixture(params=names)
    def machine(request):
        with machine_named(request.param) as opened:
            yield opened

    return machine
