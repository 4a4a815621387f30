// SPDX-License-Identifier: GPL-2.0

//! The device and its port.
//!
//! Every callback in this module and its siblings has the same safety requirement: the core calls
//! it as the member of `ib_device_ops` that it is named after, on a device that [`attach`] set up
//! for `D`. The arguments are then valid for the call, and each object is an [`Object`] that was
//! created by our callback and is not destroyed meanwhile. The comments call this the contract.
//!
//! The device itself is an exception, for four callbacks can come after `dealloc_driver`. Its copy
//! in the sysfs of a dying namespace calls `query_port` and `get_netdev`. After a registration
//! that failed, the core's GID worker calls `get_netdev`, `add_gid` and `del_gid`.

use super::{
    ah,
    context,
    counters,
    cq::{
        self,
        KernelQp, //
    },
    mr,
    object::{
        status,
        Object,
        PORT, //
    },
    qp,
    srq,
    sysfs,
    verbs::{
        DeviceAttributes,
        PortAttributes, //
    },
    CounterName,
    Link, //
};
use crate::{
    bindings,
    net::NetDevice,
    sync::{
        RcuCell,
        Table, //
    },
};
use core::{
    net::Ipv6Addr,
    ptr, //
};
use kernel::{
    error::from_err_ptr,
    prelude::*,
    sync::{
        aref::ARef,
        rcu,
        Arc, //
    },
};

/// A management datagram.
pub type Mad = [u8; size_of::<bindings::ib_mad>()];

/// An entry of the GID table, which the core fills from the netdev and those on top of it.
pub struct GidEntry<'a> {
    /// Its place in the table.
    pub index: u16,
    /// The address.
    pub gid: Ipv6Addr,
    /// The netdev that has the address.
    pub netdev: &'a NetDevice,
    /// The VLAN of that netdev.
    pub vlan: Option<u16>,
}

/// A software RoCEv2 device.
pub trait Device: Sized + Send + Sync + 'static {
    /// What all devices of the driver share.
    type Driver: Send + Sync + 'static;
    /// A user context.
    type Context: super::Context<Self>;
    /// A protection domain.
    type Pd: super::Pd<Self>;
    /// An address handle.
    type Ah: super::Ah<Self>;
    /// A completion queue.
    type Cq: super::Cq<Self>;
    /// A shared receive queue.
    type Srq: super::Srq<Self>;
    /// A queue pair.
    type Qp: super::Qp<Self>;
    /// A memory region.
    type Mr: super::Mr<Self>;
    /// A memory window.
    type Mw: super::Mw<Self>;
    /// A set of counters that QPs can be bound to.
    type CounterSet: super::CounterSet<Self>;

    /// The `enum rdma_driver_id` by which rdma-core picks a provider.
    const DRIVER_ID: u32;
    /// The version of the interface to that provider.
    const ABI_VERSION: u32;
    /// The size of the GID table.
    const GID_TABLE_LEN: u16;
    /// The one P_Key.
    const PKEY: u16;
    /// The node description.
    const DESCRIPTION: &'static CStr;
    /// The firmware version that sysfs shows.
    const FIRMWARE: &'static CStr;
    /// The names of the counters.
    const COUNTERS: &'static [CounterName];

    /// Creates a device on `netdev`. Unless this fails, [`Self::destroy`] follows.
    fn create(driver: &Self::Driver, link: Arc<Link>, netdev: &NetDevice) -> Result<Arc<Self>>;

    /// Learns that the device is registered.
    fn registered(driver: &Self::Driver, this: &Arc<Self>);

    /// Learns that a device may have a new name. The core's list of devices is locked meanwhile.
    fn renamed(driver: &Self::Driver);

    /// Cleans up after the device, all of whose objects are gone.
    fn destroy(driver: &Self::Driver, this: &Arc<Self>);

    /// Returns the node GUID.
    fn guid(&self) -> [u8; 8];

    /// Returns the limits and capabilities, for a context or for everyone.
    ///
    /// The core answers all but a user's extended query from the latter.
    fn attributes(&self, context: Option<&Self::Context>) -> DeviceAttributes;

    /// Returns the state of the port. The lengths of its tables are filled in afterwards.
    fn port_attributes(&self) -> PortAttributes;

    /// Returns the netdev. Must not sleep.
    fn netdev(&self) -> Option<ARef<NetDevice>>;

    /// Learns of a new GID.
    fn add_gid(&self, entry: GidEntry<'_>) -> Result;

    /// Learns that the GID at `index` is gone.
    fn remove_gid(&self, index: u16);

    /// Reads the port's counters, in the order of [`Self::COUNTERS`], without those of bound QPs.
    fn read_counters(&self, values: &mut [u64]);

    /// Sees a MAD, and returns the reply if it is for the driver.
    fn process_mad(&self, request: &Mad) -> Option<Mad>;
}

