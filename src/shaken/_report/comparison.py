"""The page that sets two audits side by side."""

from dataclasses import replace
from functools import partial

from shaken._report.audit import figure_tables, headline_table
from shaken._report.audit_figures import against_sigma
from shaken._report.audit_findings import curves_of
from shaken._report.page import Page, Plot, Section
from shaken._report.words import setting_name, with_interval
from shaken._store.files import Json

_MOST_CURVES_A_RUN = 3


def comparison_page(summary: Json, audits: list[Json]) -> Page:
    results = summary["results"]
    key, harm = (
        ("flips", "flips {} votes") if results[0]["pi"] is None else ("pi", "loses {} accuracy")
    )
    findings = []
    if summary["clean_accuracy"] is not None:
        gain = with_interval(summary["clean_accuracy"], summary["clean_accuracy_interval"])
        findings.append(f"B's clean accuracy differs from A's by {gain}.")
    bounded = [(result, result["intervals"][key]) for result in results if result["intervals"][key]]
    clear = {
        "more": [result for result, (low, _) in bounded if low > 0],
        "fewer" if key == "flips" else "less": [
            result for result, (_, high) in bounded if high < 0
        ],
    }
    for word, cases in clear.items():
        if cases:
            most = max(cases, key=lambda result: abs(result[key]))
            findings.append(
                f"B {harm.format(word)} than A in {len(cases)} of {len(results)} settings, most "
                f"clearly under {setting_name(most)} "
                f"({with_interval(most[key], most['intervals'][key])})."
            )
    if not any(clear.values()):
        findings.append("Under noise, no difference between them is beyond sampling error.")
    curves = {
        f"{letter}: {name}": curve
        for letter, audit in zip("AB", audits, strict=True)
        for name, curve in list(curves_of(audit["results"]).items())[:_MOST_CURVES_A_RUN]
    }
    note = (
        "B minus A, with paired 95% intervals. A difference beyond its ± is unlikely to be chance."
    )
    plot = Plot(
        "against sigma",
        "Both runs' own curves; flatter is more stable.",
        partial(against_sigma, curves),
    )
    return Page(
        "Comparison",
        f"B ({summary['models'][1]}) minus A ({summary['models'][0]}), on {summary['images']:,} "
        "images",
        findings,
        [headline_table(results)],
        [Section("Differences", [plot, *(replace(t, note=note) for t in figure_tables(results))])],
        summary["warnings"],
    )
