// SPDX-License-Identifier: GPL-2.0

//! Seeded random numbers that are the same on every machine.

/// The SplitMix64 generator.
#[derive(Clone, Debug, Default)]
pub struct Rng(pub u64);

impl Rng {
    /// Returns 64 random bits.
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }

    /// Returns a number from `low` to `high`, both included.
    pub fn between(&mut self, low: u32, high: u32) -> u32 {
        low + (((self.bits() >> 32) * (u64::from(high - low) + 1)) >> 32) as u32
    }

    /// Returns true in `percent` cases of a hundred.
    pub fn chance(&mut self, percent: u32) -> bool {
        percent > 0 && self.between(0, 99) < percent
    }

    /// Returns one of `choices`.
    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.between(0, choices.len() as u32 - 1) as usize]
    }

    /// Returns `len` random bytes.
    pub fn bytes(&mut self, len: u32) -> Vec<u8> {
        let mut bytes = vec![0; len.next_multiple_of(8) as usize];
        for word in bytes.chunks_exact_mut(8) {
            word.copy_from_slice(&self.bits().to_le_bytes());
        }
        bytes.truncate(len as usize);
        bytes
    }

    /// Returns a generator whose use does not disturb this one.
    pub fn fork(&mut self) -> Self {
        Self(self.bits())
    }
}
