"""What must carry on from one job to the next, beyond the cells of the contract."""

import _thread
import io
import signal
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from worlds import GROUP, QUIET, WORLDS, Network, World, model, write_pictures, write_table

import shaken

pytestmark = pytest.mark.usefixtures("cli", "undrawn")

PLAIN = {"max_error": 0.1, "passes": 1, **QUIET}


def drawn(seed, **law):
    return World(**law).draw(np.random.default_rng(seed))


def pool_of(pictures, max_error, given=model, **options):
    def answers(names):
        return pictures.truth[list(map(int, names))]

    options |= {"model": given, "classes": "0,1", "answers": answers, **QUIET}
    rows = shaken.annotate(pictures.images, max_error=max_error, out="pool", **options).to_arrow()
    return {
        int(row["image"]): int(row["label"]) for row in rows.to_pylist() if row["by"] == "model"
    }


def test_a_network_labels_much_of_a_pool_within_the_limit():
    pictures = drawn(0, scenes=600)
    by_model = pool_of(pictures, 0.1, Network())
    assert len(by_model) > 150
    assert np.mean(pictures.truth[list(by_model)] != list(by_model.values())) <= 0.1


def test_wrong_labels_from_a_file_are_no_errors_that_a_pools_check_has_found():
    pictures = drawn(0, scenes=500, unsure=0, slips=0.15)
    easy = [row for row, label in pool_of(pictures, 0.6).items() if label == pictures.truth[row]]
    assert len(easy) > 300
    wrong = [(row, 1 - pictures.truth[row]) for row in easy[:250]]
    by_model = pool_of(
        pictures, 0.05, labels=write_table(Path("old.csv"), ["image", "label"], wrong)
    )
    assert np.sum(pictures.truth[list(by_model)] != list(by_model.values())) <= 0.05 * len(by_model)


def test_learn_remembers_a_stuck_frame_that_only_the_calibration_shows():
    world, new = WORLDS["a stuck frame"], drawn(1, scenes=120)
    known = world.draw(np.random.default_rng(0))
    gate = shaken.calibrate(model, (known.images, known.truth), **PLAIN)
    decisions = shaken.triage(gate, new.images, spot_check=1, on_drift="warn", **QUIET)
    reviews = dict(zip(decisions.image, map(str, new.truth), strict=True))
    learnt = shaken.learn(gate, decisions, labels=reviews, out="learnt", **QUIET)
    assert learnt.certified and not learnt(world.population.images[-1:])[0].accepted


@pytest.mark.parametrize("group", [GROUP, None], ids=["named again", "named once"])
def test_a_patient_who_comes_back_stays_on_one_side_and_tests_once(group):
    for seed, folder in enumerate(["known", "new"]):
        pictures = drawn(seed, scenes=80)
        names = [
            f"{label}/g{row // 2 + 20 * seed}_{row}.png" for row, label in enumerate(pictures.truth)
        ]
        write_pictures(Path(folder), pictures.images, names)
    gate = shaken.calibrate(model, "known", group=GROUP, **PLAIN)
    decisions = shaken.triage(gate, "new", labels="none", spot_check=1, **QUIET)
    reviews = {name: name[0] for name in decisions.image}
    learnt = shaken.learn(gate, decisions, labels=reviews, group=group, out="learnt", **QUIET)
    patients = {"fitting": Counter(), "certifying": Counter()}
    for row in learnt.to_arrow().to_pylist():
        patients.get(row["part"], Counter())[Path(row["image"]).name.partition("_")[0]] += 1
    assert patients["fitting"] and not patients["fitting"] & patients["certifying"]
    assert set(patients["certifying"].values()) == {1}


