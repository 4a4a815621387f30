// SPDX-License-Identifier: GPL-2.0

//! Packets as bytes.

use crate::for_seeds;
use roxe_simulator::{frame, fuzz::Input, prelude::*};
use std::fs;

/// Returns any run that a QP might send, and its payload and MTU.
pub fn any_run(rng: &mut Rng) -> (Packet, Vec<u8>, Mtu) {
    let mtu = Mtu::from_code(rng.pick(&[1, 1, 1, 2, 3, 4, 5])).unwrap();
    let len = rng.between(0, mtu.span(4)) >> rng.pick(&[0, 0, 4, 12]);
    let service = rng.pick(&[Service::Rc, Service::Rc, Service::Uc, Service::Ud]);
    let bytes = rng.bytes(64);
    let mut input = Input(&bytes);
    let body = match service {
        Service::Rc if rng.chance(40) => input.response(),
        _ => input.request(service, len),
    };
    let run = input.run(Psn::new(rng.bits() as u32), body, len, mtu);
    let mut packet = frame::address(run, service, rng.chance(50));
    packet.destination = Qpn::new(rng.bits() as u32);
    [packet.envelope.traffic_class, packet.envelope.hop_limit, ..] = rng.bits().to_le_bytes();
    (packet, rng.bytes(run.len), mtu)
}

pub fn any_frame(rng: &mut Rng) -> Vec<u8> {
    let (packet, payload, mtu) = any_run(rng);
    let frames = frame::split(packet, &payload, mtu);
    frames.last().unwrap().1
}

/// Clears the headers that a packet in this place does not carry.
fn carried(mut run: Run) -> Run {
    match &mut run.body {
        Body::Send(notice) if !run.last => *notice = Notice::None,
        Body::ReadResponse(msn) if !run.first && !run.last => *msn = Msn::default(),
        Body::Write { target, immediate } => {
            *target = if run.first { *target } else { Span::default() };
            *immediate = immediate.filter(|_| run.last);
        }
        _ => {}
    }
    run
}

fn ipv4(body: Body, payload: &[u8]) -> Vec<u8> {
    let len = payload.len() as u32;
    let run = Run {
        len,
        ..Run::only(Psn::new(1), body)
    };
    frame::encode(&frame::address(run, Service::Rc, false), payload)
}

#[test]
fn packets_of_a_run_parse_back_and_add_up_to_its_wire_length() {
    for_seeds(20_000, |rng| {
        let (whole, payload, mtu) = any_run(rng);
        let (mut joined, mut total) = (Vec::new(), 0);
        for (run, bytes) in frame::split(whole, &payload, mtu) {
            let (packet, part) = frame::parse(&bytes).unwrap();
            assert_eq!(
                packet,
                Packet {
                    run: carried(run),
                    ..whole
                }
            );
            joined.extend_from_slice(part);
            total += bytes.len();
        }
        assert_eq!(joined, payload);
        assert_eq!(whole.wire_len() as usize, total);
    });
}

#[test]
fn ipv4_header_has_a_valid_checksum_and_forbids_fragments() {
    for_seeds(2000, |rng| {
        let bytes = any_frame(rng);
        if bytes[0] == 0x45 {
            let words = bytes[..20]
                .chunks(2)
                .map(|w| u32::from(u16::from_be_bytes([w[0], w[1]])));
            assert_eq!(words.sum::<u32>() % 0xffff, 0);
            assert_eq!(bytes[6..8], [0x40, 0]);
        }
    });
}

#[test]
fn icrc_covers_all_but_what_routers_change() {
    for_seeds(20_000, |rng| {
        let mut bytes = any_frame(rng);
        let at = rng.between(0, bytes.len().min(100) as u32 - 1) as usize;
        let bit = 1 << rng.between(0, 7);
        let variant = match bytes[0] {
            0x45 => matches!(at, 1 | 8 | 10 | 11 | 26 | 27 | 32),
            _ => matches!(at, 1..=3 | 7 | 46 | 47 | 52) || (at == 0 && bit < 0x10),
        };
        bytes[at] ^= bit;
        assert_eq!(frame::verify(&bytes), variant);
    });
}

#[test]
fn truncated_packet_is_malformed() {
    for_seeds(5000, |rng| {
        let bytes = any_frame(rng);
        let len = rng.between(0, bytes.len() as u32 - 1) as usize;
        assert_eq!(frame::parse(&bytes[..len]), Err(Counter::DropMalformed));
    });
}

