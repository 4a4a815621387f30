// SPDX-License-Identifier: GPL-2.0

//! The debugfs file `faults`.

use crate::{
    engine::Engine,
    prelude::*, //
};
use core::marker::PhantomData;
use kernel::{
    module::ModuleMetadata,
    seq_file::SeqFile,
    seq_print,
    str::CString, //
};
use roxe_kernel::debugfs::{
    File,
    MAX_WRITE, //
};
use roxe_proto::faults::{
    self,
    Action,
    Entry,
    Line, //
};

/// The file, of module `M`.
pub(super) struct FaultsFile<M> {
    _module: PhantomData<fn() -> M>,
    engine: Arc<Engine>,
    directory: CString,
}

impl<M> FaultsFile<M> {
    pub(super) fn new(engine: &Arc<Engine>, directory: &CStr) -> Result<Self> {
        Ok(Self {
            _module: PhantomData,
            engine: engine.clone(),
            directory: directory.try_into()?,
        })
    }

    /// Says why a write is refused. Only root can write, so no rate limit need hide that.
    fn refuse(&self, why: core::fmt::Arguments<'_>) -> Error {
        pr_info!("{}: faults: {}\n", &*self.directory, why);
        EINVAL
    }

    /// Lets the rule at `place` act, if it is one that does so when written.
    fn act_at_once(&self, place: usize) {
        let (engine, rules) = (&self.engine, &self.engine.rules);
        match rules.written(place) {
            Some(Action::DeviceFatal) => return engine.fail(),
            Some(action) => return engine.port.set_disabled(action == Action::PortDown),
            None => {}
        }
        let wants_qp = |entry: Entry| entry.is_live() && entry.rule.acts_at_once();
        let qps = engine.qps.iter(false);
        for qp in qps.take_while(|_| rules.get(place).is_some_and(wants_qp)) {
            qp.if_in_use(|target| qp.hooks.written(target, place));
            system::cond_resched();
        }
    }
}

impl<M: ModuleMetadata + 'static> File for FaultsFile<M> {
    type Module = M;

    fn show(&self, out: &SeqFile) {
        let rules = &self.engine.rules;
        let _unchanged = rules.writer.lock();
        for entry in (0..faults::MAX_RULES).map_while(|place| rules.get(place)) {
            seq_print!(out, "{}\n", format_args!("{entry}"));
        }
    }

    fn is_writable(&self) -> bool {
        true
    }

    fn store(&self, text: Result<&[u8]>) -> Result {
        let text = text
            .map_err(|_| self.refuse(format_args!("write above the limit of {MAX_WRITE} bytes")))?;
        let rules = &self.engine.rules;
        let _turn = rules.writer.lock();
        let (held, mut new, mut cleared) = (rules.len(), KVVec::new(), false);
        for line in faults::parse(text, held) {
            match line.map_err(|mistake| self.refuse(format_args!("{mistake}")))? {
                Line::Rule(rule) => new.push(Entry::from(rule), GFP_KERNEL)?,
                Line::Clear => (new, cleared) = (KVVec::new(), true),
            }
        }
        if new.is_empty() && !cleared {
            return Ok(());
        }

        let kept = if cleared { 0 } else { held };
        rules.install(kept, &new)?;
        if cleared {
            self.engine.port.set_disabled(false);
        }
        for place in (kept..).take(new.len()) {
            self.act_at_once(place);
        }
        Ok(())
    }
}
