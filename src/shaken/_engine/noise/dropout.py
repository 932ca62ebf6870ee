"""Monte Carlo dropout (Gal and Ghahramani, arXiv 1506.02142)."""

from statistics import NormalDist

import torch
from torch import nn

from shaken._engine.noise.draw import Change, Draw, Reach
from shaken._engine.noise.kinds import Noise
from shaken._errors import ShakenError
from shaken._models.probe import Probed
from shaken._models.structure import find_head

_BY_CHANNEL = nn.Dropout1d | nn.Dropout2d | nn.Dropout3d


class Dropout(Noise):
    """At the rate σ, in the model's own dropout layers or, if it has none, ahead of its head."""

    name = "dropout"
    heaviest = 0.95
    limit = 0.99

    def _parts_reached(self, probed: Probed, layers: str | None) -> list[Reach]:
        if not probed.calls or (head := find_head(probed.module, probed.calls)) is None:
            raise ShakenError("The model hides its layers from dropout. Use --noise pixels.")
        own = [
            call.name
            for call in probed.calls
            if isinstance(call.module, nn.Dropout | _BY_CHANNEL) and call.module.p > 0
        ]
        return [Reach(inputs_of=tuple(dict.fromkeys(own or [head])))]

    def _change_for(self, draw: Draw, sigma: float) -> Change:
        def dropped(rows: slice, layer: str, run: int, values: torch.Tensor) -> torch.Tensor:
            call = [call for call in draw.probed.calls if call.name == layer][run]
            # The images lie along the axis that is longer than in a pass of one.
            lengths = zip(values.shape, call.input_shape, strict=True)
            axis = next((at for at, (now, alone) in enumerate(lengths) if now != alone), 0)
            shape = values.movedim(axis, 0).shape
            if isinstance(call.module, _BY_CHANNEL):
                shape = torch.Size([*shape[:2], *[1] * (values.ndim - 2)])
            size = shape.numel() // len(draw.hashes[rows])
            kept = draw.normal(f"dropout/{layer}/{run}", rows, size) > NormalDist().inv_cdf(sigma)
            return values * kept.view(shape).movedim(0, axis) / (1 - sigma)

        return Change(layer_input=dropped)
