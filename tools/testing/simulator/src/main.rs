// SPDX-License-Identifier: GPL-2.0

//! Runs any number of schedules, or replays one.

use roxe_proto::counter::Counter;
use roxe_simulator::schedule;
use std::{env, ops::Range, process::ExitCode};

const USAGE: &str = "usage: simulate COUNT [FIRST_SEED] | simulate --replay SEED";

/// Returns the seeds, and whether to trace them.
fn parse(args: &[&str]) -> Option<(Range<u64>, bool)> {
    let (count, first, trace) = match *args {
        ["--replay", seed] => ("1", seed, true),
        [count] => (count, "0", false),
        [count, first] => (count, first, false),
        _ => return None,
    };
    let first: u64 = first.parse().ok()?;
    Some((first..first.checked_add(count.parse().ok()?)?, trace))
}

fn main() -> ExitCode {
    let args: Vec<String> = env::args().skip(1).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    let Some((seeds, trace)) = parse(&args) else {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    };
    match schedule::run_all(seeds.clone(), trace) {
        Ok(sums) => {
            let mut names = Counter::NAMES.to_vec();
            names.dedup_by_key(|(_, counter)| *counter);
            for (name, counter) in names {
                if sums[counter as usize] > 0 {
                    println!(
                        "{:<32}{:>14}",
                        name.to_string_lossy(),
                        sums[counter as usize]
                    );
                }
            }
            println!("{} schedules passed", seeds.end - seeds.start);
            ExitCode::SUCCESS
        }
        Err(failure) => {
            eprintln!("{failure}");
            ExitCode::FAILURE
        }
    }
}
