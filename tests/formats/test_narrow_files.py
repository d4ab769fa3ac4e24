"""Floats of 16 and 8 bits in the stages' files, in dumps and in `.npz` files."""

from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

import polyacc
from polyacc.formats import npz
from tests.support.narrow import assert_equal, cast, narrow
from tests.support.paths import SAMPLES
from tests.support.stage_commands import command, offloading, reference, refusal


def mix(a, b, out, weight):
    for i in range(len(out)):
        out[i] = weight * a[i] + b[i]


@pytest.fixture
def call(tmp_path, monkeypatch):
    """The arguments, and what `out` should become."""
    monkeypatch.chdir(tmp_path)
    a, b, weight = narrow(np.float16, 300), narrow(float8_e5m2, 300, seed=1), np.float16(0.3)
    wanted = cast(np.float32(weight) * cast(a, np.float32) + cast(b, np.float32), bfloat16)
    return {"a": a, "b": b, "out": np.zeros(300, bfloat16), "weight": weight}, wanted


def test_the_samples_of_scop_4_and_plan_6(call):
    """They come from `mix`."""
    arguments, wanted = call
    command(f"opt {SAMPLES / 'mix-4.scop'} --device {SAMPLES / 'device-1.json'} -o new.plan")
    assert "out: bfloat16[::1]" in Path("new.plan").read_text()
    command(f"translate {SAMPLES / 'mix-6.plan'} -o new.bin")
    function = polyacc.load("new.bin", target="emulate")
    with offloading():
        function(**arguments)
    assert_equal(arguments["out"], wanted)
    with pytest.raises(TypeError, match=r"`out` is an array of float16 .* takes an array of bfloat16"):
        function(**arguments | {"out": arguments["a"]})


def test_a_dump_runs_again(call, monkeypatch):
    arguments, wanted = call
    monkeypatch.setenv("POLYACC_DUMP", ".")
    polyacc.jit(mix, target="emulate")(**arguments)
    monkeypatch.delenv("POLYACC_DUMP")
    (stem,) = (path.stem for path in Path().glob("mix*.bin"))
    command(f"run {stem}.bin --inputs {stem}.npz --outputs out.npz --target emulate")
    assert_equal(npz.read_values("out.npz")["out"], wanted)
    assert_equal(np.load("out.npz")["out"].view(bfloat16), wanted)
    signature = "float16[::1],float8_e5m2[::1],bfloat16[::1],float32"
    assert command(f"extract {reference(mix)} --signature {signature}") == Path(f"{stem}.scop").read_text()


def test_what_numpy_saves_is_read_if_it_tells_the_type(call):
    _, values = call
    np.savez("in.npz", a=values)
    assert_equal(npz.read_values("in.npz")["a"], values)
    for dtype in (float8_e4m3fn, float8_e5m2):
        np.savez("in.npz", a=(a := cast(values, dtype)))
        assert "`a` has lost its type" in refusal(f"extract {reference(mix)} --inputs in.npz")
        np.savez("in.npz", a=a.view([(a.dtype.name, "V1")]))
        assert_equal(npz.read_values("in.npz")["a"], a)
