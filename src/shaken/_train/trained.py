"""What `train` returns."""

from pathlib import Path
from typing import Unpack

from shaken._models.classifier import Classifier, ModelOptions
from shaken._page.page import Page, Step
from shaken._store.files import Json, as_dict
from shaken._store.manifest import read_manifest
from shaken._store.model import ModelManifest


class Trained(Classifier):
    """A model that `train` wrote, ready to hand to any job."""

    def __init__(self, model: object, folder: Path, **options: Unpack[ModelOptions]) -> None:
        super().__init__(model, **options)
        self.name = folder.absolute().name
        self.folder = folder

    def to_dict(self) -> Json:
        manifest = read_manifest(self.folder, ModelManifest)
        return {"classes": list(manifest.classes), **as_dict(manifest.training)}

    def _page(self) -> Page:
        """What the command prints."""
        tested = read_manifest(self.folder, ModelManifest).training.test_accuracy is not None
        command = f"shaken audit MODEL {'DATA' if tested else 'OTHER_IMAGES'} --out run"
        step = Step("see how stable it is, on images that it was not trained on", command)
        return Page(f"Trained {self.folder}", self._described(), [], steps=[step])

    def __repr__(self) -> str:
        return f"{self.folder}: {self._described()}"

    def _described(self) -> str:
        manifest = read_manifest(self.folder, ModelManifest)
        training = manifest.training
        text = (
            f"{len(manifest.classes)} classes, {len(training.losses)} epochs on "
            f"{training.images:,} images, loss {training.losses[-1]:.4f}"
        )
        if training.test_accuracy is None:
            return text
        return f"{text}, test accuracy {training.test_accuracy:.1%}"
