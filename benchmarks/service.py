"""`serve` under 32 clients: its speed against `triage`, its memory, and its log after kill -9."""

import argparse
import asyncio
import http.client
import itertools
import json
import re
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import closing, suppress
from pathlib import Path

import psutil

import shaken

CLIENTS = 32


async def client(port, uploads, answers):
    """Bare HTTP, so that the clients leave the cores to the service."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with closing(writer), suppress(ConnectionError, asyncio.IncompleteReadError):
        for upload in uploads:
            head = f"POST /decide HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(upload)}"
            writer.write(head.encode() + b"\r\n\r\n" + upload)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
            answers.append(json.loads(body)["id"])


def send(port, uploads, after_a_second=lambda: None):
    async def all_clients():
        asyncio.get_running_loop().call_later(1, after_a_second)
        await asyncio.gather(*(client(port, shared, answers) for _ in range(CLIENTS)))

    shared, answers = iter(uploads), []
    asyncio.run(all_clients())
    return answers


def images_a_second(count, job):
    started = time.perf_counter()
    job()
    return count / (time.perf_counter() - started)


def milliseconds(port, path, bodies):
    """The median, for one client on a connection that is kept alive."""
    times = []
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        for body in bodies:
            started = time.perf_counter()
            connection.request("GET" if body is None else "POST", path, body)
            connection.getresponse().read()
            times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def measure(given, service, port, log):
    uploads = [path.read_bytes() for path in sorted(given.images.iterdir())]
    for path, bodies in (("/health", [None] * 200), ("/decide", uploads[:200])):
        print(f"{path} takes {milliseconds(port, path, bodies):.1f} ms", flush=True)
    gate, ratios = shaken.load(given.gate), []
    for _ in range(1 + given.repeats):  # the first only warms both up
        plain = images_a_second(
            len(uploads), lambda: shaken.triage(gate, given.images, progress=False)
        )
        served = images_a_second(len(uploads), lambda: send(port, uploads))
        ratios.append(served / plain)
        print(f"triage {plain:.0f} and serve {served:.0f} images a second", flush=True)
    print(f"median ratio {statistics.median(ratios[1:]):.2f}")
    stream = itertools.cycle(uploads)
    for tenth in range(1, 11 * bool(given.requests)):
        send(port, itertools.islice(stream, given.requests // 10))
        memory = psutil.Process(service.pid).memory_info().rss / 2**20
        print(f"{memory:.0f} MiB after {tenth * given.requests // 10:,} requests", flush=True)
    answered = send(port, stream, service.kill)
    with closing(sqlite3.connect(log / "ledger.sqlite")) as database:
        logged = {number for (number,) in database.execute("SELECT id FROM decisions")}
    print(f"after kill -9, {len(set(answered) - logged)} of {len(answered)} answers are missing")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gate")
    parser.add_argument("images", type=Path, help="a flat folder of image files")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--requests", type=int, default=0, help="over which memory is watched")
    given = parser.parse_args()
    shaken.tune_allocator()  # as the command does
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as log:
        command = [sys.executable, "-m", "shaken", "serve", given.gate, "--log", log, "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as service:
            try:
                address = next(line for line in service.stderr if "http://" in line)
                measure(given, service, int(re.search(r":(\d+)/", address)[1]), Path(log))
            finally:
                service.kill()


if __name__ == "__main__":
    main()
