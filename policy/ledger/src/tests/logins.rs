//! Single sign-on, as replicas judge it.

use data_encoding::BASE64URL_NOPAD;
use ed25519_dalek::Signer;
use rand::SeedableRng;
use serde_json::{Value as Json, json};

use super::*;

const URL: &str = "https://id.example.test";
const ISSUED: Time = 1_800_000_000_000;
const MONTH: Time = 30 * 86_400_000;

fn signer(number: u8) -> ed25519_dalek::SigningKey {
    ed25519_dalek::SigningKey::from_bytes(&[100 + number; 32])
}

fn jwk(number: u8) -> String {
    let x = BASE64URL_NOPAD.encode(signer(number).verifying_key().as_bytes());
    json!({"kty": "OKP", "crv": "Ed25519", "x": x}).to_string()
}

fn issuer(keys: &[u8]) -> SignOnSetting {
    let keys = keys.iter().copied().map(jwk).collect();
    SignOnSetting::Issuer(Some(Issuer { url: URL.into(), keys }))
}

fn allowed(list: &[&str]) -> SignOnSetting {
    SignOnSetting::Allowed(list.iter().map(named).collect())
}

fn laptop(number: usize) -> SigningKey {
    key(20, number)
}

impl History {
    fn with_sign_on() -> Self {
        let mut history = Self::new(1);
        let client = SignOnSetting::Client("umbra".into());
        for setting in [issuer(&[0]), client, allowed(&["@example.test"])] {
            history.set(setting);
        }
        history
    }

    fn set(&mut self, setting: SignOnSetting) -> Hash {
        self.sign(&key(0, 0), SetSignOn { setting })
    }

    /// Bob's login on `device`, signed by the issuer's key `number`, with `changes` to its claims.
    fn login(&self, device: &SigningKey, number: u8, changes: Json) -> Login {
        let salt = Hash([1; 32]);
        let mut claims = json!({
            "iss": URL, "sub": "7", "aud": "umbra", "iat": ISSUED / 1000, "exp": ISSUED / 1000 + 3600,
            "email": "Bob@example.test", "email_verified": true, "alg": "EdDSA",
            "nonce": IdToken::nonce(&self.id(), &device.public(), &salt),
        });
        claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let parts = [json!({"alg": claims["alg"]}), claims];
        let signed = parts.map(|it| BASE64URL_NOPAD.encode(it.to_string().as_bytes())).join(".");
        let signature = BASE64URL_NOPAD.encode(&signer(number).sign(signed.as_bytes()).to_bytes());
        let token = IdToken { text: format!("{signed}.{signature}"), salt };
        Login { token, key: jwk(number), device: named("laptop") }
    }

    fn log_in(&mut self, parents: Vec<Hash>, device: usize, changes: Json) -> Hash {
        self.sign_at(parents, &laptop(device), self.login(&laptop(device), 0, changes))
    }

    /// The member who owns laptop `device`. Asserts that the order of arrival makes no difference.
    fn holder(&self, device: usize) -> Option<Member> {
        let team = self.team();
        for seed in 0..4 {
            assert_eq!(self.team_in_any_order(&mut StdRng::seed_from_u64(seed)), team);
        }
        team.member_with(&laptop(device).public()).cloned()
    }
}

#[test]
fn a_token_counts_only_for_the_charters_issuer_client_and_accounts() {
    let mut start = History::with_sign_on();
    start.set(allowed(&["@example.test", "eve@partner.test", "group:eng"]));
    for (changes, refusal) in [
        (json!({}), None),
        (json!({"email": "EVE@partner.test", "email_verified": "true"}), None),
        (json!({"email_verified": null, "xms_edov": true}), None),
        (json!({"email": null, "groups": ["ops", "eng"]}), None),
        (json!({"aud": ["umbra", "other"], "azp": "umbra"}), None),
        (json!({"aud": ["umbra", "other"]}), Some(LoginError::OtherClient)),
        (json!({"aud": "other"}), Some(LoginError::OtherClient)),
        (json!({"azp": "other"}), Some(LoginError::OtherClient)),
        (json!({"iss": "https://other.test"}), Some(LoginError::OtherClient)),
        (json!({"email_verified": false, "groups": []}), Some(LoginError::Unverified)),
        (
            json!({"email_verified": null}),
            Some(LoginError::MissingClaims(vec![
                "`email_verified` (at Entra, `xms_edov`)",
                "`groups`",
            ])),
        ),
        (json!({"email": null, "groups": []}), Some(LoginError::MissingClaims(vec!["`email`"]))),
        (json!({"email": "bob@notexample.test", "groups": []}), Some(LoginError::NotAllowed)),
        (
            json!({"email": "bob@evil.test@example.test", "groups": []}),
            Some(LoginError::NotAllowed),
        ),
        (json!({"email": "bob@partner.test", "groups": ["engine"]}), Some(LoginError::NotAllowed)),
    ] {
        let mut history = start.clone();
        let device = laptop(0);
        let team = history.team();
        let token = history.login(&device, 0, changes.clone()).token;
        let judged = team.sign_on.judge(&token, &team.id, &device.public(), ISSUED);
        assert_eq!(judged.err(), refusal, "{changes}");
        history.log_in(history.heads(), 0, changes);
        let mut ledger = Ledger::new(history.id());
        assert_eq!(ledger.extend(history.records).is_ok(), refusal.is_none());
        let role = ledger.team().unwrap().member_with(&device.public()).and_then(|it| it.role);
        assert_eq!(role, refusal.is_none().then_some(Role::Developer));
    }
}

