# SPDX-License-Identifier: GPL-2.0
# Edits bindgen's output, so that a type is the same for every kernel.

# A device's limits were signed before Linux 7.3.
/^pub struct ib_device_attr /,/^}/s/kernel::ffi::c_int/u32/
