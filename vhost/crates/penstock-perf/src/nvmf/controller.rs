//! The set-up before the load: creates a controller, identifies its namespace and connects its I/O
//! queues.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use fabrics::tcp::{Event, Framing, InitParams, MAX_HEADER_BYTES, Pdu, Reader};
use fabrics::{ANY_CONTROLLER, Connect, ConnectData, Property};
use nvme_spec::dwords::feature;
use nvme_spec::identify::{IdentifyController, IdentifyNamespace, cns};
use nvme_spec::register::{self, Capabilities};
use nvme_spec::{Command, Completion, Sgl, Status};
use zerocopy::FromBytes;

use super::Flags;
use crate::pattern::Geometry;

const ADMIN_DEPTH: u16 = 31;
const PAGE_BYTES: usize = 4096;

/// A blocking connection, with one command in flight at a time.
struct SyncConnection(TcpStream);

impl SyncConnection {
    fn open(flags: &Flags) -> io::Result<Self> {
        let connection = Self(TcpStream::connect_timeout(&flags.address, flags.load.timeout)?);
        connection.0.set_nodelay(true)?;
        connection.0.set_read_timeout(Some(flags.load.timeout))?;
        connection.exchange(&Pdu::IcReq(InitParams::default()), &[])?;
        Ok(connection)
    }

    /// Sends a PDU, and returns the completion and any data that came back.
    fn exchange(&self, pdu: &Pdu, data: &[u8]) -> io::Result<(Completion, Vec<u8>)> {
        let mut header = [0; MAX_HEADER_BYTES];
        let len = Framing::default().encode(pdu, data.len() as u32, &mut header);
        (&self.0).write_all(&[&header[..len], data].concat())?;
        let (mut reader, mut fetched, mut ends_with_data) =
            (Reader::from_target(), Vec::new(), false);
        let mut bytes = [0; PAGE_BYTES];
        loop {
            let count = match (&self.0).read(&mut bytes) {
                Ok(0) => return Err(io::Error::other("the target closed the connection")),
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => {
                    return Err(io::Error::other("the target did not answer within --timeout"));
                }
                other => other?,
            };
            let mut input = &bytes[..count];
            while let Some(event) = reader.next(&mut input).map_err(io::Error::other)? {
                match event {
                    Event::Header(Pdu::Response(done), _) => return Ok((done, fetched)),
                    Event::Header(Pdu::IcResp(InitParams { alignment: 0, .. }), _) => {
                        return Ok(Default::default());
                    }
                    Event::Header(Pdu::C2hData { success, .. }, len)
                        if fetched.len() + len as usize <= PAGE_BYTES =>
                    {
                        ends_with_data = success;
                    }
                    Event::Data(part) => fetched.extend(part),
                    Event::End if ends_with_data => return Ok((Completion::default(), fetched)),
                    Event::End => {}
                    Event::Header(pdu, _) => {
                        return Err(io::Error::other(format!("the target answered with {pdu:?}")));
                    }
                }
            }
        }
    }

    /// `what` completes the error message "the target refused ...".
    fn execute(&self, what: &str, command: Command, data: &[u8]) -> io::Result<(u64, Vec<u8>)> {
        let (completion, fetched) = self.exchange(&Pdu::Command(command), data)?;
        match completion.status().code() {
            0 => Ok((completion.result.get(), fetched)),
            code if code == Status::CONNECT_INVALID_HOST.code() => {
                Err(io::Error::other("the target does not allow this host; check --hostnqn"))
            }
            code => Err(io::Error::other(format!("the target refused {what} ({code:#05x})"))),
        }
    }

    fn ask(&self, what: &str, command: Command) -> io::Result<u64> {
        Ok(self.execute(what, command.with_sgl(Sgl::Transport { len: 0 }), &[])?.0)
    }

    fn identify<T: FromBytes>(&self, what: &str, cns: u8, nsid: u32) -> io::Result<T> {
        let command =
            Command::identify(cns, nsid).with_sgl(Sgl::Transport { len: PAGE_BYTES as u32 });
        let data = self.execute(what, command, &[])?.1;
        let page = T::read_from_bytes(&data);
        page.map_err(|_| io::Error::other("the target left out part of an answer"))
    }

