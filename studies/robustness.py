"""Does stability under noise predict accuracy after blur, compression or rounded weights?"""

import copy
import io

import numpy as np
import torch
from common import bootstrap, start
from PIL import Image, ImageFilter
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

import shaken

study = start(__file__, __doc__)
NOISES = ["pixels:0.05", "weights-relative:0.2"]
images, labels = study.pictures("cifar10", study.pick(60, 1000, None))


def compressed(image):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=20)
    return Image.open(file)


def rounded(folder, bits):
    """Each filter's weights on an even grid of 2^bits − 1 steps."""
    state = copy.deepcopy(shaken.Classifier(folder).module.state_dict())
    for name, weight in state.items():
        if weight.ndim > 1:
            step = weight.abs().amax(tuple(range(1, weight.ndim)), True) / (2 ** (bits - 1) - 1)
            state[name] = torch.round(weight / step) * step
    return shaken.Classifier(folder, weights=state)


def measure(folder, draws):
    """The audit's table, and for each harm which images are still right after it."""
    out = study.work(f"robustness-{folder.name}-{draws}")
    audit = shaken.audit(folder, (images, labels), out=out, noise=NOISES, draws=draws)
    harms = {
        "blur": (folder, [image.filter(ImageFilter.GaussianBlur(0.7)) for image in images]),
        "JPEG 20": (folder, list(map(compressed, images))),
        "8 bits": (rounded(folder, 8), images),
        "4 bits": (rounded(folder, 4), images),
    }
    right = {harm: shaken.predict(*pair).values.argmax(1) == labels for harm, pair in harms.items()}
    return audit, right


def by_image(folder):
    audit, after = measure(folder, study.pick(2, 10, 30))
    parts = [part for _, part in audit.to_pandas().groupby("noise")]
    clean = (parts[0].label == parts[0].prediction).to_numpy()
    scores = [
        *(-part.flips for part in parts),
        *(part.certainty for part in parts),
        parts[0].confidence,
    ]
    rows = []
    for harm, right in after.items():
        kept = right[clean]

        def area(rows, score, kept=kept):
            return roc_auc_score(kept[rows], score[rows]) if 0 < kept[rows].mean() < 1 else np.nan

        areas = [
            bootstrap(lambda rows, s=score: area(rows, s), len(kept), 2, study.pick(5, 300, 300))
            if (~kept).sum() >= 10
            else None
            for score in np.array(scores)[:, clean]
        ]
        rows.append([harm, float(right.mean()), int((~kept).sum()), *areas])
    study.table(
        f"AUROC for which of {clean.sum()} right answers survive ({len(labels)} images)",
        [
            "harm",
            "accuracy",
            "lost",
            "flips, pixels",
            "flips, weights",
            "certainty, pixels",
            "certainty, weights",
            "max softmax",
        ],
        rows,
    )


def by_model(folders):
    runs = [measure(folder, study.pick(2, 4, 10)) for folder in folders]
    clean = np.array([audit.clean_accuracy for audit, _ in runs])
    predictors = [*np.transpose([[r.pi for r in audit.results] for audit, _ in runs]), clean]
    rows = []
    for harm in runs[0][1]:
        lost = clean - [right[harm].mean() for _, right in runs]
        pairs = [spearmanr(predictor, lost) for predictor in predictors]
        rows.append(
            [
                harm,
                f"{lost.min():.3f} to {lost.max():.3f}",
                *(f"{r:.2f} (p = {p:.2f})" for r, p in pairs),
            ]
        )
    study.table(
        f"Spearman's correlation with the accuracy lost, over {len(runs)} checkpoints",
        ["harm", "lost", "PI, pixels", "PI, weights", "clean accuracy"],
        rows,
    )


trained = study.cct().folder
by_image(trained)
by_model(sorted(trained.glob("epoch-*")))
