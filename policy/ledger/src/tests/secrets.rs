//! Which gateways may be given a secret, and who can get one out of escrow.

use umbra_rules::SecretValue;

use super::*;

const SETTER: usize = 1;

fn value() -> SecretValue {
    SecretValue::new("hunter2".into()).unwrap()
}

fn add_host(history: &mut History, name: &str) -> Placement {
    let sealing = OpeningKey::from_seed(&[5; 32]).public();
    let host =
        AddHost { name: named(name), address: String::new(), key: key(40, 0).public(), sealing };
    let host = history.sign(&key(0, 0), host);
    history.team().hosts[&host].place(&history.id(), &ticket()).unwrap()
}

/// A team with a gateway on a host, to which a secret is sealed.
pub(super) fn with_a_secret() -> (History, Placement, CvmId) {
    let mut history = History::new(1);
    let measurements = Measurements::Emulated;
    history.sign(&key(0, 0), TrustImage { image: named("umbra"), measurements });
    let host = add_host(&mut history, "build");
    let launch = Launch { placement: Some(host.clone()), ..local(CvmRole::Gateway) };
    let cvm = history.boot(0, launch, &key(30, 0));
    let team = history.team();
    let gateway = &team.cvms[&cvm];
    let binding = Binding { profile: None, ..super::formats::binding() };
    let seal = gateway.node().unwrap().seal(&team.id, &history.member(SETTER), &binding, &value());
    let images = team.accepted_with(gateway).into_iter().collect();
    history.sign(&key(SETTER, 0), SetSecret { binding, seals: vec![seal.unwrap()], images });
    (history, host, cvm)
}

#[test]
fn an_emulated_gateway_gets_a_secret_only_in_a_place_that_its_setter_accepts() {
    let (mut history, host, _) = with_a_secret();
    let later = add_host(&mut history, "later");
    let on = |host| Launch { placement: Some(host), ..local(CvmRole::Gateway) };
    let team = history.id();
    let held_by = |person| Launch {
        provider: named("manual"),
        disk_keys: vec![DiskKey::generate().seal_for(&team, key(person, 0).public()).unwrap()],
        ..local(CvmRole::Gateway)
    };
    let launches = [
        (0, on(host), true),
        (SETTER, local(CvmRole::Gateway), true),
        (0, local(CvmRole::Gateway), false),
        (0, on(later), false),
        (SETTER, held_by(SETTER), true),
        (SETTER, held_by(0), false),
    ];
    for (number, (person, launch, is_accepted)) in launches.into_iter().enumerate() {
        let cvm = history.boot(person, launch, &key(31 + number, 0));
        let may_hold = |history: &History| {
            let team = history.team();
            team.may_hold(&team.cvms[&cvm], &team.secrets[0])
        };
        let team = history.team();
        let place =
            Accept { images: [team.place_of(&team.cvms[&cvm]).unwrap().fingerprint()].into() };
        history.sign(&key(0, 0), place.clone());
        assert_eq!(may_hold(&history), is_accepted, "{number}");
        history.sign(&key(SETTER, 0), place);
        assert!(may_hold(&history), "{number}");
    }
}

#[test]
fn an_escrow_opens_only_at_the_gateway_to_which_a_setters_device_released_it() {
    let (history, _, cvm) = with_a_secret();
    let team = history.team();
    let secret = &team.secrets[0];
    let escrow = Escrow::new(&team, team.cvms[&cvm].node().unwrap(), secret, &value()).unwrap();
    let [rebooted, other] = [1, 2].map(|seed| OpeningKey::from_seed(&[seed; 32]));
    let device = key(SETTER, 1);
    let sealed = escrow.key_for(&device.public()).unwrap();
    assert!(escrow.key_for(&key(0, 0).public()).is_none());
    assert!(sealed.release(&key(0, 0), &other.public()).is_none());
    assert!(sealed.release(&key(30, 0), &other.public()).is_none());
    assert_eq!(escrow.open(&team, secret, sealed, &OpeningKey::of_signer(&device)), None);

    let released = sealed.release(&device, &rebooted.public()).unwrap();
    assert_eq!(escrow.open(&team, secret, &released, &other), None);
    assert_eq!(escrow.open(&team, secret, &released, &rebooted), Some(value()));
}
