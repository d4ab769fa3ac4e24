"""LLVM's optimiser and code generators."""

from functools import cache

import llvmlite.binding as llvm

from .. import timing


def host_machine(level: int) -> llvm.TargetMachine:
    _initialise()
    features = llvm.get_host_cpu_features().flatten()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=features, opt=level, codemodel="jitdefault", jit=True
    )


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
def optimise(module: llvm.ModuleRef, machine: llvm.TargetMachine, level: int, vectorise: bool = False) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=level)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = vectorise
    options.loop_unrolling = level > 1
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)


def host_object(text: str, level: int, vectorise: bool = False) -> bytes:
    machine = host_machine(level)
    module = parse(text, machine)
    optimise(module, machine, level, vectorise)
    with timing.stage("LLVM: machine code"):
        return bytes(machine.emit_object(module))
