//! Lists all that a target has open as a dependency graph, for a shutdown or an upgrade to close.
//!
//! The graph holds a reference to each thing until the walk yields it, so nothing is freed early.

use crate::drives::Drive;
use crate::graph::{Graph, Priority};
use crate::resource::{Dependencies, Resource};
use crate::target::Target;
use bdev::Bdev;
use lvol_bdev::StoreHandle;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use vhost::{Controller, Disks};

/// Something that is open. A volume is no part of its own, since it closes with its store.
pub enum Part {
    CephCluster(String),
    Drive(Arc<Drive>),
    Bdev(Arc<Bdev>),
    Store(Arc<StoreHandle>),
    /// All NVMe-oF subsystems and listeners.
    NvmfTarget,
    Controller(Arc<Controller>),
}

fn resource(bdev: &Bdev) -> Resource {
    Resource::Bdev(bdev.name().into())
}

fn edges(needs: Vec<Resource>, provides: Vec<Resource>) -> Dependencies {
    Dependencies { needs, provides, ..Dependencies::default() }
}

/// Drives and clusters are slow to close, so they are gathered into batches that close at once.
pub fn open_parts(target: &Target) -> Graph<Part> {
    let mut graph = Graph::default();
    for name in target.clusters.map(|it| it.name.clone()).into_iter().flatten() {
        let provides = vec![Resource::CephCluster(name.clone())];
        graph.add(Part::CephCluster(name), edges(Vec::new(), provides), Priority::Last);
    }

    let mut drive_of_bdev = HashMap::new();
    for drive in target.drives.list() {
        let controller = Resource::NvmeController(drive.name().into());
        drive_of_bdev.extend(drive.bdevs.iter().map(|it| (resource(it), controller.clone())));
        let mut dependencies = edges(Vec::new(), vec![controller]);
        // This daemon may be the drive's target, as it is for a shared disk.
        let export = drive.remote().map(|it| Resource::NvmfExport(it.settings().subnqn.clone()));
        dependencies.after.extend(export);
        graph.add(Part::Drive(drive), dependencies, Priority::Last);
    }

    let stores = Vec::from_iter(target.stores.list().into_iter().map(|store| {
        let dependencies = store_dependencies(target, &store);
        (store, dependencies)
    }));
    let volumes: HashSet<_> = stores.iter().flat_map(|(_, it)| &it.provides).collect();
    for bdev in target.bdevs.list().into_iter().filter(|it| !volumes.contains(&resource(it))) {
        let mut needs: Vec<_> = bdev.bases().iter().map(|base| resource(base)).collect();
        needs.extend(drive_of_bdev.remove(&resource(&bdev)));
        // The call that makes it names whatever else it needs, such as a Ceph cluster.
        if let Some((method, params)) = bdev.backend().config(&bdev)
            && let Ok(method) = target.table.find(method)
        {
            needs.extend(method.dependencies_of(&params).needs);
        }
        let provides = vec![resource(&bdev)];
        graph.add(Part::Bdev(bdev), edges(needs, provides), Priority::Normal);
    }
    for (store, dependencies) in stores {
        graph.add(Part::Store(store), dependencies, Priority::Normal);
    }

    let mut nvmf = Dependencies::default();
    for subsystem in target.nvmf.subsystems() {
        nvmf.needs.extend(subsystem.namespaces.iter().map(|(_, it)| resource(&it.bdev)));
        nvmf.provides.push(Resource::NvmfExport(subsystem.settings.nqn));
    }
    graph.add(Part::NvmfTarget, nvmf, Priority::Normal);

    for controller in target.controllers.list() {
        let disks = match controller.disks() {
            Some(Disks::Blk(disk)) => vec![disk],
            Some(Disks::Scsi(targets)) => targets.into_iter().flatten().collect(),
            None => Vec::new(),
        };
        let needs = disks.iter().map(|disk| resource(disk.bdev())).collect();
        graph.add(Part::Controller(controller), edges(needs, Vec::new()), Priority::Normal);
    }
    graph
}

/// A store needs its device, and each outside bdev that one of its volumes is a clone of.
fn store_dependencies(target: &Target, store: &StoreHandle) -> Dependencies {
    let mut dependencies = edges(vec![resource(store.device())], Vec::new());
    for volume in store.listings().into_iter().map(|listing| listing.info) {
        dependencies.provides.push(Resource::Bdev(volume.uuid.to_string()));
        let outside = volume.external.and_then(|it| target.bdevs.get(&it.uuid.to_string()).ok());
        dependencies.needs.extend(outside.map(|bdev| resource(&bdev)));
    }
    dependencies
}
