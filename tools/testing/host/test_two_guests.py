# SPDX-License-Identifier: GPL-2.0
"""Two guests, each with roxe on virtio-net, talk to each other."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

VM = Path(__file__).resolve().parents[3] / "scripts/vm"

SET_UP = """
set -e
ip address add 192.0.2.$0/24 dev eth0
ip address add 2001:db8::$0/64 dev eth0 nodad
ip link set eth0 up
rdma link add roxe0 type roxe netdev eth0
cd /sys/class/infiniband/roxe0/ports/1
until gid=$(grep -l ^2001 gids/? 2>/dev/null) && grep -qs ffff:c000 gids/?; do sleep 0.1; done
rping="rping -V -C 5 -S 5000 -a 192.0.2.1"
pingpong="ibv_rc_pingpong -c -e -n 20 -s 8192 -g ${gid#*/}"
"""

# The server takes a second address to say that it listens.
SERVER = """
$rping -s & first=$!
$pingpong & second=$!
until rdma resource show cm_id | grep -q LISTEN && ss -Hlt | grep -q 18515; do sleep 0.1; done
ip address add 192.0.2.100/24 dev eth0
wait $first
wait $second
"""

CLIENT = """
until ping -q -c 1 -W 1 192.0.2.100 >/dev/null; do sleep 0.1; done
$rping -c -v
$pingpong 192.0.2.1
"""

REPORT = "cd hw_counters; grep . rx_read_requests rx_write_requests rx_icrc_encapsulated"


def guest(number, link, script):
    command = [VM, "--timeout", "600", "bash", "-c", SET_UP + script + REPORT, str(number)]
    env = {**os.environ, "ROXE_VM_LINK": link, "ROXE_VM_CPUS": "1", "ROXE_VM_MEMORY": "1G"}
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=env
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_rping_over_ipv4_and_pingpong_over_ipv6(tmp_path):
    with ThreadPoolExecutor() as pool:
        serving = pool.submit(guest, 1, f"listen:{tmp_path}/link", SERVER)
        calling = pool.submit(guest, 2, f"connect:{tmp_path}/link", CLIENT)
    server, client = serving.result(), calling.result()

    assert client.count("ping data: rdma-ping-") == 5
    assert {"rx_read_requests:5", "rx_write_requests:5"} <= set(client.splitlines())
    for output in (server, client):
        assert "GID 2001:db8::" in output and "20 iters in" in output
        assert "invalid data" not in output
        assert "rx_icrc_encapsulated:0" in output.splitlines()
