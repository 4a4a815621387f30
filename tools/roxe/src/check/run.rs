// SPDX-License-Identifier: GPL-2.0

//! One run of the command with one seed, and the verdict on it.

use super::Check;
use crate::{
    failure::{self, Result},
    finding::Finding,
    process::Supervisor,
    scope::{Scope, Totals},
    terminal::count,
};
use nix::sys::signal::Signal;
use std::{
    os::{fd::AsFd, unix::process::ExitStatusExt},
    process::ExitStatus,
};

/// The exit status after a finding, as ThreadSanitizer's.
const FOUND: u8 = 66;

#[derive(Default)]
pub struct Run {
    pub seed: u64,
    pub findings: Vec<Finding>,
    pub totals: Totals,
    ending: ExitStatus,
}

impl Run {
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            ..Self::default()
        }
    }

    /// Runs the command in the scope, and prints each finding as it comes.
    pub fn watch(
        &mut self,
        check: &Check,
        mut scope: Scope,
        supervisor: &mut Supervisor,
    ) -> Result<()> {
        let mut job = supervisor.start(&check.command[0], &check.command[1..])?;
        let mut found = |finding: Finding| {
            finding.print();
            self.findings.push(finding);
        };
        self.ending = loop {
            if let Some(ending) = job.wait(scope.as_fd())? {
                break ending;
            }
            scope.read()?.into_iter().flatten().for_each(&mut found);
        };
        self.totals = scope.end(found)?;
        Ok(())
    }

    pub fn status(&self) -> u8 {
        match (self.ending.signal(), self.ending.code()) {
            (Some(signal), _) => 128 + signal as u8,
            (_, Some(code @ 1..)) => code as u8,
            _ if self.found() > 0 => FOUND,
            _ if self.totals.opened == 0 => failure::OWN,
            _ => 0,
        }
    }

    /// Returns a line for each thing that was amiss.
    pub fn remarks(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if let Some(number) = self.ending.signal() {
            let name = Signal::try_from(number).map_or("real-time", Signal::as_str);
            lines.push(format!(
                "the command was killed by signal {number} ({name})"
            ));
        } else if let Some(code @ 1..) = self.ending.code() {
            lines.push(format!("the command failed with status {code}"));
        }
        if self.totals.refused > 0 {
            lines.push(format!(
                "{} went unchecked: a process that is setuid or another user's cannot be checked",
                count(self.totals.refused, "device context")
            ));
        } else if self.totals.opened == 0 {
            lines.push(
                "the command opened no roxe device, so nothing was checked; \"rdma link\" lists \
                 the devices"
                    .into(),
            );
        }
        if self.totals.lost > 0 {
            let lost = count(self.totals.lost, "more finding");
            lines.push(format!("{lost} came too fast to be read, and got lost"));
        }
        lines
    }

    pub fn found(&self) -> u64 {
        self.findings.len() as u64 + self.totals.lost
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(wait_status: i32, findings: usize, [opened, refused, lost]: [u64; 3]) -> Run {
        Run {
            seed: 1,
            findings: (0..findings).map(|_| Finding::parse("")).collect(),
            totals: Totals {
                opened,
                refused,
                lost,
            },
            ending: ExitStatus::from_raw(wait_status),
        }
    }

    #[test]
    fn the_commands_failure_comes_first_then_findings_then_no_device() {
        assert_eq!(run(3 << 8, 1, [1, 0, 0]).status(), 3);
        assert_eq!(run(3 << 8, 0, [0, 0, 0]).status(), 3);
        assert_eq!(run(6, 1, [1, 0, 0]).status(), 134);
        assert_eq!(run(0, 1, [1, 0, 0]).status(), 66);
        assert_eq!(run(0, 0, [1, 0, 1]).status(), 66);
        assert_eq!(run(0, 0, [0, 0, 0]).status(), 125);
        assert_eq!(run(0, 0, [0, 1, 0]).status(), 125);
        assert_eq!(run(0, 0, [1, 1, 0]).status(), 0);
    }

    #[test]
    fn all_that_was_amiss_is_said() {
        assert!(run(0, 1, [1, 0, 0]).remarks().is_empty());
        assert!(run(0, 0, [0, 0, 0]).remarks()[0].contains("opened no roxe device"));
        let remarks = run(6, 0, [0, 1, 2]).remarks();
        assert_eq!(remarks[0], "the command was killed by signal 6 (SIGABRT)");
        assert!(remarks[1].starts_with("1 device context went unchecked"));
        assert!(remarks[2].starts_with("2 more findings"));
    }
}
