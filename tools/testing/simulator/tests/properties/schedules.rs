// SPDX-License-Identifier: GPL-2.0

//! Random workloads against the model.

use crate::for_seeds;
use roxe_simulator::{prelude::*, schedule};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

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

/// The retries last for eight timeouts of a millisecond.
#[test]
fn a_stalled_responder_gives_the_same_outcome_on_both_routes() {
    let exhausted = AtomicU32::new(0);
    for_seeds(1000, |rng| {
        let [direct, packets] = schedule::stall(&mut rng.clone(), 1_000_000_000);
        assert_eq!(direct, packets);
        assert!(!direct.1, "the requester waited for the responder");
        exhausted.fetch_add(direct.0.contains(&Status::RetryExceeded).into(), Relaxed);

        let nanos = rng.pick(&[300_000, 3_000_000, 7_000_000]);
        let [direct, packets] = schedule::stall(rng, nanos);
        assert_eq!(direct.0, packets.0);
    });
    assert!(exhausted.into_inner() > 800);
}
