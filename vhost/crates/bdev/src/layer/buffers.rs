//! DMA buffers for a layer that changes data, and so cannot use the guest's memory in place.
//!
//! A pool belongs to one reactor. It is allocated once, and taking a buffer pops a stack.

use crate::Error;
use dma::{Buffer, SegmentMut};
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

struct Shared {
    /// It is never borrowed as a slice, since devices write to it.
    memory: Arc<Buffer>,
    buffer_bytes: usize,
    free: RefCell<Vec<u16>>,
}

pub struct BufferPool(Rc<Shared>);

impl BufferPool {
    /// `buffer_bytes` must be a multiple of 4 KiB, so that each buffer is aligned for any device.
    pub fn new(count: u16, buffer_bytes: usize) -> Result<Self, Error> {
        assert!(buffer_bytes.is_multiple_of(4096));
        let memory = Arc::new(Buffer::zeroed(usize::from(count) * buffer_bytes)?);
        let free = RefCell::new((0..count).rev().collect());
        Ok(Self(Rc::new(Shared { memory, buffer_bytes, free })))
    }

    /// Lets drives reach the buffers directly, for bases that
    /// [want that](crate::Capabilities::wants_exposed_memory). It may block, so it is done on
    /// another thread, and until then a drive's driver copies the data.
    pub fn expose(&self) {
        let memory = self.0.memory.clone();
        reactor::blocking::spawn(move || {
            if let Err(error) = memory.expose() {
                tracing::warn!("a layer's buffers will be copied on their way to drives: {error}");
            }
        });
    }

    pub fn available(&self) -> usize {
        self.0.free.borrow().len()
    }

    /// The buffer holds whatever its last user left in it.
    pub fn take(&self) -> Option<PooledBuffer> {
        let index = self.0.free.borrow_mut().pop()?;
        Some(PooledBuffer { pool: self.0.clone(), index })
    }
}

/// It goes back to its pool when it is dropped.
pub struct PooledBuffer {
    pool: Rc<Shared>,
    index: u16,
}

impl PooledBuffer {
    pub fn as_segment(&self) -> SegmentMut<'_> {
        let Shared { memory, buffer_bytes, .. } = &*self.pool;
        // SAFETY: the memory is never borrowed as a slice.
        let all = unsafe { memory.as_segment() };
        all.get(usize::from(self.index) * buffer_bytes, *buffer_bytes).expect("it is in the pool")
    }
}

impl Drop for PooledBuffer {
    fn drop(&mut self) {
        self.pool.free.borrow_mut().push(self.index);
    }
}
