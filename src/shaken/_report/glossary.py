"""The words that a newcomer can't know. A report explains each on hover, and lists them all."""

import re
from itertools import chain

from markupsafe import Markup

from shaken._report.page import Gallery, Page, Panel, Part, Plot, Section, Table

# Each is found as a whole word, or by the pattern that follows its meaning.
_TERMS: dict[str, tuple[str] | tuple[str, str]] = {
    "σ": ("sigma, the strength of the noise; 0 is none",),
    "vote": ("the model's answer in one draw of the noise", "[Vv]otes?"),
    "flips": ("the share of votes that differ from the answer without noise", "[Ff]lips?"),
    "entropy": ("how much an image's votes disagree; 0 when all agree", "[Ee]ntropy"),
    "certainty": ("the mean probability of the image's class under noise",),
    "PI": ("perturbation index: the accuracy that the noise costs; lower is better",),
    "PSI": (
        "accuracy under noise, plus a reward where entropy shows the errors; higher is better",
    ),
    "λ": ("the weight of PSI's reward, as in PSI(1)", r"λ|PSI(?=\()"),
    "corr(a, H)": (
        "the correlation of images' accuracy with their entropy; below 0, entropy shows errors",
    ),
    "per draw": ("that correlation, with each vote counted alone",),
    "collapse": ("most votes go to the same few classes, whatever the image",),
    "weights-relative": ("random noise on the weights; σ is a share of each filter's size",),
    "pixels": (
        "random noise on the picture; σ is a share of the range from black to white",
        "^pixels",
    ),
    "views": ("moved, zoomed or mirrored copies of the picture",),
    "EAC": ("entropy, accuracy and certainty, drawn together",),
    "foreign": ("out of distribution: unlike any image of the calibration",),
    "pass": ("one run of the model on one image", "pass(es)?"),
    "certifying images": ("those that were set aside to test the promise",),
    "fitting images": ("those that shaped the score, and so can't test it",),
    "p_correct": ("the gate's estimate of the chance that its answer is right",),
    "AURC": (
        "the mean error among accepted answers over all possible thresholds; lower is better",
    ),
    "AUGRC": ("as AURC, but with the errors as a share of all images; lower is better",),
    "AUROC": ("the chance that a right answer scores above a wrong one; 0.5 is guessing",),
    "ECE": ("the mean gap between the stated chance and the share that is right",),
    "Brier score": ("the mean squared error of the stated chance; lower is better",),
    "max softmax": ("the model's own top probability: the usual baseline", "[Mm]ax.softmax"),
    "max-logit-pnorm": ("the top logit over the size of them all: another baseline",),
    "pooled": ("the mean probability over the views",),
    "refit": ("the probabilities fitted again, with the image's nearness to labelled ones",),
    "fusion": ("a fitted mix of several scores",),
    "spot check": ("an accepted answer, drawn at random for a person to check", "spot checks?"),
    "OOD detector": ("finds images that are out of distribution: unlike any of the calibration",),
    "drift": ("the images as a whole differ from those of the calibration", "drift(ed)?"),
    "precision": ("the share of the named classes that are really there",),
    "recall": ("the share of the classes that are there which get named",),
    "F1": ("precision and recall in one figure, from 0 to 1; macro-F1 weighs all classes alike",),
    "tuned": ("the rule with the threshold that did best on the labelled pictures",),
    "knee": ("the bend of a curve; as a rule, it names the classes past the jump in the scores",),
    "ROC": (
        "the curve of classes found against false alarms; the rule roc takes its bend",
        "ROC|roc",
    ),
    "hybrid": ("the rule knee where the top score is high, and else roc",),
    "AUC": ("the area under a ROC curve; 0.5 is guessing, and 1 is perfect",),
    "Method 1": ("one ROC curve, from a bell curve each for present and for absent classes",),
    "Method 2": ("the same, from only the scores at or above a value T",),
    "Method 3": ("each picture's threshold is the knee of its own sorted scores",),
    "T": (
        "in Method 2, the lowest score used; the paper's T is a rating of a curve, not a threshold",
    ),
}
_PATTERNS = {
    term: re.compile(rf"(?<!\w)({told[1] if len(told) > 1 else re.escape(term)})(?!\w)", re.M)
    for term, told in _TERMS.items()
}
_ROWS_READ = 30
_TERM = Markup('<abbr tabindex="0" data-meaning="{}">{}</abbr>')


def with_terms(text: str) -> Markup:
    """As HTML, in which the first use of each term carries its meaning."""
    found = [(match, term) for term in _TERMS if (match := _PATTERNS[term].search(text))]
    html, done = Markup(), 0
    for match, term in sorted(found, key=lambda pair: pair[0].start()):
        if match.start() >= done:
            html += text[done : match.start()] + _TERM.format(_TERMS[term][0], match[0])
            done = match.end()
    return html + text[done:]


def terms_of(page: Page) -> list[tuple[str, str]]:
    """All that the page uses, with their meanings."""
    panels = [panel for section in page.sections for panel in section.panels]
    holders: list[Section | Panel] = [*page.sections, *panels]
    parts = [
        *page.lead,
        *filter(None, [page.key]),
        *(part for each in holders for part in each.parts),
    ]
    texts = [
        *page.decision,
        *page.cautions,
        *(each.meaning for each in page.figures),
    ]
    text = "\n".join([*texts, *(panel.noise for panel in panels), *chain(*map(_texts_of, parts))])
    return [(term, told[0]) for term, told in _TERMS.items() if _PATTERNS[term].search(text)]


def _texts_of(part: Part) -> list[str]:
    if isinstance(part, Table):
        return [part.note, *part.header, *chain.from_iterable(part.rows[:_ROWS_READ])]
    if isinstance(part, Gallery):
        captions = (line for _, tiles in part.strips for tile in tiles[:1] for line in tile.lines)
        return [part.note, *captions]
    return [part.note] if isinstance(part, Plot) else []
