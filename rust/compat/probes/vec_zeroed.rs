// SPDX-License-Identifier: GPL-2.0

//! Linux 7.3 allocates a vector of zeroes.

use kernel::prelude::*;

pub fn probe() -> Result<KVec<u8>> {
    Ok(KVec::zeroed(1, GFP_KERNEL)?)
}
