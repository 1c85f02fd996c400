//! Extended attributes, in a form that does not depend on the sandbox's id range or on whether its
//! node has root.

use std::io;
use std::os::fd::BorrowedFd;

use rustix::fs::{XattrFlags, fgetxattr, flistxattr, fsetxattr};
use rustix::io::Errno;
use serde_bytes::ByteBuf;

use crate::ids::IdRange;

/// Linux's limit on a value, and on the list of names.
const MAX_SIZE: usize = 64 << 10;
/// The overlay's own attributes that say something about the files. The others, such as `origin`,
/// refer to one mount. Names that start with `overlay.` belong to an overlay nested in this one.
const OF_OVERLAY: [&str; 4] = ["opaque", "redirect", "metacopy", "overlay."];
const ACLS: [&str; 2] = ["system.posix_acl_access", "system.posix_acl_default"];
const ACL_TAGS_WITH_AN_ID: [u16; 2] = [0x02, 0x08];
const CAPABILITY: &str = "security.capability";
/// A file capability without the id of the root user for whom it holds.
const CAPABILITY_SIZE: usize = 20;

#[derive(Debug, Clone, Copy)]
pub(super) struct Attributes {
    pub(super) ids: IdRange,
    /// The prefix of the overlay's attributes, in the overlay's upper layer.
    pub(super) overlay: Option<&'static str>,
}

impl Attributes {
    pub(super) fn read(self, file: BorrowedFd<'_>) -> io::Result<Vec<(String, ByteBuf)>> {
        // Most files have none, which a one-byte buffer is enough to find out.
        if let Ok(0) | Err(Errno::NOTSUP) = flistxattr(file, &mut [0_u8; 1]) {
            return Ok(Vec::new());
        }
        let mut names = vec![0; MAX_SIZE];
        let size = flistxattr(file, &mut names[..])?;
        let mut buffer = vec![0; MAX_SIZE];
        let mut all = Vec::new();
        for name in names[..size].split(|byte| *byte == 0).flat_map(str::from_utf8) {
            let Some(portable) = self.portable_name(name) else { continue };
            let mut value = match fgetxattr(file, name, &mut buffer[..]) {
                Err(Errno::NODATA) => continue,
                size => buffer[..size?].to_vec(),
            };
            if name == CAPABILITY {
                value.truncate(CAPABILITY_SIZE);
            } else if ACLS.contains(&name) {
                map_acl(&mut value, |id| self.ids.inside(id).into());
            }
            all.push((portable, value.into()));
        }
        Ok(all)
    }

    /// Sets only the attributes that [`Self::read`] can return, because they may come from a device.
    pub(super) fn write(self, file: BorrowedFd<'_>, all: &[(String, ByteBuf)]) -> io::Result<()> {
        for (portable, value) in all {
            let name = match portable.strip_prefix("overlay.").zip(self.overlay) {
                Some((rest, prefix)) => format!("{prefix}{rest}"),
                None => portable.clone(),
            };
            let mut value = value.to_vec();
            if self.portable_name(&name).as_ref() != Some(portable) {
                continue;
            } else if name == CAPABILITY {
                // Revision 3 names its root user, so the capability holds only in this sandbox.
                value.resize(CAPABILITY_SIZE, 0);
                value[3] = 3;
                value.extend(self.ids.first.to_le_bytes());
            } else if ACLS.contains(&name.as_str()) {
                map_acl(&mut value, |id| self.ids.outside(id as u16));
            }
            fsetxattr(file, name, &value, XattrFlags::empty())?;
        }
        Ok(())
    }

    fn portable_name(self, name: &str) -> Option<String> {
        match self.overlay.and_then(|prefix| name.strip_prefix(prefix)) {
            Some(rest) => {
                OF_OVERLAY.iter().any(|it| rest.starts_with(it)).then(|| format!("overlay.{rest}"))
            }
            None => (name.starts_with("user.") || name == CAPABILITY || ACLS.contains(&name))
                .then(|| name.into()),
        }
    }
}

/// An ACL is a four-byte version, and then entries of a tag, permissions and an id.
fn map_acl(acl: &mut [u8], map: impl Fn(u32) -> u32) {
    let entries = acl.get_mut(4..).unwrap_or_default().as_chunks_mut::<8>().0;
    for [low, high, _, _, id @ ..] in entries {
        if ACL_TAGS_WITH_AN_ID.contains(&u16::from_le_bytes([*low, *high])) {
            *id = map(u32::from_le_bytes(*id)).to_le_bytes();
        }
    }
}
