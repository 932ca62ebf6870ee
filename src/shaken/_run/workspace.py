"""A job's model, data and output, each opened once, when it is first needed."""

import copy
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict, replace

from shaken._data.classes import Classes, match_labels
from shaken._data.images import Images, Picture, Rows, name_unreadable
from shaken._data.open import describe_data
from shaken._data.thumbnails import thumbnail
from shaken._engine.blocks import Block, read_block
from shaken._engine.choices import choose_precision, sample_block, seconds_a_pass
from shaken._engine.engine import Blueprint, Engine
from shaken._engine.hardware import choose_device
from shaken._engine.network import choose_shortcuts
from shaken._engine.task import Reducer, Task, Work
from shaken._errors import ShakenError, warn
from shaken._models.classifier import Classifier, ModelOptions
from shaken._models.imagenet import by_wordnet_ids
from shaken._models.probe import Probed, probe, readable_sample
from shaken._models.sources.loaded import Loaded
from shaken._models.trials import behaviour_of, choose_trials
from shaken._noise.keys import SAMPLER
from shaken._noise.settings import Setting
from shaken._noise.trials import response_of
from shaken._progress import duration, say
from shaken._run.cluster import cluster
from shaken._run.diagnosis import why_it_misfits
from shaken._run.options import MOST_VOTES, DataOptions, RunOptions
from shaken._run.runner import Workers, gather, run_blocks, run_here
from shaken._run.saved_blocks import Saved
from shaken._stats import Array
from shaken._stats.votes import NO_CLASS
from shaken._store.behaviour import Response
from shaken._store.contents import REPORT
from shaken._store.files import Arrays, Location
from shaken._store.identity import ModelIdentity, RunIdentity
from shaken._store.manifest import AnyManifest, Manifest, claim, earlier_work, write_manifest
from shaken._store.output import (
    REPORT_MARK,
    AddRows,
    growing_table,
    require_replaceable,
    work_beside,
)
from shaken._store.run_records import Precision
from shaken._store.tables import NONE

_SAMPLE = 8  # images that quick checks run on
_MOST_FITTED_BYTES = 2**25

AnyRun = TypeVar("AnyRun", bound=RunIdentity)


@dataclass(frozen=True)
class Options:
    data: DataOptions
    run: RunOptions
    model: ModelOptions


def start_engine(probed: Probed, seed: int, run: RunOptions, dtype: str = "fp32") -> Engine:
    """With Ray, the device is the workers'; this machine only runs the first checks."""
    here = choose_device(None if run.ray and run.device != "cpu" else run.device)
    blueprint = Blueprint(probed, choose_shortcuts(probed), int(seed), dtype, run.batch_size)
    return Engine(blueprint, here)


def require_room(images: int, settings: int, draws: int) -> None:
    if images * settings * draws > MOST_VOTES:
        raise ShakenError(
            f"{images:,} images × {settings} settings × {draws:,} draws is past the limit of "
            f"{MOST_VOTES:,} votes. Pass --limit, or fewer --draws."
        )


