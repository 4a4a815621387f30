// SPDX-License-Identifier: GPL-2.0

//! A device: its tables, its port, and its life on a netdev.

mod attributes;
pub(crate) mod faults;
mod gids;
mod multicast;
mod quota;
mod watch;

pub(crate) use self::{
    attributes::{
        MAX_FAST_PAGES,
        MAX_READS, //
    },
    gids::Path,
    quota::{
        Resource,
        Ticket, //
    },
};

use self::{
    faults::Faults,
    gids::Gids,
    multicast::Groups,
    quota::Quotas,
    watch::Watch, //
};
use crate::{
    doorbell::{
        Fifo,
        Owner, //
    },
    engine::{
        self,
        Qp, //
    },
    memory::Keyed,
    stats::{
        self,
        Counters,
        Tally, //
    },
    verbs,
    Driver, //
};
use kernel::{
    prelude::*,
    sync::{
        aref::ARef,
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
    debugfs::Dir,
    net::{
        Endpoint,
        NetDevice,
        NetDeviceInfo,
        Port,
        Rtnl,
        Skb, //
    },
    rdma::{
        self,
        verbs as ib,
        CounterName,
        GidEntry,
        Link,
        Mad, //
    },
    sync::{
        peek,
        Bh,
        Table,
        WorkQueue, //
    },
    system,
};
use roxe_proto::{
    counter::Counter,
    depth::OverLimit,
    number::{
        Key,
        Mtu,
        Qpn, //
    },
    wire,
};

/// The first number for QPs other than the GSI one. InfiniBand reserves the lowest.
const FIRST_QPN: u32 = 16;

/// One RDMA device.
///
/// Its last reference may go in softirq context, so all that sleeps is undone in `destroy`.
#[pin_data]
pub(crate) struct Device {
    pub(crate) link: Arc<Link>,
    pub(crate) port: Arc<Port>,
    pub(crate) qps: Arc<Table<Qp>>,
    pub(crate) keys: Arc<Table<Keyed>>,
    pub(crate) handles: Arc<Table<verbs::ah::Handle>>,
    pub(crate) fifo: Arc<Fifo>,
    /// The owner of all kernel consumers' QPs.
    pub(crate) kernel: Arc<Owner>,
    pub(crate) pagers: Arc<WorkQueue>,
    #[pin]
    pub(crate) counters: Counters,
    #[pin]
    pub(crate) gids: Gids,
    #[pin]
    pub(crate) groups: Groups,
    pub(crate) watch: Arc<Watch>,
    pub(crate) quotas: Quotas,
    /// Whether traffic within the device goes as packets too.
    pub(crate) loopback_packets: Atomic<bool>,
    #[pin]
    pub(crate) faults: Faults,
    /// Whether the netdev is up and has a carrier. The lock keeps the port's events in order.
    #[pin]
    carrier: SpinLockIrq<bool>,
    /// Whether there is a carrier, and no fault rule has taken the port down.
    active: Atomic<bool>,
    /// The `enum ib_mtu` that fits the netdev.
    mtu: Atomic<u32>,
    guid: [u8; 8],
    #[pin]
    debugfs: Mutex<KVec<Arc<Dir>>>,
}

impl Device {
    pub(crate) fn is_active(&self) -> bool {
        peek(&self.active)
    }

    pub(crate) fn mtu(&self) -> Mtu {
        Mtu::from_code(peek(&self.mtu)).unwrap_or(Mtu::MIN)
    }

    /// Returns the way to count what belongs to no QP.
    pub(crate) fn port_tally<'a>(&'a self, bh: &'a Bh) -> Tally<'a> {
        self.counters.port.tally(&self.link, Qpn::default(), bh)
    }

    /// Returns the error for a request beyond a limit, and tells dynamic debug which.
    pub(crate) fn refuse(&self, over: OverLimit) -> Error {
        self.link.debug(format_args!("refused: {over}"));
        EINVAL
    }

    /// Refuses `asked` if it is above the limit called `name`.
    pub(crate) fn check_limit(&self, name: &'static str, limit: u32, asked: u32) -> Result {
        OverLimit::check(name, limit, asked).map_err(|over| self.refuse(over))
    }

    fn set_active(&self, active: bool) {
        self.change_port(|carrier| *carrier = active);
    }

    /// Makes a change that bears on the port's state, and reports what comes of it.
    fn change_port(&self, change: impl FnOnce(&mut bool)) {
        let mut carrier = self.carrier.lock();
        change(&mut carrier);
        let active = *carrier && !self.faults.have_cut_port();
        if self.active.xchg(active, Relaxed) == active {
            return;
        }
        if !active {
            self.counters.port.add(Counter::LinkDowned, 1);
        }
        self.link.dispatch(match active {
            true => ib::IB_EVENT_PORT_ACTIVE,
            false => ib::IB_EVENT_PORT_ERR,
        });
    }

    fn stop_work(&self) {
        self.fifo.close();
        self.watch.close();
    }
}

/// Returns the EUI-64 of the netdev's MAC address, or of a random one if it has none.
fn guid(info: &NetDeviceInfo) -> [u8; 8] {
    const LOCAL: u8 = 2;

    let ([r0, r1, r2, r3], [r4, ..]) = (
        system::random().to_ne_bytes(),
        system::random().to_ne_bytes(),
    );
    let [a, b, c, d, e, f] = match info.has_mac {
        true => info.mac,
        false => [LOCAL, r0, r1, r2, r3, r4],
    };
    [a ^ LOCAL, b, c, 0xff, 0xfe, d, e, f]
}

impl rdma::Device for Device {
    type Module = crate::Roxe;
    type Driver = Driver;
    type Context = verbs::context::Context;
    type Pd = verbs::pd::Pd;
    type Ah = verbs::ah::Ah;
    type Cq = verbs::cq::Cq;
    type Srq = verbs::srq::Srq;
    type Qp = verbs::qp::Qp;
    type Mr = verbs::mr::Mr;
    type Mw = verbs::mw::Mw;
    type CounterSet = stats::CounterSet;

    // The stock rxe provider drives any device with rxe's ID and version.
    const DRIVER_ID: u32 = ib::RDMA_DRIVER_RXE;
    const ABI_VERSION: u32 = 2;
    const GID_TABLE_LEN: u16 = 256;
    const PKEY: u16 = 0xffff;
    const DESCRIPTION: &'static CStr = c"roxe";
    const FIRMWARE: &'static CStr = attributes::FIRMWARE;
    const COUNTERS: &'static [CounterName] = &stats::NAMES;

    fn create(driver: &Driver, link: Arc<Link>, netdev: &NetDevice) -> Result<Arc<Self>> {
        let info = netdev.info();
        if info.vlan {
            link.log_ratelimited(fmt!("add the link to the VLAN's parent, which serves it"));
            return Err(EPERM);
        }
        let qps = Table::new(FIRST_QPN..=Qpn::MULTICAST.get().saturating_sub(1))?;
        let port_counters = stats::CounterSet::new()?;
        let fifo = Fifo::new(link.clone(), driver.workers.clone(), port_counters.clone())?;
        let device = try_pin_init!(Self {
            link,
            port: Arc::new(Port::default(), GFP_KERNEL)?,
            watch: Watch::new(qps.clone())?,
            qps,
            keys: Table::new(1..=Key::MAX_INDEX)?,
            handles: Table::new(1..=Key::MAX_INDEX)?,
            kernel: fifo.new_owner()?,
            fifo,
            pagers: driver.pagers.clone(),
            counters <- Counters::new(port_counters),
            gids <- Gids::new(),
            groups <- Groups::new(),
            quotas: Quotas::default(),
            loopback_packets: Atomic::new(false),
            faults <- Faults::new(),
            carrier <- new_spinlock_irq!(false, "Device::carrier"),
            active: Atomic::new(false),
            mtu: Atomic::new(0),
            guid: guid(&info),
            debugfs <- new_mutex!(KVec::new()),
        });
        let device = Arc::pin_init(device, GFP_KERNEL)?;

        let attach = || {
            driver
                .network
                .attach(netdev, device.clone(), device.port.clone())
        };
        if let Err(error) = Fifo::hire_workers(&device.fifo).and_then(|()| attach()) {
            if error == EADDRINUSE {
                device.link.log_ratelimited(fmt!(
                    "UDP port {} is taken in this namespace; delete its rxe links first",
                    wire::UDP_PORT
                ));
            }
            device.stop_work();
            return Err(error);
        }
        Ok(device)
    }

    fn registered(driver: &Driver, this: &Arc<Self>, name: &CStr) {
        // As in any driver, the device works without its debugfs files.
        if let Ok(dirs) = stats::debugfs::create(driver.debugfs.clone(), this, name) {
            *this.debugfs.lock() = dirs;
        }
    }

    fn destroy(driver: &Driver, this: &Arc<Self>) {
        this.debugfs.lock().clear();
        driver.network.detach(this);
        this.stop_work();
    }

    fn guid(&self) -> [u8; 8] {
        self.guid
    }

    fn attributes(&self) -> ib::DeviceAttributes {
        attributes::of_device(self)
    }

    fn port_attributes(&self) -> ib::PortAttributes {
        attributes::of_port(self)
    }

    fn netdev(&self) -> Option<ARef<NetDevice>> {
        self.port.netdev()
    }

    fn add_gid(&self, entry: GidEntry<'_>) -> Result {
        self.gids.add(&entry, self.port.ifindex_of(entry.netdev))
    }

    fn remove_gid(&self, index: u16) {
        self.gids.remove(index);
    }

    fn read_counters(&self, values: &mut [u64]) {
        stats::fill(values, |counter| match counter {
            Counter::FifoOccupancy => self.fifo.occupancy(),
            _ => self.counters.port.get(counter),
        });
    }

    fn process_mad(&self, request: &Mad) -> Option<Mad> {
        stats::performance::answer(&self.counters, request)
    }
}

impl Endpoint for Device {
    const UDP_PORT: u16 = wire::UDP_PORT;

    fn has_address_of(&self, skb: &Skb) -> bool {
        engine::destination_of(skb).is_some_and(|gid| self.gids.find(gid, skb.ifindex()).is_some())
    }

    fn receive(&self, skb: &Skb, bh: &Bh) {
        if !self.faults.have_cut_port() {
            engine::receive(self, skb, bh);
        }
    }

    fn netdev_changed(&self, _rtnl: &Rtnl, info: NetDeviceInfo) {
        self.mtu.store(info.roce_mtu, Relaxed);
        self.set_active(info.active);
    }

    fn detaching(&self, rtnl: &Rtnl) {
        self.groups.leave_all(rtnl, &self.port);
        self.set_active(false);
        self.link.remove();
    }
}
