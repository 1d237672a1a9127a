//! Serves each client on a thread of its own, so that a slow call or client holds up no other.

use crate::{Error, framing, open_files};
use rustix::event::{PollFd, PollFlags, poll};
use serde_json::{Value, json};
use std::io::{self, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

const MAX_CLIENTS: usize = 256;
/// A client that reads none of its reply for this long is dropped.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);
/// The pause after a failed accept. Without it the loop would spin when descriptors run out.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// One client's calls, in order.
pub trait Handler: Send + 'static {
    /// `params` is null if the request had none.
    fn call(&mut self, method: &str, params: Value) -> Result<Value, Error>;
}

/// Accepts clients until `admit` returns `None`. The guard that it returns is held across each
/// accept, so that a process which hands the socket on can be sure to take no later client.
pub fn serve<H: Handler, G>(
    listener: &UnixListener,
    admit: impl Fn() -> Option<G>,
    new_handler: impl Fn() -> H,
) {
    let clients = Arc::new(());
    loop {
        if poll(&mut [PollFd::new(listener, PollFlags::IN)], None).is_err() {
            continue;
        }
        let Some(_admitted) = admit() else { return };
        let started = open_files::or_from_reserve(|| listener.accept()).and_then(|(stream, _)| {
            stream.set_write_timeout(Some(WRITE_TIMEOUT))?;
            if Arc::strong_count(&clients) > MAX_CLIENTS {
                let text = format!("{MAX_CLIENTS} clients are connected; close some and try again");
                let _ =
                    send(&stream, &response(Value::Null, Err(Error::new(Error::INTERNAL, text))));
                return Ok(());
            }
            let (handler, counted) = (new_handler(), clients.clone());
            let client = move || {
                let _counted = counted;
                // An error here means that the client has gone.
                let _ = serve_connection(&stream, handler);
            };
            std::thread::Builder::new().name("rpc_client".into()).spawn(client).map(drop)
        });
        if let Err(error) = started {
            tracing::warn!("cannot take an RPC client: {error}");
            std::thread::sleep(ACCEPT_RETRY);
        }
    }
}

fn send(mut stream: &UnixStream, reply: &Value) -> io::Result<()> {
    stream.write_all(format!("{reply}\n").as_bytes())
}

fn serve_connection(stream: &UnixStream, mut handler: impl Handler) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    let unreadable = |cause: &dyn std::fmt::Display| {
        response(Value::Null, Err(Error::new(Error::PARSE, format!("Parse error: {cause}"))))
    };
    loop {
        let text = match framing::next_request(&mut reader) {
            Ok(Some(text)) => text,
            Ok(None) => return Ok(()),
            // The next request's start cannot be found, so the connection ends.
            Err(error) => return send(stream, &unreadable(&error)),
        };
        let reply = match serde_json::from_slice(&text) {
            Ok(Value::Array(batch)) if !batch.is_empty() => {
                let replies: Vec<_> =
                    batch.into_iter().filter_map(|call| answer(&mut handler, call)).collect();
                (!replies.is_empty()).then(|| replies.into())
            }
            Ok(call) => answer(&mut handler, call),
            Err(error) => Some(unreadable(&error)),
        };
        if let Some(reply) = reply {
            send(stream, &reply)?;
        }
    }
}

/// Carries out one call. A notification, which has no id, gets no reply.
fn answer(handler: &mut impl Handler, mut call: Value) -> Option<Value> {
    let mut take = |key| call.get_mut(key).map(Value::take);
    let (version, id, method, params) =
        (take("jsonrpc"), take("id"), take("method"), take("params"));
    match method {
        Some(Value::String(method)) if version.is_none_or(|version| version == "2.0") => {
            let result = handler.call(&method, params.unwrap_or_default());
            id.map(|id| response(id, result))
        }
        _ => {
            let text = r#"Invalid request: it needs "jsonrpc": "2.0" and a "method" string"#;
            Some(response(id.unwrap_or_default(), Err(Error::new(Error::INVALID_REQUEST, text))))
        }
    }
}

fn response(id: Value, result: Result<Value, Error>) -> Value {
    match result {
        Ok(result) => json!({"jsonrpc": "2.0", "id": id, "result": result}),
        Err(Error { code, message }) => {
            json!({"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": message}})
        }
    }
}
