# SPDX-License-Identifier: GPL-2.0
"""Fail if a module of the driver in the given directory uses one above it.

The list at the top of roxe.rs gives the order. Only its first module may use the crate's root.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path


def first_names(text: str) -> Iterator[str]:
    """Yield the first name of the path that `text` starts with, or of each path in its braces."""
    depth, wanted = 0, True
    for token in re.finditer(r"\w+|[{},*]", text):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if wanted and token[0] not in "{},":
            yield token[0]
        if depth == 0:
            return
        wanted = depth == 1 and token[0] in "{,"


def used(text: str, depth: int) -> Iterator[str]:
    """Yield what a module that lies `depth` below the root takes from the root."""
    code = re.sub(r"//.*", "", text)
    for start in re.finditer(rf"\bcrate::|(?:\bsuper::\{{?\s*){{{depth - 1}}}\bsuper::", code):
        yield from first_names(code[start.end() :])


def complaints(driver: Path) -> Iterator[str]:
    layers = re.findall(r"^//! - `(\w+)`$", (driver / "roxe.rs").read_text(), re.M)
    for file in sorted(driver.rglob("*.rs")):
        parts = file.relative_to(driver).with_suffix("").parts
        if parts[0] in ("roxe", "proto", layers[0]):
            continue
        if parts[0] not in layers:
            yield f"{file}: roxe.rs gives {parts[0]} no place among the layers"
            continue
        allowed = layers[layers.index(parts[0]) :]
        for name in sorted(set(used(file.read_text(), len(parts))) - set(allowed)):
            yield f"{file}: {parts[0]} uses {name}, which is above it"


if __name__ == "__main__":
    sys.exit("\n".join(complaints(Path(sys.argv[1]))) or 0)
