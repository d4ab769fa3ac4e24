"""Run the commands for the stages in this process, in the current folder."""

import inspect
import shlex
import warnings
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np

import polyacc
from polyacc.cli import main


def _outcome(line):
    with redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as err:
        return main(shlex.split(line)), out.getvalue(), err.getvalue()


def command(line):
    """What it prints. It has to succeed without a remark."""
    status, out, err = _outcome(line)
    assert (status, err) == (0, ""), err
    return out


def refusal(line):
    """Its message. It has to be short, and to leave no new file."""
    before = set(Path().iterdir())
    status, out, err = _outcome(line)
    assert status and not out and 0 < len(err) < 600 and "bug" not in err, err
    assert set(Path().iterdir()) == before
    return err


def reference(function):
    return shlex.quote(f"{inspect.getsourcefile(function)}:{function.__name__}")


def save_arguments(function, *args, **kwargs):
    arrays = {}
    for name, value in inspect.signature(function).bind(*args, **kwargs).arguments.items():
        arrays |= {f"{name}[{k}]": item for k, item in enumerate(value)} if isinstance(value, tuple) else {name: value}
    np.savez("in.npz", **arrays)


def build(function, *args, flags="", **kwargs):
    """Leaves in.npz, f.scop, f.plan and f.bin."""
    save_arguments(function, *args, **kwargs)
    command(f"extract {reference(function)} --inputs in.npz -o f.scop {flags}")
    command("opt f.scop -o f.plan")
    command("translate f.plan -o f.bin")


def edit(source, old, new, target):
    text = Path(source).read_text(encoding="utf-8")
    assert old in text
    Path(target).write_text(text.replace(old, new, 1), encoding="utf-8")
    return text[: text.index(old)].count("\n") + 1


@contextmanager
def offloading():
    """A binary that runs no kernels warns."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", polyacc.OffloadWarning)
        yield
