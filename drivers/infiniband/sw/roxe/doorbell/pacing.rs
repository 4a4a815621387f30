// SPDX-License-Identifier: GPL-2.0

//! The three actors of the pacing law: a doorbell that pauses, the FIFO check, and the monitor.

use super::{
    Fifo,
    Owner,
    State,
    CHECK,
    MONITOR, //
};
use core::ops::RangeInclusive;
use kernel::{
    prelude::*,
    sync::Arc,
    time::{
        delay::fsleep,
        msecs_to_jiffies,
        Delta, //
    },
    workqueue::WorkItem,
};
use roxe_kernel::{
    sync::system_queue,
    system,
    trace, //
};
use roxe_proto::{
    counter::Counter,
    pacing::{
        Law,
        Pause,
        Setting,
        Tick, //
    },
};

impl Fifo {
    pub(crate) fn law(&self) -> Law {
        self.state.lock().law
    }

    pub(crate) fn set(&self, setting: Setting, value: u32) -> Result<(), RangeInclusive<u32>> {
        self.state.lock().law.set(setting, value)
    }

    /// Sleeps while `owner` holds more than its share, but no longer than the pause allows.
    ///
    /// Returns the microseconds that it took.
    pub(crate) fn pause(&self, owner: &Owner, mut pause: Pause) -> u64 {
        self.trace(c"pause", &self.state.lock());
        let start = system::now();
        while let Some(nap) = pause.nap(system::random()) {
            fsleep(Delta::from_micros(nap.into()));
            let mut state = self.state.lock();
            let load = state.load(owner);
            if !state.law.is_over_share(load) {
                break;
            }
        }
        system::now().saturating_sub(start).div_ceil(1000)
    }

    fn trace(&self, step: &'static CStr, state: &State) {
        trace::pacing(
            &self.link,
            step,
            state.rota.occupancy,
            state.law.probability(),
        );
    }

    fn start_monitor(self: Arc<Self>) {
        let period = msecs_to_jiffies(self.law().get(Setting::PeriodMs));
        let _ = system_queue().enqueue_delayed::<_, MONITOR>(self, period);
    }
}

impl WorkItem<CHECK> for Fifo {
    type Pointer = Arc<Self>;

    fn run(this: Arc<Self>) {
        let mut state = this.state.lock();
        let starts = state.law.check();
        this.counters.add(Counter::PacingAlerts, 1);
        this.trace(c"alert", &state);
        drop(state);
        if starts {
            this.start_monitor();
        }
    }
}

impl WorkItem<MONITOR> for Fifo {
    type Pointer = Arc<Self>;

    fn run(this: Arc<Self>) {
        let mut state = this.state.lock();
        let occupancy = state.rota.occupancy;
        let tick = state.law.tick(occupancy);
        let (counter, step) = match tick {
            Tick::Again => (Counter::PacingReschedule, c"reschedule"),
            Tick::Complete => (Counter::PacingComplete, c"complete"),
        };
        this.counters.add(counter, 1);
        this.trace(step, &state);
        drop(state);
        if tick == Tick::Again {
            this.start_monitor();
        }
    }
}
