// SPDX-License-Identifier: GPL-2.0

//! Fault injection: the rules of a device, and what they do to it.
//!
//! Rules enter the driver at [`Rules::check_call`] and at the [`Hooks`] of each QP, and act on a
//! QP through [`Target`].

mod held;
mod hooks;

pub(crate) use self::hooks::{
    Hooks,
    Injection,
    Verdict, //
};

use crate::{
    port::{
        Port,
        Sender, //
    },
    prelude::*,
    queue::Queue, //
};
use roxe_proto::faults::{
    self,
    Action,
    Entry,
    Occasion,
    Subject, //
};

/// The QP that a rule acts on, during a turn that holds one of its locks.
pub(crate) trait Target: Sender {
    /// Moves the QP to ERR, perhaps with an event.
    fn fail(&self, event: Option<ib::Event>);

    /// Makes the CQ of one of its queues overrun.
    fn overrun(&self, queue: Queue);

    /// Has every QP of the device moved to ERR, and the device reported as failed.
    fn fail_device(&self);

    /// Pays for a step of the turn, or returns `false` if that is over.
    fn step(&self) -> bool;
}

/// The fault rules. Unless they say otherwise, its methods work in any context.
#[pin_data]
pub(crate) struct Rules {
    port: Arc<Port>,
    /// The number of writes, each of which restarts `chance`. It moves under the lock.
    epoch: Atomic<u32>,
    /// The packets that all QPs hold back.
    held: Atomic<u32>,
    #[pin]
    entries: SpinLockIrq<KVVec<Entry>>,
    /// Makes writes take turns. Only its holder adds or removes entries.
    #[pin]
    pub(crate) writer: Mutex<()>,
}

/// Returns the current process as the maker of `qp`, or as a caller.
fn current_subject(qp: Option<Qpn>) -> Subject {
    let (pid, comm) = system::current_process();
    Subject { qp, pid, comm }
}

/// Returns the result that `action` gives a call.
fn call_result(action: Option<Action>) -> Result {
    match action {
        Some(Action::Errno(errno)) => Err(Error::from_errno(i32::from(errno).wrapping_neg())),
        _ => Ok(()),
    }
}

impl Rules {
    pub(crate) fn new(port: Arc<Port>) -> Result<Arc<Self>> {
        let rules = pin_init!(Self {
            port,
            epoch: Atomic::new(0),
            held: Atomic::new(0),
            entries <- new_spinlock_irq!(KVVec::new(), "Rules::entries"),
            writer <- new_mutex!(()),
        });
        Arc::pin_init(rules, GFP_KERNEL)
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.lock().len()
    }

    pub(crate) fn get(&self, place: usize) -> Option<Entry> {
        self.entries.lock().get(place).copied()
    }

    /// Keeps the first `kept` entries and adds `new`. May sleep.
    pub(crate) fn install(&self, kept: usize, new: &[Entry]) -> Result {
        let mut all = KVVec::with_capacity(kept.saturating_add(new.len()), GFP_KERNEL)?;
        let mut entries = self.entries.lock();
        for entry in Iterator::chain(entries.iter().take(kept), new) {
            all.push_within_capacity(*entry)?;
        }
        self.epoch.fetch_add(1, Relaxed);
        let _old = core::mem::replace(&mut *entries, all);
        drop(entries);
        Ok(())
    }

    /// Fails a call that belongs to no QP, if a rule says so.
    pub(crate) fn check_call(&self, op: Op) -> Result {
        let (caller, call) = (current_subject(None), Occasion::Call(op));
        let action = faults::decide(&mut self.entries.lock(), &caller, call, None);
        call_result(action.inspect(|action| self.note(*action)))
    }

    /// Offers the device to the rule that has just been written at `place`, and returns its hit.
    pub(crate) fn written(&self, place: usize) -> Option<Action> {
        let action = self.decide_written(place, &Subject::default());
        action.inspect(|action| self.note(*action))
    }

    fn decide_written(&self, place: usize, who: &Subject) -> Option<Action> {
        let mut entries = self.entries.lock();
        let entry = entries.get_mut(place..=place)?;
        faults::decide(entry, who, Occasion::Written, None)
    }

    /// Returns what the rules need of a QP, and the epoch of those rules.
    fn interest(&self, who: &Subject, service: Service) -> (Interest, u32) {
        let entries = self.entries.lock();
        let each = entries.iter().map(|entry| entry.interest(who, service));
        (
            each.max().unwrap_or(Interest::None),
            self.epoch.load(Relaxed),
        )
    }

    fn note(&self, action: Action) {
        self.port.count(Counter::InjectedFaults);
        trace::fault(&self.port.link, 0, action.name());
    }
}
