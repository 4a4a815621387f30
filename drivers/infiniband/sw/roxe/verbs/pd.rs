// SPDX-License-Identifier: GPL-2.0

//! Protection domains.

use super::{
    context,
    Device, //
};
use crate::{
    checks::Member,
    engine::Engine,
    faults::InForce,
    limits::{
        Charge,
        Resource, //
    },
    memory::Domain,
    prelude::*, //
};

pub(crate) struct Pd {
    pub(super) engine: Arc<Engine>,
    pub(super) domain: Domain,
    pub(super) rules: InForce,
    /// A user's standing in a scope.
    pub(super) member: Option<Arc<Member>>,
    charge: Option<Charge>,
}

impl Pd {
    /// Takes a place within the limit for an object of this domain.
    pub(super) fn charge(&self, resource: Resource) -> Result<Option<Charge>> {
        self.engine.limits.charge(resource, self.charge.is_some())
    }
}

impl<D: Device> rdma::Pd<D> for Pd {
    fn create(device: &Arc<D>, user: Option<UserData<'_, D>>) -> Result<Self> {
        static NEXT: Atomic<u64> = Atomic::new(0);

        let (engine, rules) = (device.engine(), context::rules_of(&**device, user.as_ref()));
        rules.check_call(Op::AllocPd)?;
        Ok(Self {
            rules,
            engine: engine.clone(),
            domain: Domain(NEXT.fetch_add(1, Relaxed)),
            member: user
                .as_ref()
                .and_then(|user| user.context().member().cloned()),
            charge: engine.limits.charge(Resource::Pd, user.is_some())?,
        })
    }
}
