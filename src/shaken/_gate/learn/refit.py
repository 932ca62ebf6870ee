"""The training examples -> a model that is as it was, has a new head, or is tuned as a whole."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from shaken._arrays import Array
from shaken._data.images import Rows
from shaken._engine.options import RunOptions
from shaken._errors import listed, warn
from shaken._gate.learn.learning_set import LearningSet
from shaken._models.classifier import Classifier
from shaken._models.probe import Probed
from shaken._models.sources.loaded import Loaded
from shaken._progress import say
from shaken._store.tables import NONE
from shaken._train.learners import Examples, ModelSelection, TunedNetwork, can_be_tuned

SCORE, HEAD, NETWORK = "score", "head", "network"

_FEWEST_OF_A_NEW_CLASS, _FEWEST_TO_CHOOSE_ON = 10, 30
_REHEARSED = 0.5  # accepted images for each reviewed one
_OUTDATED = 0.25  # for each one of today's source


@dataclass(frozen=True)
class Refitted:
    what: str
    added_classes: list[str]


def as_calibrated(loaded: Loaded, probed: Probed) -> Classifier:
    """With all that the gate knows of its model, so that no option needs to be given again."""
    reading, own = probed.reading, probed.reading.own or probed.reading
    members = {
        name: [own.names.ids[output] for output in outputs]
        for name, outputs in zip(reading.names.ids, reading.groups, strict=False)
    }
    settled = replace(
        loaded,
        module=probed.module,
        preprocess=probed.preprocess,
        function=loaded.function if probed.preprocess.transform else None,
        states_normalisation=loaded.states_normalisation or probed.preprocess.input_is_normalised,
        classes=own.names,
        outputs=reading.kind,
        class_map=members or None,
        scores_from=reading.part,
        questions={},
    )
    return Classifier(settled)


def refit(
    model: Classifier,
    classes: Sequence[str],
    data_set: LearningSet,
    allowed: Array,
    folder: Path,
    run: RunOptions,
    random: np.random.Generator,
) -> Refitted:
    """Trains on the `allowed` reviews. Unless it leaves all to the score, it saves to `folder`."""
    counts = Counter(data_set.table.label[allowed].tolist())
    novel = [name for name in counts if name not in (*classes, NONE)]
    added = [name for name in novel if counts[name] >= _FEWEST_OF_A_NEW_CLASS]
    names = (*classes, *added)
    reviewed = allowed & np.isin(data_set.table.label, names)
    # After a change, earlier images only keep the model from forgetting them.
    earlier = random.permutation(np.flatnonzero(reviewed & data_set.known.outdated))
    reviewed[earlier[round(_OUTDATED * np.sum(reviewed & ~data_set.known.outdated)) :]] = False
    what = SCORE
    if np.sum(
        reviewed & ~data_set.is_in_the_model & ~data_set.known.outdated
    ) >= _FEWEST_TO_CHOOSE_ON and can_be_tuned(model._as_loaded, data_set.images):
        what = _train(model, names, data_set, reviewed, folder, run, random)
    added = [] if what == SCORE else added
    if left_out := [name for name in novel if name not in added]:
        warn(
            f"The gate gets no class for {listed(left_out, 5)}, so such images count as {NONE!r}. "
            f"A new class needs {_FEWEST_OF_A_NEW_CLASS} reviews, and a model that can be trained."
        )
    return Refitted(what, added)


def _train(
    model: Classifier,
    names: tuple[str, ...],
    data_set: LearningSet,
    reviewed: Array,
    folder: Path,
    run: RunOptions,
    random: np.random.Generator,
) -> str:
    rows = np.union1d(np.flatnonzero(reviewed), _rehearsed(data_set, int(reviewed.sum()), random))
    labels = np.where(data_set.table.label != "", data_set.table.label, data_set.answers)[rows]
    codes = np.array([names.index(label) for label in labels.tolist()])
    examples = Examples(data_set.images, rows, codes, names)
    say(f"Learning from {reviewed.sum():,} reviews. This can take minutes.", run.progress)
    selection = ModelSelection(
        model, data_set.images, run, int(random.integers(2**31)), is_saved=True
    )
    # Where the model knows nearly every group, only the pictures themselves are new to it.
    is_fair = data_set.is_unseen
    if np.sum(is_fair & reviewed) < reviewed.sum() / 4:
        is_fair = ~data_set.is_in_the_model & ~data_set.known.outdated
    learner, _ = selection.fit(examples, is_fair[rows], data_set.table.group[rows])
    if learner.trained() is None:
        return SCORE
    if isinstance(learner, TunedNetwork):
        learner.fit(examples)  # now with the images that it was chosen on
    learner.save(folder, rows, data_set.sketches)
    return NETWORK if isinstance(learner, TunedNetwork) else HEAD


def _rehearsed(data_set: LearningSet, reviews: int, random: np.random.Generator) -> Rows:
    """Reviews are of hard images. Accepted ones, under the gate's answers, keep the easy cases."""
    accepted = data_set.may_train & (data_set.table.label == "") & (data_set.answers != "")
    return random.permutation(np.flatnonzero(accepted))[: round(_REHEARSED * reviews)]
