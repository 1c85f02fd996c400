//! Assigning this machine's ports to its CVMs.

use std::net::TcpListener;
use std::path::Path;

use umbra_mesh::Address;
use umbra_store::files;

use crate::FleetError;

/// How many consecutive ports the CVMs may use.
const PORTS: u16 = 1000;
const PORT: &str = "port";

/// The port that was last assigned to the CVM in `home`.
pub(crate) fn assigned(home: &Path) -> Option<u16> {
    crate::home::read_value(home, PORT)
}

/// Assigns a port to a CVM that is about to start. The CVM keeps its previous port if that is free.
/// Otherwise it gets the lowest free port from `first` that no other CVM has been assigned.
pub(crate) fn claim(home: &Path, first: &Address) -> Result<u16, FleetError> {
    files::create_folder(home)?;
    let _lock = files::lock(&home.with_file_name("ports.lock"))?;
    let homes = home.with_file_name("").read_dir().into_iter().flatten().flatten();
    let taken: Vec<u16> = homes.filter_map(|other| assigned(&other.path())).collect();
    let others =
        (first.port..=first.port.saturating_add(PORTS - 1)).filter(|port| !taken.contains(port));
    let is_free = |port: &u16| TcpListener::bind((first.interface, *port)).is_ok();
    let port = assigned(home).into_iter().chain(others).find(is_free).ok_or(FleetError::NoPort)?;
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
