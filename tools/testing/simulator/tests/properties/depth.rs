// SPDX-License-Identifier: GPL-2.0

//! The calculation of queue depth.

use crate::for_seeds;
use roxe_simulator::{depth::*, wqe};

/// Each kind, the header of its slot, and its limits on entries, SGEs and inline bytes.
const KINDS: [(Kind, u32, [u32; 3]); 4] = [
    (
        Kind::Send,
        wqe::SEND_HEADER,
        [MAX_REQUESTS, MAX_SGES, MAX_INLINE],
    ),
    (Kind::Receive, wqe::RECV_HEADER, [MAX_REQUESTS, MAX_SGES, 0]),
    (
        Kind::SharedReceive,
        wqe::RECV_HEADER,
        [MAX_REQUESTS, MAX_SGES, 0],
    ),
    (Kind::Completion, wqe::CQE_LEN, [MAX_COMPLETIONS, 0, 0]),
];

#[test]
fn ring_is_the_smallest_that_holds_what_was_asked() {
    for_seeds(20_000, |rng| {
        let (kind, header, limits) = rng.pick(&KINDS);
        let asked = limits.map(|limit| rng.between(0, limit) >> rng.pick(&[0, 0, 3, 12]));
        let [entries, sges, inline] = asked;
        let shape = Shape::new(kind, entries, sges, inline).unwrap();
        let slot = |sges: u32, inline| header + (sges * wqe::SGE_LEN).max(inline);
        assert_eq!(
            shape.slots(),
            (entries as usize + 1).next_power_of_two().max(2)
        );
        assert_eq!(shape.capacity as usize, shape.slots() - 1);
        assert_eq!(
            1 << shape.slot_shift,
            slot(sges, inline).next_power_of_two()
        );
        assert!(shape.sges >= sges && shape.inline >= inline);
        assert!(slot(shape.sges, shape.inline) <= 1 << shape.slot_shift);
        // Asking for what was reported gives the same ring.
        assert_eq!(
            Shape::new(kind, shape.capacity, shape.sges, shape.inline),
            Ok(shape)
        );
    });
}

#[test]
fn each_limit_is_granted_and_more_is_refused() {
    for (kind, _, limits) in KINDS {
        let new = |[entries, sges, inline]: [u32; 3]| Shape::new(kind, entries, sges, inline);
        let shape = new(limits).unwrap();
        assert_eq!([shape.capacity, shape.sges, shape.inline], limits);
        for (n, limit) in limits.into_iter().enumerate() {
            for asked in [limit + 1, u32::MAX] {
                let mut values = limits;
                values[n] = asked;
                let refusal = new(values).unwrap_err();
                assert_eq!((refusal.limit, refusal.asked), (limit, asked));
            }
        }
    }
    let refusal = Shape::new(Kind::SharedReceive, 65536, 1, 0).unwrap_err();
    assert_eq!(refusal.to_string(), "65536 exceeds max_srq_wr (65535)");
}
