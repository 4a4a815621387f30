// SPDX-License-Identifier: GPL-2.0

//! Scopes: who is checked, and the findings that wait to be read.

use super::{
    member::Tempo,
    Membership, //
};
use crate::prelude::*;
use core::fmt;
use kernel::{
    rbtree::{
        RBTree,
        RBTreeNode, //
    },
    sync::poll::PollCondVar,
};
use roxe_kernel::process::{
    self,
    Process, //
};

/// The room for findings that have not been read: over a thousand.
const UNREAD_BYTES: usize = 256 << 10;
/// The part of it that is kept for the last line.
const LAST_LINE: usize = 128;

pub(crate) struct Settings {
    pub(crate) seed: u64,
    /// Whether the first finding raises `SIGABRT`.
    pub(crate) abort: bool,
    /// The name of the device that is checked as a whole, padded with zeros.
    pub(crate) device: Option<[u8; Link::MAX_NAME]>,
}

/// The lines that the command has yet to read.
#[derive(Default)]
struct Report {
    text: KVVec<u8>,
    /// How much of the text has been read.
    read: usize,
    readers: Option<Arc<PollCondVar>>,
    /// The findings for which there was no room.
    lost: u64,
    aborted: bool,
}

impl fmt::Write for Report {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let mut bytes = text.bytes();
        bytes.try_for_each(|byte| self.text.push_within_capacity(byte).map_err(|_| fmt::Error))
    }
}

impl Report {
    fn notify(&self) {
        self.readers
            .as_ref()
            .inspect(|readers| readers.notify_all());
    }
}

/// One run of the command.
#[pin_data]
pub(crate) struct Scope {
    pub(super) owner: Arc<Process>,
    pub(super) settings: Settings,
    /// By process ID.
    pub(super) tempos: Arc<Table<Tempo>>,
    /// Whether the owner may act on every process.
    admin: bool,
    /// It ends under the report's lock.
    open: Atomic<bool>,
    /// The contexts and kernel consumers' QPs that have been checked.
    opened: Atomic<u64>,
    /// The contexts of descendants that the owner has no right to.
    refused: Atomic<u64>,
    #[pin]
    report: SpinLockBh<Report>,
}

impl Scope {
    pub(super) fn is_open(&self) -> bool {
        peek(&self.open)
    }

    /// Adds a line, if it fits, and aborts `culprit` if that is the first and was asked for.
    pub(super) fn report(
        &self,
        culprit: Option<&Process>,
        bh: &Bh,
        write: impl FnOnce(&mut dyn fmt::Write) -> fmt::Result,
    ) {
        let mut report = self.report.lock(bh);
        if !self.is_open() {
            return;
        }
        let start = report.text.len();
        if write(&mut *report).is_err() || report.text.len() > UNREAD_BYTES - LAST_LINE {
            report.text.truncate(start);
            report.lost = report.lost.saturating_add(1);
        }
        report.notify();
        let culprit = culprit.filter(|_| self.settings.abort && !report.aborted);
        report.aborted |= culprit.is_some();
        drop(report);
        culprit.inspect(|culprit| culprit.abort(self.admin));
    }

    /// Returns whether [`Self::read`] has lines to give, or will never have more.
    pub(crate) fn is_readable(&self) -> bool {
        !self.report.lock(&Bh::disable()).text.is_empty() || !self.is_open()
    }

    /// Moves whole lines to `out`, and returns their length. That is 0 only after the last.
    pub(crate) fn read(&self, out: &mut [u8]) -> Result<usize> {
        let bh = Bh::disable();
        let report = &mut *self.report.lock(&bh);
        let unread = report.text.get(report.read..).unwrap_or_default();
        if unread.is_empty() {
            return if self.is_open() { Err(EAGAIN) } else { Ok(0) };
        }
        let mut fitting = unread.iter().take(out.len());
        let len = fitting
            .rposition(|byte| *byte == b'\n')
            .ok_or(EINVAL)?
            .saturating_add(1);
        out.iter_mut()
            .zip(unread)
            .for_each(|(to, from)| *to = *from);
        report.read = report.read.saturating_add(len);
        if report.read == report.text.len() {
            report.read = 0;
            report.text.clear();
        }
        Ok(len)
    }

