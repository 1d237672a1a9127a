//! Penstock's extensions, in the fields and ranges that the specification reserves for vendors.

use nvme_spec::identify::IdentifyController;
use nvme_spec::wire_struct;
use zerocopy::{transmute, transmute_ref};

wire_struct! {
    /// The vendor-specific part of Identify Controller.
    pub struct ControllerInfo (1024 bytes) {
        0 => signature: [u8; 8],
        8 => rsvd8: [u8; 8],
        /// Differs for each target process. If it is zero, the target has neither the feature nor
        /// the log page below.
        16 => instance: [u8; 16],
        32 => rsvd32: [u8; 992],
    }
}

impl ControllerInfo {
    /// Promises that Write and Write Zeroes honour FUA, and that a deallocation is passed to the
    /// bdev as an unmap.
    const SIGNATURE: [u8; 8] = *b"Penstock";

    pub fn encode(instance: [u8; 16]) -> [u8; Self::BYTES] {
        transmute!(Self { signature: Self::SIGNATURE, instance, ..Self::default() })
    }

    /// Returns `None` unless the controller belongs to a Penstock target.
    pub fn of(controller: &IdentifyController) -> Option<&Self> {
        let info: &Self = transmute_ref!(&controller.vs);
        (info.signature == Self::SIGNATURE).then_some(info)
    }
}

/// Setting this feature disconnects the host's other controllers that have I/O queues. The host's
/// new commands then wait until the writes of those controllers have completed.
pub const END_OTHER_CONTROLLERS: u8 = 0xc0;

/// A log page with the NQN of the host that holds a namespace's reservation, padded with zeroes.
pub const HOLDER_LOG: u8 = 0xc0;
pub const HOLDER_LOG_BYTES: usize = 256;

/// An initiator ends its host identifier with these bytes if it holds and retries the writes that
/// find no space. The target then fails such a write at once, instead of holding it.
pub const HOLDS_WRITES_MARK: [u8; 4] = *b"PNST";
