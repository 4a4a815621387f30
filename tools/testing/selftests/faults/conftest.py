# SPDX-License-Identifier: GPL-2.0
"""Fixtures for the tests of fault injection."""

import pytest
from faults.rules import Rules


@pytest.fixture
def rules_of():
    """Gives the rules of a device, and clears them after the test."""
    used = []

    def rules_of(device):
        used.append(Rules(device))
        return used[-1]

    yield rules_of
    for rules in used:
        if rules.path.exists():
            rules.clear()


@pytest.fixture
def rules(rules_of, route):
    """The rules of the route's near device."""
    return rules_of(route.client)


@pytest.fixture
def far_rules(rules_of, route):
    """The rules of the route's far device."""
    return rules_of(route.server)
