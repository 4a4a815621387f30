// SPDX-License-Identifier: GPL-2.0

//! Which calls and requests a sweep fails, and by which rules.

use std::collections::BTreeSet;

const CALL: &str = "errno=ENOMEM";
const REQUEST: &str = "status=general_err";

/// Each operation that a user can ask for, with the action that every one of its kind can have.
pub const OPERATIONS: [(&str, &str); 19] = [
    ("open_device", CALL),
    ("alloc_pd", CALL),
    ("alloc_mw", CALL),
    ("reg_mr", CALL),
    ("create_ah", CALL),
    ("create_cq", CALL),
    ("create_qp", CALL),
    ("create_srq", CALL),
    ("modify_qp", CALL),
    ("modify_srq", CALL),
    ("resize_cq", CALL),
    ("send", REQUEST),
    ("write", REQUEST),
    ("read", REQUEST),
    ("atomic", REQUEST),
    ("flush", REQUEST),
    ("bind_mw", REQUEST),
    ("local_inv", REQUEST),
    ("recv", REQUEST),
];

/// From this many of one operation on, only a sample is tried.
const MANY: u64 = 1000;

/// Returns rules that count each operation, in the order of [`OPERATIONS`], and never hit.
pub fn counting_rules() -> String {
    let rule = |(op, action): &(&str, &str)| format!("op={op} chance=0% {action}\n");
    OPERATIONS.iter().map(rule).collect()
}

/// Returns which of `count` to fail, each as the number of those before it.
pub fn sample(count: u64) -> BTreeSet<u64> {
    const FIRST: u64 = 32;
    const LAST: u64 = 8;
    const SPREAD: u64 = 64;

    if count < MANY {
        return (0..count).collect();
    }
    // Queues wrap and tables grow around the powers of two.
    let powers = (0..=count.ilog2()).flat_map(|power| [(1 << power) - 1, 1 << power]);
    // An odd stride meets every place in a batch of requests.
    let spread = (1..SPREAD).map(|step| step * ((count / SPREAD) | 1));
    let all = (0..FIRST)
        .chain(count - LAST..count)
        .chain(powers)
        .chain(spread);
    all.filter(|&skip| skip < count).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_are_tried_below_a_thousand_and_a_bounded_sample_beyond() {
        assert!(sample(0).is_empty());
        assert!(sample(999).into_iter().eq(0..999));
        for count in [1000, 1024, 5000, 1 << 32, u64::MAX] {
            let skips = sample(count);
            assert!((90..240).contains(&skips.len()), "{count}");
            assert_eq!(
                (skips.first(), skips.last()),
                (Some(&0), Some(&(count - 1)))
            );
            let gaps = skips.iter().zip(skips.iter().skip(1));
            assert!(gaps.map(|(a, b)| b - a).all(|gap| gap <= count / 16));
        }
    }
}
