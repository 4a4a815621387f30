// SPDX-License-Identifier: GPL-2.0

//! `roxe check`: its options, and its runs from seed to seed.

mod report;
mod run;

use crate::{
    failure::{Failure, Result},
    process::Supervisor,
    scope::{Rules, Scope},
    terminal::{count, say},
};
use clap::{value_parser, Args};
use report::Report;
use run::Run;
use std::{
    ffi::OsString,
    hash::{BuildHasher, RandomState},
    path::{Path, PathBuf},
};

const AFTER_HELP: &str = "\
The command and its descendants get a legal but unkind schedule on every roxe
device, and each bug that the driver can prove is printed as \"roxe: KIND: ...\".

The exit status is the command's if it failed, else 66 after a finding, else 0.
It is 125 if nothing could be checked. See roxe(1).";

/// Run a command and find its RDMA bugs
#[derive(Args)]
#[command(
    display_name = "roxe",
    version,
    override_usage = "roxe check [OPTIONS] [--] COMMAND [ARG...]",
    after_help = AFTER_HELP
)]
pub struct Check {
    /// Seed the schedule's choices [default: at random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    /// Try N seeds in a row, and stop at the first failure
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    runs: u32,

    /// Write the last run's seed and findings to FILE, as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,

    /// Raise SIGABRT in the program at its first finding
    #[arg(long)]
    abort: bool,

    /// Also check all new users of a device, kernel ones too (root)
    #[arg(long, value_name = "NAME", value_parser = device_name)]
    device: Option<String>,

    /// The program to check, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Check {
    /// Returns the exit status.
    pub fn execute(&self) -> Result<u8> {
        let report = self.report.as_deref().map(Report::create).transpose()?;
        let mut supervisor = Supervisor::new()?;
        // Short enough to type, and for any reader of JSON.
        let random = || RandomState::new().hash_one(()) >> 33;
        let mut run = Run::new(self.seed.unwrap_or_else(random));

        let status = self.try_seeds(&mut run, &mut supervisor);
        let status = status.unwrap_or_else(Failure::announce);
        match report.map_or(Ok(()), |report| report.write(&run)) {
            Err(failure) if status == 0 => Err(failure),
            Err(failure) => Ok(Failure { status, ..failure }.announce()),
            Ok(()) => Ok(status),
        }
    }

    /// Starts with the seed of `run`, and leaves the last run there.
    fn try_seeds(&self, run: &mut Run, supervisor: &mut Supervisor) -> Result<u8> {
        for number in 1..=self.runs {
            if number > 1 {
                if let Some(signal) = supervisor.stopped_by()? {
                    say(&format!("stopped by {signal} before run {number}"));
                    return Ok(128 + signal as u8);
                }
                *run = Run::new(run.seed.wrapping_add(1));
            }
            let seed = run.seed;
            let scope = Scope::start(&Rules {
                seed,
                abort: self.abort,
                device: self.device.as_deref(),
            })?;
            say(&match self.runs {
                1 => format!("seed {seed}"),
                runs => format!("seed {seed} (run {number} of {runs})"),
            });
            if let Some(name) = self.device.as_ref().filter(|name| !device_exists(name)) {
                say(&format!(
                    "there is no device '{name}' yet; it is checked if it appears"
                ));
            }
            run.watch(self, scope, supervisor)?;
            run.remarks().iter().for_each(|line| say(line));
            if run.status() != 0 {
                if run.totals.opened > 0 {
                    let found = match run.found() {
                        0 => "the driver could prove no bug".into(),
                        number => count(number, "finding"),
                    };
                    say(&format!("{found}; repeat this run with --seed {seed}"));
                }
                return Ok(run.status());
            }
        }
        let runs = count(self.runs.into(), "run");
        say(&format!("no findings in {runs}"));
        Ok(0)
    }
}

fn device_exists(name: &str) -> bool {
    Path::new("/sys/class/infiniband").join(name).exists()
}

/// The driver would take what follows a space for another word of the request.
fn device_name(name: &str) -> std::result::Result<String, &'static str> {
    if name.is_empty() || name.contains(|c: char| c.is_whitespace() || c.is_control()) {
        return Err("the name must be one word, as \"rdma link\" shows it before the slash");
    }
    Ok(name.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Roxe;
    use clap::Parser;
    use std::os::unix::ffi::OsStringExt;

    fn parse(line: &[u8]) -> Option<Check> {
        let line = [b"roxe check ", line].concat();
        let words = line.split(|&byte| byte == b' ');
        match Roxe::try_parse_from(words.map(|word| OsString::from_vec(word.into()))) {
            Ok(Roxe::Check(check)) => Some(check),
            _ => None,
        }
    }

    #[test]
    fn all_from_the_command_on_is_the_commands() {
        let check = parse(b"--seed 7 app --seed 8 -- --help \xff").unwrap();
        assert_eq!(check.seed, Some(7));
        assert_eq!(check.command[..5], ["app", "--seed", "8", "--", "--help"]);
        assert_eq!(check.command[5].as_encoded_bytes(), b"\xff");
        assert_eq!(parse(b"app -- x").unwrap().command, ["app", "--", "x"]);
        assert_eq!(parse(b"-- --abort").unwrap().command, ["--abort"]);
    }

    #[test]
    fn bad_options_are_refused() {
        for line in [
            "--abort",
            "--sede 1 app",
            "--seed -1 app",
            "--seed 18446744073709551616 app",
            "--runs 0 app",
            "--device= app",
            "--device roxe0\tabort app",
        ] {
            assert!(parse(line.as_bytes()).is_none(), "{line}");
        }
    }
}
