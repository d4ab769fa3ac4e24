"""`polyacc exec`: the program behaves as under `python`, and the reports say what it did."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from polyacc import cli
from tests.support.paths import ROOT, SAMPLES

WITHOUT_NUMBA = "polyacc: the program's main process did not import numba.\n"


class Replaced(BaseException):
    """The command would have become the new interpreter."""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    def replace(_, command):
        raise Replaced(command)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "execv", replace)
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if not k.startswith("POLYACC_")})
    os.environ |= {"PYTHONPATH": str(ROOT), "COLUMNS": "80"}


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(dedent(text))


def run(command):
    return subprocess.run(command, input="typed\n", env=os.environ, capture_output=True, text=True, timeout=250)


def execute(*words):
    with pytest.raises(Replaced) as replaced:
        cli.main(["exec", *words])
    return run(replaced.value.args[0])


SURROUNDINGS = """
    import sys, __main__
    print(sys.argv, sys.path[:2], __name__, __file__, __package__, __spec__ and __spec__.name, sorted(globals()))
    print(vars(__main__) is globals(), type(__loader__), type(__builtins__), input(), "numpy" in sys.modules)
"""
LATE = """
    import atexit, threading, time
    atexit.register(print, "handler")
    threading.Thread(target=lambda: (time.sleep(0.1), print("thread"))).start()
    print("main")
