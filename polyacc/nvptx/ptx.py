"""From the kernels' LLVM IR to PTX."""

import re
from functools import cache
from importlib.util import find_spec
from os import environ
from pathlib import Path

import llvmlite.binding as llvm

from .. import timing
from ..codegen import native
from ..scop.rejection import Unavailable

TRIPLE = "nvptx64-nvidia-cuda"
ARCHITECTURES = (70, 72, 75, 80, 86, 87, 89, 90)
"""Those that we ask LLVM for. The driver compiles the newest one's PTX for any later chip."""
_STORE = re.compile(r"\bst(?:\.\w+)*\.[bsu](?P<bits>8|16|32)\s+\[[^]]*\],(?P<values>[^;]*);")
_REGISTER_BITS = {"%rs": 16, "%r": 32, "%rd": 64}


def emit_ptx(text: str, kernels: list[str], architecture: int) -> str:
    _initialise()
    known = max(each for each in ARCHITECTURES if each <= architecture)
    machine = llvm.Target.from_triple(TRIPLE).create_target_machine(cpu=f"sm_{known}", features="+ptx78", opt=3)
    module = native.parse(text, machine)
    if "@__nv_" in text:
        library = llvm.parse_bitcode(_libdevice())
        library.triple, library.data_layout = module.triple, module.data_layout
        module.link_in(library)
        for function in module.functions:
            if not function.is_declaration and function.name not in kernels:
                function.linkage = "internal"
        native.run_passes(module, machine, "global_dead_code_eliminate")
    native.optimise(module, machine, 3)
    with timing.stage("LLVM: PTX"):
        return _STORE.sub(_with_explicit_truncation, str(machine.emit_assembly(module)))


def _with_explicit_truncation(store: re.Match[str]) -> str:
    """Cut a register to size before it is stored in fewer bits than it has.

    PTX stores the low bits. But if a floating-point instruction has written the register, ptxas 13.0 and the driver
    convert the number to an integer instead. That spoils the first byte of a misaligned float, for example.
    """
    bits, cuts = max(int(store["bits"]), 16), list[str]()

    def cut(register: re.Match[str]) -> str:
        if (width := _REGISTER_BITS[register[1]]) <= int(store["bits"]):
            return register[0]
        name = f"%cut{len(cuts)}"
        cuts.append(f".reg .b{bits} {name}; cvt.u{bits}.u{width if width > bits else 8} {name}, {register[0]}; ")
        return name

    values = re.sub(r"(%r[sd]?)\d+", cut, store["values"])
    return f"{{ {''.join(cuts)}{store.string[store.start() : store.start('values')]}{values}; }}" if cuts else store[0]


@cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # Addresses in shared memory get 32 bits, so that constant offsets fold into them however the index was computed.
    llvm.set_option("polyacc", "--nvptx-short-ptr")


@cache
def _libdevice() -> bytes:
    """From NVIDIA's wheel, or else from an installed toolkit."""
    wheels = find_spec("nvidia")
    roots = [*(wheels.submodule_search_locations or () if wheels else ()), environ.get("CUDA_HOME"), "/usr/local/cuda"]
    for root in map(Path, filter(None, roots)):
        for path in (
            *sorted(root.glob("*/nvvm/libdevice/libdevice.10.bc"), reverse=True),
            root / "nvvm/libdevice/libdevice.10.bc",
        ):
            if path.exists():
                return path.read_bytes()
    raise Unavailable("its mathematical functions need libdevice, which `pip install nvidia-nvvm` provides")
