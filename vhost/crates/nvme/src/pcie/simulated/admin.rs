//! The simulated controller's admin commands.

use super::config::{Support, Trim, Version};
use super::{Queue, SimulatedController};
use crate::pcie::controller_side::Ring;
use dma::iommu::{Iova, View};
use nvme_spec::dwords::{self, CreateQueue, Features, GetLogPage, feature};
use nvme_spec::identify::{IdentifyController, IdentifyNamespace, LbaFormat, NamespaceList, cns};
use nvme_spec::log::lid;
use nvme_spec::{Command, Completion, Status, opcode, text};
use zerocopy::IntoBytes;

impl SimulatedController {
    /// Executes the admin queue's commands, and reports an event if it can.
    #[cold]
    pub(super) fn serve_admin(&self, queue: &mut Queue) {
        queue.view.refresh();
        while queue.rings.has_room()
            && let Some(command) = queue.rings.peek()
        {
            queue.rings.consume();
            let result = if command.opcode != opcode::ASYNC_EVENT {
                self.execute_admin(&command, &queue.view)
            } else if let request @ None = &mut self.condition.lock().unwrap().events.request {
                *request = Some(command.cid.get());
                continue;
            } else {
                Err(Status::EVENT_LIMIT_EXCEEDED)
            };
            queue.rings.post(0, command.cid.get(), result);
        }
        if queue.rings.room() > 0
            && let Some((request, event)) = self.condition.lock().unwrap().events.take_answer()
        {
            queue.rings.post(0, request, Ok(event.encode()));
        }
    }

    /// Returns the completion's result.
    fn execute_admin(&self, command: &Command, view: &View) -> Result<u32, Status> {
        let data = match command.opcode {
            opcode::SET_FEATURES => return self.set_feature(command.dwords()),
            opcode::CREATE_CQ | opcode::CREATE_SQ => {
                return self.create_queue(command).ok_or(Status::INVALID_FIELD);
            }
            opcode::IDENTIFY => self.identify(command.dwords(), command.nsid.get())?,
            opcode::GET_LOG_PAGE => self.log_page(command.dwords())?,
            _ => return Err(Status::INVALID_OPCODE),
        };
        // SAFETY: the driver keeps the buffer while it waits for the command.
        let buffer = unsafe { view.locate(Iova(command.dptr.prp1.get()), data.len()) };
        buffer.ok_or(Status::INVALID_FIELD)?.write(&data);
        Ok(0)
    }

    fn set_feature(&self, dwords: &Features) -> Result<u32, Status> {
        match dwords.fid {
            feature::NUMBER_OF_QUEUES => Ok(feature::encode_queue_count(self.config.queues as u16)),
            feature::ASYNC_EVENTS => {
                self.condition.lock().unwrap().events.enabled = dwords.value.get();
                Ok(0)
            }
            _ => Err(Status::INVALID_FIELD),
        }
    }

    fn log_page(&self, dwords: &GetLogPage) -> Result<Vec<u8>, Status> {
        let condition = &mut *self.condition.lock().unwrap();
        let mut page = match dwords.lid {
            lid::HEALTH => condition.log.as_bytes().to_vec(),
            // Only the first namespace ever changes.
            lid::CHANGED_NAMESPACES => vec![1],
            _ => return Err(Status::INVALID_LOG_PAGE),
        };
        if dwords.lsp & GetLogPage::RETAIN_EVENT == 0 {
            condition.events.note_log_read(dwords.lid);
        }
        page.resize(dwords.len_bytes() as usize, 0);
        Ok(page)
    }

    fn create_queue(&self, command: &Command) -> Option<u32> {
        let CreateQueue { qid, qsize, .. } = command.dwords();
        let (id, entries) = (usize::from(qid.get()), usize::from(qsize.get()) + 1);
        let is_granted = (1..=self.config.queues).contains(&(id as u64));
        let queue =
            self.queues.get(id).filter(|_| is_granted && entries as u64 <= self.config.entries)?;
        let (queue, address) = (&mut *queue.lock().unwrap(), command.dptr.prp1.get());
        match command.opcode {
            opcode::CREATE_CQ => {
                queue.rings.completions = Ring::new(address, entries, Completion::BYTES)?
            }
            _ if queue.rings.completions.entries == 0 => return None,
            _ => queue.rings.submissions = Ring::new(address, entries, Command::BYTES)?,
        }
        Some(0)
    }

