"""The service in a process of its own, over a real socket on loopback."""

import io
import os
import re
import resource
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import shaken
from shaken._gate.gate import live_gate
from shaken._gate.monitor.log import LOG_TABLES, LogIdentity, LogManifest
from shaken._labels.ledger import open_to_write
from shaken._review.service.decider import Decider
from shaken._review.service.review import LogReview
from shaken._review.service.uploads import Upload
from shaken._store.manifest import write_manifest

pytestmark = pytest.mark.usefixtures("cli", "undrawn")

TOKEN = "sixteen-letters-or-more"


def png(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG")
    return file.getvalue()


@pytest.fixture(scope="module")
def stored_gate(linear, digits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    np.savez(folder / "known.npz", images=digits[0][:600], labels=digits[1][:600])
    shaken.calibrate(linear, folder / "known.npz", max_error=0.03, out=folder / "gate")
    return folder / "gate"


@pytest.fixture(scope="module")
def uploads(digits):
    return list(map(png, digits[0][600:]))


@contextmanager
def service(gate, *options, **environment):
    command = [sys.executable, "-m", "shaken", "serve", gate, "--log", "log", "--port", "0"]
    with subprocess.Popen(
        [*command, *options], stderr=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        try:
            address = next(filter(None, (re.search(r"http://.*?/", s) for s in process.stderr)))[0]
            with httpx.Client(base_url=address, trust_env=False, timeout=60) as client:
                client.process = process
                yield client
        finally:
            process.kill()


def decide(client, content):
    return client.post("/decide", content=content)


def decide_all(client, contents):
    answer = client.post("/decide/batch", files=[("file", each) for each in contents])
    return answer.raise_for_status().json()


def logged(query):
    with closing(sqlite3.connect("log/ledger.sqlite")) as database:
        return database.execute(query).fetchall()


def metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def review_all(client, truth):
    while images := client.get("/queue?reviewer=a").json()["images"]:
        verdicts = [
            {"image": each["image"], "picture": each["picture"], "label": truth[each["picture"]]}
            for each in images
        ]
        client.post("/verdicts", json=verdicts).raise_for_status()


def test_the_whole_loop_with_a_new_gate_under_load(cli, stored_gate, uploads, digits):
    Path("current").symlink_to(stored_gate)
    with service("current", "--spot-check", "0.3") as client, ThreadPoolExecutor(8) as threads:
        found = [each.json() for each in threads.map(lambda c: decide(client, c), uploads[:600])]
        found += decide_all(client, uploads[600:])
        expected = shaken.load(stored_gate)(uploads)
        assert [(each["label"], each["accepted"]) for each in found] == [
            (each.label, each.accepted) for each in expected
        ]
        asked = {each["picture"] for each in found if each["spot_check"] or not each["accepted"]}
        assert {picture for (picture,) in logged("SELECT picture FROM files")} == asked
        figures = metrics(client)
        assert figures["shaken_coverage",] == pytest.approx(expected.accepted.mean())
        assert figures["shaken_review_queue",] == len(asked)
        assert figures["shaken_promise", "unknown"] == 1 and figures["shaken_drift",] == 0
        assert figures["shaken_latency_seconds_count",] == 601

        truth = {d["picture"]: str(label) for d, label in zip(found, digits[1][600:], strict=True)}
        review_all(client, truth)
        checks = [each for each in found if each["spot_check"]]
        again = client.get(f"/decisions/{checks[0]['id']}").json()
        assert again == checks[0] | {"reviewed_as": truth[checks[0]["picture"]]}
        watched = cli("monitor", stored_gate, "log", "--json")
        wrong = sum(truth[each["picture"]] != each["label"] for each in checks)
        assert watched["spot_checks"] == len(checks) and watched["unanswered"] == 0
        assert sum(batch["errors"] for batch in watched["batches"]) == wrong
        assert sum(batch["images"] for batch in watched["batches"]) == len(uploads)
        learnt = cli("learn", stored_gate, "log", "--out", "second", "--json")["learnt"]
        assert learnt["new_labels"] == len(asked)

        def keep_asking(at):
            gates = []
            while not gates or gates[-1] == found[0]["gate"]:
                gates.append(decide(client, uploads[at]).raise_for_status().json()["gate"])
            return gates

        Path("broken").mkdir()
        for name in ("broken", "second"):
            asking = threads.map(keep_asking, range(4)) if name == "second" else ()
            Path("next").symlink_to(name)
            Path("next").replace("current")
            assert ("can't be opened" in client.process.stderr.readline()) == (name == "broken")
        assert {gates[-1] for gates in asking} == {client.get("/health").json()["gate"]}
        client.process.terminate()
        assert client.process.wait(60) == 0


def test_waiting_checks_are_no_errors_and_hide_no_drift(cli, stored_gate, uploads, digits):
    with service(stored_gate, "--spot-check", "0.3") as client:
        found = decide_all(client, uploads[:250]) + decide_all(client, uploads[250:500])
        truth = {d["picture"]: str(label) for d, label in zip(found, digits[1][600:], strict=False)}
        client.get("/queue?reviewer=who-left")
        review_all(client, truth)
        learnt = cli("learn", stored_gate, "log", "--out", "second", "--json")
        assert learnt["learnt"]["new_labels"] > 50 and not learnt["skipped"]
        decide_all(client, [png(image) for image in digits[0][1100:1350] // 3])
    refusal = cli("learn", stored_gate, "log", "--out", "third", status=2)
    assert "since the images changed" in refusal


def test_a_kill_loses_no_answer_and_a_restart_keeps_drift_and_queue(stored_gate, uploads, digits):
    answered = []

    def until_it_dies(at):
        with suppress(httpx.TransportError):
            for image in digits[0][600 + at :: 8] // 3:
                answered.append(decide(client, png(image)).json())

    with service(stored_gate) as client, ThreadPoolExecutor(8) as threads:
        threads.map(until_it_dies, range(8))
        until(lambda: len(answered) > 150)
        assert "darker" in client.get("/drift").json()["message"]
        client.process.send_signal(signal.SIGKILL)
    rows = set(logged("SELECT id, picture, label FROM decisions"))
    assert {(each["id"], each["picture"], each["label"]) for each in answered} <= rows
    with service(stored_gate) as client:
        assert client.get("/health").json()["drift"]
        queue = client.get("/queue").json()
        assert queue["left"] >= sum(not each["accepted"] for each in answered) > 100
        assert client.get(queue["images"][0]["url"]).headers["content-type"] == "image/jpeg"
        assert not any(decide(client, each).json()["accepted"] for each in uploads[:3])


def test_a_log_is_read_whole_and_gets_no_new_file(cli, stored_gate, uploads):
    """So it can lie on a read-only volume. No permission would stop a test that runs as root."""
    with service(stored_gate, "--spot-check", "0.3") as client:
        decide_all(client, uploads[:40])
        shutil.copytree("log", "killed?")
        shutil.copytree("log", "backup", ignore=shutil.ignore_patterns("*-shm"))
        client.process.terminate()
        client.process.wait(60)
    for folder in map(Path, ("killed?", "backup", "log")):
        assert (folder / "ledger.sqlite-wal").exists() == (folder.name != "log")
        os.utime(folder, (0, 0))
        found = cli("monitor", stored_gate, folder, "--json")
        assert sum(batch["images"] for batch in found["batches"]) == 40
        assert folder.stat().st_mtime == 0
    Path("log/ledger.sqlite").write_text("no database")
    assert "damaged" in cli("monitor", stored_gate, "log", status=2)
    Path("log/ledger.sqlite").unlink()
    assert "Could not open" in cli("monitor", stored_gate, "log", status=2)


def test_tokens_forms_and_counters_as_other_programs_expect_them(stored_gate, uploads):
    with service(stored_gate, SHAKEN_TOKEN=TOKEN) as client:
        assert client.get("/health").status_code == 200
        for path in ("/decide", "/decide?token=wrong"):
            refusal = client.post(path, content=uploads[0])
            assert refusal.status_code == 401
            assert refusal.headers["WWW-Authenticate"].startswith("Bearer")
        client.headers["Authorization"] = f"bearer {TOKEN}"
        at_first = metrics(client)
        for outcome in ("accepted", "uncertain", "foreign", "invalid", "drift"):
            assert at_first["shaken_decisions_total", outcome] == 0

        pictures = [each["picture"] for each in decide_all(client, uploads[:3])]
        parts = [
            ("camera", (None, "Süd".encode("latin-1"))),
            ("a", (None, uploads[0])),
            ("b", ("grün.png", uploads[1])),
            ("settings", (None, "{}", "application/json")),
            ("b", (None, uploads[2], "text/plain")),
        ]
        found = client.post("/decide/batch", files=parts).json()
        assert [each["picture"] for each in found] == pictures
        assert [each["image"] for each in found] == ["upload", "grün.png", "upload"]
        assert client.post("/decide/batch", files=[*parts, ("b", (None, ""))]).status_code == 422
        assert client.post("/decide/batch", files=parts[1:2] * 257).status_code == 400
        large = [("file", (None, uploads[0] + bytes(2**21)))]
        assert client.post("/decide", files=large).status_code == 200
        form = client.build_request("POST", "/decide/batch", files=parts)
        kind, body = {"Content-Type": form.headers["Content-Type"]}, form.read()
        in_pieces = (body[at : at + 7] for at in range(0, len(body), 7))
        assert len(client.post(form.url, content=in_pieces, headers=kind).json()) == 3
        cut_short = body[: body.index(b"settings")]
        assert client.post(form.url, content=cut_short, headers=kind).status_code == 400
        assert set(metrics(client)) == set(at_first)

        del client.headers["Authorization"]
        answer = client.post("/decide", params={"token": TOKEN}, content=uploads[0])
        assert answer.json()["picture"] == pictures[0]


def test_bad_uploads_overload_and_a_full_disk(stored_gate, uploads):
    with service(stored_gate, SHAKEN_TOKEN=TOKEN) as client, ExitStack() as sockets:
        client.headers["Authorization"] = f"Bearer {TOKEN}"
        foreign = client.post("/decide", content=uploads[0], headers={"Origin": "http://other"})
        assert foreign.status_code == 403
        huge = io.BytesIO()
        Image.new("1", (11_000, 11_000)).save(huge, "PNG")
        for content in (b"", b"text", uploads[0][:-40], huge.getvalue()):
            assert decide(client, content).status_code == 422
        files = [("file", ("good.png", uploads[0])), ("file", ("bad.png", uploads[1][:-40]))]
        assert "bad.png" in client.post("/decide/batch", files=files).json()["error"]
        assert client.post("/decide", files=files).status_code == 400
        form = {"Content-Type": "multipart/form-data; boundary=x"}
        assert client.post("/decide", content=b"text", headers=form).status_code == 400
        assert decide(client, (bytes(2**20) for _ in range(65))).status_code == 413
        assert not logged("SELECT * FROM decisions")

        def begun(size, sent):
            own = sockets.enter_context(
                socket.create_connection(("127.0.0.1", client.base_url.port))
            )
            head = f"Host: localhost\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: {size}"
            own.sendall(f"POST /decide HTTP/1.1\r\n{head}\r\n\r\n".encode() + bytes(sent))
            return own

        assert b" 413 " in begun(2**30, 0).recv(100)
        for _ in range(4):
            begun(2**26, 2**26 - 1)
        until(lambda: decide(client, b"text that is too long by now").status_code == 503)
        sockets.close()
        until(lambda: decide(client, uploads[0]).status_code == 200)

        full = Path("log/ledger.sqlite-wal").stat().st_size
        resource.prlimit(client.process.pid, resource.RLIMIT_FSIZE, (full, -1))
        assert {decide(client, each).status_code for each in uploads[:20]} == {503}
        assert client.get("/health").status_code == 503
        resource.prlimit(client.process.pid, resource.RLIMIT_FSIZE, (-1, -1))
        assert client.get("/health").status_code == decide(client, uploads[0]).status_code == 200
        assert len(logged("SELECT * FROM decisions")) == 2

        document = client.get("/openapi.json").json()
        fields = document["components"]["schemas"]["ServedDecision"]["properties"]
        assert set(fields) == set(decide(client, uploads[0]).json())
        for path, methods in document["paths"].items():
            assert "get" not in methods or client.get(path.format(id=1)).status_code == 200


def test_the_review_page_works_the_queue_and_adds_a_class(stored_gate, uploads, browser, cli):
    with service(stored_gate, "--spot-check", "1") as client:
        decide_all(client, uploads[:5])
        assert "Another process" in cli("serve", stored_gate, "--log", "log", status=2)
        assert client.post("/classes", json={"old": "3", "name": "three"}).status_code == 400
        client.post("/classes", json={"name": "letter"}).raise_for_status()
        page = browser.new_page()
        page.goto(str(client.base_url))
        page.get_by_text("0 done").wait_for()
        page.wait_for_timeout(500)
        page.keyboard.type("letter")
        page.keyboard.press("Enter")
        page.get_by_text("1 done").wait_for()
        gate = client.get("/health").json()["gate"]
        assert f"Gate {gate} accepted 100.0% of the latest 5" in page.text_content("#situation")
        found = cli("monitor", stored_gate, "log", "--json")
        labels = [client.get(f"/decisions/{at}").json()["reviewed_as"] for at in range(1, 6)]
        assert sorted(map(str, labels)) == ["None"] * 4 + ["letter"]
        assert found["spot_checks"] == found["batches"][0]["errors"] == 1 - found["other_labels"]

        wrong = {each["picture"]: "letter" for each in decide_all(client, uploads[:40])}
        page.close()
        until(lambda: review_all(client, wrong) or metrics(client)["shaken_promise", "broken"])
        assert client.get("/queue").json()["badge"]["words"] == "Promise broken"
        assert "broken" in client.get("/report").text.lower()


def test_a_request_is_one_group_with_one_review_and_the_gate_learns_from_it(linear, digits):
    images, labels = digits
    rows = [np.flatnonzero(labels == digit) for digit in range(10)]
    parts = np.concatenate([own[: len(own) // 3 * 3].reshape(-1, 3) for own in rows])
    known, new = np.split(np.random.default_rng(0).permutation(parts)[:420], [300])
    np.savez("known.npz", images=images[known.ravel()], labels=labels[known.ravel()])
    groups = np.arange(300).repeat(3)
    shaken.calibrate(linear, "known.npz", max_error=0.05, per_group=True, group=groups, out="gate")
    with service("gate", "--spot-check", "1") as client:
        files = [[("file", png(images[row])) for row in part] for part in new]
        answers = [client.post("/decide", files=each).json() for each in files]
    expected = shaken.load("gate")(images[new.ravel()], group=np.arange(120).repeat(3))
    assert [each["label"] for each in answers] == expected.label[::3]
    assert logged("SELECT count(*) FROM queue") == [(120,)]
    with open_to_write(Path("log/ledger.sqlite"), "") as ledger:
        review = LogReview(ledger, Path("log"), live_gate("gate"))
        items = sorted(review.deal(0, ()), key=lambda item: item.row)
        assert review.picture(0, items[0].picture, 200).shape == (200, 200, 3)
        items, numbers = review.waiting(range(1, 121), ()), {v: k for k, v in ledger.names.items()}
        review.record(items, [numbers[str(labels[part[0]])] for part in new], ["alone"] * 120)
    assert shaken.monitor("gate", "log").spot_checks == sum(each["accepted"] for each in answers)
    table = shaken.learn("gate", "log", out="learnt", progress=False).to_pandas()
    assert set(table.groupby("group").size()) == {3} and table["group"].nunique() > 300


def test_a_gate_learns_from_a_log_in_which_a_gate_with_more_classes_has_served(linear, digits):
    images, labels = digits
    halves = {"low": [0, 1, 2, 3, 4], "high": [5, 6, 7, 8, 9]}
    named = np.where(labels < 5, "low", "high")
    for name, truth, options in (("ten", labels, {}), ("two", named, {"class_map": halves})):
        np.savez(f"{name}.npz", images=images[:600], labels=truth[:600])
        gate = shaken.calibrate(linear, f"{name}.npz", max_error=0.05, out=name, **options)
    Path("log").mkdir()
    with open_to_write(Path("log/ledger.sqlite"), LOG_TABLES) as ledger:
        write_manifest(Path("log"), LogManifest(identity=LogIdentity(), finished=True))
        for name, rows in (("ten", range(600, 700)), ("two", range(700, 900))):
            review = LogReview(ledger, Path("log"), live_gate(name))
            with closing(Decider(review.gate, ledger, 1.0)) as decider:
                decider.submit([Upload(str(row), png(images[row])) for row in rows]).result()
        items, numbers = review.waiting(range(1, 301), ()), {v: k for k, v in ledger.names.items()}
        given = [numbers[named[int(item.image)]] for item in items]
        review.record(items, given, ["alone"] * len(items))
    learnt = shaken.learn(gate, "log", out="learnt", progress=False)
    assert learnt.classes == ["low", "high"] and learnt.to_dict()["learnt"]["new_labels"] == 300