def test_batches_that_reuse_file_names_keep_their_own_groups():
    names = [f"{row}.png" for row in range(60)]
    for seed, day in enumerate(["known", "monday", "tuesday"]):
        pictures = drawn(seed, scenes=60)
        write_pictures(Path(day), pictures.images, names)
        rows = zip(names, pictures.truth, [f"{day}{row // 2}" for row in range(60)], strict=True)
        write_table(Path(f"{day}.csv"), ["image", "label", "part"], rows)
    gate = shaken.calibrate(model, "known", labels="known.csv", group="part", **PLAIN)
    days = [shaken.triage(gate, day, spot_check=1, **QUIET) for day in ("monday", "tuesday")]
    tables = ["monday.csv", "tuesday.csv"]
    learnt = shaken.learn(gate, *days, labels=tables, out="learnt", **QUIET)
    assert learnt.to_dict()["scenes"] == 90
    write_table(Path("groups.csv"), ["image", "group"], zip(names, names, strict=True))
    with pytest.raises(shaken.ShakenError, match="one table can't give their groups"):
        shaken.learn(gate, *days, labels=tables, group="groups.csv", out="other", **QUIET)


@pytest.mark.parametrize(
    ("data", "group"), [("set.parquet", "Part"), ("set.parquet", GROUP), ("set", "part")]
)
def test_groups_are_read_from_the_data_itself(data, group):
    pictures, parts = drawn(0, scenes=60), [f"g{row % 20}" for row in range(60)]
    names, labels = [f"{part}_{row}.png" for row, part in enumerate(parts)], pictures.truth.tolist()
    folder = write_pictures(Path("set"), pictures.images, names)
    rows = zip(names, labels, parts, strict=True)
    write_table(folder / "labels.csv", ["image", "label", "part"], rows)
    files = [{"bytes": (folder / name).read_bytes(), "path": name} for name in names]
    pq.write_table(pa.table({"image": files, "label": labels, "part": parts}), "set.parquet")
    assert shaken.calibrate(model, data, group=group, **PLAIN).to_dict()["scenes"] == 20


def test_a_check_counts_rows_that_were_deleted_as_skipped():
    pictures, names = drawn(0, scenes=200, unsure=0), [f"{row}.png" for row in range(200)]
    write_pictures(Path("set"), pictures.images, names)
    rows, outcomes = list(zip(names, pictures.truth, strict=True)), []
    for kept in (200, 150, 100):  # half of them are a sample
        table = write_table(Path(f"{kept}.csv"), ["image", "label"], rows[:kept])
        asked = {"noise": "dark:0.1", "fail_if": "clean_accuracy<0.9", **QUIET}
        outcomes.append(shaken.audit(model, "set", labels=table, **asked).outcome)
    assert outcomes == ["passed", "undecided", "passed"]


def test_a_head_without_a_bias_learns_from_reviews(all_digits):
    images, labels = all_digits
    weak = shaken.train("linear", (images[:40], labels[:40]), out="weak", epochs=1, **QUIET)
    gate = shaken.calibrate(weak, (images[40:140], labels[40:140]), **PLAIN)
    decisions = shaken.triage(gate, images[140:600], spot_check=1, on_drift="warn", **QUIET)
    reviews = dict(enumerate(labels[140:600]))
    learnt = shaken.learn(gate, decisions, labels=reviews, out="learnt", **QUIET)
    assert gate.to_dict()["accuracy"] < 0.6 and learnt.to_dict()["accuracy"] > 0.85


def test_held_out_groups_have_the_mix_of_the_whole_and_reach_calibrate():
    pictures, groups = drawn(0, scenes=240), np.arange(120) // 5
    rows = np.append(*(np.flatnonzero(pictures.truth == k)[:n] for k, n in ((0, 90), (1, 30))))
    names = [f"{pictures.truth[row]}/g{at}_{row}.png" for row, at in zip(rows, groups, strict=True)]
    parts = write_pictures(Path("parts"), pictures.images[rows], names)
    for seed in range(2):
        options = {"hold_out": 0.5, "group": GROUP, "epochs": 1, "seed": seed, **QUIET}
        trained = shaken.train("linear", parts, out=f"model-{seed}", **options)
        held = shaken.calibrate(trained, parts, **PLAIN).to_arrow().to_pydict()
        assert Counter(held["label"]) == {"0": 45, "1": 15}
        assert held["part"].count("certifying") == 12


