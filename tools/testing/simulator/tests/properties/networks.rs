// SPDX-License-Identifier: GPL-2.0

//! What the congestion law achieves on each kind of path, beside TCP on the same one.

use roxe_simulator::{
    bottleneck::Shape,
    network::{self, Load, Outcome},
    prelude::*,
};

const KIB: u32 = 1024;
const LOADS: [Load; 4] = [
    Load::Write(64 * KIB),
    Load::Write(1024 * KIB),
    Load::Read(64 * KIB, 16),
    Load::Read(1024 * KIB, 16),
];
const NEAR: Shape = Shape {
    rate: 100,
    limit: 100,
    marking: None,
    round_trip: 300,
    loss: 0,
    noise: 2000,
    mtu: Mtu::MAX,
};
const PORT: Shape = Shape { rate: 60, ..NEAR };
const RED: Shape = Shape {
    marking: Some((42 * KIB, 126 * KIB)),
    ..PORT
};
const FAR: Shape = Shape {
    rate: 1000,
    limit: 2000,
    round_trip: 10_000,
    ..NEAR
};

/// The flows of one run, and the goodput of as many TCP flows on the same path.
#[derive(Debug)]
struct Trial {
    flows: Vec<Outcome>,
    tcp: f64,
}

impl Trial {
    fn goodput(&self) -> f64 {
        self.flows.iter().map(|flow| flow.goodput).sum()
    }

    fn of_tcp(&self) -> f64 {
        self.goodput() / self.tcp
    }

    fn least_share(&self) -> f64 {
        let shares = self.flows.iter().map(|flow| flow.goodput / self.goodput());
        shares.fold(1.0, f64::min)
    }

    fn total(&self, count: fn(&Outcome) -> u64) -> f64 {
        self.flows.iter().map(count).sum::<u64>() as f64
    }

    fn sent_per_useful(&self) -> f64 {
        self.total(|flow| flow.sent) / self.total(|flow| flow.useful)
    }

    fn dropped(&self) -> f64 {
        self.total(|flow| flow.dropped) / self.total(|flow| flow.sent)
    }
}

/// Requires that `good` holds for most of three seeds, with each load and at both usual MTUs.
fn require(
    shape: Shape,
    loads: &[Load],
    flows: impl Fn(Load) -> Vec<Load>,
    millis: u64,
    good: impl Fn(&Trial) -> bool,
) {
    for mtu in [3, 5].map(|code| Mtu::from_code(code).unwrap()) {
        let run = |loads: &[Load], seed| network::run(Shape { mtu, ..shape }, loads, millis, seed);
        let tcp_flows = vec![Load::Cubic; flows(Load::Cubic).len()];
        let tcp = [0, 1, 2].map(|seed| run(&tcp_flows, seed).iter().map(|f| f.goodput).sum());
        for &load in loads {
            let trials = [0, 1, 2].map(|seed| Trial {
                flows: run(&flows(load), seed),
                tcp: tcp[seed as usize],
            });
            let passed = trials.iter().filter(|trial| good(trial)).count();
            assert!(passed >= 2, "{load:?}, {mtu:?}, {shape:?}: {trials:#?}");
        }
    }
}

fn alone(load: Load) -> Vec<Load> {
    vec![load]
}

fn three(load: Load) -> Vec<Load> {
    vec![load; 3]
}

#[test]
fn short_and_deep_queues_are_filled_with_little_waste() {
    for limit in [20, 1000] {
        require(Shape { limit, ..NEAR }, &LOADS, alone, 2000, |trial| {
            trial.of_tcp() >= 0.85 && trial.sent_per_useful() <= 1.1
        });
    }
}

#[test]
fn deep_queue_causes_no_timeout() {
    let deep = Shape {
        limit: 1000,
        ..NEAR
    };
    require(deep, &LOADS[1..3], alone, 12_000, |trial| {
        trial.flows[0].timeouts == 0 && trial.of_tcp() >= 0.85
    });
}

#[test]
fn three_senders_share_a_port_that_drops() {
    require(PORT, &LOADS, three, 5000, |trial| {
        trial.of_tcp() >= 0.8 && trial.least_share() >= 1.0 / 6.0 && trial.sent_per_useful() <= 1.1
    });
}

#[test]
fn three_senders_share_a_port_that_marks() {
    require(RED, &LOADS, three, 5000, |trial| {
        trial.of_tcp() >= 0.8 && trial.least_share() >= 1.0 / 6.0 && trial.dropped() < 0.01
    });
}

#[test]
fn long_path_is_filled() {
    let fast = Shape {
        rate: 3000,
        limit: 10_000,
        ..FAR
    };
    require(fast, &LOADS[..1], alone, 400, |trial| trial.of_tcp() >= 0.7);
    require(FAR, &LOADS[2..3], alone, 500, |trial| trial.of_tcp() >= 0.7);
}

#[test]
fn long_path_keeps_up_under_random_loss() {
    for loss in [1000, 10_000] {
        require(Shape { loss, ..FAR }, &LOADS, alone, 3000, |trial| {
            trial.of_tcp() >= 0.7
        });
    }
}

#[test]
fn tcp_and_a_qp_each_get_a_quarter() {
    let short = Shape { limit: 20, ..PORT };
    let deep = Shape {
        limit: 1000,
        ..PORT
    };
    let beside_tcp = |load| vec![load, Load::Cubic];
    for shape in [short, PORT, deep, RED] {
        require(shape, &LOADS[1..3], beside_tcp, 8000, |trial| {
            trial.least_share() >= 0.25
        });
    }
}

/// Its one piece has nothing behind it, so only a timer finds that its tail is lost.
#[test]
fn one_read_at_a_time_gets_through_a_short_queue() {
    let (short, load) = (Shape { limit: 20, ..NEAR }, Load::Read(1024 * KIB, 1));
    require(short, &[load], alone, 2000, |trial| {
        trial.of_tcp() >= 0.5 && trial.sent_per_useful() <= 1.1
    });
}

/// They start at ten times the port's rate, so the first half second is left out.
#[test]
fn unreliable_senders_slow_down_to_a_port_that_marks() {
    for seed in 0..3 {
        let run = |millis| network::run(RED, &[Load::Unreliable(4096); 3], millis, seed);
        for (early, late) in run(500).iter().zip(run(4500)) {
            let goodput = (late.goodput * 4.5 - early.goodput * 0.5) / 4.0;
            let dropped = (late.dropped - early.dropped) as f64 / (late.sent - early.sent) as f64;
            assert!(goodput > 12.0 && dropped < 0.01, "{goodput}, {dropped}");
        }
    }
}
