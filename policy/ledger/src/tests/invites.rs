//! Invites that have expired or been revoked.

use super::*;

const EXPIRY: Time = 1000;

fn invite(history: &mut History, role: Role) -> Hash {
    history.sign(&key(0, 0), Invite { expires: EXPIRY, ..member_invite("guest", role) })
}

fn guest() -> SigningKey {
    key(7, 0)
}

fn has_joined(history: &History) -> bool {
    history.team().member_with(&guest().public()).is_some()
}

#[test]
fn a_join_counts_only_once_a_gateway_has_witnessed_it_before_the_invite_expired() {
    let mut history = History::new(1);
    history.sign(&key(0, 0), history.key_act(0, &key(20, 0), false));
    let [gateway, dev, proposed] = [30, 31, 32].map(|seed| key(seed, 0));
    let launch = history.boot(0, local(CvmRole::Gateway), &gateway);
    let dev_launch = history.boot(0, local(CvmRole::Dev), &dev);
    let proposal = history.boot(4, local(CvmRole::Gateway), &proposed);
    let invite = invite(&mut history, Role::Admin);
    let join = history.sign(&guest(), history.join(invite, &guest()));
    let edit = history.sign(&guest(), history.edit(0, Value::Allow));
    for (node, sponsor) in
        [(&dev, dev_launch), (&dev, launch), (&proposed, proposal), (&guest(), launch)]
    {
        history.sign(node, Witness { join, sponsor: sponsor.record() });
        assert!(
            !has_joined(&history) && history.ledger().pending_witness(&node.public(), 0).is_none()
        );
    }

    let mut ledger = history.ledger();
    assert_eq!(ledger.pending_witness(&gateway.public(), EXPIRY + 1), None);
    history.sign(&gateway, ledger.pending_witness(&gateway.public(), EXPIRY).unwrap());
    ledger.extend(history.records.last().cloned()).unwrap();
    assert!(has_joined(&history) && ledger.status(&edit) == RecordStatus::Passed);
    assert_eq!(ledger.pending_witness(&gateway.public(), EXPIRY), None);
}

#[test]
fn a_revoked_invite_admits_nobody_even_if_the_join_is_concurrent() {
    for role in [Role::Developer, Role::Admin] {
        let mut history = History::new(1);
        let invite = invite(&mut history, role);
        let mut by_developer = history.clone();
        by_developer.sign(&key(4, 0), RevokeInvite { invite });
        by_developer.sign(&guest(), history.join(invite, &guest()));
        assert!(has_joined(&by_developer));

        let revocation = history.sign(&key(1, 0), RevokeInvite { invite });
        assert_eq!(history.team().invitations[&invite].state, InviteState::Revoked);
        for parent in [revocation, invite] {
            history.sign_at(vec![parent], &guest(), history.join(invite, &guest()));
            assert!(!has_joined(&history));
        }
    }
}

#[test]
fn a_backdated_revocation_removes_no_admin_under_a_threshold_or_for_a_former_admin() {
    let changes: [fn(&History) -> Act; 2] =
        [|_| SetThreshold { threshold: 2 }.into(), |it| it.removal(1).into()];
    for change in changes {
        let mut history = History::new(1);
        let invite = invite(&mut history, Role::Admin);
        history.sign(&guest(), history.join(invite, &guest()));
        history.sign(&key(0, 0), change(&history));
        history.sign_at(vec![invite], &key(1, 0), RevokeInvite { invite });
        assert!(has_joined(&history));
    }
}
