//! Plays a front end to a real controller, on a socket in a temporary folder. The input puts
//! requests in guest memory, and then mixes a correct set-up with any other messages.
//!
//! The session must end when the front end leaves, and keep none of its descriptors.

#![no_main]

use control::{Client, Start, Target};
use libfuzzer_sys::arbitrary::{Result, Unstructured};
use reactor::{CpuSet, Reactors};
use rpc::Handler;
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::json;
use std::fs::File;
use std::io::{IoSlice, Read};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, LazyLock};
use tempfile::TempDir;

const MEMORY_BYTES: u64 = 64 << 10;
const RING_SIZE: u64 = 16;
const QUEUES: u64 = 3;
/// Each queue has a page: its table, then these two rings, then its requests' headers.
const AVAIL: u64 = 256;
const USED: u64 = 512;
const HEADERS: u64 = 1024;
const DATA: u64 = 16 << 10;
/// VERSION_1, PROTOCOL_FEATURES, EVENT_IDX and INDIRECT_DESC.
const FEATURES: u64 = 1 << 32 | 7 << 28;
/// The same without VERSION_1.
const LEGACY: u64 = 7 << 28;
const PACKED: u64 = 1 << 34;
const LOG_ALL: u64 = 1 << 26;
const LIKELY: &[u64] =
    &[0, 1, 2, 8, 16, 256, 4096, MEMORY_BYTES, 1 << 32, 16 << 32, FEATURES, 1 << 63, u64::MAX];
/// Far more than one session that is still closing can have.
const MAX_DESCRIPTORS: usize = 200;

/// Its folder has the sockets "blk" and "scsi".
static TARGET: LazyLock<(Arc<Target>, TempDir)> = LazyLock::new(|| {
    let folder = TempDir::new().unwrap();
    let reactors = Reactors::start(&CpuSet::single(CpuSet::allowed().first()), || {}).unwrap();
    let target = Arc::new(Target::new(reactors, folder.path().into(), Start::Given(None), None));
    target.initialise().unwrap();
    let disk = |name| json!({"name": name, "num_blocks": 256, "block_size": 512});
    let lun = json!({"ctrlr": "scsi", "scsi_target_num": 0, "bdev_name": "b"});
    for (method, params) in [
        ("bdev_malloc_create", disk("a")),
        ("bdev_malloc_create", disk("b")),
        ("vhost_create_blk_controller", json!({"ctrlr": "blk", "dev_name": "a"})),
        ("vhost_create_scsi_controller", json!({"ctrlr": "scsi", "packed_ring": true})),
        ("vhost_scsi_controller_add_target", lun),
    ] {
        Client::new(target.clone()).call(method, params).unwrap();
    }
    (target, folder)
});

struct FrontEnd {
    socket: UnixStream,
    /// Guest memory, the in-flight region, the log, an eventfd and a socket.
    files: [File; 5],
}

