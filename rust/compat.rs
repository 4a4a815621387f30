// SPDX-License-Identifier: GPL-2.0

//! All that depends on a kernel's version, or on structures that their owners keep to themselves.

pub(crate) mod ib_core;
pub(crate) mod layout;

use crate::bindings;
use kernel::{
    cpu::{
        nr_cpu_ids,
        CpuId, //
    },
    prelude::*,
    workqueue::Queue, //
};

/// Returns the system's unbound queue.
// Early 7.3 kernels have no `workqueue::system_dfl`.
pub fn system_queue() -> &'static Queue {
    // SAFETY: The kernel creates this queue at boot, and never destroys it.
    unsafe { Queue::from_raw(kernel::bindings::system_dfl_wq) }
}

/// Returns whether a module is in sysfs.
///
/// `find_module` and `module_kset` are not exported, but every module is in the kset of our own.
pub(crate) fn module_is_present(name: &CStr) -> bool {
    // SAFETY: Kconfig allows only a module, which joins the kset before its code runs. The look-up
    // returns null or a reference, and `kobject_put` takes either.
    unsafe {
        let this = bindings::roxe_this_module().cast::<kernel::bindings::module>();
        let found = kernel::bindings::kset_find_obj((*this).mkobj.kobj.kset, name.as_char_ptr());
        kernel::bindings::kobject_put(found);
        !found.is_null()
    }
}

/// Returns the namespace whose capabilities it takes to trace the current task, if that is not
/// dumpable. It is valid until the task's next `execve`.
pub(crate) fn undumpable_in() -> Option<*mut kernel::bindings::user_namespace> {
    // SAFETY: Only a task's own `execve` replaces its state, and a volatile load is how the kernel
    // reads the flag.
    unsafe {
        let state = bindings::roxe_current_exec_state();
        let dumpable = (&raw const (*state).dumpable).read_volatile();
        (dumpable != bindings::TASK_DUMPABLE_OWNER).then(|| (*state).user_ns.cast())
    }
}

/// Returns whether any CPU but `cpu` has packets in its receive backlog, or is handling one.
pub fn has_backlog_besides(cpu: CpuId) -> bool {
    // SAFETY: Each possible CPU has a `softnet_data`, whose bit may be read at any time.
    let is_busy = |other| unsafe {
        bindings::roxe_cpu_possible(other) && bindings::roxe_backlog_is_scheduled(other)
    };
    (0..nr_cpu_ids()).any(|other| other != cpu.as_u32() && is_busy(other))
}
