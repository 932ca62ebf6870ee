"""What makes a job fast changes none of its answers. Nothing here is timed."""

import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import Wrapped, colour_reader, threads
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pinned import shapes
from scipy import stats
from test_engine import assert_close, engine_for, fresh, shaken_logits

import shaken
from shaken._audit import counting
from shaken._data import decode
from shaken._data.open import open_images
from shaken._engine import choices, onnx_graphs, runtimes
from shaken._engine.blocks import read_block
from shaken._engine.engine import Cell, Engine
from shaken._engine.noise import keys
from shaken._engine.noise.keys import weight_normal
from shaken._gate.gate import live_gate
from shaken._models.cutting import Cutter
from shaken._models.preprocess import CPU, Preprocess, Window, resample, to_pixels


def test_counted_values_are_those_of_whole_numbers_in_python(monkeypatch):
    key = bytes(range(200, 232))
    offset, *masks = (int.from_bytes(key[at : at + 4]) for at in (0, 4, 8))

    def value(place):
        bits = offset + place
        for (multiplier, shift), mask in zip(keys._ROUNDS, masks, strict=True):
            bits = bits * multiplier % 2**32
            bits ^= bits >> shift ^ mask
        top = (bits * keys._LAST_MULTIPLIER + 2**31) % 2**32 >> 8
        return stats.norm.ppf((top + 0.5) / 2**24)

    monkeypatch.setattr(keys, "_AT_ONCE_ON_CPU", 300)
    found = keys.counted_normal(key, torch.empty(1000))
    assert found.numpy() == pytest.approx([value(place) for place in range(1000)], abs=1e-5)


def test_the_second_sampler_keeps_its_values():
    found = weight_normal(0, 1, "head.weight", torch.empty(3), sampler=2)
    assert found.tolist() == pytest.approx([0.255122, -0.6984, -1.847453], abs=1e-5)


def test_weight_noise_is_standard_normal_and_unrelated_across_places_names_and_draws():
    keys = [(seed, draw, name) for seed in (0, 1) for draw in (0, 1) for name in ("a", "b")]
    values = np.array([weight_normal(*key, torch.empty(2**17)).numpy() for key in keys], float)
    assert stats.kstest(values.ravel(), "norm").pvalue > 0.01
    for powers in (values, values**2 - 1):
        spectra = np.fft.rfft(powers / powers.std())
        at_every_lag = np.fft.irfft(spectra[0] * spectra.conj()).ravel()[1:]
        assert abs(at_every_lag).max() < 6 * np.sqrt(2**17)


@given(
    st.integers(0, 10**6),
    st.sampled_from(["bilinear", "bicubic"]),
    st.sampled_from([(8, 8), (20, 33), (64, 48)]),
    st.sampled_from([1, 3]),
)
def test_a_batch_of_views_is_what_pillow_cuts(seed, interpolation, size, channels):
    random = np.random.default_rng(seed)
    sides = random.integers(2, 64, (5, 2))
    pictures = [random.integers(256, size=(*each, channels), dtype=np.uint8) for each in sides]
    starts, ends = random.uniform(-0.05, 0.45, (5, 2)), random.uniform(0.5, 1.05, (5, 2))
    windows = [Window(*starts[at], *ends[at], at % 2 == 1) for at in range(4)] + [Window()]
    steps = Preprocess(size=size, interpolation=interpolation, batched_views=True)

    def across_then_down(picture, window):
        across, down = window._replace(top=0, bottom=1), window._replace(left=0, right=1)
        return steps.view(resample(picture, (len(picture), size[1]), interpolation, across), down)

    cutter = Cutter(steps, pictures, CPU)
    assert cutter._stack is not None
    expected = to_pixels(list(map(across_then_down, pictures, windows)))
    found = cutter(slice(None), windows)
    levels = (255 * (found - expected)).round().abs()
    assert levels.max() <= 1 and levels.mean() < 0.005  # a tie may round either way
    assert torch.equal(cutter(slice(2, 3), windows[2:3]), found[2:3])


