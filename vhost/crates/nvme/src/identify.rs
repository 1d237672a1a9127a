//! Reads a drive's identity (5.15) and health (5.14.1.2). The drive is not trusted, so each value
//! is checked before it is used.

use crate::Error;
use crate::quirks::Quirks;
use crate::transport::Admin;
use nvme_spec::dwords::feature;
use nvme_spec::identify::{
    IdentifyController, IdentifyNamespace, NamespaceDescriptors, NamespaceList, cns, nidt,
};
use nvme_spec::log::{HealthLog, lid};
use nvme_spec::{ALL_NAMESPACES, Command, text};
use serde::Serialize;
use uuid::Uuid;
use zerocopy::little_endian::U128;
use zerocopy::{FromBytes, IntoBytes};

pub const PAGE_BYTES: usize = 4096;
/// Each namespace gets 2^54 bytes (16 PiB) of the controller's range of offsets.
pub const NAMESPACE_SHIFT: u32 = 54;
const MAX_NAMESPACES: usize = 256;
/// The transfer limit for a drive that states none or a larger one, as a power of two of pages. One
/// page of PRP entries easily covers it.
const MAX_TRANSFER_SHIFT: u8 = 8;
const MAX_WRITE_UNIT_BYTES: u64 = 1 << 20;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Identity {
    pub serial: String,
    pub model: String,
    pub firmware: String,
    pub max_transfer_bytes: usize,
    pub has_sgl: bool,
    /// Whether completed writes may lie in a volatile cache.
    pub has_cache: bool,
    /// Whether a flush must reach the drive. A remote one always does.
    pub needs_flush: bool,
    /// Whether it can report changes to its namespaces.
    pub has_namespace_events: bool,
    pub quirks: Quirks,
    pub namespaces: Vec<Namespace>,
    /// The IDs of those that were left out.
    pub unusable_namespaces: Vec<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Namespace {
    pub id: u32,
    /// Where the namespace starts in the controller's range of offsets.
    pub base_bytes: u64,
    pub block_shift: u8,
    pub size_blocks: u64,
    pub read_only: bool,
    pub uuid: Uuid,
    pub has_write_zeroes: bool,
    /// The smallest write for which the drive need not read first.
    pub write_unit_bytes: u32,
    /// Whether it supports deallocation, and deallocated blocks read as zeroes, as ones or as their
    /// old data.
    pub deallocates: bool,
    /// Whether Write Zeroes can deallocate.
    pub zeroes_deallocate: bool,
    /// RESCAP, which has a bit for each type of reservation.
    pub reservation_capabilities: u8,
}

impl Namespace {
    pub fn block_bytes(&self) -> u32 {
        1 << self.block_shift
    }

    /// Whether this namespace can serve everything that `was` did.
    pub(crate) fn covers(&self, was: &Self) -> bool {
        (self.id, self.uuid, self.block_shift) == (was.id, was.uuid, was.block_shift)
            && self.size_blocks >= was.size_blocks
            && self.has_write_zeroes >= was.has_write_zeroes
            && self.deallocates >= was.deallocates
            && self.zeroes_deallocate >= was.zeroes_deallocate
    }
}

/// Why a namespace cannot become a bdev.
#[derive(Debug, thiserror::Error)]
enum Unusable {
    #[error("it is zoned or holds no blocks")]
    OtherCommandSet,
    #[error("it has metadata in its blocks; format it without, as with `nvme format`")]
    Metadata,
    #[error("it has a block size or capacity that is not supported")]
    Geometry,
}

/// Sends an Identify command. `T` is the structure that `cns` selects.
pub(crate) fn read<T: FromBytes + IntoBytes>(
    transport: &mut impl Admin,
    cns: u8,
    nsid: u32,
) -> Result<T, Error> {
    let mut data = T::new_zeroed();
    transport.admin(Command::identify(cns, nsid), data.as_mut_bytes())?;
    Ok(data)
}

/// The namespace's NGUID followed by its EUI-64. Either may be all zeroes.
fn unique_ids(data: &IdentifyNamespace) -> Vec<u8> {
    [&data.nguid[..], &data.eui64].concat()
}

/// Drives state this from revision 1.4 on. An older one shows it by rating a format with larger
/// blocks as faster, or by writing a whole page atomically.
fn write_unit_bytes(data: &IdentifyNamespace, controller: &IdentifyController) -> u32 {
    let (has, format) = (|feature: u8| data.nsfeat & feature != 0, data.format());
    // An inactive namespace has no valid block size.
    let bytes =
        |shift: u8, blocks_minus_one: u16| (u64::from(blocks_minus_one) + 1) << shift.min(16);
    let unit_bytes = if has(IdentifyNamespace::NSFEAT_PREFERRED_SIZES) {
        bytes(format.lbads, data.npwg.get())
    } else {
        let formats = data.lbaf.iter().take(usize::from(data.nlbaf) + 1);
        let faster = formats.filter(|it| it.lbads > format.lbads && it.rp & 3 < format.rp & 3);
        let has_own = has(IdentifyNamespace::NSFEAT_ATOMICS) && data.nawupf != 0;
        let atomic = if has_own { data.nawupf } else { controller.awupf };
        let atomic_bytes = bytes(format.lbads, atomic.get()).min(PAGE_BYTES as u64);
        faster.map(|it| bytes(it.lbads, 0)).min().unwrap_or(atomic_bytes)
    };
    unit_bytes.clamp(bytes(format.lbads, 0), MAX_WRITE_UNIT_BYTES) as u32
}

/// Turns a refusal into `None`, for optional commands that an older drive may not support.
pub(crate) fn unless_refused<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(Error::Refused { .. }) => Ok(None),
        other => other.map(Some),
    }
}

