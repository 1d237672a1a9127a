//! Declares the byte layouts of CDBs and parameter data. SCSI's integers are big-endian and
//! unaligned, so these structs have no padding and match the standards' tables field for field.

pub(crate) use zerocopy::big_endian::{U16, U32, U64};

macro_rules! wire_structs {
    ($($(#[$doc:meta])* $vis:vis struct $name:ident { $($fields:tt)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[derive(zerocopy::KnownLayout, zerocopy::Unaligned)]
        #[repr(C)]
        $vis struct $name { $($fields)* }
    )*};
}
pub(crate) use wire_structs;

/// The value of a three-byte field.
#[inline]
pub(crate) fn u24([high, middle, low]: [u8; 3]) -> u32 {
    u32::from_be_bytes([0, high, middle, low])
}

/// A struct with every field zero, as the base of a struct expression.
pub(crate) fn zeroed<T: zerocopy::FromZeros>() -> T {
    T::new_zeroed()
}
