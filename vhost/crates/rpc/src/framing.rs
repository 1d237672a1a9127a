//! Finds where one JSON value ends in a stream that has no delimiters, in bounded memory.

use std::io::{self, BufRead};

pub const MAX_REQUEST_BYTES: usize = 1 << 20;
pub const MAX_DEPTH: usize = 32;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a request must be a JSON object or array")]
    NotARequest,
    #[error("a request may have at most {MAX_REQUEST_BYTES} bytes; send it in smaller calls")]
    TooLong,
    #[error("a request may nest at most {MAX_DEPTH} levels deep")]
    TooDeep,
    #[error("the request ends before its closing bracket")]
    Truncated,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Reads the next object or array, unparsed. Returns `None` at the end of the stream.
pub fn next_request(stream: &mut impl BufRead) -> Result<Option<Vec<u8>>, Error> {
    let mut text = Vec::new();
    let (mut depth, mut in_string, mut escaped) = (0, false, false);
    for byte in io::Read::bytes(stream) {
        let byte = byte?;
        match byte {
            b' ' | b'\t' | b'\r' | b'\n' if depth == 0 => continue,
            _ if escaped => escaped = false,
            b'\\' if in_string => escaped = true,
            _ if in_string => in_string = byte != b'"',
            b'{' | b'[' => depth += 1,
            _ if depth == 0 => return Err(Error::NotARequest),
            b'}' | b']' => depth -= 1,
            b'"' => in_string = true,
            _ => {}
        }
        text.push(byte);
        match depth {
            0 => return Ok(Some(text)),
            _ if depth > MAX_DEPTH => return Err(Error::TooDeep),
            _ if text.len() >= MAX_REQUEST_BYTES => return Err(Error::TooLong),
            _ => {}
        }
    }
    if text.is_empty() { Ok(None) } else { Err(Error::Truncated) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn brackets_and_escapes_in_strings_do_not_end_a_request() {
        let (first, second) = (r#"{"a":"}\"]\\"}"#, "[{},[]]");
        let mut stream = io::Cursor::new(format!(" {first}{second}\r\n"));
        assert_eq!(next_request(&mut stream).unwrap().unwrap(), first.as_bytes());
        assert_eq!(next_request(&mut stream).unwrap().unwrap(), second.as_bytes());
        assert!(next_request(&mut stream).unwrap().is_none());
    }

    #[test]
    fn endless_input_is_cut_off() {
        let endless = |start: &'static [u8], byte| {
            next_request(&mut io::BufReader::new(io::Read::chain(start, io::repeat(byte))))
        };
        assert!(matches!(endless(b"", b'['), Err(Error::TooDeep)));
        assert!(matches!(endless(b"[\"", b'x'), Err(Error::TooLong)));
    }
}
