"""Whether a program has a floating-point reduction. It goes by the source, so that it shares no fault with polyacc."""

import ast
from collections import defaultdict

_ACCUMULATING = ast.Add | ast.Sub | ast.Mult


def may_reduce(source, integer_arrays):
    """Whether a loop may add to or multiply one float again and again. If in doubt, it does."""
    carriers, updates = defaultdict(set), defaultdict(set)
    assignments = list(_assignments(ast.parse(source), ()))
    for _ in range(2):
        for target, value, _ in assignments:
            if isinstance(target, ast.Name):
                carriers[target.id] |= _operands(value, carriers)
    for target, value, loops in assignments:
        if _name(target) in integer_arrays or _name(target) not in _operands(value, carriers) or not loops:
            continue
        subscripts = set(ast.unparse(target.slice).strip("()").split(", ")) if isinstance(target, ast.Subscript) else ()
        if not all(loop in subscripts for loop in loops) or _is_recurrence(target, value, loops):
            return True
        updates[_name(target)].add(ast.unparse(target))
    views = any(name.startswith("u") for name in updates)
    return (
        "sum(" in source
        or ("put(" in source and "range(d)" in source)
        or views
        or any(len(cells) > 1 for cells in updates.values())
    )


def _is_recurrence(target, value, loops):
    """As in `y[i] = a * y[i - 1] + b`, along a single loop."""
    cells = {
        ast.unparse(node)
        for node in ast.walk(value)
        if isinstance(node, ast.Subscript) and _name(node) == _name(target)
    }
    return len(loops) == 1 and bool(cells - {ast.unparse(target)})


def _assignments(node, loops):
    """Each target with its value, and the indices of the loops around it."""
    match node:
        case ast.AugAssign(target, op, value):
            yield target, ast.BinOp(target, op, value), loops
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            yield from ((*pair, loops) for pair in zip(targets, values, strict=True))
        case ast.Assign([target], value):
            yield target, value, loops
        case ast.For(target) | ast.While(target):
            loops = (*loops, ast.unparse(target))
    for child in ast.iter_child_nodes(node):
        yield from _assignments(child, loops)


def _name(node):
    return _name(node.value) if isinstance(node, ast.Subscript) else getattr(node, "id", None)


def _operands(value, carriers):
    """The variables that reach a value through sums, products, choices and casts alone."""
    match value:
        case ast.BinOp(left, op, right) if isinstance(op, _ACCUMULATING):
            return _operands(left, carriers) | _operands(right, carriers)
        case ast.BinOp(left, ast.Div()):
            return _operands(left, carriers)
        case ast.IfExp(_, left, right):
            return _operands(left, carriers) | _operands(right, carriers)
        case ast.UnaryOp(_, operand):
            return _operands(operand, carriers)
        case ast.Call(called, args) if ast.unparse(called) in ("np.float32", "blend"):
            return set().union(*(_operands(each, carriers) for each in args))
    return {name, *carriers[name]} if (name := _name(value)) else set()
