"""Plays the scripted expert of `documents` and prints its score per publisher and per layout.

    python benchmarks/documents.py [FOLDER]

FOLDER has a subfolder of PDF and JATS pairs for each publisher. The default is the generated test split.
"""

import argparse
import collections
import contextlib
import pathlib
import statistics
import time

from agent_rl.envs.documents import Documents, score
from agent_rl.envs.documents.scoring import WEIGHTS


def play(task):
    """The metrics of the expert's episode, and the seconds it took."""
    start = time.perf_counter()
    with contextlib.closing(Documents()) as env:
        env.reset(task)
        while not (step := env.step(env.expert())).done:
            pass
    return {**step.metrics, "seconds": time.perf_counter() - start}


def scoring_seconds(task):
    """The time to score an article in which no item matches exactly, which is the slow case."""
    truth = pathlib.Path(task.data["xml"]).read_bytes()
    start = time.process_time()
    score(truth.replace(b" the ", b" then ").replace(b"20", b"21").replace(b"<year>", b"<year>1"), truth)
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?")
    folder = parser.parse_args().folder
    tasks = Documents().read_tasks(folder) if folder else Documents().tasks("test")
    groups = collections.defaultdict(list)
    for task in tasks:
        groups[task.family].append(play(task))
    groups["all"] = [row for rows in groups.values() for row in rows]
    columns = ["score", *(f"f1_{field}" for field in WEIGHTS), "check_passed", "seconds"]
    print("| family | articles |", " | ".join(columns), "|")
    for family, rows in groups.items():
        values = ([row[column] for row in rows if column in row] for column in columns)
        means = (f"{statistics.mean(found):.2f}" if found else "-" for found in values)
        print(f"| {family} | {len(rows)} |", " | ".join(means), "|")
    if folder:
        seconds = [scoring_seconds(task) for task in tasks]
        print(
            f"Scoring takes {statistics.median(seconds):.3f} s of CPU (median), {max(seconds):.3f} s at most."
        )


if __name__ == "__main__":
    main()
