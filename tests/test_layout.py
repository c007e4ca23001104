"""A folder imports only from the floors below it, and importing framefuse stays light."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
FLOORS = {"api": 2, "tracer": 1, "backends": 1, "graph": 0, "runtime": 0}
HEAVY = {"sympy", "triton", "cupy", "torch", "scipy", "numba", "jax", "pandas"}
PEERS = ("numba", "jax", "torch._dynamo", "torch._inductor")


def imports(folder):
    """Each module or name that the folder imports, with the place that does."""
    for path in sorted((ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                names = [f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names]
            else:
                continue
            yield from ((name, f"{path.relative_to(ROOT)}:{node.lineno}") for name in names)


def folder_of(name):
    package, _, rest = name.partition(".")
    if package != "framefuse":
        return None
    return part if (part := rest.partition(".")[0]) in FLOORS else "api"


@pytest.mark.parametrize("folder", FLOORS)
def test_imports_only_from_floors_below(folder):
    upward = [
        f"{place} imports {name}"
        for name, place in imports(folder)
        if folder_of(name) not in (None, folder) and FLOORS[folder_of(name)] >= FLOORS[folder]
    ]
    assert not upward


@pytest.mark.parametrize("folder", FLOORS)
def test_imports_are_absolute_and_name_no_other_compiler(folder):
    forbidden = (".", *(f"{peer}." for peer in PEERS))
    assert not [place for name, place in imports(folder) if f"{name}.".startswith(forbidden)]


def test_importing_framefuse_imports_no_heavy_package():
    script = "import sys, framefuse; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "framefuse" in modules
    assert not HEAVY.intersection(modules)


def test_a_first_call_loads_only_what_it_needs():
    script = "import sys, numpy, framefuse; framefuse.compile(lambda x: x + 1)(numpy.ones(3))"
    output = subprocess.check_output([sys.executable, "-c", f"{script}; print(*sys.modules)"])
    unneeded = ("backends.debug", "backends.torch", "backends.triton", "dialects.torch", "_cli")
    loaded = output.decode().split()
    assert "framefuse.backends.c" in loaded
    assert not [name for name in loaded if name in HEAVY or name.endswith(unneeded)]
