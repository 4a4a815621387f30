// SPDX-License-Identifier: GPL-2.0

//! A misc device that anyone may open.
//!
//! The `kernel` crate's is for root alone, and cannot be polled.

use core::marker::PhantomData;
use kernel::{
    bindings,
    error::{
        from_result,
        to_result, //
    },
    prelude::*,
    sync::{
        poll::{
            PollCondVar,
            PollTable, //
        },
        Arc, //
    },
    types::Opaque,
    uaccess::{
        UserSlice,
        UserSliceReader,
        UserSliceWriter, //
    },
};

/// One open of the device. All methods may sleep, and so may dropping it.
pub trait File: Sized + Send + Sync + 'static {
    /// What all opens share.
    type Shared: Send + Sync;

    /// Opens the device for the current process.
    fn open(shared: &Arc<Self::Shared>) -> Result<Pin<KBox<Self>>>;

    /// Serves a read, and returns its length.
    fn read(&self, out: UserSliceWriter) -> Result<usize>;

    /// Takes all of a write.
    fn write(&self, text: UserSliceReader) -> Result;

    /// Returns whether a read has something to give.
    fn is_readable(&self) -> bool;

    /// Returns what is notified when that becomes so.
    fn readers(&self) -> &PollCondVar;
}

/// The device. Dropping it may sleep.
///
/// # Invariants
///
/// `raw` is registered, with the operations for an `F`, once the value is constructed.
#[pin_data(PinnedDrop)]
pub struct Device<F: File> {
    shared: Arc<F::Shared>,
    #[pin]
    raw: Opaque<bindings::miscdevice>,
}

// SAFETY: The device may be deregistered from any task, and `shared` is `Send` and `Sync`.
unsafe impl<F: File> Send for Device<F> {}

// SAFETY: Only the misc core touches `raw`, under its own lock.
unsafe impl<F: File> Sync for Device<F> {}

impl<F: File> Device<F> {
    /// Registers the device `name`, whose node is `path` below `/dev`. May sleep.
    pub fn new(
        name: &'static CStr,
        path: &'static CStr,
        shared: Arc<F::Shared>,
    ) -> Result<Pin<KBox<Self>>> {
        let device = try_pin_init!(Self {
            shared,
            raw <- Opaque::try_ffi_init(|slot: *mut bindings::miscdevice| {
                let raw = bindings::miscdevice {
                    minor: bindings::MISC_DYNAMIC_MINOR as c_int,
                    name: name.as_char_ptr(),
                    nodename: path.as_char_ptr(),
                    fops: Operations::<F>::TABLE,
                    mode: 0o666,
                    ..pin_init::zeroed()
                };
                // SAFETY: `slot` is valid and pinned, all that it points at is static, and
                // `shared`, which is all that an open uses, is initialised.
                to_result(unsafe {
                    slot.write(raw);
                    bindings::misc_register(slot)
                })
            }),
        });
        KBox::pin_init(device, GFP_KERNEL)
    }
}

#[pinned_drop]
impl<F: File> PinnedDrop for Device<F> {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: By the invariant the device is registered. This waits for the opens under way.
        unsafe { bindings::misc_deregister(self.raw.get()) };
    }
}

/// The VFS calls these for a file of a [`Device<F>`], with arguments that last for the call. From
/// `open` until `release`, the file's private data is a pinned `KBox<F>`. The comments call this
/// the contract.
struct Operations<F>(PhantomData<F>);

impl<F: File> Operations<F> {
    const TABLE: &'static bindings::file_operations = &bindings::file_operations {
        owner: crate::compat::this_module(),
        open: Some(Self::open),
        release: Some(Self::release),
        read: Some(Self::read),
        write: Some(Self::write),
        poll: Some(Self::poll),
        ..pin_init::zeroed()
    };

    /// # Safety
    ///
    /// The contract.
    unsafe extern "C" fn open(_: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        // SAFETY: The misc core has pointed the private data at our `miscdevice`, and keeps that
        // registered during the call. The box is not moved out of before `release` drops it.
        from_result(|| unsafe {
            let raw = Opaque::cast_from((*file).private_data.cast::<bindings::miscdevice>());
            let opened = F::open(&(*kernel::container_of!(raw, Device<F>, raw)).shared)?;
            (*file).private_data = KBox::into_raw(Pin::into_inner_unchecked(opened)).cast();
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// The contract.
    unsafe extern "C" fn release(_: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        // SAFETY: By the contract, and no other operation runs any more.
        drop(unsafe { KBox::from_raw((*file).private_data.cast::<F>()) });
        0
    }

    /// # Safety
    ///
    /// The contract.
    unsafe extern "C" fn read(
        file: *mut bindings::file,
        out: *mut c_char,
        len: usize,
        _: *mut bindings::loff_t,
    ) -> isize {
        // SAFETY: By the contract.
        let opened = unsafe { &*(*file).private_data.cast::<F>() };
        let out = UserSlice::new(UserPtr::from_ptr(out.cast()), len).writer();
        from_result(|| opened.read(out).map(|len| len as isize))
    }

    /// # Safety
    ///
    /// The contract.
    unsafe extern "C" fn write(
        file: *mut bindings::file,
        text: *const c_char,
        len: usize,
        _: *mut bindings::loff_t,
    ) -> isize {
        // SAFETY: By the contract.
        let opened = unsafe { &*(*file).private_data.cast::<F>() };
        let text = UserSlice::new(UserPtr::from_addr(text as usize), len).reader();
        from_result(|| opened.write(text).map(|()| len as isize))
    }

    /// # Safety
    ///
    /// The contract.
    unsafe extern "C" fn poll(
        file: *mut bindings::file,
        table: *mut bindings::poll_table,
    ) -> bindings::__poll_t {
        // SAFETY: By the contract. `poll_wait` does not use the file's position.
        let (opened, table, file) = unsafe {
            (
                &*(*file).private_data.cast::<F>(),
                PollTable::from_raw(table),
                kernel::fs::File::from_raw_file(file),
            )
        };
        table.register_wait(file, opened.readers());
        match opened.is_readable() {
            true => bindings::POLLIN | bindings::POLLRDNORM,
            false => 0,
        }
    }
}
