//! The description of an RPC method: its handler, when it may be called, and what a call of it
//! needs and provides. Restore and teardown read these declarations, and never a method's name.

use super::Target;
use crate::records::Device;
use crate::resource::{Call, Declaration, Dependencies, Resource, Subject};
use rpc::Error;
use serde_json::Value;
use std::sync::Arc;

pub type Reply = Result<Value, Error>;
type HandlerFn = fn(&Arc<Target>, Value) -> Reply;

#[derive(Clone, Copy)]
enum Handler {
    /// One of SPDK's tuning calls, which has no meaning here.
    Ignore,
    Function(HandlerFn),
    /// A handler that serves many kinds of bdev, and the kind that it is given.
    ForKind(KindHandlerFn, &'static bdev::Kind),
}
type KindHandlerFn = fn(&Target, &bdev::Kind, Value) -> Reply;

/// A parameter, and the kind of thing that it names.
type Named<T> = (fn(String) -> T, &'static str);

/// Which of the saved calls a method can alter.
#[derive(Clone, Copy, PartialEq)]
pub enum Footprint {
    /// None. What it changes is recorded in a store, if anywhere.
    Nothing,
    /// Those of its subject.
    Subject,
    /// Those that concern the bdev in its `name` parameter, which it deletes.
    DeletedBdev,
    Anything,
}

#[derive(Clone, Copy)]
pub struct Method {
    pub name: &'static str,
    /// Its name in SPDK 19.x.
    pub alias: Option<&'static str>,
    handler: Handler,
    /// Whether it may be called before `framework_start_init`.
    pub is_allowed_before_init: bool,
    /// Whether it may stand in a configuration file. The configuration is saved after each call.
    pub is_configuration: bool,
    /// Whether it returns the names of new bdevs on which a store may be found.
    pub may_reveal_store: bool,
    /// Whether an upgrade may make a saved call of it while the old process still serves.
    pub runs_in_standby: bool,
    /// Unless it is `Anything`, a change with this step is saved in the journal.
    pub footprint: Footprint,
    /// SPDK's parameters that change neither what a guest sees nor where data goes.
    ignored_params: &'static [&'static str],
    /// SPDK's options that we lack. They are accepted only when they are off.
    unsupported_params: &'static [&'static str],
    subject: Option<Named<Subject>>,
    parent: Option<Named<Resource>>,
    declare: fn(Declaration<'_>) -> Declaration<'_>,
    /// The method that deletes what this one makes, if a pool or a disk may own that.
    pub delete_method: Option<&'static str>,
}

impl Method {
    /// A tuning call of SPDK's that is accepted and ignored.
    pub const fn tuning(name: &'static str) -> Self {
        Self {
            name,
            alias: None,
            handler: Handler::Ignore,
            is_allowed_before_init: true,
            is_configuration: true,
            may_reveal_store: false,
            runs_in_standby: false,
            footprint: Footprint::Anything,
            ignored_params: &[],
            unsupported_params: &[],
            subject: None,
            parent: None,
            declare: |it| it,
            delete_method: None,
        }
    }

    /// A method that changes the configuration.
    pub const fn change(name: &'static str, handler: HandlerFn) -> Self {
        let handler = Handler::Function(handler);
        Self { handler, is_allowed_before_init: false, ..Self::tuning(name) }
    }

    /// Like [`Self::change`], for a method of a registered kind of bdev.
    pub const fn for_kind(
        name: &'static str,
        handler: KindHandlerFn,
        kind: &'static bdev::Kind,
    ) -> Self {
        let handler = Handler::ForKind(handler, kind);
        Self { handler, is_allowed_before_init: false, ..Self::tuning(name) }
    }

    /// A method that changes nothing.
    pub const fn query(name: &'static str, handler: HandlerFn) -> Self {
        Self { is_configuration: false, ..Self::change(name, handler) }.alters(Footprint::Nothing)
    }

    /// A method that acts once, and so has no place in a configuration file. If it changes what is
    /// saved, its handler does the saving.
    pub const fn action(name: &'static str, handler: HandlerFn) -> Self {
        Self::query(name, handler)
    }

    pub const fn alias(self, alias: &'static str) -> Self {
        Self { alias: Some(alias), ..self }
    }

    pub const fn allowed_before_init(self) -> Self {
        Self { is_allowed_before_init: true, ..self }
    }

    pub const fn may_reveal_store(self) -> Self {
        Self { may_reveal_store: true, ..self }
    }

