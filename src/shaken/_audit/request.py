"""What an audit is asked to shake, and the images and settings that follow."""

import os
from collections.abc import Sequence, Sized
from dataclasses import replace

import numpy as np

from shaken._audit.counting import most_images
from shaken._audit.pairing import flattered
from shaken._audit.records import AuditRecord, TrainingOverlap, setting_name
from shaken._audit.run import Run
from shaken._data.images import Images, sample_rows, sampling_order
from shaken._data.open import Data, DataOptions, describe_data
from shaken._engine.choices import choose_precision, choose_settings
from shaken._engine.engine import Engine
from shaken._engine.noise.draw import Reach
from shaken._engine.noise.kinds import Noise, WeightNoise
from shaken._engine.noise.settings import (
    Asked,
    Noises,
    Setting,
    aim,
    check_layers,
    find_noise,
    parse_noises,
)
from shaken._engine.options import RunOptions, require_room
from shaken._errors import Numbers, ShakenError, listed, require_count, require_share, warn
from shaken._labels.groups import Grouping
from shaken._labels.overlap import (
    TrainingImages,
    has_training_images,
    seen_in_training,
    trained_on_them,
)
from shaken._models.probe import Probed
from shaken._store.run_records import Precision, SigmaGrids
from shaken.stats.votes import MOST_DRAWS

_DRAWS = 10
_MOST_MISSING = 0.01  # of a baseline's images, so that a few bad files may be deleted
_ENOUGH_UNSEEN, _ENOUGH_SHARE = 30, 0.1  # either will do


class Request:
    def __init__(
        self,
        noise: Noises | None,
        sigma: Numbers | None,
        draws: int | None,
        layers: str | None,
        within: float | None,
        like: Run | None,
    ) -> None:
        require_count("--draws", draws, most=MOST_DRAWS)
        require_share("--within", within)
        self._noise, self._sigma, self._within, self._like = noise, sigma, within, like
        self.draws = int(draws or (like.record.draws if like else _DRAWS))
        self.layers = layers or (like.record.layers if like else None)
        check_layers(self.layers, self._noises(None) or parse_noises("weights-relative", sigma))

    def _noises(self, probed: Probed | None) -> Asked | None:
        """Those of the other run fill in what is not given. None leaves them to the model."""
        asked = None if self._noise is None else parse_noises(self._noise, self._sigma, probed)
        if self._like is None:
            return asked
        theirs: dict[str, dict[float, None]] = {}
        for setting in self._like.settings:
            theirs.setdefault(setting.noise, {})[setting.sigma] = None
        if asked is None:
            noises = [find_noise(name, self._like.noises) for name in theirs]
            asked = parse_noises(noises, self._sigma)
        return {n: own or tuple(theirs.get(n.name, ())) or None for n, own in asked.items()}

    def _default_noises(self, probed: Probed) -> Asked:
        if self.layers is not None:
            return parse_noises("weights-relative", self._sigma)
        if probed.has_weights:
            return parse_noises(["weights-relative", "pixels"], self._sigma)
        warn("The model has no weights to shake, so it gets pixels and views.")
        return parse_noises(["pixels", "views"], self._sigma)

    def _possible(self, probed: Probed, inherited: Asked) -> Asked:
        """An export hides the weights and layers that its original was shaken in."""
        kept: Asked = {}
        for noise, sigmas in inherited.items():
            try:
                aim(probed, noise, self.layers)
                kept[noise] = sigmas
            except ShakenError:
                warn(f"{noise.name} can't shake this model, and is left out.")
        return kept or parse_noises("pixels:0", None)

    def plan(
        self, exact: Engine, images: Images, earlier: AuditRecord | None, run: RunOptions
    ) -> tuple[list[Setting], SigmaGrids, Engine, Precision]:
        """The settings, and the engine that suits them. Saved work keeps its own choices."""

        def sigmas_to_use(noise: Noise, grid: Sequence[float]) -> Sequence[float]:
            # One block bears more than the whole network does, and there are many blocks.
            return grid[-2:] if self.layers == "each" and isinstance(noise, WeightNoise) else grid

        asked = self._noises(exact.probed) or self._default_noises(exact.probed)
        if self._like is not None and self._noise is None:
            asked = self._possible(exact.probed, asked)
        grids, precision = ({}, None) if earlier is None else (earlier.ladders, earlier.precision)
        settings, grids = choose_settings(
            exact, images, asked, self.layers, grids, sigmas_to_use, run.progress
        )
        count = min(len(images), most_images(self._within) if self._within else len(images))
        require_room(count, len(settings), self.draws)
        theirs = None if self._like is None else self._like.record.precision
        engine, precision = choose_precision(exact, images, settings, run.dtype, precision, theirs)
        if on_inputs := [each for each in settings if each.sigma and each.reach == Reach()]:
            engine.expect(count * sum(setting.passes(self.draws) for setting in on_inputs))
        return settings, grids, engine, precision


