//! Creates, changes and deletes volumes. Each operation is one commit, and is durable when it
//! returns.

use super::{Store, random_uuid};
use crate::format::record::{LINK_BYTES, Record, VOLUME_BYTES};
use crate::geometry::MAX_VOLUME_CLUSTERS;
use crate::volume::is_valid_name;
use crate::{ClearMethod, Error, External, Host, Info, InvalidRequest, VolumeId};
use uuid::Uuid;

pub(super) fn check_name(name: &str) -> Result<(), Error> {
    if is_valid_name(name) { Ok(()) } else { Err(InvalidRequest::Name(name.into()).into()) }
}

impl<H: Host> Store<H> {
    pub(super) fn change(&mut self, records: Vec<Record>) -> Result<(), Error> {
        self.begin()?;
        // If the commit fails, the second sync writes a checkpoint, which includes the change.
        self.commit(records).and_then(|()| self.sync()).or_else(|_| self.sync())?;
        // The change is durable. If freeing space fails now, a later step tries again.
        let _ = self.trim_reserve().and_then(|()| self.shrink_metadata());
        Ok(())
    }

    pub(super) fn info(&self, id: VolumeId) -> Result<Info, Error> {
        Ok(self.volume(id)?.info.clone())
    }

    /// Like `info`, but fails for a read-only volume. `operation` is for the error message.
    fn writable_info(&self, id: VolumeId, operation: &'static str) -> Result<Info, Error> {
        let info = self.info(id)?;
        if info.read_only {
            return Err(InvalidRequest::ReadOnly { name: info.name, operation }.into());
        }
        Ok(info)
    }

    fn check_unused(&self, name: &str) -> Result<(), Error> {
        check_name(name)?;
        match self.state.names.contains(name) {
            true => Err(Error::NameInUse(name.into())),
            false => Ok(()),
        }
    }

    fn clusters_for(&self, size_bytes: u64) -> Result<u32, Error> {
        let clusters = u32::try_from(size_bytes.div_ceil(self.geometry().cluster_bytes())).ok();
        clusters.filter(|clusters| (1..=MAX_VOLUME_CLUSTERS).contains(clusters)).ok_or_else(|| {
            let max_mib = self.geometry().start(MAX_VOLUME_CLUSTERS) >> 20;
            InvalidRequest::VolumeSize { size_bytes, max_mib }.into()
        })
    }

    /// Describes a new thin volume, which is to share the map of `source` if there is one.
    fn new_info(
        &mut self,
        name: &str,
        size_clusters: u32,
        source: Option<VolumeId>,
    ) -> Result<Info, Error> {
        self.check_unused(name)?;
        self.begin()?;
        let source = source.map(|id| self.volume(id)).transpose()?;
        let links = source.map_or(0, |source| source.map.leaves.iter().flatten().count() as u64);
        let external = source.and_then(|source| source.info.external);
        let clear_method = source.map_or(self.clear_method(), |source| source.info.clear_method);
        self.make_metadata_room(VOLUME_BYTES + links * LINK_BYTES, 0)?;
        let (uuid, name) = (random_uuid(&mut self.device.host), name.into());
        Ok(Info {
            uuid,
            name,
            size_clusters,
            thin: true,
            read_only: false,
            snapshot: false,
            parent: None,
            external,
            clear_method,
        })
    }

    fn add(
        &mut self,
        info: Info,
        more: impl FnOnce(VolumeId) -> Vec<Record>,
    ) -> Result<VolumeId, Error> {
        let id = self.state.next_id();
        self.change([Record::Volume(id, info)].into_iter().chain(more(id)).collect())?;
        Ok(id)
    }

    /// The size is rounded up to whole clusters. A thick volume reserves them, and writes none.
    pub fn create_volume(
        &mut self,
        name: &str,
        size_bytes: u64,
        thin: bool,
        clear_method: Option<ClearMethod>,
    ) -> Result<VolumeId, Error> {
        let new = self.new_info(name, self.clusters_for(size_bytes)?, None)?;
        let info = Info { thin, clear_method: clear_method.unwrap_or(new.clear_method), ..new };
        let records =
            self.reserve(if thin { 0 } else { info.size_clusters.into() }, VOLUME_BYTES)?;
        self.add(info, |_| records)
    }

    /// Stops all writes in place to a volume, and makes those that completed durable.
    fn quiesce_volume(&mut self, id: VolumeId) -> Result<(), Error> {
        self.begin()?;
        self.state.freeze(id);
        self.publish();
        self.device.host.quiesce();
        self.flush()
    }

