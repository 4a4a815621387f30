// SPDX-License-Identifier: GPL-2.0

//! Each error of RC: its NAK, its completions, its event, its counter and the states after it.

use crate::script::*;
use roxe_simulator::memory::BASE;

const INVALID: Syndrome = Syndrome::InvalidRequest;
const ACCESS: Syndrome = Syndrome::RemoteAccess;
const MISUSE: Event = Event::Access(None);
const DENIED: Event = Event::Access(Some(Denial {
    key: Key(BAD_KEY.0),
    reason: Reason::UnknownKey,
}));

/// Returns memory that the QP in [`refused`] has.
fn area(len: u32) -> Span {
    Span {
        addr: BASE,
        ..remote(len)
    }
}

/// Asserts that the last of `packets` draws `nak` and `event`, and fails the QP.
#[track_caller]
fn refused(mut qp: Qp, packets: &[Run], nak: Syndrome, event: Event) -> Qp {
    qp.zeros(1024);
    let wrong = packets.last().unwrap();
    let answer = qp.feed(packets).pop().unwrap();
    assert_eq!(answer.psn, wrong.psn);
    assert!(
        matches!(answer.body, Body::Ack(syndrome, _) if syndrome == nak),
        "{answer:?}"
    );
    assert_eq!(qp.host.events, [event]);
    assert!(qp.in_error);
    assert_eq!(qp.feed(&[*wrong]), []);
    qp
}

/// Sends a request and a SEND after it on every setup. Asserts how each side's queues end.
#[track_caller]
fn fails(prepare: impl Fn(&mut Pair), status: Status, receives: &[Status]) -> Pair {
    let [.., pair] = [Setup::Direct, Setup::Packets, Setup::Link].map(|setup| {
        let mut pair = pair(RC);
        pair.setup = setup;
        prepare(&mut pair);
        pair.a.send(SEND, 1);
        pair.run_until_idle();
        assert_eq!(pair.a.statuses(), [status, Status::Flushed]);
        assert_eq!(pair.b.receive_statuses(), receives);
        assert!(pair.a.in_error);
        pair
    });
    pair
}

#[test]
fn bad_opcode_or_sequence_is_an_invalid_request() {
    let begin = first(0, write(area(600)));
    let sequences: [&[Run]; 7] = [
        &[only(0, Body::Reserved(0x15), 0)],
        &[middle(0, SEND)],
        &[last(0, write(area(1)), 1)],
        &[begin, first(1, write(area(600)))],
        &[begin, last(1, SEND, 1)],
        &[begin, only(1, Body::Read(area(1)), 0)],
        &[only(
            0,
            Body::Flush(
                area(8),
                Flush {
                    placement: 0,
                    ..FLUSH
                },
            ),
            0,
        )],
    ];
    for packets in sequences {
        refused(Qp::new(RC), packets, INVALID, Event::InvalidRequest);
    }
}

#[test]
fn error_within_a_send_is_reported_on_its_receive() {
    let mut qp = Qp::new(RC);
    qp.post_recv(600);
    assert_eq!(
        qp.answers(&[first(0, SEND), first(1, SEND)]),
        [(psn(1), INVALID)]
    );
    assert_eq!(qp.receive_statuses(), [Status::RemoteInvalidRequest]);
    assert_eq!(qp.host.events, []);
}

#[test]
fn access_flags_bar_each_operation_before_any_other_check() {
    let target = bad(area(8).skip(1));
    let cases = [
        (write_immediate(target), Access::REMOTE_WRITE),
        (Body::Read(target), Access::REMOTE_READ),
        (add(target), Access::REMOTE_ATOMIC),
        (
            Body::Atomic(target, Atomic::Write([0; 8])),
            Access::REMOTE_WRITE,
        ),
        (Body::Flush(target, FLUSH), Access::FLUSH_GLOBAL),
    ];
    for (body, right) in cases {
        let qp = qp!(access: Access(Access::REMOTE.0 & !right.0));
        refused(qp, &[only(0, body, 0)], INVALID, Event::InvalidRequest);
    }
}

#[test]
fn missing_receive_comes_before_length_and_key() {
    let packet = only(0, write_immediate(bad(area(9))), 8);
    assert_eq!(
        Qp::new(RC).answers(&[packet]),
        [(psn(0), Syndrome::Rnr(12))]
    );
}

