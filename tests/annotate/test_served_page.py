"""`annotate`'s server, over a real socket on loopback and in a browser."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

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
from shaken._review.queue import ClassChange, ReviewQueue, SentLabel, Tab
from shaken._review.server import serving, token_for

pytestmark = pytest.mark.usefixtures("cli")

IMAGES, LABELS = shapes(600, 7)
TOKEN = "sixteen-letters-or-more"


@contextmanager
def planning():
    """From the ledger in this folder, as after a restart."""
    with open_to_write(Path("ledger.sqlite"), POOL_TABLES) as ledger:
        for name in [] if ledger.names else sorted(set(LABELS)):
            ledger.add_class(name)
        made = PoolPlanner(PoolState(Pool(open_images(IMAGES)), ledger, 0.1), 0)
        made.read(progress=False)
        yield made


@pytest.fixture
def planner():
    with planning() as made:
        yield made


def queue_of(planner):
    return ReviewQueue(PoolReview(planner, "shapes", Path()))


@pytest.fixture
def address(planner):
    with serving(queue_of(planner).routes(), "127.0.0.1", 0) as found:
        yield found


def with_a_model(planner, margin=9.0):
    """It is always right, and the least sure of the last images."""
    with planner.ledger.lock:
        rows = np.flatnonzero(planner.state.is_open)[::-1]
        answers = np.array([[planner.ledger.find(label, True)] for label in LABELS[rows]])
        keys = list(map(planner.pool.key, rows))
        made = Round(1, "", 1000, planner.state.entries, [1, 2, 3, 4], keys)
        planner.adopt(Ranking(made, answers, margin + np.arange(len(rows)) / 1e4), rows)


def answer(queue, questions, label=None, **more):
    sent = [SentLabel(q.image, q.picture, label or LABELS[int(q.image)], **more) for q in questions]
    return queue.record(sent)


def label_of(planner, image):
    return planner.ledger.name_of(planner.state.labels[int(image)])


@pytest.fixture
def tabs(browser):
    """Opens a page for each reviewer. An error in its script fails the test."""
    faults = []

    def opened(address, **options):
        page = contexts.enter_context(browser.new_context(**options)).new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.clock.install()
        page.goto(address)
        page.wait_for_selector("#stage:not(:empty)")
        return page

    with ExitStack() as contexts:
        yield opened
    assert not faults


def look(page, seconds=1.5):
    """Takes as long over the pictures as a person does, by the page's clock."""
    page.wait_for_function(
        "() => [...document.images].every((each) => each.complete || each.loading == 'lazy')"
    )
    page.clock.fast_forward(int(1000 * seconds))
    return page.text_content("#name")


def press(page, *keys):
    """Returns the picture that was in view, once the page has its server's answer."""
    name = look(page)
    with page.expect_response("**/verdicts"):
        for key in keys:
            page.keyboard.press(key)
    page.wait_for_selector("#review[aria-busy=false]")
    return name


def poll(page, seconds=2.5):
    with page.expect_response("**/queue*") as answered:
        page.clock.fast_forward(int(1000 * seconds))
    answered.value.finished()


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
        serving(queue_of(planner).routes(), "127.0.0.1", 0) as address,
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
        serving(queue_of(planner).routes(), "127.0.0.1", 0) as address,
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
    queue = queue_of(planner)
    with_a_model(planner)
    first, second = queue.of(Tab("one")).images, queue.of(Tab("two")).images
    assert first and second and not {q.image for q in first} & {q.image for q in second}
    for _ in range(8):
        answer(queue, queue.of(Tab("two")).images)
    assert not planner.is_finished and not queue.of(Tab("two")).by_model
    answer(queue, first)
    assert planner.is_finished and not any(q.grid or q.asked for q in first + second)
    assert not queue.change_class(ClassChange("spot", "dot"))
    assert "for good" in queue.change_class(ClassChange("bar", "ring"))
    assert not queue.change_class(ClassChange("bar", "ring", confirmed=True))
    assert planner.is_finished and set(planner.ledger.names.values()) == {"bar", "cross", "spot"}
    queue.record(
        [SentLabel(q.image, q.picture, "none", replaces=LABELS[int(q.image)]) for q in first]
    )
    assert not planner.is_finished
    answer(queue, first, replaces="none")
    assert "labels.csv is set aside" in queue.change_class(ClassChange("star"))
    assert planner.is_finished
    queue.change_class(ClassChange("star", confirmed=True))  # the checks were judged without it
    assert not planner.is_finished and queue.of(Tab("one")).images
    with_a_model(planner)
    assert planner.state.attempt.number == 2
    assert "into “none” for good" in queue.change_class(ClassChange("None", "star"))
    queue.change_class(ClassChange("None", "star", confirmed=True))
    assert planner.ledger.find("star", formerly=True) == planner.ledger.find("none") == 0


