// SPDX-License-Identifier: GPL-2.0

//! Whose turn it is, and how much work waits.

use super::{
    Fifo,
    State, //
};
use crate::engine::Qp;
use kernel::{
    list::{
        impl_list_arc_safe,
        impl_list_item,
        AtomicTracker,
        List,
        ListArc,
        ListLinks,
        TryNewListArc, //
    },
    prelude::*,
    sync::{
        atomic::{
            Atomic,
            Relaxed, //
        },
        Arc,
        ArcBorrow,
        LockedBy, //
    },
};
use roxe_kernel::sync::peek;
use roxe_proto::pacing::Load;

/// A user context, or the kernel.
#[pin_data]
pub(crate) struct Owner {
    #[pin]
    links: ListLinks,
    #[pin]
    tracker: AtomicTracker,
    share: LockedBy<Share, State>,
}

#[derive(Default)]
struct Share {
    /// The owner's QPs that wait for a worker.
    waiting: List<Qp>,
    /// The owner's part of the occupancy.
    weight: u64,
    /// The workers that serve it now.
    workers: u32,
}

impl_list_arc_safe! {
    impl ListArcSafe<0> for Owner { tracked_by tracker: AtomicTracker; }
}

impl_list_item! {
    impl ListItem<0> for Owner { using ListLinks { self.links }; }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Absent,
    Waiting,
    Running,
    /// Running, and rung again since the turn began.
    Rung,
}

/// A QP's standing in the FIFO.
pub(crate) struct Seat {
    /// The stage, and the QP's part of the occupancy.
    standing: LockedBy<(Stage, u32), State>,
    /// Whether the stage is not `Absent`, for a doorbell to read without the lock.
    taken: Atomic<bool>,
}

impl Seat {
    pub(crate) fn is_taken(&self) -> bool {
        peek(&self.taken)
    }
}

impl Fifo {
    pub(crate) fn new_owner(&self) -> Result<Arc<Owner>> {
        let owner = pin_init!(Owner {
            links <- ListLinks::new(),
            tracker <- AtomicTracker::new(),
            share: LockedBy::new(&self.state, Share::default()),
        });
        Arc::pin_init(owner, GFP_KERNEL_ACCOUNT)
    }

    pub(crate) fn new_seat(&self) -> Seat {
        Seat {
            standing: LockedBy::new(&self.state, (Stage::Absent, 0)),
            taken: Atomic::new(false),
        }
    }
}

#[derive(Default)]
pub(super) struct Rota {
    /// The owners that have a QP waiting.
    owners: List<Owner>,
    /// The QPs that wait or run.
    pub(super) seated: u32,
    pub(super) occupancy: u64,
    /// The owners with a part of the occupancy.
    busy_owners: u32,
}

impl State {
    pub(super) fn load(&mut self, owner: &Owner) -> Load {
        Load {
            own: owner.share.access_mut(self).weight,
            occupancy: self.rota.occupancy,
            busy_owners: self.rota.busy_owners,
        }
    }

    fn stage(&mut self, qp: &Qp) -> Stage {
        qp.seat.standing.access_mut(self).0
    }

    /// Moves a QP to a stage, and weighs it anew.
    fn set_stage(&mut self, qp: &Qp, stage: Stage) {
        let seated = stage != Stage::Absent;
        let weight = if seated { qp.backlog() } else { 0 };
        let (was, old) = core::mem::replace(qp.seat.standing.access_mut(self), (stage, weight));
        qp.seat.taken.store(seated, Relaxed);

        let reweigh = |total: u64| {
            total
                .saturating_sub(old.into())
                .saturating_add(weight.into())
        };
        let recount = |count: u32, before: bool, after: bool| {
            count
                .saturating_sub(before.into())
                .saturating_add(after.into())
        };
        let share = qp.owner.share.access_mut(self);
        let was_busy = share.weight > 0;
        share.weight = reweigh(share.weight);
        let is_busy = share.weight > 0;

        let rota = &mut self.rota;
        rota.occupancy = reweigh(rota.occupancy);
        rota.busy_owners = recount(rota.busy_owners, was_busy, is_busy);
        rota.seated = recount(rota.seated, was != Stage::Absent, seated);
    }

    /// Puts a QP behind its owner's others. An owner that has a place in line keeps it.
    ///
    /// One that has no worker passes the first in line if that has one, so that an owner with a
    /// single QP gets as much of the workers as one with many.
    fn line_up(&mut self, qp: ArcBorrow<'_, Qp>) {
        self.set_stage(&qp, Stage::Waiting);
        if let Some(entry) = ListArc::try_from_arc_borrow(qp) {
            qp.owner.share.access_mut(self).waiting.push_back(entry);
        }
        let Some(owner) = ListArc::try_from_arc_borrow(qp.owner.as_arc_borrow()) else {
            return;
        };
        let is_served = |owner: &Owner| owner.share.access(self).workers > 0;
        let first = self.rota.owners.iter().next();
        match first.is_some_and(|first| is_served(&first) && !is_served(&owner)) {
            true => self.rota.owners.push_front(owner),
            false => self.rota.owners.push_back(owner),
        }
    }

    pub(super) fn enter(&mut self, qp: ArcBorrow<'_, Qp>) {
        match self.stage(&qp) {
            Stage::Absent | Stage::Waiting => self.line_up(qp),
            Stage::Running | Stage::Rung => self.set_stage(&qp, Stage::Rung),
        }
    }

    /// Takes the first QP of the first owner, and sends that owner to the back.
    pub(super) fn take_next(&mut self) -> Option<Arc<Qp>> {
        let owner = self.rota.owners.pop_front()?;
        let share = owner.share.access_mut(self);
        let qp = share.waiting.pop_front()?.into_arc();
        share.workers = share.workers.saturating_add(1);
        if !share.waiting.is_empty() {
            self.rota.owners.push_back(owner);
        }
        qp.seat.standing.access_mut(self).0 = Stage::Running;
        Some(qp)
    }

    /// Ends a QP's turn. `more` says that it stopped only because the turn was over.
    pub(super) fn put_back(&mut self, qp: ArcBorrow<'_, Qp>, more: bool) {
        let share = qp.owner.share.access_mut(self);
        share.workers = share.workers.saturating_sub(1);
        if (more || self.stage(&qp) == Stage::Rung) && !self.closed {
            self.line_up(qp);
        } else {
            self.set_stage(&qp, Stage::Absent);
        }
    }
}
