// SPDX-License-Identifier: GPL-2.0

//! The memory of one side, and the keys to it.

use crate::prelude::*;
use std::ops::Range;

/// The address of the first byte.
pub const BASE: u64 = 0x7f00_0000_0000;
/// The key of an ordinary region over all memory, with every right. Local buffers have it too.
pub const KEY: Rkey = Rkey(0x15a);
/// A key that is never valid.
pub const BAD_KEY: Rkey = Rkey(0x15b);

const ALL: Access = Access(Access::REMOTE.0 | Access::LOCAL_WRITE.0);

/// Bytes and keys.
#[derive(Clone, Debug, Default)]
pub struct Memory {
    /// The contents.
    pub bytes: Vec<u8>,
    /// The valid keys beside [`KEY`].
    pub grants: Vec<Grant>,
    issued: u32,
}

impl Memory {
    /// Appends an aligned buffer that holds `data`.
    pub fn alloc(&mut self, data: &[u8]) -> Span {
        self.bytes.resize(self.bytes.len().next_multiple_of(8), 0);
        let addr = BASE + self.bytes.len() as u64;
        self.bytes.extend_from_slice(data);
        let (key, len) = (KEY, data.len() as u32);
        Span { addr, key, len }
    }

    /// Returns a key that has never been valid.
    pub fn unused_key(&mut self) -> Rkey {
        self.issued += 1;
        Rkey(Key::new(1 + self.issued, 7).0)
    }

    /// Returns `span` under a new key that covers just it, and can be invalidated.
    pub fn grant(&mut self, span: Span, access: Access) -> Span {
        let key = self.unused_key();
        self.grants
            .push(grant(key, span.addr, span.len.into(), access));
        Span { key, ..span }
    }

    /// Checks an access, and returns where it lies. An empty one needs no key.
    pub fn range(&self, span: Span, need: Access) -> Result<Range<usize>, Denial> {
        let (addr, key, len) = (span.addr, span.key.into(), span.len);
        if len == 0 {
            return Ok(0..0);
        }
        let whole = grant(KEY, BASE, self.bytes.len() as u64, ALL);
        let named = self.grants.iter().find(|grant| grant.key == key);
        let start = named
            .unwrap_or(&whole)
            .admit(key, addr, len.into(), need)
            .and_then(|_| whole.admit(whole.key, addr, len.into(), Access::LOCAL_READ))
            .map_err(|reason| Denial { key, reason })? as usize;
        Ok(start..start + len as usize)
    }

    /// Returns the bytes of `span`, whatever its key.
    pub fn get(&self, span: Span) -> &[u8] {
        &self.bytes[(span.addr - BASE) as usize..][..span.len as usize]
    }

    /// Stores `data` at the start of `span`, whatever its key.
    pub fn set(&mut self, span: Span, data: &[u8]) {
        self.bytes[(span.addr - BASE) as usize..][..data.len()].copy_from_slice(data);
    }

    /// Returns the integer in `span`.
    pub fn value(&self, span: Span) -> u64 {
        u64::from_ne_bytes(self.get(span).try_into().expect("eight bytes"))
    }

    /// Executes an atomic, and returns the value that it found.
    pub fn atomic(&mut self, target: Span, atomic: Atomic) -> u64 {
        let found = self.value(target);
        let stored = match atomic {
            Atomic::CompareSwap { compare, swap } if compare == found => swap,
            Atomic::CompareSwap { .. } => found,
            Atomic::FetchAdd(add) => found.wrapping_add(add),
            Atomic::Write(data) => u64::from_ne_bytes(data),
        };
        self.set(target, &stored.to_ne_bytes());
        found
    }

    /// Returns the change that makes `key` an L_Key for all memory.
    pub fn registration(key: Rkey) -> KeyChange {
        KeyChange::Register(grant(key, 0, u64::MAX, Access::LOCAL_WRITE))
    }

    /// Makes a free key valid, or a valid one free. Doing either twice fails.
    pub fn change_key(&mut self, change: KeyChange) -> Result<(), Denial> {
        let (key, new) = match change {
            KeyChange::Bind(b) => (b.key.into(), Some(grant(b.key, b.addr, b.len, b.access))),
            KeyChange::Register(grant) => (grant.key, Some(grant)),
            KeyChange::Invalidate(key) => (key.into(), None),
        };
        let denial = |reason| Err(Denial { key, reason });
        match (self.grants.iter().position(|grant| grant.key == key), new) {
            (None, Some(new)) => self.grants.push(new),
            (Some(old), None) => _ = self.grants.remove(old),
            (Some(_), Some(_)) => return denial(Reason::NotFree),
            (None, None) => return denial(Reason::UnknownKey),
        }
        Ok(())
    }
}

fn grant(key: Rkey, base: u64, len: u64, access: Access) -> Grant {
    Grant {
        key: key.into(),
        base,
        len,
        access,
    }
}