pub(super) struct Attached<D: Device> {
    pub(super) data: Arc<D>,
    pub(super) link: Arc<Link>,
    pub(super) driver: Arc<D::Driver>,
    pub(super) kernel_qps: Arc<Table<KernelQp>>,
    /// The netdev, if it has a parent. That is the device's parent too, and must not go first.
    pub(super) sibling: Option<ARef<NetDevice>>,
}

/// `dealloc_driver` empties the cell, which then needs no drop and lasts as long as the memory.
pub(super) type DeviceObject<D> = Object<bindings::ib_device, RcuCell<Attached<D>>>;

/// # Safety
///
/// [`attach`] set up `raw` for `D`, and the core does not call `dealloc_driver` before `'a` ends.
pub(super) unsafe fn attached<'a, D: Device>(raw: *mut bindings::ib_device) -> &'a Attached<D> {
    // SAFETY: By the safety requirements the cell is full, and stays so.
    unsafe { &*DeviceObject::<D>::get(raw).as_ptr() }
}

/// Returns the driver's data.
///
/// # Safety
///
/// As for [`attached`].
pub(super) unsafe fn data<'a, D: Device>(raw: *mut bindings::ib_device) -> &'a Arc<D> {
    // SAFETY: By the safety requirements.
    &unsafe { attached::<D>(raw) }.data
}

/// Returns the driver's data, unless the device has been removed.
///
/// # Safety
///
/// `raw` is a valid device that [`attach`] set up for `D`.
unsafe fn data_if_any<D: Device>(raw: *mut bindings::ib_device) -> Option<Arc<D>> {
    // SAFETY: By the safety requirements. The cell is never taken.
    let cell = unsafe { DeviceObject::<D>::get(raw) };
    Some(cell.get(&rcu::read_lock())?.data.clone())
}

