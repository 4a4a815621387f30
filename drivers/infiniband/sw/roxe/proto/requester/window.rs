// SPDX-License-Identifier: GPL-2.0

//! The send window: how many packets may be unacknowledged.
//!
//! Every loss resends all that follows it, so a window that stayed wide would keep a full queue
//! full. It shrinks on each sign of loss, and grows by one packet per window acknowledged.

#[derive(Debug)]
pub(super) struct Window {
    packets: u32,
    /// The packets acknowledged since the window last grew.
    acknowledged: u32,
}

impl Window {
    /// Enough for a later packet to reveal a loss, which a timeout would do far more slowly.
    const MIN: u32 = 16;
    const MAX: u32 = 256;
    const MAX_ACK_INTERVAL: u32 = 64;

    pub(super) const fn new() -> Self {
        Self {
            packets: Self::MAX,
            acknowledged: 0,
        }
    }

    pub(super) const fn packets(&self) -> u32 {
        self.packets
    }

    /// Returns the most packets between two that ask for an ACK.
    #[inline]
    pub(super) fn ack_interval(&self) -> u32 {
        (self.packets / 2).min(Self::MAX_ACK_INTERVAL)
    }

    #[inline]
    pub(super) fn grow(&mut self, acknowledged: u32) {
        self.acknowledged = self.acknowledged.saturating_add(acknowledged);
        if self.acknowledged >= self.packets {
            self.acknowledged = 0;
            self.packets = self.packets.saturating_add(1).min(Self::MAX);
        }
    }

    /// The peer reported a loss, or was not ready.
    pub(super) fn halve(&mut self) {
        self.packets = (self.packets / 2).max(Self::MIN);
        self.acknowledged = 0;
    }

    /// The peer fell silent.
    pub(super) fn collapse(&mut self) {
        self.packets = Self::MIN;
        self.acknowledged = 0;
    }
}
