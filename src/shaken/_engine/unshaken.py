"""Passes through the clean weights, in whichever runtime is faster."""

from collections.abc import Collection
from functools import partial

import torch

from shaken._engine.network import Network
from shaken._engine.onnx_graphs import (
    ONNX_RUNTIME,
    Exported,
    export,
    is_faster,
    why_not_worth_a_trial,
)
from shaken._engine.quantised import Quantised
from shaken._models.probe import Probed
from shaken._models.taps import LOGITS, Outputs
from shaken._store.run_records import FastPath


class Unshaken:
    def __init__(
        self,
        network: Network,
        probed: Probed,
        exported: Collection[str] | None,
        quantised: bytes | None,
    ) -> None:
        """`exported` holds the taps of an export that another process has found to be faster.

        A `quantised` graph answers otherwise than torch, and so makes every pass.
        """
        self._quantised = None if quantised is None else Quantised(probed, quantised)
        self._network, self._probed = network, probed
        self._exported: Exported | None = None
        self._tried: set[tuple[frozenset[str], int]] = set()
        self.path = None if quantised is None else FastPath(ONNX_RUNTIME, True)
        on_cpu_in_fp32 = network.device.type == "cpu" and network.dtype == torch.float32
        self._can_export = on_cpu_in_fp32 and quantised is None
        if exported is not None and self._can_export:
            self._keep(export(probed, exported))

    @property
    def exported_taps(self) -> tuple[str, ...] | None:
        return None if self._exported is None else self._exported.taps

    def choose_runtime(self, passes: float, taps: Collection[str], batch: int) -> None:
        ready = self._exported is not None and set(taps) <= set(self._exported.taps)
        if ready or not self._can_export or (frozenset(taps), batch) in self._tried:
            return
        if reason := why_not_worth_a_trial(self._probed, passes, batch):
            self.path = self.path or FastPath(ONNX_RUNTIME, False, reason)
            return
        self._tried.add((frozenset(taps), batch))
        plain = partial(self._in_torch, taps=taps)
        found = export(self._probed, taps)
        if isinstance(found, Exported) and not is_faster(self._probed, found, plain, batch):
            found = "it was no faster in a trial"
        self._keep(found)

    def _keep(self, found: Exported | str) -> None:
        if isinstance(found, Exported):
            self._exported, self.path = found, FastPath(ONNX_RUNTIME, True)
        elif self._exported is None:
            self.path = FastPath(ONNX_RUNTIME, False, found)

    def __call__(self, pixels: torch.Tensor, taps: Collection[str] = ()) -> Outputs:
        """One batch of pixels in [0, 1]."""
        if self._quantised is not None:
            outputs = self._quantised(pixels, taps)
        elif self._exported is not None and self._exported.takes(pixels, taps):
            outputs = self._exported(pixels)
        else:
            return self._in_torch(pixels, taps)
        return {name: outputs[name] for name in (LOGITS, *taps)}

    def logits(self, pixels: torch.Tensor) -> torch.Tensor:
        return self(pixels)[LOGITS]

    def _in_torch(self, pixels: torch.Tensor, taps: Collection[str]) -> Outputs:
        network = self._network
        network.load()
        inputs = network.inputs_of(pixels.clone() if self._probed.writes_into_input else pixels)
        return network.tapping(partial(network, inputs), taps)
