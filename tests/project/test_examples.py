"""Each program of the gallery checks its own answer. Here they run at small sizes, and have to launch kernels."""

import re
import runpy

import pytest

import polyacc
from tests.support.paths import ROOT

EXAMPLES = ROOT / "examples"
SIZES = {
    "barrier_option": {"paths": 20_000, "steps": 30},
    "drum": {"n": 40, "steps": 10},
    "gene_search": {"gene_length": 150, "genome_length": 700},
    "gray_scott": {"n": 70, "steps": 20},
    "k_means": {"size": 700, "clusters": 5, "features": 9},
    "option_prices": {"paths": 20_000, "steps": 5},
    "photon_transport": {"photons": 20_000},
    "smoke_plume": {"n": 120, "chunk": 50, "steps": 6},
    "star_cluster": {"stars": 70, "steps": 20},
    "tomography": {"n": 96, "views": 120},
}


def test_each_example_is_tested_and_in_the_index():
    names = {path.stem for path in EXAMPLES.glob("*.py")}
    assert names == set(SIZES)
    assert {name for name in names if f"({name}.py)" not in (EXAMPLES / "README.md").read_text()} == set()


@pytest.mark.parametrize("name", SIZES)
def test_an_example_launches_kernels_and_says_where(name, device, monkeypatch, capsys):
    if name == "smoke_plume":
        pytest.importorskip("dask.array")
    monkeypatch.setenv("POLYACC_TARGET", device)
    names = runpy.run_path(str(EXAMPLES / f"{name}.py"))
    with polyacc.profile() as profile:
        names["main"](**SIZES[name])
    assert {row.target for row in profile.rows if row.kind == "kernel"} == {device}
    assert re.search(f"ran on .'{device}'", capsys.readouterr().out)
    causes = {cause for each in names.values() if hasattr(each, "explain") for cause in each.stats.fallbacks}
    assert not causes
