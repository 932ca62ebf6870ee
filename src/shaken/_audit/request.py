"""What an audit is asked to shake, and the settings that follow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from shaken._audit.counting import Enough
from shaken._audit.criteria import parse_criteria
from shaken._audit.records import AuditManifest, AuditRecord
from shaken._audit.result import Audit, refuse_to_shrink
from shaken._audit.summary import AuditedSetting
from shaken._data.open import describe_data
from shaken._errors import Numbers, ShakenError, require_count, require_share, warn
from shaken._models.probe import Probed
from shaken._noise.draw import Reach
from shaken._noise.kinds import Noise
from shaken._noise.layers import share_shaken
from shaken._noise.settings import Asked, Noises, Setting, check_layers, find_noise, parse_noises
from shaken._run.options import MOST_DRAWS, DataOptions
from shaken._run.sigma_ladders import choose_settings
from shaken._run.workspace import Workspace, require_room

DRAWS = 10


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
            layers = layers or like.record.layers
            draws = like.record.draws if draws is None else draws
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
        return self.within is not None or bool(self.like and self.like.record.taken)


def _noises_like(like: Audit, asked: Asked | None, sigma: Numbers | None) -> Asked:
    """The other run's noises and σ, but for those given here."""
    theirs: dict[str, dict[float, None]] = {}
    for setting in like.record.settings:
        theirs.setdefault(setting.noise, {})[setting.sigma] = None
    asked = asked or parse_noises([find_noise(name, like.noises) for name in theirs], sigma)
    return {noise: own or tuple(theirs.get(noise.name, ())) or None for noise, own in asked.items()}


def plan_audit(
    work: Workspace, request: Request
) -> tuple[list[Setting], Enough | None, AuditManifest]:
    """Claim the folder, and settle the settings and the precision. Saved work keeps its own."""
    labelled, baseline = work.images.labels is not None, request.baseline
    if baseline is not None:
        _require_pairing(work, request, baseline)
        labelled &= baseline.clean_accuracy is not None
    criteria = parse_criteria(request.fail_if, labelled, paired=baseline is not None)
    work.leave_out_classless()
    identity = work.identity()
    if request.stops_early:  # its work lies in another order
        identity = msgspec.structs.replace(identity, data=f"{identity.data} in stages")
    earlier = work.claim(AuditManifest, identity)

    def rungs_to_use(noise: Noise, ladder: Sequence[float]) -> Sequence[float]:
        # One block bears more than the whole network does, and there are many blocks.
        return ladder[-2:] if request.layers == "each" and noise.takes_layers else ladder

    asked = request.noises(work.probed) or _default_noises(work, request)
    if request.like is not None and request.noise is None:
        asked = _possible(work, asked, request.layers)
    stored = {} if earlier is None else earlier.record.ladders
    settings, ladders = choose_settings(
        work, work.images, asked, request.layers, stored, rungs_to_use
    )
    needed = len(work.images) if request.within is None else round(1.2 / request.within**2)
    require_room(min(len(work.images), needed), len(settings), request.draws)
    precisions = (None if run is None else run.record.precision for run in (earlier, request.like))
    precision = work.choose_precision(settings, *precisions)
    on_inputs = sum(s.passes(request.draws) for s in settings if s.sigma and s.reach == Reach())
    if on_inputs:
        work.engine.expect(min(len(work.images), needed) * on_inputs)
    chosen = work.options.data
    record = AuditRecord(
        model=work.probed.name,
        data=work.data_name,
        split=chosen.split,
        limit=chosen.limit and int(chosen.limit),
        seed=identity.seed,
        draws=request.draws,
        layers=request.layers,
        ladders=ladders,
        precision=precision,
        classes=list(work.classes.ids),
        criteria=criteria,
        settings=[_described(work, setting) for setting in settings],
        fast_paths=work.engine.fast_paths(settings),
        within=request.within,
    )
    if earlier is not None and earlier.finished:
        refuse_to_shrink(earlier.record, record, str(work.out))
    taken = [run.record.taken or 0 for run in (earlier, request.like) if run is not None]
    enough = Enough(request.within, max(taken, default=0)) if request.stops_early else None
    return settings, enough, AuditManifest(identity=identity, record=record)


def _require_pairing(work: Workspace, request: Request, baseline: Audit) -> None:
    if set(baseline.measured.votes.ids).isdisjoint(work.images.ids):
        raise ShakenError(
            f"The baseline has none of these images; it ran on {baseline.record.data}. Pass that."
        )
    if request.draws != baseline.record.draws:
        raise ShakenError(f"The baseline has {baseline.record.draws} draws. Leave out --draws.")


def _possible(work: Workspace, inherited: Asked, layers: str | None) -> Asked:
    """An export hides the weights and layers that its original was shaken in."""
    kept: Asked = {}
    for noise, sigmas in inherited.items():
        try:
            noise.parts_reached(work.probed, layers)
            kept[noise] = sigmas
        except ShakenError:
            warn(f"{noise.name} can't shake this model, and is left out.")
    return kept or parse_noises("pixels:0", None)


def _default_noises(work: Workspace, request: Request) -> Asked:
    if request.layers is not None:
        return parse_noises("weights-relative", request.sigma)
    if work.probed.has_weights:
        return parse_noises(["weights-relative", "pixels"], request.sigma)
    warn("The model has no weights to shake, so it gets pixels and views.")
    return parse_noises(["pixels", "views"], request.sigma)


def _described(work: Workspace, setting: Setting) -> AuditedSetting:
    parameters = setting.reach.parameters
    return AuditedSetting(
        noise=setting.noise.name,
        sigma=setting.sigma,
        layers=setting.reach.layers,
        key=setting.key,
        response=work.response(setting),
        random=setting.noise.is_random,
        meaning=setting.noise.meaning,
        weights_shaken=share_shaken(work.probed, parameters) if parameters else None,
    )


def sample_like(like: Audit, data: object, given: DataOptions, seed: int | None) -> DataOptions:
    """The other run's sample of the images, but for what is given here."""
    theirs = like.record
    return replace(
        given,
        seed=theirs.seed if seed is None else seed,
        limit=given.limit or theirs.limit,
        split=given.split or (theirs.split if theirs.data == describe_data(data) else None),
    )
