// SPDX-License-Identifier: GPL-2.0

//! Linux 7.3 has the error codes of the network.

pub use kernel::error::code::EAFNOSUPPORT;
