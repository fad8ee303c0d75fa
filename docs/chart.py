"""Draw speed.png from the first table of performance.md: `python docs/chart.py`."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

HERE = Path(__file__).parent
OURS, PEER = "#1f6fb2", "#b0b0b0"


def main() -> None:
    table = re.search(r"(?:^\|.*\n)+", (HERE / "performance.md").read_text("utf-8"), re.MULTILINE)[0]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]
    names, places = [f"{row[0]}, {row[1]} live" for row in rows], np.arange(len(rows))
    figure, axes = plt.subplots(1, 2, figsize=(10, 4.4), sharey=True, layout="constrained")
    for axis, title, columns in zip(axes, ("Time, ms", "Scratch memory, MiB"), ((2, 4), (7, 8)), strict=True):
        for column, shift, colour, label in zip(
            columns, (-0.2, 0.2), (OURS, PEER), ("jlogp", "Fastest JAX peer"), strict=True
        ):
            values = [float(row[column].replace(",", "")) for row in rows]
            axis.bar_label(axis.barh(places + shift, values, 0.4, color=colour, label=label), fmt="{:,.0f}", padding=3)
        axis.set(title=title, xticks=[], yticks=places, yticklabels=names)
        axis.spines[["top", "right", "bottom"]].set_visible(False)
        axis.margins(x=0.12)
    axes[0].invert_yaxis()
    axes[0].legend(frameon=False)
    figure.suptitle("1,024 tokens, D 896, V 38,016, bf16, on 2 CPU cores")
    figure.savefig(HERE / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