    fn identify(&self, dwords: &dwords::Identify, nsid: u32) -> Result<Vec<u8>, Status> {
        match dwords.cns {
            cns::CONTROLLER => Ok(self.identify_controller().as_bytes().to_vec()),
            cns::ACTIVE_NAMESPACES => {
                let mut list = NamespaceList::default();
                for (entry, nsid) in list.nsids.iter_mut().zip(1..=self.config.namespaces as u32) {
                    entry.set(nsid);
                }
                Ok(list.as_bytes().to_vec())
            }
            cns::NAMESPACE => Ok(self.identify_namespace(nsid).as_bytes().to_vec()),
            _ => Err(Status::INVALID_FIELD),
        }
    }

    fn identify_controller(&self) -> IdentifyController {
        let config = self.config;
        let mut data = IdentifyController {
            mn: text::padded("Penstock controller in memory", 0),
            fr: text::padded("1.0", b' '),
            mdts: (config.mdts_kib / 4).ilog2() as u8,
            ver: (config.version as u32).into(),
            oaes: feature::NAMESPACE_EVENTS.into(),
            vwc: config.cache.into(),
            ..Default::default()
        };
        // The end of a long name is the part that tells it from others.
        let serial = self.serial.as_bytes();
        let serial = &serial[serial.len().saturating_sub(data.sn.len())..];
        data.sn[..serial.len()].copy_from_slice(serial);
        if config.erase {
            data.oncs |= IdentifyController::ONCS_DATASET_MANAGEMENT;
        }
        if config.erase && config.write_zeroes != Support::Off {
            data.oncs |= IdentifyController::ONCS_WRITE_ZEROES;
        }
        if config.sgl != Support::Off {
            data.sgls.set(IdentifyController::SGLS_DWORD_ALIGNED);
        }
        data
    }

    fn identify_namespace(&self, nsid: u32) -> IdentifyNamespace {
        let (config, condition) = (self.config, self.condition.lock().unwrap());
        let (grown_mib, generation) =
            if nsid == 1 { (condition.grown_mib, condition.generation) } else { (0, 0) };
        let nsze = (((config.size_mib + grown_mib) << 20) / config.block_bytes).into();
        let mut data = IdentifyNamespace { nsze, nguid: [generation; 16], ..Default::default() };
        data.lbaf[0].lbads = config.block_bytes.ilog2() as u8;
        if config.erase && config.version >= Version::V1_3 {
            data.dlfeat = match config.trim {
                Trim::Ones => IdentifyNamespace::DLFEAT_READS_ONES,
                _ => {
                    IdentifyNamespace::DLFEAT_READS_ZEROES
                        | IdentifyNamespace::DLFEAT_WRITE_ZEROES_DEALLOCATES
                }
            };
        }
        let blocks_minus_one = |kib: u64| (((kib << 10) / config.block_bytes - 1) as u16).into();
        if config.atomic_kib > 0 {
            data.nsfeat |= IdentifyNamespace::NSFEAT_ATOMICS;
            data.nawupf = blocks_minus_one(config.atomic_kib);
        }
        if config.write_unit_kib > 0 && config.version >= Version::V1_4 {
            data.nsfeat |= IdentifyNamespace::NSFEAT_PREFERRED_SIZES;
            data.npwg = blocks_minus_one(config.write_unit_kib);
            data.nows = blocks_minus_one(config.write_unit_kib.max(config.mdts_kib));
        } else if config.write_unit_kib << 10 > config.block_bytes {
            // An older drive can only say that another format would be faster.
            let lbads = (config.write_unit_kib << 10).ilog2() as u8;
            (data.nlbaf, data.lbaf[0].rp) = (1, 2);
            data.lbaf[1] = LbaFormat { lbads, ..Default::default() };
        }
        data
    }
}
