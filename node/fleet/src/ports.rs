//! Which port of this machine a CVM listens on.

use std::net::TcpListener;
use std::path::Path;

use umbra_mesh::Address;
use umbra_store::files;

use crate::FleetError;

/// How many ports from the first one CVMs may take.
const PORTS: u16 = 1000;
const PORT: &str = "port";

/// The port that the CVM in `home` has last had.
pub(crate) fn noted(home: &Path) -> Option<u16> {
    crate::noted(home, PORT)
}

/// For a CVM that is about to start: the port that it has had, or the lowest from `first` that is
/// free and no neighbour's.
pub(crate) fn claim(home: &Path, first: &Address) -> Result<u16, FleetError> {
    files::create_folder(home)?;
    let _alone = files::lock(&home.with_file_name("ports.lock"))?;
    let homes = home.with_file_name("").read_dir().into_iter().flatten().flatten();
    let taken: Vec<u16> = homes.filter_map(|other| noted(&other.path())).collect();
    let others =
        (first.port..=first.port.saturating_add(PORTS - 1)).filter(|port| !taken.contains(port));
    let is_free = |port: &u16| TcpListener::bind((first.interface, *port)).is_ok();
    let port = noted(home).into_iter().chain(others).find(is_free).ok_or(FleetError::NoPort)?;
    files::write(&home.join(PORT), port.to_string().as_bytes())?;
    Ok(port)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_has_a_thousand_ports_for_its_cvms() {
        let homes = tempfile::tempdir().unwrap();
        let first = "/ip4/127.0.0.77/tcp/21000".parse().unwrap();
        let home = |name: u16| homes.path().join(name.to_string());
        for port in 21_000..21_999 {
            std::fs::create_dir(home(port)).unwrap();
            std::fs::write(home(port).join(PORT), port.to_string()).unwrap();
        }
        assert_eq!(claim(&home(0), &first).unwrap(), 21_999);
        assert!(matches!(claim(&home(1), &first), Err(FleetError::NoPort)));
    }
}
