"""What an audit is asked to shake, and the settings that follow."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from shaken._audit.counting import StoppingRule
from shaken._audit.criteria import parse_criteria
from shaken._audit.page.setting_names import setting_name
from shaken._audit.records import AuditRecord
from shaken._audit.result import Audit, run_of
from shaken._audit.summary import AuditedSetting
from shaken._data.images import Images
from shaken._data.open import describe_data
from shaken._engine.choices import choose_precision, choose_settings
from shaken._engine.engine import Engine
from shaken._engine.noise.draw import Reach, share_shaken
from shaken._engine.noise.kinds import Noise
from shaken._engine.noise.settings import (
    Asked,
    Noises,
    Setting,
    check_layers,
    find_noise,
    parse_noises,
)
from shaken._engine.options import DataOptions, require_room
from shaken._errors import Numbers, ShakenError, listed, require_count, require_share, warn
from shaken._models.probe import Probed
from shaken._store.run_records import Ladders, Precision
from shaken.stats.votes import MOST_DRAWS

DRAWS = 10
_MOST_MISSING = 0.01  # of a baseline's images, so that a few bad files may be deleted


@dataclass(frozen=True)
class Request:
    noise: Noises | None
    sigma: Numbers | None
    draws: int
    layers: str | None
    fail_if: str | Sequence[str] | None
    within: float | None
    like: Audit | None
    baseline: Audit | None

    @classmethod
    def of(
        cls,
        noise: Noises | None,
        sigma: Numbers | None,
        draws: int | None,
        layers: str | None,
        fail_if: str | Sequence[str] | None,
        within: float | None,
        like: Audit | None,
        baseline: Audit | None,
    ) -> "Request":
        if like is not None and baseline is not None:
            raise ShakenError("--baseline repeats its own settings. Leave out --like.")
        if (like := baseline or like) is not None:
            layers = layers or like._record.layers
            draws = like._record.draws if draws is None else draws
        require_count("--draws", draws, most=MOST_DRAWS)
        require_share("--within", within)
        draws = DRAWS if draws is None else int(draws)
        request = cls(noise, sigma, draws, layers, fail_if, within, like, baseline)
        check_layers(layers, request.noises(None) or parse_noises("weights-relative", sigma))
        return request

    def noises(self, probed: Probed | None) -> Asked | None:
        """None leaves them to the model."""
        asked = None if self.noise is None else parse_noises(self.noise, self.sigma, probed)
        return asked if self.like is None else _noises_like(self.like, asked, self.sigma)

    @property
    def stops_early(self) -> bool:
        return self.within is not None or bool(self.like and self.like._record.taken)

    def criteria(self, images: Images) -> list[str]:
        labelled = images.labels is not None
        if self.baseline is not None:
            _require_pairing(images, self.draws, self.baseline)
            labelled &= self.baseline.clean_accuracy is not None
        return parse_criteria(self.fail_if, labelled, paired=self.baseline is not None)

    def require_the_baselines_images(
        self, data: object, sample: DataOptions, images: Images
    ) -> None:
        """Else a check would pass once the images that a model gets wrong are gone."""
        if self.baseline is None or not self.fail_if:
            return
        theirs = run_of(self.baseline).votes.ids
        missing = set(theirs).difference(images.ids)
        if missing and len(images) == sample.limit:  # they may just lie outside this sample
            if not isinstance(data, str | os.PathLike):  # which can't always be read twice
                return
            missing.difference_update(replace(sample, limit=None).open(data).ids)
        if len(missing) > _MOST_MISSING * len(theirs):
            raise ShakenError(
                f"{len(missing):,} of the baseline's {len(theirs):,} images are gone or have no "
                f"label: {listed(sorted(missing), 3)}. Restore them, or audit the old model again "
                "on this data."
            )

    def require_a_shared_setting(self, record: AuditRecord) -> None:
        """Else a check that was asked for under these noises would pass on clean images alone."""
        if self.baseline is None or (self.noise is None and self.sigma is None):
            return
        theirs = list(map(setting_name, self.baseline._record.settings))
        guards_them = any(criterion.startswith("accuracy_drop") for criterion in record.criteria)
        if guards_them and set(theirs).isdisjoint(map(setting_name, record.settings)):
            raise ShakenError(
                f"The baseline has none of these settings, but {listed(theirs, 3)}. Leave out "
                "--noise and --sigma, or audit the old model with them too."
            )

    def images_needed(self, available: int) -> int:
        """At most."""
        return available if self.within is None else min(available, round(1.2 / self.within**2))

    def stopping_rule(self, earlier: AuditRecord | None) -> StoppingRule | None:
        if not self.stops_early:
            return None
        runs = (earlier, None if self.like is None else self.like._record)
        return StoppingRule(self.within, max((run.taken or 0 for run in runs if run), default=0))


def _noises_like(like: Audit, asked: Asked | None, sigma: Numbers | None) -> Asked:
    """The other run's noises and σ, but for those given here."""
    theirs: dict[str, dict[float, None]] = {}
    for setting in like._record.settings:
        theirs.setdefault(setting.noise, {})[setting.sigma] = None
    objects = like._noises  # noqa: SLF001
    asked = asked or parse_noises([find_noise(name, objects) for name in theirs], sigma)
    return {noise: own or tuple(theirs.get(noise.name, ())) or None for noise, own in asked.items()}