#[test]
fn a_google_or_entra_token_without_its_own_claim_for_a_verified_domain_is_told_which_it_lacks() {
    let entra = "https://login.microsoftonline.com/9122040d-6c67-4c5b-b112-36a304b66dad/v2.0";
    for (url, claims, name, value) in [
        ("https://accounts.google.com", json!({"azp": "umbra"}), "hd", json!("example.test")),
        (entra, json!({"email_verified": null, "ver": "2.0"}), "xms_edov", json!(true)),
    ] {
        let mut history = History::with_sign_on();
        history.set(SignOnSetting::Issuer(Some(Issuer { url: url.into(), keys: [jwk(0)].into() })));
        let judge = |mut claims: Json| {
            claims["iss"] = url.into();
            let token = history.login(&laptop(0), 0, claims).token;
            history.team().sign_on.judge(&token, &history.id(), &laptop(0).public(), ISSUED).err()
        };
        let refusal = judge(claims.clone()).unwrap().to_string();
        assert!(refusal.contains(&format!("`{name}`")), "{refusal}");
        let mut complete = claims;
        complete[name] = value;
        assert_eq!(judge(complete), None);
    }
}

#[test]
fn a_token_that_is_forged_or_anothers_does_not_get_into_a_ledger() {
    let history = History::with_sign_on();
    let device = laptop(0);
    let login = |number, changes| history.login(&device, number, changes);
    for (login, refusal) in [
        (login(0, json!({})), None),
        (history.login(&laptop(1), 0, json!({})), Some(LoginError::OtherDevice)),
        (login(1, json!({})), Some(LoginError::UnknownKey)),
        (Login { key: jwk(0), ..login(1, json!({})) }, Some(LoginError::UnknownKey)),
        (login(0, json!({"alg": "none"})), Some(LoginError::Malformed)),
        (login(0, json!({"alg": "HS256"})), Some(LoginError::Malformed)),
        (login(0, json!({"pad": "x".repeat(47 << 10)})), None),
        (login(0, json!({"pad": "x".repeat(150 << 10)})), Some(LoginError::Malformed)),
    ] {
        let team = history.team();
        let mut history = history.clone();
        let judge = |now| team.sign_on.judge(&login.token, &team.id, &device.public(), now).err();
        assert_eq!(judge(ISSUED), refusal);
        assert!([ISSUED - MONTH, ISSUED + MONTH].into_iter().all(|now| judge(now).is_some()));
        history.sign(&device, login);
        let taken = Ledger::new(history.id()).extend(history.records.clone());
        assert_eq!(taken.err(), refusal.map(|_| LedgerError::Stranger));
    }
}

#[test]
fn a_login_outlives_the_issuers_key_and_a_new_one_by_that_key_fails_even_if_backdated() {
    let mut history = History::with_sign_on();
    history.log_in(history.heads(), 0, json!({}));
    let before = history.heads();
    history.set(issuer(&[1]));
    history.sign(&laptop(1), history.login(&laptop(1), 1, json!({})));
    history.log_in(history.heads(), 2, json!({}));
    history.log_in(before, 3, json!({}));
    let bob = history.holder(0);
    assert_eq!(bob.as_ref().unwrap().name.as_str(), "bob");
    assert_eq!([1, 2, 3].map(|it| history.holder(it)), [bob, None, None]);
}

#[test]
fn a_concurrent_setting_voids_a_login_only_if_it_would_not_pass_under_it() {
    for (setting, stands) in [
        (issuer(&[0, 1]), true),
        (allowed(&["@example.test", "group:eng"]), true),
        (allowed(&["group:eng"]), false),
        (SignOnSetting::Client("other".into()), false),
        (SignOnSetting::Issuer(None), false),
    ] {
        let mut history = History::with_sign_on();
        let before = history.heads();
        history.set(setting);
        history.log_in(before, 0, json!({}));
        assert_eq!(history.holder(0).is_some(), stands);
    }
}