def test_a_write_is_refused_unless_it_names_the_label_that_it_replaces(planner):
    queue = queue_of(planner)
    one, other = queue.of(Tab()).images[:2]
    assert answer(queue, [one], "dot", judged="grid")[0].label is None
    late, fresh = answer(queue, [one, other], "bar")
    assert late is None and fresh and label_of(planner, one.image) == "dot"
    assert queue.record([SentLabel(one.image, one.picture, None, replaces="bar")]) == [None]
    (before,) = answer(queue, [one], "ring", replaces="dot")
    assert (before.label, before.judged, label_of(planner, one.image)) == ("dot", "grid", "ring")

    planner.state.record([599], [planner.ledger.find("dot")], ["imported"])
    key = planner.pool.key(599)
    (before,) = queue.record([SentLabel(*key, "bar", replaces="dot")])
    queue.record([SentLabel(*key, before.label, replaces="bar")])
    assert label_of(planner, 599) == "dot" and planner.state.reviews[599] < -1


def test_the_last_pictures_are_shared_and_the_end_is_told_as_it_is(planner):
    queue = queue_of(planner)
    assert queue.of(Tab("one")).left_in_words == "at most 600 left"
    held = queue.of(Tab("one")).images
    others = np.setdiff1d(range(600), [int(q.image) for q in held]).tolist()
    planner.state.record(others, [1] * len(others))
    queue.of(Tab("one", held[-1].image))
    shared, kept = queue.of(Tab("two")).images, queue.of(Tab("one", held[-1].image)).images
    assert len(shared) == len(kept) == len(held) // 2 and kept[0] == held[-1]
    assert {q.image for q in shared + kept} == {q.image for q in held}
    answer(queue, held[1:])
    queue.record([SentLabel(held[0].image, held[0].picture, "")])
    assert not queue.of(Tab()).finished and "All done" not in queue.of(Tab()).situation
    planner.written = planner.state.version
    assert queue.of(Tab()).finished and "without a label: 1." in queue.of(Tab()).situation


def test_a_small_pool_and_a_training_are_announced(planner):
    queue = queue_of(planner)
    assert queue.of(Tab()).badge.words == "First sample"
    planner.state.limit = 0.01
    assert "few images for a limit of 1.0%" in queue.of(Tab()).situation
    planner.begin_training()
    assert "Pause" in queue.of(Tab()).situation


def test_two_reviewers_across_a_training_a_restart_and_a_break(tabs):
    with planning() as planner, serving(queue_of(planner).routes(), "127.0.0.1", 0) as address:
        ann, bob = tabs(address), tabs(address)
        first = press(ann, "1")
        poll(ann), poll(bob)
        in_view = look(ann), look(bob)
        with_a_model(planner)
        poll(ann), poll(bob)
        assert (look(ann), look(bob)) == in_view and len({first, *in_view}) == 3
        press(ann, "2"), press(bob, "2")
        poll(ann), poll(bob)
        checks = look(ann), look(bob)
        assert len(set(checks)) == 2 and ann.text_content("#stage") == "Checking"
    ann.clock.fast_forward(2500)
    ann.wait_for_selector("#notice:has-text('t answer')")

    port = int(address.split(":")[2].strip("/"))
    with planning() as planner, serving(queue_of(planner).routes(), "127.0.0.1", port):
        poll(bob), poll(ann), poll(bob)
        assert (look(ann), look(bob)) == checks
        # Ann takes a break, and her tab hears nothing of it when Bob gets her picture.
        poll(ann, 100)
        ann.route("**/queue*", lambda route: None)
        while press(bob, "3") != checks[0]:
            assert planner.state.entries < 40
        press(ann, "4")
        assert "their label stands" in ann.text_content("#notice")
        ann.wait_for_timeout(50)
        ann.clock.fast_forward(4000)
        assert "Waiting for the server" in ann.text_content("#notice")
        ann.unroute("**/queue*")
        ann.reload()
        ann.wait_for_selector("#stage:not(:empty)")
        press(ann, "Backspace")
        assert look(ann) == in_view[0] and label_of(planner, in_view[0]) == ""
        assert (label_of(planner, checks[0]), label_of(planner, first)) == ("dot", "bar")


