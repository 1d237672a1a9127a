//! Text in fields of a fixed length, which are padded with spaces or NULs.

/// A field that holds as much of `text` as fits, followed by `pad` bytes.
pub fn padded<const N: usize>(text: &str, pad: u8) -> [u8; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(pad))
}

/// The text before the first NUL, if it is valid UTF-8.
pub fn until_nul(field: &[u8]) -> Option<&str> {
    str::from_utf8(field.split(|&byte| byte == 0).next()?).ok()
}

/// The field's ASCII text without its padding. Bytes that cannot be printed become spaces.
pub fn printable(field: &[u8]) -> String {
    let to_char = |&byte: &u8| if byte.is_ascii_graphic() { byte.into() } else { ' ' };
    field.iter().map(to_char).collect::<String>().trim().into()
}