/// Gives a device the driver's data, its identity and its callbacks.
///
/// # Safety
///
/// `raw` is a new [`DeviceObject<D>`] that no one else has.
pub(super) unsafe fn attach<D: Device>(raw: *mut bindings::ib_device, attached: Arc<Attached<D>>) {
    let mut ops = bindings::ib_device_ops {
        owner: crate::compat::this_module().cast(),
        driver_id: D::DRIVER_ID,
        uverbs_abi_ver: D::ABI_VERSION,
        device_group: &raw const sysfs::GROUP,
        add_gid: Some(add_gid::<D>),
        dealloc_driver: Some(dealloc_driver::<D>),
        del_gid: Some(del_gid::<D>),
        get_dev_fw_str: Some(get_dev_fw_str::<D>),
        get_link_layer: Some(get_link_layer),
        get_netdev: Some(get_netdev::<D>),
        get_port_immutable: Some(get_port_immutable::<D>),
        process_mad: Some(process_mad::<D>),
        query_device: Some(query_device::<D>),
        query_pkey: Some(query_pkey::<D>),
        query_port: Some(query_port::<D>),
        ..Default::default()
    };
    ah::install::<D>(&mut ops);
    context::install::<D>(&mut ops);
    counters::install::<D>(&mut ops);
    cq::install::<D>(&mut ops);
    mr::install::<D>(&mut ops);
    qp::install::<D>(&mut ops);
    srq::install::<D>(&mut ops);

    // SAFETY: The device is ours alone, and the core copies the callbacks. `sibling` keeps the
    // parent until `dealloc_driver`, which comes after the device has left sysfs.
    unsafe {
        if let Some(netdev) = &attached.sibling {
            let device = (&raw mut (*raw).__bindgen_anon_1.dev).cast::<kernel::bindings::device>();
            (*device).parent = netdev.parent();
        }
        (*raw).node_type = bindings::RDMA_NODE_IB_CA as u8;
        (*raw).node_guid = u64::from_ne_bytes(attached.data.guid());
        (*raw).phys_port_cnt = PORT;
        // Userspace rings the doorbell and arms a CQ through the kernel.
        (*raw).uverbs_cmd_mask |= 1 << bindings::IB_USER_VERBS_CMD_POST_SEND
            | 1 << bindings::IB_USER_VERBS_CMD_REQ_NOTIFY_CQ;
        copy_text(&mut (*raw).node_desc, D::DESCRIPTION);
        (*raw).num_comp_vectors = bindings::roxe_num_possible_cpus() as c_int;
        bindings::roxe_ib_mark_name_assigned_by_user(raw);
        DeviceObject::data_ptr(raw).write(RcuCell::new(Some(attached)));
        bindings::ib_set_device_ops(raw, &ops);
    }
}

/// Copies as much of `text` as fits with its terminator, and fills the rest with zeros.
pub(super) fn copy_text(field: &mut [c_char], text: &CStr) {
    let room = field.len().saturating_sub(1);
    let mut text = text.to_bytes().iter().take(room);
    field.fill_with(|| text.next().map_or(0, |byte| *byte));
}

