"""What a trace reads from outside is told apart by identity."""

import weakref

import numpy as np

from framefuse.runtime.sources import Applied, Fixed
from framefuse.tracer.inputs import Inputs
from framefuse.tracer.shapes import History


def test_an_array_that_a_source_makes_keeps_its_address_until_the_trace_ends():
    made = []

    def make(length):
        array = np.zeros(length)
        made.append(weakref.ref(array))
        return array

    inputs = Inputs(None, (), History(), None)
    read = [inputs.read(Applied(make, Fixed(length))) for length in range(2, 30)]
    assert [variable.value.type.shape for variable in read] == [(n,) for n in range(2, 30)]
    assert all(array() is not None for array in made)
    inputs.release()
    assert all(array() is None for array in made)
