//! The data structures of the NVMe base specification, defined once for the driver, the simulated
//! controller, the NVMe-oF target and the load generator. This crate does no I/O.
//!
//! Fields have the specification's names, and section numbers are those of revision 1.4.

#![forbid(unsafe_code)]

mod command;
mod completion;
mod data_pointer;
pub mod dwords;
pub mod event;
pub mod identify;
pub mod log;
pub mod register;
pub mod reservation;
pub mod text;

pub use command::{ALL_NAMESPACES, Command, Direction, opcode};
pub use completion::{Completion, Status};
pub use data_pointer::{DataPointer, Sgl, SglDescriptor};

/// Defines a `#[repr(C)]` struct that can be viewed as bytes, and whose default is all zeroes.
///
/// The struct's size and each field's byte offset are written as the specification gives them, and
/// the build fails if the layout differs. Fields have no alignment, so there is never any padding.
#[macro_export]
macro_rules! wire_struct {
    ($(
        $(#[$doc:meta])*
        $visibility:vis struct $name:ident ($bytes:literal bytes) {
            $($(#[$field_doc:meta])* $offset:literal => $field:ident: $type:ty,)*
        }
    )*) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes)]
        #[derive(zerocopy::Immutable, zerocopy::KnownLayout, zerocopy::Unaligned)]
        #[repr(C)]
        $visibility struct $name {
            $($(#[$field_doc])* pub $field: $type,)*
        }

        impl $name {
            pub const BYTES: usize = $bytes;
        }

        impl Default for $name {
            #[inline]
            fn default() -> Self {
                zerocopy::FromZeros::new_zeroed()
            }
        }

        const _: () = {
            assert!(size_of::<$name>() == $name::BYTES);
            $(assert!(std::mem::offset_of!($name, $field) == $offset);)*
        };
    )*};
}