#[test]
fn a_setting_needs_the_threshold() {
    let mut history = History::with_sign_on();
    history.sign(&key(0, 0), SetThreshold { threshold: 2 });
    let proposal = history.set(allowed(&["*"]));
    let stranger = json!({"email": "eve@elsewhere.test"});
    history.log_in(history.heads(), 0, stranger.clone());
    history.sign(&key(1, 0), Approve { proposal });
    history.log_in(history.heads(), 1, stranger);
    assert!(history.holder(0).is_none() && history.holder(1).is_some());
}

#[test]
fn an_account_is_one_member_who_takes_nobodys_name_and_once_removed_stays_out() {
    let mut history = History::with_sign_on();
    let before = history.heads();
    history.log_in(before.clone(), 0, json!({"email": "p1@example.test"}));
    history.log_in(before.clone(), 1, json!({"email": "p2@example.test"}));
    let member = history.holder(0).unwrap();
    assert_eq!(history.holder(1).as_ref(), Some(&member));
    assert!(member.name.as_str().ends_with(&member.id.short()));

    history.sign(&key(0, 0), RemoveMember { member: member.id });
    history.log_in(history.heads(), 2, json!({}));
    history.log_in(before, 3, json!({}));
    history.log_in(history.heads(), 4, json!({"sub": "8"}));
    let is_member = [0, 1, 2, 3, 4].map(|it| history.holder(it).is_some());
    assert_eq!(is_member, [false, false, false, false, true]);
}

#[test]
fn a_removed_device_cannot_come_back_by_its_token() {
    let mut history = History::with_sign_on();
    let before = history.heads();
    let device = history.log_in(before.clone(), 0, json!({}));
    history.log_in(history.heads(), 1, json!({}));
    history.sign(&laptop(1), RemoveDevice { device });
    history.log_in(history.heads(), 0, json!({}));
    history.log_in(before, 0, json!({}));
    assert!(history.holder(0).is_none() && history.holder(1).is_some());
}

#[test]
fn a_members_sandboxes_close_when_their_login_expires_and_no_invite_gets_round_that() {
    let mut history = History::with_sign_on();
    history.log_in(history.heads(), 0, json!({}));
    let cvm = CvmId::of(history.sign(&laptop(0), local(CvmRole::Dev)));
    history.admit(&laptop(0), device_invite(), &laptop(1));
    assert_eq!(history.holder(1), None);
    let closed = |history: &History, now| history.team().policy_for(&cvm, now).err();
    assert_eq!(closed(&history, ISSUED + MONTH - 1), None);
    assert_eq!(closed(&history, ISSUED + MONTH), Some(PolicyError::LoginExpired));

    history.log_in(history.heads(), 0, json!({"iat": (ISSUED + MONTH) / 1000}));
    assert_eq!(closed(&history, ISSUED + MONTH), None);
    assert_eq!(history.team().devices.iter().filter(|it| it.login.is_some()).count(), 1);
    history.set(SignOnSetting::Lifetime(60));
    history.set(SignOnSetting::Lifetime(MONTH));
    assert!(closed(&history, ISSUED + MONTH + 60_000).is_some());
}

#[test]
fn nobody_gets_a_name_that_two_accounts_want_however_early_one_claims_it() {
    let mut history = History::with_sign_on();
    let early = history.heads();
    history.set(SignOnSetting::Lifetime(60));
    history.log_in(history.heads(), 0, json!({}));
    assert_eq!(history.holder(0).unwrap().name.as_str(), "bob");
    history.log_in(early, 1, json!({"sub": "8", "email": "bob+x@example.test"}));
    assert!([0, 1].iter().all(|it| history.holder(*it).unwrap().name.as_str().starts_with("bob-")));
}

#[test]
fn at_google_a_domain_means_its_workspace() {
    let mut history = History::with_sign_on();
    let url = "https://accounts.google.com";
    history.set(SignOnSetting::Issuer(Some(Issuer { url: url.into(), keys: [jwk(0)].into() })));
    let team = history.team();
    let device = laptop(0);
    let passes = [Some("example.test"), None].map(|hd| {
        let token = history.login(&device, 0, json!({"iss": url, "hd": hd})).token;
        team.sign_on.judge(&token, &team.id, &device.public(), ISSUED).is_ok()
    });
    assert_eq!(passes, [true, false]);
}
