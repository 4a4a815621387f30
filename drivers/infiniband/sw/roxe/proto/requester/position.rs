// SPDX-License-Identifier: GPL-2.0

//! Places in the stream of requests.

use crate::number::Psn;

/// A place in the stream of requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Position {
    pub(super) index: u32,
    /// The PSNs of this request that lie before the position.
    pub(super) packet: u32,
    pub(super) psn: Psn,
}

impl Position {
    /// Moves `count` PSNs on in a request that takes `total`. Returns whether that ends it.
    #[inline]
    pub(super) fn advance(&mut self, count: u32, total: u32) -> bool {
        self.psn = self.psn.advance(count);
        self.packet = self.packet.saturating_add(count);
        let ends = self.packet >= total;
        if ends {
            self.index = self.index.wrapping_add(1);
            self.packet = 0;
        }
        ends
    }

    #[inline]
    pub(super) fn is_before(&self, other: &Self) -> bool {
        match other.index.wrapping_sub(self.index) as i32 {
            0 => self.packet < other.packet,
            ahead => ahead > 0,
        }
    }
}
