//! The vocabulary of the dependency graph: the kinds of things that a target has, and what a saved
//! call or an open object needs and provides.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Something that one node of the graph provides and others may need.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Resource {
    Bdev(String),
    /// All bdevs whose name is this prefix and a number, such as `Nvme0n` for a drive's namespaces.
    NumberedBdevs(String),
    /// An lvol store, by its name or UUID.
    Store(String),
    /// The lvol store on the bdev of this name.
    StoreOnBdev(String),
    /// What `bdev_nvme_set_options` sets.
    NvmeOptions,
    NvmeController(String),
    CephCluster(String),
    VhostController(String),
    /// A `number` of `None` asks for the first free one.
    ScsiTarget {
        controller: String,
        number: Option<u64>,
    },
    /// The reservations and mode pages of the bdev of this name.
    ScsiState(String),
    NvmfTransport(String),
    NvmfSubsystem(String),
    NvmfNamespace {
        nqn: String,
        nsid: Option<u64>,
    },
    /// The hosts, namespaces and listeners of the subsystem with this NQN. Each of them provides
    /// it.
    NvmfExport(String),
    /// The rate limit of the bdev of this name.
    Limit(String),
    LimitGroup(String),
}

impl Resource {
    /// The family that a bdev such as `Nvme0n1` or `Malloc0p3` would belong to.
    pub fn family(&self) -> Option<Self> {
        let Self::Bdev(name) = self else { return None };
        let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
        (prefix.len() < name.len()).then(|| Self::NumberedBdevs(prefix.into()))
    }

    /// Whether making it can add bdevs that no call names. A store's volumes appear when it opens,
    /// and a clone of an outside bdev appears with that bdev.
    pub fn may_reveal_bdevs(&self) -> bool {
        matches!(self, Self::Bdev(_) | Self::NumberedBdevs(_) | Self::StoreOnBdev(_))
    }

    /// The name in dispute, if making this would take, or might take, the place of `reserved`.
    pub fn conflict_with(&self, reserved: &Self) -> Option<&str> {
        match (self, reserved) {
            (
                Self::ScsiTarget { controller, number: None },
                Self::ScsiTarget { controller: other, .. },
            ) if controller == other => Some(controller),
            _ if self != reserved => None,
            (
                Self::Bdev(name)
                | Self::NvmeController(name)
                | Self::CephCluster(name)
                | Self::VhostController(name)
                | Self::ScsiTarget { controller: name, .. }
                | Self::NvmfSubsystem(name)
                | Self::NvmfNamespace { nqn: name, .. },
                _,
            ) => Some(name),
            _ => None,
        }
    }
}

/// A reason not to make something in its saved order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Timing {
    /// Others may rely on it without being able to name it, so it is made as soon as it can be.
    Earliest,
    /// A drive on the PCI bus is reset, which takes up to seconds.
    DriveReset,
    /// A remote target is contacted, and may not answer.
    NetworkConnect,
}

/// The edges of one node of the graph.
#[derive(Debug, Clone, Default)]
pub struct Dependencies {
    /// What it cannot be made without.
    pub needs: Vec<Resource>,
    /// What should come first if the graph has it, and otherwise does not matter.
    pub after: Vec<Resource>,
    pub provides: Vec<Resource>,
    pub timing: Option<Timing>,
}

impl Dependencies {
    pub fn satisfies(&self, need: &Resource) -> bool {
        self.provides.contains(need) || need.family().is_some_and(|it| self.provides.contains(&it))
    }

    /// Whether the node makes a bdev or a controller, which may keep descriptors open.
    pub fn takes_descriptors(&self) -> bool {
        use Resource::{Bdev, NvmeController, VhostController};
        self.provides
            .iter()
            .any(|it| matches!(it, Bdev(_) | NvmeController(_) | VhostController(_)))
    }

    /// The name of the NVMe controller that the node attaches.
    pub fn nvme_controller(&self) -> Option<&str> {
        self.provides.iter().find_map(|it| match it {
            Resource::NvmeController(name) => Some(name.as_str()),
            _ => None,
        })
    }

    /// The name of the bdev whose store the node opens.
    pub fn store_bdev(&self) -> Option<&str> {
        self.provides.iter().find_map(|it| match it {
            Resource::StoreOnBdev(name) => Some(name.as_str()),
            _ => None,
        })
    }
}

/// Builds a call's [`Dependencies`] from its parameters.
///
/// Each step takes a kind of resource and the parameter that names it, with dots for nesting. A
/// parameter that is absent, empty or not text adds nothing.
pub struct Declaration<'a> {
    pub params: &'a Value,
    pub dependencies: Dependencies,
}

impl<'a> Declaration<'a> {
    pub fn new(params: &'a Value) -> Self {
        Self { params, dependencies: Dependencies::default() }
    }

    fn name(&self, param: &str) -> Option<String> {
        let value = param.split('.').try_fold(self.params, |value, key| value.get(key))?;
        value.as_str().filter(|name| !name.is_empty()).map(Into::into)
    }

    pub fn needs(mut self, kind: impl FnOnce(String) -> Resource, param: &str) -> Self {
        self.dependencies.needs.extend(self.name(param).map(kind));
        self
    }

    pub fn after(mut self, kind: impl FnOnce(String) -> Resource, param: &str) -> Self {
        self.dependencies.after.extend(self.name(param).map(kind));
        self
    }

    pub fn provides(mut self, kind: impl FnOnce(String) -> Resource, param: &str) -> Self {
        self.dependencies.provides.extend(self.name(param).map(kind));
        self
    }
}

/// What a call makes or changes. All calls on one subject are saved, replayed or dropped together.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    /// A vhost controller, with its settings and its SCSI targets.
    Controller(String),
    /// An NVMe-oF subsystem, with its hosts, namespaces and listeners.
    Subsystem(String),
    /// A bdev, an NVMe controller or a Ceph cluster, with the store or split that is on it.
    Device(String),
    /// The limit of a bdev, a group or a pool.
    Limit(String),
}

/// A method's name and its parameters, as they are saved and handed over.
pub type Call = (String, Value);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scsi_target_with_no_number_conflicts_with_any_on_its_controller() {
        let target = |name: &str, number| Resource::ScsiTarget { controller: name.into(), number };
        let reserved = target("vm", Some(3));
        assert_eq!(target("vm", None).conflict_with(&reserved), Some("vm"));
        assert_eq!(target("vm", Some(3)).conflict_with(&reserved), Some("vm"));
        assert_eq!(target("vm", Some(4)).conflict_with(&reserved), None);
        assert_eq!(target("other", None).conflict_with(&reserved), None);
    }

    #[test]
    fn settings_reserve_no_name() {
        let limit = Resource::Limit("disk".into());
        assert_eq!(limit.conflict_with(&limit), None);
    }
}
