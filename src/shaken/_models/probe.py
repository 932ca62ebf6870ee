"""Try a model on a few clean images before trusting it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import nn

from shaken._data.classes import Classes, merged_outputs
from shaken._data.images import Images, Picture, Unreadable
from shaken._errors import ShakenError, cause, warn
from shaken._models.loaded import Loaded
from shaken._models.modules import private_copy
from shaken._models.outputs import (
    Reading,
    choose_part,
    decide_reading,
    no_head,
    scores_of,
)
from shaken._models.preprocess import (
    LONGEST_SIDE,
    OVERSHOOT,
    RANGE_SLACK,
    Preprocess,
    from_function,
    normalise,
    to_pixels,
)
from shaken._models.structure import (
    FEATURES,
    Call,
    Tap,
    count_weights,
    find_taps,
    first_layer,
    lacks_its_head,
    trace,
)
from shaken._models.weights import fingerprint
from shaken._store.identity import BY_ANSWERS

_PICTURES_LOOKED_AT = 16
_PICTURES_RUN, _PICTURES_RUN_IF_LARGE = 4, 2
_WEIGHTS_OF_A_LARGE_MODEL = 5e6
_SAMPLE_BYTES = 2**26
_MOST_INPUT_VALUES = 2**25  # in the sample, at the model's input size
_FEWEST_PIXELS_OF_A_SKETCH = 16
_NEARLY_BLACK = 1.001 / 255


@dataclass(frozen=True)
class Probed:
    """A private copy of a model, in eval mode on the CPU, and what is known about it."""

    name: str
    module: nn.Module
    dtype: torch.dtype
    preprocess: Preprocess
    reading: Reading
    example: torch.Tensor  # a few inputs in [0, 1], to check fast paths on
    writes_into_input: bool
    # Noise is keyed by a parameter's name, which a library may have changed since a gate was made.
    stored_names: Mapping[str, str] = field(default_factory=dict)
    sampler: int = 1

    def with_sampler(self, sampler: int) -> "Probed":
        preprocess = replace(self.preprocess, batched_views=sampler > 1, drafts=sampler == 2)
        return replace(self, sampler=sampler, preprocess=preprocess)

    @cached_property
    def calls(self) -> list[Call]:
        inputs = normalise(self.example[:1], self.preprocess).to(self.dtype).contiguous()
        return trace(self.module, inputs)

    @cached_property
    def taps(self) -> dict[str, Tap]:
        """The outputs that the engine can give besides logits."""
        return find_taps(self.module, self.calls)

    @property
    def features_are_pixels(self) -> bool:
        """Whether its head is its only matrix, so that storing features would store the images."""
        values = self.module.state_dict().values()
        matrices = sum(
            isinstance(each, torch.Tensor) and each.squeeze().ndim > 1 for each in values
        )
        width = self.taps[FEATURES].width if FEATURES in self.taps else 0
        return matrices <= 1 and width >= _FEWEST_PIXELS_OF_A_SKETCH

    @cached_property
    def multiplications(self) -> int:
        """About how many one image costs."""
        counted = sum(call.multiplications for call in self.calls)
        weights = count_weights(self.module)
        return max(counted, weights if self.calls else 100 * weights)

    @cached_property
    def is_tiny(self) -> bool:
        """Whether calling the model costs more than its arithmetic does."""
        convolves = any(isinstance(call.module, nn.Conv2d) for call in self.calls)
        return bool(self.calls) and not convolves and 0 < self.multiplications < 200_000

    @property
    def is_slow(self) -> bool:
        """Whether trials should spare their passes."""
        return self.multiplications > 5e8

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """That of a fitted picture: height, width, channels."""
        channels, height, width = self.example.shape[1:]
        return height, width, channels

    @property
    def has_weights(self) -> bool:
        """Whether there is a matrix that noise can reach."""
        return any(weight.ndim > 1 for weight in self.module.parameters())

    @cached_property
    def weights_fingerprint(self) -> str:
        if self.module.state_dict():
            return fingerprint(self.module.state_dict())
        # A model that hides its weights is known by what it answers.
        shape = (8, *self.example.shape[1:])
        inputs = torch.from_numpy(np.random.default_rng(0).random(shape, np.float32))
        inputs = inputs ** torch.tensor([0.3, 0.5, 1, 1.5, 2, 3, 5, 9]).view(8, 1, 1, 1)
        with torch.inference_mode():
            answer = self.module(normalise(inputs, self.preprocess).to(self.dtype))
        top = self.reading.logits(answer).topk(2)
        known_by = torch.cat([top.indices[:, 0], top.values[:, 0] - top.values[:, 1]])
        return BY_ANSWERS + " ".join(f"{value:.5g}" for value in known_by.tolist())


def sampled_pictures(images: Images, count: int) -> Iterator[tuple[str, Picture]]:
    """A seeded sample of the readable ones, with their names, decoded one at a time."""
    order, found, failure = np.random.default_rng(0).permutation(len(images)), 0, ""
    for start in range(0, len(order), count):
        for index in sorted(order[start : start + count].tolist()):
            try:
                yield images.ids[index], images[index]
            except Unreadable as error:
                failure = f"{images.ids[index]}: {error}"
                continue
            found += 1
            if found == count:
                return
    if not found:
        raise ShakenError(f"None of the images can be read ({failure}). Check the files.")


def readable_sample(images: Images, count: int = _PICTURES_LOOKED_AT) -> dict[str, Picture]:
    """Fewer where they are large."""
    pictures, room = {}, _SAMPLE_BYTES
    for name, picture in sampled_pictures(images, count):
        pictures[name] = picture
        room -= picture.nbytes
        if room <= 0:
            break
    return pictures


def settle_preprocess(loaded: Loaded, pictures: Sequence[Picture]) -> Preprocess:
    """Fill in what the model left open from what the data looks like."""
    steps = loaded.preprocess
    channels = steps.channels or _channels(loaded.module, steps, pictures)
    if loaded.function is not None:
        like = replace(steps, channels=max(channels, pictures[0].shape[2])).standardise(pictures[0])
        measured = from_function(loaded.function, like)
        if measured.mean is None and loaded.states_normalisation:
            measured = replace(measured, mean=steps.mean, std=steps.std)
        return replace(measured, channels=like.shape[2])
    if steps.mean and steps.std and {len(steps.mean), len(steps.std)} - {1, channels}:
        raise ShakenError(
            f"--mean and --std need one value, or one for each of {channels} channels."
        )
    return replace(steps, channels=channels, input_is_normalised=_is_normalised(loaded, pictures))


def _is_normalised(loaded: Loaded, pictures: Sequence[Picture]) -> bool:
    floats = [picture for picture in pictures if picture.dtype != np.uint8]
    excess = max((float(max(-p.min(), p.max() - 1)) for p in floats), default=0.0)
    if not loaded.states_normalisation or not excess > RANGE_SLACK:
        return False
    if excess <= OVERSHOOT:
        raise ShakenError(
            f"Pixels lie up to {excess:.2f} outside [0, 1], so they may or may not be normalised. "
            "Pass them unnormalised, within [0, 1]."
        )
    return True


def _channels(module: nn.Module, steps: Preprocess, pictures: Sequence[Picture]) -> int:
    first = first_layer(module)
    if isinstance(first, nn.Conv2d) and first.in_channels in (1, 3):
        return first.in_channels
    return max(len(steps.mean or ()), *(int(picture.shape[2]) for picture in pictures))


def probe(loaded: Loaded, sample: Mapping[str, Picture]) -> Probed:
    preprocess = settle_preprocess(loaded, list(sample.values()))
    pixels = _fitted(preprocess, sample)
    if 0 < pixels.max() < _NEARLY_BLACK:
        warn(
            "The images are nearly black: no pixel is above 1/255 of white. Perhaps they were "
            "divided by 255 twice, or hold 8-bit values in 16 bits."
        )
    is_large = count_weights(loaded.module) > _WEIGHTS_OF_A_LARGE_MODEL
    example = pixels[: _PICTURES_RUN_IF_LARGE if is_large else _PICTURES_RUN]
    if len(example) == 1:  # dependence on the batch shows only beside another image
        example = torch.cat([example, 1 - example])
    module, dtype = runnable_copy(loaded.module, normalise(example, preprocess))

    @torch.inference_mode()
    def answer(inputs: torch.Tensor) -> torch.Tensor:
        return scores_of(module(inputs), loaded.classes, part).clone()

    def fresh(rows: torch.Tensor) -> torch.Tensor:
        return normalise(rows, preprocess).to(dtype).contiguous().clone()

    inputs = fresh(example)
    with torch.inference_mode():
        whole = module(inputs)
    part = choose_part(whole, loaded.scores_from, loaded.classes)
    scores = scores_of(whole, loaded.classes, part).clone()
    finite = scores.isfinite().all(1).tolist()
    if len(finite) <= len(sample) and any(finite) and not all(finite):
        # Jobs count such images, whether or not they happen to be in this sample.
        failed = {name for name, is_finite in zip(sample, finite, strict=False) if not is_finite}
        others = {name: picture for name, picture in sample.items() if name not in failed}
        return probe(loaded, others)
    _check(scores, answer(fresh(example)), answer(fresh(example[:1])), len(example), dtype)
    writes_into_input = not torch.equal(inputs, fresh(example))
    if writes_into_input:
        warn("The model writes into its input, so each pass gets a copy of the images.")
    may_be_shares = bool(((scores >= 0) & (scores <= 1 + 1e-3)).all())
    if loaded.outputs in (None, "sigmoids") and may_be_shares and len(pixels) > len(example):
        scores = answer(fresh(pixels))
    width = scores.shape[1]
    is_named = loaded.classes is not None and len(loaded.classes) == width
    if not is_named and lacks_its_head(trace(module, fresh(example[:1])), width):
        raise no_head("If these are its scores after all, name them with --classes.")
    reading = replace(decide_reading(scores, loaded.outputs, loaded.classes), part=part)
    _require_apart(scores, reading)
    if (members := loaded.class_map) is not None:
        reading = reading.mapped(Classes(tuple(members)), merged_outputs(members, reading.names))
    return Probed(loaded.name, module, dtype, preprocess, reading, example, writes_into_input)


def _fitted(preprocess: Preprocess, sample: Mapping[str, Picture]) -> torch.Tensor:
    fitted: list[Picture] = []
    for picture in sample.values():
        fitted.append(preprocess.fit(preprocess.standardise(picture)))
        height, width, _ = fitted[-1].shape
        if height * width > LONGEST_SIDE**2:
            raise ShakenError(
                f"The model would get images of {height} × {width} pixels, past the limit of "
                f"{LONGEST_SIDE} × {LONGEST_SIDE}. Pass --size."
            )
        if sum(each.size for each in fitted) >= _MOST_INPUT_VALUES:
            break
    return to_pixels(fitted, list(sample))


def _require_apart(scores: torch.Tensor, reading: Reading) -> None:
    """Shaken keeps scores in fp32, whatever the model computes in."""
    if scores.dtype == torch.float64 and scores.shape[1] > 1:
        kept = reading.logits(scores)
        if ((kept == kept[:, :1]).all(1) & (scores != scores[:, :1]).any(1)).all():
            raise ShakenError(
                "The model's outputs differ by less than fp32 can hold, so every answer would be "
                "the first class. Make it return logits of an ordinary size."
            )


def runnable_copy(
    original: nn.Module, inputs: torch.Tensor, keeps_float64: bool = True
) -> tuple[nn.Module, torch.dtype]:
    """In fp32, unless the model is in float64 or its own code insists on its precision."""
    tensors: Sequence[torch.Tensor] = list(original.parameters()) or list(original.buffers())
    own = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    exact = [torch.float64] if keeps_float64 and torch.float64 in own else []
    for dtype in dict.fromkeys((*exact, torch.float32, *own[:1])):
        module = private_copy(original).eval().to("cpu", dtype)
        for parameter in module.parameters():
            parameter.requires_grad_(False)
        try:
            with torch.inference_mode():
                answer = module(inputs.to(dtype).contiguous().clone())
        except Exception as error:
            failure = error
            continue
        if answer is not None:
            return module, dtype
        failure = ValueError("it returns None")
    raise ShakenError(
        f"The model fails on images of shape {tuple(inputs.shape[1:])} ({cause(failure)}). "
        "Check --size, and that it takes (images, channels, height, width)."
    ) from failure


def _check(
    scores: torch.Tensor, again: torch.Tensor, alone: torch.Tensor, count: int, dtype: torch.dtype
) -> None:
    if len(scores) != count:
        raise ShakenError(
            f"The model gives {len(scores)} rows for {count} images. It must give one an image."
        )
    if not scores.isfinite().all():
        raise ShakenError("The model gives NaN or infinity on clean images. Check its weights.")
    scores, again, alone = scores.double(), again.double(), alone.double()
    tolerance = (1e-3 if dtype.itemsize >= 4 else 0.05) * float(scores.abs().max())
    if (scores - again).abs().max() > tolerance:
        raise ShakenError(
            "The model answers at random in eval mode, so its votes would not measure our noise. "
            "Look for dropout that ignores self.training."
        )
    # Dynamic quantisation picks its scale per batch, which moves scores a little.
    if (
        alone.numel() != scores[0].numel()
        or (scores[0] - alone.flatten()).abs().max() > 50 * tolerance
    ):
        raise ShakenError(
            "The model's answer for an image depends on the rest of its batch. Look for batch "
            "norm without running statistics, or a softmax or mean over dimension 0."
        )