impl Identity {
    pub(crate) fn read(transport: &mut impl Admin) -> Result<Self, Error> {
        let controller: IdentifyController = read(transport, cns::CONTROLLER, 0)?;
        let transfer_shift = match controller.mdts {
            0 => MAX_TRANSFER_SHIFT,
            shift => shift.min(MAX_TRANSFER_SHIFT),
        };
        let mut identity = Self {
            serial: text::printable(&controller.sn),
            model: text::printable(&controller.mn),
            firmware: text::printable(&controller.fr),
            max_transfer_bytes: PAGE_BYTES << transfer_shift,
            has_sgl: controller.supports_sgls(),
            has_cache: controller.has_volatile_cache(),
            needs_flush: controller.has_volatile_cache() || transport.subsystem().is_some(),
            has_namespace_events: controller.oaes.get() & feature::NAMESPACE_EVENTS != 0,
            quirks: transport.quirks(),
            namespaces: Vec::new(),
            unusable_namespaces: Vec::new(),
        };
        let mut ids: Vec<u32> =
            match unless_refused(read::<NamespaceList>(transport, cns::ACTIVE_NAMESPACES, 0))? {
                Some(list) => list.nsids[..MAX_NAMESPACES].iter().map(|id| id.get()).collect(),
                None => (1..=controller.nn.get()).take(MAX_NAMESPACES).collect(),
            };
        ids.retain(|id| ![0, ALL_NAMESPACES].contains(id));
        ids.sort_unstable();
        ids.dedup();
        for id in ids {
            let Some(description) = unless_refused(read(transport, cns::NAMESPACE, id))? else {
                continue;
            };
            // Some older drives mishandle this command, and none of them has another command set.
            let descriptors: Option<NamespaceDescriptors> = match transport.has_other_command_sets()
            {
                true => unless_refused(read(transport, cns::NAMESPACE_DESCRIPTORS, id))?,
                false => None,
            };
            let namespace = match descriptors.as_ref().and_then(|list| list.find(nidt::COMMAND_SET))
            {
                Some([1..=u8::MAX, ..]) => Err(Unusable::OtherCommandSet),
                _ => identity.namespace(id, &description, &controller),
            };
            match namespace {
                Ok(mut namespace) => {
                    if let Some(nqn) = transport.subsystem() {
                        namespace.uuid = identity.remote_uuid(nqn, id, &description, descriptors);
                        // A target may pass a deallocation to a device that promises nothing.
                        namespace.deallocates &= description.deallocated_blocks_read_zeroes();
                    }
                    identity.namespaces.extend(Some(namespace).filter(|it| it.size_blocks > 0))
                }
                Err(why) => {
                    identity.unusable_namespaces.push(id);
                    tracing::warn!("namespace {id} of drive {} is left out: {why}", identity.serial)
                }
            }
        }
        Ok(identity)
    }

    /// Derives the UUID of a namespace on a fabric. A target may invent a new serial number at each
    /// start, so the serial number is used only if the namespace has no identifier of its own.
    fn remote_uuid(
        &self,
        nqn: &str,
        id: u32,
        data: &IdentifyNamespace,
        descriptors: Option<NamespaceDescriptors>,
    ) -> Uuid {
        let ids = unique_ids(data);
        let names = [descriptors.as_ref().and_then(|list| list.find(nidt::UUID)), Some(&ids[..])];
        let name = names.into_iter().flatten().find(|name| name.iter().any(|&byte| byte != 0));
        let name =
            [format!("{nqn} {id}").as_bytes(), name.unwrap_or(self.serial.as_bytes())].concat();
        Uuid::new_v5(&Uuid::NAMESPACE_OID, &name)
    }

