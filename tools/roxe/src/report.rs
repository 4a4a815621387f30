// SPDX-License-Identifier: GPL-2.0

//! The file of `--report`.

use crate::failure::{Context, Failure, Result};
use serde_json::Value;
use std::{fs::File, io::Write, path::Path};

/// The file, if one was asked for.
pub struct Report(Option<(File, String)>);

impl Report {
    /// Empties the file at once, so that an earlier report cannot pass for this one.
    pub fn create(path: Option<&Path>) -> Result<Self> {
        let create = |path: &Path| {
            let action = format!("write the report to '{}'", path.display());
            Ok((File::create(path).or_cannot(&action)?, action))
        };
        path.map(create).transpose().map(Self)
    }

    /// Writes the report whatever `status` is, and returns the exit status.
    pub fn finish(self, status: Result<u8>, report: Value) -> Result<u8> {
        let status = status.unwrap_or_else(Failure::announce);
        let write = |(mut file, action): (File, String)| {
            let text = format!("{report:#}\n");
            file.write_all(text.as_bytes()).or_cannot(&action)
        };
        match self.0.map_or(Ok(()), write) {
            Err(failure) if status == 0 => Err(failure),
            Err(failure) => Err(Failure { status, ..failure }),
            Ok(()) => Ok(status),
        }
    }
}
