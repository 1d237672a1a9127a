//! How a kind of bdev gets its RPC methods without any code of its own in the control plane.

use crate::{Bdev, Error, Registry};
use serde_json::Value;
use std::sync::Arc;

/// A kind of bdev with one method that creates it and one that deletes it. Both take a `name`.
pub struct Kind {
    pub create_method: &'static str,
    pub delete_method: &'static str,
    /// Its backend's [`product_name`](crate::Backend::product_name).
    pub product_name: &'static str,
    /// The parameter of `create_method` that names the bdev it is built on.
    pub base_param: Option<&'static str>,
    /// Makes the bdev from the parameters of `create_method`. The caller registers it.
    pub create: fn(&Registry, Value) -> Result<Arc<Bdev>, Error>,
}