#[test]
fn each_bad_field_has_its_counter() {
    let cases = [
        ("IP options", 0, 0x46, Counter::DropMalformed),
        ("a fragment", 6, 0x20, Counter::DropMalformed),
        ("TCP", 9, 6, Counter::DropMalformed),
        ("another port", 23, 0, Counter::DropMalformed),
        ("the UDP length", 25, 0, Counter::DropMalformed),
        ("no room for a RETH", 28, 0x0a, Counter::DropMalformed),
        ("no room for the pad", 29, 0x10, Counter::DropMalformed),
        ("a UC READ", 28, 0x2c, Counter::DropTransport),
        ("XRC", 28, 0xa4, Counter::DropTransport),
        ("a short CNP", 28, 0x81, Counter::DropMalformed),
        ("the version", 29, 1, Counter::DropVersion),
        ("the P_Key", 31, 0xfe, Counter::DropPkey),
    ];
    for (what, at, value, counter) in cases {
        let mut bytes = ipv4(Body::Send(Notice::None), &[]);
        bytes[at] = value;
        assert_eq!(frame::parse(&bytes), Err(counter), "{what}");
    }
}

#[test]
fn acknowledgement_with_a_payload_is_malformed() {
    let msn = Msn::new(1);
    for body in [Body::Ack(Syndrome::Ack, msn), Body::AtomicAck(7, msn)] {
        assert_eq!(
            frame::parse(&ipv4(body, b"more")),
            Err(Counter::DropMalformed)
        );
    }
}

#[test]
fn extension_headers_lie_as_the_specification_has_them() {
    let span = Span {
        addr: 0x0102_0304_0506_0708,
        key: Rkey(0x1112_1314),
        len: 8,
    };
    let (address, msn) = ("0102030405060708 11121314", Msn::new(0x21_2223));
    let (compare, swap) = (0x31, 0x32);
    let flush = Flush {
        placement: 2,
        selectivity: 1,
    };
    let (target, immediate) = (span, Some([1, 2, 3, 4]));
    let cases = [
        (
            Body::Write { target, immediate },
            0x0b,
            "@ 00000008 01020304",
        ),
        (Body::Ack(Syndrome::Rnr(14), msn), 0x11, "2e212223"),
        (
            Body::AtomicAck(0x31, msn),
            0x12,
            "1f212223 0000000000000031",
        ),
        (
            Body::Atomic(span, Atomic::CompareSwap { compare, swap }),
            0x13,
            "@ 0000000000000032 0000000000000031",
        ),
        (
            Body::Atomic(span, Atomic::FetchAdd(0x31)),
            0x14,
            "@ 0000000000000031 0000000000000000",
        ),
        (Body::Send(Notice::Invalidate(span.key)), 0x17, "11121314"),
        (Body::Flush(span, flush), 0x1c, "00000012 @ 00000008"),
        (
            Body::Atomic(span, Atomic::Write(*b"12345678")),
            0x1d,
            "@ 00000008 3132333435363738",
        ),
    ];
    for (body, opcode, headers) in cases {
        let bytes = ipv4(body, &[]);
        let headers = from_hex(&headers.replace('@', address).replace(' ', ""));
        assert_eq!(
            (bytes[28], &bytes[40..bytes.len() - 4]),
            (opcode, &headers[..])
        );
    }
}

fn from_hex(hex: &str) -> Vec<u8> {
    let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
    (0..hex.len()).step_by(2).map(byte).collect()
}

#[test]
fn packets_of_other_implementations_parse_and_verify() {
    parse_and_verify(include_str!("vectors.txt"));
}

#[test]
#[ignore = "needs ../shared/roce-vectors.txt, whose captures are not ours to ship"]
fn packets_of_other_adapters_parse_and_verify() {
    let path = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../../../shared/roce-vectors.txt"
    );
    parse_and_verify(&fs::read_to_string(path).expect(path));
}

/// The text has a packet on each line: a label first, and the bytes in hex last.
fn parse_and_verify(text: &str) {
    let lines = Vec::from_iter(
        text.lines()
            .filter(|l| !l.starts_with('#') && l.contains('|')),
    );
    assert!(!lines.is_empty());
    for line in lines {
        let fields = Vec::from_iter(line.split('|').map(str::trim));
        let (label, bytes) = (fields[0], from_hex(fields.last().unwrap()));
        assert!(frame::verify(&bytes), "{label}");
        let (packet, payload) = frame::parse(&bytes).expect(label);
        if label.ends_with("cnp") {
            let (ours, at) = (frame::encode(&packet, payload), bytes.len() - 32);
            assert_eq!(packet.run.body, Body::Congestion, "{label}");
            assert_eq!(ours[at..at + 28], bytes[at..at + 28], "{label}");
            continue;
        }
        let operation = match packet.run.body {
            Body::Send(_) | Body::Datagram { .. } => "send",
            Body::Write { .. } => "write",
            Body::Read(_) => "read",
            Body::Ack(Syndrome::Ack, _) => "ack",
            Body::Ack(Syndrome::Sequence, _) => "nak-sequence",
            Body::Ack(Syndrome::RemoteAccess, _) => "nak-access",
            _ => "",
        };
        let version = if packet.envelope.is_ipv4() { 4 } else { 6 };
        let meaning = format!("v{version}-{:?}-{operation}", packet.service).to_lowercase();
        assert!(label.starts_with(&meaning), "{label} parses as {meaning}");
        assert_eq!(
            frame::encode(&packet, payload).len(),
            bytes.len(),
            "{label}"
        );
    }
}
