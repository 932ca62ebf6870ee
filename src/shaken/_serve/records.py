"""What the service takes and answers."""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct


class Upload(NamedTuple):
    name: str
    content: bytes


class Refusal(Exception):
    """A request that gets no decision."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Problem(Struct, frozen=True):
    error: str


class ServedDecision(Struct, frozen=True):
    id: Annotated[int, Meta(description="Its number in the log.")]
    image: Annotated[str, Meta(description="The upload's file name.")]
    picture: Annotated[str, Meta(description="A hash of its content.")]
    gate: str
    label: str | None
    p_correct: float | None
    accepted: Annotated[bool, Meta(description="If false, don't use the label: a person decides.")]
    reason: Annotated[str | None, Meta(description="uncertain, foreign, invalid or drift.")]
    spot_check: Annotated[bool, Meta(description="It is accepted, and a person checks it too.")]
    candidates: Annotated[list[str] | None, Meta(description="From a gate with --sets.")] = None
    reviewed_as: Annotated[str | None, Meta(description="A reviewer's label, once given.")] = None


class Health(Struct, frozen=True):
    ok: Annotated[bool, Meta(description="Whether uploads can be decided and logged.")]
    gate: str
    certified: bool
    drift: bool
    problem: str | None


class DriftStatus(Struct, frozen=True):
    lapsed: bool
    images: int
    message: str | None


class ServiceSummary(Struct, frozen=True):
    """Of one run."""

    images: int
    accepted: int
    waiting: int  # for a reviewer
