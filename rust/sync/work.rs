// SPDX-License-Identifier: GPL-2.0

//! Work queues of the module's own, and stopping delayed work.

use super::{
    system_queue,
    RcuCell, //
};
use crate::bindings;
use core::ptr::NonNull;
use kernel::{
    prelude::*,
    sync::{
        rcu,
        Arc, //
    },
    time::Jiffies,
    workqueue::{
        HasDelayedWork,
        Queue,
        Work,
        WorkItem, //
    },
};

/// # Invariants
///
/// The pointer is a work queue that this value owns. No delayed work is queued on it.
struct Owned(NonNull<kernel::bindings::workqueue_struct>);

// SAFETY: A work queue may be used and destroyed from any thread.
unsafe impl Send for Owned {}

// SAFETY: As above.
unsafe impl Sync for Owned {}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: We own the queue, no one can queue on it any more, and no timer will.
        unsafe { kernel::bindings::destroy_workqueue(self.0.as_ptr()) };
    }
}

/// A work queue.
///
/// Its owner calls [`WorkQueue::shut_down`]. After that it takes no work, and other references to
/// it may be dropped in any context.
pub struct WorkQueue(RcuCell<Owned>);

impl WorkQueue {
    /// Creates an unbound queue. With `reclaim`, it makes progress when memory is short. May sleep.
    pub fn new(name: &CStr, reclaim: bool) -> Result<Arc<Self>> {
        let reclaim = if reclaim { bindings::WQ_MEM_RECLAIM } else { 0 };
        Self::with_flags(name, bindings::WQ_UNBOUND | reclaim)
    }

    /// Creates a queue whose work runs in a softirq of the CPU that queued it, and so must not
    /// sleep. May sleep.
    pub fn new_bh(name: &CStr) -> Result<Arc<Self>> {
        Self::with_flags(name, bindings::WQ_BH | bindings::WQ_PERCPU)
    }

    fn with_flags(name: &CStr, flags: bindings::wq_flags) -> Result<Arc<Self>> {
        // SAFETY: A `CStr` is terminated, and the queue keeps only a copy of it.
        let queue = unsafe { bindings::roxe_alloc_workqueue(name.as_char_ptr(), flags) };
        let queue = Owned(NonNull::new(queue.cast()).ok_or(ENOMEM)?);
        let queue = RcuCell::new(Some(Arc::new(queue, GFP_KERNEL)?));
        Ok(Arc::new(Self(queue), GFP_KERNEL)?)
    }

    fn with<R>(&self, call: impl FnOnce(&Queue) -> R) -> Option<R> {
        let section = rcu::read_lock();
        let queue = self.0.get(&section)?;
        // SAFETY: `shut_down` destroys the queue only a grace period after emptying the cell.
        Some(call(unsafe { Queue::from_raw(queue.0.as_ptr()) }))
    }

    /// Queues an item unless it is queued already, in any context.
    pub fn enqueue<T, const ID: u64>(&self, item: Arc<T>)
    where
        T: WorkItem<ID, Pointer = Arc<T>> + kernel::workqueue::HasWork<T, ID>,
        T: Send + Sync + 'static,
    {
        self.with(|queue| queue.enqueue::<_, ID>(item));
    }

    /// Queues a closure, in any context.
    pub fn try_spawn(&self, work: impl FnOnce() + Send + 'static) -> Result {
        self.with(|queue| Ok(queue.try_spawn(GFP_ATOMIC | __GFP_NOWARN, work)?))
            .unwrap_or(Err(ENODEV))
    }

    /// Stops taking work, and waits for what was queued. May sleep.
    pub fn shut_down(&self) {
        drop(self.0.replace(None));
    }
}

/// Calls `cancel` on the delayed work of `owner`. If it says that the work was pending, gives up
/// the reference that came with that.
///
/// # Safety
///
/// `cancel` takes valid work, and returns `true` only if that was pending and now will not run.
unsafe fn cancel_with<T, const ID: u64>(
    owner: &Arc<T>,
    cancel: unsafe extern "C" fn(*mut kernel::bindings::delayed_work) -> bool,
) where
    T: WorkItem<ID, Pointer = Arc<T>> + HasDelayedWork<T, ID>,
{
    let owner = Arc::as_ptr(owner);
    // SAFETY: `owner` is valid, and by `HasDelayedWork` its work is part of a `delayed_work`. Work
    // that was pending had a reference, which its function will now never take.
    unsafe {
        let work = Work::raw_get(T::raw_get_work(owner.cast_mut()));
        let work = kernel::container_of!(work, kernel::bindings::delayed_work, work);
        if cancel(work) {
            drop(Arc::from_raw(owner));
        }
    }
}

/// Runs delayed work on the system's queue after `delay`, whether or not it was pending.
///
/// Works in any context. If someone queues the work at the same moment, either delay may stand.
pub fn reschedule_delayed_work<T, const ID: u64>(owner: Arc<T>, delay: Jiffies)
where
    T: WorkItem<ID, Pointer = Arc<T>> + HasDelayedWork<T, ID> + Send + Sync + 'static,
{
    // `mod_delayed_work` does not say whether disabled work has refused our reference.
    // SAFETY: `cancel_delayed_work` returns `true` only if it has taken the pending work away.
    unsafe { cancel_with(&owner, kernel::bindings::cancel_delayed_work) };
    let _ = system_queue().enqueue_delayed::<_, ID>(owner, delay);
}

/// Cancels delayed work, waits until it does not run, and keeps it from being queued again.
///
/// Call it once for each item. May sleep.
pub fn disable_delayed_work<T, const ID: u64>(owner: &Arc<T>)
where
    T: WorkItem<ID, Pointer = Arc<T>> + HasDelayedWork<T, ID>,
{
    // SAFETY: `disable_delayed_work_sync` returns `true` only if it has taken pending work away.
    unsafe { cancel_with(owner, kernel::bindings::disable_delayed_work_sync) };
}
