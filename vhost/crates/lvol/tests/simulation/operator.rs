//! Random changes to the set of volumes.

use crate::disk::SECTOR;
use crate::model::{Allowed, Model, Volume, external_tag};
use crate::{Run, WINDOW_CLUSTERS};
use lvol::{ClearMethod, Error, Unshare, VolumeId};

const MAX_VOLUMES: usize = 7;

/// What a change does to the model.
type Effect = Box<dyn FnOnce(&mut Model)>;

fn copy_of(source: String, name: String, read_only: bool) -> Effect {
    Box::new(move |model| {
        // A snapshot's data is durable, whatever its origin's was.
        let mut copy = Volume { read_only, ..model[&source].clone() };
        copy.flush();
        model.insert(name, copy);
    })
}

impl Run {
    /// Picks a volume and lets its I/O finish, as is required for some changes.
    fn pick_idle(&mut self, fits: fn(&Volume) -> bool) -> Option<(String, VolumeId)> {
        let name = self.pick(fits)?;
        self.world().land(|_, io| io.volume == name);
        let id = self.world().find(&name).0;
        Some((name, id))
    }

    fn pick_busy(&mut self, fits: fn(&Volume) -> bool) -> Option<(String, VolumeId)> {
        let name = self.pick(fits)?;
        let id = self.world().find(&name).0;
        Some((name, id))
    }

    fn unshare(&mut self, id: VolumeId, what: Unshare) -> Result<(), Error> {
        let mut from = 0;
        while let Some(next) = self.store.unshare(id, what, from)? {
            self.change_data();
            from = next;
        }
        Ok(())
    }

    fn random_operation(&mut self) -> Option<(Result<(), Error>, Effect)> {
        self.last_tag += 1;
        let new = format!("v{}", self.last_tag);
        let sectors = self.rng.usize(1..=WINDOW_CLUSTERS) * self.cluster_sectors();
        let size_bytes = self.offset_of(sectors);
        let has_room = self.world().model.len() < MAX_VOLUMES;
        let made = |result: Result<VolumeId, Error>| result.map(drop);
        Some(match self.rng.u8(if has_room { 0 } else { 8 }..20) {
            0 | 1 if !self.grows_metadata || self.rng.bool() => {
                let methods = [ClearMethod::Unmap, ClearMethod::None, ClearMethod::WriteZeroes];
                let (thin, method) = (self.rng.u8(..3) > 0, self.rng.choice(methods));
                let result = self.store.create_volume(&new, size_bytes, thin, method);
                let volume = Volume { sectors: vec![Allowed::only(0); sectors], read_only: false };
                (made(result), Box::new(move |model| drop(model.insert(new, volume))))
            }
            0..=2 => {
                // The external bdev may end within a cluster.
                let backed = sectors - self.rng.usize(..self.cluster_sectors());
                let tag =
                    |sector| if sector < backed { external_tag(self.offset_of(sector)) } else { 0 };
                let volume = Volume {
                    sectors: (0..sectors).map(tag).map(Allowed::only).collect(),
                    read_only: false,
                };
                let result =
                    self.store.clone_external(uuid::Uuid::max(), self.offset_of(backed), &new);
                (made(result), Box::new(move |model| drop(model.insert(new, volume))))
            }
            3..=5 => {
                let (name, id) = self.pick_busy(|volume| !volume.read_only)?;
                (made(self.store.snapshot(id, &new)), copy_of(name, new, true))
            }
            6 | 7 => {
                let (name, id) = self.pick_busy(|volume| volume.read_only)?;
                (made(self.store.clone_volume(id, &new)), copy_of(name, new, false))
            }
            8..=11 => {
                let (name, id) = self.pick_idle(|_| true)?;
                let result = self.store.delete(&[id]);
                assert!(result.is_ok() || self.has_faults(), "deleting needs no space");
                (result, Box::new(move |model| drop(model.remove(&name))))
            }
            12 => {
                let (name, id) = self.pick_idle(|volume| !volume.read_only)?;
                let resize = move |model: &mut Model| {
                    model.get_mut(&name).unwrap().sectors.resize(sectors, Allowed::only(0))
                };
                (self.store.resize(id, size_bytes), Box::new(resize))
            }
            13 => {
                let (name, id) = self.pick_idle(|volume| !volume.read_only)?;
                let (source, snapshot) = self.pick_busy(|volume| volume.read_only)?;
                (self.store.roll_back(id, snapshot), copy_of(source, name, false))
            }
            14 => {
                let (name, id) = self.pick_idle(|_| true)?;
                let result = self.store.rename_volume(id, &new);
                (
                    result,
                    Box::new(move |model| {
                        let volume = model.remove(&name).unwrap();
                        model.insert(new, volume);
                    }),
                )
            }
            15 => {
                let (name, id) = self.pick_busy(|volume| !volume.read_only)?;
                (self.store.set_read_only(id), copy_of(name.clone(), name, true))
            }
            16..=18 => {
                let (_, id) = self.pick_busy(|_| true)?;
                let what = self.rng.choice([
                    Unshare::Inflate,
                    Unshare::DecoupleParent,
                    Unshare::MergePieces,
                ])?;
                (self.unshare(id, what), Box::new(|_| ()))
            }
            _ => {
                // Now and then by enough for the metadata areas to move.
                let is_small = self.world().disk.size_bytes < 8 << 20;
                let gain = if is_small && self.rng.u8(..40) == 0 {
                    100 << 20
                } else {
                    self.rng.u64(..24) * SECTOR
                };
                self.world().disk.size_bytes += gain;
                (self.store.grow(), Box::new(|_| ()))
            }
        })
    }

    /// Makes a change. If it fails midway, returns the model without it, since either outcome is
    /// valid.
    pub fn operate(&mut self) -> Option<Model> {
        let (result, effect) = self.random_operation()?;
        let before = self.world().model.clone();
        match result {
            Ok(()) => self.tally.operations += 1,
            Err(Error::Device(_)) => assert!(self.has_faults()),
            Err(
                Error::NoSpace { .. } | Error::MetadataFull | Error::NoRoom | Error::Invalid(_),
            ) => return None,
            Err(error) => panic!("{error}"),
        }
        effect(&mut self.world().model);
        result.is_err().then_some(before)
    }
}
