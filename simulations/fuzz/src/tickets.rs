//! Tickets and team links, as any text and as any bytes under a good checksum; and ID tokens.

use data_encoding::{BASE32_NOPAD, BASE64URL_NOPAD};
use umbra_ledger::act::{Attestation, CvmRole};
use umbra_ledger::{
    Accounts, Domain, Hash, IdToken, Issuer, LoginError, PublicKey, Purpose, SignOn, TeamLink,
    Ticket,
};

use crate::samples::{CVM, HASH, TEAM, key, parsed};

const PREFIX: &str = "umbra1";
const CHECKSUM: usize = 5;
const ISSUER_KEY: &str =
    r#"{"kty": "OKP", "crv": "Ed25519", "x": "WGZmZmZmZmZmZmZmZmZmZmZmZmZmZmZmZmZmZmZmZmY"}"#;
const CLAIMS: &str = r#"{"iss": "https://a.test", "sub": "1", "aud": ["umbra", "other"], "azp": "umbra",
    "nonce": "", "iat": 1, "exp": 2, "email": "ada+x@a.test", "email_verified": true, "xms_edov": "true",
    "hd": "a.test", "groups": ["staff"], "preferred_username": "Ada L"}"#;

/// A valid ticket survives being encoded again, and being line-wrapped as in an email.
pub fn check(input: &[u8]) -> bool {
    ticket(input) | login(input)
}

/// No fuzzed text verifies as a token, and claims are accepted only with the charter's issuer and
/// client.
fn login(input: &[u8]) -> bool {
    let issuer = Issuer { url: "https://a.test".into(), keys: [ISSUER_KEY.into()].into() };
    let allowed = [Accounts::Domain("a.test".into()), Accounts::Group("staff".into())].into();
    let sign_on =
        SignOn { issuer: Some(issuer), client: Some("umbra".into()), allowed, lifetime: 1 };
    let token = IdToken { text: String::from_utf8_lossy(input).into(), salt: HASH };
    let refusal = sign_on.judge(&token, &TEAM, &PublicKey(HASH.0), 0).unwrap_err();
    let is_in = umbra_ledger::fuzz::claims(&sign_on, ISSUER_KEY, input).is_some();
    if is_in && let Ok(claims) = serde_json::from_slice::<serde_json::Value>(input) {
        assert!(claims.is_array() || claims["iss"] == "https://a.test");
        assert!(claims.to_string().contains("umbra"));
    }
    is_in || matches!(refusal, LoginError::UnknownKey)
}

fn ticket(input: &[u8]) -> bool {
    let summed = [input, &Hash::of(Domain::Ticket, input).0[..CHECKSUM]].concat();
    let texts = [
        String::from_utf8_lossy(input).into(),
        format!("{PREFIX}{}", BASE32_NOPAD.encode(&summed)),
    ];
    if let Ok(link) = texts[1].replacen(PREFIX, "umbrateam1", 1).parse::<TeamLink>() {
        assert_eq!(parsed::<TeamLink>(&link.to_string()).team, link.team);
        return true;
    }
    let Some(ticket) = texts.iter().find_map(|text| text.parse::<Ticket>().ok()) else {
        return false;
    };
    let text = ticket.encode();
    let lines: Vec<_> = text.as_bytes().chunks(input.len()).map(String::from_utf8_lossy).collect();
    let mailed = format!("# yours\n> {}\n", lines.join("\r\n> ").to_uppercase());
    for text in [&*text, &mailed] {
        let Ticket { team, purpose, key, peers, side } = parsed(text);
        assert_eq!(
            (team, purpose, key.seed()),
            (ticket.team, ticket.purpose.clone(), ticket.key.seed())
        );
        assert_eq!((&peers, &side), (&ticket.peers, &ticket.side));
    }
    assert!(text[..text.len() - 1].parse::<Ticket>().is_err(), "a ticket that is cut short reads");
    true
}

/// A ticket for each purpose, as text and as bytes.
pub fn seeds() -> Vec<Vec<u8>> {
    let boot = Purpose::Boot {
        cvm: CVM,
        role: CvmRole::Dev,
        image: parsed("image"),
        attestation: Attestation::Tdx,
        pccs: Some("https://a.test".into()),
        pccs_ca: None,
    };
    let address = "/ip4/127.0.0.1/tcp/1".to_owned();
    let host = Purpose::Host { id: HASH, address: address.clone() };
    let both = |purpose| {
        let peers = vec![address.clone()];
        let text = Ticket { team: TEAM, purpose, key: key(0), peers, side: vec![HASH] }.encode();
        let bytes = BASE32_NOPAD.decode(text[PREFIX.len()..].to_uppercase().as_bytes()).unwrap();
        [text.as_bytes().to_vec(), bytes[..bytes.len() - CHECKSUM].to_vec()]
    };
    let purposes = [Purpose::Join(HASH), boot, host, Purpose::Bot, Purpose::Recovery];
    let issuer = "https://a.test".into();
    let client = "umbra".into();
    let peers = vec![address.clone()];
    let link = TeamLink { team: TEAM, issuer, client, groups: true, peers, side: vec![HASH] };
    let token = [r#"{"alg": "EdDSA"}"#, CLAIMS, &"s".repeat(64)];
    let token = token.map(|part| BASE64URL_NOPAD.encode(part.as_bytes())).join(".");
    let others = [umbra_ledger::cbor::encode(&link), token.into(), CLAIMS.into()];
    purposes.into_iter().flat_map(both).chain(others).collect()
}
