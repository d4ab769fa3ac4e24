"""What `polyacc exec` becomes: `python bootstrap.py REQUEST COMMAND...`, which runs a program as `python` does.

It is a script in a new interpreter, and imports polyacc only once the program has imported numba. So the program can
still set `NUMBA_NUM_THREADS` or `OMP_NUM_THREADS` first. The workers that `multiprocessing` starts run this file too.
"""

import os
import sys

if __name__ == "__main__" and not sys.flags.safe_path:
    del sys.path[0]  # or the modules beside this one would hide others

import atexit
import importlib.util
import json
import pkgutil
import re
import runpy
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType, TracebackType
from typing import Any

_ROOT = os.path.abspath(os.path.join(__file__, "..", "..", ".."))
_PACKAGE = os.path.join(_ROOT, "polyacc", "")
_COMPILERS = ("numba", "polyacc")
_MULTIPROCESSING = "multiprocessing.util"
_WORKER = re.compile(r"from multiprocessing\.(spawn|forkserver) import")
"""In the command that starts a worker or a fork server."""
_PRESET = ("__builtins__", "__annotations__")
"""What the interpreter puts into the main module. Python 3.14 leaves out the second."""


class Watcher:
    """An import hook that starts polyacc after numba, and has `multiprocessing` install it in its workers."""

    def __init__(self, request: dict[str, Any], is_worker: bool) -> None:
        self.session: Any = None
        self.has_workers = False
        self._request, self._is_worker = request, is_worker
        self._sought: set[str] = set()
        self._loading = 0
        sys.meta_path.insert(0, self)
        os.register_at_fork(before=self._note_fork)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in (*_COMPILERS, _MULTIPROCESSING) or name in self._sought:
            return None
        self._sought.add(name)
        try:
            root = [_ROOT]  # which the program's own path may lack
            spec = PathFinder.find_spec(name, root) if name == "polyacc" else importlib.util.find_spec(name)
        finally:
            self._sought.remove(name)
        if spec and spec.loader:
            loader: Any = _Loader(
                spec.loader, self._load_compiler if name in _COMPILERS else self._load_multiprocessing
            )
            spec.loader = loader
        return spec

    def _load_compiler(self, load: Callable[[], None]) -> None:
        """Either package may be imported within the other, and polyacc can start only when both are whole."""
        self._loading += 1
        try:
            load()
            if self._loading == 1 and not self.session:
                from polyacc.dropin.session import Request, Session

                self.session = Session(Request(**self._request), self._is_worker)
        finally:
            self._loading -= 1

    def _load_multiprocessing(self, load: Callable[[], None]) -> None:
        """The command of a worker or a fork server gets a first line that runs this file."""
        load()
        util: Any = sys.modules[_MULTIPROCESSING]
        usual = util.spawnv_passfds
        first = f"__import__('runpy').run_path({__file__!a}, dict(REQUEST={self._request!a}), '__worker__')\n"

        def spawn(path: Any, words: Sequence[Any], descriptors: Any) -> Any:
            changed = [first + word if _WORKER.search(str(word)) else word for word in words]
            self.has_workers |= changed != list(words)
            return usual(path, changed, descriptors)

        util.spawnv_passfds = spawn

    def _note_fork(self) -> None:
        self.has_workers |= not sys._getframe(1).f_code.co_filename.startswith(_PACKAGE)


class _Loader:
    """Stands for a module's loader until that is to run, and has `around` run it."""

    def __init__(self, loader: Any, around: Callable[[Callable[[], None]], None]) -> None:
        self._loader, self._around = loader, around

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._around(partial(self._loader.exec_module, module))


def _run(command: list[str]) -> None:
    """`command` is what follows `python`: a script, a folder or an archive, or `-m` and a module; then arguments."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update({name: value for name, value in globals().items() if name in _PRESET})
    sys.orig_argv[-len(sys.argv) :] = command
    path, first = os.path.join(os.getcwd(), command[0]), slice(0, 0)
    run_module: Callable[..., object] = vars(runpy)["_run_module_as_main"]  # what the interpreter itself calls
    if command[0] == "-m":
        sys.argv[:], sys.path[first] = ["-m", *command[2:]], [] if sys.flags.safe_path else [os.getcwd()]
        run_module(command[1])
    elif pkgutil.get_importer(path):
        sys.argv[:], sys.path[first] = command, [path]
        run_module("__main__", False)
    else:
        folder = os.path.dirname(os.path.realpath(path))
        sys.argv[:], sys.path[first] = command, [] if sys.flags.safe_path else [folder]
        vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        with open(path, "rb") as file:
            code = pkgutil.read_code(file) if path.endswith(".pyc") else compile(file.read(), path, "exec")
        exec(code or "raise RuntimeError('Bad magic number in .pyc file')", vars(main))


def _status_after(ending: BaseException) -> int:
    """Say what the interpreter would say of the exception that has ended the program."""
    if not isinstance(ending, SystemExit):
        _hide_our_frames(ending, set())
        sys.excepthook(type(ending), ending, ending.__traceback__)
        return 130 if isinstance(ending, KeyboardInterrupt) else 1
    if ending.code is None or isinstance(ending.code, int):
        return int(ending.code or 0)
    print(ending.code, file=sys.stderr)
    return 1


def _hide_our_frames(error: BaseException | None, seen: set[int]) -> None:
    """Those that only pass an exception on. If polyacc itself has failed, the traceback still shows where."""
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    files = [each.tb_frame.f_code.co_filename for each in entries]
    has_failed = isinstance(error, Exception) and files and files[-1].startswith(_PACKAGE) and files[-1] != __file__
    kept, hidden = None, __file__ if has_failed else _PACKAGE
    for each, file in reversed(list(zip(entries, files, strict=True))):
        if not file.startswith(hidden):
            kept = TracebackType(kept, each.tb_frame, each.tb_lasti, each.tb_lineno)
    error.__traceback__ = kept
    for other in (error.__cause__, error.__context__, *getattr(error, "exceptions", ())):
        _hide_our_frames(other, seen)


def _shut_down() -> None:
    """The interpreter's first steps at exit. They are taken here, so that the table and the status include them."""
    try:
        vars(threading)["_shutdown"]()
    except KeyboardInterrupt as interrupt:
        _hide_our_frames(interrupt, set())
        traceback.print_exception(interrupt)
    atexit._run_exitfuncs()
    with suppress(Exception):  # the interpreter flushes again, and then reports the failure
        sys.stdout.flush()


def main(request: dict[str, Any], command: list[str]) -> int:
    process, start, watcher = os.getpid(), time.perf_counter(), Watcher(request, is_worker=False)
    ending: BaseException = SystemExit()
    try:
        _run(command)
    except BaseException as error:
        ending = error
    status = _status_after(ending)
    if os.getpid() == process:
        if request["report"]:
            importlib.import_module("polyacc")  # even for a program without numba, and while imports still work
        _shut_down()
    if os.getpid() == process and watcher.session:
        status = watcher.session.finish(command, status, time.perf_counter() - start, watcher.has_workers)
    elif os.getpid() == process and sys.__stderr__ and not sys.__stderr__.closed:
        print("polyacc: the program's main process did not import numba.", file=sys.__stderr__)
    if isinstance(ending, KeyboardInterrupt):  # the interpreter then ends by the signal, as a shell expects
        sys.excepthook = lambda *_: None
        raise KeyboardInterrupt
    return status


if __name__ == "__main__":
    sys.exit(main(json.loads(sys.argv[1]), sys.argv[2:]))
elif __name__ == "__worker__":
    Watcher(globals()["REQUEST"], is_worker=True)
