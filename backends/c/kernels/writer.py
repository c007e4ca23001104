"""The text of a kernel's C functions: names, blocks, working memory and outlined tasks."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

import attrs

_STACK_BYTES = 1 << 15  # the largest array that goes on the stack
_NAME = re.compile(r"\b[a-z]+\d+\b")


class Code(NamedTuple):
    """A value, in a form that is cheap to repeat."""

    text: str
    is_vector: bool = False


@attrs.define
class _Function:
    lines: list[str] = attrs.Factory(list)
    arrays: list[str] = attrs.Factory(list)
    allocations: dict[str, str] = attrs.Factory(dict)
    depth: int = 1

    def text(self, header: str, opening: list[str]) -> str:
        opening = [*opening, "int status = 0;", *self.arrays]
        closing = []
        if self.allocations:
            opening += self.allocations.values()
            closing = [f"if ({name}) ff_free({name});" for name in self.allocations]
            opening.append(f"if (!({' && '.join(self.allocations)})) {{")
            opening += ["  status = FF_NO_MEMORY;", "  goto done;", "}"]
            closing.insert(0, "done:")
        closing.append("return status;")
        body = [*(f"  {line}" for line in opening), *self.lines, *(f"  {line}" for line in closing)]
        return "\n".join([f"{header} {{", *body, "}", ""])


class Writer:
    """Every name is a prefix of letters and a serial number, so it is unique in the kernel."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._types: dict[str, str] = {}
        self._function = _Function()
        self._tasks: list[str] = []

    def fresh(self, prefix: str, c_type: str) -> str:
        name = f"{prefix}{len(self._types)}"
        self._types[name] = c_type
        return name

    def line(self, text: str) -> None:
        self._function.lines.append("  " * self._function.depth + text)

    def let(self, c_type: str, value: str, prefix: str = "t") -> str:
        name = self.fresh(prefix, c_type)
        self.line(f"{c_type} {name} = {value};")
        return name

    def array(self, c_type: str, length: int, itemsize: int, prefix: str) -> str:
        """Memory that is private to one call of the current function."""
        name = self.fresh(prefix, f"{c_type} *")
        if length * itemsize <= _STACK_BYTES:
            aligned = "__attribute__((aligned(64)))"
            self._function.arrays.append(f"{c_type} {name}[{max(length, 1)}] {aligned};")
        else:
            allocation = f"{c_type} *{name} = ff_malloc({length * itemsize});"
            self._function.allocations[name] = allocation
        return name

    @contextlib.contextmanager
    def block(self, header: str = "") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._function.depth += 1
        yield
        self._function.depth -= 1
        self.line("}")

    @contextlib.contextmanager
    def count(self, start: object, stop: object, step: int = 1, prefix: str = "k") -> Iterator[str]:
        name = self.fresh(prefix, "int64_t")
        advance = f"{name}++" if step == 1 else f"{name} += {step}"
        with self.block(f"for (int64_t {name} = {start}; {name} < {stop}; {advance})"):
            yield name

    @contextlib.contextmanager
    def task(self, chunks: str) -> Iterator[None]:
        """What is written inside runs on the pool, for each `chunk`, with copies of outer names."""
        outer, visible = self._function, dict(self._types)
        self._function = inner = _Function()
        yield
        self._function = outer
        used = set(_NAME.findall("\n".join(inner.lines)))
        shared = {name: c_type for name, c_type in visible.items() if name in used}
        task = f"{self._name}_task{len(self._tasks)}"
        fields = " ".join(f"{c_type} {name};" for name, c_type in shared.items())
        opening = [f"const struct {task} *shared = context;"]
        opening += [f"{c_type} {name} = shared->{name};" for name, c_type in shared.items()]
        header = f"static int {task}(void *context, int64_t chunk)"
        self._tasks.append(f"struct {task} {{ {fields} }};\n{inner.text(header, opening)}")
        context = self.let(f"struct {task}", f"{{{', '.join(shared)}}}", "context")
        self.line(
            f"status |= {chunks} == 1 ? {task}(&{context}, 0)"
            f" : ff_parallel({task}, &{context}, {chunks});"
        )

    def source(self, header: str) -> str:
        return "".join([*self._tasks, self._function.text(header, [])])
