"""Every acceptance case for PyTorch, with all that can be fused."""

import pytest
from casekit import FOLDER, load
from verdicts import Trial, judge

CASES = [case for case in load([FOLDER.with_name("torch_cases")]) if case.name.startswith("torch_")]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name.replace("::", "."))
def test_case_holds(case, always_fuse):
    if not case.can_run:
        pytest.skip(f"needs {', '.join(case.needs)}")
    verdict, detail = judge(case, Trial())
    assert verdict == "ok", f"{verdict}: {detail}"
