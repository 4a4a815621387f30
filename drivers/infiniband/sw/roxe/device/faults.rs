// SPDX-License-Identifier: GPL-2.0

//! The fault rules of a device, their debugfs file, and the faults of calls, port and device.
//!
//! `engine/inject.rs` has the faults of requests and QPs, and `engine/tamper.rs` those of packets.

use super::Device;
use crate::engine::Qp;
use kernel::{
    prelude::*,
    seq_file::SeqFile,
    seq_print,
    str::CString,
    sync::{
        atomic::{
            Atomic,
            Relaxed, //
        },
        new_mutex,
        new_spinlock_irq,
        Arc,
        Mutex,
        SpinLockIrq, //
    },
};
use roxe_kernel::{
    debugfs::{
        File,
        MAX_WRITE, //
    },
    rdma::verbs as ib,
    sync::peek,
    system,
    trace, //
};
use roxe_proto::{
    counter::Counter,
    faults::{
        self,
        Action,
        Entry,
        Line,
        Occasion,
        Op,
        Subject, //
    },
    number::Qpn,
    run::Service,
};

/// The fault rules. Unless they say otherwise, its methods work in any context.
#[pin_data]
pub(crate) struct Faults {
    /// Whether there are rules. While there are none, the data path reads nothing else.
    armed: Atomic<bool>,
    /// Whether a rule has taken the port down.
    pub(super) port_down: Atomic<bool>,
    /// The number of writes, each of which restarts `chance`.
    pub(crate) epoch: Atomic<u32>,
    /// The packets that all QPs hold back.
    pub(crate) held: Atomic<u32>,
    #[pin]
    entries: SpinLockIrq<KVVec<Entry>>,
    /// Makes writes take turns. Only its holder adds or removes entries.
    #[pin]
    writer: Mutex<()>,
}

impl Faults {
    pub(super) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            armed: Atomic::new(false),
            port_down: Atomic::new(false),
            epoch: Atomic::new(0),
            held: Atomic::new(0),
            entries <- new_spinlock_irq!(KVVec::new(), "Faults::entries"),
            writer <- new_mutex!(()),
        })
    }

    #[inline]
    pub(crate) fn are_armed(&self) -> bool {
        peek(&self.armed)
    }

    /// Returns whether a rule has taken the port down, which stops same-host traffic too.
    #[inline]
    pub(crate) fn have_cut_port(&self) -> bool {
        peek(&self.port_down)
    }

    pub(crate) fn decide(&self, who: &Subject, what: Occasion, nth: Option<u64>) -> Option<Action> {
        faults::decide(&mut self.entries.lock(), who, what, nth)
    }

    /// Offers a QP, or the device, to the rule that has just been written at `place`.
    pub(crate) fn decide_written(&self, place: usize, who: &Subject) -> Option<Action> {
        let mut entries = self.entries.lock();
        let entry = entries.get_mut(place..=place)?;
        faults::decide(entry, who, Occasion::Written, None)
    }

    /// Returns whether a rule needs the traffic of `who` as packets.
    pub(crate) fn need_packets(&self, who: &Subject, service: Service) -> bool {
        let needs = |entry: &Entry| entry.needs_packets(who, service);
        self.entries.lock().iter().any(needs)
    }

    fn entry(&self, place: usize) -> Option<Entry> {
        self.entries.lock().get(place).copied()
    }

    /// Keeps the first `kept` entries and adds `new`. May sleep.
    fn install(&self, kept: usize, new: &[Entry]) -> Result {
        let mut all = KVVec::with_capacity(kept.saturating_add(new.len()), GFP_KERNEL)?;
        let mut entries = self.entries.lock();
        for entry in Iterator::chain(entries.iter().take(kept), new) {
            all.push_within_capacity(*entry)?;
        }
        self.epoch.fetch_add(1, Relaxed);
        self.armed.store(!all.is_empty(), Relaxed);
        let _old = core::mem::replace(&mut *entries, all);
        drop(entries);
        Ok(())
    }
}

/// Returns the current process as the maker of `qp`, or as a caller.
pub(crate) fn current_subject(qp: Option<Qpn>) -> Subject {
    let (pid, comm) = system::current_process();
    Subject { qp, pid, comm }
}