class Workspace:
    """Use it in a `with`, which ends by closing the table, the lock and the cluster.

    `model` is what the user gave, or an engine that runs already. With a `form`, `out` is a
    folder of that kind, and else a table. Work that is there keeps its own sampler.
    """

    def __init__(
        self,
        model: object,
        data: object,
        options: Options,
        out: Location | None = None,
        form: type[Manifest[Struct]] | None = None,
        sampler: int = SAMPLER,
    ) -> None:
        self.options, self.out = options, None if out is None else Path(out)
        self.data_name = describe_data(data)
        self.unreadable: dict[int, str] = {}  # by row, with the reasons
        self.one_size = False  # whether an image of another input size counts as unreadable
        self._model, self.data, self._form = model, data, form
        self._closing = ExitStack()
        self._blocks: Path | None = None
        self._resumed = self._was_finished = False
        self._rounded: Engine | None = None
        self._responses: dict[Setting, Response] = {}
        self._fitted: dict[int, Picture] = {}  # the first images, which thumbnails need not decode
        # Before anything slow.
        earlier = None if self.out is None or form is None else earlier_work(self.out, form)
        if earlier is not None:
            sampler = getattr(earlier.identity, "sampler", sampler)
        self._sampler = min(sampler, SAMPLER)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._closing.__exit__(*failure)  # type: ignore[arg-type]

    @cached_property
    def images(self) -> Images:
        return self.options.data.open(self.data)

    @cached_property
    def loaded(self) -> Loaded:
        return Classifier(self._model, **self.options.model).loaded

    @cached_property
    def probed(self) -> Probed:
        if isinstance(self._model, Engine):
            probed = self._model.probed
        else:
            labels = self.images.labels
            count = None if labels is None else len(labels.names)
            probed = probe(self.loaded, readable_sample(self.images), count)
            probed = probed.with_sampler(self._sampler)
        self.say(str(probed.preprocess.to_record()))
        return probed

    @cached_property
    def exact(self) -> Engine:
        """In full precision, for the choices that are made on a sample."""
        if isinstance(self._model, Engine):
            return self._model
        return start_engine(self.probed, self.options.data.seed, self.options.run)

    @property
    def engine(self) -> Engine:
        return self._rounded or self.exact

    @cached_property
    def sample(self) -> Block:
        return sample_block(self.exact, self.images, _SAMPLE)

    @cached_property
    def _matched(self) -> tuple[Rows | None, Classes]:
        reading = self.probed.reading
        if self.images.labels is None:
            return None, reading.names
        classes = reading.classes or by_wordnet_ids(self.images.labels.names, reading.count)
        return match_labels(self.images.labels, classes, reading.count)

    @property
    def targets(self) -> Rows | None:
        """Each image's label, as an output of the model."""
        return self._matched[0]

    @property
    def classes(self) -> Classes:
        return self._matched[1]

    def leave_out_classless(self) -> None:
        """For jobs that measure accuracy, which an image without a class can't have."""
        if self.targets is None or not (classless := self.targets == NO_CLASS).any():
            return
        if classless.all():
            raise ShakenError(f"Every image is labelled {NONE!r}. Pass --labels none.")
        warn(f"{classless.sum():,} images are labelled {NONE!r}, and are left out.")
        self.images = self.images.take(np.flatnonzero(~classless))
        self._matched = self.targets[~classless], self.classes

    def model_identity(self, sketches: bool = True) -> ModelIdentity:
        """Without `sketches` it holds nothing of the images, and compares across data sets."""
        probed = self.probed
        return ModelIdentity(
            weights=probed.weights_fingerprint,
            preprocessing=probed.preprocess.to_record(),
            outputs=probed.reading.kind,
            class_map=probed.reading.groups,
            behaviour=behaviour_of(probed, choose_trials(probed, self.images, sketches)),
        )

    def response(self, setting: Setting) -> Response:
        if setting not in self._responses:
            self._responses[setting] = response_of(self.probed, setting)
        return self._responses[setting]

    def identity(self, groups: Rows | None = None) -> RunIdentity:
        return RunIdentity(
            **asdict(self.model_identity()),
            data=self.images.fingerprint(groups),
            classes=self.classes.fingerprint(),
            seed=int(self.options.data.seed),
            sampler=self.probed.sampler,
        )

    def claim(self, form: type[AnyManifest], identity: Struct) -> AnyManifest | None:
        """Be the folder's only writer. Returns the manifest of the work to go on with, if any."""
        if self.out is None:
            return None
        earlier = self._closing.enter_context(claim(self.out, form, identity))
        require_replaceable(self.out / REPORT, REPORT_MARK)
        self._blocks = self.out / "blocks"
        self._resumed = earlier is not None
        self._was_finished = earlier is not None and earlier.finished
        return earlier

    def begin(self, manifest: Manifest[Struct]) -> None:
        """Store the choices that saved work rests on. A finished result keeps its own manifest."""
        if self.out is not None and not self._was_finished:
            write_manifest(self.out, manifest)

    def with_pixels(self, identity: AnyRun, hashes: Array) -> AnyRun:
        """`identity` with the images' pixels, which an earlier result here must share."""
        whole = replace(identity, pixels=hashlib.sha256(hashes.tobytes()).hexdigest()[:32])
        if self.out is not None and self._form is not None:
            earlier_work(self.out, self._form, whole)
        return whole

    def table(
        self, begun: Manifest[Struct], header: Sequence[str], of_scores: bool = False
    ) -> AddRows:
        """Write `out` row by row, and keep the work beside it until the table is whole."""
        self._blocks = self._closing.enter_context(work_beside(self.out, begun))
        return self._closing.enter_context(growing_table(self.out, header, of_scores=of_scores))

    def choose_precision(
        self,
        settings: Sequence[Setting],
        stored: Precision | None = None,
        like: Precision | None = None,
    ) -> Precision:
        asked = self.options.run.dtype
        choose = partial(choose_precision, self.exact, self.sample, settings, stored=stored)
        if asked == "auto" and like is not None and stored is None:
            with suppress(ShakenError):  # a quantised export runs in no other precision
                self._rounded, precision = choose(like.dtype)
                return precision
        self._rounded, precision = choose(asked)
        return precision

    def say(self, message: str) -> None:
        say(message, self.options.run.progress)

    def announce(self, passes: int, settings: Sequence[Setting], at_most: bool = False) -> None:
        if not self.options.run.progress:
            return
        views = sum(setting.noise.needs_pictures for setting in settings) / max(len(settings), 1)
        expected = duration(passes * seconds_a_pass(self.engine, self.sample, views))
        in_part = any(setting.reach.layers not in (None, "all") for setting in settings)
        less = at_most or in_part or self._resumed or self.options.run.ray
        about = "at most about" if less else "about"
        where = f"{self.engine.device.type} in {self.engine.blueprint.dtype}"
        self.say(f"{passes:,} passes on {where}: {about} {expected}.")

    @cached_property
    def workers(self) -> Workers:
        run = self.options.run
        if run.ray is None:
            return run_here
        return self._closing.enter_context(cluster(run.ray, run.device))

    def stream(
        self, title: str, reducer: Reducer, rows: Rows | None = None, name: str = ""
    ) -> Iterator[Work]:
        """Each block's work in turn, for all images or these rows. It is saved under `name`."""
        images = self.images if rows is None else self.images.take(rows)
        task = Task(images, reducer, self.options.data.strict, self.one_size)
        saved = Saved(None, {})
        if self._blocks is not None:
            noises = {setting.key: self.response(setting) for setting in reducer.settings}
            saved = Saved(self._blocks / name, noises)
        shown = self.options.run.progress
        for work in run_blocks(self.workers, self.engine, task, saved, title, shown):
            for row, reason in work.unreadable.items():
                self.unreadable[row if rows is None else int(rows[row])] = reason
            self._keep_fitted(work, rows)
            yield work

    def _keep_fitted(self, work: Work, rows: Rows | None) -> None:
        for row, picture in zip(work.state["rows"].tolist(), work.fitted, strict=False):
            # A small picture is read again in no time.
            if len(self._fitted) >= min(_MOST_FITTED_BYTES // picture.nbytes, 512):
                return
            self._fitted[row if rows is None else int(rows[row])] = picture.copy()

    def run(self, title: str, reducer: Reducer, rows: Rows | None = None, name: str = "") -> Arrays:
        """As `stream`, with all blocks' arrays joined."""
        return gather(self.stream(title, reducer, rows, name))

    def on(self, images: Images) -> Self:
        """The same model, folder and workers, for other images."""
        other = copy.copy(self)
        other.images, other.unreadable, other._fitted = images, {}, {}  # noqa: SLF001
        return other

    def drop(self, state: Arrays, broken: Array) -> Arrays:
        """`state` without the images that the clean model has no finite answer for."""
        if not broken.any():
            return state
        for row in state["rows"][broken].tolist():
            self.unreadable[row] = "the model gives NaN or infinity for it"
        return {name: values[~broken] for name, values in state.items()}

    def name_unreadable(self) -> dict[str, str]:
        return name_unreadable(self.images, self.unreadable)

    def was_trained_on(self, hashes: Array) -> bool:
        """Known only of a model that `train` made."""
        known = self.loaded.trained_on
        return known is not None and bool(int(known, 16) % 2**64 == hashes.view("u8").sum())

    def warn_of_a_misfit(self, rows: Rows, answers: Array) -> None:
        """From the clean answers to these images."""
        if self.targets is None:
            return
        known = (self.targets[rows] >= 0) & (answers >= 0)
        if known.any():
            images, labels = self.images.take(rows[known]), self.targets[rows[known]]
            if cause := why_it_misfits(self.exact, images, labels, answers[known], self.classes):
                warn(cause)

    def read(self, row: int, views: bool = False) -> Block:
        """One image, or none if it is unreadable."""
        return read_block(self.images, [row], self.probed.preprocess, views=views, strict=False)

    def thumbnails(self, rows: Iterable[int]) -> dict[str, bytes]:
        """What the model saw, by the images' ids. One at a time, so memory stays small."""
        pictures = {}
        for row in sorted(set(rows)):
            for picture in [self._fitted[row]] if row in self._fitted else self.read(row).fitted:
                pictures[self.images.ids[row]] = thumbnail(picture)
        return pictures
