//! A block device as all threads see it, and the claims that keep its users apart: a bdev has
//! one writer, or any number of readers.

use crate::histogram::Histogram;
use crate::limits::Limits;
use crate::quiesce::Quiescer;
use crate::stats::{ChannelCounters, Stats};
use crate::{Backend, Capabilities, DataLocation, DriveId, Error, PhysicalBlock, Route, route};
use std::any::Any;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use uuid::Uuid;

pub(crate) const MAX_NAME_BYTES: usize = 255;
pub(crate) const MAX_BLOCK_BYTES: u32 = 65536;

#[derive(Debug, Clone)]
pub struct Spec {
    pub name: String,
    /// A random one is made if there is none.
    pub uuid: Option<Uuid>,
    pub block_bytes: u32,
    pub size_blocks: u64,
    pub read_only: bool,
}

pub(crate) fn check_name(name: &str, kind: &'static str) -> Result<(), Error> {
    if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
        return Err(Error::BadName { name: name.into(), kind });
    }
    Ok(())
}

impl Spec {
    /// Checks the spec and returns the size in bytes.
    pub fn size_bytes(&self) -> Result<u64, Error> {
        let Self { name, block_bytes, size_blocks, .. } = self;
        check_name(name, "bdev")?;
        if !block_bytes.is_power_of_two() || !(512..=MAX_BLOCK_BYTES).contains(block_bytes) {
            return Err(Error::BadBlockSize { bdev: name.clone(), block_bytes: *block_bytes });
        }
        match size_blocks.checked_mul(u64::from(*block_bytes)) {
            Some(bytes) if bytes > 0 && bytes <= i64::MAX as u64 => Ok(bytes),
            _ => Err(Error::BadSize { bdev: name.clone(), size_blocks: *size_blocks }),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

#[derive(Default)]
struct Claims {
    holders: Vec<(String, Access)>,
    /// Set once the bdev has left the registry.
    deleted: bool,
}

pub struct Bdev {
    /// Unlike a name, an id is never used twice.
    id: u64,
    name: String,
    uuid: Uuid,
    block_bytes: u32,
    size_bytes: AtomicU64,
    read_only: AtomicBool,
    alias: Mutex<Option<String>>,
    backend: Box<dyn Backend>,
    claims: Mutex<Claims>,
    counters: Mutex<ChannelCounters>,
    limits: Limits,
    quiescer: Arc<Quiescer>,
}

impl Bdev {
    pub fn new(spec: Spec, backend: impl Backend) -> Result<Arc<Self>, Error> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        assert_eq!(
            backend.capabilities().location == DataLocation::Bases,
            !backend.bases().is_empty(),
            "a bdev has bases exactly if its data is on them"
        );
        Ok(Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            size_bytes: spec.size_bytes()?.into(),
            name: spec.name,
            uuid: spec.uuid.filter(|uuid| !uuid.is_nil()).unwrap_or_else(Uuid::new_v4),
            block_bytes: spec.block_bytes,
            read_only: spec.read_only.into(),
            alias: Mutex::default(),
            backend: Box::new(backend),
            claims: Mutex::default(),
            counters: Mutex::default(),
            limits: Limits::default(),
            quiescer: Arc::default(),
        }))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn uuid(&self) -> Uuid {
        self.uuid
    }

    /// A power of two.
    pub fn block_bytes(&self) -> u32 {
        self.block_bytes
    }

    /// Its size and its offset are both whole logical blocks.
    pub fn physical_block(&self) -> PhysicalBlock {
        let is_whole = |block: &PhysicalBlock| {
            (block.size_bytes() | block.offset_bytes()).is_multiple_of(self.block_bytes)
        };
        let stated = self.backend.physical_block().filter(is_whole);
        stated.unwrap_or(PhysicalBlock::aligned(self.block_bytes))
    }

    pub fn drive(&self) -> DriveId {
        self.backend.drive().unwrap_or(DriveId::Bdev(self.id))
    }

    pub fn numa_node(&self) -> Option<u32> {
        self.backend.numa_node()
    }

    pub fn size_bytes(&self) -> u64 {
        self.size_bytes.load(Relaxed)
    }

    /// The size must be whole blocks. A bdev must not shrink while it has channels.
    pub fn set_size_bytes(&self, size_bytes: u64) {
        self.size_bytes.store(size_bytes, Relaxed);
        self.backend.resized(size_bytes);
    }

    pub fn size_blocks(&self) -> u64 {
        self.size_bytes() / u64::from(self.block_bytes)
    }

    pub fn read_only(&self) -> bool {
        self.read_only.load(Relaxed)
    }

    /// Open channels do not notice, so the backend must refuse writes itself.
    pub fn set_read_only(&self) {
        self.read_only.store(true, Relaxed);
    }

    pub fn alias(&self) -> Option<String> {
        self.alias.lock().unwrap().clone()
    }

    pub(crate) fn replace_alias(&self, alias: Option<String>) -> Option<String> {
        std::mem::replace(&mut self.alias.lock().unwrap(), alias)
    }

    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    pub fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    /// The backend, if it is a `B`.
    pub fn backend_as<B: Backend>(&self) -> Option<&B> {
        (&*self.backend as &dyn Any).downcast_ref()
    }

    pub fn capabilities(&self) -> Capabilities {
        self.backend.capabilities()
    }

    /// Whether the data outlives the process, here or on every base.
    pub fn is_persistent(&self) -> bool {
        match self.capabilities().location {
            DataLocation::Memory | DataLocation::Nowhere => false,
            DataLocation::Persistent => true,
            DataLocation::Bases => self.bases().iter().all(|base| base.is_persistent()),
        }
    }

    /// The bdevs that this one is built on directly.
    pub fn bases(&self) -> &[Arc<Self>] {
        self.backend.bases()
    }

    /// This bdev, then all that it is built on, depth first. Each comes once.
    pub fn stack(&self) -> impl Iterator<Item = &Self> {
        let (mut found, mut to_visit) = (Vec::<&Self>::new(), vec![self]);
        while let Some(bdev) = to_visit.pop() {
            if found.iter().all(|earlier| earlier.id != bdev.id) {
                found.push(bdev);
                to_visit.extend(bdev.bases().iter().rev().map(|base| &**base));
            }
        }
        found.into_iter()
    }

    /// Includes the requests to bdevs built on this one.
    pub fn stats(&self) -> Stats {
        self.counters().total()
    }

    /// The latencies of the successful reads, and of the writes, that [`Self::stats`] counts.
    pub fn histograms(&self) -> [Histogram; 2] {
        self.counters().histograms()
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub(crate) fn counters(&self) -> MutexGuard<'_, ChannelCounters> {
        self.counters.lock().unwrap()
    }

    pub(crate) fn quiescer(&self) -> &Arc<Quiescer> {
        &self.quiescer
    }

    /// The calling reactor's route to the device. It is for a bdev that only adds an offset, or to
    /// keep the queue open. To submit requests, open a [`Channel`](crate::Channel).
    pub fn route(&self) -> Result<Route, Error> {
        route::resolve(self).map(|(route, _)| route)
    }

    /// `holder` ends the sentence "the bdev is claimed by …".
    pub fn claim(self: &Arc<Self>, holder: String, access: Access) -> Result<Claim, Error> {
        let access = if self.read_only() { Access::Read } else { access };
        let mut claims = self.claims.lock().unwrap();
        if claims.deleted {
            return Err(Error::NotFound(self.name.clone()));
        }
        match claims.holders.first() {
            Some((other, held)) if access == Access::Write || *held == Access::Write => {
                Err(Error::Claimed { bdev: self.name.clone(), holder: other.clone() })
            }
            _ => {
                claims.holders.push((holder.clone(), access));
                Ok(Claim { bdev: self.clone(), holder, access })
            }
        }
    }

    pub fn holders(&self) -> Vec<(String, Access)> {
        self.claims.lock().unwrap().holders.clone()
    }

    /// Closes all of `bdevs` to new claims, or none of them if one is claimed.
    pub(crate) fn mark_deleted(bdevs: &[Arc<Self>]) -> Result<(), Error> {
        let mut locked: Vec<_> = bdevs.iter().map(|bdev| bdev.claims.lock().unwrap()).collect();
        for (bdev, claims) in bdevs.iter().zip(&locked) {
            if let Some((holder, _)) = claims.holders.first() {
                return Err(Error::Claimed { bdev: bdev.name.clone(), holder: holder.clone() });
            }
        }
        locked.iter_mut().for_each(|claims| claims.deleted = true);
        Ok(())
    }
}

/// The right to use a bdev. It also keeps the bdev from being deleted.
pub struct Claim {
    bdev: Arc<Bdev>,
    holder: String,
    access: Access,
}

impl Claim {
    pub fn bdev(&self) -> &Arc<Bdev> {
        &self.bdev
    }

    pub fn read_only(&self) -> bool {
        self.access == Access::Read
    }

    pub fn rename(&mut self, holder: String) {
        let holders = &mut self.bdev.claims.lock().unwrap().holders;
        let listed = holders.iter_mut().find(|(listed, _)| *listed == self.holder);
        listed.expect("a claim is listed").0.clone_from(&holder);
        self.holder = holder;
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let holders = &mut self.bdev.claims.lock().unwrap().holders;
        let index = holders.iter().position(|(holder, _)| *holder == self.holder);
        holders.remove(index.expect("a claim is listed"));
    }
}
