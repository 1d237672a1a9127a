//! JSON-RPC 2.0 on a Unix socket: framing and dispatch. It knows no method.

#![forbid(unsafe_code)]

mod client;
pub mod descriptors;
mod framing;
pub mod open_files;
mod server;
pub mod socket;

pub use client::call;
pub use server::{Handler, serve};

use serde::de::DeserializeOwned;
use serde_json::Value;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// One of the constants below, or a negated errno.
    pub code: i32,
    pub message: String,
}

impl Error {
    pub const PARSE: i32 = -32700;
    pub const INVALID_REQUEST: i32 = -32600;
    pub const METHOD_NOT_FOUND: i32 = -32601;
    pub const INVALID_PARAMS: i32 = -32602;
    pub const INTERNAL: i32 = -32603;
    /// SPDK's code for a method that cannot be called at this stage of start-up.
    pub const INVALID_STATE: i32 = -1;

    pub fn new(code: i32, message: impl ToString) -> Self {
        Self { code, message: message.to_string() }
    }

    pub fn invalid_params(message: impl ToString) -> Self {
        Self::new(Self::INVALID_PARAMS, message)
    }
}

/// Decodes a call's parameters. An error names the parameter at fault.
pub fn decode<T: DeserializeOwned>(params: Value) -> Result<T, Error> {
    let params = match params {
        Value::Null => Value::Object(Default::default()),
        Value::Object(_) => params,
        _ => return Err(Error::invalid_params("params must be an object of named parameters")),
    };
    serde_path_to_error::deserialize(params).map_err(Error::invalid_params)
}
