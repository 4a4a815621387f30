# SPDX-License-Identifier: GPL-2.0
"""UCX, libfabric and Open MPI."""

import re
from pathlib import Path

import pytest
from apps.recipes import APPLICATIONS, CHECKOUT
from apps.traffic import carries
from support.command import run


def need_ucx_with_verbs():
    (modules,) = Path("/usr/lib").glob("*/ucx")
    if not any(modules.glob("libuct_ib.so*")):
        pytest.skip("this UCX was packaged without its verbs transports")


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["rc_verbs", "ud_verbs"])
def test_ucx_perftest(route, transport):
    need_ucx_with_verbs()

    def listens(_):
        return run("ss", "-Hltn", "sport = 13337", netns=route.server.netns)

    with carries(route, to_server=20 * 65536) as deltas:
        outputs = APPLICATIONS.run_pair("ucx", route, listens, TRANSPORT=transport)
    assert re.search(r"Final: +20 ", "".join(outputs))
    assert "ERROR" not in "".join(outputs)
    # Only RC has response packets.
    assert (deltas["ack_deferred"] > 0) == (transport == "rc_verbs")


@pytest.mark.slow
@pytest.mark.parametrize("endpoint", ["msg", pytest.param("rdm", marks=pytest.mark.long)])
def test_fi_pingpong(route, endpoint):
    with carries(route, to_server=10 * 65536, to_client=10 * 65536):
        _, client = APPLICATIONS.run_pair("libfabric", route, ENDPOINT=endpoint)
    assert re.search(r"^64k +10 +=10 ", client, re.M)


@pytest.fixture(scope="module")
def alltoall(tmp_path_factory):
    program = tmp_path_factory.mktemp("mpi") / "alltoall"
    APPLICATIONS.run("mpi-build", CHECKOUT=CHECKOUT, PROGRAM=program)
    return program


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_mpi_alltoall(local_route, alltoall):
    need_ucx_with_verbs()
    # Each of two ranks sends 256 KiB to each of the two on the other device.
    across = 2 * 2 * 262144
    with carries(local_route, to_server=across, to_client=across):
        output = APPLICATIONS.run(
            "mpi-run", local_route.client, OTHER_DEVICE=local_route.server.name, PROGRAM=alltoall
        )
    assert sorted(re.findall(r"rank (\d) of 4: ok", output)) == list("0123")
    assert "ERROR" not in output
