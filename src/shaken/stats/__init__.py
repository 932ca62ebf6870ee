"""Both papers' methods and every guarantee, as functions of arrays. NumPy and SciPy only.

| module | holds |
| --- | --- |
| `votes` | vote entropy, PI, PSI and accuracy by entropy; `estimate` has their intervals |
| `knee`, `roc` | the second paper's three methods |
| `selective` | the risk–coverage curve, AURC, and the test of a gate's threshold |
| `conformal` | prediction sets, and thresholds that guarantee a recall or a precision |
| `sequential` | the betting bounds of `annotate` and `monitor` |
| `paired` | the tests of a release check |
| `bounds` | the finite-sample tests that the others are built from |
"""

from shaken.stats.bounds import upper_bound
from shaken.stats.conformal import certify_label_sets, conformal_threshold
from shaken.stats.knee import knee
from shaken.stats.paired import release_check
from shaken.stats.roc import Curve, SplitCurve, binormal, sweep
from shaken.stats.selective import Certification, aurc, auroc, certify, risk_coverage
from shaken.stats.sequential import Inspection, Lots
from shaken.stats.votes import (
    AccuracyByEntropy,
    Stability,
    accuracy_by_entropy,
    stability,
    vote_entropy,
)

__all__ = [
    "AccuracyByEntropy", "Certification", "Curve", "Inspection", "Lots", "SplitCurve", "Stability",
    "accuracy_by_entropy", "aurc", "auroc", "binormal", "certify", "certify_label_sets",
    "conformal_threshold", "knee", "release_check", "risk_coverage", "stability", "sweep",
    "upper_bound", "vote_entropy",
]  # fmt: skip
