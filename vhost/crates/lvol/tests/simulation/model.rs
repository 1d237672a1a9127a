//! What each sector of each volume is allowed to read as. Every sector that is ever written gets
//! a tag of its own, so a foreign or stale one cannot pass for it.

use crate::disk::SECTOR;
use std::collections::BTreeMap;

/// Zero stands for zeroes.
pub type Tag = u64;

pub fn sector_of(tag: Tag) -> Vec<u8> {
    tag.to_le_bytes().repeat(SECTOR as usize / 8)
}

pub fn tag_of(sector: &[u8]) -> Tag {
    let tag = Tag::from_le_bytes(*sector.first_chunk().unwrap());
    assert_eq!(sector, sector_of(tag), "a sector is a mixture");
    tag
}

/// What the external bdev holds.
pub fn external_tag(offset: u64) -> Tag {
    1 << 62 | offset
}

#[derive(Debug, Clone)]
pub struct Allowed {
    /// The values that the sector may have while the power stays on.
    pub now: Vec<Tag>,
    pub after_power_cut: Vec<Tag>,
}

impl Allowed {
    pub fn only(tag: Tag) -> Self {
        Self { now: vec![tag], after_power_cut: vec![tag] }
    }
}

#[derive(Debug, Clone)]
pub struct Volume {
    /// The sectors of the part that the simulation uses, which ends where the volume does.
    pub sectors: Vec<Allowed>,
    pub read_only: bool,
}

impl Volume {
    pub fn flush(&mut self) {
        self.sectors.iter_mut().for_each(|sector| sector.after_power_cut.clone_from(&sector.now));
    }

    /// The device has lost its cache while the store runs on.
    pub fn lose_cache(&mut self) {
        self.sectors.iter_mut().for_each(|sector| sector.now.clone_from(&sector.after_power_cut));
    }
}

/// By name.
pub type Model = BTreeMap<String, Volume>;
