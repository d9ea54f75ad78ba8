"""`PoolExecutor`, on this computer."""

import os
import re
import runpy
import subprocess
import sys
import time
from concurrent.futures import FIRST_COMPLETED, wait
from pathlib import Path

import pytest

from gridmanager.client import Client
from gridmanager.executor import PoolExecutor, TaskLost
from tests.researcher import until

GUIDE = Path(__file__).parents[2] / "docs/guides/tasks.md"
KNAPSACK = Path(__file__).parents[2] / "examples/branch-and-bound/knapsack.py"


@pytest.fixture(scope="module")
def _one_core(module_grid):
    module_grid.configure("local", "max_jobs = 1")
    module_grid("daemon", "start")
    return module_grid


@pytest.fixture
def grid(_one_core, monkeypatch):
    with _one_core.turn():
        monkeypatch.chdir(_one_core.folder)
        yield _one_core


def test_tasks_on_this_computer(grid):
    client = Client(grid.home)
    with PoolExecutor(home=grid.home) as pool:
        assert list(pool.map(lambda n: n * n, range(5))) == [0, 1, 4, 9, 16]
        with pytest.raises(ZeroDivisionError) as raised:
            pool.submit(lambda: 1 / 0).result(60)
        assert "<lambda>" in str(raised.value.__cause__)
        with pytest.raises(TaskLost, match="exit code 3"):
            pool.submit(os._exit, 3).result(60)
        with pytest.raises(TypeError, match="pickle"):
            pool.submit(lambda: (n for n in ())).result(60)

        endless = pool.submit(time.sleep, 3600)
        until(lambda: list(client.jobs(constraint="JobStatus == 2")))
        assert endless.cancel() and wait([endless], timeout=60).done
        until(lambda: not list(client.jobs()))

        # Each result brings more tasks, and the manager dies among them.
        seen, running = [], {pool.submit(int, 1)}
        while running:
            finished, running = wait(running, 90, FIRST_COMPLETED)
            assert finished
            for n in (future.result() for future in finished):
                seen.append(n)
                running |= {pool.submit(int, child) for child in (2 * n, 2 * n + 1) if child < 8}
                if n == 2:
                    grid.kill_manager()
        assert sorted(seen) == [1, 2, 3, 4, 5, 6, 7]
    with pytest.raises(RuntimeError, match="shutdown"):
        pool.submit(int)


def test_branch_and_bound_agrees_with_dynamic_programming(grid):
    items, capacity = runpy.run_path(str(KNAPSACK))["problem"](50)
    best = [0] * (capacity + 1)
    for value, weight in items:
        best[weight:] = [
            max(without, rest + value) for without, rest in zip(best[weight:], best, strict=False)
        ]
    done = subprocess.run(
        [sys.executable, KNAPSACK], env=grid.env, capture_output=True, text=True, timeout=200
    )
    assert done.stdout.startswith(f"The best value is {best[-1]}, found by"), done.stderr
    assert int(done.stdout.split()[-2]) > 1


def test_a_worker_lasts_and_a_task_that_ends_it_fails_alone(grid):
    def load():
        sys.model = os.getpid()
        Path("cache").write_text("loaded")

    def look():
        return sys.model, os.getpid(), sorted(set(os.listdir()) - {".grid-python"}), Path("given").read_text()

    def overeat():
        print("eating", flush=True)
        sys.meal = b"x" * (300 << 20)
        time.sleep(600)

    grid.write("given", "as sent")
    with PoolExecutor(
        ["request_memory=200MB", "transfer_input_files=given"], home=grid.home, initializer=load
    ) as pool:
        first = pool.submit(look).result(60)
        assert first[1:] == (first[0], ["cache", "given"], "as sent")
        pool.submit(lambda: os.makedirs("made/deep") or Path("made/deep/a").write_text("a")).result(60)
        assert grid.read("made/deep/a") == "a" and pool.submit(look).result(60) == first

        spoilers = [(os.abort,), (overeat,), (os.remove, "given"), (Path("given").write_text, "changed")]
        futures = [(pool.submit(*spoiler), pool.submit(look)) for spoiler in spoilers]
        looks = [first, *(after.result(60) for _, after in futures)]
        assert len({each[0] for each in looks}) == 5 and {each[3] for each in looks} == {"as sent"}
    crashed, eaten = futures[0][0], futures[1][0]
    assert "signal 6" in str(crashed.exception())
    assert str(eaten.exception()).endswith("it went over its request_memory of 200MB")
    assert grid.job(eaten.job)["GridState"] == "failed" and grid("logs", eaten.job).stdout == "eating\n"
    assert grid.read("given") == "changed"


