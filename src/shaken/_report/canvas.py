"""Figures in one style, without pyplot's global state."""

from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart under colour blindness. Markers differ as well.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P", "*", "<", ">", "h")
GREY = "#8a929c"

_WIDTH = 6.4  # inches; narrow, so that its letters can be read on a phone
_MOST_NAMES = 25


def canvas(*axes: tuple[str, str], height: float = 3.0) -> "tuple[Figure, list[Axes]]":
    """A figure with one plot for each pair of axis labels."""
    from matplotlib.figure import Figure

    figure = Figure((_WIDTH, height), layout="constrained")
    plots = list(figure.subplots(1, len(axes), squeeze=False)[0])
    for plot, (across, up) in zip(plots, axes, strict=True):
        plot.set(xlabel=across, ylabel=up, axisbelow=True)
        plot.spines[["top", "right"]].set_visible(False)
        plot.grid(color="#e8eaed", linewidth=0.7)
    return figure, plots


def in_percent(*axes: "Axis") -> None:
    for axis in axes:
        axis.set_major_formatter(lambda share, _: f"{round(100 * share, 4) + 0:g}%")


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
    handles, labels = plot.get_legend_handles_labels()
    columns = max(80 // (max(map(len, labels), default=0) + 8), 1)
    figure.set_figheight(figure.get_figheight() + 0.22 * -(-len(labels) // columns))
    figure.legend(
        handles, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=9
    )


def named_ticks(plot: "Axes", names: list[str]) -> None:
    """For shares, with one place for each name. Of many names, only some are written."""
    places = range(0, len(names), -(-len(names) // _MOST_NAMES))
    names = [literal(names[at], 18) for at in places]
    plot.set_xticks(places, names, fontsize=9)
    if max(map(len, names)) * len(names) > 60:
        for label in plot.get_xticklabels():
            label.set(rotation=50, ha="right", rotation_mode="anchor", fontsize=8)
    plot.set_ylim(0, 1.02)
    plot.xaxis.grid(False)
    in_percent(plot.yaxis)
