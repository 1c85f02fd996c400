//! The file in which a build or a release says what its image's quotes show.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use umbra_ledger::act::CvmRole;
use umbra_ledger::{BootRegisters, Measurements, Register48};
use umbra_rules::Name;

use crate::BOOT_MARK;

const VERSION: u32 = 1;

/// A measurements file. It has either whole measurements, or the part that a build can know.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MeasurementsFile {
    version: u32,
    /// The image's id.
    pub image: Name,
    #[serde(skip_serializing_if = "Option::is_none")]
    measurements: Option<Measurements>,
    /// What a build has computed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expected: Option<Expected>,
}

/// What follows from an image alone.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Expected {
    /// The MRTD of the firmware that comes with it. A cloud brings its own.
    pub firmware: Register48,
    /// For each role, what a boot of it can give.
    pub roles: BTreeMap<CvmRole, Vec<ImageRegisters>>,
}

/// The registers that a disk decides.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ImageRegisters {
    /// The partition table and the programs.
    pub rtmr1: Register48,
    /// The kernel, its command line and its initial file system.
    pub rtmr2: Register48,
}

/// The registers that a machine decides, written `MRTD:RTMR0`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Platform {
    /// Its firmware.
    pub mrtd: Register48,
    /// Its shape and settings.
    pub rtmr0: Register48,
}

impl MeasurementsFile {
    /// The file that a build writes.
    pub fn of_build(image: Name, expected: Expected) -> Self {
        Self { version: VERSION, image, measurements: None, expected: Some(expected) }
    }

    /// What to trust it by on `platforms`, which whole measurements do not need. `None` if no machine
    /// could match.
    pub fn on(&self, platforms: &BTreeSet<Platform>) -> Option<Measurements> {
        let Some(expected) = self.expected.as_ref().filter(|_| !platforms.is_empty()) else {
            return self.measurements.clone();
        };
        let boots = |all: &[ImageRegisters]| {
            let pairs =
                platforms.iter().flat_map(|platform| all.iter().map(move |it| (platform, it)));
            let boot = |(&Platform { mrtd, rtmr0 }, &ImageRegisters { rtmr1, rtmr2 })| {
                BootRegisters { mrtd, rtmr0, rtmr1, rtmr2 }
            };
            pairs.map(boot).collect()
        };
        Some(Measurements::Registers(
            expected.roles.iter().map(|(role, all)| (*role, boots(all))).collect(),
        ))
    }
}

/// One that no machine could ever match is refused here, where the reason can still be told.
impl FromStr for MeasurementsFile {
    type Err = String;

    fn from_str(json: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let Versioned { version } = serde_json::from_str(json).map_err(|why| why.to_string())?;
        if version != VERSION {
            return Err(format!("it is of version {version}; upgrade umbra to read it"));
        }
        let file: Self = serde_json::from_str(json).map_err(|why| why.to_string())?;
        match (&file.measurements, &file.expected) {
            (None, Some(expected)) if expected.roles.values().any(|boots| !boots.is_empty()) => {}
            (Some(_), Some(_)) => return Err("it has both measurements and expected".into()),
            (Some(Measurements::Registers(roles)), _)
                if roles.values().any(|boots| !boots.is_empty()) => {}
            (Some(Measurements::Dstack { compose, .. }), _)
                if compose.values().any(|it| !it.contains(BOOT_MARK)) =>
            {
                return Err(format!("a compose file does not set UMBRA_BOOT to {BOOT_MARK}"));
            }
            (Some(Measurements::Dstack { os, compose, .. }), _)
                if !os.is_empty() && !compose.is_empty() => {}
            _ => return Err("it has the registers of no role".into()),
        }
        Ok(file)
    }
}

impl Expected {
    /// Whether a quote with these registers is of this image in `role`, on whatever platform.
    pub fn fits(&self, role: CvmRole, boot: &BootRegisters) -> bool {
        let registers = ImageRegisters { rtmr1: boot.rtmr1, rtmr2: boot.rtmr2 };
        self.roles.get(&role).is_some_and(|all| all.contains(&registers))
    }
}

impl Platform {
    /// Those on which `measurements` accept an image.
    pub fn all_in(measurements: &Measurements) -> BTreeSet<Self> {
        let Measurements::Registers(roles) = measurements else { return BTreeSet::new() };
        roles.values().flatten().map(|boot| Self { mrtd: boot.mrtd, rtmr0: boot.rtmr0 }).collect()
    }
}

impl std::fmt::Display for Platform {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.mrtd, self.rtmr0)
    }
}

impl FromStr for Platform {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let read = |(mrtd, rtmr0): (&str, &str)| {
            Some(Self { mrtd: mrtd.parse().ok()?, rtmr0: rtmr0.parse().ok()? })
        };
        text.split_once(':')
            .and_then(read)
            .ok_or("give MRTD:RTMR0 in hex, as `umbra image probe` prints it")
    }
}
