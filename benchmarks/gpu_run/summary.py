"""A run's JSON as a short text."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from gpu_run.report import FAILURES

Row = dict[str, Any]
_MOST_LISTED = 12


def summary(document: dict[str, Any]) -> str:
    stages = document["stages"]
    lines = [f"{document['card'] or 'The card is unknown'}, in {document['seconds']:.0f} s"]
    for stage, rows in stages.items():
        counts = collections.Counter(row["status"] for row in rows)
        if stage != "machine" or not document["card"]:
            counted = ", ".join(f"{count} {status}" for status, count in counts.items())
            lines += ["", f"{stage}: {counted or 'nothing'}"]
        done = [row for row in rows if row["status"] in ("passed", "outside")]
        if stage in _TABLES and done:
            lines += (f"  {line}".rstrip() for line in _TABLES[stage](done))
        lines += _listed(rows, FAILURES)
        lines += _skip_reasons(rows)
    if document["not_started"]:
        lines += ["", f"There was no time for: {', '.join(document['not_started'])}"]
    if warning := document["rehearsal"]:
        lines = [warning, "", *lines, "", warning]
    return "\n".join(lines)


def _listed(rows: Sequence[Row], statuses: Sequence[str]) -> Iterator[str]:
    chosen = [row for row in rows if row["status"] in statuses]
    for row in chosen[:_MOST_LISTED]:
        yield f"  {row['status'].upper()} {row['name']}: {row.get('note', '')}"[:200]
    if len(chosen) > _MOST_LISTED:
        yield f"  and {len(chosen) - _MOST_LISTED} more"


def _skip_reasons(rows: Sequence[Row]) -> Iterator[str]:
    reasons = collections.Counter(row["note"] for row in rows if row["status"] == "skipped")
    for reason, count in reasons.most_common(_MOST_LISTED):
        yield f"  {count} skipped: {reason}"[:200]


def _w8a8(rows: Sequence[Row]) -> Iterator[str]:
    sizes = list(dict.fromkeys(row["m"] for row in rows))
    yield "microseconds from Python / from a graph / from a graph with a cold cache"
    yield f"{'':<20}" + "".join(f"{f'M = {m}':>23}" for m in sizes)
    for contender in dict.fromkeys(row["contender"] for row in rows):
        cells = {
            row["m"]: "/".join(f"{row[key]:.1f}" for key in ("eager_us", "graph_us", "cold_us"))
            for row in rows
            if row["contender"] == contender
        }
        yield f"{contender:<20}" + "".join(f" {cells.get(m, '-'):>22}" for m in sizes)


def _hardware(rows: Sequence[Row]) -> Iterator[str]:
    yield f"{'':<44}{'measured':>10}{'table':>10}{'model':>10}"
    for row in rows:
        figures = (row.get(key) for key in ("measured", "table", "model"))
        cells = "".join(f"{'-':>10}" if each is None else f"{each:10.2f}" for each in figures)
        yield f"{row['name']:<44}{cells}  {row['unit']}"


def _emulator(rows: Sequence[Row]) -> Iterator[str]:
    exact = [row for row in rows if row["is_exact"]]
    yield f"{len(exact)} exact cases agree, in {sum(row['elements'] for row in exact)} elements"
    if moved := sum(bool(row["different"]) for row in exact):
        yield f"in {moved} of them, only under settings that are not the default"
    if nans := sum(bool(row["other_nan_bits"]) for row in exact):
        yield f"in {nans} of them, a NaN has other bits"
    if len(exact) < len(rows):
        yield f"{'the card against the default settings':<40}{'equal':>8}{'most ulps':>12}"
    for row in (row for row in rows if not row["is_exact"]):
        equal = 1 - row["different"] / row["elements"]
        where = f"{row['outside']} OUTSIDE the corners" if row["outside"] else "between the corners"
        yield f"{row['name']:<40}{equal:8.1%}{row['most_ulps']:12}  {where}"


def _predictions(rows: Sequence[Row]) -> Iterator[str]:
    yield "microseconds predicted / measured from a graph with a cold cache (launches)"
    ratios = []
    for row in rows:
        cells = []
        for form, times in row["forms"].items():
            predicted, measured = times["predicted_us"], times["cold_us"]
            cells.append(f"{form} {predicted:.1f}/{measured:.1f} ({len(times['launches'])})")
            ratios += [predicted / measured] if measured else []
        yield f"{row['name']:<28}" + "".join(f" {cell:<29}" for cell in cells)
    if ratios:
        middle, low, high = statistics.median(ratios), min(ratios), max(ratios)
        yield f"predicted over measured: median {middle:.2f}, from {low:.2f} to {high:.2f}"


def _schedules(rows: Sequence[Row]) -> Iterator[str]:
    yield "microseconds from a graph with a cold cache (launches)"
    for row in rows:
        forms = row["forms"].items()
        cells = (f"{form} {x['cold_us']:.1f} ({len(x['tiles'])})" for form, x in forms)
        yield f"{row['name']:<32}" + "".join(f" {cell:<20}" for cell in cells)


def _layers(rows: Sequence[Row]) -> Iterator[str]:
    yield "microseconds from Python / from a graph (calls)"
    for row in rows:
        cells = []
        for name, found in row["contenders"].items():
            graph = "-" if found["graph_us"] is None else f"{found['graph_us']:.1f}"
            cells.append(f"{name} {found['python_us']:.1f}/{graph} ({found['calls']})")
        yield f"{row['name']:<34}" + "".join(f" {cell:<28}" for cell in cells)


_TABLES = {
    "w8a8": _w8a8,
    "hardware": _hardware,
    "emulator": _emulator,
    "schedules": _schedules,
    "predictions": _predictions,
    "layers": _layers,
}
