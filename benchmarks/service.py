"""`serve` with 1 and 32 clients: what a request adds, its memory, and its log after kill -9."""

import argparse
import asyncio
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
from functools import partial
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


def send(port, uploads, after_a_second=lambda: None, clients=CLIENTS):
    async def all_clients():
        asyncio.get_running_loop().call_later(1, after_a_second)
        await asyncio.gather(*(client(port, shared, answers) for _ in range(clients)))

    shared, answers = iter(uploads), []
    asyncio.run(all_clients())
    return answers


def milliseconds_each(job, uploads):
    started = time.perf_counter()
    job(uploads)
    return 1000 * (time.perf_counter() - started) / len(uploads)


def measure(given, service, port, log):
    uploads = [path.read_bytes() for path in sorted(given.images.iterdir())][: given.limit]
    gate = shaken.load(given.gate)
    for clients in (1, CLIENTS):
        # Those who wait share a batch, so the gate alone gets as many images at once.
        def called(some, step=clients):
            return [gate(some[at : at + step]) for at in range(0, len(some), step)]

        ways = called, partial(send, port, clients=clients)
        times = [
            [milliseconds_each(way, uploads) for way in ways] for _ in range(1 + given.repeats)
        ][1:]  # the first only warms both up
        own, served = map(statistics.median, zip(*times, strict=True))
        added = sorted(other - one for one, other in times)
        print(
            f"{clients} clients, ms an image: the gate {own:.2f}, served {served:.2f}; a request "
            f"adds {statistics.median(added):.2f} ({added[0]:.2f} to {added[-1]:.2f})",
            flush=True,
        )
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
    parser.add_argument("--limit", type=int, default=256, help="of the images")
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
