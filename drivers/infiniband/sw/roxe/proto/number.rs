// SPDX-License-Identifier: GPL-2.0

//! The numbers of the transport, each with its own width and arithmetic.

const MASK_24: u32 = 0xff_ffff;

/// The longest message, in bytes.
pub const MAX_MESSAGE: u32 = 1 << 31;

/// A 24-bit packet sequence number. It wraps, so it is not `Ord`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Psn(u32);

impl Psn {
    /// Half of the PSN space: the most that may be outstanding.
    pub const HALF: u32 = 1 << 23;

    /// Takes the low 24 bits of `value`.
    pub const fn new(value: u32) -> Self {
        Self(value & MASK_24)
    }

    /// Returns the number.
    pub const fn get(self) -> u32 {
        self.0
    }

    /// Returns the PSN `packets` later.
    #[must_use]
    pub const fn advance(self, packets: u32) -> Self {
        Self::new(self.0.wrapping_add(packets))
    }

    /// Returns the PSN before this one.
    #[must_use]
    pub const fn previous(self) -> Self {
        Self::new(self.0.wrapping_sub(1))
    }

    /// Returns how many steps lead forward from `earlier` to this PSN.
    pub const fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0) & MASK_24
    }

    /// Returns whether this PSN lies in the half of the space before `other`.
    pub const fn is_behind(self, other: Self) -> bool {
        self.since(other) >= Self::HALF
    }
}

/// A 24-bit message sequence number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Msn(u32);

impl Msn {
    /// Takes the low 24 bits of `value`.
    pub const fn new(value: u32) -> Self {
        Self(value & MASK_24)
    }

    /// Returns the number.
    pub const fn get(self) -> u32 {
        self.0
    }

    /// Returns the MSN after one more message.
    #[must_use]
    pub const fn next(self) -> Self {
        Self::new(self.0.wrapping_add(1))
    }
}

/// A 24-bit queue pair number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Qpn(u32);

impl Qpn {
    /// The QP that connection management uses.
    pub const GSI: Self = Self(1);
    /// The destination of every multicast packet.
    pub const MULTICAST: Self = Self(MASK_24);

    /// Takes the low 24 bits of `value`.
    pub const fn new(value: u32) -> Self {
        Self(value & MASK_24)
    }

    /// Returns the number.
    pub const fn get(self) -> u32 {
        self.0
    }
}

/// An L_Key: how a QP's own work requests name a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lkey(pub u32);

/// An R_Key: how a peer names a region or a window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rkey(pub u32);

/// What an L_Key or an R_Key is to the device: a 24-bit index and an 8-bit variant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Key(pub u32);

impl Key {
    /// The highest index.
    pub const MAX_INDEX: u32 = MASK_24;

    /// Builds a key from its parts.
    pub const fn new(index: u32, variant: u8) -> Self {
        Self((index << 8) | variant as u32)
    }

    /// Returns the part that names the region or window.
    pub const fn index(self) -> u32 {
        self.0 >> 8
    }
}

impl From<Lkey> for Key {
    #[inline]
    fn from(key: Lkey) -> Self {
        Self(key.0)
    }
}

impl From<Rkey> for Key {
    #[inline]
    fn from(key: Rkey) -> Self {
        Self(key.0)
    }
}

/// A path MTU: the most payload that one packet carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mtu {
    shift: u8,
}

impl Mtu {
    /// 256 bytes.
    pub const MIN: Self = Self { shift: 8 };
    /// 4096 bytes.
    pub const MAX: Self = Self { shift: 12 };

    /// Decodes an `enum ib_mtu`.
    pub const fn from_code(code: u32) -> Option<Self> {
        match code {
            1..=5 => Some(Self {
                shift: (code as u8).wrapping_add(7),
            }),
            _ => None,
        }
    }

    /// Returns the `enum ib_mtu`.
    pub const fn code(self) -> u32 {
        self.shift.wrapping_sub(7) as u32
    }

    /// Returns the MTU in bytes.
    #[inline]
    pub const fn bytes(self) -> u32 {
        1u32.wrapping_shl(self.shift as u32)
    }

    /// Returns the number of packets in a message of `len` bytes. An empty message takes one.
    #[inline]
    pub const fn packets(self, len: u32) -> u32 {
        (len.saturating_sub(1).wrapping_shr(self.shift as u32)).wrapping_add(1)
    }

    /// Returns the bytes in `packets` full packets.
    #[inline]
    pub const fn span(self, packets: u32) -> u32 {
        packets.saturating_mul(self.bytes())
    }
}

/// The finaliser of SplitMix64, over a sum.
pub(crate) fn mix(state: u64, word: u64) -> u64 {
    let z = state.wrapping_add(word.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}
