//! Why a job could not be set up. A request's own failure reaches fio as an errno.

use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Loading the configuration failed. Every job gets the error of the first.
    #[error(transparent)]
    Load(&'static control::embedded::Error),
    #[error("jobs name both {first} and {other}; give all the same penstock_config")]
    TwoConfigs { first: PathBuf, other: PathBuf },
    #[error(transparent)]
    UnusableBdev(#[from] control::embedded::Error),
    #[error("iodepth={0} is too deep; use at most {max}", max = u16::MAX)]
    TooDeep(u32),
    #[error("cannot start a job: {0}")]
    Start(#[from] std::io::Error),
    #[error(transparent)]
    Open(#[from] bdev::Error),
}