#[test]
fn alignment_comes_before_the_key() {
    let target = bad(area(12).skip(4));
    refused(Qp::new(RC), &[only(0, add(target), 0)], INVALID, MISUSE);
}

#[test]
fn too_many_reads_are_an_invalid_request() {
    let reads = [0, 1, 2].map(|n| only(n, Body::Read(area(8)), 0));
    let qp = refused(qp!(max_dest_rd_atomic: 2), &reads, INVALID, MISUSE);
    assert_eq!(qp.count(Counter::RxReadRequests), 2);
    refused(qp!(max_dest_rd_atomic: 0), &reads[..1], INVALID, MISUSE);
}

#[test]
fn wrong_lengths_are_an_invalid_request() {
    let body = |len| write(area(len));
    let sequences: [&[Run]; 9] = [
        &[only(0, write(bad(area(8))), 7)],
        &[only(0, body(8), 9)],
        &[only(0, body(257), 257)],
        &[Run {
            len: 255,
            ..first(0, body(600))
        }],
        &[first(0, body(256))],
        &[first(0, body(300)), last(1, body(300), 43)],
        &[first(0, body(300)), middle(1, body(300))],
        &[only(0, Body::Read(area(8)), 4)],
        &[only(0, Body::Read(area((1 << 31) + 1)), 0)],
    ];
    for packets in sequences {
        refused(Qp::new(RC), packets, INVALID, MISUSE);
    }
}

#[test]
fn last_packet_may_not_be_empty() {
    let mut qp = Qp::new(RC);
    qp.post_recv(600);
    assert_eq!(
        qp.answers(&[first(0, SEND), last(1, SEND, 0)]),
        [(psn(1), INVALID)]
    );
}

#[test]
fn bad_rkey_is_an_access_error() {
    let target = bad(area(8));
    let packets = [
        only(0, write(target), 8),
        first(0, write_immediate(bad(area(300)))),
        only(0, Body::Read(target), 0),
        only(0, add(target), 0),
        only(0, Body::Flush(target, FLUSH), 0),
    ];
    for packet in packets {
        let qp = refused(Qp::new(RC), &[packet], ACCESS, DENIED);
        assert_eq!(qp.count(Counter::RespRemoteAccessErrors), 1);
    }
}

#[test]
fn write_that_would_end_out_of_range_writes_nothing() {
    let prepare = |pair: &mut Pair| {
        let len = 601;
        let target = pair.b.zeros(600);
        pair.a.send(write(Span { len, ..target }), len);
    };
    let pair = fails(prepare, Status::RemoteAccess, &[]);
    assert_eq!(pair.b.host.memory.bytes, [0; 600]);
    assert_eq!(pair.a.count(Counter::ReqRemoteAccessErrors), 1);
}

#[test]
fn key_that_dies_within_a_write_stops_it() {
    let mut qp = Qp::new(RC);
    let target = qp.zeros(300);
    let body = write(qp.host.memory.grant(target, Access::REMOTE_WRITE));
    qp.feed(&[first(0, body)]);
    qp.host.memory.grants.clear();
    assert_eq!(qp.answers(&[last(1, body, 44)]), [(psn(1), ACCESS)]);
    assert_eq!(qp.host.memory.get(target.skip(256)), [0; 44]);
}

#[test]
fn key_that_dies_before_the_reply_fails_a_read_but_not_its_duplicate() {
    for duplicate in [false, true] {
        let mut qp = Qp::new(RC);
        let source = qp.zeros(8);
        let read = only(
            0,
            Body::Read(qp.host.memory.grant(source, Access::REMOTE_READ)),
            0,
        );
        if duplicate {
            qp.feed(&[read]);
        }
        qp.receive(&read, &[]);
        qp.host.memory.grants.clear();
        assert_eq!(
            qp.answers(&[]).pop(),
            (!duplicate).then_some((psn(0), ACCESS))
        );
        assert_eq!(qp.in_error, !duplicate);
    }
}

#[test]
fn bad_rkey_with_immediate_is_reported_on_the_receive() {
    let prepare = |pair: &mut Pair| {
        pair.b.post_recv(8);
        pair.a.send(write_immediate(bad(area(8))), 8);
    };
    let pair = fails(prepare, Status::RemoteAccess, &[Status::LocalAccess]);
    assert_eq!(pair.b.host.events, []);
}

