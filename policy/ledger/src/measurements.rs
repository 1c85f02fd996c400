//! The measurements by which a team trusts an image, and the platforms on which it may boot.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::act::CvmRole;
use crate::bytes::fixed_bytes;

fixed_bytes!(
    /// The value of one of a trust domain's measurement registers.
    Register48,
    48
);

/// The registers that a boot fills before any program runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BootRegisters {
    /// The firmware.
    pub mrtd: Register48,
    /// The firmware's configuration, which includes the virtual hardware.
    pub rtmr0: Register48,
    /// The kernel.
    pub rtmr1: Register48,
    /// The kernel's command line and initial file system.
    pub rtmr2: Register48,
}

/// The registers that depend on the disk image.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ImageRegisters {
    /// Measures the partition table and the boot programs.
    pub rtmr1: Register48,
    /// Measures the kernel, its command line and its initial file system.
    pub rtmr2: Register48,
}

/// For each role, the registers that an image can boot with.
pub type RegistersByRole = BTreeMap<CvmRole, Vec<ImageRegisters>>;

/// A kind of machine: its firmware, and what the host gives that firmware.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Platform {
    /// Exactly these registers. It is written `MRTD:RTMR0`.
    Exact {
        /// Measures the firmware.
        mrtd: Register48,
        /// Measures the machine's size and settings.
        rtmr0: Register48,
    },
    /// Google's firmware, which Google replaces without notice. It is written `google:MRTD:SVN:INPUTS`.
    Google {
        /// One version of the firmware, which needs no endorsement.
        mrtd: Register48,
        /// The lowest security version that any other endorsed firmware may have.
        svn: u32,
        /// What RTMR0 would be if the events of the Secure Boot keys were all zeros.
        inputs: Register48,
    },
}

/// The measurements that identify an image in a quote.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Measurements {
    /// The values that the emulator derives from the role and the image's id.
    Emulated,
    /// For each role, the register values that a boot can produce.
    Registers(BTreeMap<CvmRole, Vec<BootRegisters>>),
    /// An app on dstack.
    Dstack {
        /// The register values that a boot of dstack's OS image can produce.
        os: Vec<BootRegisters>,
        /// For each role its `app-compose.json`, with `@UMBRA_BOOT@` where the ids go.
        compose: BTreeMap<CvmRole, String>,
        /// The key service, as the `key-provider` event names it.
        key_provider: String,
    },
    /// An image on any of some platforms.
    Platforms {
        /// The image's own registers.
        roles: RegistersByRole,
        /// The platforms.
        platforms: BTreeSet<Platform>,
    },
}

impl BootRegisters {
    /// The part that depends on the disk image.
    pub fn image(&self) -> ImageRegisters {
        ImageRegisters { rtmr1: self.rtmr1, rtmr2: self.rtmr2 }
    }
}

impl Measurements {
    /// An image on `platforms`, in the form that version 1 can read if there is one.
    pub fn of(roles: RegistersByRole, platforms: BTreeSet<Platform>) -> Self {
        let exact = platforms.iter().map(|platform| match *platform {
            Platform::Exact { mrtd, rtmr0 } => Some((mrtd, rtmr0)),
            Platform::Google { .. } => None,
        });
        let Some(exact) = exact.collect::<Option<Vec<_>>>().filter(|all| !all.is_empty()) else {
            return Self::Platforms { roles, platforms };
        };
        let mut boots = BTreeMap::<_, Vec<_>>::new();
        for (role, images) in roles {
            for &(mrtd, rtmr0) in &exact {
                let boot =
                    |&ImageRegisters { rtmr1, rtmr2 }| BootRegisters { mrtd, rtmr0, rtmr1, rtmr2 };
                boots.entry(role).or_default().extend(images.iter().map(boot));
            }
        }
        Self::Registers(boots)
    }

    /// The image's own registers, unless it is emulated or an app on dstack.
    pub fn roles(&self) -> Option<RegistersByRole> {
        let distinct = |boots: &[BootRegisters]| {
            let mut seen = std::collections::HashSet::new();
            boots.iter().map(BootRegisters::image).filter(|it| seen.insert(*it)).collect()
        };
        match self {
            Self::Registers(roles) => {
                Some(roles.iter().map(|(role, boots)| (*role, distinct(boots))).collect())
            }
            Self::Platforms { roles, .. } => Some(roles.clone()),
            Self::Emulated | Self::Dstack { .. } => None,
        }
    }

    /// The platforms on which such an image is accepted.
    pub fn platforms(&self) -> BTreeSet<Platform> {
        let exact = |&BootRegisters { mrtd, rtmr0, .. }| Platform::Exact { mrtd, rtmr0 };
        match self {
            Self::Registers(roles) => roles.values().flatten().map(exact).collect(),
            Self::Platforms { platforms, .. } => platforms.clone(),
            Self::Emulated | Self::Dstack { .. } => BTreeSet::new(),
        }
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exact { mrtd, rtmr0 } => write!(f, "{mrtd}:{rtmr0}"),
            Self::Google { mrtd, svn, inputs } => write!(f, "google:{mrtd}:{svn}:{inputs}"),
        }
    }
}

impl FromStr for Platform {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || match Vec::from_iter(text.trim().split(':'))[..] {
            [mrtd, rtmr0] => {
                Some(Self::Exact { mrtd: mrtd.parse().ok()?, rtmr0: rtmr0.parse().ok()? })
            }
            ["google", mrtd, svn, inputs] => Some(Self::Google {
                mrtd: mrtd.parse().ok()?,
                svn: svn.parse().ok()?,
                inputs: inputs.parse().ok()?,
            }),
            _ => None,
        };
        parse().ok_or("give MRTD:RTMR0 or google:MRTD:SVN:INPUTS, as `umbra image probe` prints it")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_images_registers_and_platforms_are_recovered_from_either_form() {
        let [a, b, c] = [1, 2, 3].map(|byte| Register48([byte; 48]));
        let images =
            vec![ImageRegisters { rtmr1: a, rtmr2: c }, ImageRegisters { rtmr1: a, rtmr2: b }];
        let roles = RegistersByRole::from([(CvmRole::Dev, images)]);
        let exact = [a, b].map(|rtmr0| Platform::Exact { mrtd: c, rtmr0 });
        let google = Platform::Google { mrtd: a, svn: 2, inputs: b };
        for (platforms, is_version_1) in
            [(&exact[..], true), (&[exact[0], google], false), (&[], false)]
        {
            let platforms = BTreeSet::from_iter(platforms.iter().copied());
            let measurements = Measurements::of(roles.clone(), platforms.clone());
            assert_eq!(matches!(measurements, Measurements::Registers(_)), is_version_1);
            assert_eq!(measurements.roles().as_ref(), Some(&roles));
            assert_eq!(measurements.platforms(), platforms);
            assert!(platforms.iter().all(|it| it.to_string().parse() == Ok(*it)));
        }
    }
}
