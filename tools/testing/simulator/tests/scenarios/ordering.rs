// SPDX-License-Identifier: GPL-2.0

//! What the RC requester sends, and when.

use crate::script::*;
use roxe_proto::{number::MAX_MESSAGE, requester::Limit};

#[test]
fn messages_are_cut_at_the_mtu() {
    let mut qp = Qp::new(RC);
    for len in [0, 256, 257, 513] {
        qp.send(SEND, len).solicited = true;
    }
    let packets = qp.output();
    let shapes: Vec<_> = packets.iter().map(|p| (p.first, p.last, p.len)).collect();
    let (t, f) = (true, false);
    assert_eq!(
        shapes[..4],
        [(t, t, 0), (t, t, 256), (t, f, 256), (f, t, 1)]
    );
    assert_eq!(shapes[4..], [(t, f, 256), (f, f, 256), (f, t, 1)]);
    assert_eq!(psns(&packets), [0, 1, 2, 3, 4, 5, 6]);
    assert!(packets
        .iter()
        .all(|p| p.solicited == p.last && p.ack_request == p.last));
}

#[test]
fn read_takes_a_psn_for_each_response() {
    let mut qp = Qp::new(RC);
    for len in [0, 256, 700, 1] {
        qp.send(Body::Read(remote(len)), len);
    }
    assert_eq!(psns(&qp.output()), [0, 1, 2, 5]);
}

#[test]
fn longest_direct_read_has_half_of_the_psns_to_itself() {
    let mut qp = Qp::new(RC);
    qp.send(SEND, 1);
    qp.post(
        Work::Message(Body::Read(remote(MAX_MESSAGE))),
        remote(MAX_MESSAGE),
    );
    qp.send(SEND, 1);
    let limit = Limit {
        packets: 1,
        direct: true,
    };
    assert_eq!(psns(&qp.output_within(limit)), [0]);
    qp.receive(&ack(0), &[]);
    assert_eq!(psns(&qp.output_within(limit)), [1]);
    assert_eq!(qp.requester.snapshot().frontier, psn(1).advance(Psn::HALF));
}

#[test]
fn long_message_asks_for_acks_and_stops_at_the_window() {
    let mut qp = Qp::new(RC);
    qp.send(SEND, 1000 * 256);
    let mut packets = qp.output();
    assert_eq!(packets.len(), 256);
    packets.retain(|packet| packet.ack_request);
    assert_eq!(psns(&packets), [63, 127, 191, 255]);

    assert_eq!(qp.feed(&[ack(2)]), []);
    let packets = qp.feed(&[ack(19)]);
    assert_eq!(psns(&packets), Vec::from_iter(256..296));
    assert!(packets[39].ack_request);
}

#[test]
fn run_cut_short_beyond_the_window_still_asks_for_an_ack() {
    let mut qp = Qp::new(RC);
    qp.send(SEND, 1000 * 256);
    let limit = Limit {
        packets: 512,
        direct: true,
    };
    let (outgoing, _) = qp.next_request(limit).unwrap().unwrap();
    qp.requester.sent(&mut qp.host, &outgoing, 300);
    assert_eq!(qp.output(), [middle(300, SEND)]);
}

#[test]
fn ack_covers_all_up_to_its_psn() {
    let mut qp = Qp::new(RC);
    start_sends(&mut qp, &[1, 1, 300]);
    qp.feed(&[ack(2)]);
    assert_eq!(qp.statuses(), [OK; 2]);
    qp.feed(&[ack(3)]);
    assert_eq!(qp.statuses(), [OK; 3]);
}

#[test]
fn read_response_acknowledges_earlier_sends() {
    let mut qp = Qp::new(RC);
    qp.send(SEND, 1);
    qp.send(Body::Read(remote(4)), 4);
    qp.output();
    qp.feed(&[only(1, DATA, 4)]);
    assert_eq!(qp.statuses(), [OK; 2]);
    assert_eq!(qp.buffer(1), [0xa5; 4]);
}

