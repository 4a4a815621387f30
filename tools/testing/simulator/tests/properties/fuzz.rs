// SPDX-License-Identifier: GPL-2.0

//! A brief run of each fuzz entry point.

use crate::{faults::any_rule, for_seeds, wire::any_frame, wqe::any_slot};
use roxe_proto::request::Opcode;
use roxe_simulator::{fuzz, rng::Rng};

/// Changes a few of the first bytes, and sometimes the length.
fn mutate(rng: &mut Rng, mut bytes: Vec<u8>) -> Vec<u8> {
    for _ in 0..rng.between(0, 3) {
        let at = rng.between(0, bytes.len().min(90) as u32 - 1) as usize;
        bytes[at] = rng.bits() as u8 >> rng.pick(&[0, 3]);
    }
    if rng.chance(10) {
        bytes.resize(rng.between(0, 120) as usize, 0xff);
    }
    bytes
}

fn noise(rng: &mut Rng) -> Vec<u8> {
    let len = rng.between(0, 600);
    rng.bytes(len)
}

#[test]
fn packet_parser() {
    for_seeds(100_000, |rng| {
        let bytes = any_frame(rng);
        fuzz::packet(&mutate(rng, bytes));
    });
}

#[test]
fn responder() {
    for_seeds(30_000, |rng| fuzz::responder(&noise(rng)));
}

#[test]
fn requester() {
    for_seeds(30_000, |rng| fuzz::requester(&noise(rng)));
}

#[test]
fn wqe_validation() {
    for_seeds(100_000, |rng| {
        let opcode = Opcode(rng.between(0, 0x20));
        let slot = any_slot(rng, opcode);
        let sges = noise(rng).into_iter().map(|byte| byte.saturating_sub(0xf7));
        let mut bytes = [&rng.bytes(1)[..], &slot.request, &slot.dma].concat();
        bytes.extend(sges);
        fuzz::wqe(&mutate(rng, bytes));
    });
}

#[test]
fn rule_parser() {
    for_seeds(30_000, |rng| {
        let text = any_rule(rng).join(" ").into_bytes();
        fuzz::rules(&mutate(rng, text));
        fuzz::rules(&noise(rng));
    });
}
