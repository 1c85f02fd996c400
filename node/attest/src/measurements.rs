//! The measurements file, in which a build or a release lists the registers of its image.

use std::collections::BTreeSet;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use umbra_ledger::act::CvmRole;
use umbra_ledger::{BootRegisters, Measurements, Platform, Register48, RegistersByRole};
use umbra_rules::Name;

use crate::BOOT_MARK;

const VERSION: u32 = 1;

/// A measurements file. It has either complete measurements, or only the part that a build knows.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MeasurementsFile {
    version: u32,
    /// The image's id.
    pub image: Name,
    #[serde(skip_serializing_if = "Option::is_none")]
    measurements: Option<Measurements>,
    /// The registers that a build has computed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expected: Option<Expected>,
}

/// The registers that can be computed from an image alone.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Expected {
    /// The MRTD of the firmware that ships with the image. A cloud uses its own firmware.
    pub firmware: Register48,
    /// The register values that each role can boot with.
    pub roles: RegistersByRole,
}

impl MeasurementsFile {
    /// The file that a build writes.
    pub fn of_build(image: Name, expected: Expected) -> Self {
        Self { version: VERSION, image, measurements: None, expected: Some(expected) }
    }

    /// The measurements to trust for this image on `platforms`. Complete measurements ignore
    /// `platforms`. Returns `None` if the file is from a build and `platforms` is empty.
    pub fn on(&self, platforms: &BTreeSet<Platform>) -> Option<Measurements> {
        let Some(expected) = self.expected.as_ref().filter(|_| !platforms.is_empty()) else {
            return self.measurements.clone();
        };
        Some(Measurements::of(expected.roles.clone(), platforms.clone()))
    }
}

/// Refuses a file that no machine could match. At attestation the cause would no longer be clear.
impl FromStr for MeasurementsFile {
    type Err = String;

    fn from_str(json: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let Versioned { version } = serde_json::from_str(json).map_err(|why| why.to_string())?;
        if version != VERSION {
            return Err(format!("it has version {version}; upgrade umbra to read it"));
        }
        let file: Self = serde_json::from_str(json).map_err(|why| why.to_string())?;
        match (&file.measurements, &file.expected) {
            (None, Some(expected)) if expected.roles.values().any(|boots| !boots.is_empty()) => {}
            (Some(_), Some(_)) => return Err("it has both measurements and expected".into()),
            (Some(measurements), _) if !measurements.platforms().is_empty() => {}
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
    /// Whether `boot` shows this image in `role`, on any platform.
    pub fn fits(&self, role: CvmRole, boot: &BootRegisters) -> bool {
        self.roles.get(&role).is_some_and(|all| all.contains(&boot.image()))
    }
}
