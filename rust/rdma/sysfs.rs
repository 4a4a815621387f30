// SPDX-License-Identifier: GPL-2.0

//! The `parent` file of a device in sysfs, which names its netdev.

use super::object::PORT;
use crate::{
    bindings,
    net::NetDevice, //
};
use core::{
    mem,
    ptr::{
        self,
        NonNull, //
    },
};
use kernel::{
    prelude::*,
    sync::aref::ARef, //
};

/// Mutable because lockdep keeps a key in it. Rust only takes its address, as of the next two.
static mut PARENT: bindings::device_attribute = {
    // SAFETY: The structure has only numbers, raw pointers and optional callbacks.
    let mut parent: bindings::device_attribute = unsafe { mem::zeroed() };
    parent.attr.name = c"parent".as_ptr().cast();
    parent.attr.mode = 0o444;
    parent.__bindgen_anon_1.show = Some(show_parent);
    parent
};

static mut ATTRIBUTES: [*mut bindings::attribute; 2] = [(&raw mut PARENT).cast(), ptr::null_mut()];

pub(super) static mut GROUP: bindings::attribute_group = {
    // SAFETY: The structure has only raw pointers and optional callbacks.
    let mut group: bindings::attribute_group = unsafe { mem::zeroed() };
    group.__bindgen_anon_2.attrs = (&raw mut ATTRIBUTES).cast();
    group
};

/// # Safety
///
/// sysfs calls this for an `ib_device` or a namespace's copy of one, with a page to write to.
unsafe extern "C" fn show_parent(
    device: *mut bindings::device,
    _: *mut bindings::device_attribute,
    page: *mut c_char,
) -> isize {
    // SAFETY: By the safety requirements, since a copy holds its device.
    let netdev = unsafe {
        bindings::ib_device_get_netdev(bindings::roxe_rdma_device_to_ibdev(device), PORT)
    };
    let Some(netdev) = NonNull::new(netdev) else {
        return ENODEV.to_errno() as isize;
    };
    // SAFETY: The core has given us a reference, which keeps the name that `%s` takes valid.
    unsafe {
        let netdev = ARef::<NetDevice>::from_raw(netdev.cast());
        let name = &raw const (*netdev.as_raw()).name;
        bindings::sysfs_emit(page, c"%s\n".as_char_ptr(), name) as isize
    }
}
