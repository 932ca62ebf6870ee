"""A gate at work: its engine, its procedure, and what it has seen so far."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np
from msgspec import UNSET
from msgspec.structs import asdict
from scipy.special import expit

from shaken._data.images import Images
from shaken._engine.engine import Engine
from shaken._engine.task import Work
from shaken._errors import warn
from shaken._gate.acceptance import Handling, Seen, lots
from shaken._gate.decisions import Decisions, columns, mean_of
from shaken._gate.drift import LOOKS, SCORE, sign_names
from shaken._gate.drift_detector import Watch
from shaken._gate.dynamic_batching import Turns
from shaken._gate.evidence import Evidence
from shaken._gate.page.drift import drift_message
from shaken._gate.policy import Outcome
from shaken._gate.records import CheckedTriage, DriftSign, GateManifest, TriageSummary
from shaken._gate.reducers import Decide
from shaken._run.options import DataOptions, RunOptions
from shaken._run.workspace import Options, Workspace, start_engine
from shaken._stats import Array
from shaken._stats.ranking import aurc
from shaken._stats.votes import INVALID, NO_CLASS
from shaken._store.contents import Contents

_IN_MEMORY = Options(DataOptions(labels="none"), RunOptions(), {})
_FEWEST_CHOICES, _MOST_CHOICES = 3, 9  # a lone candidate would give a spot check away
_FEW_IMAGES, _PASSES_OF_A_SERVICE = 8, 20_000


class RunningGate:
    def __init__(self, stored: Contents[GateManifest], engine: Engine, decide: Decide) -> None:
        self.stored, self.engine, self.decide = stored, engine, decide
        self.record = stored.manifest.record
        self.watch = Watch(stored.table, self.record.model.classes)
        self._fast_paths = engine.fast_paths(decide.settings)
        self._turns, self._serves = Turns(), False

    def __reduce__(self) -> tuple[object, ...]:
        """For a service's worker processes, each of which needs its own lock and watch."""
        return RunningGate, (self.stored, self.engine, self.decide)

    def with_record(self, stored: Contents[GateManifest]) -> "RunningGate":
        return RunningGate(stored, Engine(self.engine.blueprint, self.engine.device), self.decide)

    def moved(self, run: RunOptions) -> "RunningGate":
        plan = self.engine.blueprint
        engine = start_engine(plan.probed, plan.seed, run, plan.dtype)
        moved = RunningGate(self.stored, engine, self.decide)
        moved.watch = self.watch
        return moved

    def columns(self, handling: Handling) -> tuple[str, ...]:
        with_sets = self.record.summary.sets is not None
        return columns(handling.explain, handling.spot_check is not None, with_sets)

    def __call__(self, given: object, handling: Handling) -> Decisions:
        shape = tuple(getattr(given, "shape", ()))
        in_colour = self.engine.probed.preprocess.channels == 3
        one_colour_image = len(shape) == 3 and (shape[2] == 3 or (in_colour and shape[0] == 3))
        if len(shape) == 2 or one_colour_image:
            given = [given]
        with Workspace(self.engine, given, _IN_MEMORY) as work:
            work.workers = self._turns
            seen = self.decide_all(work, handling)
        summary = self.summarise(work, seen, handling)
        return self.decisions(work.images, seen, handling, summary=summary)

    def decide_all(
        self,
        work: Workspace,
        handling: Handling,
        as_they_come: Callable[[Decisions], None] | None = None,
    ) -> Seen:
        self._check_range(work.images)
        work.one_size = self.stored.manifest.identity.behaviour is not UNSET
        if not work.one_size:
            self._check_size(work.images)
        screen = self.decide.screen
        signs = 0 if screen is None else len(LOOKS) + len(screen.layers)
        seen = Seen.nothing(len(work.images), signs)
        self._choose_runtime(len(work.images), work.workers is self._turns)
        with nullcontext() if work.workers is self._turns else self._turns.engine_lock:
            for block in work.stream("Deciding", self.decide):
                self._enter(block, seen, handling.for_review)
                if as_they_come is not None:
                    span = slice(block.span.start, block.span.stop)
                    as_they_come(self.decisions(work.images, seen, handling, span))
        return seen

    def _choose_runtime(self, images: int, in_memory: bool) -> None:
        """A call with a few images is taken for the first of a service's many."""
        alone = in_memory and images < _FEW_IMAGES
        if alone and self._serves:
            return
        passes = _PASSES_OF_A_SERVICE if alone else images * self.record.summary.passes_per_image
        with self._turns.engine_lock:
            self.engine.expect(passes, self.decide.taps, alone)
            self._fast_paths = self.engine.fast_paths(self.decide.settings)
            self._serves |= alone

    def _enter(self, block: Work, seen: Seen, for_review: bool) -> None:
        if not len(rows := block.state["rows"]):
            return
        evidence, screened = self.decide.evidence(block.state), self.decide.screened(block.state)
        outcome = self.decide.procedure(evidence)
        seen.answers[rows] = outcome.answers
        seen.model_answers[rows] = evidence.answers
        seen.log_odds[rows] = outcome.log_odds
        seen.baseline[rows] = evidence.clean["log_odds"]
        seen.entropy[rows] = outcome.entropy
        seen.passes[rows] = 1 + outcome.draws
        seen.hashes[rows] = block.state["hashes"]
        seen.foreign[rows], seen.signs[rows] = screened.foreign, screened.signs
        if for_review or self.record.summary.sets is not None:
            self._enter_candidates(rows, evidence, outcome, seen)

    def _enter_candidates(
        self, rows: Array, evidence: Evidence, outcome: Outcome, seen: Seen
    ) -> None:
        sets, rivals, valid = self.record.summary.sets, evidence.rivals, outcome.answers != INVALID
        if rivals is None:  # a gate from format 1 knows only its answer
            for row, answer in zip(rows[valid], outcome.answers[valid].tolist(), strict=True):
                seen.choices[row] = [answer]
            return
        log_p = self.decide.procedure.likeliest(evidence, outcome).log_p
        members = np.zeros(log_p.shape, bool)
        if sets is not None:
            members = sets.members(rivals.classes, log_p, outcome.answers)
        for at in np.flatnonzero(valid):
            order = np.argsort(-log_p[at])
            likeliest = rivals.classes[at, order]
            seen.candidates[rows[at]] = own = likeliest[members[at, order]].tolist()
            choices = [int(outcome.answers[at]), *own, *likeliest[:_FEWEST_CHOICES].tolist()]
            count = min(max(len(own), _FEWEST_CHOICES), _MOST_CHOICES)
            seen.choices[rows[at]] = list(dict.fromkeys(choices))[:count]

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
        handling: Handling,
        span: slice = slice(None),
        summary: TriageSummary | None = None,
    ) -> Decisions:
        names, ids = self.record.model.classes, list(images.ids[span])
        candidates = None
        if self.record.summary.sets is not None:
            candidates = [_named(each, names) for each in seen.candidates[span]]
        reasons = seen.reasons(span, self.record.cut, summary is not None and summary.all_reviewed)
        return Decisions(
            ids,
            [names[at] if at >= 0 else None for at in seen.answers[span].tolist()],
            expit(seen.log_odds[span]),
            reasons == "",
            seen.entropy[span],
            seen.passes[span],
            summary,
            candidates=candidates,
            reason=[reason or None for reason in reasons.tolist()],
            spot_check=_spot_checks(ids, seen.hashes[span], reasons == "", handling),
            _explained=handling.explain,
        )

    def _changes(self, work: Workspace, seen: Seen) -> list[DriftSign]:
        read = np.flatnonzero(seen.passes)
        signs = dict(zip(sign_names(seen.signs.shape[1]), seen.signs[read].T, strict=True))
        signs[SCORE] = expit(seen.log_odds[read])

        def pictures(names: Sequence[str]) -> list[bytes]:
            return list(work.thumbnails(map(work.images.ids.index, names)).values())

        images = work.images.take(read).ids
        return self.watch.follow(signs, seen.answers[read], images, pictures)

    def summarise(self, work: Workspace, seen: Seen, handling: Handling) -> TriageSummary:
        """Warns of what the guarantee doesn't cover."""
        read, chances = seen.passes > 0, expit(seen.log_odds)
        changes = self._changes(work, seen)
        all_reviewed = handling.on_drift == "review" and self.watch.state.lapsed
        reasons = seen.reasons(slice(None), self.record.cut, all_reviewed)
        accepted = reasons == ""
        checks = _spot_checks(work.images.ids, seen.hashes, accepted, handling)
        cautions = [drift_message(changes)] if changes else []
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
            coverage=mean_of(accepted),
            passes_per_image=mean_of(seen.passes[read]) or 0.0,
            estimated_accuracy=mean_of(chances[read]),
            estimated_error=mean_of(1 - chances[accepted]),
            certified=self.record.cut is not None,
            max_error=self.record.summary.max_error,
            drift=bool(changes),
            seen_in_calibration=known,
            unreadable=work.name_unreadable(),
            warnings=cautions,
            fast_paths=self._fast_paths,
            sets_size=self._over_sets(np.array(list(map(len, seen.candidates))), read),
            changes=changes,
            foreign=int(np.sum(reasons == "foreign")),
            spot_checks=0 if checks is None else int(checks.sum()),
            all_reviewed=all_reviewed,
            preprocessing=self.stored.manifest.identity.preprocessing,
        )

    def checked(self, summary: TriageSummary, seen: Seen, targets: Array | None) -> TriageSummary:
        """With the true figures, if there are labels."""
        read = seen.passes > 0
        if targets is None or not read.any():
            return summary
        right = seen.answers == targets
        accepted = seen.reasons(slice(None), self.record.cut, summary.all_reviewed) == ""
        listed = np.array(
            [label in own for label, own in zip(targets, seen.candidates, strict=True)]
        )
        return CheckedTriage(
            **asdict(summary),
            accuracy=float(right[read].mean()),
            error=mean_of(~right[accepted]),
            aurc=aurc(seen.log_odds[read], right[read]),
            baseline_aurc=aurc(seen.baseline[read], (seen.model_answers == targets)[read]),
            sets_coverage=self._over_sets(listed, read & (targets != NO_CLASS)),
        )

    def _over_sets(self, values: Array, read: Array) -> float | None:
        return None if self.record.summary.sets is None else mean_of(values[read])


def _spot_checks(
    images: Sequence[str], hashes: Array, accepted: Array, handling: Handling
) -> Array | None:
    if handling.spot_check is None:
        return None
    drawn = lots(images, hashes, f"spot check {handling.seed}") < handling.spot_check
    return np.asarray(accepted & drawn)


def _named(classes: list[int], names: tuple[str, ...]) -> list[str]:
    return [names[at] for at in classes]
