"""A gate whose passes run in 8 bits: making its graph, and knowing that graph's answers again."""

import hashlib
from dataclasses import replace

import numpy as np
import torch

from shaken._arrays import Array
from shaken._data.images import Images
from shaken._engine.blocks import Block
from shaken._engine.choices import sample_block, seconds_a_pass
from shaken._engine.engine import Engine
from shaken._engine.noise.draw import Reach
from shaken._engine.noise.settings import Asked, aim
from shaken._engine.runner import Runner
from shaken._engine.runtimes import INT8, is_convolutional, quantise, why_not_quantised
from shaken._errors import ShakenError
from shaken._gate.fitting.search import Search
from shaken._gate.passes.reducers import ood_layers
from shaken._gate.records import Quantisation
from shaken._gate.sample import LabelledImages
from shaken._gate.stored import GRAPH, StoredGate
from shaken._models.probe import Probed
from shaken._models.trials import seeded_pictures
from shaken._store.identity import Response

_IMAGES_FOR_RANGES = 64
_TIMINGS = 4
_TRIALS, _TOLERANCE = 6, 0.05
_LEAST_MULTIPLICATIONS_TO_PAY = 1e8


def require_quantisable(probed: Probed, asked: Asked, search: Search) -> None:
    if reason := why_not_quantised(probed):
        raise ShakenError(f"The gate can't run in int8: {reason}. Leave out --dtype.")
    for noise in asked:
        if any(each.reach != Reach() for each in aim(probed, noise, search.layers)):
            raise ShakenError(
                f"The noise {noise.name} changes the network, which is fixed in int8. Leave out "
                "--dtype, or pass --noise views."
            )


def would_pay(engine: Engine) -> bool:
    probed = engine.probed
    is_plain = engine.device.type == "cpu" and engine.blueprint.dtype == "fp32"
    is_large = probed.multiplications >= _LEAST_MULTIPLICATIONS_TO_PAY
    return is_plain and is_large and is_convolutional(probed) and probed.dtype == torch.float32


def in_8_bits(runner: Runner, fitting: Images) -> Runner:
    """The images that certify must have no part in the graph."""
    if not len(fitting):
        raise ShakenError("No images are left to quantise on. Label more.")
    exact = runner.engine
    runner.say("Quantising the model.")
    pixels = sample_block(exact, fitting, _IMAGES_FOR_RANGES).pixels
    graph = quantise(exact.probed, ood_layers(exact.probed), pixels)
    engine = Engine(
        replace(exact.blueprint, dtype=INT8, exported=None, quantised=graph), exact.device
    )
    # Another machine may make another graph, whose passes must not mix with the saved ones.
    blocks = runner.blocks and runner.blocks / hashlib.sha256(graph).hexdigest()[:12]
    return replace(runner, engine=engine, blocks=blocks)


def with_graph(
    gate: StoredGate,
    exact: Engine,
    engine: Engine,
    labelled: LabelledImages,
    rows: Array,
    answers: Array,
) -> StoredGate:
    """With the engine's graph, and what that gains and costs. It gave these rows the `answers`."""
    block = sample_block(engine, labelled.images)
    # In turns, and the best of each, since other work on the machine only ever slows a pass.
    seconds = [
        [seconds_a_pass(each, block, 0) for each in (exact, engine)] for _ in range(_TIMINGS)
    ]
    in_fp32, in_int8 = np.min(seconds, 0).tolist()
    exact_answers = labelled.answers[rows]
    cost = Quantisation(
        speed_up=in_fp32 / in_int8,
        changed_answers=float(np.mean(answers != exact_answers)),
        fp32_accuracy=float(np.mean(exact_answers == labelled.targets[rows])),
    )
    assert engine.blueprint.quantised is not None
    gate = replace(
        gate, arrays=gate.arrays | {GRAPH: np.frombuffer(engine.blueprint.quantised, np.uint8)}
    )
    return gate.with_facts(quantisation=cost).with_record(graph_response=graph_response(engine))


def graph_response(engine: Engine) -> Response:
    pictures = seeded_pictures(engine.probed.input_shape, _TRIALS)
    block = Block.of_pictures(pictures, engine.probed.preprocess)
    return Response.of(list(engine.clean(block).numpy()), _TOLERANCE)


def require_same_answers(engine: Engine, stored: Response) -> None:
    if not stored.matches(graph_response(engine)):
        raise ShakenError(
            "This processor or version of ONNX Runtime computes the gate's 8-bit graph otherwise "
            "than in calibration, so the guarantee doesn't carry over. Calibrate on this machine."
        )
