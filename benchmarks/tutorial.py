"""The kernel's time after each part of the tutorial in docs/schedules.md, and with the automatic schedule."""

import argparse
import contextlib
import io
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import polyacc

TUTORIAL = Path(__file__).resolve().parents[1] / "docs" / "schedules.md"
SCHEDULES = ("naive", "registers", "shared", "unrolled")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2048)
    size = parser.parse_args().size
    tutorial = TUTORIAL.read_text().partition("\n## Reference")[0]
    names: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        for code in re.findall(r"```python\n(.*?)```", tutorial, re.DOTALL):
            exec(code, names)
            names["check"] = lambda schedule: None
    automatic = polyacc.jit(names["matmul"].py_func, target="cuda")
    arrays = [np.ones((size, size), np.float32) for _ in range(3)]
    functions = {name: automatic.with_schedule(names[name]) for name in SCHEDULES} | {"automatic": automatic}
    print(polyacc.device_name())
    for name, function in functions.items():
        function(*arrays)
        with polyacc.profile() as profile:
            function(*arrays)
        print(f"{name:10} {profile.kernel_seconds * 1e6:8.0f} µs")


if __name__ == "__main__":
    main()
