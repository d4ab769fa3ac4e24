"""Build the wheel, install it in a new environment, and run the code blocks of the README and the docs against it.

The `python` and `sh` blocks of a page make one script, which runs in an empty folder. Other blocks are not code to run.
A comment on the line before a block says what is special about it:

    <!-- file: model.py -->          It is saved under that name.
    <!-- needs: clone, minutes -->   It is run only with all of these, and else listed at the end.

    gpu          polyacc finds one.
    minutes      --long is given.
    clone        It runs in a copy of the repository.
    an extra     such as `plot`. It is installed.
    other words  A module or a program of that name is there.
"""

import argparse
import configparser
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "examples" / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(
    r"^(?:<!-- (?:file: (?P<file>\S+)|needs: (?P<needs>.+?)) -->\n)?```(?P<language>\w*)\n(?P<code>(?s:.*?))^```$",
    re.MULTILINE,
)
RUNNABLE = ("python", "sh")


@dataclass(frozen=True)
class Block:
    line: int
    """Of its first line of code, from 1."""
    language: str
    code: str
    file: str | None
    needs: tuple[str, ...]


def blocks(text: str) -> list[Block]:
    return [
        Block(
            text.count("\n", 0, found.start("code")) + 1,
            found["language"],
            found["code"],
            found["file"],
            tuple(re.findall(r"[\w-]+", found["needs"] or "")),
        )
        for found in BLOCK.finditer(text)
    ]


def script(page: Sequence[Block], clone: Path) -> str:
    """Each block keeps its line number, so that a traceback points into the page."""
    text = ""
    for block in page:
        text += "\n" * (block.line - 1 - text.count("\n")) + _as_python(block, clone)
    return text


def _as_python(block: Block, clone: Path) -> str:
    if block.file:
        statement = f"__import__('pathlib').Path({block.file!r}).write_text({block.code!r}, 'utf-8')"
    elif block.language == "sh":
        folder = str(clone) if "clone" in block.needs else None
        statement = f"__import__('subprocess').check_call({['bash', '-exc', block.code]!r}, cwd={folder!r})"
    else:
        return block.code
    return f"if __name__ == '__main__': {statement}\n"  # A process that the page spawns imports the script again.


class Installation:
    """A copy of the repository, the wheel that is built from it, and an environment that has only that."""

    def __init__(self, folder: Path) -> None:
        self.clone, self._folder, programs = folder / "clone", folder, folder / "venv" / "bin"
        self._environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            "POLYACC_CACHE_DIR": str(folder / "cache"),
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PYTHONUNBUFFERED": "1",
        }
        _copy_repository(self.clone)
        subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
        self._pip("wheel", "--no-deps", str(self.clone))
        (self._wheel,) = folder.glob("*.whl")
        self._pip("install", str(self._wheel))

    def python(self, *words: str, folder: Path | None = None) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            ["python", *words],
            cwd=folder or self._folder,
            env=self._environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def _pip(self, *words: str) -> None:
        if (done := self.python("-m", "pip", *words)).returncode:
            sys.exit(f"{done.stdout}\npip {words[0]} failed.")

    def provides(self, need: str) -> bool:
        if need in _extras():
            self._pip("install", f"{self._wheel}[{need}]")
            return True
        if need == "clone" or shutil.which(need):
            return True
        probe = "import polyacc; assert polyacc.device_name()" if need == "gpu" else f"import {need}"
        return not self.python("-c", probe).returncode


def _copy_repository(copy: Path) -> None:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)


def _extras() -> list[str]:
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    return setup.options("options.extras_require")


def _check(page: Path, installation: Installation, options: argparse.Namespace, left_out: list[str]) -> bool:
    """Whether the blocks that can run here do. The others are added to `left_out`."""
    name, chosen = os.path.relpath(page), []
    for block in (each for each in blocks(page.read_text("utf-8")) if each.language in RUNNABLE or each.file):
        if "minutes" in block.needs and not options.long:
            left_out.append(f"{name}:{block.line} takes minutes; --long runs it")
        elif missing := [need for need in block.needs if need != "minutes" and not installation.provides(need)]:
            left_out.append(f"{name}:{block.line} needs {', '.join(missing)}")
        else:
            chosen.append(block)
    if not chosen:
        return True
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, f"{page.stem}_md.py")).write_text(script(chosen, installation.clone), "utf-8")
        done = installation.python(path.name, folder=path.parent)
    if done.returncode or options.verbose:
        print(done.stdout, end="")
    print(f"{name}: {'FAILED' if done.returncode else f'ran {len(chosen)} of its blocks'}", flush=True)
    return not done.returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pages", metavar="PAGE", nargs="*", type=Path, default=PAGES, help="the default is all")
    parser.add_argument("--long", action="store_true", help="also run the blocks that take minutes")
    parser.add_argument("--verbose", action="store_true", help="show what the blocks print, also if they pass")
    options = parser.parse_args()
    if missing := [page for page in options.pages if not page.is_file()]:
        parser.error(f"there is no page {missing[0]}")
    left_out: list[str] = []
    with tempfile.TemporaryDirectory() as folder:
        installation = Installation(Path(folder))
        passed = [_check(page, installation, options, left_out) for page in options.pages]
    if left_out:
        print("\nNot run:", *left_out, sep="\n  ")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
