// SPDX-License-Identifier: GPL-2.0

//! Taking signals over from the command, and giving it back the state that `roxe` started with.

use nix::sys::{
    signal::{signal, SigHandler, SigSet, SigmaskHow, Signal, Signal::*},
    signalfd::{SfdFlags, SignalFd},
};
use std::os::fd::{AsFd, BorrowedFd};

/// The `si_code` of a signal that no process sent.
const SI_KERNEL: i32 = 0x80;

/// The signals that ask a program to stop.
const REQUESTS: [Signal; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];

/// A signal that is meant for the command.
pub struct Request {
    pub signal: Signal,
    /// A key sent it, so the terminal's whole foreground process group has it.
    pub typed: bool,
    /// `roxe` was started ignoring it, as under nohup(1).
    pub ignored: bool,
}

/// The signal state that `roxe` was started with.
#[derive(Clone, Copy)]
pub struct Inherited {
    mask: SigSet,
    ignored: SigSet,
}

/// A file that is readable when a child has ended or a request has come.
pub struct Signals {
    file: SignalFd,
    pub inherited: Inherited,
}

impl Signals {
    pub fn take_over() -> nix::Result<Self> {
        let taken: SigSet = REQUESTS.into_iter().chain([SIGCHLD, SIGPIPE]).collect();
        let mask = taken.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let mut ignored = SigSet::empty();
        for number in &taken {
            // SAFETY: This installs no handler, and none is left after an exec to be returned.
            if unsafe { signal(number, SigHandler::SigDfl) }? == SigHandler::SigIgn {
                ignored.add(number);
            }
        }
        Ok(Self {
            file: SignalFd::with_flags(&taken, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?,
            inherited: Inherited { mask, ignored },
        })
    }

    /// Returns the next request that waits, and discards the other signals before it.
    pub fn next_request(&mut self) -> nix::Result<Option<Request>> {
        while let Some(info) = self.file.read_signal()? {
            let signal = Signal::try_from(info.ssi_signo as i32)?;
            if REQUESTS.contains(&signal) {
                return Ok(Some(Request {
                    signal,
                    typed: info.ssi_code == SI_KERNEL && matches!(signal, SIGINT | SIGQUIT),
                    ignored: self.inherited.ignored.contains(signal),
                }));
            }
        }
        Ok(None)
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Inherited {
    /// Puts the state back. This is async-signal-safe.
    pub fn restore(&self) -> nix::Result<()> {
        for number in &self.ignored {
            // SAFETY: This installs no handler, and replaces none.
            unsafe { signal(number, SigHandler::SigIgn) }?;
        }
        self.mask.thread_set_mask()
    }
}
