"""LLVM's optimiser and code generators."""

from functools import cache

import llvmlite.binding as llvm

from .. import timing


def processor() -> tuple[str, str]:
    """The name of this machine's, and its extensions."""
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def host_machine(level: int, portable: bool = False) -> llvm.TargetMachine:
    """`portable` code runs on every processor of this architecture."""
    _initialise()
    cpu, features = ("", "") if portable else processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu=cpu, features=features, opt=level, codemodel="jitdefault", jit=True)


def release_llvm() -> bool:
    """Whether this thread still had llvmlite's lock. Ctrl-C can leave it so, and other threads would wait for ever."""
    lock = llvm.ffi.lib._lock._lock
    was_held = bool(lock._is_owned())
    while lock._is_owned():
        lock.release()
    return was_held


@cache
def _initialise() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()


@timing.stage("LLVM: parsing")
def parse(text: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(
        f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n{text}'
    )
    module.verify()
    return module


@timing.stage("LLVM: optimisation")
def optimise(
    module: llvm.ModuleRef, machine: llvm.TargetMachine, level: int, vectorise: bool = False, slp: bool = False
) -> None:
    """It may `vectorise` loops, and with `slp` straight-line code."""
    options = llvm.create_pipeline_tuning_options(speed_level=level)
    options.loop_vectorization = options.loop_interleaving = vectorise
    options.slp_vectorization = slp
    options.loop_unrolling = level > 1
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)


def run_passes(module: llvm.ModuleRef, machine: llvm.TargetMachine, *names: str) -> None:
    passes = llvm.create_new_module_pass_manager()
    for name in names:
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))


def host_object(text: str, level: int, vectorise: bool = False, slp: bool = False, portable: bool = False) -> bytes:
    """Level 0 is for code that mostly waits for what it calls. It compiles in a quarter of the time of level 1."""
    machine = host_machine(level, portable)
    module = parse(text, machine)
    if level:
        optimise(module, machine, level, vectorise, slp)
    else:
        with timing.stage("LLVM: optimisation"):
            run_passes(module, machine, "sroa", "simplify_cfg", "global_dead_code_eliminate")
    with timing.stage("LLVM: machine code"):
        return bytes(machine.emit_object(module))
