//! The simulated controller's storage and I/O commands.

use super::cache::Cache;
use super::config::{Config, Support, Trim};
use crate::Error;
use crate::identify::PAGE_BYTES;
use dma::iommu::{Iova, View};
use dma::{Mapping, SegmentMut};
use nvme_spec::dwords::{DatasetRange, ReadWrite};
use nvme_spec::{Command, SglDescriptor, Status, opcode};
use serde_json::{Value, json};
use zerocopy::FromBytes;
use zerocopy::little_endian::U64;

const PAGE: u64 = PAGE_BYTES as u64;

/// Counts of the commands and flags whose effect a test cannot see in the data.
#[derive(Clone, Copy, Default)]
pub struct CommandCounts {
    /// One count for each namespace.
    flushes: [u64; 16],
    fua: u64,
    sgl: u64,
    trims: u64,
    /// The rest are counted only by a drive that has latency or drops writes.
    pub writes: u64,
    /// Reads and writes that cross a multiple of MDTS, which some drives are slow at.
    pub crossings: u64,
}

impl CommandCounts {
    pub fn total(all: impl Iterator<Item = Self>) -> Value {
        let all: Vec<_> = all.collect();
        let sum = |pick: &dyn Fn(&Self) -> u64| all.iter().map(pick).sum::<u64>();
        let flushes: Value = (0..16).map(|index| sum(&|seen| seen.flushes[index])).collect();
        json!({
            "flushes": flushes,
            "fua": sum(&|seen| seen.fua),
            "sgl": sum(&|seen| seen.sgl),
            "trims": sum(&|seen| seen.trims),
            "writes": sum(&|seen| seen.writes),
            "crossings": sum(&|seen| seen.crossings),
        })
    }
}

pub struct Media {
    config: Config,
    /// All namespaces, one after the other.
    data: Option<Mapping>,
    cache: Option<Cache>,
}

fn host_memory(view: &View, address: u64, len_bytes: u64) -> Result<SegmentMut<'static>, Status> {
    // SAFETY: the driver keeps a command's memory until the command has completed.
    let found = unsafe { view.locate(Iova(address), len_bytes as usize) };
    found.filter(|_| address.is_multiple_of(4)).ok_or(Status::DATA_TRANSFER_ERROR)
}

/// Copies a structure out of the host's memory.
fn load<T: FromBytes>(view: &View, address: u64) -> Result<T, Status> {
    Ok(host_memory(view, address, size_of::<T>() as u64)?
        .load(0)
        .expect("the segment has that length"))
}

