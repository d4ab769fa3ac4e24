"""The `.bin` format: a plan, and the code that was made from it.

Only the plan is a stable format. The code follows the calling conventions of the polyacc that wrote it, and a
polyacc with other conventions translates the plan again.
"""

from __future__ import annotations

import hashlib
import io
import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

from ..abi.binary import Binary, Failure, KernelInfo, Sequential, Transfer
from ..abi.target import TargetKind
from ..codegen import native
from ..files import FilePath, Malformed, source_digest, too_large
from ..scop.expr import FALSE, TRUE
from ..scop.interface import Assumption
from .archives import opened
from .common import VERSIONS, check_version, wrong_kind
from .constants import MOST_WRITTEN_BYTES
from .plan import Planned, parse_plan, plan_text

TARGETS = (TargetKind.CUDA, TargetKind.EMULATE)
"""Those that a file has code for."""
_FORMAT = "polyacc binary"
_MOST_BYTES = 256 << 20
_MOST_PARSED_BYTES = {"manifest.json": 8 << 20, "plan.txt": MOST_WRITTEN_BYTES}
_CONVENTIONS = ("abi/*", "scop/interface.py", "formats/binary.py", "codegen/*", "runtime/*")
"""The sources that define the calling conventions. Code made with other versions of them is not used."""


@dataclass(frozen=True, eq=False)
class Executable:
    planned: Planned
    binaries: Mapping[TargetKind, Binary]
    """By target. Those that cannot run here are left out."""
    sequential: Mapping[str, Sequential]
    """By routine, likewise."""


def _host() -> dict[str, str]:
    return {"conventions": source_digest(*_CONVENTIONS)[:16], "triple": llvm.get_process_triple()}


def binary_bytes(executable: Executable) -> bytes:
    cuda, routines = executable.binaries[TargetKind.CUDA], executable.sequential
    members = {
        "plan.txt": plan_text(executable.planned).encode(),
        "kernels.ptx": cuda.ptx.encode(),
        **{f"{kind}.o": binary.code for kind, binary in executable.binaries.items()},
        **{f"{name}.o": routine.code for name, routine in routines.items()},
    }
    manifest = {
        "format": _FORMAT,
        "version": VERSIONS["binary"],
        "function": executable.planned.function.name,
        "device": executable.planned.device.fields,
        "sha256": {name: hashlib.sha256(content).hexdigest() for name, content in members.items()},
        "host": _host(),
        "code": {
            "processor": native.processor(),
            "failures": {name: routine.failures for name, routine in routines.items()},
            **_described(cuda),
        },
    }
    manifest["sha256"]["code"] = _digest(manifest["code"])  # type: ignore[index]
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, content in {"manifest.json": json.dumps(manifest, indent=1).encode(), **members}.items():
            entry = zipfile.ZipInfo(name)  # without a date, so that the same plan gives the same bytes
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _described(binary: Binary) -> dict[str, Any]:
    """What the runtime asks of a binary. It is the same for both targets."""
    return {
        "assumptions": [(each.reason, each.line, each.key) for each in binary.assumptions],
        "transfers": [(each.buffer.name, each.written, each.solid) for each in binary.transfers],
        "computed_outputs": binary.computed_outputs,
        "may_trap": binary.may_trap,
        "converges": binary.converges,
        "kernels": [(each.name, each.line, each.summary, each.dynamic_shared_bytes) for each in binary.kernels],
    }


def _restored(planned: Planned, kind: TargetKind, fields: Mapping[str, Any], members: Mapping[str, bytes]) -> Binary:
    region = planned.function.region
    return Binary(
        target=planned.target(kind),
        interface=region.source.interface,
        assumptions=tuple(Assumption(FALSE, *each) for each in fields["assumptions"]),
        transfers=tuple(
            Transfer(region.buffers[name], TRUE, written, (), (), solid) for name, written, solid in fields["transfers"]
        ),
        computed_outputs=tuple(fields["computed_outputs"]),
        may_trap=fields["may_trap"],
        converges=fields["converges"],
        kernels=tuple(KernelInfo(name, line, text, (), (), size, {}) for name, line, text, size in fields["kernels"]),
        loops=(),
        code=members[f"{kind}.o"],
        ptx=members["kernels.ptx"].decode() if kind.is_gpu else "",
        llvm="",
        listing="",
    )


def _unpacked(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    if entry.file_size > (most := _MOST_PARSED_BYTES.get(entry.filename, _MOST_BYTES)):
        raise too_large(most, f" for its {entry.filename}")
    with archive.open(entry) as member:
        return member.read(entry.file_size + 1)  # without a size, a false header could make it unpack gigabytes


def read_binary(path: FilePath) -> Executable:
    with opened(path, "binary") as archive:
        if sum(entry.file_size for entry in archive.infolist()) > _MOST_BYTES:
            raise too_large(_MOST_BYTES, ", unpacked")
        members = {entry.filename: _unpacked(archive, entry) for entry in archive.infolist()}
        manifest = json.loads(members["manifest.json"])
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise wrong_kind(b"PK", "binary")
    check_version("binary", manifest.get("version"))
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in members.items()}
    digests["code"] = _digest(manifest.get("code"))
    del digests["manifest.json"]
    if manifest.get("sha256") != digests or "plan.txt" not in members:
        raise Malformed("the file is damaged, or has been edited. Edit its plan instead, and translate that")
    try:
        planned = parse_plan(members["plan.txt"].decode(errors="replace"))
    except Malformed as fault:
        raise Malformed(f"in its plan, {fault.cause}") from None
    if manifest.get("host") != _host():
        return Executable(planned, {}, {})
    code = manifest["code"]
    kinds = TARGETS if tuple(code["processor"]) == native.processor() else [TargetKind.CUDA]
    routines = {
        name: Sequential(members[f"{name}.o"], tuple(Failure(*each) for each in failures))
        for name, failures in code["failures"].items()
    }
    return Executable(planned, {kind: _restored(planned, kind, code, members) for kind in kinds}, routines)
