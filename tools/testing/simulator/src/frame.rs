// SPDX-License-Identifier: GPL-2.0

//! Whole packets as bytes, put together and taken apart as the driver does it.

use crate::prelude::*;
use roxe_proto::wire::{mask, Envelope, ICRC_SEED, MAX_HEADERS};
use std::net::{Ipv4Addr, Ipv6Addr};

/// `TABLES[n][byte]` is the CRC-32 of `byte` followed by `n` zeros.
static TABLES: [[u32; 256]; 16] = {
    let mut tables = [[0; 256]; 16];
    let mut byte = 0;
    while byte < 256 {
        let (mut crc, mut bit) = (byte as u32, 0);
        while bit < 128 {
            crc = (crc >> 1) ^ ((crc & 1) * 0xedb8_8320);
            tables[bit / 8][byte] = crc;
            bit += 1;
        }
        byte += 1;
    }
    tables
};

/// Continues a CRC-32 over `bytes`.
pub fn crc32(crc: u32, bytes: &[u8]) -> u32 {
    let blocks = bytes.chunks_exact(16);
    let rest = blocks.remainder();
    let crc = blocks.fold(crc, |crc, block| {
        let block = u128::from_le_bytes(block.try_into().unwrap()) ^ u128::from(crc);
        let block = block.to_le_bytes();
        (0..16).fold(0, |sum, n| sum ^ TABLES[n][usize::from(block[15 - n])])
    });
    rest.iter().fold(crc, |crc, byte| {
        (crc >> 8) ^ TABLES[0][usize::from(crc as u8 ^ byte)]
    })
}

/// Returns the ICRC of a packet that lacks it.
fn icrc(bytes: &[u8]) -> Option<[u8; 4]> {
    let mut head = bytes[..bytes.len().min(MAX_HEADERS)].to_vec();
    mask(&mut head)?;
    let crc = crc32(crc32(ICRC_SEED, &head), &bytes[head.len()..]);
    Some((!crc).to_le_bytes())
}

/// Returns a run with addresses for the wire.
pub fn address(run: Run, service: Service, ipv6: bool) -> Packet {
    let gid = |host: u8| match ipv6 {
        true => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host.into()),
        false => Ipv4Addr::new(192, 0, 2, host).to_ipv6_mapped(),
    };
    let envelope = Envelope {
        source: gid(1),
        destination: gid(2),
        flow_label: if ipv6 { 0xabcde } else { 0 },
        source_port: 0xc123,
        traffic_class: 0x6a,
        hop_limit: 64,
    };
    Packet {
        envelope,
        service,
        destination: Qpn::new(0x11),
        run,
    }
}

/// Returns one packet, from its IP header to its ICRC.
pub fn encode(packet: &Packet, payload: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(MAX_HEADERS + payload.len() + 8);
    bytes.extend_from_slice(packet.emit(&mut [0; MAX_HEADERS]));
    bytes.extend_from_slice(payload);
    bytes.extend_from_slice(&[0; 3][..packet.pad() as usize]);
    bytes.extend(icrc(&bytes).expect("the headers are whole"));
    bytes
}

/// Returns each packet of a run, with its bytes.
pub fn split(whole: Packet, payload: &[u8], mtu: Mtu) -> impl Iterator<Item = (Run, Vec<u8>)> + '_ {
    (0..whole.run.packets).map(move |n| {
        let run = whole.run.slice(n, 1, mtu);
        let payload = &payload[mtu.span(n) as usize..][..run.len as usize];
        (run, encode(&Packet { run, ..whole }, payload))
    })
}

/// Returns whether the ICRC is right.
pub fn verify(bytes: &[u8]) -> bool {
    let parts = bytes.split_last_chunk();
    parts.is_some_and(|(covered, trailer)| icrc(covered) == Some(*trailer))
}

/// Returns a packet and its payload, or the counter for its drop. The ICRC is not checked.
pub fn parse(bytes: &[u8]) -> Result<(Packet, &[u8]), Counter> {
    let head = &bytes[..bytes.len().min(MAX_HEADERS)];
    let (packet, offset) = Packet::parse(head, bytes.len() as u32).map_err(|why| why.counter())?;
    Ok((packet, &bytes[offset as usize..][..packet.run.len as usize]))
}
