//! What the methods for local and for remote NVMe drives share.

use crate::target::Target;
use nvme::State;
use rpc::Error;

/// Turns a drive's error into an RPC error that begins with `what`.
pub fn drive_error(what: impl std::fmt::Display) -> impl Fn(nvme::Error) -> Error {
    move |error| {
        let code = match error {
            nvme::Error::Invalid(_) => Error::INVALID_PARAMS,
            _ => -libc::EIO,
        };
        Error::new(code, format!("{what}: {error}"))
    }
}

/// The same for a failed attach. `-EIO` marks a drive that may have lost writes, and is not retried
/// unasked, so a drive that is only absent or out of reach gets another code.
pub fn cannot_attach(address: impl std::fmt::Display) -> impl Fn(nvme::Error) -> Error {
    move |error| {
        let code = match error {
            nvme::Error::Invalid(_) => Error::INVALID_PARAMS,
            nvme::Error::Failed(_) => -libc::EIO,
            nvme::Error::Link(_) | nvme::Error::Remote(_) => -libc::EHOSTUNREACH,
            nvme::Error::Timeout(_) => -libc::ETIMEDOUT,
            _ => -libc::ENODEV,
        };
        Error::new(code, format!("cannot attach {address}: {error}"))
    }
}

pub fn check_unused(target: &Target, name: &str) -> Result<(), Error> {
    let text = format!("{name:?} already names an NVMe controller; detach it or choose another");
    target.drives.get(name).map_or(Ok(()), |_| Err(Error::new(-libc::EEXIST, text)))
}

pub fn state_name(state: &State) -> &'static str {
    match state {
        State::Enabled => "enabled",
        State::Resetting => "resetting",
        State::Unreachable => "unreachable",
        State::Failed(_) => "failed",
    }
}