"""
PROGRAMS = {
    "surroundings": SURROUNDINGS,
    "raises": LATE + "    try: 1 / 0\n    except Exception as error: raise KeyError('x') from error",
    "hook": "import sys; sys.excepthook = lambda kind, _, entry: print(kind, entry.tb_frame.f_code.co_name); {}[0]",
    "syntax": "def f(:",
    "number": LATE + "    raise SystemExit(3)",
    "message": "import sys; sys.exit('no good')",
    "interrupt": LATE + "    import signal; signal.raise_signal(signal.SIGINT)",
    "fork": "import os, sys\nif os.fork(): print(os.wait()[1])\nelse: sys.exit(2)",
}


def assert_as_under_python(*command):
    ours, theirs = execute("--verify", *command), run([sys.executable, *command])
    assert ours.stderr.count(WITHOUT_NUMBA) == 1
    assert (ours.returncode, ours.stdout) == (theirs.returncode, theirs.stdout)
    assert ours.stderr.replace(WITHOUT_NUMBA, "") == theirs.stderr


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_script_runs_as_under_python(name):
    write("sub/script.py", PROGRAMS[name])
    assert_as_under_python("sub/script.py", "--target", "-h", "", "a b")


@pytest.mark.parametrize("command", ["-m tool.run --only 1", "-mtool", "tool x", "-m absent"])
def test_so_do_modules_and_folders(command):
    for name in ("run", "__main__"):
        write(f"tool/{name}.py", SURROUNDINGS + "    raise OSError")
    assert_as_under_python(*command.split())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--verify", "give a script, or -m and a module"),
        ("scirpt.py", "there is no file scirpt.py"),
        ("python script.py", "Give only what follows it"),
        ("--report out.txt script.py", "must end in .json or .html"),
        ("--report absent/out.html script.py", "there is no folder absent"),
        ("--target gpu script.py", "did you mean 'cuda'?"),
        ("--only script.py script.py", "is not the name of a module"),
        ("--verfy script.py", "did you mean --verify?"),
    ],
)
def test_a_wrong_request_is_refused_before_the_program_runs(line, message, capsys):
    write("script.py", "")
    assert cli.main(["exec", *line.split()]) == 2
    assert message in capsys.readouterr().err


def test_workers_have_the_decorators_and_print_no_table():
    script = """
        import os
        os.environ["NUMBA_NUM_THREADS"] = "1"
        import multiprocessing
        import numba

        @numba.njit
        def square(x):
            return x * x

        def work(x):
            return square.py_func(x), type(square).__module__, numba.np.ufunc.parallel.NUM_THREADS

        if __name__ == "__main__":
            for method in ("fork", "spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(*pool.apply(work, [3]), pool.apply(square, [4]) if method == "fork" else 16)
    """
    write("script.py", script)
    done = execute("script.py")
    assert (done.returncode, done.stdout) == (0, "9 polyacc.jit.dispatcher 1 16\n" * 3), done.stderr
    assert done.stderr.count("polyacc:") == 1 and "Calls in worker processes are not counted." in done.stderr


SOLVER = """
    import itertools, os
    import numba, numpy as np
    import tests.support.haste
    from numba.extending import intrinsic

    @numba.njit
    def step(a, log):
        for i in range(len(a)):  # <b>&amp;
            a[i] += 1
        for i in range(1, len(log)):
            log[i] = np.sin(log[i - 1]) + a[0]
        print("stepped")

    numbers = itertools.count()

    @intrinsic
    def compilation(_):
        return numba.int64(), lambda context, *_: context.get_constant(numba.int64, next(numbers))

    @numba.njit
    def fickle(a):
        k = compilation()
        for i in range(len(a)):
            a[i] = k

    @numba.vectorize(["f8(f8)"])
    def twice(x):
        return 2 * x

    for _ in range(3):
        step(np.zeros(1000), np.zeros(1000))
    fickle(np.zeros(9, int))
    twice.outer, twice([1.0])
    os.chdir("/")
"""


def fields(value):
    if isinstance(value, dict):
        return {*value, *fields([*value.values()])}
    return set().union(*map(fields, value)) if isinstance(value, list) else set()


def test_the_reports_have_each_function_and_a_difference_fails_the_run():
    page = "import atexit, pathlib, sys\nsummary = sys.modules['polyacc.dropin.session'].Summary\n"
    page += "from polyacc.dropin.page import page\nusual = summary.as_json\n"
    page += f"keep = pathlib.Path({os.path.abspath('out.html')!r}).write_text\n"
    page += "sys.modules['polyacc.dropin.session'].REPORTS['.json'] = lambda it: keep(page(it)) and usual(it)\n"
    write("so<i>ver.py", dedent(SOLVER) + page)  # one run gives both reports
    done = execute("--target=emulate", "--verify", "--skip", "absent", "--report", "out.json", "so<i>ver.py")
    assert (done.returncode, done.stdout) == (1, "stepped\n" * 3), done.stderr

    report = json.loads(Path("out.json").read_text())
    assert (report["format"], report["version"], report["status"]) == ("polyacc report", 1, 0)
    assert fields(report) >= fields(json.loads((SAMPLES / "report-1.json").read_text())) - {"cpu"}
    functions = {each["name"]: each for each in report["functions"]}
    assert {name: each["calls"] for name, each in functions.items()} == {"step": 3, "fickle": 1, "twice": 1}
    step = functions["step"]
    assert step["places"].keys() == {"emulate", "numba"} and step["compile_seconds"] > 0
    assert sum(each["seconds"] + each["compile_seconds"] for each in functions.values()) < report["seconds"]
    assert (step["bytes_to_device"], step["bytes_to_host"]) == (3 * 8000, 3 * 8000)
    assert "`log`" in step["obstacles"][0]["message"] and step["obstacles"][0]["remedy"]
    assert [each["status"] for name in ("step", "fickle") for each in functions[name]["verification"]] == [
        "agrees",
        "differs",
    ]

    assert max(map(len, done.stderr.splitlines())) <= 80
    table = " ".join(done.stderr.split())
    assert "so<i>ver.step 3 " in table and "so<i>ver.py:11: the loop over `i`" in table and "48.0 kB" in table
    assert re.search(r"DIFFERS from numba: a\[0] is \d, expected \d \(9 of 9 elements differ\)", table)
    assert "No module `absent`" in table

    html = Path("out.html").read_text()
    assert "# &lt;b&gt;&amp;amp;" in html and "<b>" not in html and "so<i>" not in html
    assert "<code>log</code>" in html and "<script" not in html and "http" not in html
