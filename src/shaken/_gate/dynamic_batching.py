"""Callers in several threads, whose images share one engine's passes."""

import threading
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace

from shaken._engine.blocks import Block
from shaken._engine.engine import Engine
from shaken._engine.task import Task, Work
from shaken._run.runner import Report, run_here, span_from
from shaken._run.saved_blocks import Saved
from shaken._store.files import Arrays


@dataclass(eq=False)
class _Call:
    block: Block
    work: Work


class Turns:
    """`Workers` for one engine and one reducer. They save nothing, and wait for nobody to come.

    Each caller decodes its own images. Whoever gets the engine next takes all that are waiting.
    """

    def __init__(self) -> None:
        self.engine_lock = threading.Lock()  # an engine has one working copy of the weights
        self._waiting: list[_Call] = []
        self._busy, self._changed = False, threading.Condition()

    def __call__(
        self, engine: Engine, task: Task, saved: Saved, report: Report
    ) -> Generator[Work, None, None]:
        if len(task.images) > engine.batch_size:
            with self.engine_lock:
                yield from run_here(engine, task, saved, report)
            return
        span = span_from(0, engine, task)
        while span:
            call = _Call(*task.read(engine, Work(span, {}, {})))
            self._take_turn(engine, task, call)
            yield replace(call.work, fitted=call.block.fitted)
            span = span_from(call.work.span.stop, engine, task)

    def _take_turn(self, engine: Engine, task: Task, call: _Call) -> None:
        with self._changed:
            self._waiting.append(call)
            self._changed.wait_for(lambda: call.work.finished or not self._busy)
            if call.work.finished:
                return
            shape = call.block.pixels.shape[1:]
            others = [c for c in self._waiting if c is not call]
            sharing = [c for c in others if len(c.block) and c.block.pixels.shape[1:] == shape]
            self._waiting, self._busy = [c for c in others if c not in sharing], True
        try:
            with self.engine_lock:
                if not (sharing and len(call.block) and _together(engine, task, [call, *sharing])):
                    list(task.steps(engine, call.block, call.work))
        finally:
            with self._changed:
                self._busy = False
                self._changed.notify_all()


def _together(engine: Engine, task: Task, calls: Sequence[_Call]) -> bool:
    """If it fails, each runs alone, so that an error reaches only the caller whose image it is."""
    state, start = Arrays(), 0
    try:
        list(task.reducer(engine, Block.joined([call.block for call in calls]), state))
    except Exception:  # the model's own code may fail in any way
        return False
    for call in calls:
        own = slice(start, start := start + len(call.block))
        task.begin(call.block, call.work)
        call.work.state |= {name: values[own] for name, values in state.items()}
        call.work.finished = True
    return True
