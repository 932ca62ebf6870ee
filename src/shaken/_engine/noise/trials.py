"""Knowing a noise by what it does."""

import numpy as np
import torch

from shaken._arrays import Array
from shaken._engine.noise.settings import Setting
from shaken._models.probe import Probed
from shaken._store.behaviour import Response

_TOLERANCE = 1e-3


@torch.inference_mode()
def response_of(probed: Probed, setting: Setting) -> Response:
    """What the setting changes in a few trials, with the random values that the engine makes.

    A noise that draws its own random numbers never does the same twice, and gets no rows.
    """

    def changes() -> list[Array]:
        found = setting.noise._trial_changes(probed, setting.reach, setting.sigma)
        return [np.asarray(change.double()) for change in found]

    first = Response.of(changes(), _TOLERANCE)
    is_ours = type(setting.noise).__module__.startswith("shaken.")
    if is_ours or first.matches(Response.of(changes(), _TOLERANCE)):
        return first
    return Response([], _TOLERANCE)
