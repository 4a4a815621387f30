# SPDX-License-Identifier: GPL-2.0
"""Prometheus's node exporter, which loses every device if it cannot read one file."""

import re

import pytest
from apps.recipes import APPLICATIONS
from support.command import listens_on_tcp


@pytest.mark.slow
def test_node_exporter_reads_the_device(lab):
    route = lab.same_host()
    device = route.client
    APPLICATIONS.run_pair("uc", route)
    with APPLICATIONS.start("exporter-start") as exporter:
        exporter.wait_for(listens_on_tcp)
        text = APPLICATIONS.run("exporter-read")

    assert 'node_scrape_collector_success{collector="infiniband"} 1' in text, str(exporter)
    samples = re.findall(rf'^node_infiniband_(\w+){{.*device="{device.name}".*}} (\S+)', text, re.M)
    metrics = {name: float(value) for name, value in samples}
    assert metrics["info"] == 1
    assert (metrics["state_id"], metrics["physical_state_id"]) == (4, 5)
    assert metrics["rate_bytes_per_second"] > 0
    for direction, prefix in ("transmitted", "sent"), ("received", "rcvd"):
        packets, size = device.counter(f"{prefix}_pkts"), device.counter(f"{prefix}_bytes")
        assert size >= 40 * 8192
        assert metrics[f"port_packets_{direction}_total"] == packets
        assert metrics[f"port_data_{direction}_bytes_total"] == size
