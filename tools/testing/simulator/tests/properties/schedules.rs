// SPDX-License-Identifier: GPL-2.0

//! Random workloads against the model.

use roxe_simulator::{prelude::*, schedule};

#[test]
fn ten_thousand_schedules_match_the_model() {
    let sums = schedule::run_all(0..10_000, false).unwrap_or_else(|failure| panic!("{failure}"));
    let provoked = [
        Counter::OutOfSequence,
        Counter::DuplicateRequest,
        Counter::RnrNakRetry,
        Counter::PacketSeqErr,
        Counter::ImpliedNak,
        Counter::LocalAckTimeout,
        Counter::RetriesExceeded,
        Counter::ReqRemoteInvalidRequest,
        Counter::ReqRemoteAccessErrors,
        Counter::DropNoReplay,
    ];
    for counter in provoked {
        assert!(
            sums[counter as usize] > 100,
            "{counter:?} is hardly exercised"
        );
    }
}

#[test]
fn a_seed_always_gives_the_same_schedule() {
    let run = |seeds| schedule::run_all(seeds, false).ok().unwrap();
    assert_eq!(run(0..50), run(0..50));
    assert_ne!(run(0..50), run(50..100));
}
