// SPDX-License-Identifier: GPL-2.0

//! One seed, one schedule: a connection, a workload, the moments of posting, and bad luck.

use crate::{link::Impairments, model, prelude::*, workload::Workload};
use std::{fmt, panic};

/// The sums of the counters of both QPs.
pub type Counters = [u64; Counter::COUNT];

/// A schedule that broke an assertion.
pub struct Failure(pub u64);

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seed = self.0;
        writeln!(f, "seed {seed} failed; replay it with")?;
        write!(
            f,
            "  scripts/in-root cargo run --release --bin simulate -- --replay {seed}"
        )
    }
}

/// Runs the schedule of each seed, and stops at the first that fails.
pub fn run_all(seeds: impl Iterator<Item = u64>, trace: bool) -> Result<Counters, Failure> {
    let mut sums = [0; Counter::COUNT];
    for seed in seeds {
        let counters = panic::catch_unwind(|| run(seed, trace)).map_err(|_| Failure(seed))?;
        for (sum, count) in sums.iter_mut().zip(counters) {
            *sum += count;
        }
    }
    Ok(sums)
}

/// Runs a workload whose responder waits `nanos` for its memory, on one device and on two.
///
/// Returns the statuses of the requests for each, and whether that took longer than the wait.
pub fn stall(rng: &mut Rng, nanos: u64) -> [(Vec<Status>, bool); 2] {
    let mut schedule = Schedule::new(rng, false);
    // A buffer that ends half-way is found only if the window reaches that far, on any route.
    while schedule.workload.mistake.map(|m| m.status) == Some(Status::LocalProtection) {
        schedule = Schedule::new(rng, false);
    }
    schedule.workload.sides[1].sends.clear();
    schedule.workload.sides[0].receives.clear();
    [Setup::Direct, Setup::Link].map(|setup| {
        let mut pair = schedule.post(setup, Time(nanos));
        pair.run_until(Time(nanos - 1));
        let late = pair.a.host.sent.len() < pair.a.host.sends.len();
        pair.run_until_idle();
        if pair.a.count(Counter::RetriesExceeded) == 0 {
            model::check(&schedule.workload, [&pair.a, &pair.b], false);
        }
        (pair.a.statuses(), late)
    })
}

fn run(seed: u64, trace: bool) -> Counters {
    let mut rng = Rng(seed).fork();
    let mut schedule = Schedule::new(&mut rng, trace);
    schedule.notices = rng.pick(&[0, 0, 30]);
    let pair = match rng.between(0, 9) {
        0 => schedule.play(Setup::Link),
        1 => schedule.play(rng.pick(&[Setup::Direct, Setup::Switching])),
        2 => {
            // The two make different numbers of copies, so none may be put off by chance.
            schedule.absent = 0;
            let pairs = [Setup::Direct, Setup::Packets].map(|setup| schedule.play(setup));
            let [direct, packets] = pairs;
            assert_same(&direct.a, &packets.a);
            assert_same(&direct.b, &packets.b);
            direct
        }
        _ => {
            schedule.impairments = Impairments {
                loss: rng.pick(&[0, 2, 10, 30]),
                duplication: rng.pick(&[0, 5, 30]),
                reordering: rng.pick(&[0, 5, 30]),
                // The longest outlasts the ACK timeout.
                lateness: rng.pick(&[5_000, 100_000, 3_000_000]),
            };
            schedule.play(rng.pick(&[Setup::Link, Setup::Link, Setup::Link, Setup::Switching]))
        }
    };
    std::array::from_fn(|n| u64::from(pair.a.host.counters[n] + pair.b.host.counters[n]))
}

fn assert_same(direct: &Qp, packets: &Qp) {
    let (direct, packets) = (&direct.host, &packets.host);
    assert_eq!(direct.sent, packets.sent);
    assert_eq!(direct.received, packets.received);
    assert_eq!(direct.events, packets.events);
    for &(name, counter) in Counter::NAMES {
        let n = counter as usize;
        assert_eq!(direct.counters[n], packets.counters[n], "{name:?}");
    }
    assert!(
        direct.memory.bytes == packets.memory.bytes,
        "memory differs"
    );
}

struct Schedule {
    workload: Workload,
    mtu: Mtu,
    impairments: Impairments,
    absent: u32,
    notices: u32,
    dice: Rng,
    trace: bool,
}

