//! Linux's own interface: quotes through configfs-tsm, and RTMR3 through sysfs.

use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use umbra_ledger::{Evidence, Register48};

use super::{QuoteError, carries};
use crate::ReportData;
use crate::event_log::UNUSED;
use crate::firmware::fetch_endorsement;

const REPORTS: &str = "sys/kernel/config/tsm/report";
const RTMR3: &str = "sys/devices/virtual/misc/tdx_guest/measurements/rtmr3:sha384";
const CCEL: &str = "sys/firmware/acpi/tables/data/CCEL";
const PRODUCT: &str = "sys/class/dmi/id/product_name";
const ATTEMPTS: u32 = 3;
const RETRY_DELAY: Duration = Duration::from_millis(300);

#[derive(Debug)]
pub(super) struct Tsm {
    root: PathBuf,
    /// What comes with each quote.
    attached: OnceLock<Evidence>,
}

impl Tsm {
    pub(super) fn find(root: &Path) -> Option<Self> {
        root.join(REPORTS)
            .is_dir()
            .then(|| Self { root: root.to_owned(), attached: OnceLock::new() })
    }

    pub(super) async fn quote(&self, report_data: ReportData) -> Result<Evidence, QuoteError> {
        let reports = self.root.join(REPORTS);
        let mut attempt = 1;
        loop {
            // Each quote gets its own entry, so that no entry is shared or outlives its request.
            let entry =
                reports.join(format!("umbra-{:x}", u64::from_le_bytes(umbra_ledger::random())));
            let made = tokio::task::spawn_blocking(move || report(&entry, &report_data)).await;
            match made.map_err(io::Error::other).flatten() {
                Ok(quote) => {
                    return Ok(Evidence {
                        quote,
                        ..self.attached.get().cloned().unwrap_or_default()
                    });
                }
                // The driver is busy while the host still holds an earlier request.
                Err(error) if error.kind() == ErrorKind::ResourceBusy && attempt < ATTEMPTS => {}
                Err(error) => return Err(QuoteError::Platform(reports, explain(&error))),
            }
            attempt += 1;
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }

    /// Extends RTMR3 if it is unused. Returns whether the kernel supports extending it.
    pub(super) fn extend_if_unused(&self, digest: &Register48) -> Result<bool, QuoteError> {
        let path = self.root.join(RTMR3);
        let extended = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
            Ok(value) if value == UNUSED.0 => write(&path, &digest.0),
            read => read.map(drop),
        };
        extended.map(|()| true).map_err(|error| QuoteError::Platform(path, explain(&error)))
    }

    pub(super) fn can_extend(&self) -> bool {
        std::fs::read(self.root.join(RTMR3)).is_ok_and(|value| value == UNUSED.0)
    }

    /// At Google Cloud, has each later quote come with the firmware's log and its endorsement from
    /// `bucket`. Without an endorsement the node still passes, if the team knows this very firmware.
    pub(super) async fn attach_endorsement(&self, bucket: &str, mrtd: &Register48) {
        let product = std::fs::read_to_string(self.root.join(PRODUCT)).unwrap_or_default();
        if product.trim() != "Google Compute Engine" {
            return;
        }
        let mut firmware_log = self.firmware_log().unwrap_or_default();
        // Most of the log's area is unused, and all ones. No event of the firmware's ends in that byte.
        firmware_log
            .truncate(firmware_log.iter().rposition(|byte| *byte != 0xff).map_or(0, |at| at + 1));
        let endorsement = fetch_endorsement(bucket, mrtd).await.unwrap_or_else(|error| {
            tracing::warn!("cannot fetch Google's endorsement of the firmware: {error:#}");
            Vec::new()
        });
        self.attached.get_or_init(|| Evidence { firmware_log, endorsement, ..Evidence::default() });
    }

    pub(super) fn firmware_log(&self) -> Option<Vec<u8>> {
        std::fs::read(self.root.join(CCEL)).ok()
    }
}

fn report(entry: &Path, report_data: &ReportData) -> io::Result<Vec<u8>> {
    let text = |name| std::fs::read_to_string(entry.join(name)).map(|it| it.trim().to_owned());
    let generation = || text("generation")?.parse::<u64>().map_err(io::Error::other);
    let request = || {
        let provider = text("provider")?;
        if provider != "tdx_guest" {
            return Err(io::Error::other(format!("its reports are from {provider:?}, not TDX")));
        }
        let before = generation()?;
        write(&entry.join("inblob"), &report_data.0)?;
        let quote = std::fs::read(entry.join("outblob"))?;
        if generation()? != before.wrapping_add(1) {
            Err(io::Error::new(ErrorKind::ResourceBusy, "another process writes to our requests"))
        } else if !carries(&quote, report_data) {
            // Some kernels return an empty quote when the host has failed.
            Err(io::Error::other("the host gave no quote; check its quote generation service"))
        } else {
            Ok(quote)
        }
    };
    std::fs::create_dir(entry)?;
    let quote = request();
    std::fs::remove_dir(entry).and(quote)
}

/// Writes an attribute. The kernel needs a single write, without creating or truncating.
fn write(path: &Path, value: &[u8]) -> io::Result<()> {
    std::fs::OpenOptions::new().write(true).open(path)?.write_all(value)
}

fn explain(error: &io::Error) -> String {
    let advice = match (error.kind(), error.raw_os_error()) {
        (_, None) => "",
        (ErrorKind::PermissionDenied, _) => "; run this as root",
        (_, Some(libc::ENXIO)) => "; load the tdx_guest module",
        _ => "; check the host's quote generation service",
    };
    format!("{error}{advice}")
}
