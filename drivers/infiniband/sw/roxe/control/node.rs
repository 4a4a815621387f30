// SPDX-License-Identifier: GPL-2.0

//! `/dev/infiniband/roxe`, where the `roxe` command holds a scope for as long as it has it open.
//!
//! Writing `check seed=N [abort] [device=NAME]` starts the scope, and `end` ends it. Reading gives
//! a line for each finding, and after the end one that sums the scope up.

use crate::{
    checks::{
        Scope,
        Scopes,
        Settings, //
    },
    prelude::*, //
};
use core::marker::PhantomData;
use kernel::{
    module::ModuleMetadata,
    new_poll_condvar,
    sync::poll::PollCondVar,
    uaccess::{
        UserSliceReader,
        UserSliceWriter, //
    },
};
use roxe_kernel::{
    misc,
    process::Process, //
};

/// The longest write, and the longest read.
const MAX_TEXT: usize = 4096;

/// One open of the node of module `M`.
#[pin_data]
pub(crate) struct Node<M> {
    _module: PhantomData<fn() -> M>,
    scopes: Arc<Scopes>,
    /// Whoever has opened it. A more privileged process could be tricked into writing.
    owner: Arc<Process>,
    readers: Arc<PollCondVar>,
    #[pin]
    scope: Mutex<Option<Started>>,
}

/// A scope that ends when this is dropped.
struct Started(Arc<Scope>, Arc<Scopes>);

impl Drop for Started {
    fn drop(&mut self) {
        self.1.end(&self.0);
        self.0.forget();
    }
}

fn parse<'a>(words: impl Iterator<Item = &'a [u8]>) -> Option<Settings> {
    let (mut seed, mut abort, mut device) = (None, false, None);
    for word in words {
        if let Some(number) = word.strip_prefix(b"seed=") {
            seed = core::str::from_utf8(number).ok()?.parse().ok();
        } else if let Some(name) = word.strip_prefix(b"device=") {
            (1..Link::MAX_NAME).contains(&name.len()).then_some(())?;
            device = Some(core::array::from_fn(|at| {
                name.get(at).copied().unwrap_or(0)
            }));
        } else {
            abort = (word == b"abort").then_some(true)?;
        }
    }
    Some(Settings {
        seed: seed?,
        abort,
        device,
    })
}

impl<M: ModuleMetadata + 'static> misc::File for Node<M> {
    type Module = M;
    type Shared = Scopes;

    fn open(scopes: &Arc<Scopes>) -> Result<Pin<KBox<Self>>> {
        let node = try_pin_init!(Self {
            _module: PhantomData,
            scopes: scopes.clone(),
            owner: Arc::new(Process::current()?, GFP_KERNEL_ACCOUNT)?,
            readers: Arc::pin_init(new_poll_condvar!("Node::readers"), GFP_KERNEL_ACCOUNT)?,
            scope <- new_mutex!(None),
        });
        KBox::pin_init(node, GFP_KERNEL_ACCOUNT)
    }

    fn read(&self, mut out: UserSliceWriter) -> Result<usize> {
        let mut text = KVec::zeroed(out.len().min(MAX_TEXT), GFP_KERNEL)?;
        let len = self
            .scope
            .lock()
            .as_ref()
            .ok_or(EINVAL)?
            .0
            .read(&mut text)?;
        text.truncate(len);
        out.write_slice(&text).map(|()| len)
    }

    fn write(&self, from: UserSliceReader) -> Result {
        let mut text = KVec::new();
        (from.len() <= MAX_TEXT).then_some(()).ok_or(EINVAL)?;
        from.read_all(&mut text, GFP_KERNEL)?;
        let mut words = text
            .split(u8::is_ascii_whitespace)
            .filter(|word| !word.is_empty());
        let mut scope = self.scope.lock();
        match (words.next(), &*scope) {
            (Some(b"check"), None) => {
                let (owner, settings) = (self.owner.clone(), parse(words).ok_or(EINVAL)?);
                let new = self.scopes.start(owner, settings, self.readers.clone())?;
                *scope = Some(Started(new, self.scopes.clone()));
            }
            (Some(b"check"), Some(_)) => return Err(EBUSY),
            (Some(b"end"), Some(Started(scope, _))) if words.next().is_none() => {
                self.scopes.end(scope)
            }
            _ => return Err(EINVAL),
        }
        Ok(())
    }

    fn is_readable(&self) -> bool {
        self.scope
            .lock()
            .as_ref()
            .is_some_and(|scope| scope.0.is_readable())
    }

    fn readers(&self) -> &PollCondVar {
        &self.readers
    }
}
