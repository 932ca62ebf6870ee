"""Label a whole folder at a guaranteed error rate, with the least human work."""

import math
import os
import sys
import time
import webbrowser
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

import numpy as np

from shaken._annotate.answers import Answers, Reviewer, as_labels, peoples_labels, reviewer_for
from shaken._annotate.campaign import Campaign
from shaken._annotate.desk import PoolDesk
from shaken._annotate.files import require_own_files, withdraw_pool_files, write_pool_files
from shaken._annotate.folders import require_free_for_folders, write_class_folders
from shaken._annotate.pool import Pool
from shaken._annotate.records import IMPORTED, PoolIdentity, PoolLedger, PoolManifest
from shaken._annotate.result import Annotation, annotation_of
from shaken._annotate.situation import situation_of
from shaken._annotate.teaching import MODEL, Teacher
from shaken._data.classes import parse_class_names
from shaken._data.images import UNLABELLED, Unreadable, name_unreadable
from shaken._data.open import describe_data
from shaken._errors import ShakenError, require_count, require_share, warn
from shaken._models.classifier import Classifier, ModelOptions
from shaken._progress import say
from shaken._review.ledger import LEDGER, NO_VERDICT, SKIPPED
from shaken._review.server import LOOPBACK, review_routes, serving
from shaken._run.options import DataOptions, RunOptions
from shaken._store.files import Location
from shaken._store.manifest import claim, earlier_work, write_manifest

_ASKED_AT_ONCE = 50
_SECONDS_WITHOUT_A_PAGE = 15  # after which a finished pool's server stops
_MOST_CLASSES_OF_A_TASK = 999  # a model with more is a backbone, and its classes are not the pool's


def annotate(
    data: object,
    *,
    max_error: float,
    out: Location,
    model: object = None,
    labels: Location | None = None,
    answers: Answers | None = None,
    folders: Location | None = None,
    host: str = LOOPBACK,
    port: int | None = None,
    label_column: str | None = None,
    split: str | None = None,
    limit: int | None = None,
    strict: bool = False,
    seed: int = 0,
    device: str | None = None,
    dtype: str = "auto",
    progress: bool = True,
    **model_options: Unpack[ModelOptions],
) -> Annotation:
    """Have people label some images on a local page, and a model that learns from them the rest.

    With 95% confidence, at most `max_error` of the model's labels are wrong. The same call goes on
    from the verdicts in `out`. `classes` names the pool's classes, and more can be added later.

    Args:
        model: Start from this model, and not from pretrained ones that are downloaded.
        labels: Labels that exist: a table, or "folders". The data's own are not used otherwise.
        answers: Stands in for the reviewer: a table `image,label`, or a function from a list of
            images' names to their labels. None or an empty label skips an image.
        folders: Also copy the images into a folder for each class here.
        host: Any address but this machine's own needs a token, which the printed address holds.
    """
    require_share("--max-error", math.nan if max_error is None else max_error)
    require_count("--port", port, least=0, most=65535)
    folder, run = Path(out), RunOptions(None, device, dtype, None, strict, progress)
    earlier_work(folder, PoolManifest)
    require_own_files(folder)
    if folders is not None:
        require_free_for_folders(Path(folders), data)
    if isinstance(model, str | os.PathLike) and Path(model).resolve() == (folder / MODEL).resolve():
        raise ShakenError(
            f"{model} is this pool's own, and gets replaced. Copy it, and name the copy."
        )
    column = label_column if labels is not None else None
    options = DataOptions(labels or "none", split, None, seed, column, keeps_unlabelled=True)
    whole = options.open(data)
    images = whole.sample(limit, seed)
    reviewer = (
        None
        if answers is None
        else reviewer_for(answers, replace(whole, labels=None), label_column)
    )
    classifier, stated = _model_and_classes(model, model_options)

    with claim(folder, PoolManifest, PoolIdentity()):
        write_manifest(folder, PoolManifest(identity=PoolIdentity()))
        with closing(PoolLedger(folder / LEDGER)) as ledger:
            pool = Pool(images)
            campaign = Campaign(pool, ledger, float(max_error), seed)
            # Looked up first, so that names which differ only in their case stay apart.
            for name in [name for name in stated if ledger.find(name, formerly=True) is None]:
                campaign.add_class(name)
            job = _Job(
                PoolDesk(campaign, describe_data(data)),
                campaign,
                Teacher(pool, classifier, folder, run, seed),
                folder,
                run,
                stated,
                peoples_labels(images, labels),
            )
            result = job.with_a_page(host, port) if reviewer is None else job.with_answers(reviewer)
        if folders is not None:
            readable = pool.images.take(np.flatnonzero(pool.readable))
            write_class_folders(Path(folders), readable, result.to_arrow()["label"].to_pylist())
    return result


def _model_and_classes(model: object, options: ModelOptions) -> tuple[Classifier | None, list[str]]:
    given = options.pop("classes", None)
    names = [] if given is None else list(dict.fromkeys(parse_class_names(given)))
    if str(UNLABELLED) in names:
        raise ShakenError(f"The label {UNLABELLED} marks a skipped image. Rename that class.")
    if model is None:
        if options:
            option = next(iter(options)).replace("_", "-")
            raise ShakenError(f"--{option} describes a model of your own. Name it with --model.")
        return None, names
    classifier = Classifier(model, **options)
    own = classifier.classes or []
    return classifier, names or (own if len(own) <= _MOST_CLASSES_OF_A_TASK else [])


