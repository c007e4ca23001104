"""Dialects map a library's calls onto the graph, each with its own promotion rules.

A dialect knows nothing of the tracer. It sees graph values and constants, nested in tuples, lists,
dicts and slices, and answers in the same terms. It raises `NoRule` for a call that it cannot keep
in the graph, and `WouldRaise` for one that is certain to raise.
"""
