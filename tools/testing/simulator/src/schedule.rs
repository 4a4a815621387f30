// SPDX-License-Identifier: GPL-2.0

//! One seed, one schedule: a connection, a workload, the moments of posting, and bad luck.

use crate::{link::Faults, model, prelude::*, workload::Workload};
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

fn run(seed: u64, trace: bool) -> Counters {
    let mut rng = Rng(seed).fork();
    let mtu = Mtu::from_code(rng.pick(&[1, 1, 1, 1, 1, 1, 1, 2, 2, 3, 4, 5])).unwrap();
    let workload = Workload::new(&mut rng, mtu);
    let mut schedule = Schedule {
        workload: &workload,
        mtu,
        faults: Faults::default(),
        absent: rng.pick(&[0, 0, 10, 30]),
        dice: rng.fork(),
        trace,
    };
    let pair = match rng.between(0, 9) {
        0 => schedule.play(Path::Link),
        1 => schedule.play(Path::Direct),
        2 => {
            // The two paths make different numbers of copies, so none may be put off by chance.
            schedule.absent = 0;
            let pairs = [Path::Direct, Path::Packets].map(|path| schedule.play(path));
            let [direct, packets] = pairs;
            assert_same(&direct.a, &packets.a);
            assert_same(&direct.b, &packets.b);
            direct
        }
        _ => {
            schedule.faults = Faults {
                loss: rng.pick(&[0, 2, 10, 30]),
                duplication: rng.pick(&[0, 5, 30]),
                reordering: rng.pick(&[0, 5, 30]),
                // The longest outlasts the ACK timeout.
                lateness: rng.pick(&[5_000, 100_000, 3_000_000]),
            };
            schedule.play(Path::Link)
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

struct Schedule<'a> {
    workload: &'a Workload,
    mtu: Mtu,
    faults: Faults,
    absent: u32,
    dice: Rng,
    trace: bool,
}

impl Schedule<'_> {
    fn connect(&self, rng: &mut Rng, path: Path) -> Pair {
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
        pair.path = path;
        pair.trace = self.trace;
        pair.ipv6 = rng.chance(50);
        pair.turn = rng.pick(&[1, 2, 5, 64, 512]);
        pair.stalls = rng.pick(&[0, 0, 30]);
        pair.dice = rng.fork();
        pair.link.delay = rng.pick(&[1_000, 5_000, 60_000]);
        pair.link.faults = self.faults;
        pair.link.dice = rng.fork();
        for (side, work) in self.workload.sides.iter().enumerate() {
            let host = &mut pair.side(side).host;
            host.memory = work.memory.clone();
            host.absent = self.absent;
            host.dice = rng.fork();
        }
        pair
    }

    /// Runs the workload to its end, and checks the outcome.
    fn play(&self, path: Path) -> Pair {
        if self.trace {
            println!("{path:?}, {:?}, {:?}", self.faults, self.workload.mistake);
            for (name, side) in ["a", "b"].iter().zip(&self.workload.sides) {
                side.sends
                    .iter()
                    .for_each(|send| println!("{name} posts {send:x?}"));
            }
        }
        let rng = &mut self.dice.clone();
        let mut pair = self.connect(rng, path);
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
        pair.run_until_idle();

        let faulty = self.faults.loss + self.faults.duplication + self.faults.reordering > 0;
        model::check(self.workload, [&pair.a, &pair.b], faulty);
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
