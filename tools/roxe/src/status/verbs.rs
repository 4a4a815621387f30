// SPDX-License-Identifier: GPL-2.0

//! libibverbs, loaded as a program would load it. The command itself must run without it.

use nix::libc::{dlerror, dlopen, dlsym, RTLD_NOW};
use std::{
    ffi::{c_int, c_void, CStr},
    io, mem, slice,
};

/// The start of `struct ibv_device`, which is part of the library's ABI.
#[repr(C)]
struct RawDevice {
    _ops: [*const c_void; 2],
    _node_type: c_int,
    _transport_type: c_int,
    name: [u8; 64],
    dev_name: [u8; 64],
}

type GetDeviceList = unsafe extern "C" fn(*mut c_int) -> *const &'static RawDevice;
type OpenDevice = unsafe extern "C" fn(&RawDevice) -> *mut c_void;
type CloseDevice = unsafe extern "C" fn(*mut c_void) -> c_int;

/// The library and its list of devices, neither of which is ever freed.
pub struct Verbs {
    devices: &'static [&'static RawDevice],
    open: OpenDevice,
    close: CloseDevice,
}

impl Verbs {
    /// The error is the dynamic linker's.
    pub fn load() -> Result<Self, String> {
        // SAFETY: The name ends in a NUL, and the library may be loaded at any time.
        let library = linked(unsafe { dlopen(c"libibverbs.so.1".as_ptr(), RTLD_NOW) })?;
        // SAFETY: `library` stays open, and the name ends in a NUL.
        let symbol = |name: &CStr| linked(unsafe { dlsym(library, name.as_ptr()) });
        // SAFETY: <infiniband/verbs.h> declares the three functions with these types.
        let (list, open, close) = unsafe {
            (
                mem::transmute::<*mut c_void, GetDeviceList>(symbol(c"ibv_get_device_list")?),
                mem::transmute::<*mut c_void, OpenDevice>(symbol(c"ibv_open_device")?),
                mem::transmute::<*mut c_void, CloseDevice>(symbol(c"ibv_close_device")?),
            )
        };
        let mut count = 0;
        // SAFETY: `count` is valid for writes.
        let first = unsafe { list(&mut count) };
        let devices = match first.is_null() {
            true => &[],
            // SAFETY: The list has `count` devices, which live until it is freed.
            false => unsafe { slice::from_raw_parts(first, count as usize) },
        };
        Ok(Self {
            devices,
            open,
            close,
        })
    }

    /// Returns the name of a device's node, if the library lists the device. It does so if the node
    /// exists and a provider takes the device.
    pub fn node_of(&self, name: &str) -> Option<String> {
        Some(text(&self.find(name)?.dev_name))
    }

    /// Opens and closes a device, if the library lists it.
    pub fn try_open(&self, name: &str) -> Option<io::Result<()>> {
        // SAFETY: The device is one of the library's list.
        let context = unsafe { (self.open)(self.find(name)?) };
        if context.is_null() {
            return Some(Err(io::Error::last_os_error()));
        }
        // SAFETY: The context is open, and is not used again.
        unsafe { (self.close)(context) };
        Some(Ok(()))
    }

    fn find(&self, name: &str) -> Option<&RawDevice> {
        let mut devices = self.devices.iter().copied();
        devices.find(|device| text(&device.name) == name)
    }
}

/// Checks the result of `dlopen` or `dlsym`.
fn linked(result: *mut c_void) -> Result<*mut c_void, String> {
    if !result.is_null() {
        return Ok(result);
    }
    // SAFETY: The call has just failed, so `dlerror` returns a string.
    let error = unsafe { CStr::from_ptr(dlerror()) };
    Err(error.to_string_lossy().into())
}

fn text(field: &[u8]) -> String {
    let text = CStr::from_bytes_until_nul(field).unwrap_or_default();
    text.to_string_lossy().into()
}
