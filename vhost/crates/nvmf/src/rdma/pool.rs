//! Registered buffers for commands' data, which a group's connections share.

use crate::transport::PAGE_BYTES;
use dma::Segment;
use rdma::{Pages, Region, Run, Span};

/// A connection gets no more once it holds this part of what is still free. So a few slow ones
/// leave room for the rest.
const SHARE: usize = 4;

/// Queues that have not connected as I/O queues have a pool of their own, since anyone may open one.
#[derive(Clone, Copy, Default)]
pub enum Class {
    #[default]
    Open,
    Io,
    /// One page for each of the others, so that a full pool keeps no host from connecting.
    Reserve,
}

impl Class {
    /// Where in the region its pool starts, and its length.
    const fn bytes(self) -> (usize, usize) {
        const MIB: usize = 1 << 20;
        match self {
            Self::Open => (0, 2 * MIB),
            Self::Reserve => (2 * MIB, 4 * MIB),
            Self::Io => (6 * MIB, 32 * MIB),
        }
    }
}

pub const REGION_BYTES: usize = Class::Io.bytes().0 + Class::Io.bytes().1;

/// The default has no bytes.
#[derive(Default)]
pub struct Loan {
    class: Class,
    run: Run,
    len_bytes: usize,
}

impl Loan {
    #[inline]
    fn offset_bytes(&self) -> usize {
        self.class.bytes().0 + self.run.offset_bytes()
    }

    #[inline]
    pub fn span(&self, region: &Region) -> Span {
        region.span(self.offset_bytes(), self.len_bytes)
    }

    /// # Safety
    /// The region must outlive every use of the segment.
    #[inline]
    pub unsafe fn segment(&self, region: &Region) -> Segment {
        // SAFETY: the caller's.
        unsafe { region.segment(self.offset_bytes(), self.len_bytes) }
    }
}

/// For each class, its pages and how many bytes of them are free.
pub struct Pool([(Pages, usize); 3]);

impl Pool {
    pub fn new() -> Self {
        Self(
            [Class::Open, Class::Io, Class::Reserve]
                .map(|it| (Pages::new(it.bytes().1), it.bytes().1)),
        )
    }

    /// `held_bytes` is the borrower's account.
    #[inline]
    pub fn lend(&mut self, class: Class, len_bytes: usize, held_bytes: &mut usize) -> Option<Loan> {
        let class = match class {
            Class::Open if *held_bytes == 0 && len_bytes <= PAGE_BYTES as usize => Class::Reserve,
            other => other,
        };
        let (pages, free_bytes) = &mut self.0[class as usize];
        if *held_bytes * SHARE > *free_bytes {
            return None;
        }
        let run = pages.take(len_bytes)?;
        *free_bytes -= run.size_bytes();
        *held_bytes += run.size_bytes();
        Some(Loan { class, run, len_bytes })
    }

    #[inline]
    pub fn take_back(&mut self, loan: Loan, held_bytes: &mut usize) {
        let (pages, free_bytes) = &mut self.0[loan.class as usize];
        *free_bytes += loan.run.size_bytes();
        *held_bytes -= loan.run.size_bytes();
        pages.give_back(loan.run);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connections_that_never_give_back_leave_room_for_another() {
        let mut pool = Pool::new();
        let mut hoard = |class| {
            let mut held_bytes = 0;
            while pool.lend(class, 128 << 10, &mut held_bytes).is_some() {}
            held_bytes
        };
        while hoard(Class::Open) > 0 {}
        assert!(hoard(Class::Io) >= 4 << 20);
        assert!((0..16).all(|_| hoard(Class::Io) > 0));
        assert!((0..1000).all(|_| pool.lend(Class::Open, 4096, &mut 0).is_some()));
    }
}
