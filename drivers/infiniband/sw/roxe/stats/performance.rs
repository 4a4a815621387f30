// SPDX-License-Identifier: GPL-2.0

//! The performance management agent, from which the core makes `ports/1/counters/`.

use super::Counters;
use crate::prelude::*;
use roxe_kernel::rdma::Mad;

const CLASS_PERFORMANCE: u8 = 0x04;
const METHOD_GET: u8 = 0x01;
const METHOD_GET_RESPONSE: u8 = 0x81;
const STATUS_UNSUPPORTED: u64 = 0x000c;

const CLASS_PORT_INFO: u16 = 0x01;
const PORT_COUNTERS: u16 = 0x12;
const PORT_COUNTERS_EXTENDED: u16 = 0x1d;
/// 64-bit data and packet counters, without the split into unicast and multicast.
const EXTENDED_WIDTH_NO_IETF: u64 = 1 << 10;

const HEADER_LEN: usize = 24;
const DATA: usize = 64;

/// Writes a big-endian field of `len` bytes. A counter stops at its field's maximum.
fn put(mad: &mut Mad, offset: usize, len: usize, value: u64) {
    let most = u64::MAX >> 8usize.saturating_sub(len).saturating_mul(8);
    let bytes = value.min(most).to_le_bytes();
    let field = mad.iter_mut().skip(offset).take(len);
    field.rev().zip(bytes).for_each(|(to, from)| *to = from);
}

/// Answers a request to read performance counters, and passes any other MAD by. May sleep.
pub(crate) fn answer(counters: &Counters, request: &Mad) -> Option<Mad> {
    let [_, CLASS_PERFORMANCE, _, METHOD_GET, ..] = *request else {
        return None;
    };
    let mut reply: Mad = core::array::from_fn(|index| match index {
        3 => METHOD_GET_RESPONSE,
        ..HEADER_LEN => request.get(index).copied().unwrap_or(0),
        _ => 0,
    });
    let mut field =
        |offset: usize, len, value| put(&mut reply, DATA.saturating_add(offset), len, value);
    let total = |counter| counters.total(counter);
    // Data is counted in words of four bytes.
    let traffic = || {
        [
            total(Counter::SentBytes) / 4,
            total(Counter::ReceivedBytes) / 4,
            total(Counter::SentPackets),
            total(Counter::ReceivedPackets),
        ]
    };

    match u16::from_be_bytes([request[16], request[17]]) {
        CLASS_PORT_INFO => {
            // The base version and the class version are both 1.
            field(0, 2, 0x0101);
            field(2, 2, EXTENDED_WIDTH_NO_IETF);
        }
        PORT_COUNTERS => {
            let errors = total(Counter::DropIcrc).wrapping_add(total(Counter::DropMalformed));
            field(7, 1, total(Counter::LinkDowned));
            field(8, 2, errors);
            field(14, 2, total(Counter::SendErr));
            field(17, 1, total(Counter::DropPkey));
            for (offset, value) in [24, 28, 32, 36].into_iter().zip(traffic()) {
                field(offset, 4, value);
            }
        }
        PORT_COUNTERS_EXTENDED => {
            for (offset, value) in [8, 16, 24, 32].into_iter().zip(traffic()) {
                field(offset, 8, value);
            }
        }
        _ => put(&mut reply, 4, 2, STATUS_UNSUPPORTED),
    }
    Some(reply)
}
