import logging

import pytest

from framefuse.backends.plan.ops import Checkpoint


@pytest.fixture
def hand_overs(monkeypatch):
    """A list that gets an entry each time native code leaves the rest of a call to replay."""
    taken = []

    def record(name):
        build = getattr(Checkpoint, name).func

        def get(checkpoint):
            taken.append(name)
            return build(checkpoint)

        monkeypatch.setattr(Checkpoint, name, property(get))

    for name in ("resume", "resume_raising", "resume_after"):
        record(name)
    return taken


@pytest.fixture
def generated(caplog):
    """A function that gives the C source of the latest graph."""
    caplog.set_level(logging.DEBUG, "framefuse.output_code")
    return lambda: caplog.records[-1].getMessage()
