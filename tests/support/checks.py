"""The assertion that most tests need: compiled equals plain, and it really was compiled."""

import copy

import attrs
from compare import Comparison

import framefuse


def check(fn, *args, **expectations):
    """`check_made` on deep copies of `args`. Copying separates views, and makes them dense."""
    return check_made(fn, lambda: copy.deepcopy(args), **expectations)


def check_made(
    fn,
    make_args,
    *,
    backend="c",
    fullgraph=True,
    kernels=None,
    library_calls=None,
    exact=False,
    rtol=None,
    raises=(),
    **compile_arguments,
):
    """Call `fn` plain and compiled, each on its own `make_args()`, and compare all that they did.

    kernels, library_calls: how many the compiled call must generate, if given.
    exact: floats must match bit for bit.
    raises: the exception class that both calls must raise.
    Returns the compiled call's result.
    """
    compiled = framefuse.compile(fn, backend=backend, fullgraph=fullgraph, **compile_arguments)
    plain_args, compiled_args = make_args(), make_args()
    want = _outcome(fn, plain_args, raises)
    before = attrs.asdict(framefuse.stats())
    got = _outcome(compiled, compiled_args, raises)
    added = {name: count - before[name] for name, count in attrs.asdict(framefuse.stats()).items()}

    comparison = Comparison(exact, rtol)
    comparison.check(want, got, "result")
    comparison.check(plain_args, compiled_args, "arguments")
    assert not raises or isinstance(want, raises), "the plain call did not raise"
    assert framefuse.stats().graphs >= 1, "nothing was compiled"
    assert added["fallbacks"] == 0
    assert kernels is None or added["kernels"] == kernels
    assert library_calls is None or added["library_calls"] == library_calls
    return got


def _outcome(fn, args, raises):
    try:
        return fn(*args)
    except raises as error:
        return error
