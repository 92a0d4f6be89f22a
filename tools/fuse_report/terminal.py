"""A report as plain-text tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from opt_fuse.tools.fuse_report import columns
from opt_fuse.tools.fuse_report.columns import Column, plain
from opt_fuse.tools.fuse_report.model import Kernel, Report, Target

_GAP = "  "


def render_terminal(report: Report, width: int | None = None) -> str:
    """A table wider than `width` is cut into several, each of which starts with the names."""
    title = plain(f"{report.file} with fusion={report.fusion}")
    blocks = [[title, *_table(columns.summary(report))]]
    for target in report.targets:
        blocks += _target(target, width)
    if report.host_calls:
        blocks.append(_table(columns.host_call_rows(report), [False, True, True]))
    return "\n\n".join("\n".join(block) for block in blocks) + "\n"


def _target(target: Target, width: int | None) -> Iterator[list[str]]:
    for when, stage in target.stages.items():
        tables = [_kernel_table(part, stage.kernels) for part in _parts(stage.kernels, width)]
        lines = [line for table in tables for line in ("", *table)][1:]
        for kernel in stage.kernels:
            extras = (columns.counter_text(kernel), plain(kernel.problem or ""))
            lines += [f"{plain(kernel.name)}: {extra}" for extra in extras if extra]
        yield [columns.stage_title(target, when, stage), *lines]
    missed = [f"{_GAP}{columns.note_text(note, str)}" for note in target.missed]
    yield [f"{target.name}, missed fusions:{'' if missed else ' none'}", *missed]


def _parts(kernels: Sequence[Kernel], width: int | None) -> list[list[Column]]:
    name, *others = columns.kernel_columns(kernels)
    if width is not None:
        name = replace(name, spell=lambda text: columns.shortened(text, max(width // 3, 20)))
    parts = [[name]]
    for column in others:
        wider = max(map(len, _kernel_table([*parts[-1], column], kernels)))
        if width is not None and wider > width and len(parts[-1]) > 1:
            parts.append([name])
        parts[-1].append(column)
    return parts


def _kernel_table(shown: Sequence[Column], kernels: Sequence[Kernel]) -> list[str]:
    rows = [[column.cell(kernel) for column in shown] for kernel in kernels]
    header = [column.title for column in shown]
    return _table([header, *rows], [not column.is_text for column in shown])


def _table(rows: Sequence[Sequence[str]], to_right: Sequence[bool] = ()) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = [">" if right else "<" for right in to_right or [False] * len(widths)]
    return [
        _GAP.join(
            f"{cell:{align}{size}}" for cell, align, size in zip(row, aligns, widths, strict=True)
        ).rstrip()
        for row in (rows[0], ["-" * size for size in widths], *rows[1:])
    ]
