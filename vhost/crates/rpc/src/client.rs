//! Makes one call to another server. A replaced daemon forwards its last calls with it.

use crate::Error;
use serde_json::{Value, json};
use std::io::{BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

pub fn call(socket: &Path, method: &str, params: Value) -> Result<Value, Error> {
    let ask = || -> std::io::Result<Value> {
        let mut stream = UnixStream::connect(socket)?;
        let request = json!({"jsonrpc": "2.0", "id": 0, "method": method, "params": params});
        stream.write_all(request.to_string().as_bytes())?;
        let mut replies = serde_json::Deserializer::from_reader(BufReader::new(stream)).into_iter();
        Ok(replies.next().ok_or(std::io::ErrorKind::UnexpectedEof)??)
    };
    let mut reply =
        ask().map_err(|cause| Error::new(Error::INTERNAL, format!("{socket:?}: {cause}")))?;
    match (reply["error"]["code"].as_i64(), reply["error"]["message"].as_str()) {
        (Some(code), Some(message)) => Err(Error::new(code as i32, message)),
        _ => Ok(reply.get_mut("result").map(Value::take).unwrap_or_default()),
    }
}
