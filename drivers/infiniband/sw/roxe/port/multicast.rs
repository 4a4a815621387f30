// SPDX-License-Identifier: GPL-2.0

//! Multicast groups: which QPs are attached, and the netdev's membership.

use crate::{
    limits::{
        Limits,
        MAX_GROUPS,
        MAX_MEMBERS, //
    },
    prelude::*, //
};
use kernel::rbtree::{
    RBTree,
    RBTreeNode, //
};
use roxe_kernel::net::{
    Port,
    Rtnl, //
};

/// The QPs of a group. No QP has number 0, so that marks a free place.
#[derive(Clone, Copy)]
pub(crate) struct Members([Qpn; MAX_MEMBERS as usize]);

impl Members {
    const FREE: Qpn = Qpn::new(0);

    pub(crate) fn iter(&self) -> impl Iterator<Item = Qpn> + '_ {
        self.0.iter().copied().filter(|qp| *qp != Self::FREE)
    }

    /// Puts `new` in the place of `old`, and returns whether that was there.
    fn replace(&mut self, old: Qpn, new: Qpn) -> bool {
        let place = self.0.iter_mut().find(|qp| **qp == old);
        place.map(|place| *place = new).is_some()
    }
}

/// The groups of a device. They change only under the RTNL.
#[pin_data]
pub(crate) struct Groups {
    #[pin]
    tree: SpinLockBh<RBTree<Gid, Members>>,
    net: Arc<Port>,
    limits: Arc<Limits>,
}

impl Groups {
    pub(super) fn new(net: Arc<Port>, limits: Arc<Limits>) -> impl PinInit<Self> {
        pin_init!(Self {
            tree <- SpinLockBh::new(new_spinlock!(RBTree::new(), "Groups::tree")),
            net,
            limits,
        })
    }

    pub(crate) fn members(&self, group: Gid, bh: &Bh) -> Option<Members> {
        self.tree.lock(bh).get(&group).copied()
    }

    fn with<R>(&self, change: impl FnOnce(&mut RBTree<Gid, Members>) -> R) -> R {
        change(&mut self.tree.lock(&Bh::disable()))
    }

    /// Attaches a QP, and joins the group if it is the first. May sleep.
    pub(crate) fn attach(&self, group: Gid, qp: Qpn) -> Result {
        Rtnl::with(|rtnl| {
            let known = self.members(group, &Bh::disable());
            let mut members = known.unwrap_or(Members([Members::FREE; MAX_MEMBERS as usize]));
            // The core passes on a second attachment if its LID differs, and counts each that
            // succeeds. The QP can be destroyed only after as many detachments have succeeded.
            if members.iter().any(|member| member == qp) {
                return Err(EEXIST);
            }
            let count = members.iter().count().saturating_add(1) as u32;
            self.limits
                .check("max_mcast_qp_attach", MAX_MEMBERS, count)?;
            members.replace(Members::FREE, qp);
            let node = RBTreeNode::new(group, members, GFP_KERNEL_ACCOUNT)?;

            if known.is_none() {
                let count = self.with(|tree| tree.iter().count()).saturating_add(1) as u32;
                self.limits.check("max_mcast_grp", MAX_GROUPS, count)?;
                self.net.set_membership(rtnl, group.to_canonical(), true)?;
            }
            self.with(|tree| tree.insert(node));
            Ok(())
        })
    }

    /// Detaches a QP, and leaves the group if it was the last. May sleep.
    pub(crate) fn detach(&self, group: Gid, qp: Qpn) -> Result {
        Rtnl::with(|rtnl| {
            let emptied = self.with(|tree| {
                let members = tree.get_mut(&group).ok_or(EINVAL)?;
                if !members.replace(qp, Members::FREE) {
                    return Err(EINVAL);
                }
                let empty = members.iter().next().is_none();
                Ok(empty && tree.remove(&group).is_some())
            })?;
            if emptied {
                self.leave(rtnl, group);
            }
            Ok(())
        })
    }

    /// Leaves every group on a netdev that the device is about to lose. The QPs stay attached.
    pub(crate) fn leave_all(&self, rtnl: &Rtnl) {
        let mut from = Some(Gid::UNSPECIFIED);
        while let Some(group) = from.and_then(|from| {
            self.with(|tree| tree.cursor_lower_bound(&from).map(|at| *at.current().0))
        }) {
            self.leave(rtnl, group);
            from = group.to_bits().checked_add(1).map(Gid::from_bits);
        }
    }

    /// Leaving fails only if the netdev has gone or has lost the protocol, and its groups too.
    fn leave(&self, rtnl: &Rtnl, group: Gid) {
        let _ = self.net.set_membership(rtnl, group.to_canonical(), false);
    }
}
