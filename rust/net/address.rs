// SPDX-License-Identifier: GPL-2.0

//! A hook in the changes of IP addresses.

use crate::bindings;
use kernel::{
    error::to_result,
    prelude::*,
    types::Opaque, //
};

type Call = unsafe extern "C" fn(*mut bindings::notifier_block, c_ulong, *mut c_void) -> c_int;

/// Runs a function with `NETDEV_UP` when any netdev has gained an address of one IP version, and
/// with `NETDEV_DOWN` when it has lost one. The function must not sleep.
///
/// # Invariants
///
/// `notifier` is registered for the version that `ipv6` says.
pub(crate) struct AddressHook {
    notifier: Pin<KBox<Opaque<bindings::notifier_block>>>,
    ipv6: bool,
}

impl AddressHook {
    /// May sleep, as may dropping the hook.
    ///
    /// # Safety
    ///
    /// `call` may be called from any task or softirq until the hook has been dropped.
    pub(crate) unsafe fn new(ipv6: bool, call: Call) -> Result<Self> {
        let notifier = bindings::notifier_block {
            notifier_call: Some(call),
            ..Default::default()
        };
        let notifier = KBox::pin(Opaque::new(notifier), GFP_KERNEL)?;
        let register = match ipv6 {
            true => bindings::register_inet6addr_notifier,
            false => bindings::register_inetaddr_notifier,
        };
        // SAFETY: The structure is pinned, and lives until it is unregistered.
        to_result(unsafe { register(notifier.get()) })?;
        Ok(Self { notifier, ipv6 })
    }
}

impl Drop for AddressHook {
    fn drop(&mut self) {
        let unregister = match self.ipv6 {
            true => bindings::unregister_inet6addr_notifier,
            false => bindings::unregister_inetaddr_notifier,
        };
        // SAFETY: The notifier is registered. This waits for the calls under way.
        unsafe { unregister(self.notifier.get()) };
    }
}
