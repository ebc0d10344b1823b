"""How much memory do a million tasks take as they load from Parquet? python -m benchmarks.tasks"""

import multiprocessing
import pathlib
import resource
import tempfile
import time

import pyarrow
import pyarrow.parquet

from agent_rl.data.tasks import load_tasks

COUNT = 1_000_000


def row(index: int) -> dict:
    """It has the fields of verl's data sets."""
    first, second = divmod(index, 1000)
    return {
        "data_source": "sums",
        "prompt": [{"role": "user", "content": f"What is {first} + {second}? Reply with the number only."}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": str(first + second)},
        "extra_info": {"split": "train", "index": index},
    }


def write(path: pathlib.Path) -> None:
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row(index) for index in range(COUNT)]), path)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "tasks.parquet")
        writer = multiprocessing.get_context("spawn").Process(target=write, args=[path])
        writer.start()  # Its memory must not count.
        writer.join()
        start = time.process_time()
        tasks = load_tasks(path, "train", object)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{len(tasks):,} tasks in {time.process_time() - start:.0f} s of CPU, with a peak of {peak:.2f} GB")


if __name__ == "__main__":
    main()
