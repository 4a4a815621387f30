// SPDX-License-Identifier: GPL-2.0

//! A user context, and the rings that it may map.

use crate::{
    device::Device,
    doorbell::Owner,
    queue::Ring, //
};
use kernel::{
    mm::virt::VmaNew,
    page::PAGE_SHIFT,
    prelude::*,
    sync::{
        new_mutex,
        rcu,
        Arc,
        Mutex, //
    },
};
use roxe_kernel::{
    mem::SharedBuffer,
    rdma::{
        self,
        UserData, //
    },
    sync::{
        Entry,
        Table, //
    },
};
use roxe_proto::depth::Shape;

pub(crate) struct Context {
    /// The context's place in the doorbell FIFO.
    pub(super) owner: Arc<Owner>,
    /// The rings, by the page offset at which they are mapped.
    rings: Arc<Table<SharedBuffer>>,
}

/// The offer to map a ring. Dropping it leaves existing mappings alone.
pub(super) struct Offer {
    entry: Entry<SharedBuffer>,
    size: u32,
}

/// The provider's `struct mminfo`.
#[derive(Clone, Copy, Default, IntoBytes, zerocopy_derive::Immutable)]
#[repr(C)]
pub(super) struct MapInfo {
    offset: u64,
    size: u32,
    pad: u32,
}

impl Offer {
    pub(super) fn info(&self) -> MapInfo {
        MapInfo {
            offset: u64::from(self.entry.number()) << PAGE_SHIFT,
            size: self.size,
            pad: 0,
        }
    }
}

/// The offer of a CQ's or an SRQ's ring, if it is a user's. The lock makes resizes take turns.
pub(super) type CurrentOffer = Pin<KBox<Mutex<Option<Offer>>>>;

/// Allocates a ring, and answers the command with where to map it. The rest of the answer is 0.
pub(super) fn announce_ring(user: UserData<'_, Device>, shape: Shape) -> Result<(Ring, Offer)> {
    let (ring, offer) = user.context().new_ring(shape)?;
    user.respond(offer.info().as_bytes())?;
    Ok((ring, offer))
}

/// Makes the first ring of a CQ or an SRQ. A kernel consumer's has none.
pub(super) fn first_ring(
    user: Option<UserData<'_, Device>>,
    shape: Shape,
) -> Result<(Option<Ring>, CurrentOffer)> {
    let announced = user.map(|user| announce_ring(user, shape));
    let (ring, offer) = announced.transpose()?.unzip();
    Ok((ring, KBox::pin_init(new_mutex!(offer), GFP_KERNEL_ACCOUNT)?))
}

impl Context {
    /// Allocates a ring, and offers it.
    pub(super) fn new_ring(&self, shape: Shape) -> Result<(Ring, Offer)> {
        let ring = Ring::new(shape)?;
        let offer = Offer {
            size: ring.buffer.size().try_into()?,
            entry: self.rings.insert(ring.buffer.clone())?,
        };
        Ok((ring, offer))
    }
}

impl rdma::Context<Device> for Context {
    fn create(device: &Arc<Device>) -> Result<Self> {
        Ok(Self {
            owner: device.fifo.new_owner()?,
            rings: Table::new(1..=i32::MAX as u32)?,
        })
    }

    fn mmap(&self, page_offset: usize, vma: &VmaNew) -> Result {
        let number = page_offset.try_into()?;
        let ring = self.rings.get(number, &rcu::read_lock()).map(Arc::from);
        ring.ok_or(EINVAL)?.map(vma)
    }
}
