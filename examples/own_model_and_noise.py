"""Audit a model of your own, under a noise of your own. `build` also serves as a factory."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import shaken


def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


class Brightness(shaken.PixelNoise):
    name = "brightness"

    def shake(self, pixels, normal, sigma):
        return (pixels + sigma * normal[:, :1, :1, :1]).clamp(0, 1)


if __name__ == "__main__":
    digits = load_digits()
    images, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
    torch.manual_seed(0)
    model = build()
    adam = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(200):
        adam.zero_grad()
        nn.functional.cross_entropy(model(images[:1000]), labels[:1000]).backward()
        adam.step()

    held_out = images[1000:], labels[1000:]
    print(shaken.audit(model, held_out, noise=[Brightness(), "pixels"], sigma=[0.1, 0.5]))
