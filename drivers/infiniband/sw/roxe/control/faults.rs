// SPDX-License-Identifier: GPL-2.0

//! The debugfs file `faults`.

use crate::{
    engine::Engine,
    prelude::*, //
};
use kernel::{
    seq_file::SeqFile,
    seq_print, //
};
use roxe_kernel::debugfs::MAX_WRITE;
use roxe_proto::faults::{
    self,
    Action,
    Entry,
    Line, //
};

pub(super) fn show(engine: &Engine, out: &SeqFile) {
    let _unchanged = engine.rules.writer.lock();
    for entry in (0..faults::MAX_RULES).map_while(|place| engine.rules.get(place)) {
        seq_print!(out, "{}\n", format_args!("{entry}"));
    }
}

/// Takes one write to the file in the directory of `device`.
pub(super) fn store(engine: &Engine, device: &CStr, text: Result<&[u8]>) -> Result {
    // Only root can write, so no rate limit need hide the reason.
    let refuse = |why: core::fmt::Arguments<'_>| {
        pr_info!("{}: faults: {}\n", device, why);
        EINVAL
    };
    let too_long = |_| refuse(format_args!("write above the limit of {MAX_WRITE} bytes"));
    let (text, rules) = (text.map_err(too_long)?, &engine.rules);
    let _turn = rules.writer.lock();
    let (held, mut new, mut cleared) = (rules.len(), KVVec::new(), false);
    for line in faults::parse(text, held) {
        match line.map_err(|mistake| refuse(format_args!("{mistake}")))? {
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
        engine.port.set_disabled(false);
    }
    for place in (kept..).take(new.len()) {
        act_at_once(engine, place);
    }
    Ok(())
}

/// Lets the rule at `place` act, if it is one that does so when written.
fn act_at_once(engine: &Engine, place: usize) {
    let rules = &engine.rules;
    match rules.written(place) {
        Some(Action::DeviceFatal) => return engine.fail(),
        Some(action) => return engine.port.set_disabled(action == Action::PortDown),
        None => {}
    }
    let wants_qp = |entry: Entry| entry.is_live() && entry.rule.acts_at_once();
    let qps = engine.qps.iter(false);
    for qp in qps.take_while(|_| rules.get(place).is_some_and(wants_qp)) {
        qp.if_in_use(|target| qp.apart.hooks.written(target, place));
        system::cond_resched();
    }
}
