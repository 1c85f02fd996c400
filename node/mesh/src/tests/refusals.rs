//! Which refusals reach the audit log.

use umbra_store::{LogFilter, Query};

use super::*;
use crate::network::{Channel, Handshaker, Side};

/// Runs a handshake that must fail, and returns how many refusals the dialer and the listener log.
async fn logged_refusals(dialer: &TestPeer, listener: &TestPeer) -> [usize; 2] {
    let run = async |own: &TestPeer, other: &TestPeer, side, mut io| {
        let TestPeer { key, credential, replica, .. } = own;
        let folder = TempDir::new().unwrap();
        let log =
            AuditLog::open(folder.path(), replica.id(), key.clone(), replica.clock()).unwrap();
        let local = key.public();
        let channel = Channel { side, exporter: [0; 32], local, remote: other.key.public() };
        let handshaker =
            Handshaker::new(local, credential.clone(), replica.clone(), Some(log.clone()));
        assert!(handshaker.attest(&mut io, channel, || {}).await.unwrap_err().is_refusal());
        log.flush().unwrap();
        let action = Some("peer.refuse".into());
        let wanted = LogFilter::Events { actor: None, action, member: None };
        let query = Query { wanted, since: 0, limit: 10, ended: false, after: None };
        log.query(&query).unwrap().rows.len()
    };
    let (near, far) = tokio::io::duplex(1 << 20);
    tokio::join!(
        run(dialer, listener, Side::Dialer, near),
        run(listener, dialer, Side::Listener, far)
    )
    .into()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dev_node_logs_a_forged_enrolment_but_not_a_node_whose_launch_it_has_yet_to_hear_of() {
    let team = TestTeam::emulated();
    let (_, earlier) = team.records.split_last().unwrap();
    let behind = team.node(0, team.machine(0), earlier, |_| {});
    let newer = team.node(1, team.machine(1), &team.records[..1], |_| {});
    assert_eq!(logged_refusals(&behind, &newer).await, [0, 0]);
    assert_eq!(logged_refusals(&behind, &team.newcomer(team.machine(1))).await, [0, 0]);
    assert_eq!(logged_refusals(&team.newcomer(team.machine(1)), &behind).await, [0, 0]);

    let own_consent = consent(&key(2), &team.id, &key(2).public());
    let forged = team.node(1, team.machine(1), &[], |enrol| enrol.proof = own_consent);
    assert_eq!(logged_refusals(&team.established(), &forged).await, [1, 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_gateway_logs_a_node_whose_launch_it_has_not_heard_of() {
    let mut team = TestTeam::emulated();
    team.records.pop();
    team.cvms[0] = team.launch("gateway", CvmRole::Gateway);
    let machine = team.boot(0, CvmRole::Gateway, "umbra", None);
    let add_sealing = |enrol: &mut Enrol| enrol.sealing = Some(SealingKey([1; 32]));
    let gateway = team.node(0, machine, &team.records, add_sealing);
    let Credential::Node { enrolment, .. } = &gateway.credential else { unreachable!() };
    gateway.replica.ingest(vec![enrolment.clone()]).unwrap();
    assert_eq!(logged_refusals(&team.newcomer(team.machine(1)), &gateway).await, [0, 1]);
}