    /// Sends Connect, with the keep-alive timer off. Returns the controller's ID.
    fn connect(&self, flags: &Flags, queue_id: u16, controller_id: u16) -> io::Result<u16> {
        let (sq_size, what) = match queue_id {
            0 => (ADMIN_DEPTH, "--subnqn"),
            _ => (flags.load.queue_depth, "a queue"),
        };
        let command = Connect::command(queue_id, sq_size, 0);
        let command =
            command.with_sgl(Sgl::InCapsule { offset: 0, len: ConnectData::BYTES as u32 });
        let data = ConnectData {
            host_id: [1; 16],
            controller_id,
            subsystem_nqn: flags.subnqn.clone(),
            host_nqn: flags.hostnqn.clone(),
        };
        Ok(self.execute(what, command, &data.encode())?.0 as u16)
    }
}

pub struct Controller<'a> {
    flags: &'a Flags,
    id: u16,
    pub geometry: Geometry,
    /// This must stay open, because the target closes the I/O queues along with it.
    _admin: SyncConnection,
}

fn require(holds: bool, otherwise: impl FnOnce() -> String) -> io::Result<()> {
    if holds { Ok(()) } else { Err(io::Error::other(otherwise())) }
}

impl<'a> Controller<'a> {
    pub fn open(flags: &'a Flags) -> io::Result<Self> {
        let (admin, load) = (SyncConnection::open(flags)?, &flags.load);
        let id = admin.connect(flags, 0, ANY_CONTROLLER)?;
        let property = |it: Property| admin.ask("to start", it.encode());
        let depth =
            (Capabilities(property(Property::get(register::CAP))?).max_entries() - 1) as u16;
        require(load.queue_depth <= depth, || format!("a queue holds {depth} commands; lower -q"))?;
        property(Property::set(register::CC, register::CC_ENABLE_NVM))?;
        let deadline = Instant::now() + load.timeout;
        while property(Property::get(register::CSTS))? as u32 & register::CSTS_READY == 0 {
            require(Instant::now() < deadline, || "it did not start within --timeout".into())?;
            std::thread::sleep(Duration::from_millis(1));
        }

        let count = feature::encode_queue_count(flags.connections);
        let command = Command::set_feature(feature::NUMBER_OF_QUEUES, count);
        let queues = (admin.ask("--connections", command)? as u16).saturating_add(1);
        require(flags.connections <= queues, || {
            format!("it gives a host {queues} queues; lower --connections")
        })?;
        let controller: IdentifyController =
            admin.identify("to name itself", cns::CONTROLLER, 0)?;
        let room_bytes = controller.in_capsule_bytes() as u64;
        require(load.read_percent() == 100 || u64::from(load.io_size) <= room_bytes, || {
            format!("a write must fit in its capsule, which holds {room_bytes} bytes; lower -o")
        })?;
        let geometry =
            geometry(&admin.identify("--nsid", cns::NAMESPACE, flags.nsid)?, load.io_size)?;
        Ok(Self { flags, id, geometry, _admin: admin })
    }

    pub fn open_queue(&self, queue_id: u16) -> io::Result<TcpStream> {
        let connection = SyncConnection::open(self.flags)?;
        connection.connect(self.flags, queue_id, self.id)?;
        Ok(connection.0)
    }
}

fn geometry(namespace: &IdentifyNamespace, io_bytes: u32) -> io::Result<Geometry> {
    let blocks = namespace.nsze.get();
    require(blocks > 0, || "it has no such namespace; check --nsid".into())?;
    let block_bytes = 1 << namespace.format().lbads.clamp(9, 31);
    let chunk_blocks = io_bytes / block_bytes;
    let fits = (1..=blocks.min(1 << 16)).contains(&chunk_blocks.into());
    require(fits && io_bytes.is_multiple_of(block_bytes), || {
        format!("the namespace has {blocks} blocks of {block_bytes} bytes; change -o")
    })?;
    Ok(Geometry { block_bytes, chunk_blocks, chunks: blocks / u64::from(chunk_blocks) })
}
