//! A remote's namespaces as bdevs.

use super::Remote;
use crate::Namespace;
use crate::disk::{PRODUCT, describe, make};
use bdev::{Backend, Bdev, Error, Route};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::sync::Arc;

struct Disk {
    drive: Arc<Bdev>,
    remote: Arc<Remote>,
    namespace: Namespace,
}

/// One call for all paths, so that any one that is up restores the remote.
fn attach_params(remote: &Remote) -> Value {
    let (settings, namespaces) = (remote.settings(), &remote.identity().namespaces);
    let paths: Vec<_> = remote.paths().iter().map(|path| path.endpoint.params()).collect();
    let mut params = json!({
        "name": remote.name(),
        "subnqn": settings.subnqn,
        "hostnqn": settings.hostnqn,
        "ctrlr_loss_timeout_sec": settings.ctrlr_loss_timeout_sec,
        "reconnect_delay_sec": settings.reconnect_delay_sec,
        "fast_io_fail_timeout_sec": settings.fast_io_fail_timeout_sec,
        "fabrics_connect_timeout_us": settings.connect_timeout.as_micros() as u64,
        "shared": settings.shared,
        "penstock_write_back": settings.write_back,
        // With these, other data under the same NQN is never taken for this.
        "penstock_namespaces": namespaces.iter().map(|it| (it.id, it.uuid)).collect::<BTreeMap<_, _>>(),
        "penstock_other_paths": paths[1..],
    });
    for (key, value) in json!(paths[0]).as_object().expect("it is one") {
        params[key] = value.clone();
    }
    params
}

impl Backend for Disk {
    fn product_name(&self) -> &'static str {
        PRODUCT
    }

    fn open(&self) -> Result<Route, Error> {
        Ok(Route { offset_bytes: self.namespace.base_bytes, ..self.drive.route()? })
    }

    fn config(&self, _bdev: &Bdev) -> Option<(&'static str, Value)> {
        // The first namespace speaks for all.
        (self.namespace.base_bytes == 0)
            .then(|| ("bdev_nvme_attach_controller", attach_params(&self.remote)))
    }

    fn describe(&self, _bdev: &Bdev) -> Value {
        let (subnqn, identity) = (&self.remote.settings().subnqn, self.remote.identity());
        let paths = self.remote.paths();
        let entries =
            paths.iter().map(|it| describe(it.endpoint.trid(subnqn), identity, &self.namespace));
        json!({"nvme": entries.collect::<Value>(), "mp_policy": "active_passive"})
    }

    fn zeroes_are_cheap(&self) -> bool {
        self.namespace.zeroes_deallocate
    }

    fn is_persistent(&self) -> bool {
        true
    }

    fn is_shared(&self) -> bool {
        self.remote.settings().shared
    }

    fn check_reopening(&self, _bdev: &Bdev) -> Result<(), Error> {
        let checked = if self.namespace.base_bytes == 0 { self.remote.check() } else { Ok(()) };
        checked.map_err(|error| Error::Invalid(format!("{}: {error}", self.remote.name())))
    }
}

/// Makes `<name>n<id>` for each namespace. The remote needs a queue pair for each reactor.
pub fn bdevs(remote: &Arc<Remote>) -> Result<Vec<Arc<Bdev>>, Error> {
    let owner = remote.clone();
    let disk = |drive, namespace| Disk { drive, remote: remote.clone(), namespace };
    make(remote.name(), remote.identity(), move || owner.queue_pair(), disk)
}
