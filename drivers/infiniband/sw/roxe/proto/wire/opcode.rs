// SPDX-License-Identifier: GPL-2.0

//! The BTH opcodes, declared once for both directions.

use crate::run::Service;

/// The opcode of a congestion notice.
pub(super) const CNP: u8 = 0x81;

/// What a packet does, which also fixes its extension headers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Send,
    SendImmediate,
    SendInvalidate,
    Write,
    WriteImmediate,
    Read,
    ReadResponse,
    Ack,
    AtomicAck,
    CompareSwap,
    FetchAdd,
    Flush,
    AtomicWrite,
}

/// The low five bits of an opcode: the kind, and the packet's place in its message.
#[derive(Clone, Copy)]
pub(super) struct Operation {
    pub(super) kind: Kind,
    pub(super) first: bool,
    pub(super) last: bool,
}

macro_rules! operations {
    ($($code:literal => $kind:ident, $first:literal, $last:literal;)+) => {
        impl Operation {
            const fn from_code(code: u8) -> Option<Self> {
                match code {
                    $($code => Some(Self { kind: Kind::$kind, first: $first, last: $last }),)+
                    _ => None,
                }
            }

            const fn code(self) -> Option<u8> {
                match (self.kind, self.first, self.last) {
                    $((Kind::$kind, $first, $last) => Some($code),)+
                    _ => None,
                }
            }
        }
    };
}

operations! {
    // Code, kind, first, last.
    0x00 => Send, true, false;
    0x01 => Send, false, false;
    0x02 => Send, false, true;
    0x03 => SendImmediate, false, true;
    0x04 => Send, true, true;
    0x05 => SendImmediate, true, true;
    0x06 => Write, true, false;
    0x07 => Write, false, false;
    0x08 => Write, false, true;
    0x09 => WriteImmediate, false, true;
    0x0a => Write, true, true;
    0x0b => WriteImmediate, true, true;
    0x0c => Read, true, true;
    0x0d => ReadResponse, true, false;
    0x0e => ReadResponse, false, false;
    0x0f => ReadResponse, false, true;
    0x10 => ReadResponse, true, true;
    0x11 => Ack, true, true;
    0x12 => AtomicAck, true, true;
    0x13 => CompareSwap, true, true;
    0x14 => FetchAdd, true, true;
    0x16 => SendInvalidate, false, true;
    0x17 => SendInvalidate, true, true;
    0x1c => Flush, true, true;
    0x1d => AtomicWrite, true, true;
}

/// Splits an opcode. The operation is `None` for an opcode that RC reserves.
///
/// Returns `None` for opcodes that no QP of ours can take.
#[inline]
pub(super) const fn decode(opcode: u8) -> Option<(Service, Option<Operation>)> {
    let service = match opcode {
        0x00..=0x1f => Service::Rc,
        0x20..=0x2b => Service::Uc,
        0x64..=0x65 => Service::Ud,
        _ => return None,
    };
    Some((service, Operation::from_code(opcode & 0x1f)))
}

/// Joins an opcode. An operation that has none gets a reserved one.
#[inline]
pub(super) fn encode(service: Service, operation: Operation) -> u8 {
    let base = match service {
        Service::Rc => 0x00,
        Service::Uc => 0x20,
        Service::Ud => 0x60,
    };
    base | operation.code().unwrap_or(0x1f)
}
