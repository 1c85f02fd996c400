//! Which certificate authorities are trusted to identify the origin of a request.

use umbra_rules::Certificates;

/// A *pin* is the CA that a secret was set with (`secret set --ca`). `None` is the system's roots.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Trust {
    /// For a request with no secret: the system's roots, and the CA from `private_hosts`, if any.
    PublicOr(Option<Certificates>),
    /// For a request with secrets: only the roots that are in the pin of every one of them.
    AllOf(Vec<Option<Certificates>>),
}

impl Trust {
    /// Whether a secret with this pin could be sent to every origin that this trust accepts.
    pub(crate) fn satisfies(&self, pin: Option<&Certificates>) -> bool {
        match self {
            Self::PublicOr(ca) => ca.is_none() && pin.is_none(),
            Self::AllOf(pins) => pins.iter().any(|own| is_subset(own.as_ref(), pin)),
        }
    }

    /// Whether this accepts a CA that is neither public nor in `pin`. Anybody may own such a CA.
    pub(crate) fn has_foreign_ca(&self, pin: Option<&Certificates>) -> bool {
        match self {
            Self::PublicOr(ca) => ca.is_some() && !is_subset(ca.as_ref(), pin),
            Self::AllOf(_) => !self.satisfies(pin) && !self.satisfies(None),
        }
    }
}

fn is_subset(inner: Option<&Certificates>, outer: Option<&Certificates>) -> bool {
    match (inner, outer) {
        (Some(inner), Some(outer)) => inner.der().iter().all(|root| outer.der().contains(root)),
        _ => inner.is_none() && outer.is_none(),
    }
}
