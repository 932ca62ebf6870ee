"""What the commands are timed against: one pass of ResNet-18 over a folder, as a user writes it."""

import sys
from pathlib import Path

import timm
import torch
from PIL import Image

model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
paths = sorted(path for path in Path(sys.argv[1]).rglob("*") if path.is_file())
with torch.inference_mode():
    for start in range(0, len(paths), 32):
        some = paths[start : start + 32]
        batch = torch.stack([transform(Image.open(path).convert("RGB")) for path in some])
        for path, confidence, answer in zip(some, *model(batch).softmax(1).max(1), strict=True):
            print(path, int(answer), float(confidence))
