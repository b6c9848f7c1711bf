"""Checks the structure of the Rust crates in the current directory. `make lint` runs it.

In each crate, the top-level modules may not import each other in a circle, and no type may have its own
methods in more than `MOST_FILES` files. Tests are left out. The check reads tokens and expands no macro. A
name that is taken from the crate's root counts as the root's, even if the root re-exports it from a module.
"""

import re
import sys
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

MOST_FILES = 8

TOKEN = re.compile(
    r"""
      //[^\n]* | /\*.*?\*/                                   # comments
    | [bc]?r(?P<hashes>\#*)".*?"(?P=hashes)                  # raw strings
    | [bc]?"(?:\\.|[^"\\])*" | b?'(?:\\.[^']*|[^'\\])'       # strings and characters
    | (?P<code>\w+ | :: | -> | \S)
    """,
    re.VERBOSE | re.DOTALL,
)
BRACES = {"{": 1, "}": -1}
ANGLES = {"<": 1, ">": -1}


def tokens(source: str) -> Iterator[tuple[str, int]]:
    """Each token outside `mod tests`, with the number of inline modules around it."""
    words = [match["code"] for match in TOKEN.finditer(source) if match["code"]]
    blocks: list[str | None] = []  # For each open brace, the name of the module that it starts, if any.
    for index, word in enumerate(words):
        if word == "{":
            blocks.append(words[index - 1] if words[index - 2] == "mod" else None)
        if "tests" not in blocks:
            yield word, sum(name is not None for name in blocks)
        if word == "}":
            blocks.pop()


def first_names(words: list[str], start: int) -> Iterator[str]:
    """The first name of the path at `start`, or of each path in the `{a::b, c}` that is there."""
    if words[start] != "{":
        yield words[start]
        return
    depth = 0
    for word, following in pairwise(words[start:]):
        depth += BRACES.get(word, 0)
        if depth == 0:
            return
        if depth == 1 and word in ("{", ","):
            yield following


def names_from_root(code: list[tuple[str, int]], depth: int) -> Iterator[str]:
    """What a module that lies `depth` below the crate's root takes from there, by `crate` or by `super`."""
    words = [word for word, _ in code]
    for index, (word, inline) in enumerate(code):
        prefix = ["crate", "::"] if word == "crate" else ["super", "::"] * (depth + inline)
        if words[index : index + len(prefix)] == prefix:
            yield from first_names(words, index + len(prefix))


def implemented_types(words: list[str]) -> Iterator[str]:
    """The type of each `impl` block that is not for a trait."""
    for index, (before, word) in enumerate(pairwise([";", *words])):
        if word != "impl" or before not in (";", "{", "}", "]"):
            continue
        header, depth = [], 0
        for word in words[index + 1 :]:
            if word in ("{", "where"):
                break
            depth += ANGLES.get(word, 0)
            if depth == 0 and word.isidentifier():
                header.append(word)
        if header and "for" not in header:
            yield header[-1]


def crate_faults(crate: Path) -> Iterator[str]:
    imports: dict[str, set[str]] = defaultdict(set)
    files: dict[str, set[Path]] = defaultdict(set)
    for path in sorted(crate.glob("src/**/*.rs")):
        module = [part for part in path.relative_to(crate / "src").with_suffix("").parts if part != "mod"]
        if "tests" in module:
            continue
        code = list(tokens(path.read_text()))
        imports[module[0]] |= set(names_from_root(code, len(module))) - {module[0]}
        for name in implemented_types([word for word, _ in code]):
            files[name].add(path)
    try:
        TopologicalSorter({module: sorted(names) for module, names in imports.items()}).prepare()
    except CycleError as error:
        circle = " -> ".join(reversed(error.args[1]))
        yield f"modules import each other: {circle}; move what they share into a module beneath them"
    for name, paths in files.items():
        if len(paths) > MOST_FILES:
            yield f"{name} has methods in {len(paths)} files, more than {MOST_FILES}; split the type"


def faults(workspace: Path) -> Iterator[str]:
    members = tomllib.loads((workspace / "Cargo.toml").read_text())["workspace"]["members"]
    for crate in sorted(crate for pattern in members for crate in workspace.glob(pattern)):
        name = crate.relative_to(workspace).as_posix()
        yield from (f"{name}: {fault}" for fault in crate_faults(crate))


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path())) or None)
