// SPDX-License-Identifier: GPL-2.0

//! The module's parameter, and keeping another module out of the kernel.

pub use crate::compat::replace_rxe;
use crate::{
    bindings,
    compat, //
};
use kernel::{
    error::to_result,
    prelude::*,
    types::Opaque, //
};

/// While this lives, loading the module of one name fails with `EBUSY`.
///
/// # Invariants
///
/// `notifier` is registered once the value is constructed.
#[pin_data(PinnedDrop)]
pub struct Exclusion {
    name: &'static CStr,
    refused: fn(),
    #[pin]
    notifier: Opaque<bindings::notifier_block>,
}

// SAFETY: The notifier may be unregistered from any task.
unsafe impl Send for Exclusion {}

// SAFETY: Only the module loader touches the notifier, under its own lock.
unsafe impl Sync for Exclusion {}

impl Exclusion {
    /// Keeps the module `name` out, and calls `refused` at each attempt to load it. May sleep.
    ///
    /// Fails with `EBUSY` if that module is there already. A load that is past the notifiers but
    /// not yet in sysfs goes unseen: the kernel exports no way to find it.
    pub fn new(name: &'static CStr, refused: fn()) -> Result<Pin<KBox<Self>>> {
        let exclusion = try_pin_init!(Self {
            name,
            refused,
            notifier <- Opaque::try_ffi_init(|slot: *mut bindings::notifier_block| {
                let notifier = bindings::notifier_block {
                    notifier_call: Some(Self::notify),
                    // First, so that no other notifier has anything to undo.
                    priority: c_int::MAX,
                    ..Default::default()
                };
                // SAFETY: `slot` is valid and pinned, and the other fields, which are all that
                // the callback uses, are initialised.
                to_result(unsafe {
                    slot.write(notifier);
                    bindings::register_module_notifier(slot)
                })
            }),
        });
        let exclusion = KBox::pin_init(exclusion, GFP_KERNEL)?;
        match compat::module_is_present(name) {
            true => Err(EBUSY),
            false => Ok(exclusion),
        }
    }

    /// # Safety
    ///
    /// The module loader calls this for the notifier of an `Exclusion`, with a valid module.
    unsafe extern "C" fn notify(
        notifier: *mut bindings::notifier_block,
        state: c_ulong,
        module: *mut c_void,
    ) -> c_int {
        // SAFETY: By the safety requirements. These two fields never change.
        let (name, refused) = unsafe {
            let this = kernel::container_of!(Opaque::cast_from(notifier), Self, notifier);
            ((*this).name, (*this).refused)
        };
        let module = module.cast::<kernel::bindings::module>();
        // SAFETY: By the safety requirements. The loader has checked that the name is terminated.
        let found = unsafe { CStr::from_char_ptr((&raw const (*module).name).cast()) };
        if state != kernel::bindings::module_state_MODULE_STATE_COMING as c_ulong || found != name {
            return kernel::bindings::NOTIFY_DONE as c_int;
        }
        refused();
        // SAFETY: The helper touches no memory, and takes any number.
        unsafe { bindings::roxe_notifier_from_errno(EBUSY.to_errno()) }
    }
}

#[pinned_drop]
impl PinnedDrop for Exclusion {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: The notifier is registered. This waits for the calls under way.
        unsafe { bindings::unregister_module_notifier(self.notifier.get()) };
    }
}
