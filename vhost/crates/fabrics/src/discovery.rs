//! The discovery log page: a header, followed by an entry for each address of each subsystem.

use crate::ANY_CONTROLLER;
use nvme_spec::{text, wire_struct};
use std::net::SocketAddr;
use zerocopy::little_endian::{U16, U64};

/// Values of [`Entry::trtype`].
pub const RDMA: u8 = 1;
pub const TCP: u8 = 3;

wire_struct! {
    pub struct Header (1024 bytes) {
        /// Changes whenever the log does, so a host can tell that it read parts of two versions.
        0 => genctr: U64,
        /// Number of entries.
        8 => numrec: U64,
        16 => recfmt: U16,
        18 => rsvd18: [u8; 1006],
    }

    pub struct Entry (1024 bytes) {
        /// Transport type.
        0 => trtype: u8,
        /// Address family.
        1 => adrfam: u8,
        /// Subsystem type.
        2 => subtype: u8,
        /// Transport requirements.
        3 => treq: u8,
        4 => portid: U16,
        6 => cntlid: U16,
        /// The most entries in an admin queue.
        8 => asqsz: U16,
        10 => rsvd10: [u8; 22],
        /// The port number, as text.
        32 => trsvcid: [u8; 32],
        64 => rsvd64: [u8; 192],
        256 => subnqn: [u8; 256],
        /// The IP address, as text.
        512 => traddr: [u8; 256],
        /// For RDMA, the queue pair's type, the provider's type and the connection manager.
        768 => rdma_qptype: u8,
        769 => rdma_prtype: u8,
        770 => rdma_cms: u8,
        771 => other771: [u8; 253],
    }
}

impl Entry {
    /// The entry for a subsystem that has namespaces and creates its controllers on demand.
    pub fn new(trtype: u8, address: SocketAddr, portid: u16, subnqn: &str, asqsz: u16) -> Self {
        const IPV4: u8 = 1;
        const IPV6: u8 = 2;
        const NVM_SUBSYSTEM: u8 = 2;
        const SECURE_CHANNEL_NOT_REQUIRED: u8 = 2;
        const RELIABLE_CONNECTED: u8 = 1;
        const ANY_PROVIDER: u8 = 1;
        const RDMA_CM: u8 = 1;
        let if_rdma = |value| if trtype == RDMA { value } else { 0 };
        Self {
            trtype,
            adrfam: if address.is_ipv4() { IPV4 } else { IPV6 },
            subtype: NVM_SUBSYSTEM,
            treq: SECURE_CHANNEL_NOT_REQUIRED,
            portid: portid.into(),
            cntlid: ANY_CONTROLLER.into(),
            asqsz: asqsz.into(),
            trsvcid: text::padded(&address.port().to_string(), b' '),
            subnqn: text::padded(subnqn, 0),
            traddr: text::padded(&address.ip().to_string(), b' '),
            rdma_qptype: if_rdma(RELIABLE_CONNECTED),
            rdma_prtype: if_rdma(ANY_PROVIDER),
            rdma_cms: if_rdma(RDMA_CM),
            ..Self::default()
        }
    }
}