def test_a_task_that_raises_has_failed_and_keeps_its_prints_and_files(grid):
    def fail(number):
        print("out", number)
        Path(f"partial.{number}").write_text("so far")
        raise ValueError(f"bad {number}")

    with PoolExecutor(home=grid.home) as pool:
        futures, quiet = [pool.submit(fail, number) for number in range(2)], pool.submit(int)
    for number, future in enumerate(futures):
        ad = grid.job(future.job)
        assert (ad["GridState"], ad["ErrorLine"]) == ("failed", f"ValueError: bad {number}")
        out, errors = (
            grid.client.output(future.job, name, 0)["data"].decode() for name in ("stdout", "stderr")
        )
        assert out == f"out {number}\n" and errors.count("Traceback") == 1 and __file__ in errors
        assert grid.read(f"unfinished/{future.job}/partial.{number}") == "so far"
    assert grid("logs", quiet.job).stdout == ""


def test_an_initializers_error_is_each_tasks(grid):
    with PoolExecutor(home=grid.home, initializer=int, initargs=["x"]) as pool:
        assert [type(pool.submit(int).exception(60)) for _ in range(2)] == [ValueError] * 2


def test_futures_are_arguments_and_map_reads_only_ahead(grid):
    taken = []
    with PoolExecutor(home=grid.home) as pool:
        large, small = pool.submit(bytes, 100_000), pool.submit(int, "7")
        total = pool.submit(lambda data, *, more: len(data) + sum(more), large, more=[small, small])
        assert total.result(60) == 100_014
        doomed = pool.submit(abs, pool.submit(int, "x"))
        assert isinstance(doomed.exception(60), ValueError) and doomed.job is None

        results = pool.map(abs, (taken.append(n) or -n for n in range(30)), buffersize=5)
        assert [next(results), next(results)] == [0, 1] and len(taken) == 7
    assert list(results) == list(range(2, 30)) and large.result() == bytes(100_000)


SCRIPT = """
import sys, time
from pathlib import Path
from gridmanager.executor import PoolExecutor
import factor

class Point:
    names = {"x", "y", "z"}

def work(n, point):
    with open(NOTES, "a") as file:
        print(n, file=file)
    while n >= 3 and not Path(NOTES + ".go").exists():
        time.sleep(0.05)
    return n * factor.FACTOR + OFFSET, bytes(n * 10_000)

with PoolExecutor(name="study") as pool:
    print([(value, len(data)) for value, data in pool.map(work, [0, 1, 1, 2, 3, 4], [Point()] * 6)])
"""


def test_a_named_executor_outlives_its_program(grid, tmp_path):
    notes = tmp_path / "notes"

    def start(factor=10, offset=0, above=""):
        grid.write("factor.py", f"FACTOR = {factor}")
        text = SCRIPT.replace("OFFSET", str(offset)).replace("NOTES", repr(str(notes)))
        command = [sys.executable, "-B", grid.write("study.py", above + text)]
        return subprocess.Popen(command, env=grid.env, stdout=subprocess.PIPE, text=True)

    def run(factor=10, offset=0, above=""):
        """Returns how many tasks have run in all."""
        with start(factor, offset, above) as script:
            assert (
                script.stdout.read() == f"{[(n * factor + offset, n * 10_000) for n in (0, 1, 1, 2, 3, 4)]}\n"
            )
        return len(notes.read_text().split())

    with start() as killed:
        until(lambda: notes.exists() and "3" in notes.read_text() and len(list(grid.client.jobs())) == 2)
        killed.kill()
    grid.kill_manager()
    (tmp_path / "notes.go").touch()
    assert run() == 6
    assert run(above="# Each line has moved.\n") == 6
    assert run(offset=1) == 12
    assert run(factor=20) == 18
    pool = PoolExecutor(home=grid.home, name="study")
    assert [future.result()[0] for future in pool.futures()][:6] == [0, 10, 10, 20, 30, 40]
    pool.forget()
    assert not (grid.home / "tasks/study").exists()