#[test]
fn send_beyond_the_buffer_is_a_length_error() {
    let prepare = |pair: &mut Pair| {
        pair.b.post_recv(599);
        pair.b.post_recv(600);
        pair.a.send(SEND, 600);
    };
    let receives = [Status::LocalLength, Status::Flushed];
    let pair = fails(prepare, Status::RemoteInvalidRequest, &receives);
    assert_eq!(pair.a.count(Counter::ReqRemoteInvalidRequest), 1);
    assert_eq!(pair.b.count(Counter::RespLocalLengthError), 1);
}

#[test]
fn bad_receive_is_a_remote_operation_error() {
    let cases = [
        (Ok(bad(area(8))), Status::LocalProtection),
        (Err(Cause::TooManySges), Status::LocalQpOperation),
    ];
    for (receive, status) in cases {
        let prepare = |pair: &mut Pair| {
            pair.b.host.receives.push_back(receive);
            pair.a.send(SEND, 8);
        };
        assert!(
            fails(prepare, Status::RemoteOperation, &[status])
                .b
                .in_error
        );
    }
}

#[test]
fn only_the_written_part_of_a_receive_needs_a_key() {
    let mut qp = Qp::new(RC);
    qp.zeros(8);
    qp.host.receives.push_back(Ok(area(4096)));
    qp.feed(&[only(0, SEND, 8)]);
    assert_eq!(qp.receive_statuses(), [OK]);
}

#[test]
fn bad_key_to_invalidate_draws_no_nak() {
    let prepare = |pair: &mut Pair| {
        pair.b.post_recv(8);
        pair.a.send(Body::Send(Notice::Invalidate(BAD_KEY)), 8);
    };
    let pair = fails(prepare, Status::RetryExceeded, &[Status::Bind]);
    assert_eq!(pair.b.count(Counter::SentPackets), 0);
}

#[test]
fn local_error_waits_its_turn_and_sends_nothing() {
    let cases = [
        (Work::Message(SEND), Status::LocalProtection),
        (Work::Invalid(Cause::MessageTooLong), Status::LocalLength),
        (
            Work::Invalid(Cause::BadAddressHandle),
            Status::LocalQpOperation,
        ),
        (Work::Local(KeyChange::Invalidate(BAD_KEY)), Status::Bind),
    ];
    for (work, status) in cases {
        let mut qp = Qp::new(RC);
        qp.send(SEND, 1);
        qp.post(work, bad(area(1)));
        qp.send(SEND, 1);
        assert_eq!(psns(&qp.output()), [0]);
        assert_eq!(qp.wait(TIMEOUT), [0]);
        assert_eq!(qp.feed(&[ack(0)]), []);
        assert_eq!(qp.statuses(), [OK, status, Status::Flushed]);
    }
}

#[test]
fn buffer_of_a_reply_is_checked_last() {
    for (target, status) in [
        (area(8), Status::LocalProtection),
        (bad(area(8)), Status::RemoteAccess),
    ] {
        for body in [Body::Read(target), add(target)] {
            let prepare = |pair: &mut Pair| {
                pair.b.zeros(8);
                pair.a.post(Work::Message(body), bad(area(8)));
            };
            assert_eq!(
                fails(prepare, status, &[]).b.in_error,
                target.key == BAD_KEY
            );
        }
    }
}

#[test]
fn response_of_the_wrong_kind_or_length_is_a_bad_response() {
    let value = only(0, Body::AtomicAck(0, Msn::new(0)), 0);
    let cases = [
        (SEND, only(0, DATA, 8)),
        (SEND, value),
        (add(remote(8)), only(0, DATA, 8)),
        (Body::Read(remote(8)), value),
        (Body::Read(remote(8)), only(0, DATA, 7)),
        (Body::Read(remote(8)), only(0, DATA, 9)),
        (Body::Read(remote(8)), first(0, DATA)),
    ];
    for (body, response) in cases {
        let mut qp = Qp::new(RC);
        qp.send(body, 8);
        qp.output();
        qp.feed(&[response]);
        assert_eq!(qp.statuses(), [Status::BadResponse]);
        assert_eq!(qp.buffer(0), pattern(8));
    }
}

#[test]
fn error_state_flushes_a_receive_in_use_and_answers_no_more() {
    let mut qp = Qp::new(RC);
    qp.post_recv(600);
    qp.receive(&first(0, SEND), &[0; 256]);
    qp.in_error = true;
    assert_eq!(qp.output(), []);
    assert_eq!(qp.receive_statuses(), [Status::Flushed]);
}
