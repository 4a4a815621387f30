// SPDX-License-Identifier: GPL-2.0

//! The debugfs file `faults`.

use crate::{
    engine::Engine,
    faults::{
        Refusal,
        Selectable, //
    },
    prelude::*, //
};
use kernel::{
    seq_file::SeqFile,
    seq_print, //
};
use roxe_proto::faults::Action;

pub(super) fn show(engine: &Engine, out: &SeqFile) {
    let _unchanged = engine.rules.list.writer.lock();
    for entry in engine.rules.list.iter() {
        seq_print!(out, "{}\n", format_args!("{entry}"));
    }
}

/// Takes one write to the file in the directory of `device`.
pub(super) fn store(engine: &Engine, device: &CStr, text: Result<&[u8]>) -> Result {
    // Only root can write, so no rate limit need hide the reason.
    let refuse = |why: Refusal<'_>| pr_info!("{}: faults: {}\n", device, format_args!("{why}"));
    let _turn = engine.rules.list.writer.lock();
    let new = engine.rules.list.write(text, refuse, |_| ())?;
    engine.rules.follow_port();
    new.for_each(|place| act_at_once(engine, place));
    Ok(())
}

/// Lets the rule at `place` act, if it is one that does so when written.
fn act_at_once(engine: &Engine, place: usize) {
    let (rules, list) = (&engine.rules, &engine.rules.list);
    let Some(entry) = list.get(place).filter(|entry| entry.rule.needs_no_qp()) else {
        for qp in engine.qps.iter(false).take_while(|_| list.wants_qp(place)) {
            qp.if_in_use(&|qp| qp.hooks().written(qp, list, place));
            system::cond_resched();
        }
        return;
    };
    if entry.selects_device(&engine.port.link.name()) {
        list.act_alone(place);
        rules.note(entry.rule.action);
        match entry.rule.action {
            Action::DeviceFatal => engine.fail(),
            _ => rules.follow_port(),
        }
    }
}
