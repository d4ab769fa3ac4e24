"""The report as one page of HTML, with no script and nothing to fetch. All the user's text is escaped."""

from __future__ import annotations

import linecache
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from importlib.resources import files

from ..jit.report.obstacles import Obstacle
from . import wording
from .summary import Entry, Summary

_ALIGNED = ("", "number", "number", "number", "", "number")
_LEGEND = (
    "Time is a function's own, without compiling and without the functions listed here that it calls. "
    "A helper that reaches no kernel counts as its caller. Bus is the bytes copied to and from the GPU."
)
_KEY = (
    '<p class="faint key">In the source below:<i class="cuda"></i>can run as kernels'
    '<i class="numba"></i>stays with numba, or is the cause of that</p>'
)


def page(summary: Summary) -> str:
    command = escape(shlex.join(["python", *summary.command]))
    obstacles = [each for entry in summary.entries if entry.calls for each in entry.coverage.obstacles]
    detailed = [each for each in summary.entries if each.calls or any(_has(each, other) for other in obstacles)]
    ending = [f"The program's exit status was {summary.status}."] if summary.status else []
    sentences = [wording.headline(summary), *ending, *filter(None, [wording.conclusion(summary)]), *summary.notes]
    parts = [
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>polyacc: {command}</title>",
        f"<style>\n{files(__package__).joinpath('page.css').read_text()}</style>\n</head>\n<body>",
        f"<h1>polyacc <code>{command}</code></h1>",
        f"<p>{_prose(' '.join(sentences))}</p>",
        *_overview([each for each in summary.entries if each.calls or each.compile_seconds], detailed),
        _KEY if detailed else "",
        *(line for number, entry in enumerate(detailed) for line in _section(entry, number)),
        "</body>\n</html>\n",
    ]
    return "\n".join(parts)


def _prose(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))


def _lines(entry: Entry) -> range:
    code = entry.code
    return range(code.co_firstlineno, max(code.co_firstlineno, *(end or 0 for _, end, _, _ in code.co_positions())) + 1)


def _has(entry: Entry, obstacle: Obstacle) -> bool:
    return obstacle.file == entry.code.co_filename and obstacle.start in _lines(entry)


def _overview(entries: Sequence[Entry], detailed: Sequence[Entry]) -> Iterator[str]:
    if not entries:
        return
    longest, numbers = max(each.seconds for each in entries), {id(each): k for k, each in enumerate(detailed)}
    yield f'<div class="scroll"><table class="overview">\n<thead>{_row("th", wording.COLUMNS)}</thead>'
    for entry in entries:
        name, calls, time, compiling, where, bus = map(escape, wording.cells(entry))
        link = f'<a href="#f{numbers[id(entry)]}">{name}</a>' if id(entry) in numbers else name
        yield "<tbody>" + _row("td", [link, calls, time, compiling, _bar(entry, longest) + where, bus])
        if remarks := "".join(_remarks(entry)):
            yield f'<tr><td class="remarks" colspan="{len(wording.COLUMNS)}">{remarks}</td></tr>'
        yield "</tbody>"
    yield f'</table></div>\n<p class="faint">{_LEGEND}</p>'


def _row(tag: str, cells: Sequence[str]) -> str:
    each = (f'<{tag} class="{kind}">{cell}</{tag}>' for kind, cell in zip(_ALIGNED, cells, strict=True))
    return f"<tr>{''.join(each)}</tr>"


def _bar(entry: Entry, longest: float) -> str:
    parts = (f'<i class="{place}" style="width: {each / longest:.1%}"></i>' for place, each in entry.places.items())
    return f'<span class="bar">{"".join(parts)}</span>'


def _remarks(entry: Entry) -> Iterator[str]:
    if remark := wording.remark(entry):
        yield f"<p>{_prose(remark)}</p>"
    yield from (f'<p class="{verdict.status}">{_prose(text)}</p>' for verdict, text in wording.verdicts(entry))


def _section(entry: Entry, number: int) -> Iterator[str]:
    code, coverage, notes = entry.code, entry.coverage, defaultdict[int, list[str]](list)
    for each in coverage.obstacles:
        text = str(each) if each.call else each.text[0].upper() + each.text[1:]
        share = f" It holds back about {each.share:.0%} of the function's work." if 0.01 <= each.share <= 0.99 else ""
        notes[each.call or each.start].append(text + share)
    causes = {each.line for each in coverage.obstacles if not each.call}
    is_elementwise = code.co_firstlineno in coverage.offloaded  # the loops of a ufunc or a stencil have that line
    taken = _lines(entry) if is_elementwise else {*coverage.offloaded, *coverage.helpers}
    moved = [f"{wording.size(n)} to the {side}" for n, side in _traffic(entry) if n]
    facts = [wording.counted(entry.calls, "call"), wording.duration(entry.seconds), wording.where(entry), *moved]
    yield f'<section id="f{number}">\n<h2>{escape(wording.cells(entry)[0])}</h2>'
    yield f'<p class="faint">{escape(code.co_filename)}:{code.co_firstlineno}<br>'
    yield escape(" · ".join(facts) if entry.calls else "A helper, whose time is in its callers' rows.") + "</p>"
    yield '<div class="scroll"><table class="source">'
    for line in sorted({*_lines(entry), *notes}):
        source = linecache.getline(code.co_filename, line).rstrip().expandtabs()
        is_held = line in notes or line in causes
        kind = "held" if is_held else "taken" if line in taken else ""
        yield f'<tr class="{kind}"><th>{line}</th><td><pre>{escape(source)}</pre>'
        margin = len(source) - len(source.lstrip())
        yield from (
            f'<div style="padding-left: {margin}ch"><p>{_prose(text)}</p></div>' for text in notes.get(line, ())
        )
        yield "</td></tr>"
    yield "</table></div>\n</section>"


def _traffic(entry: Entry) -> tuple[tuple[int, str], ...]:
    return (entry.bytes_to_device, "GPU"), (entry.bytes_to_host, "host")
