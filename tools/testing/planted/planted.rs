// SPDX-License-Identifier: GPL-2.0

//! Commits one bug when it is loaded, to show that the debug kernel finds it in Rust code.
//!
//! It is broken on purpose. Load it only in the guest of `scripts/stress detectors`.

use core::{
    hint::black_box,
    mem, //
};
use kernel::{
    bindings,
    prelude::*,
    sync::{
        new_spinlock,
        new_spinlock_irq, //
    },
    time::{
        delay::fsleep,
        Delta,
        Instant,
        Monotonic, //
    },
    workqueue,
};

module! {
    type: Planted,
    name: "planted",
    description: "Bugs for the kernel's detectors to find",
    license: "GPL",
    params: {
        bug: usize {
            default: 0,
            description: "The place of the bug in BUGS",
        },
    },
}

/// `selftests/stress/test_detectors.py` has the same order.
const BUGS: [fn() -> Result; 9] = [
    lock_inversion,
    sleep_in_atomic,
    free_of_active_timer,
    use_after_free,
    leak,
    hung_task,
    soft_lockup,
    stalled_work,
    hard_lockup,
];

/// Longer than the thresholds that the test sets.
const STALL: Delta = Delta::from_secs(10);

fn lock_inversion() -> Result {
    let first = KBox::pin_init(new_spinlock!(()), GFP_KERNEL)?;
    let second = KBox::pin_init(new_spinlock!(()), GFP_KERNEL)?;
    drop((first.lock(), second.lock()));
    drop((second.lock(), first.lock()));
    Ok(())
}

fn sleep_in_atomic() -> Result {
    let lock = KBox::pin_init(new_spinlock!(()), GFP_KERNEL)?;
    let _held = lock.lock();
    black_box(KBox::new(0u64, GFP_KERNEL)?);
    Ok(())
}

fn free_of_active_timer() -> Result {
    extern "C" fn expire(_: *mut bindings::hrtimer) -> bindings::hrtimer_restart {
        bindings::hrtimer_restart::HRTIMER_NORESTART
    }

    let mut timer = KBox::new(bindings::hrtimer::default(), GFP_KERNEL)?;
    let mode = bindings::hrtimer_mode_HRTIMER_MODE_REL;
    // SAFETY: None: the timer is freed while it runs. The detector cancels it.
    unsafe {
        bindings::hrtimer_setup(
            &mut *timer,
            Some(expire),
            bindings::CLOCK_MONOTONIC as _,
            mode,
        );
        bindings::hrtimer_start_range_ns(&mut *timer, STALL.as_nanos(), 0, mode);
    }
    Ok(())
}

fn use_after_free() -> Result {
    let boxed = KBox::new(0, GFP_KERNEL)?;
    let freed: *const u64 = &*boxed;
    drop(boxed);
    // SAFETY: None: the box is gone.
    black_box(unsafe { *black_box(freed) });
    Ok(())
}

/// A stale pointer somewhere may hide one object from kmemleak, but not all of these.
fn leak() -> Result {
    for _ in 0..16 {
        mem::forget(black_box(KBox::new([1u8; 1234], GFP_KERNEL)?));
    }
    Ok(())
}

fn hung_task() -> Result {
    fsleep(STALL);
    Ok(())
}

fn spin() {
    let start = Instant::<Monotonic>::now();
    while start.elapsed() < STALL {}
}

fn soft_lockup() -> Result {
    let lock = KBox::pin_init(new_spinlock!(()), GFP_KERNEL)?;
    let _held = lock.lock();
    spin();
    Ok(())
}

fn stalled_work() -> Result {
    let lock = KBox::pin_init(new_spinlock!(()), GFP_KERNEL)?;
    let held = lock.lock();
    workqueue::system_percpu().try_spawn(GFP_ATOMIC, || ())?;
    spin();
    drop(held);
    // The work must have run before the module goes.
    fsleep(Delta::from_secs(1));
    Ok(())
}

fn hard_lockup() -> Result {
    let lock = KBox::pin_init(new_spinlock_irq!(()), GFP_KERNEL)?;
    let _held = lock.lock();
    spin();
    Ok(())
}

struct Planted;

impl kernel::Module for Planted {
    fn init(_: &'static ThisModule) -> Result<Self> {
        // This index can panic, which is the bug that `scripts/panics` must find.
        BUGS[module_parameters::bug.value()]().map(|()| Self)
    }
}
