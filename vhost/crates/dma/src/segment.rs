//! Borrowed ranges of memory that a guest or a device may change at any time.
//!
//! No Rust reference into that memory is ever made: bytes are copied out once, and only the copy is
//! checked and used. The type of a segment says how long it is valid and whether it can be written.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::{Ordering, compiler_fence};
use zerocopy::FromBytes;

/// Marks a [`Segment`] that can only be read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReadOnly {}

/// Marks a [`Segment`] that can be read and written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReadWrite {}

/// A range of host memory that is valid for `'a`, laid out as `struct iovec`. Most code names it as
/// [`SegmentRef`] or [`SegmentMut`].
#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Segment<'a, Access> {
    base: *mut u8,
    len: usize,
    borrow: PhantomData<(&'a [u8], Access)>,
}

/// A segment that can only be read.
///
/// ```
/// let mut copy = [0; 2];
/// dma::SegmentRef::from(&[1, 2][..]).read(&mut copy);
/// assert_eq!(copy, [1, 2]);
/// ```
///
/// ```compile_fail,E0599
/// dma::SegmentRef::from(&[1, 2][..]).write(&[3]);
/// ```
pub type SegmentRef<'a> = Segment<'a, ReadOnly>;

/// A segment that can also be written. Like a `&[Cell<u8>]`, it is `Copy`.
///
/// ```
/// let mut bytes = vec![1, 2];
/// dma::SegmentMut::from(&mut bytes[..]).write(&[3]);
/// assert_eq!(bytes, [3, 2]);
/// ```
///
/// It cannot be made from a shared slice:
///
/// ```compile_fail,E0277
/// let bytes = vec![1u8, 2];
/// dma::SegmentMut::from(&bytes[..]).write(&[3]);
/// ```
///
/// It cannot outlive its memory:
///
/// ```compile_fail,E0505
/// let mapping = dma::Mapping::anonymous(4096).unwrap();
/// let segment = mapping.as_segment();
/// drop(mapping);
/// segment.write(&[3]);
/// ```
pub type SegmentMut<'a> = Segment<'a, ReadWrite>;

// SAFETY: the memory is not tied to a thread, and it is only ever copied to or from. Another thread
// can do no more to it than a guest or a device already can.
unsafe impl<A> Send for Segment<'_, A> {}
// SAFETY: as for `Send`.
unsafe impl<A> Sync for Segment<'_, A> {}

impl<A: Copy> Default for Segment<'_, A> {
    fn default() -> Self {
        Self::EMPTY
    }
}

impl<'a> From<&'a [u8]> for SegmentRef<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { base: bytes.as_ptr().cast_mut(), len: bytes.len(), borrow: PhantomData }
    }
}

impl<'a> From<&'a mut [u8]> for SegmentMut<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self { base: bytes.as_mut_ptr(), len: bytes.len(), borrow: PhantomData }
    }
}

impl<'a, A: Copy> Segment<'a, A> {
    pub const EMPTY: Self = Self { base: ptr::dangling_mut(), len: 0, borrow: PhantomData };

    /// # Safety
    /// The range must stay mapped for `'a`. For a [`SegmentMut`] it must also be writable, and no
    /// Rust reference to it may exist while the segment is written.
    #[inline]
    pub unsafe fn new(base: *mut u8, len: usize) -> Self {
        Self { base, len, borrow: PhantomData }
    }

