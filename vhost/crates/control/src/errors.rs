//! Builds RPC errors. Callers match on the code, which is a negated errno, so each code has one
//! meaning in all `penstock_*` methods: `EEXIST` for a name that is taken, `ENODEV` for one that
//! names nothing, `EBUSY` for an object that is in use or down, and `EINVAL` for a bad request.

use rpc::Error;

pub fn invalid(text: impl ToString) -> Error {
    Error::new(-libc::EINVAL, text)
}

pub fn busy(text: impl ToString) -> Error {
    Error::new(-libc::EBUSY, text)
}

pub fn exists(text: impl ToString) -> Error {
    Error::new(-libc::EEXIST, text)
}

pub fn not_found(text: impl ToString) -> Error {
    Error::new(-libc::ENODEV, text)
}

pub fn shutting_down() -> Error {
    Error::new(Error::INVALID_STATE, "penstockd is shutting down")
}

/// The code for a failed system call. A missing folder or device becomes `EIO`, because the caller
/// would otherwise conclude that the pool or disk which it named does not exist.
pub fn os_code(cause: &std::io::Error) -> i32 {
    match cause.raw_os_error() {
        None | Some(libc::ENOENT | libc::ENODEV) => -libc::EIO,
        Some(errno) => -errno,
    }
}

pub fn os_error(what: impl std::fmt::Display, cause: std::io::Error) -> Error {
    Error::new(os_code(&cause), format!("{what}: {cause}"))
}

pub fn bdev_error(error: bdev::Error) -> Error {
    match error {
        bdev::Error::BadParams(_) => Error::invalid_params(error),
        _ => Error::new(-error.errno(), error),
    }
}

pub fn lvol_error(error: lvol_bdev::Error) -> Error {
    Error::new(-error.errno(), error)
}

/// A size for a message, in the largest binary unit that it fills.
pub fn size_text(bytes: u64) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let power = bytes.max(1).ilog2() / 10;
    let count = bytes as f64 / (1u64 << (10 * power)) as f64;
    format!("{} {}", (count * 10.0).round() / 10.0, UNITS[power as usize])
}
