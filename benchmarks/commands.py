"""Whole commands, over the time of a plain script on the same photographs. Run nothing else."""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from PIL import Image

PLAIN = Path(__file__).resolve().with_name("plain.py")
MODEL = "timm:resnet18.a1_in1k"
CALIBRATE = f"calibrate {MODEL} labelled --max-error 0.1 --answer best"
GATES = {"fp32": CALIBRATE, "int8": f"{CALIBRATE} --dtype int8"}
# A row's command, and the folder that the script gets.
ROWS = {
    "triage-int8": ("triage int8 many --out out/decisions.csv", "many"),
    "triage-queue": ("triage fp32 many --out out/decisions.csv --report out/queue.html", "many"),
    "triage-8": ("triage fp32 few --out out/decisions.csv", "few"),
    "triage-8-int8": ("triage int8 few --out out/decisions.csv", "few"),
    "predict-8": (f"predict {MODEL} few --out out/scores.csv", "few"),
    "predict": (f"predict {MODEL} many --out out/scores.csv", "many"),
    "calibrate": (f"{CALIBRATE} --out out/gate", "labelled"),
    "suspects": (f"suspects {MODEL} labelled --out out/suspects.csv", "labelled"),
    "recalibrate": ("recalibrate fp32 --max-error 0.15 --out out/gate", "few"),
}


def lay_out(photographs):
    """The 500 photographs with their labels, two crops of each as new ones, and 8 of those."""
    shutil.copytree(photographs, "labelled")
    Path("many").mkdir()
    Path("few").mkdir()
    for at, path in enumerate(sorted(photographs.glob("*/*"))):
        picture = Image.open(path).convert("RGB")
        width, height = picture.size
        picture.crop((0, 0, width - 16, height - 16)).save(f"many/{at:03}a.jpg", quality=90)
        picture.crop((16, 16, width, height)).save(f"many/{at:03}b.jpg", quality=90)
    for path in sorted(Path("many").iterdir())[::125]:
        shutil.copy(path, "few")


def seconds(*words):
    shutil.rmtree("out", ignore_errors=True)
    Path("out").mkdir()
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=", ".join(ROWS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--data", type=Path, default=os.environ.get("SHAKEN_DATA", "data"))
    parser.add_argument("--work", type=Path, default=Path("runs/commands"), help="keeps the gates")
    given = parser.parse_args()
    photographs, rows = given.data.resolve() / "imagenet-500", {n: ROWS[n] for n in given.rows}
    given.work.mkdir(parents=True, exist_ok=True)
    os.chdir(given.work)
    if not Path("labelled").exists():
        lay_out(photographs)
    for gate, command in GATES.items():
        if any(gate in words.split() for words, _ in rows.values()) and not Path(gate).exists():
            seconds("-m", "shaken", *command.split(), "--out", gate)
    os.environ["HF_HUB_OFFLINE"] = "1"  # or the network would be timed too
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or the compiler

    # A machine's speed drifts, so each repeat times the script anew.
    times = {name: [] for name in rows}
    for _ in range(given.repeats):
        plain = {}
        for name, (words, folder) in rows.items():
            plain[folder] = plain.get(folder) or seconds(PLAIN, folder)
            times[name].append((seconds("-m", "shaken", *words.split()), plain[folder]))
            print(name, "{:.2f} s against {:.2f}".format(*times[name][-1]), file=sys.stderr)
    print("| row | seconds | the script's | ratio | range |\n| --- | --- | --- | --- | --- |")
    for name, pairs in times.items():
        ours, theirs = map(median, zip(*pairs, strict=True))
        ratios = sorted(one / other for one, other in pairs)
        print(
            f"| {name} | {ours:.1f} | {theirs:.1f} | {median(ratios):.2f} "
            f"| {ratios[0]:.2f} to {ratios[-1]:.2f} |"
        )


if __name__ == "__main__":
    main()
