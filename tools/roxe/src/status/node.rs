// SPDX-License-Identifier: GPL-2.0

//! The nodes in `/dev/infiniband`.

use super::read;
use nix::{
    libc::{EACCES, ENOENT, EPERM},
    sys::stat::{major, minor},
};
use std::{
    fs::{self, File},
    os::unix::fs::{FileTypeExt, MetadataExt},
};

/// Why a node is of no use.
pub struct Unusable {
    pub found: String,
    pub advice: String,
}

/// Opens a node, which the kernel lists in the sysfs `class` once `module` is loaded. Returns its
/// path.
pub fn try_open(name: &str, class: &str, module: &str) -> Result<String, Unusable> {
    let path = format!("/dev/infiniband/{name}");
    let unusable = |found: &str, advice: &str| Unusable {
        found: format!("{path} {found}"),
        advice: advice.into(),
    };
    let Some(number) = read(format!("/sys/class/{class}/{name}/dev")) else {
        let advice = format!("As root, run \"modprobe {module}\".");
        return Err(unusable("is not offered by the kernel", &advice));
    };
    let recreate = format!(
        "In a container, pass it in with \"--device /dev/infiniband\" and start anew. Otherwise \
         udev should have made it, as character device {number}."
    );
    if let Ok(node) = fs::metadata(&path) {
        let actual = format!("{}:{}", major(node.rdev()), minor(node.rdev()));
        if !node.file_type().is_char_device() || actual != number {
            return Err(unusable("is not the kernel's device", &recreate));
        }
    }
    let Err(error) = File::options().read(true).write(true).open(&path) else {
        return Ok(path);
    };
    let advice = match error.raw_os_error() {
        Some(ENOENT) => return Err(unusable("is missing", &recreate)),
        Some(EACCES) => format!(
            "As root, run \"chmod a+rw {path}\". If it has that mode, its directory, a nodev \
             mount or a security module is in the way."
        ),
        Some(EPERM) => format!("The device cgroup must allow \"c {number} rw\"."),
        _ => "The kernel's log may say why.".into(),
    };
    Err(unusable(&format!("cannot be opened: {error}"), &advice))
}