def photograph(height, width, seed=0):
    """A smooth JPEG."""
    coarse = np.random.default_rng(seed).integers(256, size=(12, 16, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC).save(file, "JPEG")
    return file.getvalue()


def test_threads_decode_in_order_and_leave_a_users_code_in_its_own():
    files, callers = [photograph(200, 160, seed) for seed in range(20)], set()
    files[0] = files[7] = b"no picture"

    class Photographs(torch.utils.data.Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, row):
            callers.add(threading.get_ident())
            return files[row]

    def block(count):
        with threads(count):
            images = open_images(Photographs())
            return read_block(images, range(20), Preprocess((32, 32)), views=True, strict=False)

    alone, shared = block(1), block(4)
    assert torch.equal(alone.pixels, shared.pixels) and np.array_equal(alone.hashes, shared.hashes)
    assert list(shared.unreadable) == [0, 7] and callers == {threading.get_ident()}


@pytest.fixture
def decoded_sizes(monkeypatch):
    sizes, whole = [], decode._pixels
    monkeypatch.setattr(decode, "_pixels", lambda image: sizes.append(image.size) or whole(image))
    return sizes


def test_a_large_jpeg_is_decoded_small_but_whole_for_scores(decoded_sizes):
    files, model = [photograph(600, 800, seed) for seed in range(100)], colour_reader()
    shaken.audit(model, files, size=32, noise="dark:1", progress=False)
    # The probe reads a few whole, and the search for bursts reads each at an eighth.
    assert set(decoded_sizes) == {(800, 600), (200, 150), (100, 75)}
    assert 100 <= decoded_sizes.count((200, 150)) <= 120  # the trials of shortcuts read a few
    decoded_sizes.clear()
    shaken.predict(model, files[:3], size=32, progress=False)
    assert set(decoded_sizes) == {(800, 600)}


@pytest.mark.parametrize("sides", [(600, 800), (602, 800), (601, 800)])
def test_a_jpeg_that_is_decoded_small_shows_the_same(sides):
    images = open_images([photograph(*sides)])
    whole, small = (
        read_block(images, [0], Preprocess((32, 32), drafts=drafts), views=False, strict=True)
        for drafts in (False, True)
    )
    assert (whole.pixels - small.pixels).abs().mean() < 1 / 255


@pytest.mark.parametrize("labelled", [True, False])
def test_votes_that_are_copied_back_once_a_block_are_the_same(net, few, monkeypatch, labelled):
    data, asked = few if labelled else few[0], {"noise": ["pixels:0.3", "weights:0.1"], "draws": 3}
    expected = shaken.audit(net, data, **asked).to_arrow()
    monkeypatch.setattr(counting, "_SECONDS_BETWEEN_COPIES_ON_CPU", 100)
    assert shaken.audit(net, data, **asked).to_arrow() == expected


@pytest.fixture
def in_onnx(monkeypatch):
    """Whatever a trial would find."""
    monkeypatch.setattr(onnx_graphs, "_RUN_TO_TRIAL", 0)
    monkeypatch.setattr(onnx_graphs, "_LEAST_GAIN", 0)


def runtime_of(result):
    (path,) = [p for p in result.to_dict()["fast_paths"] if p["name"] == "ONNX Runtime"]
    return path["used"] or path["reason"]


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_onnx_runtime_gives_torchs_logits_and_named_outputs(name, in_onnx, monkeypatch):
    trace, graphs = onnx_graphs.trace, []

    def traced_once(*given):  # it takes seconds
        graphs.append(graphs[0] if graphs else trace(*given))
        return graphs[0]

    monkeypatch.setattr(onnx_graphs, "trace", traced_once)
    module, passes = fresh(name), []
    module.register_forward_pre_hook(lambda *_: passes.append(1))
    images = np.random.default_rng(0).integers(0, 256, (5, 160, 160, 3), np.uint8)
    engine, block = engine_for(module, images, mean=0.4, std=0.2)
    names = list(engine.probed.taps)

    def outputs(of):
        return of.inspect(block, Cell(), names) | {
            "shaken": shaken_logits(of, block, "pixels", 0.1)[0][1]
        }

    expected = outputs(engine)
    engine.expect(100, names)
    for each in (engine, Engine(engine.blueprint, CPU)):  # as a worker builds it
        passes.clear()
        for output, found in outputs(each).items():
            assert_close(found, expected[output], 1e-3)
        assert not passes


def test_jobs_say_whether_they_ran_in_onnx_runtime(net, few, monkeypatch, request):
    asked = {"noise": ["weights:0.1", "pixels:0.3", "views:0.3", "blur:1"], "draws": 3}
    plain = shaken.audit(net, few, **asked)
    assert "too short" in runtime_of(plain)
    request.getfixturevalue("in_onnx")
    fast = shaken.audit(net, few, **asked)
    assert runtime_of(fast) is True and np.array_equal(fast.votes, plain.votes)
    assert runtime_of(shaken.predict(net, few, views=3)) is True
    monkeypatch.setattr(onnx_graphs, "_LEAST_GAIN", 1e9)
    assert "no faster" in runtime_of(shaken.audit(net, few, **asked))


def test_a_model_that_branches_on_its_pixels_stays_in_torch(net, few, in_onnx):
    def unless_noisy(pixels):
        return pixels if (pixels == 0).float().mean() > 0.1 else 1 - pixels

    found = shaken.audit(Wrapped(net, before=unless_noisy), few, noise="bright:1")
    assert "can't be exported" in runtime_of(found)


def test_an_export_that_holds_only_for_its_own_batch_is_not_used(net, few, in_onnx):
    model = Wrapped(net, after=lambda logits: logits.reshape(int(logits.shape[0]), -1))
    assert runtime_of(shaken.audit(model, few, noise="dark:1")) is not True


def test_nan_stays_an_invalid_vote_in_onnx_runtime(shapes_model, in_onnx):
    class Holes(shaken.PixelNoise):
        def shake(self, pixels, normal, sigma):
            return pixels.index_fill(2, torch.tensor([0]), torch.nan)

    found = shaken.audit(shapes_model, shapes(8, 1), noise=Holes(), sigma=1, draws=1)
    assert runtime_of(found) is True and (found.votes == -1).all()


@pytest.fixture(scope="module")
def staged_gate(shapes_model):
    return shaken.calibrate(shapes_model, shapes(1500, 1), max_error=0.05, score="fusion:views:0.2")


def assert_same_decisions(found, expected):
    assert [each[1:4:2] for each in map(tuple, found)] == [
        each[1:4:2] for each in map(tuple, expected)
    ]
    assert [each.p_correct for each in found] == pytest.approx(expected.p_correct, abs=1e-4)
    assert [each.passes for each in found] == expected.passes.tolist()


def test_a_service_decides_in_onnx_runtime_as_in_torch(staged_gate, in_onnx, monkeypatch):
    images = shapes(60, 2)[0]
    with monkeypatch.context() as in_torch:
        in_torch.setattr(runtimes, "why_not_worth_a_trial", lambda *_: "asked not to")
        expected = shaken.recalibrate(staged_gate)(images)
    gate = shaken.recalibrate(staged_gate)
    calls = [gate(image) for image in images]
    assert runtime_of(calls[-1]) is True
    assert_same_decisions([each[0] for each in calls], expected)


def watched(gate, before):
    """`before` is called with each batch."""
    gate = shaken.recalibrate(gate)
    live_gate(gate).runner.engine.network.module.register_forward_pre_hook(
        lambda _, inputs: before(*inputs)
    )
    return gate


def test_an_uncertain_images_views_share_a_batch(staged_gate):
    images, batches = shapes(200, 2)[0], []
    gate = watched(staged_gate, lambda batch: batches.append(len(batch)))
    hardest = images[gate(images).passes.argmax()]
    batches.clear()
    passes = gate(hardest)[0].passes
    stages = [
        1 + stage.draws
        for stage in live_gate(gate).stored.record.procedure.stages
        if stage.draws < passes
    ]
    assert passes > 4 and np.cumsum(batches).tolist() == stages


def test_concurrent_callers_share_passes_but_not_their_errors(staged_gate):
    images, batches = shapes(24, 2)[0], []
    expected = shaken.recalibrate(staged_gate)(images)

    def slowly(batch):
        if (batch.amax((1, 2, 3)) == 0).any():
            raise ZeroDivisionError
        batches.append(len(batch))
        while len(batches) == 1 and len(live_gate(gate).runner._batcher._waiting) < len(images) - 1:
            time.sleep(0.01)

    gate = watched(staged_gate, slowly)
    with ThreadPoolExecutor(len(images)) as callers:
        assert_same_decisions([each[0] for each in callers.map(gate, images)], expected)
        assert len(images) - 1 in batches
        images[-1], batches[:] = 0, []
        gate = watched(staged_gate, slowly)
        *calls, black = [callers.submit(gate, image) for image in images]
        assert isinstance(black.exception(), ZeroDivisionError)
        assert [call.result()[0].label for call in calls] == expected.label[:-1]


def test_bf16_on_a_device_without_it_is_warned_of(net, few, monkeypatch):
    monkeypatch.setattr(choices, "has_fast_bf16", lambda device: False)
    with pytest.warns(shaken.ShakenWarning, match="no fast bf16"):
        shaken.audit(net, few, noise="pixels:0.5", draws=1, dtype="bf16")
