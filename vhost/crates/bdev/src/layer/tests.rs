//! Drives the kit with an encrypting mirror, which uses buffers, several bases and a second round
//! of children.

use super::*;
use crate::testing::{BLOCK, TestDisk, start_reactors};
use crate::{Backend, Blocking, Capabilities, Job, Op, Status};
use serde_json::Value;
use std::sync::atomic::Ordering::SeqCst;

const KEY: u8 = 0x5a;
const BLOCKS: u64 = 64;

struct Mirror(Bases);

impl Backend for Mirror {
    fn product_name(&self) -> &'static str {
        "mirror"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::inherited(&self.0)
    }

    fn bases(&self) -> &[Arc<Bdev>] {
        &self.0
    }

    fn open(&self) -> Result<Route, Error> {
        let buffers = BufferPool::new(2, 4096)?;
        buffers.expose();
        self.0.open(Waker::new(), MirrorQueue(buffers))
    }

    fn config(&self, _bdev: &Bdev) -> Option<(&'static str, Value)> {
        None
    }

    fn fault(&self) -> Option<String> {
        Some("degraded".into())
    }
}

/// It takes reads and writes of one block.
struct MirrorQueue(BufferPool);

fn encrypted(io: &Io) -> [u8; BLOCK as usize] {
    let mut block = [0; BLOCK as usize];
    dma::copy_out(io.data(), 0, &mut block);
    block.map(|byte| byte ^ KEY)
}

impl Layer for MirrorQueue {
    type State = ();

    fn can_start(&self) -> bool {
        self.0.available() > 0
    }

    fn start(&mut self, io: Io, children: &mut Children<()>) {
        if io.op() == Op::Read {
            return children.forward(io, (), 0);
        }
        let (command, buffer) = (io.command(), self.0.take().unwrap());
        buffer.as_segment().write(&encrypted(&io));
        let parent = children.adopt(io, ());
        children.attach_buffer(&parent, buffer);
        (0..2).for_each(|base| children.submit_buffered(&parent, base, command, 0));
        children.seal(parent);
    }

    fn finish(&mut self, finished: Finished<()>, children: &mut Children<()>) {
        let Finished { io, status, failed_bases, .. } = finished;
        match (io.op(), failed_bases) {
            (Op::Read, 0b01) => return children.forward(io, (), 1),
            (Op::Read, 0) => _ = dma::copy_in(io.data_mut(), 0, &encrypted(&io)),
            _ => {}
        }
        io.complete(status);
    }
}

fn mirror() -> (Arc<Bdev>, [Arc<TestDisk>; 2]) {
    let ((first, one), (second, other)) =
        (TestDisk::create("first", BLOCKS + 1), TestDisk::create("second", BLOCKS));
    let bases = Bases::claim("the mirror", vec![first, second]).unwrap();
    (Bdev::new(bases.spec("mirror".into(), None), Mirror(bases)).unwrap(), [one, other])
}

#[test]
fn more_writes_than_buffers_all_reach_every_base() {
    let (pool, (bdev, disks)) = (start_reactors(), mirror());
    let mut device = Blocking::open(&bdev, &pool.reactors()[0]).unwrap();
    let data: Vec<u8> = (0..64 * BLOCK).map(|at| (at / BLOCK) as u8).collect();
    let blocks = (0..).step_by(BLOCK as usize).zip(data.chunks(BLOCK as usize));
    device.run(blocks.map(|(offset, block)| Job::write(offset, block)).collect()).unwrap();
    for disk in disks {
        let stored = disk.data.lock().unwrap();
        assert!(stored.iter().zip(&data).all(|(stored, plain)| *stored == plain ^ KEY));
    }
    let writes = |bdev: &Bdev| bdev.stats().of(Op::Write).ops;
    assert_eq!(bdev.stack().map(writes).collect::<Vec<_>>(), [64; 3], "each is counted once");
}

#[test]
fn hook_learns_which_base_failed_and_can_try_another() {
    let (pool, (bdev, [first, second])) = (start_reactors(), mirror());
    let mut device = Blocking::open(&bdev, &pool.reactors()[0]).unwrap();
    let mut block = [0; BLOCK as usize];
    device.write(0, &[7; BLOCK as usize]).unwrap();
    first.fails.store(true, SeqCst);
    device.read(0, &mut block).unwrap();
    assert_eq!(block, [7; BLOCK as usize]);
    assert_eq!(device.run(vec![Job::write(0, &block)]), Err(Status::Failed));
    second.fails.store(true, SeqCst);
    assert_eq!(device.run(vec![Job::read(0, &mut block)]), Err(Status::Failed));
}

#[test]
fn layer_fits_and_claims_its_bases_and_inherits_from_them() {
    let (bdev, _) = mirror();
    assert_eq!(bdev.size_blocks(), BLOCKS);
    assert!(!bdev.is_persistent());
    let refused = Bases::claim("another", vec![bdev.bases()[1].clone()]);
    assert!(matches!(refused, Err(Error::Claimed { holder, .. }) if holder == "the mirror"));
    let bases = Bases::claim("a layer above", vec![bdev]).unwrap();
    let above = Bdev::new(bases.spec("above".into(), None), Plain(bases)).unwrap();
    assert_eq!(above.backend().fault().as_deref(), Some("degraded"));
}

/// A layer that overrides nothing.
struct Plain(Bases);

impl Backend for Plain {
    fn product_name(&self) -> &'static str {
        "plain"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::inherited(&self.0)
    }

    fn bases(&self) -> &[Arc<Bdev>] {
        &self.0
    }

    fn open(&self) -> Result<Route, Error> {
        self.0[0].route()
    }

    fn config(&self, _bdev: &Bdev) -> Option<(&'static str, Value)> {
        None
    }
}
