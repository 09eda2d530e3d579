"""Draws docs/performance.svg from the first table of docs/performance.md."""

import itertools
from pathlib import Path

from matplotlib import pyplot as plt

DOCS = Path(__file__).resolve().parents[2] / "docs"
LIMIT = "The machine's limit"
COLUMNS = 3


def read_first_table() -> list[list[str]]:
    lines = (DOCS / "performance.md").read_text().splitlines()
    rest = itertools.dropwhile(lambda line: not line.startswith("|"), lines)
    table = itertools.takewhile(lambda line: line.startswith("|"), rest)
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table]


def main() -> None:
    header, _, *rows = read_first_table()
    rows = [row for row in rows if row[COLUMNS].endswith(" ms")]
    names = [row[0] for row in rows]
    colors = [{"libckpt": "tab:blue", LIMIT: "black"}.get(name, "darkgray") for name in names]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "libckpt", "font.size": 9})
    figure, axes = plt.subplots(1, COLUMNS, sharey=True, figsize=(9, 3), layout="constrained")
    for column, panel in enumerate(axes, 1):
        times = [float(row[column].removesuffix(" ms") or 0) for row in rows]
        bars = panel.barh(names, times, color=colors)
        panel.bar_label(bars, [row[column] for row in rows], padding=3)
        panel.set(title=header[column], xticks=[], xlim=(0, 1.3 * max(times)))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(left=False)
    axes[0].invert_yaxis()
    figure.suptitle(f"{header[0]}; shorter is faster")
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
