"""Times measured on a GPU: as a table, as JSON, and as a plot."""

from __future__ import annotations

import io
import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opt_fuse.support.errors import OptFuseError
from opt_fuse.support.files import replace_file

FORMAT_VERSION = 1
NO_GPU = "There is no GPU here, so nothing was timed and there are no times to report."
MODES = {"eager_us": "without a graph", "graph_us": "replayed from a graph"}


@dataclass
class Results:
    gpu: str | None
    rows: list[dict[str, Any]] = field(default_factory=list)

    def add(self, name: str, m: int | None, fields: dict[str, Any]) -> None:
        """One contender at one M: its times under the keys of `MODES`, or a `note` on why not."""
        self.rows.append({"name": name, "m": m, **fields})

    def table(self) -> str:
        lines = [f"{'M':>6}  {'':<24}{'eager µs':>10}{'graph µs':>10}   measured on {self.gpu}"]
        for row in self.rows:
            times = "".join(
                f"{row[mode]:10.1f}" if row.get(mode) else f"{'-':>10}" for mode in MODES
            )
            lines.append(f"{row['m'] or '':>6}  {row['name']:<24}{times}   {row.get('note', '')}")
        return "\n".join(line.rstrip() for line in lines)

    def save(self, json_path: str | None, plot_path: str | None) -> None:
        """Write the JSON, and the plot if there is anything to draw."""
        if json_path:
            document = {"version": FORMAT_VERSION, "gpu": self.gpu, "rows": self.rows}
            replace_file(json_path, json.dumps(document, indent=1) + "\n")
        if plot_path and any(row.get(mode) for row in self.rows for mode in MODES):
            Path(plot_path).write_bytes(self._plot(os.path.splitext(plot_path)[1][1:] or "svg"))

    def _plot(self, kind: str) -> bytes:
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise OptFuseError("a plot needs matplotlib: install the [plot] extra") from None
        figure = Figure(figsize=(11, 4.5), layout="constrained")
        if kind not in figure.canvas.get_supported_filetypes():
            raise OptFuseError(f"cannot draw a .{kind} file; try .svg or .png")
        panels = figure.subplots(1, len(MODES), sharey=True)
        for panel, (mode, title) in zip(panels, MODES.items(), strict=True):
            panel.set_title(f"{self.gpu}, {title}")
            for name in dict.fromkeys(row["name"] for row in self.rows):
                rows = [row for row in self.rows if row["name"] == name]
                times = [row.get(mode) or math.nan for row in rows]
                if rows[0]["m"] is None:
                    panel.bar(name, times[0], label=name)
                else:
                    panel.plot([row["m"] for row in rows], times, marker="o", label=name)
                    panel.set(xlabel="M", yscale="log")
                    panel.set_xscale("log", base=2)
        panels[0].set_ylabel("µs for each call")
        panels[0].legend()
        drawing = io.BytesIO()
        figure.savefig(drawing, format=kind)
        return drawing.getvalue()
