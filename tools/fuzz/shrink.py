"""Shrinks a failing program, and writes it as a script that needs nothing else."""

from __future__ import annotations

import ast
import inspect
import time
from collections.abc import Callable, Iterator
from typing import Any

from fuzz import prelude

_MAIN = """
if __name__ == "__main__":
    import framefuse

    framefuse.config.suppress_errors = False
    for function in (f, framefuse.compile(f, backend={backend!r}, dynamic=DYNAMIC)):
        print("plain" if function is f else "compiled")
        for name in [name for name in globals() if name.startswith("inputs_")]:
            inputs = globals()[name]()
            args = [inputs[key] for key in f.__code__.co_varnames[: f.__code__.co_argcount]]
            try:
                print("  result", repr(function(*args)))
            except Exception as error:
                print("  raised", repr(error))
            print("  arguments", args)
"""

Edit = tuple[Any, str, Any]  # set this field of this node to this


def shrink(source: str, still_fails: Callable[[str], bool], seconds: float) -> str:
    """Makes one edit after another for as long as the failure stays, coarse edits first."""
    tree, tried, deadline = ast.parse(source), {source}, time.monotonic() + seconds
    progress = True
    while progress:
        progress = False
        for edits in (_drop_calls, _drop_statements, _simplify_expressions, _drop_inputs):
            position = 0
            while position < len(options := list(edits(tree))) and time.monotonic() < deadline:
                node, field, new = options[position]
                old = getattr(node, field)
                setattr(node, field, new)
                candidate = ast.unparse(ast.fix_missing_locations(tree))
                if candidate not in tried and _is_sound(candidate) and still_fails(candidate):
                    source, progress = candidate, True
                else:
                    setattr(node, field, old)
                    position += 1
                tried.add(candidate)
    return source


def script(source: str, detail: str, backend: str) -> str:
    needed = [
        ast.unparse(node)
        for node in ast.parse(inspect.getsource(prelude)).body[1:]
        if getattr(node, "name", "") in source
    ]
    comment = "".join(f"# {line}\n" for line in detail.splitlines())
    return "\n\n".join([comment, *needed, source, _MAIN.format(backend=backend)])


def _names(tree: ast.AST, context: type) -> set[str]:
    return {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, context)}


def _is_sound(source: str) -> bool:
    """Saves running a program that does not compile, or that reads a variable that has gone."""
    try:
        compile(source, "<fuzzed>", "exec")
    except SyntaxError:
        return False
    function = ast.parse(source).body[0]
    variables = {name for name in _names(function, ast.Load) if name[1:].isdigit()}
    functions = {node.name for node in ast.walk(function) if isinstance(node, ast.FunctionDef)}
    return variables <= _names(function, ast.Store) | functions


def _without(node: ast.AST, field: str, index: int, *instead: Any) -> Edit:
    items = getattr(node, field)
    return node, field, [*items[:index], *instead, *items[index + 1 :]]


def _drop_calls(tree: ast.Module) -> Iterator[Edit]:
    if len(tree.body) > 3:
        yield from (_without(tree, "body", index) for index in range(len(tree.body) - 2, 0, -1))
    if tree.body[-1].value.value is not None:
        yield tree.body[-1], "value", ast.Constant(None)


def _drop_statements(tree: ast.Module) -> Iterator[Edit]:
    function = tree.body[0]
    if isinstance(last := function.body[-1], ast.Return) and last.value is not None:
        yield last, "value", None
        if isinstance(last.value, ast.Tuple):
            yield from ((last, "value", item) for item in last.value.elts)
        for earlier in function.body[:-2]:
            if isinstance(earlier, ast.Assign) and isinstance(name := earlier.targets[0], ast.Name):
                kept = function.body[: function.body.index(earlier) + 1]
                yield function, "body", [*kept, ast.Return(ast.Name(name.id, ast.Load()))]
    for node in ast.walk(function):
        for field in ("body", "orelse"):
            if isinstance(statements := getattr(node, field, None), list):
                for index, statement in reversed(list(enumerate(statements))):
                    yield _without(node, field, index)
                    if isinstance(statement, ast.If | ast.For | ast.While | ast.Try | ast.With):
                        yield _without(node, field, index, *statement.body)


def _simplify_expressions(tree: ast.Module) -> Iterator[Edit]:
    for node in ast.walk(tree.body[0]):
        for field, content in ast.iter_fields(node):
            if isinstance(content, list):
                for index, item in enumerate(content):
                    if isinstance(item, ast.keyword):
                        yield _without(node, field, index)
                    yield from (_without(node, field, index, new) for new in _simpler(item))
            elif field != "func":
                yield from ((node, field, new) for new in _simpler(content))


def _simpler(node: Any) -> Iterator[ast.expr]:
    if not isinstance(node, ast.expr) or isinstance(getattr(node, "ctx", None), ast.Store):
        return
    if (
        isinstance(node, ast.Name | ast.Constant | ast.Slice)
        or ast.unparse(node)[:3] == "np."
        and isinstance(node, ast.Attribute)
    ):
        return
    parts = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Call):
        parts = [getattr(node.func, "value", None), *node.args]
    for part in parts:
        if isinstance(part, ast.expr) and not isinstance(part, ast.Slice):
            if ast.unparse(part) not in ("np", "math"):
                yield part
    if not isinstance(node, ast.Tuple):
        yield ast.Constant(1)


def _drop_inputs(tree: ast.Module) -> Iterator[Edit]:
    function, *calls, _ = tree.body
    used = _names(function, ast.Load) | _names(function, ast.Store)
    parameters = [argument for argument in function.args.args if argument.arg in used]
    yield function.args, "args", parameters
    for call in calls:
        wanted = _names(call, ast.Load) | {argument.arg for argument in function.args.args}
        yield (
            call,
            "body",
            [s for s in call.body[:-1] if _names(s, ast.Store) & wanted] + call.body[-1:],
        )
        sizes = call.body[0].value
        for node in sizes.elts if isinstance(sizes, ast.Tuple) else ():
            yield from ((node, "value", size) for size in (3, 17) if size < node.value)
