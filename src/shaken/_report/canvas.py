"""Figures in one style, without pyplot's global state."""

from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart under colour blindness. Markers differ as well.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P", "*", "<", ">", "h")
GREY = "#8a929c"


def canvas(*axes: tuple[str, str], height: float = 3.4) -> "tuple[Figure, list[Axes]]":
    """A figure with one plot for each pair of axis labels."""
    from matplotlib.figure import Figure

    figure = Figure((9, height), layout="constrained")
    plots = list(figure.subplots(1, len(axes), squeeze=False)[0])
    for plot, (across, up) in zip(plots, axes, strict=True):
        plot.set(xlabel=across, ylabel=up, axisbelow=True)
        plot.spines[["top", "right"]].set_visible(False)
        plot.grid(color="#e8eaed", linewidth=0.7)
    return figure, plots


class Style(TypedDict):
    color: str
    marker: str


def style(index: int) -> Style:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def literal(text: str, most: int = 34) -> str:
    """A user's text, safe from Matplotlib's maths, and from legends that hide `_names`."""
    text = text if len(text) <= most else text[: most - 1] + "…"
    if text.startswith("_"):
        text = "\u200b" + text
    return text.replace("$", r"\$")


def legend(figure: "Figure", plot: "Axes") -> None:
    figure.legend(
        *plot.get_legend_handles_labels(), loc="outside right upper", frameon=False, fontsize=8
    )


def class_ticks(plot: "Axes", classes: list[str]) -> None:
    """For bars of shares, one place a class."""
    names = [literal(name, 18) for name in classes]
    plot.set_xticks(range(len(names)), names, fontsize=9)
    if max(map(len, names)) * len(names) > 70:
        for label in plot.get_xticklabels():
            label.set(rotation=40, ha="right")
    plot.set_ylim(0, 1.02)
    plot.xaxis.grid(False)
