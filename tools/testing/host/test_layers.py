# SPDX-License-Identifier: GPL-2.0
"""The check of the driver's layers finds an upward import however it is spelt."""

import subprocess
import sys
from pathlib import Path

import pytest

CHECK = Path(__file__).resolve().parents[3] / "scripts/lib/layers.py"


@pytest.mark.parametrize(
    ("file", "code", "complaint"),
    [
        ("port.rs", "use crate::{memory::{engine, Key}, port::Gids}; // crate::engine", None),
        ("port/gids.rs", "use super::Port;", None),
        ("device.rs", "use crate::Driver;", None),
        ("port.rs", "use crate::engine::Qp;", "port uses engine"),
        ("port.rs", "use crate::{\n memory::{A, B}, //\n engine::Qp,\n};", "port uses engine"),
        ("port.rs", "fn f(qp: &crate::engine::Qp) {}", "port uses engine"),
        ("port.rs", "use super::engine;", "port uses engine"),
        ("port/gids.rs", "use super::super::{memory, engine};", "port uses engine"),
        ("memory.rs", "use crate::*;", "memory uses *"),
        ("engine.rs", "type Module = crate::Roxe;", "engine uses Roxe"),
        ("extra.rs", "", "gives extra no place"),
    ],
)
def test_imports(tmp_path, file, code, complaint):
    layers = ["device", "engine", "port", "memory"]
    (tmp_path / "roxe.rs").write_text("".join(f"//! - `{layer}`\n" for layer in layers))
    (tmp_path / "port").mkdir()
    (tmp_path / file).write_text(code)
    result = subprocess.run([sys.executable, CHECK, tmp_path], capture_output=True, text=True)
    assert result.returncode == bool(complaint)
    assert (complaint or "") in result.stderr
