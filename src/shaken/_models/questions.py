"""What a model's files and options leave open: its weights, its classes' order, its input.

Each question stays with the model, under the option that would answer it, until a job knows more.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from shaken._ambiguity import settle
from shaken._data.classes import Classes
from shaken._errors import warn
from shaken._models.imagenet import recognise
from shaken._models.preprocess import Size
from shaken._models.sources.loaded import Fact, Loaded, Question
from shaken._models.stated import Normalisation, Stated

_UNSTATED = "the model's default"


def asking(loaded: Loaded, option: str, question: Question) -> Loaded:
    if len(question.readings) == 1:
        return next(iter(question.readings.values()))(answered(loaded, option))
    return replace(loaded, questions={**loaded.questions, option: question})


def answered(loaded: Loaded, *options: str) -> Loaded:
    remaining = {key: each for key, each in loaded.questions.items() if key not in options}
    return replace(loaded, questions=remaining)


def readings_of(loaded: Loaded, option: str) -> dict[str, Loaded]:
    if option not in loaded.questions:
        return {"": loaded}
    rest = answered(loaded, option)
    return {name: read(rest) for name, read in loaded.questions[option].readings.items()}


def all_readings(loaded: Loaded) -> Iterator[Loaded]:
    """With each combination of answers."""
    if not loaded.questions:
        yield loaded
        return
    for reading in readings_of(loaded, next(iter(loaded.questions))).values():
        yield from all_readings(reading)


def settled(loaded: Loaded, facts: Sequence[Fact] = (), only: str | None = None) -> Loaded:
    """With one answer to each question, or `only` to that of one option."""
    for option, question in loaded.questions.items():
        if only not in (None, option):
            continue
        readings = readings_of(loaded, option)
        name = settle(
            question.text,
            {name: name for name in readings},
            question.advice,
            *(partial(fact, readings) for fact in facts),
            question.presumed.__contains__,
        )
        if name not in question.presumed:
            warn(f"{question.text} The best fit is {name!r}, so that is used.")
        loaded = readings[name]
    return loaded


def with_weight_sets(loaded: Loaded, file: str, modules: Mapping[str, nn.Module]) -> Loaded:
    """`modules` have the sets of weights whose names begin with these prefixes."""
    keys = {prefix.removesuffix("."): module for prefix, module in modules.items()}
    question = Question(
        f"{file} holds several models.",
        f"Name the one you mean, as in --weights {file}:{next(iter(keys))}",
        {key: partial(replace, module=module) for key, module in keys.items()},
    )
    return asking(loaded, "weights", question)


def with_given_classes(loaded: Loaded, given: Classes) -> Loaded:
    """Other names replace the model's own, but the same names in another order contradict them."""
    orders = [_in_order_of(each.classes, given) for each in readings_of(loaded, "classes").values()]
    loaded = replace(answered(loaded, "classes"), classes=given)
    if given in orders:
        return loaded
    own = orders[0]
    at = next(at for at, name in enumerate(own.ids) if name != given.ids[at])
    question = Question(
        f"The model names its classes in another order than --classes: its output {at} is "
        f"{own.ids[at]!r}, and not {given.ids[at]!r}.",
        "Leave out --classes. If the model's own names are wrong, put them right with --class-map.",
        {
            "the model's order": partial(replace, classes=own),
            "the given order": partial(replace, classes=given),
        },
    )
    return asking(loaded, "classes", question)


def _in_order_of(own: Classes | None, given: Classes) -> Classes:
    """`given`, with each name that `own` has too moved to its place there."""
    if own is None or len(own) != len(given) or own.ids == Classes.numbered(len(own)).ids:
        return given
    ours, theirs = ([name.casefold() for name in each.ids] for each in (given, own))
    moved = {at for at, name in enumerate(ours) if name != theirs[at]}
    places = {theirs[at]: at for at in sorted(moved)}
    found = {places.pop(ours[at]): at for at in sorted(moved) if ours[at] in places}
    # Among many new names, a few may be those of other classes by chance.
    if 2 * len(found) < len(moved):
        return given
    others = zip(sorted(moved - set(found)), sorted(moved - set(found.values())), strict=True)
    found |= dict(others)
    order = [found.get(at, at) for at in range(len(own))]
    aliases = tuple(given.aliases[at] for at in order) if given.aliases else ()
    return Classes(tuple(given.ids[at] for at in order), aliases)


def with_stated(loaded: Loaded, file: str, stated: Stated, counts: Sequence[int | None]) -> Loaded:
    """With what its file says. `counts` are the widths of its outputs, and None fits any names."""
    lists = {
        key: recognise(names)
        for key, names in stated.class_names.items()
        if any(count is None or max(count, 2) == len(names) for count in counts)
    }
    if lists:
        (key, first), *others = lists.items()
        orders = {key: first} | {k: each for k, each in others if _in_order_of(first, each) != each}
        question = Question(
            f"{file} lists its classes in several orders.",
            "Pass --classes.",
            {key: partial(replace, classes=classes) for key, classes in orders.items()},
        )
        loaded = asking(replace(loaded, classes=first), "classes", question)
    return _with_stated_size(_with_stated_mean(loaded, file, stated), file, stated)


def _with_stated_mean(loaded: Loaded, file: str, stated: Stated) -> Loaded:
    steps = loaded.preprocess
    keys = {each: key for key, each in stated.normalisations.items()}
    keys = {each: key for each, key in keys.items() if not _holds(loaded.module, each[0])}
    if keys.keys() <= {(steps.mean, steps.std)}:
        return loaded
    readings = {key: partial(_normalised, each) for each, key in keys.items()}
    question = Question(
        f"The model's mean and std are in doubt, given what {file} states.",
        "Pass --mean and --std.",
        # The model's own code may normalise, which only the labels can show.
        readings if (steps.mean, steps.std) in keys else readings | {_UNSTATED: partial(replace)},
        presumed=tuple(readings),
    )
    return asking(loaded, "mean", question)


def _holds(module: nn.Module, mean: Sequence[float]) -> bool:
    """Whether the model has this mean among its own values, and so subtracts it by itself."""
    attributes = (vars(part).get("mean") for part in module.modules())
    for value in (*module.buffers(), *attributes):
        if isinstance(value, torch.Tensor | list | tuple | float):
            own = torch.as_tensor(value).flatten()
            if (
                len(own) == len(mean)
                and any(mean)
                and torch.tensor(mean).allclose(own.cpu().float())
            ):
                return True
    return False


def _normalised(normalisation: Normalisation, loaded: Loaded) -> Loaded:
    mean, std = normalisation
    return replace(loaded, preprocess=replace(loaded.preprocess, mean=mean, std=std))


def _with_stated_size(loaded: Loaded, file: str, stated: Stated) -> Loaded:
    first = next((part for part in loaded.module.modules() if list(part.parameters(False))), None)
    # Before a linear layer, "input_size" counts all pixels.
    flat = (first.in_features,) * 2 if isinstance(first, nn.Linear) else None
    keys = {size: key for key, size in stated.sizes.items() if size != flat}
    if keys.keys() <= {loaded.preprocess.size}:
        return loaded
    readings = {key: partial(_sized, size) for size, key in keys.items()}
    question = Question(
        f"The model's input size is in doubt, given what {file} states.",
        "Pass --size.",
        readings if loaded.preprocess.size in keys else readings | {_UNSTATED: partial(replace)},
        presumed=tuple(readings),
    )
    return asking(loaded, "size", question)


def _sized(size: Size, loaded: Loaded) -> Loaded:
    return replace(loaded, preprocess=loaded.preprocess.resized(size), function=None)
