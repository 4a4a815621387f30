// SPDX-License-Identifier: GPL-2.0

//! Running the user's command, and looking after all that descends from it.

mod signals;

use crate::{
    failure::{Context, Failure, Result},
    terminal::say,
};
use nix::{
    errno::Errno,
    libc,
    poll::{poll, PollFd, PollFlags, PollTimeout},
    sys::{
        prctl,
        signal::{kill, Signal},
    },
    unistd::{getpgid, getpgrp, getpid, getppid, Pid},
};
use signals::Signals;
use std::{
    ffi::{OsStr, OsString},
    io::{self, ErrorKind},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::process::{CommandExt, ExitStatusExt},
    },
    path::Path,
    process::{Command, ExitStatus},
    time::{Duration, Instant},
};

/// How long descendants are waited for once the command has ended.
const GRACE: Duration = Duration::from_secs(5);

/// This process as a subreaper: orphans become its children, so they stay its descendants.
pub struct Supervisor {
    signals: Signals,
    stopped_by: Option<Signal>,
}

/// A command that was started.
pub struct Job<'a> {
    supervisor: &'a mut Supervisor,
    pid: Pid,
    /// How the command ended, and until when its descendants are waited for.
    ended: Option<(ExitStatus, Instant)>,
}

impl Supervisor {
    pub fn new() -> Result<Self> {
        prctl::set_child_subreaper(true).or_cannot("become a subreaper")?;
        Ok(Self {
            signals: Signals::take_over().or_cannot("take signals over")?,
            stopped_by: None,
        })
    }

    /// Returns the signal that has asked `roxe` to stop, if any has.
    pub fn stopped_by(&mut self) -> Result<Option<Signal>> {
        self.pass_signals_on(None)?;
        Ok(self.stopped_by)
    }

    pub fn start(&mut self, program: &OsStr, arguments: &[OsString]) -> Result<Job<'_>> {
        let (parent, inherited) = (getpid(), self.signals.inherited);
        let prepare = move || {
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            if getppid() != parent {
                kill(getpid(), Signal::SIGKILL)?;
            }
            Ok(inherited.restore()?)
        };
        let mut command = Command::new(program);
        // SAFETY: `prepare` only makes system calls; it takes no lock and allocates nothing.
        let child = unsafe { command.args(arguments).pre_exec(prepare) }.spawn();
        let child = child.map_err(|error| why_not_started(program, &error))?;
        Ok(Job {
            supervisor: self,
            pid: Pid::from_raw(child.id() as i32),
            ended: None,
        })
    }

    fn pass_signals_on(&mut self, command: Option<Pid>) -> Result<()> {
        while let Some(request) = self.signals.next_request().or_cannot("read signals")? {
            if !request.ignored {
                self.stopped_by = Some(request.signal);
            }
            let has_it = |pid| request.typed && getpgid(Some(pid)) == Ok(getpgrp());
            if let Some(Err(error)) = command
                .filter(|&pid| !has_it(pid))
                .map(|pid| kill(pid, request.signal))
            {
                say(&format!("cannot pass {} on: {error}", request.signal));
            }
        }
        Ok(())
    }
}

impl Job<'_> {
    /// Waits until `file` is readable or anything else happens. Returns how the command ended,
    /// once its descendants have ended too or have had their time.
    pub fn wait(&mut self, file: BorrowedFd) -> Result<Option<ExitStatus>> {
        let timeout = self.ended.map_or(PollTimeout::NONE, |(_, deadline)| {
            let left = deadline.saturating_duration_since(Instant::now());
            PollTimeout::from(left.as_millis() as u16 + 1)
        });
        let files = [file, self.supervisor.signals.as_fd()];
        let mut files = files.map(|file| PollFd::new(file, PollFlags::POLLIN));
        match poll(&mut files, timeout) {
            Ok(_) | Err(Errno::EINTR) => {}
            error => drop(error.or_cannot("wait for the command")?),
        }

        let running = self.ended.is_none().then_some(self.pid);
        self.supervisor.pass_signals_on(running)?;
        let children_remain = self.reap();
        let Some((status, deadline)) = self.ended else {
            return Ok(None);
        };
        if children_remain {
            if self.supervisor.stopped_by.is_none() && Instant::now() < deadline {
                return Ok(None);
            }
            say("the command has ended, but left processes running; they go on unchecked");
        }
        Ok(Some(status))
    }

    /// Collects the children that have ended, and returns whether any remain.
    fn reap(&mut self) -> bool {
        loop {
            let mut status = 0;
            // SAFETY: `status` is valid for writes. nix's `waitpid` would lose a child that a
            // real-time signal has killed.
            match unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) } {
                0 => return true,
                -1 => return false,
                pid if pid == self.pid.as_raw() && self.ended.is_none() => {
                    self.ended = Some((ExitStatus::from_raw(status), Instant::now() + GRACE));
                }
                _ => {}
            }
        }
    }
}

fn why_not_started(program: &OsStr, error: &io::Error) -> Failure {
    let name = program.to_string_lossy();
    let (status, cause) = match error.kind() {
        ErrorKind::NotFound if !Path::new(program).is_file() => (127, "command not found".into()),
        ErrorKind::NotFound if name.contains('/') => (
            127,
            "its interpreter was not found; check its #! line, and its line endings".into(),
        ),
        ErrorKind::NotFound => (127, format!("command not found; try ./{name}")),
        ErrorKind::PermissionDenied => (126, "it is not executable (permission denied)".into()),
        _ => (126, error.to_string()),
    };
    let message = format!("cannot run '{name}': {cause}");
    Failure { status, message }
}
