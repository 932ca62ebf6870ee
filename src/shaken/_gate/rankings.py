"""Each image's likeliest classes: its conformal candidates, and a reviewer's choices."""

from dataclasses import replace

import numpy as np

from shaken._gate.certificate import Sets
from shaken._gate.policy.evidence import Evidence
from shaken._gate.policy.policy import Policy, Predictions
from shaken.stats.votes import INVALID

CHOICES = 5  # the same for every image, or their number would give a spot check away


def with_rankings(
    predictions: Predictions, policy: Policy, evidence: Evidence, sets: Sets | None
) -> Predictions:
    answers = predictions.answers
    candidates, choices = np.full(len(answers), None), np.full(len(answers), None)
    classes, log_p = answers[:, None], np.zeros((len(answers), 1))
    if evidence.shortlists is not None:
        classes, log_p = evidence.shortlists.classes, policy.posterior(evidence, predictions).log_p
    members = np.zeros(log_p.shape, bool) if sets is None else sets.members(classes, log_p, answers)
    for at in np.flatnonzero(answers != INVALID):
        order = np.argsort(-log_p[at])
        likeliest = classes[at, order]
        candidates[at] = likeliest[members[at, order]].tolist()
        choices[at] = list(dict.fromkeys([int(answers[at]), *likeliest[:CHOICES].tolist()]))[
            :CHOICES
        ]
    return replace(predictions, candidates=candidates, choices=choices)