@dataclass(frozen=True)
class _Job:
    """Reads and trains in the caller's thread. It holds the desk's lock only for moments."""

    desk: PoolDesk
    campaign: Campaign
    teacher: Teacher
    folder: Path
    run: RunOptions
    stated: list[str]  # the classes
    known: dict[str, str]  # labels, by image

    def with_answers(self, reviewer: Reviewer) -> Annotation:
        campaign, is_warned = self.campaign, False

        def review(rows: list[int]) -> list[int]:
            labels = reviewer([campaign.pool.images.ids[row] for row in rows]) if rows else []
            return as_labels(labels, campaign.ledger, self.stated)

        self._read()
        skipped = np.flatnonzero(campaign.state.labels[: len(campaign.pool)] == SKIPPED).tolist()
        known_now = {
            row: y for row, y in zip(skipped, review(skipped), strict=True) if y != SKIPPED
        }
        campaign.record(list(known_now), list(known_now.values()))
        while (result := self._finish()) is None:
            if self._train_if_due():
                situation = situation_of(campaign)
                say(f"About {situation.left:,} are left. {situation.text}", self.run.progress)
                if situation.is_hopeless and not is_warned:
                    warn(situation.text)
                is_warned |= situation.is_hopeless
            rows = campaign.pending() or campaign.ask(_ASKED_AT_ONCE)
            campaign.record(rows, review(rows))
        return result

    def with_a_page(self, host: str, port: int | None) -> Annotation:
        """Once all is done, it serves on while a page is open, so that people can correct."""
        desk, result = self.desk, None
        if not self.campaign.state.verdicts:  # later, pictures may have been renamed
            self._take_known_labels()
        with serving(review_routes(desk), host, port) as address:
            print(f"Label the images at {address}", file=sys.stderr, flush=True)
            if sys.stderr.isatty() and (sys.platform != "linux" or "DISPLAY" in os.environ):
                webbrowser.open(address)
            self._read()
            desk.changed.set()
            while result is None or time.monotonic() - desk.last_seen < _SECONDS_WITHOUT_A_PAGE:
                try:
                    if not desk.changed.wait(1):
                        continue
                except KeyboardInterrupt:
                    if result is None:
                        raise
                    break
                desk.changed.clear()
                result = self._finish()
                if result is not None:
                    desk.last_seen = time.monotonic()
                    say(
                        "All done. To end the command, close the page or press Ctrl-C.",
                        self.run.progress,
                    )
                elif self._train_if_due():
                    desk.changed.set()
        return result

    def _read(self) -> None:
        sketches = self.campaign.pool.read(self.run.progress)
        sample = self.campaign.first_sample(sketches)
        with self.desk.lock:
            self.campaign.all_is_read(sketches, sample)
            self._take_known_labels()
        pool = self.campaign.pool
        for row, reason in pool.unreadable().items() if self.run.strict else ():
            raise Unreadable(reason).stops(pool.images.ids[row])
        name_unreadable(pool.images, pool.unreadable())
        if self.campaign.state.ranking is None:
            self.teacher.prepare()

    def _take_known_labels(self) -> None:
        """A verdict from the page stays, unless the file has changed its mind since."""
        campaign, state = self.campaign, self.campaign.state
        known = {
            campaign.pool.row_named[name]: label for name, label in self.known.items() if label
        }
        rows = np.array(list(known), int)
        labels = np.array(as_labels(list(known.values()), campaign.ledger, self.stated), int)
        before = state.merged(state.imported[rows])
        is_new = np.where(before == NO_VERDICT, state.labels[rows] <= SKIPPED, before != labels)
        campaign.record(rows[is_new].tolist(), labels[is_new].tolist(), [IMPORTED] * is_new.sum())

    def _train_if_due(self) -> bool:
        with self.desk.lock:
            is_due = self.campaign.is_training = self.campaign.needs_training()
        if is_due:
            self._train()
        return is_due

    def _train(self) -> None:
        with self.desk.lock:
            lesson = self.campaign.lesson()
        say(f"Round {lesson.number}: learning from {len(lesson.rows):,} labels.", self.run.progress)
        ranking, rows = self.teacher.teach(lesson)
        with self.desk.lock:
            self.campaign.adopt(ranking, rows)
            self.campaign.is_training = False

    def _finish(self) -> Annotation | None:
        """None while there is work, which a correction or a changed file can bring back."""
        with self.desk.lock:
            is_finished = self.campaign.is_finished
        if is_finished and self.campaign.pool.notices_changed_files():
            self._read()
        with self.desk.lock:
            if not self.campaign.is_finished:
                withdraw_pool_files(self.folder)
                return None
            result = annotation_of(self.campaign.state, self.desk.title)
            write_pool_files(self.folder, result, self.campaign.state)
            self.campaign.is_training = self.campaign.model_is_behind
        if self.campaign.is_training:
            self._train()
            return self._finish()
        return result
