//! Little-endian fields. Reading past the end gives `None`, never a panic.

use uuid::Uuid;

/// A value with one encoding.
pub trait Field: Sized {
    fn put(&self, out: &mut Vec<u8>);
    fn get(bytes: &mut &[u8]) -> Option<Self>;
}

macro_rules! integer_fields {
    ($($type:ty),*) => {$(
        impl Field for $type {
            #[inline]
            fn put(&self, out: &mut Vec<u8>) {
                out.extend_from_slice(&self.to_le_bytes());
            }

            #[inline]
            fn get(bytes: &mut &[u8]) -> Option<Self> {
                let (first, rest) = bytes.split_first_chunk()?;
                *bytes = rest;
                Some(Self::from_le_bytes(*first))
            }
        }
    )*};
}
integer_fields!(u8, u16, u32, u64, u128);

impl Field for bool {
    fn put(&self, out: &mut Vec<u8>) {
        u8::from(*self).put(out);
    }

    fn get(bytes: &mut &[u8]) -> Option<Self> {
        u8::get(bytes)?.try_into().ok()
    }
}

impl Field for Uuid {
    fn put(&self, out: &mut Vec<u8>) {
        self.to_u128_le().put(out);
    }

    fn get(bytes: &mut &[u8]) -> Option<Self> {
        u128::get(bytes).map(Self::from_u128_le)
    }
}

/// A length byte, then UTF-8.
impl Field for String {
    fn put(&self, out: &mut Vec<u8>) {
        u8::try_from(self.len()).expect("names are checked").put(out);
        out.extend_from_slice(self.as_bytes());
    }

    fn get(bytes: &mut &[u8]) -> Option<Self> {
        let len = u8::get(bytes)?;
        Self::from_utf8(bytes.split_off(..len.into())?.to_vec()).ok()
    }
}

/// A flag byte, then the value if there is one.
impl<T: Field> Field for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.is_some().put(out);
        self.iter().for_each(|value| value.put(out));
    }

    fn get(bytes: &mut &[u8]) -> Option<Self> {
        if bool::get(bytes)? { T::get(bytes).map(Some) } else { Some(None) }
    }
}

/// A 32-bit count, then the items.
impl<T: Field> Field for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u32).put(out);
        self.iter().for_each(|item| item.put(out));
    }

    fn get(bytes: &mut &[u8]) -> Option<Self> {
        (0..u32::get(bytes)?).map(|_| T::get(bytes)).collect()
    }
}

impl<A: Field, B: Field> Field for (A, B) {
    #[inline]
    fn put(&self, out: &mut Vec<u8>) {
        self.0.put(out);
        self.1.put(out);
    }

    #[inline]
    fn get(bytes: &mut &[u8]) -> Option<Self> {
        Some((A::get(bytes)?, B::get(bytes)?))
    }
}

/// Encodes a struct as the listed fields, in that order.
macro_rules! struct_field {
    ($type:ty { $($field:ident),* }) => {
        impl $crate::format::bytes::Field for $type {
            fn put(&self, out: &mut Vec<u8>) {
                $(self.$field.put(out);)*
            }

            fn get(bytes: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: $crate::format::bytes::Field::get(bytes)?),* })
            }
        }
    };
}
pub(crate) use struct_field;
