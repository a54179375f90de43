"""Conversations in which a coding agent is shown a file, and the reply in which it changes that file."""

import difflib
import random
import re
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness import CHECKOUT, Json

LIBRARY = Path(sysconfig.get_path("stdlib"))
FILES = 24
LINES = 200  # how many lines of each file are used
LINES_BETWEEN_EDITS = 25


@dataclass(frozen=True)
class Change:
    path: str
    old: list[str]
    new: list[str]


def changes() -> list[Change]:
    """Random edits to real files, taken equally from this project's C++, its Python, and Python's standard library."""
    chance = random.Random(0)
    files = {}
    for root, pattern in ((CHECKOUT, "src/**/*.cpp"), (CHECKOUT, "python/**/*.py"), (LIBRARY, "[a-z]*.py")):
        texts = {path: path.read_text(encoding="utf-8").splitlines() for path in sorted(root.glob(pattern))}
        for path in chance.sample([path for path, lines in texts.items() if len(lines) >= LINES // 2], FILES // 3):
            files[path.relative_to(root).as_posix()] = texts[path][:LINES]
    others = list(files.values())
    return [
        Change(path, old, edited(old, others[index - 1], chance)) for index, (path, old) in enumerate(files.items())
    ]


def edited(lines: list[str], other_file: list[str], chance: random.Random) -> list[str]:
    """Applies random edits. Each changes a word, or replaces up to three lines with lines from `other_file`."""
    result = list(lines)
    for place in sorted(chance.sample(range(len(lines)), len(lines) // LINES_BETWEEN_EDITS), reverse=True):
        if chance.random() < 0.5:
            result[place : place + 1] = [re.sub(r"\w+(?=\W*$)", "changed", line) for line in result[place : place + 1]]
        else:
            start = chance.randrange(len(other_file))
            result[place : place + chance.randint(0, 3)] = other_file[start : start + chance.randint(0, 3)]
    return result


def call(name: str, **arguments: str) -> Json:
    return {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": name, "arguments": arguments}}]}


def result_of(request: Json, lines: list[str]) -> list[Json]:
    return [request, {"role": "tool", "tool_call_id": "1", "content": "\n".join(lines)}]


def read_as(layout: str) -> Callable[[Change], list[Json]]:
    def show(change: Change) -> list[Json]:
        lines = [layout.format(path=change.path, number=at, line=line) for at, line in enumerate(change.old, 1)]
        return result_of(call("read", path=change.path), lines)

    return show


def grepped(change: Change) -> list[Json]:
    """Shows the file as `grep -Hn -C` does: "path:12:text" for matching lines, and "path-12-text" for others."""
    lines = [
        (":" if "return" in line else "-").join((change.path, str(at), line)) for at, line in enumerate(change.old, 1)
    ]
    return result_of(call("bash", command=f"grep -Hn -C {LINES} return {change.path}"), lines)


def diffed(change: Change) -> list[Json]:
    """Shows the file as a `git diff` against an earlier version."""
    before = edited(change.old, change.old, random.Random(0))
    lines = difflib.unified_diff(before, change.old, f"a/{change.path}", f"b/{change.path}", n=LINES, lineterm="")
    return result_of(call("bash", command=f"git diff -U{LINES}"), list(lines))


def patch_call(lines: list[str]) -> Json:
    return call("apply_patch", input="\n".join(["*** Begin Patch", *lines, "*** End Patch"]))


def added(change: Change) -> list[Json]:
    return result_of(patch_call([f"*** Add File: {change.path}", *(f"+{line}" for line in change.old)]), ["Success."])


def rewrite(change: Change) -> list[Json]:
    return [call("write", path=change.path, content="\n".join(change.new) + "\n")]


def replacements(change: Change) -> list[Json]:
    """A reply with one `edit` tool call for each change, quoting three lines of context on either side."""
    calls = []
    for group in difflib.SequenceMatcher(None, change.old, change.new).get_grouped_opcodes(3):
        old, new = change.old[group[0][1] : group[-1][2]], change.new[group[0][3] : group[-1][4]]
        calls += call("edit", path=change.path, old_string="\n".join(old), new_string="\n".join(new))["tool_calls"]
    return [{"role": "assistant", "tool_calls": calls}]


def patch(change: Change) -> list[Json]:
    hunks = list(difflib.unified_diff(change.old, change.new, lineterm=""))[2:]
    return [patch_call([f"*** Update File: {change.path}", *("@@" if line[:2] == "@@" else line for line in hunks)])]


@dataclass(frozen=True)
class Case:
    show: Callable[[Change], list[Json]]
    reply: Callable[[Change], list[Json]] = rewrite
    shown_earlier: bool = False  # the file was shown in an earlier, finished conversation


PLAIN, CAT_N, TAB = read_as("{line}"), read_as("{number:6}\t{line}"), read_as("{number}\t{line}")
CASES = {
    "Plain (`cat`, `sed -n`), rewritten": Case(PLAIN),
    "`cat -n` or `nl -ba`, rewritten": Case(CAT_N),
    "Claude Code's `12<tab>`, rewritten": Case(TAB),
    "Its older `12→`, rewritten": Case(read_as("{number:6}→{line}")),
    "opencode's `12: `, rewritten": Case(read_as("{number}: {line}")),
    "`rg -n`, rewritten": Case(read_as("{number}:{line}")),
    "`grep -Hn -C`, rewritten": Case(grepped),
    "`git diff`, rewritten": Case(diffed),
    "Added by `apply_patch`, rewritten": Case(added),
    "Plain, edited by replacements": Case(PLAIN, replacements),
    "`12<tab>`, edited by replacements": Case(TAB, replacements),
    "Plain, edited by `apply_patch`": Case(PLAIN, patch),
    "`nl -ba`, edited by `apply_patch`": Case(CAT_N, patch),
    "`12<tab>` in an earlier request, rewritten": Case(TAB, shown_earlier=True),
    "Never shown, written": Case(lambda _: []),
}
