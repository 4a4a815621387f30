# SPDX-License-Identifier: GPL-2.0
"""UD multicast."""

import errno

import pytest
from support.command import run
from support.names import GRH, QKEY, Status, Type
from support.requests import Destination, pattern, send
from support.verbs import Qp, refused

GROUPS = {4: "239.7.7.7", 6: "ff0e::7:7"}
both_families = pytest.mark.parametrize("ip", [4, 6])


def member(host, group, **values):
    qp = Qp(host, Type.UD).connect(**values)
    assert qp.attach(group) == 0
    return qp


@both_families
def test_each_member_gets_one_copy(client, server, ip):
    group = GROUPS[ip]
    sender, remote, twice = member(client, group), member(server, group), member(server, group)
    assert twice.attach(group) == 0
    stranger, gone = member(server, group, qkey=QKEY + 1), member(server, group)
    assert gone.detach(group) == 0
    members = [sender, remote, twice]
    inboxes = {qp: qp.host.memory(GRH + 100) for qp in [*members, stranger, gone]}
    for qp, inbox in inboxes.items():
        qp.recv(inbox, times=4)

    source, to = client.memory(pattern(100)), Destination(client.ah(group), 0xFFFFFF)
    sender.post(send(source, imm=1, to=to), send(source, imm=2, to=to))
    for qp in members:
        got = [(c.status, c.word, c.src_qp) for c in qp.rcq.wait(2)]
        assert got == [(Status.SUCCESS, word, sender.number) for word in (1, 2)]
        assert inboxes[qp][GRH:].data == source.data
    assert [qp.rcq.poll() for qp in inboxes] == [[]] * 5


@both_families
def test_the_netdev_is_in_the_group_while_any_qp_is(host, ip):
    def joined():
        return GROUPS[ip] in run("ip", "maddress", "show", "dev", host.device.netdev.name).split()

    first, second = member(host, GROUPS[ip]), member(host, GROUPS[ip])
    assert first.detach(GROUPS[ip]) == 0
    assert joined()
    assert second.detach(GROUPS[ip]) == 0
    assert not joined()


def test_an_attached_qp_cannot_be_destroyed_and_keeps_working(host):
    qp = member(host, GROUPS[4])
    with refused(errno.EBUSY):
        qp.close()
    qp.recv(host.memory(GRH))
    qp.do(send(to=Destination(host.ah(GROUPS[4]), 0xFFFFFF)))
    assert qp.rcq.next().status == Status.SUCCESS


def test_a_second_lid_cannot_keep_a_qp_attached_for_ever(host):
    qp = member(host, GROUPS[4])
    again = qp.attach(GROUPS[4], lid=0xC001)
    assert qp.detach(GROUPS[4]) == 0
    qp.detach(GROUPS[4], lid=0xC001)
    qp.close()
    assert again == errno.EEXIST


def test_bad_attachments_are_refused(host):
    assert Qp(host, Type.RC).attach(GROUPS[6]) == errno.EINVAL
    assert Qp(host, Type.UD).attach(host.device.address(6)) == errno.EINVAL
    assert Qp(host, Type.UD).detach(GROUPS[6]) == errno.EINVAL
