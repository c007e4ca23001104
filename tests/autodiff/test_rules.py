"""Every rule agrees with finite differences, on the rows of rules.txt."""

import ast
import math
import re
from pathlib import Path

import numpy as np
import pytest
from gradients import check_gradient
from scipy import linalg, ndimage, signal, special

from framefuse.graph import ops
from framefuse.graph.autodiff import rules
from framefuse.graph.autodiff.activity import FLAT

LINES = Path(__file__).with_name("rules.txt").read_text().splitlines()
ROWS = {number: line for number, line in enumerate(LINES, 1) if line and line[0] != "#"}

_rng = np.random.default_rng(3)
_SHAPES = {"a": (3, 4), "b": (3, 4), "c": (2, 3, 4), "m": (4, 4), "u": 10, "v": 4, "w": 4}
INPUTS = {name: _rng.normal(size=shape) for name, shape in _SHAPES.items()}
INPUTS |= {name: _rng.uniform(0.1, 0.9, (3, 4)) for name in "pq"} | {"s": 1.3, "t": 0.4}
INPUTS["m"] += 3 * np.eye(4)
CONSTANTS = {"i": np.array([2, 0, -1, 2]), "a0": float(INPUTS["a"][0, 0])}
WEIGHTS = _rng.normal(size=300)


def weighed(*results):
    """A scalar that every element of every result has its own share in."""
    total = 0.0
    for start, result in enumerate(results):
        flat = np.ravel(result)
        share = (flat * WEIGHTS[start : start + flat.size]).sum()
        total = total + (share * (1 + 2j)).real
    return total


def function_of(row):
    *statements, results = row.split("; ")
    named = {node.id for node in ast.walk(ast.parse(row)) if isinstance(node, ast.Name)}
    names = sorted(named & INPUTS.keys())
    body = "; ".join([*statements, f"return weighed({results})"])
    namespace = {"np": np, "math": math, "special": special, "linalg": linalg}
    namespace |= {"ndimage": ndimage, "signal": signal, "weighed": weighed, **CONSTANTS}
    exec(f"def row({', '.join(names)}): {body}", namespace)
    return namespace["row"], [INPUTS[name] for name in names]


@pytest.mark.filterwarnings("error", "ignore:numpy.fix is deprecated")
@pytest.mark.parametrize("line", ROWS)
def test_row(line):
    fn, args = function_of(ROWS[line])
    check_gradient(fn, *args)


def test_every_primitive_on_floats_has_a_rule():
    def on_floats(op):
        return op.ufunc is None or any(loop.endswith("->d") for loop in op.ufunc.types)

    own = [op for op in ops.OPS.values() if hasattr(np, op.name) and op.ufunc]  # not a backend's
    own += [op for op in vars(ops).values() if isinstance(op, ops.Op)]
    elementwise = [op for op in own if op.kind is ops.Kind.ELEMENTWISE]
    names = {op.name for op in elementwise if on_floats(op)}
    names -= {"to_bfloat16", "from_bfloat16", "held"}  # the PyTorch backend takes these out
    assert names <= {*rules.PARTIALS, *FLAT}
    arrays = {op for op in own if op.kind is ops.Kind.ARRAY}
    assert arrays - {*rules.arrays.READS} == {ops.EMPTY, ops.IOTA, ops.ARG_REDUCE}


def test_every_rule_for_a_call_has_a_row():
    words = set(re.findall(r"\w+", " ".join(ROWS.values())))
    names = [*rules.CALL_PARTIALS, *rules.library.RULES]
    assert not [name for name in names if name.rpartition(".")[2] not in words]