/// Returns the result that `action` gives a call.
pub(crate) fn call_result(action: Option<Action>) -> Result {
    match action {
        Some(Action::Errno(errno)) => Err(Error::from_errno(i32::from(errno).wrapping_neg())),
        _ => Ok(()),
    }
}

impl Device {
    /// Fails a call that belongs to no QP, if a rule says so. Works in any context.
    pub(crate) fn check_call(&self, op: Op) -> Result {
        if !self.faults.are_armed() {
            return Ok(());
        }
        let caller = current_subject(None);
        let action = self.faults.decide(&caller, Occasion::Call(op), None);
        call_result(action.inspect(|action| self.note_fault(*action)))
    }

    fn note_fault(&self, action: Action) {
        self.counters.port.add(Counter::InjectedFaults, 1);
        trace::fault(&self.link, 0, action.name());
    }

    /// Takes the port down, or lets it follow its netdev again. Works in any context.
    pub(crate) fn cut_port(&self, down: bool) {
        self.change_port(|_| self.faults.port_down.store(down, Relaxed));
    }

    /// Moves every QP but the management one to ERR, and reports the device as failed. May sleep.
    pub(crate) fn fail(&self) {
        for qp in self.qps.iter(false).filter(|qp| qp.number != Qpn::GSI) {
            Qp::fail_with_device(&qp);
            system::cond_resched();
        }
        self.link.dispatch(ib::IB_EVENT_DEVICE_FATAL);
    }

    /// Lets the rule at `place` act, if it is one that does so when written. May sleep.
    fn act_at_once(&self, place: usize) {
        if let Some(action) = self.faults.decide_written(place, &Subject::default()) {
            self.note_fault(action);
            return match action {
                Action::DeviceFatal => self.fail(),
                _ => self.cut_port(action == Action::PortDown),
            };
        }
        let wants_qp = |entry: Entry| entry.is_live() && entry.rule.acts_at_once();
        let qps = self.qps.iter(false);
        for qp in qps.take_while(|_| self.faults.entry(place).is_some_and(wants_qp)) {
            Qp::offer_to_rule(&qp, place);
            system::cond_resched();
        }
    }
}

/// The debugfs file `faults`.
pub(crate) struct FaultsFile {
    device: Arc<Device>,
    directory: CString,
}

impl FaultsFile {
    pub(crate) fn new(device: &Arc<Device>, directory: &CStr) -> Result<Self> {
        Ok(Self {
            device: device.clone(),
            directory: directory.try_into()?,
        })
    }

    /// Says why a write is refused. Only root can write, so no rate limit need hide that.
    fn refuse(&self, why: core::fmt::Arguments<'_>) -> Error {
        pr_info!("{}: faults: {}\n", &*self.directory, why);
        EINVAL
    }
}

impl File for FaultsFile {
    type Module = crate::Roxe;

    fn show(&self, out: &SeqFile) {
        let faults = &self.device.faults;
        let _unchanged = faults.writer.lock();
        for entry in (0..faults::MAX_RULES).map_while(|place| faults.entry(place)) {
            seq_print!(out, "{}\n", format_args!("{entry}"));
        }
    }

    fn is_writable(&self) -> bool {
        true
    }

    fn store(&self, text: Result<&[u8]>) -> Result {
        let text = text
            .map_err(|_| self.refuse(format_args!("write above the limit of {MAX_WRITE} bytes")))?;
        let (device, faults) = (&self.device, &self.device.faults);
        let _turn = faults.writer.lock();
        let held = faults.entries.lock().len();
        let (mut new, mut cleared) = (KVVec::new(), false);
        for line in faults::parse(text, held) {
            match line.map_err(|mistake| self.refuse(format_args!("{mistake}")))? {
                Line::Rule(rule) => new.push(Entry::from(rule), GFP_KERNEL)?,
                Line::Clear => (new, cleared) = (KVVec::new(), true),
            }
        }
        if new.is_empty() && !cleared {
            return Ok(());
        }

        let kept = if cleared { 0 } else { held };
        faults.install(kept, &new)?;
        if cleared {
            device.cut_port(false);
        }
        for place in (kept..).take(new.len()) {
            device.act_at_once(place);
        }
        Ok(())
    }
}
