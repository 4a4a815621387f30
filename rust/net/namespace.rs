// SPDX-License-Identifier: GPL-2.0

//! A hook in the destruction of network namespaces.

use crate::bindings;
use kernel::{
    error::to_result,
    prelude::*,
    types::Opaque, //
};

/// Runs a function whenever namespaces are destroyed, and once more when it is dropped.
///
/// It is a per-namespace *subsystem*. So the function runs after the exit of every per-namespace
/// *device*, such as ib_core, and before that of the subsystems that were there first. It holds
/// no RTNL and may sleep, but no namespace is freed meanwhile.
///
/// # Invariants
///
/// The operations are registered.
pub(crate) struct ExitHook(Pin<KBox<Opaque<bindings::pernet_operations>>>);

impl ExitHook {
    /// May sleep, as may dropping the hook.
    ///
    /// # Safety
    ///
    /// `exit` may be called from any task until the hook has been dropped.
    pub(crate) unsafe fn new(exit: unsafe extern "C" fn(*mut bindings::list_head)) -> Result<Self> {
        let ops = bindings::pernet_operations {
            exit_batch: Some(exit),
            ..Default::default()
        };
        let ops = KBox::pin(Opaque::new(ops), GFP_KERNEL)?;
        // SAFETY: The structure is pinned, and lives until it is unregistered.
        to_result(unsafe { bindings::register_pernet_subsys(ops.get()) })?;
        Ok(Self(ops))
    }
}

impl Drop for ExitHook {
    fn drop(&mut self) {
        // SAFETY: The operations are registered. This waits for the calls under way.
        unsafe { bindings::unregister_pernet_subsys(self.0.get()) };
    }
}
