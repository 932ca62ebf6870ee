"""Whether certificates are true on bursts of traffic signs, and what they cost on blood cells."""

import numpy as np
from common import start
from replay import plain_cut, save_passes

from shaken._data.open import open_images
from shaken._data.sketches import read_sketches
from shaken._gate.certificate import CalibrationSet
from shaken._gate.fitting.search import Search
from shaken._labels.groups import find_groups

study = start(__file__, __doc__)
REPEATS = study.pick(2, 200, 1000)
FRAMES = 30


def repeat(name, frames, sizes, limits):
    """Each calibration gets whole scenes of the population, on which its true error is taken."""
    model, *data = getattr(study, name)()
    passes, images = (
        save_passes(model, tuple(data), study.work(f"passes-{name}.npz")),
        open_images(tuple(data)),
    )
    sketches, everything = read_sketches(images, False), np.arange(len(images))
    scores, wrong = passes.all.clean["log_odds"], passes.all.answers != passes.labels
    table = []
    for size in sizes:
        outcomes, found = {}, []
        for seed in range(REPEATS):
            random = np.random.default_rng([size, seed])
            scenes = random.choice(len(images) // frames, size, replace=False)
            rows = (frames * scenes[:, None] + np.arange(frames)).ravel()
            groups = find_groups(images.take(rows), sketches[rows])
            found.append(len(set(groups)))
            groupings = {"shaken": groups}
            baselines = {"softmax, every image": rows}
            if frames > 1:
                groupings["shaken, told the tracks"] = rows // frames
                baselines["softmax, one frame a track"] = frames * scenes + random.integers(
                    frames, size=size
                )
            else:
                groupings["shaken, --group none"] = None
            for title, grouping in groupings.items():
                gate = passes.fit(rows, Search(), seed, grouping)
                new = gate.scored(everything)
                tested = new[gate.certifying]
                tested = CalibrationSet(tested.log_odds, tested.wrong, tested.labels, gate.repeated)
                for limit in limits:
                    outcome = judged(gate.accepts(tested, new, limit), new.wrong, limit)
                    outcomes.setdefault((limit, title), []).append(outcome)
            for title, known in baselines.items():
                for limit in limits:
                    accepted = scores >= plain_cut(scores[known], wrong[known], limit)
                    outcomes.setdefault((limit, title), []).append(judged(accepted, wrong, limit))
        for (limit, title), each in sorted(outcomes.items()):
            table.append([size, float(np.mean(found)), limit, title, *np.mean(each, 0).tolist()])
    study.table(
        f"{name}: {len(images) // frames:,} scenes, accuracy {1 - wrong.mean():.3f}, "
        f"{REPEATS} times",
        ["scenes", "found", "limit", "gate", "coverage", "false certificates"],
        table,
    )


def judged(accepted, wrong, limit):
    return accepted.mean(), wrong[accepted].sum() > limit * accepted.sum()


if study.wants("signs"):
    repeat("signs", FRAMES, study.pick([10], [60, 120], [60, 120]), (0.05, 0.1, 0.2))
if study.wants("blood"):
    repeat("blood", 1, study.pick([60], [300, 1000], [300, 1000]), (0.02, 0.05))
