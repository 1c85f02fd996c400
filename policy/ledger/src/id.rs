//! Ids. Each is the hash of a record, and has a type of its own so that two kinds cannot be mixed up.

use crate::Hash;
use crate::bytes::fixed_bytes;

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        fixed_bytes!($(#[$doc])* $name, 32);

        impl $name {
            /// The id of the team, member, profile or CVM that the record with this hash created.
            pub const fn of(record: Hash) -> Self {
                Self(record.0)
            }

            /// The hash of the record that created it.
            pub const fn record(self) -> Hash {
                Hash(self.0)
            }
        }
    };
}

id!(
    /// A team: the hash of its first record.
    TeamId
);
id!(
    /// A member: the hash of the record that added their first device, or of their sign-on account.
    MemberId
);
id!(
    /// A profile: the hash of the record that created it.
    ProfileId
);
id!(
    /// A CVM: the hash of the record that launched it.
    CvmId
);
