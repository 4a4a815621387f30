// SPDX-License-Identifier: GPL-2.0

//! A device's own files in sysfs: what it is, and the name of its netdev.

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

type Show = unsafe extern "C" fn(
    *mut bindings::device,
    *mut bindings::device_attribute,
    *mut c_char,
) -> isize;

/// Returns a read-only file. `text` is for `device_show_string`.
const fn file(name: &'static CStr, show: Show, text: &'static CStr) -> bindings::dev_ext_attribute {
    // SAFETY: The structure has only numbers, raw pointers and optional callbacks.
    let mut file: bindings::dev_ext_attribute = unsafe { mem::zeroed() };
    file.attr.attr.name = kernel::str::as_char_ptr_in_const_context(name);
    file.attr.attr.mode = 0o444;
    file.attr.__bindgen_anon_1.show = Some(show);
    file.var = kernel::str::as_char_ptr_in_const_context(text)
        .cast_mut()
        .cast();
    file
}

// These are mutable because lockdep keeps a key in each file. Rust only takes their addresses.
static mut PARENT: bindings::dev_ext_attribute = file(c"parent", show_parent, c"");
static mut HCA_TYPE: bindings::dev_ext_attribute =
    file(c"hca_type", bindings::device_show_string, c"roxe");
static mut BOARD_ID: bindings::dev_ext_attribute =
    file(c"board_id", bindings::device_show_string, c"software");

static mut ATTRIBUTES: [*mut bindings::attribute; 4] = [
    (&raw mut PARENT).cast(),
    (&raw mut HCA_TYPE).cast(),
    (&raw mut BOARD_ID).cast(),
    ptr::null_mut(),
];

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
