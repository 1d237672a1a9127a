//! One caller's run of calls: an RPC connection, or a configuration file.
//!
//! SPDK's `save_config` lists a split before its base, and relies on the call waiting for the base
//! to appear. Here such a call waits only inside SPDK's own brackets, `bdev_set_options` and
//! `bdev_wait_for_examine`, so that a misspelt base is still an error.

use crate::methods::{self, Method};
use crate::target::Target;
use rpc::Error;
use serde_json::{Value, json};
use std::sync::Arc;

pub struct Client {
    target: Arc<Target>,
    /// The calls that wait for a base. `None` outside the brackets.
    waiting: Option<Vec<(&'static Method, Value)>>,
}

impl Client {
    pub fn new(target: Arc<Target>) -> Self {
        Self { target, waiting: None }
    }

    fn lacks_base(&self, method: &Method, params: &Value) -> bool {
        let base = method.base_param.and_then(|key| params.get(key)?.as_str());
        base.is_some_and(|base| self.target.bdevs.get(base).is_err())
    }

    pub fn run(&mut self, method: &'static Method, params: Value) -> Result<Value, Error> {
        let lacks_base = self.lacks_base(method, &params);
        match (method.name, &mut self.waiting) {
            ("bdev_set_options", None) => self.waiting = Some(Vec::new()),
            ("bdev_wait_for_examine", _) => self.finish()?,
            (_, Some(waiting)) if lacks_base => {
                waiting.push((method, params));
                return Ok(json!([]));
            }
            _ => {}
        }
        let result = method.call(&self.target, params)?;
        while let Some(waiting) = &self.waiting
            && let Some(index) =
                waiting.iter().position(|(method, params)| !self.lacks_base(method, params))
        {
            let (method, params) = self.waiting.as_mut().expect("just seen").remove(index);
            self.run_late(method, params)?;
        }
        Ok(result)
    }

    fn run_late(&self, method: &Method, params: Value) -> Result<(), Error> {
        let blame =
            |error: Error| Error::new(error.code, format!("the earlier {}: {error}", method.name));
        method.call(&self.target, params).map(drop).map_err(blame)
    }

    /// Ends the waiting, with the error of a call whose base never came.
    pub fn finish(&mut self) -> Result<(), Error> {
        let waiting = self.waiting.take().unwrap_or_default();
        waiting.into_iter().try_for_each(|(method, params)| self.run_late(method, params))
    }
}

impl rpc::Handler for Client {
    fn call(&mut self, name: &str, params: Value) -> Result<Value, Error> {
        let target = self.target.clone();
        let _call = target.enter()?;
        let method = methods::find(name)?;
        if !method.early && !target.is_initialised() {
            let text =
                format!("penstockd has --wait-for-rpc; call framework_start_init before {name}");
            return Err(Error::new(Error::INVALID_STATE, text));
        }
        self.run(method, params)
    }
}
