"""Pages -> one HTML file with everything inside it."""

import base64
import io
import warnings
from collections.abc import Callable, Sequence

from PIL import Image

from shaken._report.glossary import terms_of, with_terms
from shaken._report.page import Page, Plot
from shaken._report.words import filled
from shaken._store.files import as_dict

_COARSE_SIDE = 64


def data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _drawn(plot: Plot) -> str:
    figure, raw, packed = plot.draw(), io.BytesIO(), io.BytesIO()
    with warnings.catch_warnings(record=True, action="always") as complaints:
        figure.savefig(raw, format="tiff", dpi=170, facecolor="white")
        if any("missing from" in str(each.message) for each in complaints):
            from matplotlib import rc_context

            # Matplotlib's font lacks these letters, so the browser sets them in one of its own.
            with rc_context({"svg.fonttype": "none"}):
                figure.savefig(packed, format="svg", facecolor="white", metadata={"Date": None})
            return data_url("svg+xml", packed.getvalue())
    # A palette makes a plot a third of the size, and looks the same.
    Image.open(raw).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(packed, "PNG")
    return data_url("png", packed.getvalue())


def _is_coarse(jpeg: bytes) -> bool:
    """Whether its pixels should show as squares."""
    return max(Image.open(io.BytesIO(jpeg), formats=["JPEG"]).size) <= _COARSE_SIDE


def to_html(pages: Sequence[Page], drawings: dict[str, str] | None = None) -> str:
    """`drawings` keeps the plots by their names, for another form of the same page."""

    def drawn(plot: Plot) -> str:
        if drawings is None:
            return _drawn(plot)
        return drawings.get(plot.name) or drawings.setdefault(plot.name, _drawn(plot))

    return _rendered("report.html", drawn, pages=pages, numbers={})


def served_review() -> str:
    """The review page without a queue, which it gets from its server."""
    return _rendered("review/served.html", queue=None)


def _rendered(template: str, drawn: Callable[[Plot], str] = _drawn, **values: object) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("shaken._report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "drawn": drawn,
        "jpeg": lambda content: data_url("jpeg", content),
        "is_coarse": _is_coarse,
        "terms": terms_of,
        "told": with_terms,
        "filled": filled,
        "plain": as_dict,
        "kind": lambda part: type(part).__name__,
    }
    return environment.get_template(template).render(values)
