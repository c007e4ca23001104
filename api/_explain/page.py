"""A record as HTML, with no script and no other file. All of the user's text is escaped."""

from __future__ import annotations

import linecache
from collections.abc import Iterable, Iterator
from html import escape
from importlib import resources

from framefuse._explain.picture import picture
from framefuse._explain.record import CompiledGraph, Record, Tier
from framefuse._explain.text import (
    duration,
    headline,
    label,
    messages,
    places,
    remark_on_nothing,
    shortened,
    title,
)
from framefuse.backends.plan.printer import format_plan

_MOST_TIMINGS = 20
_CONTEXT = 4  # lines shown around those that were traced


def page(record: Record) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width"><title>framefuse report</title>'
        f"</head><body>{fragment(record)}</body></html>\n"
    )


def fragment(record: Record) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    legend = " ".join(f'<span class="key {tier.name.lower()}">{tier}</span>' for tier in Tier)
    parts = [f"<h1>{headline(record)}</h1>", *(f"<p>{r}</p>" for r in remark_on_nothing(record))]
    for heading, notes in messages(record).items():
        if notes:
            parts += [f"<h2>{heading}</h2>", *(_block(shortened(n.text, record)) for n in notes)]
    parts += _times(record)
    if tiers := record.tiers():
        parts += [f"<h2>Source</h2><p>{legend}</p>", *map(_source, tiers, tiers.values())]
    for number, compiled in enumerate(record.graphs, 1):
        parts += [f"<h2>Graph {number}: {escape(title(compiled))}</h2>", *_graph(compiled, record)]
    return f'<style>{style}</style><div class="framefuse">{"".join(parts)}</div>'


def _times(record: Record) -> Iterator[str]:
    if timings := record.slowest()[:_MOST_TIMINGS]:
        yield '<h2>Time</h2><div class="source"><table>'
        for timing in timings:
            where = shortened(places(timing.node), record)
            cells = map(escape, (duration(timing), where, label(timing.node)))
            bar = f'<meter max="{timings[0].seconds:.9f}" value="{timing.seconds:.9f}"></meter>'
            yield f"<tr>{_cells(*cells, bar)}</tr>"
        yield "</table></div>"


def _cells(*contents: object) -> str:
    return "".join(f"<td>{content}</td>" for content in contents)


def _source(filename: str, tiers: dict[int, Tier]) -> str:
    lines, rows = linecache.getlines(filename), []
    near = {line + step for line in tiers for step in range(-_CONTEXT, _CONTEXT + 1)}
    for number, text in enumerate(lines, 1):
        if number in near:
            tier = tiers.get(number)
            kind = f' class="{tier.name.lower()}"' if tier else ""
            rows.append(f"<tr{kind}>{_cells(number, escape(text.rstrip()), tier or '')}</tr>")
        elif number - 1 in near:
            rows.append("<tr><td>&vellip;</td></tr>")
    table = f"<table>{''.join(rows)}</table>" if rows else "<p>Its source is not available.</p>"
    return f'<h3>{escape(filename)}</h3><div class="source">{table}</div>'


def _graph(compiled: CompiledGraph, record: Record) -> Iterator[str]:
    yield picture(compiled)
    yield _folded("Remarks", (shortened(note.text, record) for note in compiled.remarks), "open")
    yield _folded("Guards", compiled.guards)
    yield _folded("Traced graph", [repr(compiled.graph)])
    yield _folded("After fusion", map(format_plan, compiled.plans))
    yield _folded("Generated code", compiled.code)


def _folded(heading: str, lines: Iterable[str], state: str = "") -> str:
    text = "\n".join(lines)
    return text and f"<details {state}><summary>{heading}</summary>{_block(text)}</details>"


def _block(text: str) -> str:
    return f"<pre>{escape(text)}</pre>"
