"""The chart of the integer matmul's speed over its fastest peer."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

TOP = 4  # a taller bar is cut off and labelled, or it would flatten the others


def draw(rows: list[dict[str, Any]], machine: str, path: Path) -> None:
    shapes, schemes, heights = (
        list(dict.fromkeys(r[key] for r in rows)) for key in ("shape", "weights", "M")
    )
    ratios = {(r["shape"], r["weights"], r["M"]): r["ratio"] for r in rows}
    figure = Figure(figsize=(5.5 * len(shapes), 3.8), layout="constrained")
    plots = figure.subplots(1, len(shapes), sharey=True, squeeze=False)[0]
    width, centres = 0.8 / len(schemes), np.arange(len(heights))
    for plot, shape in zip(plots, shapes, strict=True):
        for i, scheme in enumerate(schemes):
            bars = [ratios[shape, scheme, height] for height in heights]
            lefts = centres - 0.4 + (i + 0.5) * width
            drawn = plot.bar(lefts, np.minimum(bars, TOP), width, label=scheme)
            plot.bar_label(drawn, [f"{bar:.0f}×" if bar > TOP else "" for bar in bars], fontsize=8)
        plot.axhline(1, color="black", linewidth=1)
        plot.set_xticks(centres, map(str, heights))
        plot.set(title=f"{shape[0]}×{shape[1]} weights", xlabel="rows of activations, M")
        plot.spines[["top", "right"]].set_visible(False)
    plots[0].set_ylabel("speed over the fastest peer (1 is a tie)")
    figure.legend(*plots[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(machine, fontsize=9, wrap=True)
    figure.savefig(path, dpi=100)
