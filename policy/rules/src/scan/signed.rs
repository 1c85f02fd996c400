//! Requests that are signed for AWS, which name their access key's id in the clear.

use std::sync::LazyLock;

use regex_automata::meta::Regex;

/// Where a request carries its signature.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Signed {
    /// In the query, as a presigned URL does.
    Url,
    /// In the value of `Authorization`.
    Header,
}

const KEY_ID: &str = "(A[KS]IA[A-Z0-9]{16})";

/// One way of signing. The first group of `credential` is the key's id.
struct Form {
    place: Signed,
    credential: Regex,
    signature: Regex,
}

static FORMS: LazyLock<[Form; 4]> = LazyLock::new(|| {
    let compile = |source: &str| Regex::new(source).expect("built-in patterns compile");
    let form = |place, credential: String, signature| Form {
        place,
        credential: compile(&credential),
        signature: compile(signature),
    };
    let scope = "/[0-9]{8}/[a-z0-9-]*/[a-z0-9-]+/aws4_request";
    let escaped_scope = scope.replace('/', "(?:/|%2[Ff])");
    let in_query = r"^[^?]*\?(?:.*&)?";
    [
        form(
            Signed::Url,
            format!("{in_query}X-Amz-Credential={KEY_ID}{escaped_scope}(?:&|$)"),
            "[?&]X-Amz-Signature=[0-9a-f]{64}(?:&|$)",
        ),
        form(
            Signed::Header,
            format!("^AWS4-HMAC-SHA256 Credential={KEY_ID}{scope},"),
            ", ?Signature=[0-9a-f]{64}$",
        ),
        // Signature Version 2, with which boto3 still presigns by default.
        form(
            Signed::Url,
            format!("{in_query}AWSAccessKeyId={KEY_ID}(?:&|$)"),
            "[?&]Signature=(?:[A-Za-z0-9+/]|%2[BFbf]){27}(?:=|%3[Dd])(?:&|$)",
        ),
        form(Signed::Header, format!("^AWS {KEY_ID}:"), ":[A-Za-z0-9+/]{27}=$"),
    ]
});

/// `text` without the id in its credential field, if it is signed. Any other id stays.
pub(super) fn without_key_id(place: Signed, text: &[u8]) -> Option<Vec<u8>> {
    let mut forms = FORMS.iter().filter(|form| form.place == place);
    forms.find_map(|Form { credential, signature, .. }| {
        let mut groups = credential.create_captures();
        credential.captures(text, &mut groups);
        let id = groups.get_group(1).filter(|_| signature.is_match(text))?;
        Some([&text[..id.start], &text[id.end..]].concat())
    })
}