def sample_like(like: AuditRecord, data: Data, given: DataOptions, seed: int | None) -> DataOptions:
    """The other run's sample of the images, but for what is given here."""
    is_same_data = like.data == describe_data(data)
    return replace(
        given,
        seed=like.seed if seed is None else seed,
        limit=given.limit or like.limit,
        split=given.split or (like.split if is_same_data else None),
        glob=given.glob or (like.glob if is_same_data else None),
    )


def unseen_images(
    data: Data,
    sample: DataOptions,
    images: Images,
    grouping: Grouping,
    model: TrainingImages,
    is_a_check: bool,
) -> tuple[Images, TrainingOverlap]:
    """Those that the model was not trained on. Other images fill a limited sample up again."""
    grouping.named(images.ids, images.rows, np.array(not grouping.is_named))  # before any pass
    if not has_training_images(images, grouping, model):
        return images, None
    whole = images
    if len(images) == sample.limit and isinstance(data, os.PathLike | Sized):  # not a stream
        whole = replace(sample, limit=None).open(data)
    # In the order of any sample, so that audits of two models share as many images as they can.
    order, count, rows = sampling_order(len(whole), sample.seed), 0, np.arange(0)
    while len(rows) < len(images) and count < len(whole):
        count = 4 * count or len(images)
        taken = sample_rows(len(whole), count, sample.seed)
        unseen = taken[~seen_in_training(whole.take(taken), grouping, model)]
        rows = order[np.isin(order, unseen)][: len(images)]
    if len(rows) >= min(_ENOUGH_UNSEEN, _ENOUGH_SHARE * len(images)):
        warn(
            "The model was trained on some of these images. They are left out, and the audit takes "
            f"{len(rows):,} others."
        )
        return whole.take(np.sort(rows)), "left out"
    if is_a_check:
        raise trained_on_them(len(whole) - len(rows), len(whole))
    warn(flattered("The model"))
    return images, "included"


def require_pairing(baseline: Run, images: Images, draws: int) -> None:
    if set(baseline.ids).isdisjoint(images.ids):
        raise ShakenError(
            f"The baseline has none of these images; it ran on {baseline.record.data}. Pass that, "
            "or a higher --limit."
        )
    if draws != baseline.record.draws:
        raise ShakenError(f"The baseline has {baseline.record.draws} draws. Leave out --draws.")


def require_its_images(baseline: Run, data: Data, sample: DataOptions, images: Images) -> None:
    """Else a check would pass once the images that a model gets wrong are gone."""
    missing = set(baseline.ids).difference(images.ids)
    if missing and len(images) == sample.limit:  # they may just lie outside this sample
        if not isinstance(data, str | os.PathLike):  # which can't always be read twice
            return
        missing.difference_update(replace(sample, limit=None).open(data).ids)
    if len(missing) > _MOST_MISSING * len(baseline.ids):
        raise ShakenError(
            f"{len(missing):,} of the baseline's {len(baseline.ids):,} images are gone or have no "
            f"label: {listed(sorted(missing), 3)}. Restore them, or audit the old model again "
            "on this data."
        )


def require_a_shared_setting(baseline: Run, record: AuditRecord) -> None:
    """Else a check that was asked for under these noises would pass on clean images alone."""
    theirs = list(map(setting_name, baseline.settings))
    guards_them = any(criterion.startswith("accuracy_drop") for criterion in record.criteria)
    if guards_them and set(theirs).isdisjoint(map(setting_name, record.settings)):
        raise ShakenError(
            f"The baseline has none of these settings, but {listed(theirs, 3)}. Leave out "
            "--noise and --sigma, or audit the old model with them too."
        )
