"""`annotate`'s server, over a real socket on loopback and in a browser."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
from helpers import ROOT, read_rows
from PIL import Image
from pinned import shapes

from shaken._annotate.planner import PoolPlanner
from shaken._annotate.review import PoolReview
from shaken._annotate.state import POOL_TABLES, Pool, PoolState, Ranking, Round
from shaken._data.open import open_images
from shaken._labels.ledger import open_to_write
from shaken._review.queue import ReviewQueue, SentLabel
from shaken._review.server import serving, token_for

pytestmark = pytest.mark.usefixtures("cli")

IMAGES, LABELS = shapes(600, 7)
TOKEN = "sixteen-letters-or-more"


@pytest.fixture
def planner():
    with open_to_write(Path("ledger.sqlite"), POOL_TABLES) as ledger:
        for name in sorted(set(LABELS)):
            ledger.add_class(name)
        made = PoolPlanner(PoolState(Pool(open_images(IMAGES)), ledger, 0.1), 0)
        made.read(progress=False)
        yield made


@pytest.fixture
def address(planner):
    with serving(ReviewQueue(PoolReview(planner, "shapes")).routes(), "127.0.0.1", 0) as found:
        yield found


def with_a_sure_model(planner):
    rows = np.flatnonzero(planner.state.is_open)
    answers = np.array([[planner.ledger.find(label)] for label in LABELS[rows]])
    made = Round(
        1, "", 1000, planner.state.entries, [1, 2, 3, 4], list(map(planner.pool.key, rows))
    )
    planner.adopt(Ranking(made, answers, np.full(len(rows), 9.0)), rows)


def answer(queue, questions, label=None):
    queue.record([SentLabel(q.image, q.picture, label or LABELS[int(q.image)]) for q in questions])


def test_no_other_page_can_drive_it_and_it_serves_only_the_pool(address):
    with httpx.Client(base_url=address, trust_env=False) as client:
        first = client.get("/queue").json()["images"][0]
        verdict = [{"image": first["image"], "picture": first["picture"], "label": "dot"}]
        for headers in (
            {"Origin": "http://other.test"},
            {"Host": "other.test"},
            {"Sec-Fetch-Site": "cross-site"},
        ):
            assert client.post("/verdicts", json=verdict, headers=headers).status_code == 403
            assert client.get(first["url"], headers=headers).status_code == 403
        assert client.get(first["url"]).headers["content-type"] == "image/jpeg"
        for path in (
            "/pictures/600/p0",
            "/pictures/0/p0",
            "/pictures/0/..%2Fledger.sqlite",
            "/ledger.sqlite",
        ):
            assert client.get(path).status_code == 404
        for change in ({"label": "horse"}, {"picture": "p0"}, {"image": 5}, {"label": "x" * 2**20}):
            assert client.post("/verdicts", json=[verdict[0] | change]).status_code == 400
        assert client.get("/queue").json()["done"] == 0
        assert client.post("/verdicts", json=verdict).status_code == 200
        assert client.get("/queue").json()["done"] == 1


def test_another_address_needs_its_token(planner, monkeypatch):
    assert token_for("127.0.0.1") is None and token_for("0.0.0.0") != token_for("0.0.0.0")
    monkeypatch.setenv("SHAKEN_TOKEN", "a" * 20)
    with (
        serving(ReviewQueue(PoolReview(planner, "")).routes(), "127.0.0.1", 0) as address,
        httpx.Client(base_url=address.partition("?")[0], trust_env=False) as client,
    ):
        assert client.get("/queue").status_code == client.get("/?token=b").status_code == 401
        assert client.get(address, follow_redirects=True).status_code == 200
        assert client.get("/queue").status_code == 200


def test_connections_send_at_once_and_outlast_a_load_balancers(monkeypatch):
    started = []
    monkeypatch.setattr("uvicorn.Server.run", lambda *given: started.append(given))
    with serving([], "127.0.0.1", 0):
        while not started:
            time.sleep(0.01)
        server, [listener] = started[0]
        with socket.create_connection(listener.getsockname()), listener.accept()[0] as accepted:
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
    assert server.config.timeout_keep_alive > 600


@contextmanager
def nginx(address):
    """Yields its ports: for the manual's server with TLS, and for two plain ones."""
    program = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")
    if program is None or shutil.which("openssl") is None:
        pytest.skip("there is no nginx or no openssl on PATH")
    certificate = "-x509 -newkey rsa:2048 -nodes -subj /CN=a -keyout key.pem -out certificate.pem"
    subprocess.run(["openssl", "req", *certificate.split()], check=True, capture_output=True)
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
    secure, plain, other = ports = [each.getsockname()[1] for each in listeners]
    upstream, here = address.partition("?")[0], Path.cwd()
    manual = re.search(r"```nginx(.*?)```", (ROOT / "docs/serve.md").read_text(), re.S)[1]
    manual = manual.replace("443", f"127.0.0.1:{secure}").replace("/etc/ssl/shaken", str(here))
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    Path("nginx.conf").write_text(
        f"""daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            access_log off; {" ".join(f"{kind}_temp_path {kind};" for kind in kinds)}
            {manual.replace("http://127.0.0.1:8765/", upstream)}
            server {{
                listen 127.0.0.1:{plain};
                location / {{ proxy_pass {upstream}; }}
                location /old/ {{ proxy_pass {upstream}; proxy_http_version 1.0; }}
                location /new/ {{ proxy_pass {upstream}; proxy_http_version 1.1; }}
                location /named/ {{ proxy_pass {upstream}; proxy_set_header Host $host; }}
            }}
            server {{ listen 127.0.0.1:{other}; return 200 "another page"; }}
        }}"""
    )
    for each in listeners:
        each.close()
    with subprocess.Popen([program, "-p", here, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            while not Path("nginx.pid").exists():
                assert process.poll() is None
                time.sleep(0.01)
            yield ports
        finally:
            process.terminate()


@pytest.fixture
def visitor(browser):
    """A browser tells a loopback address more than it tells others, so it is given a name."""
    options = ["--host-resolver-rules=MAP review.test 127.0.0.1", "--no-proxy-server"]
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    with browser.browser_type.launch(executable_path=program, args=options) as own:
        yield own.new_page(ignore_https_errors=True)


def test_a_proxy_opens_nothing_without_a_token(address, visitor):
    with (
        nginx(address) as (secure, plain, _),
        httpx.Client(trust_env=False, verify=False) as client,
    ):
        for base in (f"https://127.0.0.1:{secure}/shaken/", f"http://127.0.0.1:{plain}/old/"):
            for refusal in (client.get(f"{base}queue"), client.post(f"{base}verdicts", json=[])):
                assert refusal.status_code == 403 and "SHAKEN_TOKEN" in refusal.text
        for header in ("Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Proto", "X-Real-IP"):
            assert client.get(f"{address}queue", headers={header: "a"}).status_code == 403
        assert client.get(f"{address}queue").status_code == 200
        upload = f"https://127.0.0.1:{secure}/shaken/verdicts"
        assert {client.post(upload, content=bytes(2**24)).status_code for _ in range(5)} == {403}
        visitor.goto(f"http://review.test:{plain}/new/")
        visitor.get_by_text("SHAKEN_TOKEN").wait_for()


def test_a_review_is_saved_through_a_proxy_and_only_by_its_page(planner, visitor, monkeypatch):
    monkeypatch.setenv("SHAKEN_TOKEN", TOKEN)
    with (
        serving(ReviewQueue(PoolReview(planner, "")).routes(), "127.0.0.1", 0) as address,
        nginx(address) as (secure, plain, other),
    ):
        encrypted, root = f"https://review.test:{secure}/shaken/", f"http://review.test:{plain}/"
        for saved, base in enumerate((encrypted, f"{root}named/", root), 1):
            assert visitor.goto(base).status == 401
            visitor.goto(f"{base}?token={TOKEN}")
            visitor.wait_for_function("() => picture.naturalWidth && picture.complete")
            visitor.wait_for_timeout(400)
            visitor.keyboard.press("1")
            visitor.get_by_text(f"{saved} done").wait_for()
            assert visitor.url == base and planner.state.entries == saved
        cookies = {each["path"]: each["secure"] for each in visitor.context.cookies()}
        assert cookies == {"/shaken": True, "/named": False, "/": False}

        # A page at another port of the host is sent the cookie too.
        visitor.goto(f"http://review.test:{other}/")
        send = """([address, mode, type]) => fetch(address, {
            method: "POST", mode, credentials: "include", headers: {"Content-Type": type},
            body: '{"name": "planted"}',
        }).catch(() => {})"""
        for mode, kind in (("no-cors", "text/plain"), ("cors", "application/json")):
            visitor.evaluate(send, [f"{root}classes", mode, kind])
        assert planner.ledger.find("planted") is None


def test_two_tabs_share_the_checks_and_an_open_one_holds_the_certificate_back(planner):
    queue = ReviewQueue(PoolReview(planner, ""))
    with_a_sure_model(planner)
    first, second = queue.of("one").images, queue.of("two").images
    assert first and second and not {q.image for q in first} & {q.image for q in second}
    for _ in range(8):
        answer(queue, queue.of("two").images)
    assert not planner.is_finished
    answer(queue, first)
    assert planner.is_finished and not any(q.grid or q.asked for q in first + second)
    queue.change_class("dot", "spot")
    queue.change_class("ring", "bar")
    assert planner.is_finished and set(planner.ledger.names.values()) == {"bar", "cross", "spot"}
    answer(queue, first, "none")  # corrected afterwards
    assert not planner.is_finished
    queue.record([SentLabel(q.image, q.picture, LABELS[int(q.image)]) for q in first])
    assert planner.is_finished
    queue.change_class(None, "star")  # the checks were judged without it
    assert not planner.is_finished and queue.of("one").images
    assert planner.state.attempt.number == 2
    queue.change_class("star", "None")
    assert planner.ledger.find("star", formerly=True) == planner.ledger.find("none") == 0


def test_a_person_labels_corrects_and_changes_classes(browser, planner, address):
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(address)

        def judge(*keys):
            page.wait_for_function("() => picture.naturalWidth && picture.complete")
            name, before = page.text_content("#name"), planner.state.entries
            page.wait_for_timeout(400)
            for key in keys:
                page.keyboard.press(key)
            page.wait_for_selector(f"#name:not(:text-is('{name}'))", state="attached")
            assert planner.state.entries == before + 1
            return int(name)

        def label_of(row):
            return planner.ledger.name_of(planner.state.labels[row])

        page.wait_for_selector("#name:not(:empty)")
        in_view = page.text_content("#name")
        planner._waiting.clear()  # as when a round ends
        planner._diverse = planner._diverse[::-1]
        with page.expect_response("**/queue*"):
            pass
        first, second = judge("1"), judge(*"rin", "Enter")
        assert (label_of(first), label_of(second)) == ("bar", "ring") and first == int(in_view)
        judge("Backspace")
        assert label_of(second) == "" and judge("0") == second and label_of(second) == "none"
        for old, name in (("A new class", "<b>star"), ("bar", "line")):
            page.click("#edit-classes")
            page.select_option("#old-name", label=old)
            page.fill("#new-name", name)
            page.press("#new-name", "Enter")
            page.wait_for_selector(f"#choices bdi:text-is('{name}')")
        page.click("[data-view=done]")
        page.click("#earlier button")
        page.wait_for_timeout(400)
        page.click("#choices button:has-text('star')")
        page.wait_for_selector("#given option:text-is('<b>star (1)')", state="attached")
        assert label_of(first) == "<b>star" and not faults


def test_kill_9_loses_no_verdict_and_the_command_ends_with_every_label():
    Path("photos").mkdir()
    for at, image in enumerate(IMAGES[:300]):
        Image.fromarray(image).save(f"photos/{at}.png")
    model = ROOT / "tests/stored/format-3/model"
    words = [
        "annotate",
        "photos",
        "--max-error",
        "0.3",
        "--out",
        "pool",
        "--port",
        "0",
        "--model",
        model,
    ]
    given = {}

    def work(until):
        process = subprocess.Popen(
            [sys.executable, "-m", "shaken", *words], stderr=subprocess.PIPE, text=True
        )
        address = next(line for line in process.stderr if "http://" in line).split()[-1]
        process.address = address
        with httpx.Client(base_url=address, trust_env=False, timeout=30) as client:
            assert client.get("/queue").json()["done"] == len(given)
            while not until(queue := client.get("/queue").json()):
                sent = []  # in one request: a verdict after the end has the files written anew
                for each in queue["images"][:4]:
                    label = given[each["image"]] = str(LABELS[int(each["image"][:-4])])
                    sent += [{"image": each["image"], "picture": each["picture"], "label": label}]
                if sent:
                    client.post("/verdicts", json=sent).raise_for_status()
                time.sleep(0.02)
        return process

    killed = work(lambda _: len(given) >= 20)
    os.kill(killed.pid, signal.SIGKILL)
    killed.wait()
    process = work(lambda queue: queue["finished"])
    next(line for line in process.stderr if "All done" in line)
    late = next(row for row in read_rows("pool/labels.csv") if row["image"] == next(iter(given)))
    given[late["image"]] = "none"  # a correction, which Ctrl-C meets while the files are written
    sent = [{"image": late["image"], "picture": late["picture"], "label": "none"}]
    httpx.post(f"{process.address}verdicts", json=sent, trust_env=False).raise_for_status()
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 0
    rows = read_rows("pool/labels.csv")
    assert len(rows) == 300 and all(row["label"] for row in rows)
    assert {row["image"]: row["label"] for row in rows if row["by"] == "person"} == given