def test_bursts_are_found_in_a_list_of_files_whose_numbers_are_not_padded():
    pictures = drawn(1, scenes=5, frames=60, unsure=0)
    names = [f"{row}.png" for row in range(300)]
    files = sorted(write_pictures(Path("frames"), pictures.images, names).iterdir())
    labels = [pictures.truth[int(file.stem)] for file in files]
    assert not shaken.calibrate(model, (files, labels), **PLAIN).certified
    scores = shaken.predict(model, "frames", **QUIET)
    truth = {file.name: [str(label)] for file, label in zip(files, labels, strict=True)}
    assert not shaken.threshold(scores, truth, min_recall=0.9, images="frames").certified


def png(image):
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def serve_and_review(gate, given, images, review):
    """In this process. `review` gets an image's row and its suggestion, and gives the label."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    has_ended = threading.Event()

    def visit():
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as web:
            while not has_ended.is_set():
                try:
                    web.get("/health")
                    break
                except httpx.ConnectError:
                    time.sleep(0.05)
            try:
                files, sent = [("file", png(image)) for image in images], []
                for start in range(0, len(files), 100):
                    answer = web.post("/decide/batch", files=files[start : start + 100])
                    sent += answer.raise_for_status().json()
                rows = {each["picture"]: row for row, each in enumerate(sent)}
                while shown := web.get("/queue?reviewer=a").json()["images"]:
                    verdicts = [
                        {"image": each["image"], "picture": each["picture"]}
                        | {"label": review(rows[each["picture"]], each["choices"][0])}
                        for each in shown
                    ]
                    web.post("/verdicts", json=verdicts).raise_for_status()
            finally:
                if not has_ended.is_set():
                    _thread.interrupt_main(signal.SIGTERM)  # a background job ignores SIGINT

    with ThreadPoolExecutor(1) as threads:
        visited = threads.submit(visit)
        try:
            shaken.serve(gate, log="log", model=given, port=port, spot_check=1)
        finally:
            has_ended.set()
        visited.result()


def test_a_log_whose_reviewer_came_to_only_confirm_is_refused():
    known, new = drawn(0), drawn(1, scenes=400)
    shaken.calibrate(model, (known.images, known.truth), out="gate", **PLAIN)

    def tiring(row, suggestion):
        return str(new.truth[row]) if row < 50 else suggestion

    serve_and_review("gate", model, new.images, tiring)
    with pytest.raises(shaken.ShakenError, match="the model's own answers"):
        shaken.learn("gate", "log", model=model, out="learnt", **QUIET)
    with pytest.raises(shaken.ShakenError, match="the model's own answers"):
        shaken.monitor("gate", "log")


def test_learn_reads_a_log_in_which_a_gate_with_more_classes_has_served():
    def with_a_third(pixels):
        return np.insert(model(pixels), 1, -9, 1)

    names, known = np.array(["left", "right"]), drawn(0, scenes=100)
    gates = {"left,middle,right": with_a_third, "left,right": model}
    for seed, (classes, given) in enumerate(gates.items(), 1):
        data, new = (known.images, names[known.truth].tolist()), drawn(seed, scenes=60)
        shaken.calibrate(given, data, classes=classes, out=f"gate-{seed}", **PLAIN)
        serve_and_review(
            f"gate-{seed}", given, new.images, lambda row, _, new=new: names[new.truth[row]]
        )
    learnt = shaken.learn("gate-2", "log", model=model, out="learnt", **QUIET)
    assert tuple(learnt.classes) == ("left", "right")
    assert learnt.to_dict()["learnt"]["new_labels"] == 120
