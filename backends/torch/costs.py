"""Whether a group is faster as a kernel than as torch's own calls."""

from __future__ import annotations

from typing import NamedTuple

from framefuse.backends.torch.groups import Group, is_tensor, is_view
from framefuse.graph import sizes


class Costs(NamedTuple):
    """In nanoseconds."""

    call: int  # of one of torch's
    byte: float  # of writing a temporary and reading it back
    launch: int
    tensor: int  # of each that a kernel is given
    recording: int  # of a `torch.autograd.Function`, both ways
    least_gain: int  # that repays the time to compile


COSTS = {
    "cpu": Costs(call=1500, byte=0.04, launch=1500, tensor=900, recording=25_000, least_gain=3000),
    "cuda": Costs(call=6000, byte=0.0008, launch=7000, tensor=600, recording=50_000, least_gain=0),
}
_BACKWARD_CALLS = 2  # that torch makes for each forward one


def is_worth_fusing(group: Group) -> bool:
    computing = [node for node in group.nodes if not is_view(node)]
    if len(computing) < 2:
        return False
    costs = COSTS[group.device]
    made = [(node.results or node.writes)[0].type for node in computing]
    traffic = [sizes.estimate(kind.size) * kind.element.itemsize for kind in made]
    plain = len(computing) * costs.call + sum(traffic) * costs.byte
    given = sum(map(is_tensor, group.inputs)) + len(group.outputs)
    fused = costs.launch + given * costs.tensor + max(traffic) * costs.byte
    if group.is_recorded:
        plain, fused = plain * (1 + _BACKWARD_CALLS), 2 * fused + costs.recording
    return plain - fused > costs.least_gain
