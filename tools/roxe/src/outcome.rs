// SPDX-License-Identifier: GPL-2.0

//! One run of the command in a scope, and what has come of it.

use crate::{
    failure::Result,
    faults::Tallies,
    finding::Finding,
    process::Job,
    scope::{Line, Scope, Totals},
    terminal::{count, say},
};
use nix::sys::signal::Signal;
use std::{
    os::{fd::AsFd, unix::process::ExitStatusExt},
    process::ExitStatus,
};

/// The exit status after a finding, as ThreadSanitizer's.
pub const FOUND: u8 = 66;

#[derive(Default)]
pub struct Outcome {
    pub findings: Vec<Finding>,
    pub rules: Tallies,
    pub totals: Totals,
    pub ending: ExitStatus,
}

pub fn signal_name(number: i32) -> &'static str {
    Signal::try_from(number).map_or("real-time", Signal::as_str)
}

impl Outcome {
    /// Waits for the job, and prints each finding as it comes.
    pub fn watch(&mut self, mut scope: Scope, job: &mut Job) -> Result<()> {
        self.ending = loop {
            if let Some(ending) = job.wait(scope.as_fd())? {
                break ending;
            }
            let lines = scope.read()?;
            lines.into_iter().for_each(|line| self.take(line));
        };
        let lines = scope.end()?;
        lines.into_iter().for_each(|line| self.take(line));
        Ok(())
    }

    fn take(&mut self, line: Line) {
        match line {
            Line::Finding(finding) => {
                finding.print();
                self.findings.push(finding);
            }
            Line::Rule(tally) => self.rules.add(tally),
            Line::Mistake(mistake) => mistake.about("a write of rules was refused").print(),
            Line::End(totals) => self.totals = totals,
        }
    }

    /// Returns the command's exit status, as a shell gives it.
    pub fn status(&self) -> u8 {
        match self.ending.signal() {
            Some(signal) => 128 + signal as u8,
            None => self.ending.code().unwrap_or(0) as u8,
        }
    }

    /// Says how the command has failed, if it has.
    pub fn failure(&self) -> Option<String> {
        match (self.ending.signal(), self.status()) {
            (Some(number), _) => Some(format!(
                "the command was killed by signal {number} ({})",
                signal_name(number)
            )),
            (_, 0) => None,
            (_, code) => Some(format!("the command failed with status {code}")),
        }
    }

    /// Says who was left out of the scope, and so was not `treated`, as in "checked".
    pub fn absence(&self, treated: &str) -> Option<String> {
        match (self.totals.refused, self.totals.opened) {
            (0, 0) => Some(format!(
                "the command opened no roxe device, so nothing was {treated}; \"roxe status\" says \
                 why there may be none"
            )),
            (0, _) => None,
            (refused, _) => Some(format!(
                "{} went un{treated}: a process that is setuid or another user's cannot be \
                 {treated}",
                count(refused, "device context")
            )),
        }
    }

    /// Prints what each rule has done.
    pub fn print_rules(&self) {
        self.rules.print();
        if self.totals.skipped > 0 {
            let skipped = count(self.totals.skipped, "more line");
            say(&format!("{skipped} about rules came too fast to be read"));
        }
    }
}