impl Schedule {
    fn new(rng: &mut Rng, trace: bool) -> Self {
        let mtu = Mtu::from_code(rng.pick(&[1, 1, 1, 1, 1, 1, 1, 2, 2, 3, 4, 5])).unwrap();
        Self {
            workload: Workload::new(rng, mtu),
            mtu,
            impairments: Impairments::default(),
            absent: rng.pick(&[0, 0, 10, 30]),
            notices: 0,
            dice: rng.fork(),
            trace,
        }
    }

    fn connect(&self, rng: &mut Rng, setup: Setup) -> Pair {
        let psns = [0; 2].map(|_| {
            let edge = rng.pick(&[0, 0, Psn::HALF, 0x12_3456]);
            Psn::new(edge.wrapping_sub(rng.between(0, 20)))
        });
        let depths = [0; 2].map(|_| rng.pick(&[1, 1, 2, 3, 16]));
        let [a, b] = [0, 1].map(|side| Attributes {
            mtu: self.mtu,
            sq_psn: psns[side],
            rq_psn: psns[1 - side],
            min_rnr_timer: rng.pick(&[6, 9, 14]),
            max_rd_atomic: depths[side],
            max_dest_rd_atomic: depths[1 - side],
            ..Attributes::RC
        });
        let mut pair = Pair::new(a, b);
        pair.setup = setup;
        pair.trace = self.trace;
        pair.ipv6 = rng.chance(50);
        pair.turn = rng.pick(&[1, 2, 5, 64, 512]);
        pair.stalls = rng.pick(&[0, 0, 30]);
        pair.notices = self.notices;
        pair.dice = rng.fork();
        pair.link.delay = rng.pick(&[1_000, 5_000, 60_000]);
        pair.link.impairments = self.impairments;
        pair.link.dice = rng.fork();
        for (side, work) in self.workload.sides.iter().enumerate() {
            let host = &mut pair.side(side).host;
            host.memory = work.memory.clone();
            host.absent = self.absent;
            host.dice = rng.fork();
        }
        pair
    }

    /// Runs the workload until all of it is posted.
    fn post(&self, setup: Setup, stalled_until: Time) -> Pair {
        if self.trace {
            println!(
                "{setup:?}, {:?}, {:?}",
                self.impairments, self.workload.mistake
            );
            for (name, side) in ["a", "b"].iter().zip(&self.workload.sides) {
                side.sends
                    .iter()
                    .for_each(|send| println!("{name} posts {send:x?}"));
            }
        }
        let rng = &mut self.dice.clone();
        let mut pair = self.connect(rng, setup);
        pair.b.host.stalled_until = stalled_until;
        let mut sends = self.workload.sides.each_ref().map(|side| side.sends.iter());
        let mut receives = self
            .workload
            .sides
            .each_ref()
            .map(|side| side.receives.iter());
        let (send_batch, receive_batch) = (rng.pick(&[2, 99]), rng.pick(&[1, 99, 99]));
        while sends.iter().any(|rest| rest.len() > 0) || receives.iter().any(|rest| rest.len() > 0)
        {
            for side in 0..2 {
                let host = &mut pair.side(side).host;
                let mut batch = |most| rng.between(0, most) as usize;
                host.sends
                    .extend(sends[side].by_ref().take(batch(send_batch)));
                let posted = receives[side].by_ref().take(batch(receive_batch));
                host.receives.extend(posted.copied().map(Ok));
            }
            pair.run_until(pair.now.after(rng.pick(&[1_000, 20_000, 200_000])));
        }
        pair
    }

    /// Runs the workload to its end, and checks the outcome.
    fn play(&self, setup: Setup) -> Pair {
        let mut pair = self.post(setup, Time(0));
        pair.run_until_idle();

        let faulty =
            self.impairments.loss + self.impairments.duplication + self.impairments.reordering > 0;
        model::check(&self.workload, [&pair.a, &pair.b], faulty);
        // Recovery must not hide a stall: a perfect link needs none.
        let silent = self.workload.mistake.map(|m| m.status) == Some(Status::RetryExceeded);
        if !faulty && !silent {
            assert_eq!(
                pair.a.count(Counter::Retries) + pair.b.count(Counter::Retries),
                0
            );
        }
        pair
    }
}
