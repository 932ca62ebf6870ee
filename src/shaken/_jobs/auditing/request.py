"""What an audit is asked to shake, and the settings that follow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shaken._data.open import describe_data
from shaken._errors import Numbers, require_count, warn
from shaken._jobs.auditing.criteria import parse_criteria
from shaken._jobs.auditing.result import Audit, refuse_to_shrink
from shaken._noise.kinds import Noise
from shaken._noise.parts import share_shaken
from shaken._noise.settings import Asked, Noises, Setting, check_layers, find_noise, parse_noises
from shaken._store.audit import AuditedSetting, AuditManifest, AuditRecord
from shaken._workspace.ladders import choose_settings
from shaken._workspace.options import MOST_DRAWS, DataOptions
from shaken._workspace.workspace import Workspace, require_room

DRAWS = 10


@dataclass(frozen=True)
class Request:
    noises: Asked | None  # None leaves them to the model
    sigma: Numbers | None
    draws: int
    layers: str | None
    fail_if: str | Sequence[str] | None

    @classmethod
    def of(
        cls,
        noise: Noises | None,
        sigma: Numbers | None,
        draws: int | None,
        layers: str | None,
        fail_if: str | Sequence[str] | None,
        like: Audit | None,
    ) -> "Request":
        asked = None if noise is None else parse_noises(noise, sigma)
        if like is not None:
            asked = _noises_like(like, asked, sigma)
            layers = layers or like.record.layers
            draws = like.record.draws if draws is None else draws
        require_count("--draws", draws, most=MOST_DRAWS)
        check_layers(layers, asked or parse_noises("weights-relative", sigma))
        return cls(asked, sigma, DRAWS if draws is None else int(draws), layers, fail_if)


def _noises_like(like: Audit, asked: Asked | None, sigma: Numbers | None) -> Asked:
    """The other run's noises and σ, but for those given here."""
    theirs: dict[str, dict[float, None]] = {}
    for setting in like.record.settings:
        theirs.setdefault(setting.noise, {})[setting.sigma] = None
    asked = asked or parse_noises([find_noise(name, like.noises) for name in theirs], sigma)
    return {noise: own or tuple(theirs.get(noise.name, ())) or None for noise, own in asked.items()}


def plan_audit(work: Workspace, request: Request) -> tuple[list[Setting], AuditManifest]:
    """Claim the folder, and settle the settings and the precision. Saved work keeps its own."""
    criteria = parse_criteria(request.fail_if, labelled=work.images.labels is not None)
    work.leave_out_classless()
    identity = work.identity()
    earlier = work.claim(AuditManifest, identity)

    def rungs_to_use(noise: Noise, ladder: Sequence[float]) -> Sequence[float]:
        # One block bears more than the whole network does, and there are many blocks.
        return ladder[-2:] if request.layers == "each" and noise.takes_layers else ladder

    asked = request.noises or _default_noises(work, request)
    stored = {} if earlier is None else earlier.record.ladders
    settings, ladders = choose_settings(
        work, work.images, asked, request.layers, stored, rungs_to_use
    )
    require_room(len(work.images), len(settings), request.draws)
    precision = work.choose_precision(
        settings, None if earlier is None else earlier.record.precision
    )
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
    )
    if earlier is not None and earlier.finished:
        refuse_to_shrink(earlier.record, record, str(work.out))
    return settings, AuditManifest(identity=identity, record=record)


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
