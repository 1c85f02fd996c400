//! The file in which a release says what its image's quotes show.

use serde::Deserialize;
use umbra_ledger::Measurements;
use umbra_ledger::act::TrustImage;
use umbra_rules::Name;

use crate::BOOT_MARK;

const VERSION: u32 = 1;

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

#[derive(Deserialize)]
struct File {
    image: Name,
    measurements: Measurements,
}

/// Reads a measurements file, as the record that would trust it. One that no machine could ever
/// match is refused here, where the reason can still be told.
pub fn read_measurements(json: &str) -> Result<TrustImage, String> {
    let Versioned { version } = serde_json::from_str(json).map_err(|why| why.to_string())?;
    if version != VERSION {
        return Err(format!("it is of version {version}; upgrade umbra to read it"));
    }
    let File { image, measurements } = serde_json::from_str(json).map_err(|why| why.to_string())?;
    match &measurements {
        Measurements::Registers(roles) if roles.values().any(|boots| !boots.is_empty()) => {}
        Measurements::Dstack { compose, .. }
            if compose.values().any(|it| !it.contains(BOOT_MARK)) =>
        {
            return Err(format!("a compose file does not set UMBRA_BOOT to {BOOT_MARK}"));
        }
        Measurements::Dstack { os, compose, .. } if !os.is_empty() && !compose.is_empty() => {}
        _ => return Err("it has the registers of no role".into()),
    }
    Ok(TrustImage { image, measurements })
}
