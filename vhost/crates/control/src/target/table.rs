//! The table through which the lower modules reach the RPC methods. `api` fills it in, and gives it
//! to each new target, so that saving and restoring import no method.

use super::Target;
use super::method::{Invocation, Method};
use crate::resource::{Call, Subject};
use rpc::Error;
use serde_json::Value;
use std::collections::HashMap;

/// What a list of the calls that make a target again is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Export {
    /// `save_config`, whose file SPDK should be able to load too.
    ConfigFile,
    StateDir,
    /// The next process in an upgrade. It gets our memory too, and so the stores that are in it.
    Handover,
    /// A search among the calls. It is like `Handover`, without the records.
    Search,
}

/// A section of the configuration. SPDK calls it a subsystem.
pub struct Section {
    pub name: &'static str,
    pub depends_on: &'static [&'static str],
    pub calls: fn(&Target, Export) -> Vec<Call>,
}

pub struct MethodTable {
    pub methods: Vec<Method>,
    /// The index of each name and alias.
    by_name: HashMap<&'static str, usize>,
    pub sections: &'static [Section],
    /// Lists the calls that make one subject as it is now.
    pub calls_of: fn(&Target, &Subject) -> Vec<Call>,
}

impl MethodTable {
    pub fn new(
        methods: Vec<Method>,
        sections: &'static [Section],
        calls_of: fn(&Target, &Subject) -> Vec<Call>,
    ) -> Self {
        let mut by_name = HashMap::new();
        for (index, method) in methods.iter().enumerate() {
            for name in [method.name].into_iter().chain(method.alias) {
                assert!(by_name.insert(name, index).is_none(), "two methods are named {name}");
            }
        }
        Self { methods, by_name, sections, calls_of }
    }

    pub fn find(&self, name: &str) -> Result<&Method, Error> {
        self.by_name.get(name).map(|&index| &self.methods[index]).ok_or_else(|| {
            let text =
                format!("Method not found: {name:?}; rpc_get_methods lists those that there are");
            Error::new(Error::METHOD_NOT_FOUND, text)
        })
    }

    pub fn invocation(&'static self, method: &str, params: Value) -> Result<Invocation, Error> {
        Ok(Invocation { method: self.find(method)?, params })
    }

    pub fn subject_of(&self, method: &str, params: &Value) -> Option<Subject> {
        self.find(method).ok()?.subject_of(params)
    }
}
