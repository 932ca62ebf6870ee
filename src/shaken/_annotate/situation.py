"""How a pool stands, in words for its reviewers."""

from typing import NamedTuple

from shaken._annotate.campaign import Campaign
from shaken._page.words import percent, series

_LITTLE_SAVED = 0.2  # of the open images
_LABELS_TO_TELL, _SHARE_TO_TELL = 400, 0.2
_LIMITS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2, 0.3)
_FEWEST_CHECKS = 4  # over the limit


class Situation(NamedTuple):
    left: int  # about so many questions, or 0 if that is not known
    text: str
    is_hopeless: bool = False


def situation_of(campaign: Campaign) -> Situation:
    state, limit = campaign.state, percent(campaign.state.limit)
    is_open = int(state.is_open.sum())
    if campaign.is_finished:
        rest = f" The model labels the other {is_open:,}, and at most {limit} of those are wrong."
        return Situation(0, "All done." + (rest if is_open else " People labelled every image."))
    if state.is_certified:
        left = is_open - len(state.left_to_the_model())
        return Situation(left, "The model is certified. It says nothing of these last images.")
    if state.ranking is None:
        if len(state.pool) < _FEWEST_CHECKS / state.limit:
            return Situation(
                is_open, f"Checking a limit of {limit} takes all of so few images.", True
            )
        return Situation(0, "The model learns once a first sample is labelled.")
    cost = state.plan().cost
    if state.attempt.is_open:
        return Situation(cost, "The model is being checked. A skipped picture counts as its error.")
    has_learnt = state.ranking.round.trained >= min(
        _LABELS_TO_TELL, _SHARE_TO_TELL * len(state.pool)
    )
    if cost < (1 - _LITTLE_SAVED) * is_open or not has_learnt:
        return Situation(cost, "The model is still learning, so fewer may be left than it seems.")
    costs = {each: state.plan(each).cost for each in _LIMITS if each > state.limit}
    better = [f"about {n:,} at {percent(each)}" for each, n in costs.items() if n < is_open / 2]
    text = f"So far the model saves little at a limit of {limit}, so people may label everything."
    if better:
        text += f" With another --max-error, fewer would be left: {series(better[:2])}."
    return Situation(cost, text, True)
