"""Do gates of common architectures export, in fp32 and in int8, for any number of pictures?

Each network has random weights, under a head that spreads its answers over three classes. The
labels are drawn from its probabilities, so that p_correct varies. Name some architectures
to try only those.
"""

import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from torch import nn
from torchvision import models

import shaken
from shaken._models.predictors import import_onnx_runtime

SIDE, FEATURES, BATCHES = 96, 16, (1, 2, 7)
OF_TORCHVISION = ["resnet18", "alexnet", "squeezenet1_1", "mobilenet_v3_small"]
OF_TORCHVISION += ["shufflenet_v2_x0_5", "swin_t"]
OF_TIMM = ["efficientnet_b0", "convnext_atto", "regnety_002", "mobilevit_xxs"]
ARCHITECTURES = {
    **{name: partial(models.get_model, name) for name in OF_TORCHVISION},
    "VisionTransformer": partial(models.VisionTransformer, SIDE, 16, 12, 3, 192, 768),
    **{name: partial(timm.create_model, name) for name in OF_TIMM},
    "deit_tiny": partial(timm.create_model, "deit_tiny_patch16_224", img_size=SIDE),
}


def pictures(count, seed):
    cells = np.random.default_rng(seed).integers(0, 256, (count, 2, 2, 3), np.uint8)
    return cells.repeat(SIDE // 2, 1).repeat(SIDE // 2, 2)


def as_pixels(images):
    return torch.tensor(images).permute(0, 3, 1, 2) / 255


def with_a_head(network):
    pixels = as_pixels(pictures(32, 0))
    for part in network.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.momentum = 1.0
        elif isinstance(part, nn.Linear | nn.Conv2d):  # so that no layer fades, and no head is 0
            nn.init.kaiming_normal_(part.weight)
    network.train()(pixels)
    features, head = network.eval()(pixels), nn.Linear(FEATURES, 3)
    head.weight *= 8 / head(features).std(0)[:, None]
    head.bias -= head(features).mean(0)
    return nn.Sequential(network, head)


def exported(model, data, dtype, file):
    """How many answers are the gate's at each batch size, and the seconds that `export` took."""
    options = {"max_error": 0.75, "passes": 1, "group": "none", "progress": False}
    gate = shaken.calibrate(model, data, dtype=dtype, **options)
    # Eight bits can cost a random network most of its accuracy, which is not what is tried here.
    others = (shaken.recalibrate(gate, max_error=limit / 100) for limit in range(50, 100))
    gate = gate if gate.certified else next(each for each in others if each.certified)
    started = time.process_time()
    shaken.export(gate, out=file)
    seconds = time.process_time() - started
    session, images = import_onnx_runtime().InferenceSession(file), pictures(14, 2)
    expected, same, apart = gate(images), 0, 0.0
    for size in BATCHES:
        answers = [session.run(None, {"image": some}) for some in np.split(images, 14 // size)]
        label, p_correct, _ = map(np.concatenate, zip(*answers, strict=True))
        same += np.sum(np.array(gate.classes)[label] == expected.label)
        apart = max(apart, np.abs(p_correct - expected.p_correct).max())
    return f"{same} of {14 * len(BATCHES)}, within {apart:.0e}, {seconds:.1f} s"


if __name__ == "__main__":
    warnings.simplefilter("ignore", shaken.ShakenWarning)
    print("| architecture | fp32 | int8 |\n| --- | --- | --- |")
    for name in sys.argv[1:] or ARCHITECTURES:
        torch.manual_seed(0)
        images, cells = pictures(90, 1), []
        with torch.no_grad():
            model = with_a_head(ARCHITECTURES[name](num_classes=FEATURES))
            labels = model(as_pixels(images)).softmax(1).multinomial(1)[:, 0].numpy()
        for dtype in ("fp32", "int8"):
            with tempfile.TemporaryDirectory() as folder:
                try:
                    cells.append(
                        exported(model, (images, labels), dtype, Path(folder, "gate.onnx"))
                    )
                except shaken.ShakenError as error:
                    cells.append(str(error))
        print("", name, *cells, "", sep=" | ", flush=True)
