// SPDX-License-Identifier: GPL-2.0

//! What stops `roxe` itself, as against the command that it runs.

use crate::terminal::explain;
use std::fmt::Display;

/// The exit status when `roxe` could not do its job, as for env(1) and timeout(1).
pub const OWN: u8 = 125;

/// A message for the user, and the exit status that goes with it.
#[derive(Debug)]
pub struct Failure {
    pub status: u8,
    pub message: String,
    /// Paragraphs to go below it.
    pub details: Vec<String>,
}

pub type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    pub fn new(message: impl Into<String>) -> Self {
        Self {
            status: OWN,
            message: message.into(),
            details: Vec::new(),
        }
    }

    pub fn print(&self) {
        explain(&self.message, &self.details);
    }

    /// Prints the message and returns the status.
    pub fn announce(self) -> u8 {
        self.print();
        self.status
    }
}

/// Makes a [`Failure`] of another error.
pub trait Context<T> {
    /// `action` completes "cannot ...".
    fn or_cannot(self, action: &str) -> Result<T>;
}

impl<T, E: Display> Context<T> for std::result::Result<T, E> {
    fn or_cannot(self, action: &str) -> Result<T> {
        self.map_err(|error| Failure::new(format!("cannot {action}: {error}")))
    }
}