    /// Ends the borrow, so that the segment can be stored beside the owner of its memory or beside
    /// its request. Lend the result out only with a shorter lifetime.
    ///
    /// # Safety
    /// Neither the result nor any copy or part of it may be used once the memory is freed, or while
    /// its owner has borrowed it as a slice again.
    #[inline(always)]
    pub unsafe fn detach(self) -> Segment<'static, A> {
        Segment { base: self.base, len: self.len, borrow: PhantomData }
    }

    #[inline]
    pub fn read_only(self) -> SegmentRef<'a> {
        Segment { base: self.base, len: self.len, borrow: PhantomData }
    }

    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        self.base
    }

    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The `len` bytes at `offset`, if they lie within the segment.
    #[inline]
    pub fn get(self, offset: usize, len: usize) -> Option<Self> {
        (offset <= self.len && len <= self.len - offset).then(|| Self {
            base: self.base.wrapping_add(offset),
            len,
            ..self
        })
    }

    /// Like [`get`](Self::get), but refuses an empty range too, with no extra comparison.
    #[inline(always)]
    pub fn get_non_empty(self, offset: usize, len: usize) -> Option<Self> {
        let available = self.len.checked_sub(offset)?;
        (len.wrapping_sub(1) < available).then(|| Self {
            base: self.base.wrapping_add(offset),
            len,
            ..self
        })
    }

    #[inline]
    pub fn split_at(self, offset: usize) -> (Self, Self) {
        assert!(offset <= self.len);
        let rest = Self { base: self.base.wrapping_add(offset), len: self.len - offset, ..self };
        (Self { len: offset, ..self }, rest)
    }

    /// Fills `to` from the start of the segment.
    #[inline]
    pub fn read(self, to: &mut [u8]) {
        assert!(to.len() <= self.len);
        // SAFETY: the source is valid for `'a`, and long enough.
        unsafe { ptr::copy_nonoverlapping(self.base, to.as_mut_ptr(), to.len()) };
        // Keeps the compiler from reading the source again in place of the copy.
        compiler_fence(Ordering::SeqCst);
    }

    /// Copies out the `T` at `offset`, if it lies within the segment. Its size must be a multiple
    /// of eight bytes. This uses volatile loads in place of the fence in [`read`](Self::read), so
    /// the compiler can keep other values in registers across it.
    #[inline(always)]
    pub fn load<T: FromBytes>(self, offset: usize) -> Option<T> {
        #[repr(C, packed)]
        struct Unaligned(u64);
        const { assert!(size_of::<T>().is_multiple_of(8)) };
        let from = self.base.wrapping_add(offset).cast::<Unaligned>();
        if offset.checked_add(size_of::<T>())? > self.len {
            return None;
        }
        let mut value = MaybeUninit::<T>::uninit();
        let to = value.as_mut_ptr().cast::<u64>();
        for index in 0..size_of::<T>() / 8 {
            // SAFETY: the word lies within both the segment and the value.
            unsafe { to.add(index).write_unaligned(from.add(index).read_volatile().0) };
        }
        // SAFETY: every byte has been written, and any bytes are a valid `T`.
        Some(unsafe { value.assume_init() })
    }
}

impl<'a> SegmentMut<'a> {
    /// Views a list of writable segments as read-only ones.
    #[inline]
    pub fn read_only_list(list: &[Self]) -> &[SegmentRef<'a>] {
        // SAFETY: the two types differ only in a marker of no size.
        unsafe { std::slice::from_raw_parts(list.as_ptr().cast(), list.len()) }
    }

    /// Overwrites the start of the segment.
    #[inline]
    pub fn write(self, from: &[u8]) {
        assert!(from.len() <= self.len);
        // SAFETY: the destination is writable for `'a`, and long enough.
        unsafe { ptr::copy_nonoverlapping(from.as_ptr(), self.base, from.len()) }
    }

    /// Overwrites the segment with one of the same length.
    #[inline]
    pub fn copy_from<A>(self, from: Segment<'_, A>) {
        assert_eq!(self.len, from.len);
        // SAFETY: both ranges are valid, this one is writable, and `copy` allows them to overlap.
        unsafe { ptr::copy(from.base, self.base, self.len) }
    }

    #[inline]
    pub fn zero(self) {
        // SAFETY: the range is writable for `'a`.
        unsafe { ptr::write_bytes(self.base, 0, self.len) }
    }
}