    /// Whether this drive can serve everything that `old` did. A reset may bring new firmware, and
    /// namespaces that were added or have grown.
    pub(crate) fn covers(&self, old: &Self) -> bool {
        self.max_transfer_bytes >= old.max_transfer_bytes
            && self.needs_flush <= old.needs_flush
            && old.namespaces.iter().all(|was| self.namespaces.iter().any(|now| now.covers(was)))
    }

    fn namespace(
        &self,
        id: u32,
        data: &IdentifyNamespace,
        controller: &IdentifyController,
    ) -> Result<Namespace, Unusable> {
        let (block_shift, size_blocks) = (data.format().lbads, data.nsze.get());
        if data.format().ms != 0 {
            return Err(Unusable::Metadata);
        }
        let fits = || {
            1 << block_shift <= self.max_transfer_bytes
                && size_blocks >> (NAMESPACE_SHIFT - u32::from(block_shift)) == 0
        };
        if size_blocks > 0 && !((9..=16).contains(&block_shift) && fits()) {
            return Err(Unusable::Geometry);
        }
        let has_write_zeroes = controller.supports(IdentifyController::ONCS_WRITE_ZEROES);
        let reads_zeroes = data.deallocated_blocks_read_zeroes();
        // Many drives share one NGUID or EUI-64, so the serial number is included too.
        let name =
            [format!("{} {} {id}", self.model, self.serial).as_bytes(), &unique_ids(data)].concat();
        Ok(Namespace {
            id,
            base_bytes: (self.namespaces.len() as u64) << NAMESPACE_SHIFT,
            block_shift,
            size_blocks,
            read_only: data.nsattr & IdentifyNamespace::NSATTR_WRITE_PROTECTED != 0,
            uuid: Uuid::new_v5(&Uuid::NAMESPACE_OID, &name),
            has_write_zeroes,
            write_unit_bytes: write_unit_bytes(data, controller),
            reservation_capabilities: data.rescap,
            deallocates: controller.supports(IdentifyController::ONCS_DATASET_MANAGEMENT),
            zeroes_deallocate: has_write_zeroes
                && reads_zeroes
                && data.dlfeat & IdentifyNamespace::DLFEAT_WRITE_ZEROES_DEALLOCATES != 0,
        })
    }
}

/// The health log, under SPDK's names.
#[derive(Debug, Clone, Serialize)]
pub struct Health {
    pub critical_warning: u8,
    pub temperature_celsius: i64,
    pub available_spare_percentage: u8,
    pub available_spare_threshold_percentage: u8,
    pub percentage_used: u8,
    pub data_units_read: u64,
    pub data_units_written: u64,
    pub host_read_commands: u64,
    pub host_write_commands: u64,
    pub controller_busy_time: u64,
    pub power_cycles: u64,
    pub power_on_hours: u64,
    pub unsafe_shutdowns: u64,
    pub media_errors: u64,
    pub num_err_log_entries: u64,
    pub warning_temperature_time_minutes: u64,
    pub critical_composite_temperature_time_minutes: u64,
}

impl Health {
    pub(crate) fn read(transport: &mut impl Admin) -> Result<Self, Error> {
        let mut log = HealthLog::default();
        let command = Command::get_log_page(lid::HEALTH, ALL_NAMESPACES, HealthLog::BYTES);
        transport.admin(command, log.as_mut_bytes())?;
        let low_half = |counter: U128| counter.get() as u64;
        Ok(Self {
            critical_warning: log.critical_warning,
            temperature_celsius: i64::from(log.composite_temperature.get()) - 273,
            available_spare_percentage: log.available_spare,
            available_spare_threshold_percentage: log.available_spare_threshold,
            percentage_used: log.percentage_used,
            data_units_read: low_half(log.data_units_read),
            data_units_written: low_half(log.data_units_written),
            host_read_commands: low_half(log.host_read_commands),
            host_write_commands: low_half(log.host_write_commands),
            controller_busy_time: low_half(log.controller_busy_time),
            power_cycles: low_half(log.power_cycles),
            power_on_hours: low_half(log.power_on_hours),
            unsafe_shutdowns: low_half(log.unsafe_shutdowns),
            media_errors: low_half(log.media_errors),
            num_err_log_entries: low_half(log.error_log_entries),
            warning_temperature_time_minutes: log.warning_temperature_time.into(),
            critical_composite_temperature_time_minutes: log.critical_temperature_time.into(),
        })
    }
}