    pub const fn runs_in_standby(self) -> Self {
        Self { runs_in_standby: true, ..self }
    }

    pub const fn alters(self, footprint: Footprint) -> Self {
        Self { footprint, ..self }
    }

    pub const fn ignores(self, ignored_params: &'static [&'static str]) -> Self {
        Self { ignored_params, ..self }
    }

    pub const fn unsupported(self, unsupported_params: &'static [&'static str]) -> Self {
        Self { unsupported_params, ..self }
    }

    /// Names the parameter that says what a call makes or changes.
    pub const fn subject(self, kind: fn(String) -> Subject, param: &'static str) -> Self {
        Self { subject: Some((kind, param)), ..self }
    }

    /// Names the one need that a call is built on. A pending call is dropped when that is deleted.
    pub const fn builds_on(self, kind: fn(String) -> Resource, param: &'static str) -> Self {
        Self { parent: Some((kind, param)), ..self }
    }

    pub const fn on_base(self, param: &'static str) -> Self {
        self.builds_on(Resource::Bdev, param)
    }

    /// Declares what else a call needs, and what it provides.
    pub const fn declares(self, declare: fn(Declaration<'_>) -> Declaration<'_>) -> Self {
        Self { declare, ..self }
    }

    /// Declares that a call makes the one bdev that its `name` parameter names.
    pub const fn creates_bdev(self) -> Self {
        self.subject(Subject::Device, "name").declares(|it| it.provides(Resource::Bdev, "name"))
    }

    pub const fn deleted_by(self, method: &'static str) -> Self {
        Self { delete_method: Some(method), ..self }
    }

    pub fn subject_of(&self, params: &Value) -> Option<Subject> {
        resolve(self.subject, params)
    }

    pub fn parent_of(&self, params: &Value) -> Option<Resource> {
        resolve(self.parent, params)
    }

    pub fn dependencies_of(&self, params: &Value) -> Dependencies {
        let mut dependencies = (self.declare)(Declaration::new(params)).dependencies;
        dependencies.needs.extend(self.parent_of(params));
        dependencies
    }

    /// The device that a call makes, if a pool or a disk may own it.
    pub fn device_of(&self, params: &Value) -> Option<Device> {
        let (delete_method, name) = self.delete_method.zip(params["name"].as_str())?;
        Some(Device { delete_method: delete_method.into(), name: name.into() })
    }

    pub fn call(&self, target: &Arc<Target>, mut params: Value) -> Reply {
        if let Some(params) = params.as_object_mut() {
            let is_on = |value: &Value| !(value.is_null() || *value == false || *value == 0);
            for key in self.unsupported_params {
                if let Some(value) = params.remove(*key).filter(is_on) {
                    let text = format!("{key} = {value} is not supported; leave it out");
                    return Err(Error::invalid_params(text));
                }
            }
            params.retain(|key, _| !self.ignored_params.contains(&key.as_str()));
        }
        let result = match self.handler {
            Handler::Function(handler) => handler(target, params),
            Handler::ForKind(handler, kind) => handler(target, kind, params),
            Handler::Ignore => {
                tracing::info!("{} has no meaning here and is ignored", self.name);
                Ok(true.into())
            }
        };
        result.map_err(rpc::open_files::explain)
    }
}

fn resolve<T>(named: Option<Named<T>>, params: &Value) -> Option<T> {
    let (kind, param) = named?;
    Some(kind(params.get(param)?.as_str()?.into()))
}

/// A call whose method has been looked up.
#[derive(Clone)]
pub struct Invocation {
    pub method: &'static Method,
    pub params: Value,
}

impl Invocation {
    pub fn subject(&self) -> Option<Subject> {
        self.method.subject_of(&self.params)
    }

    pub fn parent(&self) -> Option<Resource> {
        self.method.parent_of(&self.params)
    }

    pub fn dependencies(&self) -> Dependencies {
        self.method.dependencies_of(&self.params)
    }

    /// Whether any parameter, however deeply nested, has this value.
    pub fn mentions(&self, name: &str) -> bool {
        fn search(params: &Value, name: &str) -> bool {
            let mut values = params.as_object().into_iter().flat_map(|params| params.values());
            values.any(|value| value == name || search(value, name))
        }
        search(&self.params, name)
    }
}

impl From<Invocation> for Call {
    fn from(call: Invocation) -> Self {
        (call.method.name.into(), call.params)
    }
}

impl PartialEq for Invocation {
    fn eq(&self, other: &Self) -> bool {
        self.method.name == other.method.name && self.params == other.params
    }
}
