//! The names that a user may give to pools, disks and snapshots.

use crate::errors::invalid;
use rpc::Error;

const MAX_NAME_LENGTH: usize = 48;

/// Accepts a name that is safe in paths, serial numbers and QEMU's options.
pub fn check_name(kind: &str, name: &str) -> Result<(), Error> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.len() <= MAX_NAME_LENGTH
        && name.chars().all(is_allowed)
    {
        return Ok(());
    }
    Err(invalid(format!(
        "{kind}: {name:?} is not a valid name; use up to {MAX_NAME_LENGTH} letters, digits, '-', \
         '_' and '.', starting with a letter or digit"
    )))
}
