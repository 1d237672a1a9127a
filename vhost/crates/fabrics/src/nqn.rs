//! NVMe Qualified Names (NQNs), which identify hosts and subsystems.

pub const DISCOVERY: &str = "nqn.2014-08.org.nvmexpress.discovery";
/// Followed by a UUID, this names a host that has no domain.
pub const UUID_PREFIX: &str = "nqn.2014-08.org.nvmexpress:uuid:";
pub const MAX_BYTES: usize = 223;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0:?} is not an NQN; write nqn.YEAR-MONTH.REVERSED.DOMAIN:NAME, such as \
     nqn.2025-01.com.example:disk1, in at most {MAX_BYTES} bytes and without spaces"
)]
pub struct Invalid(pub String);

/// Checks a name that a user gave.
pub fn check(name: &str) -> Result<(), Invalid> {
    let has_form = match name.strip_prefix("nqn.").map(str::as_bytes) {
        Some([a, b, c, d, b'-', e, f, b'.', _, ..]) => {
            [a, b, c, d, e, f].iter().all(|digit| digit.is_ascii_digit())
        }
        _ => false,
    };
    let is_plain = !name.contains(|it: char| it.is_control() || it.is_whitespace());
    (has_form && is_plain && name.len() <= MAX_BYTES).then_some(()).ok_or(Invalid(name.into()))
}
