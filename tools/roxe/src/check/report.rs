// SPDX-License-Identifier: GPL-2.0

//! The file of `--report`.

use super::run::Run;
use crate::{
    failure::{Context, Result},
    finding::Finding,
};
use serde_json::{json, Value};
use std::{fs::File, io::Write, path::Path};

pub struct Report {
    file: File,
    action: String,
}

impl Report {
    /// Empties the file at once, so that an earlier report cannot pass for this one.
    pub fn create(path: &Path) -> Result<Self> {
        let action = format!("write the report to '{}'", path.display());
        let file = File::create(path).or_cannot(&action)?;
        Ok(Self { file, action })
    }

    pub fn write(mut self, run: &Run) -> Result<()> {
        let findings: Value = run.findings.iter().map(Finding::to_json).collect();
        let mut report = json!({ "seed": run.seed, "findings": findings });
        if run.totals.lost > 0 {
            report["lost"] = run.totals.lost.into();
        }
        let text = format!("{report:#}\n");
        self.file.write_all(text.as_bytes()).or_cannot(&self.action)
    }
}
