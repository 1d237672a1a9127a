//! Reads a configuration file in the form of SPDK's `save_config`: subsystems, each a list of
//! calls.
//!
//! It checks the file's shape and method names before anything is made, and applies its journal.

use crate::api::TABLE;
use crate::client::{CLOSING_BRACKET, OPENING_BRACKET};
use crate::journal::{self, Entry, JournalError};
use crate::objects::RESTORE_RECORDS;
use crate::records::Records;
use crate::target::{ConfigFile, Invocation};
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::HashMap;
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
    #[error("{path}: {cause}; restore the file from a backup")]
    Journal { path: PathBuf, cause: JournalError },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with \"subsystems\"")]
struct Document {
    subsystems: Vec<Subsystem>,
    #[serde(default)]
    journal: Vec<journal::Line>,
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
        let mut config = Self { path: file.into(), calls };
        if !document.journal.is_empty() {
            let entries = journal::entries(&document.journal);
            config.replay(entries.map_err(|cause| config.damaged(cause))?)?;
        }
        Ok(config)
    }

    fn damaged(&self, cause: impl Into<JournalError>) -> ConfigError {
        ConfigError::Journal { path: self.path.clone(), cause: cause.into() }
    }

    /// Applies the entries of the journal. The latest calls of each subject go to the end, in the
    /// order in which they were made.
    fn replay(&mut self, entries: Vec<Entry>) -> Result<(), ConfigError> {
        let (subjects, changes): (Vec<_>, Vec<_>) =
            entries.into_iter().map(|it| (it.subjects, it.records)).unzip();
        if let Some(at) = self.calls.iter().position(|(_, it)| it.method.name == RESTORE_RECORDS) {
            let saved = serde_json::from_value(self.calls[at].1.params.take());
            let mut records: Records = saved.map_err(|cause| self.damaged(cause))?;
            changes.into_iter().for_each(|changes| records.apply(changes));
            self.calls[at].1.params = json!(records);
        }

        let numbered = subjects.into_iter().flatten().enumerate();
        let latest: HashMap<_, _> = numbered.map(|(at, (it, calls))| (it, (at, calls))).collect();
        self.calls.retain(|(_, call)| call.subject().is_none_or(|it| !latest.contains_key(&it)));
        let mut latest = Vec::from_iter(latest.into_values());
        latest.sort_by_key(|(at, _)| *at);
        // Within these brackets, what a guest wrote on a new disk is not taken for a store.
        let opening = (OPENING_BRACKET.into(), json!({"bdev_auto_examine": false}));
        let calls = [opening].into_iter().chain(latest.into_iter().flat_map(|(_, calls)| calls));
        for (method, params) in calls.chain([(CLOSING_BRACKET.into(), Value::Null)]) {
            let (entry, position) = (json!({"method": method, "params": params}), "its journal");
            let call = parse_call(entry, self.path.clone(), position.into())?;
            self.calls.push((position.into(), call));
        }
        Ok(())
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
