# SPDX-License-Identifier: GPL-2.0
"""The manual's page on applications."""

from pathlib import Path

from apps.recipes import APPLICATIONS
from support.device import Device


def test_setting_up(lab):
    device = Device("roxe0", lab.netdev(), "roxe")
    output = APPLICATIONS.run("link-add", DEVICE=device.name, NETDEV=device.netdev.name)
    assert f"::ffff:{device.address()}" in output
    APPLICATIONS.run("link-del", DEVICE=device.name)
    assert not device.exists()


def test_every_recipe_has_a_test():
    sources = "".join(file.read_text() for file in Path(__file__).parent.glob("*.py"))
    for name in APPLICATIONS.recipes:
        pair = name.removesuffix("-server").removesuffix("-client")
        assert f'"{name}"' in sources or f'"{pair}"' in sources, f"no test runs {name}"
