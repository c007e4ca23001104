"""The verifier, the printer, pruning, and replay from the middle of a graph."""

import numpy as np
import pytest

import framefuse
from framefuse.graph import ops
from framefuse.graph.ir import Value
from framefuse.graph.liveness import Liveness
from framefuse.graph.replay import resume_function
from framefuse.graph.sizes import Symbol
from framefuse.graph.types import FLOAT
from framefuse.graph.verify import InvalidGraph, verify


def graph_of(fn, *args, **arguments):
    graphs = []

    def keep(graph, example_inputs):
        graphs.append(graph)
        return graph

    framefuse.compile(fn, backend=keep, fullgraph=True, **arguments)(*args)
    (graph,) = graphs
    return graph


def first(graph, op):
    return next(node for node in graph.nodes if node.op is op)


def running_total(x):
    total = 0.0
    for i in range(len(x)):
        if x[i] > 0:
            total += float(x[i])
    return total


def use_a_stray_value(graph):
    first(graph, ops.EXIT).args = (Value(FLOAT),)


def drop_a_carried_value(graph):
    first(graph, ops.LOOP).args = first(graph, ops.LOOP).args[:1]


def carry_another_type(graph):
    first(graph, ops.LOOP).args = (first(graph, ops.LOOP).args[0], 0)


def fall_off_the_end(graph):
    graph.body.nodes.pop()


def index_by_an_unbound_symbol(graph):
    primitives = (p for node in graph.nodes if node.call for p in node.call.expansion or ())
    next(p for p in primitives if p.op is ops.LOAD).kwargs["index"] = (Symbol(),)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (use_a_stray_value, "not in scope"),
        (drop_a_carried_value, "wrong number of values"),
        (carry_another_type, "wrong type"),
        (fall_off_the_end, "out of place"),
        (index_by_an_unbound_symbol, "symbol that nothing binds"),
    ],
)
def test_the_verifier_names_the_fault(damage, complaint):
    graph = graph_of(running_total, np.ones(100))
    verify(graph)
    damage(graph)
    with pytest.raises(InvalidGraph, match=complaint):
        verify(graph)


def test_a_graph_prints_with_the_users_names():
    text = str(graph_of(lambda prices, rate: np.exp(prices) * rate, np.ones(3), 0.5))
    assert all(word in text for word in ("prices", "rate", "exp", "float64"))


def test_unused_work_and_inputs_go_but_what_may_raise_stays():
    def f(x, unused, index):
        np.sin(unused)
        x[index]
        return x + 1

    graph = graph_of(f, np.ones(3), np.ones(3), np.array([1]))
    assert {value.name for value in graph.inputs} == {"x", "index"}
    assert sum(node.op is ops.CALL for node in graph.nodes) == 2


def test_a_captured_array_is_kept_for_its_size_alone():
    table = np.ones(5)
    graph = graph_of(lambda x: x + np.zeros(len(table)).sum(), np.ones(3), dynamic=True)
    assert "table" in {value.name for value in graph.inputs}


def test_replay_goes_on_from_the_middle_of_a_loop():
    x = np.sin(np.arange(100.0))
    graph = graph_of(running_total, x)
    body = first(graph, ops.LOOP).region
    known = dict(zip((*graph.inputs, *body.params), (x, 60, 1000.0), strict=True))
    given = [value for value in known if value in Liveness(graph).before[body.nodes[0]]]
    resumed = resume_function(graph, body.nodes[0], given)
    _, total = resumed(*map(known.get, given))
    assert total == pytest.approx(1000 + running_total(x[60:]))
