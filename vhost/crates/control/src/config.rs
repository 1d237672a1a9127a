//! Configuration files, in the form of SPDK's `save_config`: subsystems, each a list of calls.

use crate::client::Client;
use crate::methods::{self, Method};
use crate::target::Target;
use rpc::Error;
use serde::Deserialize;
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::sync::Arc;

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

#[derive(Clone)]
pub struct Step {
    /// Where it stands in the file, for messages.
    place: String,
    pub method: &'static Method,
    pub params: Value,
}

impl Step {
    pub fn new(method: &str, params: Value) -> Result<Self, Error> {
        Ok(Self { place: String::new(), method: methods::find(method)?, params })
    }
}

/// A file whose shape and method names are checked.
pub struct File {
    path: PathBuf,
    pub steps: Vec<Step>,
}

impl File {
    pub fn read(path: &Path) -> Result<Self, String> {
        let name = path.display();
        let bytes = std::fs::read(path).map_err(|cause| {
            format!("cannot read {name}: {cause}; check the path and its permissions")
        })?;
        let text = std::str::from_utf8(&bytes)
            .map_err(|_| format!("{name} is not UTF-8 text; save it as UTF-8"))?;
        let document: Document = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|cause| {
                format!("{name}: {cause}; it must be JSON as save_config writes it")
            })?;

        let mut steps = Vec::new();
        for Subsystem { subsystem, config } in document.subsystems {
            let calls = config.into_iter().flatten().flat_map(|entry| match entry {
                Value::Array(batch) => batch,
                call => vec![call],
            });
            for (call, number) in calls.zip(1..) {
                let place = format!("call {number} of subsystem {subsystem:?}");
                let located = |cause: &dyn std::fmt::Display| format!("{name}: {place}: {cause}");
                let Call { method, params } =
                    serde_json::from_value(call).map_err(|e| located(&e))?;
                let method = methods::find(&method).map_err(|cause| located(&cause))?;
                if !method.configures {
                    return Err(located(&format!("{} configures nothing; remove it", method.name)));
                }
                steps.push(Step { place, method, params });
            }
        }
        Ok(Self { path: path.into(), steps })
    }

    pub fn load(&self, target: &Arc<Target>) -> Result<(), Error> {
        let located = |place: &str, error: Error| {
            Error::new(error.code, format!("{}: {place}: {error}", self.path.display()))
        };
        let mut client = Client::new(target.clone());
        for Step { place, method, params } in &self.steps {
            let result = client.run(method, params.clone());
            result.map_err(|error| located(&format!("{place}, {}", method.name), error))?;
        }
        client.finish().map_err(|error| located("at its end", error))
    }
}