/// Follows a command's PRP entries or SGL, and passes each range of its data to `visit`. A list may
/// be at most one page long.
fn for_each_range(
    command: &Command,
    view: &View,
    len_bytes: u64,
    mut visit: impl FnMut(SegmentMut<'_>),
) -> Result<(), Status> {
    let mut left = len_bytes;
    if command.flags == Command::USES_SGL {
        let list = command.dptr.as_sgl();
        let (start, list_bytes) = (list.address.get(), u64::from(list.length.get()));
        if list.identifier != SglDescriptor::LAST_SEGMENT
            || list.rsvd12 != [0; 3]
            || list_bytes > PAGE
        {
            return Err(Status::INVALID_FIELD);
        }
        for address in (start..start + list_bytes).step_by(SglDescriptor::BYTES) {
            let block: SglDescriptor = load(view, address)?;
            let len = u64::from(block.length.get());
            let is_data = block.identifier == SglDescriptor::DATA_BLOCK && block.rsvd12 == [0; 3];
            if !is_data || !len.is_multiple_of(4) || len > left {
                return Err(Status::INVALID_FIELD);
            }
            visit(host_memory(view, block.address.get(), len)?);
            left -= len;
        }
        return if left == 0 { Ok(()) } else { Err(Status::INVALID_FIELD) };
    }
    let (first, second) = (command.dptr.prp1.get(), command.dptr.prp2.get());
    let len = left.min(PAGE - first % PAGE);
    visit(host_memory(view, first, len)?);
    left -= len;
    let is_listed = left > PAGE;
    for index in 0..left.div_ceil(PAGE) {
        let page = if is_listed { load::<U64>(view, second + index * 8)?.get() } else { second };
        if !page.is_multiple_of(PAGE) || index >= PAGE / 8 {
            return Err(Status::INVALID_FIELD);
        }
        visit(host_memory(view, page, (left - index * PAGE).min(PAGE))?);
    }
    Ok(())
}

impl Media {
    pub fn new(config: Config) -> Result<Self, Error> {
        let mib = config.size_mib * config.namespaces;
        let map = |is_wanted: bool| {
            let mapping = is_wanted.then(|| Mapping::anonymous((mib << 20) as usize)).transpose();
            mapping.map_err(|cause| dma::Error::NoMemory { mib, cause })
        };
        let cache = map(config.data && config.cache)?.map(Cache::new);
        Ok(Self { config, data: map(config.data)?, cache })
    }

    /// The cache and all the data, if the drive has a cache.
    #[inline]
    fn cached(&self) -> Option<(&Cache, SegmentMut<'_>)> {
        Some((self.cache.as_ref()?, self.data.as_ref()?.as_segment()))
    }

    pub(super) fn save_cache(&self) {
        self.cached().into_iter().for_each(|(cache, data)| cache.flush(data, 0..data.len()));
    }

    pub(super) fn lose_cache(&self) {
        self.cached().into_iter().for_each(|(cache, data)| cache.lose(data));
    }

    #[cold]
    fn flush(&self, index: u64, seen: &mut CommandCounts) {
        seen.flushes[index as usize] += 1;
        if let Some((cache, data)) = self.cached() {
            let size_bytes = (self.config.size_mib << 20) as usize;
            let start = index as usize * size_bytes;
            cache.flush(data, start..start + size_bytes);
        }
    }

    /// Leaves a change of `range` in the cache, unless its command has FUA.
    #[inline]
    fn note_change(&self, range: Option<SegmentMut<'_>>, has_fua: bool, seen: &mut CommandCounts) {
        seen.fua += u64::from(has_fua);
        if let (Some((cache, data)), Some(range)) = (self.cached(), range) {
            let start = range.as_ptr().addr() - data.as_ptr().addr();
            let range = start..start + range.len();
            if has_fua { cache.write_through(data, range) } else { cache.hold(range) }
        }
    }

    #[cold]
    fn trim(
        &self,
        index: u64,
        range: DatasetRange,
        seen: &mut CommandCounts,
    ) -> Result<(), Status> {
        seen.trims += 1;
        let blocks = self.blocks(index, range.slba.get(), range.nlb.get().into())?;
        match blocks {
            Some(blocks) if self.config.trim == Trim::Ones => {
                for offset in (0..blocks.len()).step_by(512) {
                    blocks.split_at(offset).1.write(&[0xff; 512]);
                }
            }
            _ => blocks.into_iter().for_each(SegmentMut::zero),
        }
        self.note_change(blocks, false, seen);
        Ok(())
    }

    /// The memory of these blocks, or `None` if the controller stores no data.
    #[inline]
    fn blocks(&self, index: u64, lba: u64, blocks: u64) -> Result<Option<SegmentMut<'_>>, Status> {
        let (size_bytes, block_bytes) = (self.config.size_mib << 20, self.config.block_bytes);
        if lba.saturating_add(blocks).saturating_mul(block_bytes) > size_bytes {
            return Err(Status::LBA_OUT_OF_RANGE);
        }
        let (offset, len) = (index * size_bytes + lba * block_bytes, blocks * block_bytes);
        Ok(self.data.as_ref().and_then(|data| data.as_segment().get(offset as usize, len as usize)))
    }

    #[inline]
    pub(super) fn execute(
        &self,
        command: &Command,
        view: &View,
        seen: &mut CommandCounts,
    ) -> Result<(), Status> {
        let index = u64::from(command.nsid.get()).wrapping_sub(1);
        let dwords: &ReadWrite = command.dwords();
        let (lba, blocks) = (dwords.slba.get(), dwords.blocks());
        let is_too_long = blocks * self.config.block_bytes > self.config.mdts_kib << 10;
        match command.opcode {
            _ if index >= self.config.namespaces => return Err(Status::INVALID_NAMESPACE),
            opcode::READ | opcode::WRITE | opcode::WRITE_ZEROES if is_too_long => {
                return Err(Status::INVALID_FIELD);
            }
            opcode::READ | opcode::WRITE => {
                if let Some(range) = self.blocks(index, lba, blocks)? {
                    self.transfer(command, view, range, seen)?;
                }
            }
            opcode::FLUSH => self.flush(index, seen),
            opcode::WRITE_ZEROES
                if self.config.erase && self.config.write_zeroes == Support::On =>
            {
                let range = self.blocks(index, lba, blocks)?;
                range.into_iter().for_each(SegmentMut::zero);
                self.note_change(range, dwords.has(ReadWrite::FUA), seen);
            }
            opcode::DATASET_MANAGEMENT
                if self.config.erase && self.config.trim != Trim::Refused =>
            {
                self.trim(index, load(view, command.dptr.prp1.get())?, seen)?;
            }
            _ => return Err(Status::INVALID_OPCODE),
        }
        Ok(())
    }

    #[inline(never)]
    fn transfer(
        &self,
        command: &Command,
        view: &View,
        mut range: SegmentMut<'_>,
        seen: &mut CommandCounts,
    ) -> Result<(), Status> {
        let uses_sgl = command.flags == Command::USES_SGL;
        if uses_sgl && self.config.sgl != Support::On {
            return Err(Status::INVALID_FIELD);
        }
        seen.sgl += u64::from(uses_sgl);
        let whole = range;
        for_each_range(command, view, range.len() as u64, |host_memory| {
            let (part, rest) = range.split_at(host_memory.len());
            if command.opcode == opcode::READ {
                host_memory.copy_from(part)
            } else {
                part.copy_from(host_memory)
            }
            range = rest;
        })?;
        if command.opcode == opcode::WRITE {
            self.note_change(Some(whole), command.dwords::<ReadWrite>().has(ReadWrite::FUA), seen);
        }
        Ok(())
    }
}
