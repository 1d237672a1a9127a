//! NVMe/RDMA. One thread makes and destroys queue pairs, which is slow, and gives each to a
//! [`group`] on a reactor. A host gets no key to any of our memory: only we read and write.

mod connection;
mod group;
mod manager;
mod pool;

use crate::Error;
use crate::transport::{Listener, Options, Port, Transport};
use manager::Manager;
use rdma::{Id, Key, Pages};
use std::net::SocketAddr;
use std::sync::Arc;

impl From<rdma::Error> for Error {
    fn from(error: rdma::Error) -> Self {
        match error {
            rdma::Error::Os(what, cause) => Self::os(format!("cannot {what} for RDMA"), cause),
            rdma::Error::NoLibrary(_) | rdma::Error::NoDevice => Self::NotFound(error.to_string()),
            _ => Self::Invalid(error.to_string()),
        }
    }
}

pub struct Rdma(Arc<Manager>);

impl Rdma {
    pub fn new(options: Options) -> Result<Self, Error> {
        if options.max_io_bytes as usize > Pages::LONGEST_RUN_BYTES {
            let most = Pages::LONGEST_RUN_BYTES;
            return Err(Error::Invalid(format!("for RDMA, give a max_io_size of at most {most}")));
        }
        Manager::start(options).map(Self)
    }
}

impl Transport for Rdma {
    fn listen(&self, address: SocketAddr, port: Port) -> Result<Box<dyn Listener>, Error> {
        let mut state = self.0.lock();
        let id = Id::listen(&self.0.events, address)?;
        let door = Door { key: id.key(), address: id.local_address(), manager: self.0.clone() };
        state.listeners.insert(id.key(), (id, port));
        Ok(Box::new(door))
    }
}

impl Drop for Rdma {
    fn drop(&mut self) {
        self.0.stop();
    }
}

struct Door {
    key: Key,
    address: SocketAddr,
    manager: Arc<Manager>,
}

impl Listener for Door {
    fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.manager.lock().listeners.remove(&self.key);
    }
}
