"""Every acceptance case, on the C backend and on replay."""

import pytest
from casekit import load
from verdicts import Trial, judge

# Cases that are not compiled as their file asks, and why. Their results must still be right.
KNOWN_BREAKS: dict[str, str] = {}


@pytest.mark.parametrize("backend", ["eager", "c"])
@pytest.mark.parametrize("case", load(), ids=lambda case: case.name.replace("::", "."))
def test_case_holds(case, backend):
    if not case.can_run:
        pytest.skip(f"needs {', '.join(case.needs)}")
    verdict, detail = judge(case, Trial(backend=backend, breaks=case.name in KNOWN_BREAKS))
    assert verdict == "ok", f"{verdict}: {detail}"


def test_known_breaks_still_break():
    cases = {case.name: case for case in load()}
    held = [name for name in KNOWN_BREAKS if judge(cases[name], Trial(backend="eager"))[0] == "ok"]
    assert not held, "these hold now, so take them out of KNOWN_BREAKS"
