// SPDX-License-Identifier: GPL-2.0

//! The law of doorbell pacing.
//!
//! While the doorbell FIFO holds more than a threshold, a doorbell pauses with some probability.
//! Occupancy above the alarm level raises an alert, the FIFO check raises the probability, and a
//! monitor lowers it again while the FIFO is calm.

use core::ops::RangeInclusive;

/// The probability at which every doorbell pauses.
pub const CERTAIN: u32 = 0xffff;

/// A setting of the law.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setting {
    /// Whether doorbells pause at all: 0 or 1.
    Enabled,
    /// The occupancy above which doorbells may pause.
    Threshold,
    /// The occupancy above which an alert is raised. It is above the threshold.
    Alarm,
    /// The probability outside an episode, out of [`CERTAIN`].
    IdleProbability,
    /// The longest that one doorbell pauses, in microseconds.
    MaxPauseUs,
    /// The time between runs of the monitor, in milliseconds.
    PeriodMs,
}

/// What the monitor does after a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tick {
    /// It runs again after one period.
    Again,
    /// It stops: the episode is over.
    Complete,
}

/// How full the FIFO is, as one owner sees it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    /// The work requests that wait for a worker.
    pub occupancy: u64,
    /// Those of them that are this owner's.
    pub own: u64,
    /// The owners that have any.
    pub busy_owners: u32,
}

/// The state of pacing on one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Law {
    enabled: u32,
    threshold: u32,
    alarm: u32,
    idle_probability: u32,
    max_pause_us: u32,
    period_ms: u32,
    /// The probability during an episode.
    raised: Option<u32>,
    /// An alert waits for the check. Further alerts merge with it.
    alerted: bool,
}

impl Default for Law {
    fn default() -> Self {
        Self {
            enabled: 1,
            threshold: 250,
            alarm: 500,
            idle_probability: 127,
            max_pause_us: 20_000,
            period_ms: 5,
            raised: None,
            alerted: false,
        }
    }
}

impl Law {
    /// Returns the value of a setting.
    pub const fn get(&self, setting: Setting) -> u32 {
        match setting {
            Setting::Enabled => self.enabled,
            Setting::Threshold => self.threshold,
            Setting::Alarm => self.alarm,
            Setting::IdleProbability => self.idle_probability,
            Setting::MaxPauseUs => self.max_pause_us,
            Setting::PeriodMs => self.period_ms,
        }
    }

    /// Changes a setting, or changes nothing and returns the values that would make sense.
    pub fn set(&mut self, setting: Setting, value: u32) -> Result<(), RangeInclusive<u32>> {
        let (range, field) = match setting {
            Setting::Enabled => (0..=1, &mut self.enabled),
            Setting::Threshold => (1..=self.alarm.saturating_sub(1), &mut self.threshold),
            Setting::Alarm => (self.threshold.saturating_add(1)..=1 << 24, &mut self.alarm),
            Setting::IdleProbability => (1..=CERTAIN, &mut self.idle_probability),
            Setting::MaxPauseUs => (1..=100_000, &mut self.max_pause_us),
            Setting::PeriodMs => (1..=1000, &mut self.period_ms),
        };
        if !range.contains(&value) {
            return Err(range);
        }
        *field = value;
        Ok(())
    }

    /// Returns the chance that a doorbell pauses, out of [`CERTAIN`].
    pub fn probability(&self) -> u32 {
        if self.alerted {
            return CERTAIN;
        }
        self.raised.unwrap_or(0).max(self.idle_probability)
    }

    /// Returns whether an owner holds more than its share of a FIFO that is above the threshold.
    pub fn is_over_share(&self, load: Load) -> bool {
        let threshold = u64::from(self.threshold);
        self.enabled != 0
            && load.occupancy > threshold
            && load.own.saturating_mul(load.busy_owners.into()) > threshold
    }

    /// Returns whether a doorbell pauses. `dice` gives a random number.
    pub fn pauses(&self, load: Load, dice: impl FnOnce() -> u32) -> bool {
        self.is_over_share(load) && dice() % CERTAIN < self.probability()
    }

    /// Notes the occupancy after a doorbell, and returns whether to queue the FIFO check.
    pub fn alert(&mut self, occupancy: u64) -> bool {
        let raise = !self.alerted && occupancy > self.alarm.into();
        self.alerted |= raise;
        raise
    }

    /// The FIFO check: answers an alert, and returns whether to start the monitor.
    pub fn check(&mut self) -> bool {
        let starts = self.raised.is_none();
        let raised = match self.raised {
            None => self.idle_probability.saturating_mul(8),
            Some(probability) => probability.saturating_mul(2),
        };
        self.raised = Some(raised.min(CERTAIN));
        self.alerted = false;
        starts
    }

    /// One run of the monitor.
    pub fn tick(&mut self, occupancy: u64) -> Tick {
        if occupancy <= self.threshold.into() {
            self.raised = self
                .raised
                .map(|probability| probability.saturating_sub(probability.div_ceil(8)))
                .filter(|probability| *probability > self.idle_probability);
        }
        match self.raised {
            Some(_) => Tick::Again,
            None => Tick::Complete,
        }
    }

    /// Starts the pause of one doorbell.
    pub const fn pause(&self) -> Pause {
        Pause {
            bound_us: Pause::FIRST_BOUND_US,
            left_us: self.max_pause_us,
        }
    }
}

/// The naps of one paused doorbell: random, under a bound that doubles, and finite in sum.
#[derive(Clone, Copy, Debug)]
pub struct Pause {
    bound_us: u32,
    left_us: u32,
}

impl Pause {
    const FIRST_BOUND_US: u32 = 128;
    const LAST_BOUND_US: u32 = 4096;

    /// Returns the next nap in microseconds, or `None` once the pause has been long enough.
    pub fn nap(&mut self, dice: u32) -> Option<u32> {
        let half = self.bound_us >> 1;
        let nap = (half | dice & half.saturating_sub(1)).min(self.left_us);
        self.left_us = self.left_us.saturating_sub(nap);
        self.bound_us = (self.bound_us << 1).min(Self::LAST_BOUND_US);
        (nap > 0).then_some(nap)
    }
}
