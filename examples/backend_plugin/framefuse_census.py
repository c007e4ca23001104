"""A backend that says what each graph does, and leaves the compiling to another."""

import framefuse


def census(graph, example_inputs, *, mode=None, options=None):
    calls = [node.call for node in graph.nodes if node.call is not None]
    lowered = sum(call.expansion is not None for call in calls)
    print(f"{graph.name}: {len(calls)} calls, of which {lowered} can be fused")

    inner = framefuse.get_backend((options or {}).get("then", "auto"))
    return inner(graph, example_inputs)
