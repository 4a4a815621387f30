// SPDX-License-Identifier: GPL-2.0

//! Packets that share their IP and UDP headers.

use crate::{for_seeds, wire::any_run};
use roxe_proto::wire::{
    batch::{self, Layout},
    mask, Middle, BTH_LEN, ICRC_SEED,
};
use roxe_simulator::{frame, prelude::*};

fn masked_headers(bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    let len = mask(&mut bytes).unwrap();
    bytes[..len].to_vec()
}

fn header_crc(bytes: &[u8]) -> u32 {
    frame::crc32(ICRC_SEED, &masked_headers(bytes))
}

#[test]
fn singling_out_gives_a_packet_its_lengths_and_its_id() {
    for_seeds(5000, |rng| {
        let (whole, payload, mtu) = any_run(rng);
        let frames: Vec<_> = frame::split(whole, &payload, mtu).collect();
        let shared = batch::shared_len(&frames[0].1).unwrap();
        for (index, (_, alone)) in frames.iter().enumerate() {
            let mut bytes = [&frames[0].1[..shared], &alone[shared..]].concat();
            batch::single_out(&mut bytes, index as u16, alone.len() as u16).unwrap();
            assert_eq!(frame::parse(&bytes), frame::parse(alone));
            assert!(!whole.envelope.is_ipv4() || bytes[4..6] == [0, index as u8]);
        }
    });
}

#[test]
fn middle_packets_follow_from_the_first_across_every_carry() {
    for_seeds(2000, |rng| {
        let below_carry = |rng: &mut Rng| (1u32 << rng.between(0, 24)).wrapping_sub(3);
        let (psn, id) = (Psn::new(below_carry(rng)), below_carry(rng) as u16);
        let ipv6 = rng.chance(30);
        let middle_packet = |index: u16| {
            let run = Run {
                len: 256,
                first: false,
                last: false,
                ..Run::only(psn.advance(index.into()), Body::Send(Notice::None))
            };
            let packet = frame::address(run, Service::Rc, ipv6);
            let mut bytes = frame::encode(&packet, &[7; 256]);
            batch::single_out(&mut bytes, id.wrapping_add(index), packet.wire_len() as u16);
            (packet, bytes)
        };
        let (packet, bytes) = middle_packet(0);
        let mut middle = Middle::of(&packet, &masked_headers(&bytes), header_crc(&bytes)).unwrap();
        for index in 1..8 {
            let (_, bytes) = middle_packet(index);
            middle.advance();
            assert_eq!(middle.crc(), header_crc(&bytes));
            assert_eq!(
                middle.bth(),
                bytes[batch::shared_len(&bytes).unwrap()..][..BTH_LEN]
            );
        }
    });
}

#[test]
fn only_plain_middle_packets_have_followers() {
    for_seeds(5000, |rng| {
        let (whole, payload, mtu) = any_run(rng);
        for (run, bytes) in frame::split(whole, &payload, mtu) {
            let middle = Middle::of(&Packet { run, ..whole }, &bytes, 0);
            assert!(middle.is_none() || !(run.first || run.last || run.ack_request));
        }
    });
}

#[test]
fn a_batch_splits_into_the_packets_that_it_took() {
    for_seeds(5000, |rng| {
        let (shared, usual) = (rng.pick(&[28, 48]), rng.pick(&[16, 96, 1040, 4112]));
        let (mut layout, mut taken) = (Layout::default(), Vec::new());
        for _ in 0..100 {
            let own = if rng.chance(3) {
                rng.between(16, 4200) as u16
            } else {
                usual
            };
            let next = layout.with(own + shared, shared);
            if taken.first() == Some(&own) {
                assert_eq!(next.is_some(), layout.room() > 0);
                let mut repeated = layout;
                repeated.repeat();
                assert!(next.is_none_or(|next| next == repeated));
            }
            if let Some(next) = next {
                layout = next;
                taken.push(own);
            }
        }
        let body = vec![0u8; usize::from(layout.size() - shared)];
        let stride = layout.stride().map_or(body.len(), |s| s.get().into());
        let split: Vec<_> = body.chunks(stride).map(|own| own.len() as u16).collect();
        assert_eq!(split, taken);
        let alone: u32 = taken.iter().map(|own| u32::from(own + shared)).sum();
        assert_eq!(layout.wire_len(), alone);
        assert!(layout.size() <= batch::MAX_LEN && layout.packets() <= batch::MAX_PACKETS);
    });
}