#[test]
fn stale_unsent_and_reserved_responses_are_ignored() {
    let mut qp = Qp::new(RC);
    start_sends(&mut qp, &[1]);
    let ignored = [
        ack(-1),
        ack(1),
        aeth(-1, Syndrome::Sequence),
        aeth(1, Syndrome::RemoteAccess),
        aeth(0, Syndrome::Reserved(0x64)),
    ];
    assert_eq!(qp.feed(&ignored), []);
    assert_eq!(qp.statuses(), []);
    assert_eq!(qp.count(Counter::DropResponse), 5);
    assert_eq!(qp.count(Counter::PacketSeqErr), 0);
}

#[test]
fn read_depth_blocks_the_queue() {
    let kinds = [
        (Body::Read(remote(8)), 8),
        (add(remote(8)), 8),
        (Body::Atomic(remote(8), Atomic::Write([1; 8])), 0),
        (Body::Flush(remote(8), FLUSH), 0),
    ];
    for (body, len) in kinds {
        let mut qp = qp!(max_rd_atomic: 2);
        qp.send(Body::Read(remote(8)), 8);
        qp.send(body, len);
        qp.send(body, len);
        qp.send(SEND, 1);
        assert_eq!(psns(&qp.output()), [0, 1]);
        assert_eq!(psns(&qp.feed(&[only(0, DATA, 8)])), [2, 3]);
    }
}

#[test]
fn read_depth_of_zero_acts_as_one() {
    let mut qp = qp!(max_rd_atomic: 0);
    qp.send(add(remote(8)), 8);
    qp.send(add(remote(8)), 8);
    assert_eq!(psns(&qp.output()), [0]);
}

#[test]
fn fence_waits_for_reads_but_not_for_sends() {
    let mut qp = Qp::new(RC);
    qp.send(SEND, 1);
    qp.send(Body::Read(remote(300)), 300).fence = true;
    qp.send(SEND, 1).fence = true;
    assert_eq!(psns(&qp.output()), [0, 1]);
    assert_eq!(qp.feed(&[first(1, DATA)]), []);
    assert_eq!(psns(&qp.feed(&[last(2, DATA, 44)])), [3]);
}

#[test]
fn invalidate_waits_for_earlier_requests() {
    let mut qp = Qp::new(RC);
    let key = qp.host.memory.grant(remote(8), Access::REMOTE).key;
    qp.send(SEND, 1);
    qp.change(KeyChange::Invalidate(key));
    qp.send(SEND, 1);
    assert_eq!(psns(&qp.output()), [0]);
    assert_eq!(qp.host.key_changes, []);
    assert_eq!(psns(&qp.feed(&[ack(0)])), [1]);
    assert_eq!(qp.host.key_changes, [KeyChange::Invalidate(key)]);
}

#[test]
fn registration_acts_at_once_and_completes_in_order() {
    let mut qp = Qp::new(RC);
    qp.send(SEND, 1);
    qp.change(Memory::registration(Rkey(0x901)));
    qp.send(SEND, 1);
    assert_eq!(psns(&qp.output()), [0, 1]);
    assert_eq!(qp.wait(TIMEOUT), [0, 1]);
    assert_eq!((qp.host.key_changes.len(), qp.statuses()), (1, vec![]));
    qp.feed(&[ack(0)]);
    assert_eq!(qp.statuses(), [OK; 2]);
}

#[test]
fn drain_finishes_what_has_begun() {
    let mut qp = Qp::new(RC);
    start_sends(&mut qp, &[257 * 256, 1]);
    qp.requester.set_draining(true);
    assert_eq!(psns(&qp.feed(&[ack(255)])), [256]);
    assert_eq!(qp.wait(TIMEOUT), [256]);
    assert!(!qp.requester.is_drained());
    assert_eq!(qp.feed(&[ack(256)]), []);
    assert!(qp.requester.is_drained());
    qp.requester.set_draining(false);
    assert_eq!(psns(&qp.output()), [257]);
}
