// SPDX-License-Identifier: GPL-2.0

//! A scope: the open file through which the driver checks this process's descendants.

use crate::{
    failure::{Context, Failure, Result},
    finding::{fields, Finding},
};
use nix::libc::{EBUSY, EPERM};
use std::{
    fs::File,
    io::{self, ErrorKind, Read, Write},
    os::fd::{AsFd, BorrowedFd},
    path::Path,
};

const NODE: &str = "/dev/infiniband/roxe";

/// What the driver is asked to do.
pub struct Rules<'a> {
    pub seed: u64,
    pub abort: bool,
    pub device: Option<&'a str>,
}

/// The driver's account of a scope that has ended.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    /// The contexts and kernel QPs that were checked.
    pub opened: u64,
    /// The contexts of descendants that this process could not ptrace.
    pub refused: u64,
    /// The findings that did not fit in the driver's queue.
    pub lost: u64,
}

pub struct Scope {
    file: File,
    totals: Option<Totals>,
}

impl Scope {
    pub fn start(rules: &Rules) -> Result<Self> {
        let open = File::options().read(true).write(true).open(NODE);
        let mut file = open.map_err(|error| Failure::new(why_no_node(&error)))?;
        file.write_all(rules.request().as_bytes())
            .map_err(|error| Failure::new(rules.why_refused(&error)))?;
        Ok(Self { file, totals: None })
    }

    /// Returns some of the findings that wait, or `None` if there is nothing to read.
    pub fn read(&mut self) -> Result<Option<Vec<Finding>>> {
        let mut buffer = [0; 16384];
        let length = match self.file.read(&mut buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            result => result.or_cannot("read the findings")?,
        };
        let mut findings = Vec::new();
        for line in String::from_utf8_lossy(&buffer[..length]).lines() {
            match line.split_once(' ') {
                Some(("finding", words)) => findings.push(Finding::parse(words)),
                Some(("end", words)) => self.totals = Totals::parse(words),
                _ => {}
            }
        }
        Ok((length > 0).then_some(findings))
    }

    /// Ends the checking, and hands the remaining findings over.
    pub fn end(mut self, mut found: impl FnMut(Finding)) -> Result<Totals> {
        self.file.write_all(b"end").or_cannot("end the check")?;
        while let Some(findings) = self.read()? {
            findings.into_iter().for_each(&mut found);
        }
        self.totals
            .ok_or_else(|| Failure::new("the driver did not say what it had checked"))
    }
}

impl AsFd for Scope {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Rules<'_> {
    fn request(&self) -> String {
        let mut request = format!("check seed={}", self.seed);
        if self.abort {
            request += " abort";
        }
        if let Some(device) = self.device {
            request.extend([" device=", device]);
        }
        request
    }

    fn why_refused(&self, error: &io::Error) -> String {
        match (error.raw_os_error(), self.device) {
            (Some(EPERM), Some(_)) => {
                "only root can check a whole device; --device needs CAP_SYS_ADMIN".into()
            }
            (Some(EBUSY), Some(device)) => format!("the device {device} is already under check"),
            _ => format!("the driver refused to start the check: {error}"),
        }
    }
}

impl Totals {
    fn parse(words: &str) -> Option<Self> {
        let number = |name| fields(words).find(|field| field.0 == name)?.1.parse().ok();
        Some(Self {
            opened: number("opened")?,
            refused: number("refused")?,
            lost: number("lost")?,
        })
    }
}

fn why_no_node(error: &io::Error) -> String {
    if error.kind() != ErrorKind::NotFound {
        format!("cannot open {NODE}: {error}")
    } else if !Path::new("/sys/module/roxe").exists() {
        "the roxe module is not loaded; as root, run \"modprobe roxe\"".into()
    } else {
        format!(
            "the roxe module is loaded, but there is no {NODE}. In a container, pass that device \
             in. Otherwise the module is older than this command: as root, run \"modprobe -r \
             roxe\" and \"modprobe roxe\""
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_request_has_only_what_was_asked_for() {
        let mut rules = Rules {
            seed: u64::MAX,
            abort: false,
            device: None,
        };
        assert_eq!(rules.request(), "check seed=18446744073709551615");
        (rules.seed, rules.abort, rules.device) = (7, true, Some("roxe0"));
        assert_eq!(rules.request(), "check seed=7 abort device=roxe0");
    }

    #[test]
    fn totals_may_have_more_words_but_not_fewer() {
        let totals = Totals::parse("lost=3 new=x opened=1 refused=2").unwrap();
        assert_eq!((totals.opened, totals.refused, totals.lost), (1, 2, 3));
        assert_eq!(Totals::parse("opened=1 refused=2"), None);
    }
}
