// SPDX-License-Identifier: GPL-2.0

//! Files in debugfs.
//!
//! The `kernel` crate's files do not pin their module, so one held open across an unload would
//! call freed code. These do.

use core::{
    marker::PhantomData,
    ptr, //
};
use kernel::{
    bindings,
    error::{
        from_result,
        to_result, //
    },
    prelude::*,
    seq_file::SeqFile,
    sync::Arc,
    uaccess::UserSlice, //
};

/// The longest write that a file takes.
pub const MAX_WRITE: usize = 1 << 16;

/// The behaviour of a file that only root may use. Both methods may sleep.
pub trait File: Send + Sync + 'static {
    /// Prints the contents.
    fn show(&self, out: &SeqFile);

    /// Returns whether the file takes writes.
    fn is_writable(&self) -> bool;

    /// Takes the bytes of one write. `E2BIG` stands for a write above [`MAX_WRITE`].
    fn store(&self, text: Result<&[u8]>) -> Result;
}

/// A directory, removed with all that it holds when dropped. Dropping it may sleep.
///
/// As is usual for debugfs, failure to create an entry is no error.
///
/// # Invariants
///
/// `dentry` is what debugfs returned for the directory. Every file in it points at one of `files`.
pub struct Dir {
    dentry: *mut bindings::dentry,
    files: KVec<Arc<dyn Send + Sync>>,
    _parent: Option<Arc<Dir>>,
}

// SAFETY: debugfs may be called from any task.
unsafe impl Send for Dir {}

// SAFETY: Shared access only creates entries and renames, which debugfs serialises.
unsafe impl Sync for Dir {}

impl Dir {
    /// Creates a directory, at the top of debugfs if it has no parent.
    pub fn new(name: &CStr, parent: Option<Arc<Dir>>) -> Self {
        let within = parent.as_ref().map_or(ptr::null_mut(), |dir| dir.dentry);
        Self {
            // SAFETY: The name is valid, and the parent is null or what debugfs returned.
            dentry: unsafe { bindings::debugfs_create_dir(name.as_char_ptr(), within) },
            files: KVec::new(),
            _parent: parent,
        }
    }

    /// Gives the directory another name, unless that is taken. Open files stay open.
    pub fn rename(&self, name: &CStr) -> Result {
        // SAFETY: `dentry` is what debugfs returned, and `%s` takes a terminated string.
        to_result(unsafe {
            bindings::debugfs_change_name(self.dentry, c"%s".as_char_ptr(), name.as_char_ptr())
        })
    }

    /// Adds a file.
    pub fn add<F: File>(&mut self, name: &CStr, file: F) -> Result {
        let mode = if file.is_writable() { 0o600 } else { 0o400 };
        let file = Arc::new(file, GFP_KERNEL)?;
        let data = Arc::as_ptr(&file).cast_mut().cast();
        self.files.push(file, GFP_KERNEL)?;
        // SAFETY: The name and the parent are valid, the operations are static and expect an `F`,
        // and `data` lives until the directory has been removed.
        unsafe {
            let (name, operations) = (name.as_char_ptr(), Operations::<F>::TABLE);
            bindings::debugfs_create_file_full(
                name,
                mode,
                self.dentry,
                data,
                ptr::null(),
                operations,
            )
        };
        Ok(())
    }
}

impl Drop for Dir {
    fn drop(&mut self) {
        // SAFETY: `dentry` is ours, and what is in it would hold a reference to us. Removal
        // waits for the operations that are running and lets no more start.
        unsafe { bindings::debugfs_remove(self.dentry) };
    }
}

/// A symbolic link, removed when dropped. Dropping it may sleep.
pub struct Symlink {
    /// With no files, this only removes the entry.
    _entry: Dir,
}

impl Symlink {
    /// Creates a link to `target`.
    pub fn new(name: &CStr, parent: Arc<Dir>, target: &CStr) -> Self {
        let (name, target) = (name.as_char_ptr(), target.as_char_ptr());
        let _entry = Dir {
            // SAFETY: Both strings are valid and are copied. The parent is what debugfs returned.
            dentry: unsafe { bindings::debugfs_create_symlink(name, parent.dentry, target) },
            files: KVec::new(),
            _parent: Some(parent),
        };
        Self { _entry }
    }
}

struct Operations<F>(PhantomData<F>);

impl<F: File> Operations<F> {
    const TABLE: &'static bindings::file_operations = &bindings::file_operations {
        owner: crate::compat::this_module(),
        open: Some(Self::open),
        read: Some(bindings::seq_read),
        write: Some(Self::write),
        llseek: Some(bindings::seq_lseek),
        release: Some(bindings::single_release),
        ..pin_init::zeroed()
    };

    /// # Safety
    ///
    /// debugfs calls this for a file that [`Dir::add`] made for an `F`. So it does the next two.
    unsafe extern "C" fn open(inode: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        // SAFETY: The inode and the file are valid for the call.
        unsafe { bindings::single_open(file, Some(Self::show), (*inode).i_private) }
    }

    /// # Safety
    ///
    /// See [`Self::open`].
    unsafe extern "C" fn show(out: *mut bindings::seq_file, _: *mut c_void) -> c_int {
        // SAFETY: `open` stored the `F`, which lives until the file has been removed.
        unsafe { (*(*out).private.cast::<F>()).show(SeqFile::from_raw(out)) };
        0
    }

    /// # Safety
    ///
    /// See [`Self::open`].
    unsafe extern "C" fn write(
        file: *mut bindings::file,
        text: *const c_char,
        len: usize,
        _: *mut bindings::loff_t,
    ) -> isize {
        // SAFETY: The inode holds the `F`, which lives until the file has been removed.
        let file = unsafe { &*(*(*file).f_inode).i_private.cast::<F>() };
        let write = || {
            if len > MAX_WRITE {
                return file.store(Err(E2BIG));
            }
            let mut bytes = KVVec::new();
            UserSlice::new(UserPtr::from_addr(text as usize), len)
                .read_all(&mut bytes, GFP_KERNEL)?;
            file.store(Ok(&bytes))
        };
        from_result(|| write().map(|()| len as isize))
    }
}
