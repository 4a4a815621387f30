// SPDX-License-Identifier: GPL-2.0

//! The `kernel` crate's prelude, with what roxe uses of it and an older one lacks.

#[cfg(not(has_network_errors))]
pub use self::network_errors::*;
#[cfg(not(has_vec_zeroed))]
pub use self::vec_zeroed::*;
pub use kernel::prelude::*;

#[cfg(not(has_network_errors))]
mod network_errors {
    macro_rules! codes {
        ($($name:ident),*) => {$(
            #[doc = concat!("The error `", stringify!($name), "`.")]
            // SAFETY: An `Error` has one field, a negative errno, and `transmute` checks that
            // this is all of it. Its only constant constructor is private.
            pub const $name: kernel::error::Error =
                unsafe { core::mem::transmute(-(kernel::bindings::$name as i32)) };
        )*};
    }

    codes!(EADDRINUSE, EAFNOSUPPORT, ELOOP, ENOBUFS, EOPNOTSUPP);
}

#[cfg(not(has_vec_zeroed))]
mod vec_zeroed {
    use kernel::{
        alloc::{
            AllocError,
            Allocator,
            Flags, //
        },
        prelude::*,
    };

    /// A vector that can start as zeroes.
    pub trait Zeroed: Sized {
        /// Allocates `len` zeroes.
        fn zeroed(len: usize, flags: Flags) -> Result<Self, AllocError>;
    }

    impl<T: Zeroable, A: Allocator> Zeroed for Vec<T, A> {
        fn zeroed(len: usize, flags: Flags) -> Result<Self, AllocError> {
            let mut zeroes = Self::with_capacity(len, flags | __GFP_ZERO)?;
            // SAFETY: There is room for `len` values, and the allocator has made each a zero.
            unsafe { zeroes.inc_len(len) };
            Ok(zeroes)
        }
    }
}
