// SPDX-License-Identifier: GPL-2.0

//! The files in `/sys/kernel/debug/roxe/NAME/`.

use crate::device::{
    faults::FaultsFile,
    Device, //
};
use core::ops::RangeInclusive;
use kernel::{
    prelude::*,
    seq_file::SeqFile,
    seq_print,
    sync::{
        atomic::Relaxed,
        Arc, //
    },
};
use roxe_kernel::{
    debugfs::{
        Dir,
        File, //
    },
    system,
};
use roxe_proto::pacing::Setting;

#[derive(Clone, Copy)]
enum Subject {
    LoopbackPackets,
    Qps,
    Pacing(Setting),
    Probability,
}

const TOP: &[(&CStr, Subject)] = &[
    (c"loopback_packets", Subject::LoopbackPackets),
    (c"qps", Subject::Qps),
];

const PACING: &[(&CStr, Subject)] = &[
    (c"enabled", Subject::Pacing(Setting::Enabled)),
    (c"threshold", Subject::Pacing(Setting::Threshold)),
    (c"alarm", Subject::Pacing(Setting::Alarm)),
    (
        c"idle_probability",
        Subject::Pacing(Setting::IdleProbability),
    ),
    (c"max_pause_us", Subject::Pacing(Setting::MaxPauseUs)),
    (c"period_ms", Subject::Pacing(Setting::PeriodMs)),
    (c"probability", Subject::Probability),
];

struct DeviceFile {
    device: Arc<Device>,
    name: &'static CStr,
    subject: Subject,
}

impl DeviceFile {
    /// Hands a decimal number to `set`, or says in the log what would have made sense.
    fn store_number(
        &self,
        text: &[u8],
        set: impl FnOnce(u32) -> Result<(), RangeInclusive<u32>>,
    ) -> Result {
        let number = core::str::from_utf8(text)
            .ok()
            .and_then(|text| text.trim().parse().ok());
        // No setting takes the largest number, so that stands for what is none.
        set(number.unwrap_or(u32::MAX)).map_err(|range| {
            let (name, least, most) = (self.name, range.start(), range.end());
            let link = &self.device.link;
            link.log_ratelimited(fmt!("{name} takes a decimal number from {least} to {most}"));
            EINVAL
        })
    }
}

impl File for DeviceFile {
    type Module = crate::Roxe;

    fn show(&self, out: &SeqFile) {
        let device = &self.device;
        let number = match self.subject {
            Subject::LoopbackPackets => device.loopback_packets.load(Relaxed).into(),
            Subject::Pacing(setting) => device.fifo.law().get(setting),
            Subject::Probability => device.fifo.law().probability(),
            Subject::Qps => {
                return device.qps.iter(false).for_each(|qp| {
                    qp.describe(out);
                    system::cond_resched();
                });
            }
        };
        seq_print!(out, "{number}\n");
    }

    fn is_writable(&self) -> bool {
        !matches!(self.subject, Subject::Qps | Subject::Probability)
    }

    fn store(&self, text: Result<&[u8]>) -> Result {
        let device = &self.device;
        match self.subject {
            Subject::LoopbackPackets => self.store_number(text?, |number| match number {
                0 | 1 => {
                    device.loopback_packets.store(number == 1, Relaxed);
                    Ok(())
                }
                _ => Err(0..=1),
            }),
            Subject::Pacing(setting) => self.store_number(text?, |n| device.fifo.set(setting, n)),
            Subject::Qps | Subject::Probability => Err(EPERM),
        }
    }
}

/// Creates the directories of a device. Their files hold the device until they are dropped.
pub(crate) fn create(root: Arc<Dir>, device: &Arc<Device>, name: &CStr) -> Result<KVec<Arc<Dir>>> {
    let mut dirs = KVec::new();
    let mut parent = root;
    for (name, files) in [(name, TOP), (c"pacing", PACING)] {
        let mut dir = Dir::new(name, Some(parent));
        if dirs.is_empty() {
            dir.add(c"faults", FaultsFile::new(device, name)?)?;
        }
        for &(name, subject) in files {
            let device = device.clone();
            dir.add(
                name,
                DeviceFile {
                    device,
                    name,
                    subject,
                },
            )?;
        }
        parent = Arc::new(dir, GFP_KERNEL)?;
        dirs.push(parent.clone(), GFP_KERNEL)?;
    }
    Ok(dirs)
}
