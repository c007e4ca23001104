"""A seeded slice of the fuzzer, and proof that the fuzzer can see a fault and shrink it."""

import subprocess
import sys

import attrs
import numpy as np
import pytest
from fuzz.oracle import Setup, judge
from fuzz.programs import generate
from fuzz.shrink import script, shrink

import framefuse
from framefuse.backends.debug.tape import rewrite

PROGRAM = """
def f(a, b):
    v1 = b + 1
    v2 = np.{}(a) * 3
    return v1, v2 - a
def inputs_0():
    a = data(0, np.float64, (5,), "plain") ** 2
    b = a * 2
    return locals()
DYNAMIC = None
"""


def off_by(ulps):
    """A backend whose square roots and logarithms are too large by that many last places."""

    def nudged(node):
        if (target := node.call.target) not in (np.sqrt, np.log):
            return node
        call = attrs.evolve(node.call, target=lambda x: target(x) + ulps * np.spacing(target(x)))
        return attrs.evolve(node, call=call)

    return Setup(lambda graph, example_inputs: rewrite(graph, nudged))


@pytest.mark.parametrize(("backend", "seeds"), [("eager", range(100)), ("c", range(100, 130))])
def test_random_programs_agree(backend, seeds):
    verdicts = {seed: judge(generate(seed), Setup(backend, plain_seconds=0.2)) for seed in seeds}
    assert not {seed: verdict.detail for seed, verdict in verdicts.items() if verdict.failed}
    assert sum(verdict.ran == "natively" for verdict in verdicts.values()) > len(seeds) / 4


@pytest.mark.parametrize(
    ("function", "ulps", "kind"), [("sqrt", 1, "wrong"), ("log", 4, "ok"), ("log", 200, "wrong")]
)
def test_tolerance_follows_the_promise(function, ulps, kind):
    assert judge(PROGRAM.format(function), off_by(ulps)).kind == kind
    assert framefuse.stats().graphs == 1


def test_a_failure_shrinks_to_a_script_that_runs():
    small = shrink(PROGRAM.format("sqrt"), lambda source: judge(source, off_by(1)).failed, 30)
    assert small.startswith("def f(a):\n    v2 = np.sqrt(a)\n    return v2\n")
    output = subprocess.check_output([sys.executable, "-c", script(small, "", "eager")], text=True)
    assert output.count("result array(") == 2