/// # Safety
///
/// The contract. The core calls it when no callback that uses [`data`] can run any more.
unsafe extern "C" fn dealloc_driver<D: Device>(raw: *mut bindings::ib_device) {
    // SAFETY: By the contract.
    if let Some(attached) = unsafe { DeviceObject::<D>::get(raw) }.replace(None) {
        D::destroy(&attached.driver, &attached.data);
        attached.link.remove();
    }
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn query_device<D: Device>(
    raw: *mut bindings::ib_device,
    attributes: *mut DeviceAttributes,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: By the contract. A user's query has a context, but no object that would have put
    // that into its bundle.
    unsafe {
        let context = (!udata.is_null()).then(|| bindings::roxe_udata_file_context(udata));
        let context = context.and_then(|context| from_err_ptr(context).ok());
        let context = context.map(|context| &context::ContextObject::<D>::get(context).0);
        attributes.write(data::<D>(raw).attributes(context));
    }
    0
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn query_port<D: Device>(
    raw: *mut bindings::ib_device,
    _port: u32,
    out: *mut PortAttributes,
) -> c_int {
    // SAFETY: By the contract.
    let Some(device) = (unsafe { data_if_any::<D>(raw) }) else {
        return ENODEV.to_errno();
    };
    let mut attributes = device.port_attributes();
    attributes.gid_tbl_len = D::GID_TABLE_LEN.into();
    attributes.pkey_tbl_len = 1;
    attributes.set_ip_gids(1);
    // SAFETY: By the contract.
    unsafe { out.write(attributes) };
    0
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn get_port_immutable<D: Device>(
    _: *mut bindings::ib_device,
    _port: u32,
    out: *mut bindings::ib_port_immutable,
) -> c_int {
    let immutable = bindings::ib_port_immutable {
        pkey_tbl_len: 1,
        gid_tbl_len: D::GID_TABLE_LEN.into(),
        core_cap_flags: bindings::ROXE_CORE_PORT_ROCE_V2,
        max_mad_size: size_of::<Mad>() as u32,
    };
    // SAFETY: By the contract.
    unsafe { out.write(immutable) };
    0
}

extern "C" fn get_link_layer(_: *mut bindings::ib_device, _port: u32) -> bindings::rdma_link_layer {
    bindings::IB_LINK_LAYER_ETHERNET
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn query_pkey<D: Device>(
    _: *mut bindings::ib_device,
    _port: u32,
    index: u16,
    pkey: *mut u16,
) -> c_int {
    if index != 0 {
        return EINVAL.to_errno();
    }
    // SAFETY: By the contract.
    unsafe { pkey.write(D::PKEY) };
    0
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn get_dev_fw_str<D: Device>(_: *mut bindings::ib_device, text: *mut c_char) {
    let mut version = [0; bindings::IB_FW_VERSION_NAME_MAX as usize];
    copy_text(&mut version, D::FIRMWARE);
    // SAFETY: By the contract the buffer has that size.
    unsafe { text.copy_from_nonoverlapping(version.as_ptr(), version.len()) };
}

/// Answering this, where other drivers call `ib_device_set_netdev`, keeps rdma_rxe from finding
/// the device by its netdev and taking it for one of its own.
///
/// # Safety
///
/// The contract.
unsafe extern "C" fn get_netdev<D: Device>(
    raw: *mut bindings::ib_device,
    _port: u32,
) -> *mut bindings::net_device {
    // SAFETY: By the contract.
    let netdev = unsafe { data_if_any::<D>(raw) }.and_then(|device| device.netdev());
    netdev.map_or(ptr::null_mut(), |netdev| {
        ARef::into_raw(netdev).as_ptr().cast()
    })
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn add_gid<D: Device>(
    entry: *const bindings::ib_gid_attr,
    _: *mut *mut c_void,
) -> c_int {
    const NO_VLAN: u16 = 0xffff;

    let mut vlan = NO_VLAN;
    // SAFETY: By the contract. The core adds no RoCE GID without a netdev.
    let (device, entry) = unsafe {
        bindings::rdma_read_gid_l2_fields(entry, &mut vlan, ptr::null_mut());
        let gid = GidEntry {
            index: (*entry).index,
            gid: (*entry).gid.raw.into(),
            netdev: NetDevice::from_raw((*entry).ndev),
            vlan: Some(vlan).filter(|vlan| *vlan != NO_VLAN),
        };
        (data_if_any::<D>((*entry).device), gid)
    };
    device.map_or(ENODEV.to_errno(), |device| status(device.add_gid(entry)))
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn del_gid<D: Device>(
    entry: *const bindings::ib_gid_attr,
    _: *mut *mut c_void,
) -> c_int {
    // SAFETY: By the contract.
    let (device, index) = unsafe { (data_if_any::<D>((*entry).device), (*entry).index) };
    if let Some(device) = device {
        device.remove_gid(index);
    }
    0
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn process_mad<D: Device>(
    raw: *mut bindings::ib_device,
    _flags: c_int,
    _port: u32,
    _: *const bindings::ib_wc,
    _: *const bindings::ib_grh,
    request: *const bindings::ib_mad,
    out: *mut bindings::ib_mad,
    _out_size: *mut usize,
    _out_pkey_index: *mut u16,
) -> c_int {
    // SAFETY: By the contract both MADs have `max_mad_size` bytes.
    unsafe {
        // Plain success passes the MAD on to its agent.
        let Some(reply) = data::<D>(raw).process_mad(&*request.cast()) else {
            return bindings::IB_MAD_RESULT_SUCCESS as c_int;
        };
        out.cast::<Mad>().write(reply);
    }
    (bindings::IB_MAD_RESULT_SUCCESS | bindings::IB_MAD_RESULT_REPLY) as c_int
}
