//! Reads a configuration file in the form of SPDK's `save_config`: subsystems, each a list of
//! calls.
//!
//! It checks the file's shape and method names before anything is made.

use crate::api::TABLE;
use crate::target::{ConfigFile, Invocation};
use serde::Deserialize;
use serde_json::Value;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read {path}: {cause}; check the path and its permissions")]
    Unreadable { path: PathBuf, cause: std::io::Error },
    #[error("{0} is not UTF-8 text; save it as UTF-8")]
    NotUtf8(PathBuf),
    #[error("{path}: {cause}; it must be JSON as save_config writes it")]
    Malformed { path: PathBuf, cause: serde_json::Error },
    #[error("{path}: {position}: {cause}")]
    MalformedCall { path: PathBuf, position: String, cause: serde_json::Error },
    #[error("{path}: {position}: {cause}")]
    UnknownMethod { path: PathBuf, position: String, cause: rpc::Error },
    #[error("{path}: {position}: {method} configures nothing; remove it")]
    NotConfiguration { path: PathBuf, position: String, method: &'static str },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with \"subsystems\"")]
struct Document {
    subsystems: Vec<Subsystem>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with \"subsystem\" and \"config\"")]
struct Subsystem {
    subsystem: String,
    /// Each entry is a call, or a batch of them.
    config: Option<Vec<Value>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Call {
    method: String,
    #[serde(default)]
    params: Value,
}

impl ConfigFile {
    pub fn read(file: &Path) -> Result<Self, ConfigError> {
        let bytes = std::fs::read(file)
            .map_err(|cause| ConfigError::Unreadable { path: file.into(), cause })?;
        let text = std::str::from_utf8(&bytes).map_err(|_| ConfigError::NotUtf8(file.into()))?;
        let document: Document = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|cause| ConfigError::Malformed { path: file.into(), cause })?;

        let mut calls = Vec::new();
        for Subsystem { subsystem, config } in document.subsystems {
            let entries = config.into_iter().flatten().flat_map(|entry| match entry {
                Value::Array(batch) => batch,
                call => vec![call],
            });
            for (entry, number) in entries.zip(1..) {
                let position = format!("call {number} of subsystem {subsystem:?}");
                calls.push((position.clone(), parse_call(entry, file.into(), position)?));
            }
        }
        Ok(Self { path: file.into(), calls })
    }
}

fn parse_call(entry: Value, path: PathBuf, position: String) -> Result<Invocation, ConfigError> {
    let Call { method, params } = match serde_json::from_value(entry) {
        Ok(call) => call,
        Err(cause) => return Err(ConfigError::MalformedCall { path, position, cause }),
    };
    match TABLE.invocation(&method, params) {
        Ok(call) if call.method.is_configuration => Ok(call),
        Ok(call) => Err(ConfigError::NotConfiguration { path, position, method: call.method.name }),
        Err(cause) => Err(ConfigError::UnknownMethod { path, position, cause }),
    }
}
