# SPDX-License-Identifier: GPL-2.0
"""Two guests talk through real NIC drivers, and QEMU records the cables.

The first guest has roxe. The second has roxe, and then rxe. ROXE_ARCH and ROXE_LINUX choose
only the first.
"""

import contextlib
import itertools
import os
import re
import runpy
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from scapy.utils import RawPcapReader

CHECKOUT = Path(__file__).resolve().parents[3]
VM = CHECKOUT / "scripts/vm"
PACKETS = runpy.run_path(str(CHECKOUT / "tools/testing/selftests/wire/packets.py"))

#: The offloads of eth0, eth1 and eth2. QEMU gives virtio-net none of its own on such a cable.
NICS = {
    "virtio-net": "gro",
    "igb": "gro gso sg tx tso tx-udp-segmentation",
    "e1000e": "gro gso sg tx tso",
}
PINGS, SIZE = 3, 60_001
ports = itertools.count(7000)


class Guest:
    """A shell in a guest."""

    def __init__(self, number, **env):
        self.number = number
        env = {**os.environ, "ROXE_VM_CPUS": "1", "ROXE_VM_MEMORY": "1G", **env}
        self.vm = subprocess.Popen(
            [VM, "--timeout", "600", "bash"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=env,
        )

    def address(self, nic, ip):
        return f"10.0.{nic}.{self.number}" if ip == 4 else f"fd00:{nic + 1}::{self.number}"

    def run(self, script):
        """Run commands that must all succeed, and return their output."""
        self.vm.stdin.write(f"(set -e\n{script}\n) </dev/null 2>&1; echo status $?\n")
        self.vm.stdin.flush()
        output = ""
        while (line := self.vm.stdout.readline()) and not line.startswith("status "):
            output += line
        assert line == "status 0\n", f"guest {self.number}: {script}\n{output}"
        return output

    def plug(self, driver):
        """Put a device of that driver on each NIC, in place of any other."""
        self.run(f"""
            for n in 0 1 2; do
                [ ! -e /sys/class/infiniband/rdma$n ] || rdma link del rdma$n
            done
            for n in 0 1 2; do
                rdma link add rdma$n type {driver} netdev eth$n
                cd /sys/class/infiniband/rdma$n/ports/1
                echo 0 >hw_counters/lifespan
                until grep -qs ^fd00 gids/? && grep -qs ffff:0a00 gids/?; do sleep 0.1; done
            done""")

    def close(self):
        output = self.vm.communicate("exit 0\n")[0]
        assert self.vm.returncode == 0, output


def on_both(guests, action):
    """Call `action(guest, other)` for both guests at once."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(action, guests, reversed(guests)))


def await_cables(guest, other):
    for nic in range(len(NICS)):
        guest.run(f"until ping -q -c 1 -W 1 {other.address(nic, 4)}; do sleep 0.1; done")


@pytest.fixture(scope="module")
def captures(tmp_path_factory):
    return tmp_path_factory.mktemp("link")


@pytest.fixture(scope="module")
def guests(captures):
    def set_up(guest, other):
        # libibverbs would load the providers of all hardware into every program.
        guest.run("find /etc/libibverbs.d -type f ! -name rxe.driver -delete")
        for nic, model in enumerate(NICS):
            driver = model.replace("-", "_")
            guest.run(f"""
                [ /sys/class/net/eth{nic}/device/driver/module -ef /sys/module/{driver} ]
                ip address add {guest.address(nic, 4)}/24 dev eth{nic}
                ip address add {guest.address(nic, 6)}/64 dev eth{nic} nodad
                ip link set eth{nic} up""")
        guest.plug("roxe")
        await_cables(guest, other)

    with contextlib.ExitStack() as stack:
        pair = []
        for role, capture in (("listen", str(captures)), ("connect", "")):
            env = {"ROXE_VM_LINK": f"{role}:{captures}/cable", "ROXE_VM_NICS": ",".join(NICS)}
            env |= {"ROXE_ARCH": "", "ROXE_LINUX": ""} if pair else {}
            pair.append(Guest(len(pair) + 1, ROXE_VM_CAPTURE=capture, **env))
            stack.callback(pair[-1].close)
        on_both(pair, set_up)
        yield pair


SETTINGS = [("roxe", "on"), ("roxe", "off"), ("rxe", "off"), ("rxe", "on")]


@pytest.fixture(scope="module", params=SETTINGS, ids="-offloads-".join)
def setting(request, guests):
    driver, offloads = request.param

    def switch(guest, other):
        for nic, names in enumerate(NICS.values()):
            guest.run(f"ethtool -K eth{nic} " + " ".join(f"{n} {offloads}" for n in names.split()))
        await_cables(guest, other)

    guests[1].plug(driver)
    on_both(guests, switch)
    return request.param


def roce_in(capture):
    with RawPcapReader(str(capture)) as frames:
        packets = [frame[14:] for frame, _ in frames if frame[12:14] in (b"\x08\0", b"\x86\xdd")]
    return [packet for packet in packets if PACKETS["is_roce"](packet)]


@pytest.mark.parametrize("ip", [4, 6])
@pytest.mark.parametrize("model", NICS)
def test_rping_both_ways(guests, captures, setting, model, ip):
    """Each guest sends long WRITEs and READ responses, and its rping checks the data."""
    nic, port = list(NICS).index(model), next(ports)
    rping = f"timeout 60 rping -V -C {PINGS} -S {SIZE} -p {port}"
    earlier = len(roce_in(captures / f"eth{nic}.pcap"))

    def serve(guest, _):
        guest.run(f"""
            {rping} -s -a {guest.address(nic, ip)} &>/dev/null &
            until rdma resource show cm_id | grep -q 'LISTEN.*:{port} '; do kill -0 $!; done""")

    on_both(guests, serve)
    outputs = on_both(guests, lambda a, b: a.run(f"{rping} -c -v -a {b.address(nic, ip)}"))
    for output in outputs:
        assert output.count("ping data: rdma-ping-") == PINGS and "mismatch" not in output

    packets = roce_in(captures / f"eth{nic}.pcap")[earlier:]
    assert len(packets) > 4 * PINGS * SIZE // 1024
    assert all(len(p) <= 1500 and p[-4:] == PACKETS["icrc"](p) for p in packets)
    counter = f"/sys/class/infiniband/rdma{nic}/ports/1/hw_counters/rx_icrc_encapsulated"
    assert guests[0].run(f"cat {counter}") == "0\n"
    if ip == 4 and setting[1] == "on":
        ours = [packet for packet in packets if packet[15] == guests[0].number]
        assert any(packet[4:6] != b"\0\0" for packet in ours), "no packet was cut from a batch"


def test_a_device_belongs_to_its_nic_and_goes_first(guests):
    guest = guests[0]
    topology = guest.run("lstopo-no-graphics --no-bridges --no-caches")
    for nic, model in enumerate(NICS):
        assert re.search(rf'Net "eth{nic}"\s+OpenFabrics "rdma{nic}"', topology), topology
        numa_node = "../numa_node" if model == "virtio-net" else "numa_node"
        guest.run(f"""
            cd /sys/class/infiniband/rdma{nic}/device
            ls net/eth{nic} {numa_node}
            # udev would now name the device after its PCI slot, had the user not named it.
            /usr/lib/udev/rdma_rename rdma{nic} NAME_FALLBACK || [ $? != 127 ]
            ibv_devinfo -d rdma{nic} | grep 'vendor_id:.*0xffffff'""")
    # The namespace has a copy of each device, with the same parent.
    guest.run("""
        ip netns add other
        ip netns exec other ls /sys/class/infiniband/rdma1/device/net
        rping -s -a 10.0.1.1 &>/dev/null &
        until rdma resource show cm_id | grep -q LISTEN; do kill -0 $!; done
        echo 1 >/sys/class/net/eth1/device/remove
        [ ! -L /sys/class/infiniband/rdma1 ]
        ip netns del other
        kill $! || true""")


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"ROXE_VM_NICS": "ne2000"}, "not 'ne2000'"),
        ({"ROXE_VM_NICS": "igb,igb"}, "each once"),
        ({"ROXE_VM_CAPTURE": "/no/such"}, "/no/such"),
        ({"ROXE_VM_NICS": "igb", "ROXE_VM_LINK": ""}, "need ROXE_VM_LINK"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, env, cause):
    env = {**os.environ, "ROXE_VM_LINK": f"listen:{tmp_path}/cable", **env}
    result = subprocess.run([VM, "true"], capture_output=True, text=True, env=env)
    assert result.returncode == 125 and cause in result.stderr
