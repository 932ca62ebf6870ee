"""Whole commands on tables of predictions, beside the time that importing torch and timm takes."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd


def timed(*words):
    """Seconds, and the peak of memory in MB."""
    started = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, *words], **quiet).pid, 0)
    assert status == 0, words
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[50_000, 1_000_000])
    known = pd.read_csv(Path(os.environ["SHAKEN_DATA"], "predictions/imagenet.csv").resolve())
    print("| command | rows | seconds | MB |\n| --- | --- | --- | --- |")
    print("| import torch, timm | | {:.1f} | {:.0f} |".format(*timed("-c", "import torch, timm")))
    for rows in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            for seed, name in enumerate(("known", "new")):
                table = known.sample(rows, replace=True, random_state=seed)
                names = np.char.add(f"{name}/", np.arange(rows).astype(str))
                table.assign(image=names).to_csv(f"{name}.csv", index=False)
            for words in (
                "calibrate known.csv --max-error 0.05 --out gate",
                "triage gate new.csv --out decisions.csv --report report.html",
            ):
                seconds, memory = timed("-m", "shaken", *words.split())
                print(f"| {words.split()[0]} | {rows:,} | {seconds:.1f} | {memory:.0f} |")
            os.chdir("/")


if __name__ == "__main__":
    main()