def test_a_check_is_blind_and_the_models_labels_can_be_corrected(tabs, planner, address):
    with_a_model(planner)
    page, queue = tabs(address), queue_of(planner)
    for _ in range(3):
        assert page.locator("#choices bdi").all_text_contents() == ["bar", "cross", "dot", "ring"]
        look(page)
        page.keyboard.press("Enter")
        assert press(page, *LABELS[int(look(page))], "Enter")
    assert planner.state.entries == 3 and not planner.state.wrong[planner.state.usable].any()
    while not planner.is_finished:
        answer(queue, queue.of(Tab()).images[:1])
    poll(page)
    page.click("#see-model")
    page.wait_for_selector("#earlier button")
    bars = np.flatnonzero(planner.state.is_open & (LABELS == "bar"))
    entries = planner.state.entries
    for key in "13":  # the first only agrees
        assert page.get_attribute("#earlier button >> nth=0", "title") == str(bars.max())
        page.click("#earlier button >> nth=0")
        look(page)
        page.keyboard.press(key)
        page.wait_for_selector("#earlier button")
    page.wait_for_selector(f"#given option:text-is('bar ({len(bars) - 1})')", state="attached")
    assert planner.is_finished and planner.state.entries == entries + 1
    assert label_of(planner, bars.max()) == "dot"


def test_typing_and_double_clicks_change_nothing_by_accident(tabs, planner, address):
    page = tabs(address)
    first, second, third = press(page, "1"), press(page, *"rin", "Enter"), press(page, "0")
    look(page)
    page.dblclick("#undo")
    page.wait_for_selector(f"#name:text-is('{third}')")
    page.click("[data-view=done]")
    page.wait_for_selector("#earlier button")
    for key in (*"rign", "Backspace", "Backspace", *"ng", "Enter"):
        look(page)
        page.keyboard.press(key)
    page.wait_for_selector(f"#earlier [title='{second}']")
    assert [label_of(planner, each) for each in (first, second, third)] == ["bar", "ring", ""]

    for old, name in (("A new class", "<b>star"), ("bar", "none")):
        page.click("#edit-classes")
        page.select_option("#old-name", label=old)
        page.fill("#new-name", name)
        page.press("#new-name", "Enter")
        page.wait_for_selector("#classes:not([open]), #go-ahead:visible", state="attached")
    assert label_of(planner, first) == "bar" and "for good" in page.text_content("#class-warning")
    page.click("#go-ahead")
    page.wait_for_selector("#given option:text-is('none (1)')", state="attached")
    page.click("#earlier button")
    press(page, *"star", "Enter")
    assert label_of(planner, second) == "<b>star"
    press(page, "Backspace")
    assert label_of(planner, second) == "ring"


@pytest.mark.parametrize("size", [(390, 700), (740, 340)])
def test_a_small_screen_shows_all_and_a_sheet_comes_back(tabs, planner, address, size):
    planner.state.limit = 0.005  # which brings a long warning, and many pictures at a time
    planner.state.record(list(range(300)), list(map(planner.ledger.find, LABELS[:300])))
    with_a_model(planner, margin=2.0)
    page = tabs(address, viewport={"width": size[0], "height": size[1]})
    page.wait_for_selector("#sheet button")
    assert "label everything" in page.text_content("#status")
    assert page.locator("#status").evaluate("(text) => text.scrollHeight <= text.clientHeight")
    assert min(page.locator("#sheet img").first.bounding_box()[s] for s in ("width", "height")) > 80
    cells = page.locator("#sheet button")
    names = [each.get_attribute("title") for each in cells.all()]
    cells.nth(1).click()
    answer(
        queue_of(planner),
        [SimpleNamespace(image=names[0], picture=planner.pool.key(int(names[0]))[1])],
    )
    poll(page)
    page.wait_for_selector(f"#confirm:has-text('{len(names) - 2} of {len(names) - 1}')")
    press(page, "Enter")
    page.click("[data-view=single]")
    for part in ("#picture", "#choices button >> nth=3", "#skip", "#undo"):
        box = page.locator(part).bounding_box()
        assert box["x"] + box["width"] <= size[0] and 0 <= box["y"] <= size[1] - box["height"]
    page.reload()
    page.wait_for_selector("#stage:not(:empty)")
    press(page, "Backspace")
    poll(page)
    assert [each.get_attribute("title") for each in cells.all()] == names
    assert page.text_content("#confirm span") == f"Confirm {len(names) - 2} of {len(names) - 1}"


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
    sent = [{key: late[key] for key in ("image", "picture")}]
    sent[0] |= {"label": "none", "replaces": late["label"]}
    assert "true number" in httpx.get(f"{process.address}report", trust_env=False).text
    httpx.post(f"{process.address}verdicts", json=sent, trust_env=False).raise_for_status()
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 0
    rows = read_rows("pool/labels.csv")
    assert len(rows) == 300 and all(row["label"] for row in rows)
    assert {row["image"]: row["label"] for row in rows if row["by"] == "person"} == given
