"""`POLYACC_DUMP=DIR`: a decorated call leaves the files of every stage, and its arguments."""

from __future__ import annotations

import os
import re
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

from numba.core.errors import NumbaError

from .. import files
from ..files import Malformed
from ..formats import npz
from ..formats.binary import binary_bytes
from ..formats.common import StageError
from ..formats.device import device_text
from ..formats.function import Function
from ..formats.plan import parse_plan, plan_text
from ..formats.scop import parse_scop, scop_text
from ..jit.call.arguments import bind
from ..jit.call.regions import Region
from ..jit.call.specialization import Specialization
from ..jit.dispatcher import Function as Decorated
from ..jit.redecorating import compiled_with_ir
from ..runtime.program import Words
from . import compiling
from .extraction import Extraction
from .values import values_in

_dumped: WeakSet[Specialization] = WeakSet()
_stems: Counter[str] = Counter()


def dump(decorated: Decorated, args: Any, kwargs: Any) -> None:
    """Once for each signature, before its first call."""
    try:
        compiled, _ = decorated._compiled_for(args, kwargs)
    except (TypeError, NumbaError):  # which the call itself will raise
        return
    if compiled in _dumped:
        return
    arguments, omitted = bind(decorated.py_func, args, kwargs)
    _dumped.add(compiled)
    folder, name = Path(os.environ["POLYACC_DUMP"]).expanduser(), re.sub(r"\W", "", compiled.name)[:60]
    _stems[key := f"{folder}/{name.lower()}"] += 1
    stem = name if _stems[key] == 1 else f"{name}.{_stems[key]}"

    def write_all() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        files.write(folder / "device.json", device_text(compiling.local_device()))
        npz.write_values(folder / f"{stem}.npz", {key: arguments[key] for key in arguments if key not in omitted})
        extraction = Extraction(compiled_with_ir(decorated, args, kwargs), list(arguments.values()))
        for number, region in enumerate(each for each in compiled.regions if each.outline.has_loops):
            _attempt(compiled, write_one, extraction, number, region)

    def write_one(extraction: Extraction, number: int, region: Region) -> None:
        function = extraction.function(number)
        path = folder / (stem if function.call else f"{stem}.region{number}")
        if not function.call:
            region.witness = partial(_attempt, compiled, partial(_write_inputs, function, path))
        _write_stages(function, path)

    _attempt(compiled, write_all)


def _write_stages(function: Function, stem: Path) -> None:
    """Each file is written before the next stage begins, which may be the one that fails."""
    files.write(f"{stem}.scop", text := scop_text(function))
    for suffix in ("plan", "bin"):
        Path(f"{stem}.{suffix}").unlink(missing_ok=True)
    function = parse_scop(text)
    files.write(f"{stem}.scop", scop_text(function, compiling.model(function)))
    files.write(f"{stem}.plan", text := plan_text(compiling.optimise(function, compiling.local_device())))
    files.write(f"{stem}.bin", binary_bytes(compiling.translate(parse_plan(text))))


def _write_inputs(function: Function, stem: Path, frame: Words) -> None:
    values = values_in(function.region, frame)
    npz.write_values(f"{stem}.npz", {name: values[name] for name in function.parameters})


def _attempt(compiled: Specialization, step: Callable[..., None], *args: object) -> None:
    """The call goes on whatever happens, as it may be the very bug that is to be reported."""
    try:
        step(*args)
    except Exception as error:
        is_expected = isinstance(error, StageError | OSError)
        cause = error.cause if isinstance(error, Malformed) else str(error) if is_expected else repr(error)
        message = f"POLYACC_DUMP is incomplete for `{compiled.name}`: {cause}"
        warnings.warn_explicit(message, RuntimeWarning, compiled.filename, compiled.line)
