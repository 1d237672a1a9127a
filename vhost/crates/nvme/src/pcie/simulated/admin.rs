//! The simulated controller's admin commands.

use super::{MAX_QUEUES, Ring, SimulatedController};
use dma::iommu::{Iova, View};
use nvme_spec::dwords::{self, CreateQueue, feature};
use nvme_spec::identify::{IdentifyController, IdentifyNamespace, NamespaceList, cns};
use nvme_spec::log::HealthLog;
use nvme_spec::{Command, Completion, Status, opcode, text};
use zerocopy::IntoBytes;

const ROOM_TEMPERATURE_KELVIN: u16 = 293;

impl SimulatedController {
    /// Returns the completion's result.
    pub(super) fn execute_admin(&self, command: &Command, view: &View) -> Result<u32, Status> {
        let data = match command.opcode {
            opcode::SET_FEATURES => return Ok(feature::encode_queue_count(MAX_QUEUES as u16)),
            opcode::CREATE_CQ | opcode::CREATE_SQ => {
                return self.create_queue(command).ok_or(Status::INVALID_FIELD);
            }
            opcode::IDENTIFY => self.identify(command.dwords())?,
            opcode::GET_LOG_PAGE => {
                let composite_temperature = ROOM_TEMPERATURE_KELVIN.into();
                HealthLog { composite_temperature, ..Default::default() }.as_bytes().to_vec()
            }
            _ => return Err(Status::INVALID_OPCODE),
        };
        // SAFETY: the driver keeps the buffer while it waits for the command.
        let buffer = unsafe { view.locate(Iova(command.dptr.prp1.get()), data.len()) };
        buffer.ok_or(Status::INVALID_FIELD)?.write(&data);
        Ok(0)
    }

    fn create_queue(&self, command: &Command) -> Option<u32> {
        let CreateQueue { qid, qsize, .. } = command.dwords();
        let (id, entries) = (usize::from(qid.get()), usize::from(qsize.get()) + 1);
        let queue =
            self.queues.get(id).filter(|_| id > 0 && entries as u64 <= self.config.entries)?;
        let (queue, address) = (&mut *queue.lock().unwrap(), command.dptr.prp1.get());
        match command.opcode {
            opcode::CREATE_CQ => {
                queue.completions = Ring::new(address, entries, Completion::BYTES)?
            }
            _ if queue.completions.entries == 0 => return None,
            _ => queue.submissions = Ring::new(address, entries, Command::BYTES)?,
        }
        Some(0)
    }

    fn identify(&self, dwords: &dwords::Identify) -> Result<Vec<u8>, Status> {
        let config = self.config;
        match dwords.cns {
            cns::CONTROLLER => {
                let mut data = IdentifyController {
                    mn: text::padded("Penstock controller in memory", 0),
                    mdts: (config.mdts_kib / 4).ilog2() as u8,
                    vwc: config.cache.into(),
                    ..Default::default()
                };
                // The end of a long name is the part that tells it from others.
                let serial = self.serial.as_bytes();
                let serial = &serial[serial.len().saturating_sub(data.sn.len())..];
                data.sn[..serial.len()].copy_from_slice(serial);
                if config.erase {
                    data.oncs.set(
                        IdentifyController::ONCS_DATASET_MANAGEMENT
                            | IdentifyController::ONCS_WRITE_ZEROES,
                    );
                }
                if config.sgl {
                    data.sgls.set(IdentifyController::SGLS_DWORD_ALIGNED);
                }
                Ok(data.as_bytes().to_vec())
            }
            cns::ACTIVE_NAMESPACES => {
                let mut list = NamespaceList::default();
                for (entry, nsid) in list.nsids.iter_mut().zip(1..=config.namespaces as u32) {
                    entry.set(nsid);
                }
                Ok(list.as_bytes().to_vec())
            }
            cns::NAMESPACE => {
                let nsze = ((config.size_mib << 20) / config.block_bytes).into();
                let mut data = IdentifyNamespace { nsze, ..Default::default() };
                data.lbaf[0].lbads = config.block_bytes.ilog2() as u8;
                if config.erase {
                    data.dlfeat = IdentifyNamespace::DLFEAT_READS_ZEROES
                        | IdentifyNamespace::DLFEAT_WRITE_ZEROES_DEALLOCATES;
                }
                Ok(data.as_bytes().to_vec())
            }
            _ => Err(Status::INVALID_FIELD),
        }
    }
}
