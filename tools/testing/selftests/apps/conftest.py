# SPDX-License-Identifier: GPL-2.0
"""Fixtures for the application tests."""

import pytest
from apps.traffic import wire_in_one_namespace


@pytest.fixture
def local_route(path, lab, shared_routes):
    """Like `route`, with both ends in the first network namespace."""
    return wire_in_one_namespace(lab) if path == "wire" else shared_routes.get(path)
