// SPDX-License-Identifier: GPL-2.0

//! UC and UD.

use crate::script::*;
use roxe_simulator::frame;

const UC: Attributes = Attributes {
    service: Service::Uc,
    ..RC
};
const UD: Attributes = Attributes {
    service: Service::Ud,
    ..RC
};

fn datagram(qkey: u32) -> Body {
    Body::Datagram {
        qkey,
        source: Qpn::new(0x22),
        immediate: Some(*b"imm!"),
    }
}

fn lengths(qp: &Qp) -> Vec<u32> {
    qp.host
        .received
        .iter()
        .map(|result| result.unwrap().len)
        .collect()
}

#[test]
fn sends_complete_once_transmitted() {
    for (attributes, body, packets) in [(UC, SEND, 1000), (UD, datagram(0), 1)] {
        let mut qp = Qp::new(attributes);
        qp.send(body, 256 * packets);
        let sent = qp.output();
        assert_eq!(psns(&sent), Vec::from_iter(0..packets));
        assert!(sent.iter().all(|packet| !packet.ack_request));
        assert_eq!(qp.statuses(), [OK]);
        assert_eq!(qp.deadline(), None);
    }
}

#[test]
fn a_stalled_receiver_delays_only_its_receives() {
    for setup in [Setup::Direct, Setup::Link] {
        for (attributes, body, len) in [(UC, SEND, 700), (UD, datagram(RC.qkey), 200)] {
            let mut pair = pair(attributes);
            (pair.setup, pair.b.host.stalled_until) = (setup, Time(1_000_000));
            for _ in 0..2 {
                pair.b.post_recv(700);
                pair.a.send(body, len);
            }
            pair.run_until(Time(900_000));
            assert_eq!(pair.a.statuses(), [OK, OK]);
            assert_eq!(pair.b.receive_statuses(), []);
            pair.run_until_idle();
            assert_eq!(pair.b.receive_statuses(), [OK, OK]);
        }
    }
}

#[test]
fn uc_loss_costs_one_message_and_its_receive_is_reused() {
    for lost in 0..3 {
        let mut pair = pair(UC);
        let buffer = pair.b.post_recv(700);
        pair.link.drop_next(move |run| run.psn == psn(lost));
        pair.a.send(SEND, 700);
        pair.a.send(SEND, 300);
        pair.run_until_idle();
        assert_eq!(lengths(&pair.b), [300]);
        assert_eq!(pair.b.host.memory.get(buffer.take(300)), pattern(300));
        assert_eq!(pair.b.count(Counter::SentPackets), 0);
    }
}

#[test]
fn uc_message_may_start_at_any_psn() {
    let mut qp = Qp::new(UC);
    qp.post_recv(300);
    qp.post_recv(300);
    assert_eq!(
        qp.feed(&[only(90, SEND, 5), first(-9, SEND), last(-8, SEND, 1)]),
        []
    );
    assert_eq!(lengths(&qp), [5, 257]);
}

#[test]
fn uc_broken_sequence_abandons_the_message() {
    let mut qp = Qp::new(UC);
    qp.post_recv(600);
    qp.feed(&[
        first(0, SEND),
        middle(1, write(remote(0))),
        last(1, SEND, 1),
    ]);
    assert_eq!(lengths(&qp), []);
    assert_eq!(qp.count(Counter::DropOutOfSequence), 2);
    assert!(!qp.in_error);
}

#[test]
fn uc_drops_what_it_cannot_take_and_stays_up() {
    let mut qp = Qp::new(UC);
    let target = qp.zeros(8);
    assert_eq!(qp.feed(&[first(0, SEND), last(1, SEND, 1)]), []);
    assert_eq!(qp.count(Counter::OutOfBuffer), 1);
    qp.post_recv(8);
    qp.feed(&[only(2, write_immediate(bad(target)), 8), only(3, SEND, 9)]);
    assert_eq!(
        (qp.count(Counter::DropAccess), qp.count(Counter::DropLength)),
        (1, 1)
    );
    qp.feed(&[only(4, write_immediate(target), 8)]);
    assert_eq!(lengths(&qp), [8]);
    assert_eq!(qp.count(Counter::RxWriteRequests), 1);
    assert_eq!(qp.host.events, []);
}

#[test]
fn bad_receive_fails_an_unreliable_qp_too() {
    for (attributes, body) in [(UC, SEND), (UD, datagram(UD.qkey))] {
        let mut qp = Qp::new(attributes);
        qp.host.receives.push_back(Ok(bad(remote(64))));
        assert_eq!(qp.feed(&[only(0, body, 8)]), []);
        assert_eq!(qp.receive_statuses(), [Status::LocalProtection]);
        assert!(qp.in_error);
    }
}

#[test]
fn send_error_stops_only_the_send_queue_until_it_is_resumed() {
    for (attributes, body) in [(UC, SEND), (UD, datagram(UD.qkey))] {
        let mut qp = Qp::new(attributes);
        qp.post(Work::Invalid(Cause::DatagramTooLong), Span::default());
        qp.send(body, 1);
        qp.post_recv(64);
        assert_eq!(qp.output(), []);
        qp.feed(&[only(0, body, 1)]);
        assert_eq!(qp.receive_statuses(), [OK]);
        qp.requester.resume();
        qp.send(body, 1);
        assert_eq!(psns(&qp.output()), [0]);
        assert_eq!(qp.statuses(), [Status::LocalLength, Status::Flushed, OK]);
    }
}

#[test]
fn datagram_follows_its_ip_header_in_the_buffer() {
    for (ipv6, zeros) in [(true, 0), (false, 20)] {
        let mut qp = Qp::new(UD);
        let buffer = qp.post_recv(45);
        let packet = frame::address(only(77, datagram(UD.qkey), 5), Service::Ud, ipv6);
        let bytes = frame::encode(&packet, b"hello");
        qp.receive_frame(&bytes);
        let expected = [&[0; 20][..zeros], &bytes[..40 - zeros], b"hello"].concat();
        assert_eq!(qp.host.memory.get(buffer), expected);
        assert_eq!(lengths(&qp), [45]);
        assert_eq!(
            qp.host.received[0].unwrap().notice,
            Notice::Immediate(*b"imm!")
        );
    }
}

#[test]
fn dropped_datagram_keeps_the_receive() {
    let mut qp = Qp::new(UD);
    let good = datagram(UD.qkey);
    qp.feed(&[only(0, good, 8)]);
    qp.post_recv(48);
    qp.feed(&[only(0, datagram(1), 8), only(0, good, 9), only(0, good, 8)]);
    let counters = [Counter::OutOfBuffer, Counter::DropQkey, Counter::DropLength];
    assert_eq!(counters.map(|counter| qp.count(counter)), [1; 3]);
    assert_eq!(lengths(&qp), [48]);
}