def plan_settings(
    engine: Engine, images: Images, request: Request, earlier: AuditRecord | None, progress: bool
) -> tuple[list[Setting], Ladders]:
    """Saved work keeps its own ladders."""

    def rungs_to_use(noise: Noise, ladder: Sequence[float]) -> Sequence[float]:
        # One block bears more than the whole network does, and there are many blocks.
        return ladder[-2:] if request.layers == "each" and noise._takes_layers else ladder

    asked = request.noises(engine.probed) or _default_noises(engine.probed, request)
    if request.like is not None and request.noise is None:
        asked = _possible(engine.probed, asked, request.layers)
    stored = {} if earlier is None else earlier.ladders
    settings, ladders = choose_settings(
        engine, images, asked, request.layers, stored, rungs_to_use, progress
    )
    require_room(request.images_needed(len(images)), len(settings), request.draws)
    return settings, ladders


def plan_engine(
    exact: Engine,
    images: Images,
    request: Request,
    settings: Sequence[Setting],
    dtype: str,
    earlier: AuditRecord | None,
) -> tuple[Engine, Precision]:
    """In the precision and the runtime that suit these settings."""
    stored = None if earlier is None else earlier.precision
    like = None if request.like is None else request.like._record.precision
    engine, precision = choose_precision(exact, images, settings, dtype, stored, like)
    on_inputs = sum(s.passes(request.draws) for s in settings if s.sigma and s.reach == Reach())
    if on_inputs:
        engine.expect(request.images_needed(len(images)) * on_inputs)
    return engine, precision


def _require_pairing(images: Images, draws: int, baseline: Audit) -> None:
    if set(run_of(baseline).votes.ids).isdisjoint(images.ids):
        raise ShakenError(
            f"The baseline has none of these images; it ran on {baseline._record.data}. Pass that, "
            "or a higher --limit."
        )
    if draws != baseline._record.draws:
        raise ShakenError(f"The baseline has {baseline._record.draws} draws. Leave out --draws.")


def _possible(probed: Probed, inherited: Asked, layers: str | None) -> Asked:
    """An export hides the weights and layers that its original was shaken in."""
    kept: Asked = {}
    for noise, sigmas in inherited.items():
        try:
            noise._parts_reached(probed, layers)
            kept[noise] = sigmas
        except ShakenError:
            warn(f"{noise.name} can't shake this model, and is left out.")
    return kept or parse_noises("pixels:0", None)


def _default_noises(probed: Probed, request: Request) -> Asked:
    if request.layers is not None:
        return parse_noises("weights-relative", request.sigma)
    if probed.has_weights:
        return parse_noises(["weights-relative", "pixels"], request.sigma)
    warn("The model has no weights to shake, so it gets pixels and views.")
    return parse_noises(["pixels", "views"], request.sigma)


def described(engine: Engine, setting: Setting) -> AuditedSetting:
    parameters = setting.reach.parameters
    return AuditedSetting(
        noise=setting.noise.name,
        sigma=setting.sigma,
        layers=setting.reach.layers,
        key=setting.key,
        response=engine.response(setting),
        random=setting.noise.is_random,
        meaning=setting.noise._meaning,
        weights_shaken=share_shaken(engine.probed, parameters) if parameters else None,
    )


def sample_like(like: Audit, data: object, given: DataOptions, seed: int | None) -> DataOptions:
    """The other run's sample of the images, but for what is given here."""
    theirs = like._record
    is_same_data = theirs.data == describe_data(data)
    return replace(
        given,
        seed=theirs.seed if seed is None else seed,
        limit=given.limit or theirs.limit,
        split=given.split or (theirs.split if is_same_data else None),
        glob=given.glob or (theirs.glob if is_same_data else None),
    )
