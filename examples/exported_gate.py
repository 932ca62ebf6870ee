"""Run an exported gate without torch or shaken: python exported_gate.py GATE.onnx IMAGES SAMPLE"""

import json
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

KEPT_FOR_CHECKS = 0.02


def opened(path, channels):
    """Upright, on white where it is transparent, and grey if the model is."""
    picture = ImageOps.exif_transpose(Image.open(path))
    if picture.mode.startswith(("I", "F")):
        sys.exit(f"{path} has more than 8 bits, which an exported gate can't take.")
    on_white = Image.alpha_composite(
        Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")
    )
    return on_white.convert("L" if channels == 1 else "RGB").convert("RGB")


def fitted(path, steps):
    """The picture as the gate saw those of its calibration."""
    if steps["transform"]:
        sys.exit("This gate was calibrated with a function of your own. Call it in `fitted`.")
    picture = opened(path, steps["channels"])
    if steps["size"] is None:
        return np.asarray(picture)
    height, width = steps["before_crop"] or steps["size"]
    if steps["resize"] == "crop":
        if height * picture.width >= width * picture.height:
            width = height * picture.width // picture.height
        else:
            height = width * picture.height // picture.width
    picture = picture.resize((width, height), Image.Resampling[steps["interpolation"].upper()])
    margins = (height - steps["size"][0]) / 2, (width - steps["size"][1]) / 2
    top, left = (round(each) if each > 0 else int(each) for each in margins)  # below 0 it pads
    return np.asarray(picture.crop((left, top, left + steps["size"][1], top + steps["size"][0])))


def main(file, images, sample):
    session = onnxruntime.InferenceSession(file)
    facts = session.get_modelmeta().custom_metadata_map
    classes, steps = json.loads(facts["classes"]), json.loads(facts["preprocessing"])
    Path(sample).mkdir(exist_ok=True)
    for path in sorted(Path(images).iterdir()):
        if path.suffix.lower() not in Image.registered_extensions():
            continue
        label, p_correct, accepted = session.run(None, {"image": fitted(path, steps)[None]})
        print(path.name, classes[label[0]], f"{p_correct[0]:.4f}", accepted[0], sep="\t")
        if random.random() < KEPT_FOR_CHECKS:
            shutil.copy(path, sample)


if __name__ == "__main__":
    main(*sys.argv[1:])
