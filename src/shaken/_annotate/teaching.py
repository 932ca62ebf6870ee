"""One round of training: the labels so far -> a model, and its answers for the open images."""

from pathlib import Path

import numpy as np

from shaken._annotate.campaign import Lesson
from shaken._annotate.pool import Pool
from shaken._annotate.records import Ranking, Round
from shaken._annotate.selection import question_order
from shaken._arrays import Array
from shaken._gate.rankings import CHOICES
from shaken._models.classifier import Classifier
from shaken._run.options import RunOptions
from shaken._train.contest import Contest
from shaken._train.students import Examples, discard_model, margins_of

MODEL = "model"


class Teacher:
    def __init__(
        self, pool: Pool, model: Classifier | None, folder: Path, run: RunOptions, seed: int
    ) -> None:
        self._pool, self._model, self._folder = pool, model, folder / MODEL
        self._run, self._seed = run, seed
        self._contest: Contest | None = None

    def prepare(self) -> Contest:
        """Loads and tries the models, so that a fault shows before much is labelled."""
        self._contest = self._contest or Contest(
            self._model, self._pool.images, self._run, self._seed
        )
        return self._contest

    def teach(self, lesson: Lesson) -> tuple[Ranking, Array]:
        """With the ranking's rows. The model is saved first, so that the ranking is never ahead."""
        pool = self._pool
        assert pool.sketches is not None
        classes, codes = np.unique(lesson.labels, return_inverse=True)
        names = tuple(lesson.names[label] for label in classes.tolist())
        rows, learner = lesson.open_rows, "the only class"
        choices, margins = (
            np.full((len(rows), 1), classes[0]),
            np.full(len(rows), np.log(len(codes))),
        )
        if len(classes) > 1:
            examples = Examples(pool.images, lesson.rows, codes, names)
            student, learnt = self.prepare().learn(examples, lesson.is_fair)
            if len(rows):
                seen = student.look(rows)
                margins = margins_of(seen.probabilities)
                order = question_order(margins, seen.features, lesson.questions)
                rows, margins = rows[order], margins[order]
                choices = classes[np.argsort(-seen.probabilities[order], 1)[:, :CHOICES]]
            student.save(self._folder, learnt, pool.sketches)
            learner = student.name
        else:
            discard_model(self._folder)
        keys = [pool.key(row) for row in rows.tolist()]
        made = Round(lesson.number, learner, len(codes), lesson.verdicts, classes.tolist(), keys)
        return Ranking(made, choices, margins), rows
