"""A SCoP as text, for people."""

from collections.abc import Iterable, Iterator

from .effects import Effect, Load, Store, Trap, While
from .expr import all_of, describe
from .model import Scop


def format_scop(scop: Scop) -> str:
    lines = ["parameters:"]
    lines += [f"  {name} = {describe(value)}" for name, value in scop.parameters.items()]
    lines.append("arrays:")
    for name, array in scop.arrays.items():
        extents = ", ".join(["*"] * array.scope + [describe(extent) for extent in array.extents])
        role = "temporary" if array.temporary else "argument" if array.buffer else "result"
        lines.append(f"  {name}: {array.type}[{extents}], {role}")
    lines.append("falls back if:")
    lines += [f"  {reason}" for reason in dict.fromkeys(assumption.reason for assumption in scop.assumptions)]
    for statement in scop.statements:
        loops = ", ".join(f"i{depth} = {loop.name or ':'}" for depth, loop in enumerate(statement.loops))
        lines.append(f"{statement.name} (line {statement.line}{'; ' if loops else ''}{loops}):")
        lines.append(f"  domain {statement.domain}")
        for access in statement.accesses:
            accumulates = access.reduction and len(access.reduction.replaces) > 1
            kind = "reduces" if accumulates else "writes" if access.writes else "reads"
            relation = access.relation.gist_domain(statement.domain)
            lines.append(f"  {'' if access.exact else 'perhaps '}{kind} {relation}")
        lines += format_effects(statement.body, "    ")
    return "\n".join(lines)


def format_effects(effects: Iterable[Effect], indent: str) -> Iterator[str]:
    for effect in effects:
        start = indent + (f"if {describe(all_of(effect.guard))}: " if effect.guard else "")
        match effect:
            case Load():
                yield f"{start}{effect.result} = {effect.array}{list(effect.subscripts)}"
            case Store():
                yield f"{start}{effect.array}{list(effect.subscripts)} = {effect.value}"
            case Trap():
                yield f"{start}trap"
            case While():
                yield f"{start}repeat, with {', '.join(f'{c.var} = {c.initial}' for c in effect.carried)}:"
                yield from format_effects(effect.body, indent + "  ")
                yield from (f"{indent}  next {c.var} = {c.next}" for c in effect.carried)
                yield f"{indent}while {effect.again}"