fn bytes_of(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

impl FrontEnd {
    fn send(&self, bytes: &[u8], files: &[usize]) {
        let fds: Vec<BorrowedFd<'_>> = files.iter().map(|&file| self.files[file].as_fd()).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(16))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&fds));
        // The controller may have hung up.
        let _ = sendmsg(
            &self.socket,
            &[IoSlice::new(bytes)],
            &mut control,
            SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
        );
    }

    fn tell(&self, code: u32, flags: u32, payload: &[u8], files: &[usize]) {
        let header = [code, flags, payload.len() as u32].map(u32::to_le_bytes).concat();
        self.send(&[&header, payload].concat(), files);
    }

    /// A header, data in either direction, and room for the answer.
    fn offer(
        &self,
        queue: u64,
        number: u64,
        is_scsi: bool,
        input: &mut Unstructured<'_>,
    ) -> Result<()> {
        let write =
            |at, bytes: &[u8]| self.files[0].write_all_at(bytes, queue * 4096 + at).unwrap();
        let (header_bytes, answer_bytes) = if is_scsi { (51, 108) } else { (16, 1) };
        let mut header = [0; 64];
        header[0] = u8::from(is_scsi && queue == 2);
        for _ in 0..input.int_in_range(0..=4)? {
            header[input.choose_index(35)?] = input.arbitrary()?;
        }
        write(HEADERS + 64 * number, &header);
        let (header, data) =
            ((queue * 4096 + HEADERS + 64 * number, header_bytes, 0), DATA + 4096 * number);
        let (len, answer) =
            (*input.choose(&[0, 16, 24, 512, 4096])?, (DATA - 256, answer_bytes, 2));
        let parts = match (input.arbitrary()?, is_scsi) {
            (true, _) => [header, (data, len, 0), answer],
            (false, true) => [header, answer, (data, len, 2)],
            (false, false) => [header, (data, len, 2), answer],
        };
        for ((address, len, flags), index) in parts.into_iter().zip(3 * number..) {
            let link = if index % 3 == 2 { 0 } else { 1 | (index + 1) << 16 };
            write(16 * index, &bytes_of(&[address, len | (flags | link) << 32]));
        }
        write(AVAIL + 4 + 2 * number, &[3 * number as u8]);
        write(AVAIL + 2, &[number as u8 + 1]);
        Ok(())
    }

    fn step(&self, input: &mut Unstructured<'_>) -> Result<()> {
        let tell =
            |code, words: &[u64], files: &[usize]| self.tell(code, 1, &bytes_of(words), files);
        let queue = input.int_in_range(0..=QUEUES - 1)?;
        match input.int_in_range(0..=9)? {
            0 => {
                tell(2, &[*input.choose(&[FEATURES, FEATURES, FEATURES | PACKED, LEGACY])?], &[]);
                tell(5, &[1, 0, MEMORY_BYTES, 0, 0], &[0]);
            }
            1 | 2 => {
                tell(8, &[queue | RING_SIZE << 32], &[]);
                tell(9, &[queue, queue * 4096, queue * 4096 + USED, queue * 4096 + AVAIL, 0], &[]);
                [12, 13, 14].into_iter().for_each(|code| tell(code, &[queue], &[3]));
                tell(18, &[queue | 1 << 32], &[]);
            }
            3 => tell(32, &[MEMORY_BYTES, 0, QUEUES | RING_SIZE << 16], &[1]),
            4 => {
                tell(6, &[8, 0], &[2]);
                tell(2, &[FEATURES | LOG_ALL], &[]);
            }
            5 => {
                let (file, at) = (input.choose(&self.files[..2])?, input.int_in_range(0..=DATA)?);
                file.write_all_at(&input.arbitrary::<[u8; 4]>()?, at).unwrap();
            }
            6 if queue == 0 => {
                input.choose(&self.files[..3])?.set_len(*input.choose(&[0, 4096, DATA])?).unwrap()
            }
            6 => self.send(input.arbitrary()?, &[]),
            _ => {
                let (mut words, mut files) = (Vec::new(), Vec::new());
                for _ in 0..input.int_in_range(0..=9)? {
                    words.push(if input.arbitrary()? {
                        input.arbitrary()?
                    } else {
                        *input.choose(LIKELY)?
                    });
                }
                for _ in 0..*input.choose(&[0, 1, 2, 9])? {
                    files.push(input.choose_index(self.files.len())?);
                }
                let mut payload = bytes_of(&words);
                payload.truncate(payload.len().saturating_sub(*input.choose(&[0, 4])?));
                self.tell(input.int_in_range(0..=45)?, *input.choose(&[1, 9])?, &payload, &files);
            }
        }
        Ok(())
    }

    fn play(&self, is_scsi: bool, input: &mut Unstructured<'_>) -> Result<()> {
        for queue in 0..QUEUES {
            for number in 0..input.int_in_range(0..=4)? {
                self.offer(queue, number, is_scsi, input)?;
            }
        }
        // Few enough that the replies fit in the socket unread.
        (0..24).try_for_each(|_| if input.is_empty() { Ok(()) } else { self.step(input) })
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Unstructured::new(bytes);
    let is_scsi = input.arbitrary().unwrap_or(false);
    let memory = || {
        let file = File::from(memfd_create("guest", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(MEMORY_BYTES).unwrap();
        file
    };
    let (channel, _other_end) = UnixStream::pair().unwrap();
    let event = eventfd(0, EventfdFlags::CLOEXEC).unwrap();
    let mut front_end = FrontEnd {
        socket: UnixStream::connect(TARGET.1.path().join(if is_scsi { "scsi" } else { "blk" }))
            .unwrap(),
        files: [
            memory(),
            memory(),
            memory(),
            event.into(),
            std::os::fd::OwnedFd::from(channel).into(),
        ],
    };
    let _ = front_end.play(is_scsi, input);
    let _ = front_end.socket.shutdown(Shutdown::Write);
    let _ = front_end.socket.read_to_end(&mut Vec::new());
    assert!(std::fs::read_dir("/proc/self/fd").unwrap().count() < MAX_DESCRIPTORS);
});