    /// Frees the report. May sleep.
    pub(crate) fn forget(&self) {
        let _report = core::mem::take(&mut *self.report.lock(&Bh::disable()));
    }
}

/// The scopes that are open. Its methods may sleep.
#[pin_data]
pub(crate) struct Scopes {
    #[pin]
    open: Mutex<Open>,
}

struct Open {
    by_owner: RBTree<process::Id, Arc<Scope>>,
    /// Those that check a whole device.
    wide: KVec<Arc<Scope>>,
}

impl Open {
    fn of_device(&self, name: &[u8; Link::MAX_NAME]) -> Option<&Arc<Scope>> {
        let mut wide = self.wide.iter();
        wide.find(|scope| scope.settings.device.as_ref() == Some(name))
    }
}

impl Scopes {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let open = Open {
            by_owner: RBTree::new(),
            wide: KVec::new(),
        };
        Arc::pin_init(pin_init!(Self { open <- new_mutex!(open) }), GFP_KERNEL)
    }

    /// Starts to check the descendants of `owner`. Only it has memory charged for that.
    pub(crate) fn start(
        &self,
        owner: Arc<Process>,
        settings: Settings,
        readers: Arc<PollCondVar>,
    ) -> Result<Arc<Scope>> {
        let (id, admin, device) = (owner.id(), owner.is_admin(), settings.device);
        if device.is_some() && !admin {
            return Err(EPERM);
        }
        let report = Report {
            text: KVVec::with_capacity(UNREAD_BYTES, GFP_KERNEL_ACCOUNT | __GFP_NOWARN)?,
            readers: Some(readers),
            ..Default::default()
        };
        let tempos = Table::new(0..=u32::MAX)?;
        let scope = pin_init!(Scope {
            owner,
            settings,
            tempos,
            admin,
            open: Atomic::new(true),
            opened: Atomic::new(0),
            refused: Atomic::new(0),
            report <- SpinLockBh::new(new_spinlock!(report, "Scope::report")),
        });
        let scope = Arc::pin_init(scope, GFP_KERNEL_ACCOUNT)?;
        let node = RBTreeNode::new(id, scope.clone(), GFP_KERNEL_ACCOUNT)?;

        let mut open = self.open.lock();
        if open
            .by_owner
            .get(&id)
            .or_else(|| open.of_device(&device?))
            .is_some()
        {
            return Err(EBUSY);
        }
        if device.is_some() {
            open.wide.push(scope.clone(), GFP_KERNEL)?;
        }
        open.by_owner.insert(node);
        Ok(scope)
    }

    /// Ends a scope, if it is open, and gives its report the last line. Its members go on as
    /// other programs do, with the capacities that they have.
    pub(crate) fn end(&self, scope: &Arc<Scope>) {
        use fmt::Write;

        let mut open = self.open.lock();
        if !scope.is_open() {
            return;
        }
        open.by_owner.remove(&scope.owner.id());
        open.wide.retain(|other| !Arc::ptr_eq(other, scope));

        let bh = Bh::disable();
        let mut report = scope.report.lock(&bh);
        scope.open.store(false, Relaxed);
        let (opened, refused, lost) = (peek(&scope.opened), peek(&scope.refused), report.lost);
        let _ = writeln!(report, "end opened={opened} refused={refused} lost={lost}");
        report.notify();
    }

    /// Puts a context that the current process opens into the nearest scope that has a right to
    /// it, or else into the device's. Without `user`, that is for a kernel consumer's QP.
    pub(crate) fn join(&self, device: &Link, user: bool) -> Result<Option<Membership>> {
        let open = self.open.lock();
        if open.by_owner.is_empty() {
            return Ok(None);
        }
        let entitled = |id| {
            let scope = open.by_owner.get(&id)?;
            let entitled = scope.owner.may_trace_current();
            scope.refused.add(u64::from(!entitled), Relaxed);
            entitled.then_some(scope)
        };
        let name = device.name();
        let nearest = user.then(|| process::find_ancestor(entitled)).flatten();
        let Some(scope) = nearest.or_else(|| open.of_device(&name)).cloned() else {
            return Ok(None);
        };
        scope.opened.add(1, Relaxed);
        drop(open);
        Membership::new(scope, name, user).map(Some)
    }
}
