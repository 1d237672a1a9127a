//! One caller's sequence of calls: an RPC connection, or a configuration file.
//!
//! SPDK brackets a saved configuration with `bdev_set_options` and `bdev_wait_for_examine`, and
//! lists a split before its base. So inside the brackets a call is deferred until its base appears,
//! while outside them a missing base is an error.

use crate::call_gate::Admission;
use crate::resource::Resource;
use crate::save::run_and_save;
use crate::target::{Invocation, Method, Reply, Target};
use rpc::Error;
use serde_json::{Value, json};
use std::sync::Arc;

pub const OPENING_BRACKET: &str = "bdev_set_options";
pub const CLOSING_BRACKET: &str = "bdev_wait_for_examine";

/// Runs one call at once. It saves nothing, and looks for no store on the bdevs that it makes.
pub fn run_directly(target: &Arc<Target>, method: &Method, params: Value) -> Reply {
    let result = method.call(target, params)?;
    if method.is_configuration {
        recover_clones(target);
    }
    Ok(result)
}

/// Makes the bdevs of the clones whose outside bdev has appeared. Such a clone may itself be the
/// outside bdev of a clone in another store, so this repeats while it adds bdevs.
fn recover_clones(target: &Target) {
    loop {
        let count = target.bdevs.count();
        target.stores.retry_degraded();
        if target.bdevs.count() <= count {
            return;
        }
    }
}

pub struct Client {
    target: Arc<Target>,
    /// The calls that wait for their base bdev. It is `None` outside the brackets.
    deferred: Option<Vec<Invocation>>,
    /// Whether to look for a store on each new bdev. A saved configuration turns this off, so that
    /// what a guest wrote on a plain disk is never taken for one.
    auto_examines: bool,
}

impl Client {
    pub fn new(target: Arc<Target>) -> Self {
        Self { target, deferred: None, auto_examines: true }
    }

    /// Serves a call that has passed the target's gate.
    pub fn call_admitted(&mut self, _: &Admission<'_>, name: &str, params: Value) -> Reply {
        let target = self.target.clone();
        let method = target.table.find(name)?;
        if !method.is_allowed_before_init && !target.is_initialised() {
            let text =
                format!("penstockd has --wait-for-rpc; call framework_start_init before {name}");
            return Err(Error::new(Error::INVALID_STATE, text));
        }
        if !method.is_configuration || !target.is_initialised() {
            return self.run(Invocation { method, params });
        }
        run_and_save(&target, method, params, |params| self.run(Invocation { method, params }))
    }

    /// Runs or defers a call, and then runs the deferred calls whose base it has made.
    pub(crate) fn run(&mut self, call: Invocation) -> Reply {
        match (call.method.name, &mut self.deferred) {
            (OPENING_BRACKET, _) => {
                self.deferred.get_or_insert_default();
                self.auto_examines = call.params.get("bdev_auto_examine") != Some(&false.into());
            }
            (CLOSING_BRACKET, _) => self.close_brackets()?,
            (_, Some(deferred)) if lacks_base(&self.target, &call) => {
                deferred.push(call);
                return Ok(json!([]));
            }
            _ => {}
        }
        let result = self.run_now(call)?;
        while let Some(deferred) = &mut self.deferred
            && let Some(index) = deferred.iter().position(|it| !lacks_base(&self.target, it))
        {
            let call = deferred.remove(index);
            self.run_deferred(call)?;
        }
        Ok(result)
    }

    /// Fails with the error of a deferred call whose base never came.
    pub(crate) fn close_brackets(&mut self) -> Result<(), Error> {
        let deferred = self.deferred.take().unwrap_or_default();
        self.auto_examines = true;
        deferred.into_iter().try_for_each(|call| self.run_deferred(call))
    }

    fn run_deferred(&self, call: Invocation) -> Result<(), Error> {
        let name = call.method.name;
        let blame = |error: Error| Error::new(error.code, format!("the earlier {name}: {error}"));
        self.run_now(call).map(drop).map_err(blame)
    }

    fn run_now(&self, Invocation { method, params }: Invocation) -> Reply {
        if method.dependencies_of(&params).takes_descriptors() {
            rpc::open_files::check_headroom()?;
        }
        let result = run_directly(&self.target, method, params)?;
        if method.may_reveal_store && self.auto_examines {
            let Target { bdevs, stores, .. } = &*self.target;
            let names = result.as_array().map_or(std::slice::from_ref(&result), Vec::as_slice);
            let made = names.iter().filter_map(|name| bdevs.get(name.as_str()?).ok());
            for bdev in made.filter(|bdev| bdev.holders().is_empty()) {
                // The call has succeeded all the same, and `bdev_examine` would return this error.
                stores.examine(&bdev).unwrap_or_else(|error| tracing::error!("{error}"));
            }
            recover_clones(&self.target);
        }
        Ok(result)
    }
}

fn lacks_base(target: &Target, call: &Invocation) -> bool {
    call.parent().is_some_and(|it| matches!(it, Resource::Bdev(_)) && !target.has(&it))
}

impl rpc::Handler for Client {
    fn call(&mut self, name: &str, params: Value) -> Reply {
        let target = self.target.clone();
        self.call_admitted(&target.gate.enter()?, name, params)
    }
}
