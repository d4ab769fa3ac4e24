"""The pages' links and code blocks. `scripts/check_docs.py` runs the blocks, which takes too long for the suite."""

import re
import subprocess
import sys
from collections import Counter

import pytest

from scripts.check_docs import BLOCK, PAGES, ROOT, RUNNABLE, blocks, script

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def links(page):
    """Those within the repository, each as a file and an anchor."""
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in targets]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@each_page
def test_no_two_headings_share_an_anchor(page):
    assert [name for name, count in Counter(anchors(page)).items() if count > 1] == []


@each_page
def test_links_lead_somewhere(page):
    broken = [(file, name) for file, name in links(page) if not file.exists() or (name and name not in anchors(file))]
    assert broken == []


def test_the_pages_that_the_source_names_exist():
    sources = [path for folder in ("polyacc", "scripts", "benchmarks") for path in (ROOT / folder).rglob("*.py")]
    named = {name for path in sources for name in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text("utf-8"))}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert set(others) - {file for file, _ in links(readme)} == set()


@each_page
def test_each_block_says_whether_it_is_code_to_run(page):
    found = blocks(page.read_text("utf-8"))
    assert [block.line for block in found if block.language not in (*RUNNABLE, "text", "json")] == []
    assert re.findall(r"^(?:```|<!--|\n {4}).*", prose(page), re.MULTILINE) == []
    compile(script([block for block in found if block.language in RUNNABLE], ROOT), page, "exec")


@each_page
def test_what_the_prose_names_exists(page):
    text, makefile = prose(page), (ROOT / "Makefile").read_text()
    files = re.findall(r"`((?:tests|scripts|benchmarks|polyacc|examples)/[\w/.-]+)`", text)
    files += (f"benchmarks/{name}.py" for name in re.findall(r"`python -m benchmarks\.(\w+)", text))
    assert [name for name in files if not (ROOT / name).exists()] == []
    assert [name for name in re.findall(r"`make ([\w-]+)", text) if f"\n{name}:" not in makefile] == []


def test_a_page_runs_in_order_and_fails_at_its_own_line(tmp_path):
    page = """<!-- file: a.txt -->
```text
4
```
```sh
cp a.txt b.txt
```
```python
print(int(open("b.txt").read()) + 1)
```

<!-- needs: clone, minutes -->
```sh
test ! -e b.txt
exit 3
```
"""
    assert blocks(page)[-1].needs == ("clone", "minutes")
    command = [sys.executable, "-c", script(blocks(page), ROOT)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("5\n", 1)
    assert '"<string>", line 14' in done.stderr and "exit status 3" in done.stderr


def test_the_architecture_names_files_that_exist():
    named = re.findall(r"`([\w/]+(?:\.py|\.ll|/))`", (ROOT / "docs/internals/architecture.md").read_text())
    assert len(named) > 40
    assert [name for name in named if name != "polyacc/" and not (ROOT / "polyacc" / name).exists()] == []
