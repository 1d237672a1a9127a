//! The target's NVMe/RDMA transport. Creating and destroying queue pairs is slow, so one thread
//! does it, and gives each pair to a [`group`] on a reactor. A host gets no key to our memory: the
//! target issues every RDMA read and write.

mod connection;
mod group;
mod manager;
mod pool;

use crate::transport::{Listener, Options, Port, Transport};
use crate::{Error, InvalidArgument, Missing};
use manager::Manager;
use rdma::{CmId, CmIdKey, PageAllocator};
use std::net::SocketAddr;
use std::sync::Arc;

impl From<rdma::Error> for Error {
    fn from(error: rdma::Error) -> Self {
        match error {
            rdma::Error::Os(what, cause) => Self::os(format!("cannot {what} for RDMA"), cause),
            rdma::Error::NoLibrary(_) | rdma::Error::NoDevice => Missing::Rdma(error).into(),
            _ => InvalidArgument::Rdma(error).into(),
        }
    }
}

pub struct Rdma(Arc<Manager>);

impl Rdma {
    pub fn new(options: Options) -> Result<Self, Error> {
        if options.max_io_bytes as usize > PageAllocator::LONGEST_RUN_BYTES {
            return Err(InvalidArgument::RdmaIoSize {
                max_bytes: PageAllocator::LONGEST_RUN_BYTES,
            }
            .into());
        }
        Manager::start(options).map(Self)
    }
}

impl Transport for Rdma {
    fn listen(&self, address: SocketAddr, port: Port) -> Result<Box<dyn Listener>, Error> {
        let mut state = self.0.lock();
        let id = CmId::listen(&self.0.events, address)?;
        let listener =
            RdmaListener { key: id.key(), address: id.local_address(), manager: self.0.clone() };
        state.listeners.insert(id.key(), (id, port));
        Ok(Box::new(listener))
    }
}

impl Drop for Rdma {
    fn drop(&mut self) {
        self.0.stop();
    }
}

struct RdmaListener {
    key: CmIdKey,
    address: SocketAddr,
    manager: Arc<Manager>,
}

impl Listener for RdmaListener {
    fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for RdmaListener {
    fn drop(&mut self) {
        self.manager.lock().listeners.remove(&self.key);
    }
}
