//! Says who may connect to a controller's socket, through its owner, its mode and its ACL.

use rustix::fs::{XattrFlags, lremovexattr, lsetxattr};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::Path;

const ACL_ATTRIBUTE: &str = "system.posix_acl_access";

/// Gives the socket to `uid` and `gid`. A process that may not give its files away lets that user
/// in through the ACL instead. Either way, the previous user loses access.
pub fn grant(path: &Path, uid: Option<u32>, gid: Option<u32>, mode: u32) -> io::Result<()> {
    match (lchown(path, uid, gid), uid) {
        (Ok(()), _) => {
            // There is usually no ACL to remove.
            let _ = lremovexattr(path, ACL_ATTRIBUTE);
            std::fs::set_permissions(path, PermissionsExt::from_mode(mode))
        }
        (Err(refusal), Some(uid)) if refusal.kind() == ErrorKind::PermissionDenied => {
            lchown(path, None, gid)?;
            // An ACL sets the mode as well.
            lsetxattr(path, ACL_ATTRIBUTE, &acl(uid, mode), XattrFlags::empty()).or(Err(refusal))
        }
        (refused, _) => refused,
    }
}

/// `mode` as an ACL in which `uid` has the owner's rights, in the layout of Linux's
/// `posix_acl_xattr.h`.
fn acl(uid: u32, mode: u32) -> Vec<u8> {
    const VERSION: u32 = 2;
    const USER_OBJ: u16 = 0x01;
    const USER: u16 = 0x02;
    const GROUP_OBJ: u16 = 0x04;
    const MASK: u16 = 0x10;
    const OTHER: u16 = 0x20;
    let [owner, group, other] = [6, 3, 0].map(|shift| (mode >> shift & 7) as u16);
    let entries = [
        (USER_OBJ, owner),
        (USER, owner),
        (GROUP_OBJ, group),
        (MASK, owner | group),
        (OTHER, other),
    ];
    let mut bytes = VERSION.to_le_bytes().to_vec();
    for (tag, rights) in entries {
        bytes.extend([tag.to_le_bytes(), rights.to_le_bytes()].concat());
        // The kernel reads the id only of the entry that names a user.
        bytes.extend(uid.to_le_bytes());
    }
    bytes
}