PREPARED = """
import dataclasses, enum, functools, sys, threading
from gridmanager.executor import PoolExecutor

MODEL, TABLES, SCALE = None, {}, 1

class Holder:
    lock = None

class Side(enum.Enum):
    LEFT = 1

@dataclasses.dataclass
class Point:
    side: Side

    def scale(self):
        return SCALE

class Odd(Exception):
    def __init__(self, row, column):
        super().__init__(f"at {row}, {column}")
        self.row, self.lock = row, threading.Lock()

class Worded(Exception):
    def __init__(self, row):
        super().__init__(f"bad row {row}")

def load():
    global MODEL, UNDECLARED
    MODEL, UNDECLARED, TABLES["a"], Holder.lock = 10 * SCALE, 2, 3, threading.Lock()

@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

def use():
    return MODEL, UNDECLARED, TABLES, Holder.lock.locked(), SCALE, fibonacci(50)

def fail(kind, *arguments):
    raise kind(*arguments)

with PoolExecutor(initializer=load, name="prepared") as pool:
    SCALE = 5
    print(pool.submit(use).result())
    odd, worded = pool.submit(fail, Odd, 1, 2).exception(), pool.submit(fail, Worded, 3).exception()
    print(repr(odd), odd.row, repr(worded))
    made = pool.submit(Point, Side.LEFT)
    same = pool.submit(lambda point, _: point == Point(Side.LEFT), made, sys.argv[1]).result()
    SCALE = 6
    print(made.result() == Point(Side.LEFT), same, made.result().scale())
    sys.path.append("later")
    extra = __import__("extra")
    print(pool.submit(extra.answer).result())
"""


def test_tasks_have_the_main_programs_globals_classes_and_later_imports(grid):
    grid.write("later/extra.py", "def answer(): return 42")
    command = [sys.executable, "-B", grid.write("prepared.py", PREPARED)]
    for run in ("first", "with earlier results"):
        done = subprocess.run([*command, run], env=grid.env, capture_output=True, text=True, timeout=200)
        assert done.stdout.splitlines() == [
            "(10, 2, {'a': 3}, False, 5, 12586269025)",
            "Odd('at 1, 2') 1 Worded('bad row 3')",
            "True True 6",
            "42",
        ], done.stderr


@pytest.mark.filterwarnings("ignore:each job gets a copy")
def test_a_result_is_not_reused_once_the_project_is_edited(grid):
    def read():
        Path("copy").write_text(text := Path("data").read_text())
        return text

    def run():
        with PoolExecutor(home=grid.home, name="project", project_dir=".") as pool:
            future = pool.submit(read)
        return future.result(), future.job

    grid.write("data", "one")
    assert run() == run()
    grid.write("data", "second")
    with pytest.warns(UserWarning, match="the project has changed: data[.]"):
        edited = run()
    assert edited[0] == grid.read("copy") == "second" and run() == edited


def test_the_tasks_of_a_killed_program_are_removed(grid):
    code = "import time, gridmanager.executor as e; e.PoolExecutor().submit(time.sleep, 3600).result()"
    with subprocess.Popen([sys.executable, "-c", code], env=grid.env) as program:
        until(lambda: list(grid.client.jobs()))
        program.kill()
    until(lambda: not list(grid.client.jobs()))


def test_an_edited_module_reaches_the_next_task(grid):
    with PoolExecutor(home=grid.home) as pool:
        for number in (1, 22):
            grid.write("settings.py", f"NUMBER = {number}")
            until(
                lambda number=number: pool.submit(lambda: __import__("settings").NUMBER).result(60) == number
            )


def test_the_guides_example(grid):
    (example, *_) = re.findall(r"^```python\n(.*?)^```", GUIDE.read_text(), re.M | re.S)
    done = subprocess.run(
        [sys.executable, grid.write("pi.py", example)], env=grid.env, capture_output=True, text=True
    )
    assert done.stdout.startswith("3.1"), done.stderr