    /// The volume becomes a thin clone of its new snapshot.
    pub fn snapshot(&mut self, id: VolumeId, name: &str) -> Result<VolumeId, Error> {
        let origin = self.writable_info(id, "snapshotted")?;
        let new = self.new_info(name, origin.size_clusters, Some(id))?;
        self.quiesce_volume(id)?;
        self.add(
            Info { read_only: true, snapshot: true, parent: origin.parent, ..new },
            |snapshot| {
                let origin = Info { thin: true, parent: Some(snapshot), ..origin };
                vec![Record::Share(id, snapshot), Record::Volume(id, origin)]
            },
        )
    }

    /// A volume that was only made read-only becomes a snapshot by being cloned.
    pub fn clone_volume(&mut self, id: VolumeId, name: &str) -> Result<VolumeId, Error> {
        let source = self.info(id)?;
        if !source.read_only {
            return Err(InvalidRequest::CloneOfWritable(source.name).into());
        }
        let new = Info { parent: Some(id), ..self.new_info(name, source.size_clusters, Some(id))? };
        let source = Info { thin: true, snapshot: true, ..source };
        self.add(new, |clone| vec![Record::Volume(id, source), Record::Share(id, clone)])
    }

    /// The external bdev must never change, and must be whole blocks of the store.
    pub fn clone_external(
        &mut self,
        uuid: Uuid,
        size_bytes: u64,
        name: &str,
    ) -> Result<VolumeId, Error> {
        let block_bytes = self.geometry().block_bytes();
        if !size_bytes.is_multiple_of(block_bytes.into()) {
            return Err(InvalidRequest::ExternalSize { size_bytes, block_bytes }.into());
        }
        let new = self.new_info(name, self.clusters_for(size_bytes)?, None)?;
        self.add(Info { external: Some(External { uuid, size_bytes }), ..new }, |_| Vec::new())
    }

    /// Resets a volume's contents to those of any snapshot. No I/O to the volume may be in flight.
    pub fn roll_back(&mut self, id: VolumeId, snapshot: VolumeId) -> Result<(), Error> {
        let (old, source) = (self.writable_info(id, "rolled back")?, self.volume(snapshot)?);
        let Info { ref name, size_clusters, snapshot: is_snapshot, external, .. } = source.info;
        if !is_snapshot {
            return Err(InvalidRequest::NotSnapshot(name.clone()).into());
        }
        let links_bytes = source.map.leaves.len() as u64 * LINK_BYTES;
        self.begin()?;
        self.make_metadata_margin(links_bytes, 0)?;
        let new = Info { size_clusters, thin: true, parent: Some(snapshot), external, ..old };
        self.change(vec![Record::Delete(id), Record::Volume(id, new), Record::Share(snapshot, id)])
    }

    /// Shrinking discards data, and added space reads as zeroes. No I/O to a shrinking volume may
    /// be in flight.
    pub fn resize(&mut self, id: VolumeId, size_bytes: u64) -> Result<(), Error> {
        let (mut info, size_clusters) =
            (self.writable_info(id, "resized")?, self.clusters_for(size_bytes)?);
        self.begin()?;
        if size_clusters < info.size_clusters {
            let cut_bytes = self.state.leaf_cost(&self.volume(id)?.map, size_clusters);
            self.make_metadata_margin(cut_bytes, 0)?;
        }
        let gained = size_clusters.saturating_sub(info.size_clusters);
        let mut records = self.reserve(if info.thin { 0 } else { gained.into() }, 0)?;
        if let Some(external) = &mut info.external {
            external.size_bytes = external.size_bytes.min(self.geometry().start(size_clusters));
        }
        records.push(Record::Volume(id, Info { size_clusters, ..info }));
        self.change(records)
    }

    pub fn rename_volume(&mut self, id: VolumeId, name: &str) -> Result<(), Error> {
        let info = self.info(id)?;
        if info.name != name {
            self.check_unused(name)?;
        }
        self.change(vec![Record::Volume(id, Info { name: name.into(), ..info })])
    }

    pub fn set_read_only(&mut self, id: VolumeId) -> Result<(), Error> {
        let info = self.info(id)?;
        self.quiesce_volume(id)?;
        self.change(vec![Record::Volume(id, Info { read_only: true, ..info })])
    }

    /// Deletes volumes, none of which may have I/O under way. A snapshot's clones keep their data
    /// and become clones of its parent. It needs no free space.
    pub fn delete(&mut self, ids: &[VolumeId]) -> Result<(), Error> {
        ids.iter().try_for_each(|&id| self.volume(id).map(drop))?;
        self.change(ids.iter().map(|&id| Record::Delete(id)).collect())
    }

    pub fn rename(&mut self, name: &str) -> Result<(), Error> {
        check_name(name)?;
        self.change(vec![Record::Name(name.into())])
    }
}
