// SPDX-License-Identifier: GPL-2.0

//! Tests whose faults stay in their own thread. Run them with `roxe run cargo test`.

use std::{env, ffi::c_void, fs, io, ptr};

/// A rule for the calls of this thread and the QPs that it makes, until it is dropped.
struct Fault(String);

fn write_rule(line: &str) {
    let file = env::var_os("ROXE_FAULTS").expect("not under roxe run");
    fs::write(file, line).unwrap();
}

impl Fault {
    fn new(rule: &str) -> Self {
        let thread = fs::read_to_string("/proc/thread-self/comm").unwrap();
        let rule = format!("comm='{}' {rule}", thread.trim_end());
        write_rule(&rule);
        Self(rule)
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        write_rule(&format!("remove {}", self.0));
    }
}

#[link(name = "ibverbs")]
extern "C" {
    fn ibv_get_device_list(count: *mut i32) -> *mut *mut c_void;
    fn ibv_open_device(device: *mut c_void) -> *mut c_void;
}

/// Stands for the code under test.
fn open_device() -> io::Result<()> {
    // SAFETY: The list ends with a null pointer, and a device that is in it may be opened.
    let context = unsafe {
        let first = ibv_get_device_list(ptr::null_mut()).as_ref().unwrap();
        ibv_open_device(first.as_mut().expect("there is no device"))
    };
    match context.is_null() {
        true => Err(io::Error::last_os_error()),
        false => Ok(()),
    }
}

#[test]
fn opening_can_fail() {
    let _fault = Fault::new("op=open_device times=all errno=ENOMEM");
    assert!(open_device().is_err());
}

#[test]
fn others_are_spared() {
    open_device().unwrap();
}
