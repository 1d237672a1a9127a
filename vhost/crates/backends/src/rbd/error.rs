//! Why a cluster or an image cannot be used. A failed call to Ceph is a [`bdev::Error::Os`].

#[derive(Debug, thiserror::Error)]
pub enum RbdError {
    #[error("this process may not reach Ceph; restart penstockd, without --no-network")]
    NoNetwork,
    #[error("Ceph has no such option: {0:?}")]
    UnknownOption(String),
    /// It names the option only, since the value may be a key.
    #[error("Ceph does not take that value for {0:?}; correct it")]
    BadOptionValue(String),
    #[error("the connection to Ceph is closed")]
    Disconnected,
    #[error(
        "{image:?} leads to another cluster than before ({found:?}, not {expected:?}); correct \
         Ceph's configuration on this host, or make the disk anew"
    )]
    WrongCluster { image: String, found: String, expected: String },
    #[error(
        "{image:?} leads to another image than before ({found:?}, not {expected:?}); give the old \
         image its name back, or make the disk anew"
    )]
    WrongImage { image: String, found: String, expected: String },
    #[error(
        "{image:?} or its pool sets {option}, with which a completed write could be lost; run \
         `rbd config image set {image} {option} {required}`"
    )]
    UnsafeOption { image: String, option: &'static str, required: &'static str },
    #[error(
        "{0:?} cannot be locked against other targets; run `rbd feature enable {0} exclusive-lock`"
    )]
    NoExclusiveLock(String),
    #[error("{0} cannot be locked against writers; make it without read_only")]
    ReadOnly(String),
}

impl From<RbdError> for bdev::Error {
    fn from(error: RbdError) -> Self {
        Self::backend(libc::EINVAL, error)
    }
}
