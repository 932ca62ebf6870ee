"""A gate at work: its engine, its procedure, and what it has seen so far."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from msgspec import UNSET
from msgspec.structs import asdict
from scipy.special import expit

from shaken._data.images import Images
from shaken._engine.engine import Engine
from shaken._engine.task import Work
from shaken._errors import warn
from shaken._jobs.gating.decisions import Decisions
from shaken._jobs.gating.observing import Decide
from shaken._jobs.gating.watch import Watch
from shaken._stats import Array
from shaken._stats.certify import accepted_at
from shaken._stats.evidence import Evidence
from shaken._stats.procedure import Outcome
from shaken._stats.ranking import aurc
from shaken._stats.votes import INVALID
from shaken._store.contents import Contents
from shaken._store.gate import CheckedTriage, GateManifest, TriageSummary
from shaken._workspace.options import DataOptions, RunOptions
from shaken._workspace.workspace import Options, Workspace, start_engine

_IN_MEMORY = Options(DataOptions(labels="none"), RunOptions(), {})


@dataclass(frozen=True)
class Seen:
    """One entry for each image. An unreadable one has taken no passes."""

    answers: Array
    log_odds: Array
    model_answers: Array
    baseline: Array  # max softmax's log-odds
    entropy: Array
    passes: Array
    hashes: Array
    candidates: list[list[int]]  # the likeliest first

    @classmethod
    def nothing(cls, count: int) -> "Seen":
        return cls(
            answers=np.full(count, -1),
            log_odds=np.full(count, np.nan),
            model_answers=np.full(count, -1),
            baseline=np.full(count, np.nan),
            entropy=np.full(count, np.nan),
            passes=np.zeros(count, np.int64),
            hashes=np.zeros(count, np.int64),
            candidates=[[]] * count,
        )


class RunningGate:
    def __init__(self, stored: Contents[GateManifest], engine: Engine, decide: Decide) -> None:
        self.stored, self.engine, self.decide = stored, engine, decide
        self.record = stored.manifest.record
        self.watch = Watch(stored.table, self.record.model.classes)
        self._fast_paths = engine.fast_paths(decide.settings)
        # An engine has one working copy of the weights, and one pass uses all cores anyway.
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        """For a service's worker processes, each of which needs its own lock and watch."""
        return RunningGate, (self.stored, self.engine, self.decide)

    def with_record(self, stored: Contents[GateManifest]) -> "RunningGate":
        return RunningGate(stored, Engine(self.engine.blueprint, self.engine.device), self.decide)

    def moved(self, run: RunOptions) -> "RunningGate":
        plan = self.engine.blueprint
        engine = start_engine(plan.probed, plan.seed, run, plan.dtype)
        return RunningGate(self.stored, engine, self.decide)

    def __call__(self, given: object) -> Decisions:
        shape = tuple(getattr(given, "shape", ()))
        in_colour = self.engine.probed.preprocess.channels == 3
        one_colour_image = len(shape) == 3 and (shape[2] == 3 or (in_colour and shape[0] == 3))
        if len(shape) == 2 or one_colour_image:
            given = [given]
        with Workspace(self.engine, given, _IN_MEMORY) as work:
            seen = self.decide_all(work)
        return self.decisions(work.images, seen, summary=self.summarise(work, seen, pooled=True))

    def decide_all(
        self, work: Workspace, as_they_come: Callable[[Decisions], None] | None = None
    ) -> Seen:
        self._check_range(work.images)
        work.one_size = self.stored.manifest.identity.behaviour is not UNSET
        if not work.one_size:
            self._check_size(work.images)
        seen = Seen.nothing(len(work.images))
        with self._lock:
            for block in work.stream("Deciding", self.decide):
                self._enter(block, seen)
                if as_they_come is not None:
                    span = slice(block.span.start, block.span.stop)
                    as_they_come(self.decisions(work.images, seen, span))
        return seen

    def _enter(self, block: Work, seen: Seen) -> None:
        if len(rows := block.state["rows"]):
            evidence = self.decide.evidence(block.state)
            outcome = self.decide.procedure(evidence)
            seen.answers[rows] = outcome.answers
            seen.model_answers[rows] = evidence.answers
            seen.log_odds[rows] = outcome.log_odds
            seen.baseline[rows] = evidence.clean["log_odds"]
            seen.entropy[rows] = outcome.entropy
            seen.passes[rows] = 1 + outcome.draws
            seen.hashes[rows] = block.state["hashes"]
            for row, classes in zip(rows, self._candidates(evidence, outcome), strict=False):
                seen.candidates[row] = classes

    def _candidates(self, evidence: Evidence, outcome: Outcome) -> Iterator[list[int]]:
        sets, rivals = self.record.summary.sets, evidence.rivals
        if sets is None or rivals is None:
            return
        log_p = self.decide.procedure.likeliest(evidence, outcome).log_p
        members = sets.members(rivals.classes, log_p, outcome.answers)
        members[outcome.answers == INVALID] = False
        for classes, mask, order in zip(rivals.classes, members, np.argsort(-log_p), strict=True):
            yield classes[order[mask[order]]].tolist()

    def _check_size(self, images: Images) -> None:
        """A gate from format 1 decides on any size, as it did."""
        probed = self.engine.probed
        if probed.preprocess.size is None:
            height, width, _ = probed.input_shape
            first = images.readable(range(min(len(images), 16)))
            if any(picture.shape[:2] != (height, width) for picture in first):
                warn(f"The guarantee holds only for images of the size {height} × {width}.")

    def _check_range(self, images: Images) -> None:
        if self.engine.probed.preprocess.input_is_normalised:
            first = images.readable(range(min(len(images), 16)))
            if first and all(p.dtype != np.uint8 and 0 <= p.min() <= p.max() <= 1 for p in first):
                warn(
                    "The gate was calibrated on normalised floats and reads these as such, but "
                    "they lie in [0, 1]. Normalise them as in calibration, or pass uint8 images."
                )

    def decisions(
        self,
        images: Images,
        seen: Seen,
        span: slice = slice(None),
        summary: TriageSummary | None = None,
    ) -> Decisions:
        names = self.record.model.classes
        candidates = None
        if self.record.summary.sets is not None:
            candidates = [_named(each, names) for each in seen.candidates[span]]
        return Decisions(
            list(images.ids[span]),
            [names[at] if at >= 0 else None for at in seen.answers[span].tolist()],
            expit(seen.log_odds[span]),
            accepted_at(seen.log_odds[span], self.record.cut),
            seen.entropy[span],
            seen.passes[span],
            summary,
            candidates=candidates,
        )

    def summarise(self, work: Workspace, seen: Seen, pooled: bool = False) -> TriageSummary:
        """Warns of what the guarantee doesn't cover. Small `pooled` calls are judged together."""
        read, chances = seen.passes > 0, expit(seen.log_odds)
        accepted = accepted_at(seen.log_odds, self.record.cut)
        drift = self.watch.drift_so_far if pooled else self.watch.drift
        lapse = drift(seen.log_odds[read], seen.answers[read])
        cautions = [lapse] if lapse else []
        if known := self.watch.seen(seen.hashes[read]):
            cautions.append(
                f"{known} of these images were used in calibration, so they are no fresh test of "
                "the gate."
            )
        for caution in cautions:
            warn(caution)
        return TriageSummary(
            data=work.data_name,
            images=len(read),
            coverage=_mean(accepted),
            passes_per_image=_mean(seen.passes[read]) or 0.0,
            estimated_accuracy=_mean(chances[read]),
            estimated_error=_mean(1 - chances[accepted]),
            certified=self.record.cut is not None,
            max_error=self.record.summary.max_error,
            drift=lapse is not None,
            seen_in_calibration=known,
            unreadable=work.name_unreadable(),
            warnings=cautions,
            fast_paths=self._fast_paths,
            sets_size=self._over_sets(np.array(list(map(len, seen.candidates))), read),
        )

    def checked(self, summary: TriageSummary, seen: Seen, targets: Array | None) -> TriageSummary:
        """With the true figures, if there are labels."""
        read = seen.passes > 0
        if targets is None or not read.any():
            return summary
        right = seen.answers == targets
        listed = np.array(
            [label in own for label, own in zip(targets, seen.candidates, strict=True)]
        )
        return CheckedTriage(
            **asdict(summary),
            accuracy=float(right[read].mean()),
            error=_mean(~right[accepted_at(seen.log_odds, self.record.cut)]),
            aurc=aurc(seen.log_odds[read], right[read]),
            baseline_aurc=aurc(seen.baseline[read], (seen.model_answers == targets)[read]),
            sets_coverage=self._over_sets(listed, read),
        )

    def _over_sets(self, values: Array, read: Array) -> float | None:
        return None if self.record.summary.sets is None else _mean(values[read])


def _named(classes: list[int], names: tuple[str, ...]) -> list[str]:
    return [names[at] for at in classes]


def _mean(values: Array) -> float | None:
    return float(values.mean()) if len(values) else None
