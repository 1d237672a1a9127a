//! Builds the data that the target returns for the Identify command.

use crate::subsystem::{Namespace, Subsystem};
use crate::transport::PAGE_BYTES;
use crate::{Kind, Options};
use fabrics::vendor;
use nvme_spec::dwords::{self, feature};
use nvme_spec::identify::{
    self, IdentifyController, IdentifyNamespace, NamespaceDescriptors, NamespaceList, cns, nidt,
};
use nvme_spec::{Command, Completion, Status, text};
use std::sync::LazyLock;
use uuid::Uuid;
use zerocopy::transmute;

/// NVMe 1.3.
pub const VERSION: u32 = 0x0001_0300;
/// How many Asynchronous Event Requests may be outstanding at once.
pub const MAX_EVENT_REQUESTS: u8 = 4;

/// Distinguishes this process from any other that serves the same subsystem.
static INSTANCE: LazyLock<Uuid> = LazyLock::new(Uuid::new_v4);

/// Returns the data that an Identify command asks for.
pub fn answer(
    command: &Command,
    subsystem: &Subsystem,
    controller_id: u16,
    (kind, options): (Kind, &Options),
) -> Result<[u8; identify::DATA_BYTES], Status> {
    const ZEROES: [u8; identify::DATA_BYTES] = [0; identify::DATA_BYTES];
    let (dwords, nsid): (&dwords::Identify, _) = (command.dwords(), command.nsid.get());
    let found = subsystem.namespaces.get(&nsid);
    Ok(match dwords.cns {
        cns::CONTROLLER => transmute!(controller(subsystem, controller_id, kind, options)),
        _ if subsystem.is_discovery() => return Err(Status::INVALID_FIELD),
        // A valid ID that has no namespace reads as zeroes.
        cns::NAMESPACE if (1..=subsystem.settings.max_namespaces).contains(&nsid) => {
            found.map_or(ZEROES, |found| transmute!(namespace(found)))
        }
        cns::ACTIVE_NAMESPACES if nsid < u32::MAX - 1 => {
            let mut list = NamespaceList::default();
            for (entry, (&id, _)) in
                list.nsids.iter_mut().zip(subsystem.namespaces.range(nsid + 1..))
            {
                entry.set(id);
            }
            transmute!(list)
        }
        cns::NAMESPACE | cns::ACTIVE_NAMESPACES => return Err(Status::INVALID_NAMESPACE),
        cns::NAMESPACE_DESCRIPTORS => {
            transmute!(descriptors(found.ok_or(Status::INVALID_NAMESPACE)?))
        }
        // Zeroes mean that the NVM command set has no further limits.
        cns::COMMAND_SET_CONTROLLER if dwords.csi == 0 => ZEROES,
        _ => return Err(Status::INVALID_FIELD),
    })
}

fn controller(subsystem: &Subsystem, id: u16, kind: Kind, options: &Options) -> IdentifyController {
    use IdentifyController as Id;
    let settings = &subsystem.settings;
    let sgl_types = match kind {
        Kind::Tcp => Id::SGLS_OFFSETS | Id::SGLS_TRANSPORT,
        Kind::Rdma if options.in_capsule_bytes == 0 => Id::SGLS_KEYED,
        Kind::Rdma => Id::SGLS_OFFSETS | Id::SGLS_KEYED,
    };
    let common = Id {
        sn: text::padded(&settings.serial, b' '),
        mn: text::padded(&settings.model, b' '),
        fr: text::padded(env!("CARGO_PKG_VERSION"), b' '),
        mdts: (options.max_io_bytes / PAGE_BYTES).ilog2() as u8,
        cntlid: id.into(),
        ver: VERSION.into(),
        ctratt: Id::CTRATT_128_BIT_HOST_ID.into(),
        aerl: MAX_EVENT_REQUESTS - 1,
        lpa: Id::LPA_EXTENDED_DATA,
        kas: 1.into(),
        maxcmd: options.max_queue_depth.into(),
        sgls: (Id::SGLS_BYTE_ALIGNED | sgl_types).into(),
        subnqn: text::padded(&settings.nqn, 0),
        msdbd: 1,
        ..Id::default()
    };
    if subsystem.is_discovery() {
        return Id {
            oaes: feature::DISCOVERY_EVENTS.into(),
            cntrltype: Id::CNTRLTYPE_DISCOVERY,
            ..common
        };
    }
    Id {
        oaes: feature::NAMESPACE_EVENTS.into(),
        cntrltype: Id::CNTRLTYPE_IO,
        cmic: Id::CMIC_MULTIPLE_PORTS | Id::CMIC_MULTIPLE_CONTROLLERS,
        frmw: Id::FRMW_ONE_READ_ONLY_SLOT,
        // Each has the smallest size in one half of its byte, and the largest in the other.
        sqes: Command::BYTES.ilog2() as u8 * 0x11,
        cqes: Completion::BYTES.ilog2() as u8 * 0x11,
        nn: settings.max_namespaces.into(),
        oncs: (Id::ONCS_DATASET_MANAGEMENT | Id::ONCS_WRITE_ZEROES | Id::ONCS_RESERVATIONS).into(),
        vwc: Id::VWC_PRESENT,
        ioccsz: ((Command::BYTES as u32 + options.in_capsule_bytes) / 16).into(),
        iorcsz: (Completion::BYTES as u32 / 16).into(),
        vs: vendor::ControllerInfo::encode(INSTANCE.into_bytes()),
        ..common
    }
}

fn namespace(namespace: &Namespace) -> IdentifyNamespace {
    const EVERY_TYPE_AND_PERSISTENCE: u8 = 0xff;
    let (spec, size_blocks) = (&namespace.spec, namespace.spec.bdev.size_blocks().into());
    let mut data = IdentifyNamespace {
        nsze: size_blocks,
        ncap: size_blocks,
        nuse: size_blocks,
        nmic: IdentifyNamespace::NMIC_SHARED,
        rescap: EVERY_TYPE_AND_PERSISTENCE,
        dlfeat: IdentifyNamespace::DLFEAT_WRITE_ZEROES_DEALLOCATES,
        nsattr: if namespace.is_read_only() {
            IdentifyNamespace::NSATTR_WRITE_PROTECTED
        } else {
            0
        },
        nguid: spec.nguid,
        eui64: spec.eui64,
        ..Default::default()
    };
    data.lbaf[0].lbads = spec.bdev.block_bytes().ilog2() as u8;
    // NVMe cannot express units that begin elsewhere than at block 0. No atomic write is claimed,
    // since a physical block need not be one.
    let unit = spec.bdev.physical_block().at_most(u64::from(spec.bdev.block_bytes()) << u16::BITS);
    let more_blocks = (unit.size_bytes() / spec.bdev.block_bytes() - 1) as u16;
    if more_blocks > 0 && unit.offset_bytes() == 0 {
        data.nsfeat |= IdentifyNamespace::NSFEAT_PREFERRED_SIZES;
        [data.npwg, data.npwa, data.nows] = [more_blocks.into(); 3];
    }
    data
}

fn descriptors(Namespace { spec, .. }: &Namespace) -> NamespaceDescriptors {
    let ids: [(u8, &[u8]); 3] = [
        (nidt::EUI64, &spec.eui64),
        (nidt::NGUID, &spec.nguid),
        (nidt::UUID, spec.uuid.as_bytes()),
    ];
    NamespaceDescriptors::new(ids.into_iter().filter(|(_, id)| id.iter().any(|&byte| byte != 0)))
}
