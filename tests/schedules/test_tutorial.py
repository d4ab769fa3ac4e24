"""The tutorial's code runs, and prints what the page says it does."""

import re

from tests.support.paths import ROOT

TUTORIAL = (ROOT / "docs" / "schedules.md").read_text().partition("\n## Reference")[0]


def test_the_tutorial_runs_as_it_is_written(device, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("POLYACC_TARGET", device)
    monkeypatch.chdir(tmp_path)
    names = {}
    for code, printed in re.findall(r"```python\n(.*?)```\s*(?:```text\n(.*?)```)?", TUTORIAL, re.DOTALL):
        exec(code, names)
        assert capsys.readouterr().out == printed
    fast, arrays = names["fast"], [names[name] for name in "ABC"]
    assert (fast.stats.calls, fast.stats.fallbacks) == ({device: 1}, {})
    assert "grid 3 x 2, block 16 x 16" in " ".join(str(fast.explain(*arrays)).replace("|", " ").split())
    ptx = fast.inspect_ptx(*arrays)
    assert ptx.count("fma.rn.f32") >= 16 * 4 * 4 and "ld.shared" in ptx and ".local" not in ptx
