// SPDX-License-Identifier: GPL-2.0

//! A hook in the naming of devices. ib_core tells of a new name only its clients, and no driver.

use crate::bindings;
use kernel::{
    error::to_result,
    prelude::*,
    types::Opaque, //
};

/// A client of every device.
///
/// # Invariants
///
/// The client is registered.
pub(super) struct Client(Pin<KBox<Opaque<bindings::ib_client>>>);

impl Client {
    /// Calls `add` for a device that is registered or has moved to another namespace, perhaps under
    /// another name, and `rename` for one that is renamed. May sleep, as may dropping the client.
    ///
    /// # Safety
    ///
    /// Both may be called from any task until the client has been dropped.
    pub(super) unsafe fn new(
        name: &'static CStr,
        add: unsafe extern "C" fn(*mut bindings::ib_device) -> c_int,
        rename: unsafe extern "C" fn(*mut bindings::ib_device, *mut c_void),
    ) -> Result<Self> {
        let client = bindings::ib_client {
            name: name.as_char_ptr(),
            add: Some(add),
            rename: Some(rename),
            ..Default::default()
        };
        let client = KBox::pin(Opaque::new(client), GFP_KERNEL)?;
        // SAFETY: The structure is pinned, and lives until it is unregistered.
        to_result(unsafe { bindings::ib_register_client(client.get()) })?;
        Ok(Self(client))
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // SAFETY: The client is registered. This waits for the calls under way.
        unsafe { bindings::ib_unregister_client(self.0.get()) };
    }
}
