//! The transport and addresses of one path to a subsystem.

use super::link::{ConnectParams, Link};
use super::{rdma, tcp};
use crate::{Error, InvalidArgument};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

const DEFAULT_PORT: u16 = 4420;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kind {
    Tcp,
    Rdma,
}

impl Kind {
    fn parse(trtype: &str) -> Option<Self> {
        [Self::Tcp, Self::Rdma].into_iter().find(|it| it.name().eq_ignore_ascii_case(trtype))
    }

    fn name(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Rdma => "RDMA",
        }
    }
}

/// An endpoint in the form of RPC parameters.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PathParams {
    pub trtype: String,
    pub traddr: String,
    pub adrfam: Option<String>,
    pub trsvcid: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hostaddr: Option<String>,
    #[serde(default)]
    pub hdgst: bool,
    #[serde(default)]
    pub ddgst: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Endpoint {
    kind: Kind,
    target: SocketAddr,
    source: Option<IpAddr>,
    header_digest: bool,
    data_digest: bool,
}

fn parse_ip(key: &'static str, text: &str) -> Result<IpAddr, InvalidArgument> {
    let bare = text.trim().trim_start_matches('[').trim_end_matches(']');
    bare.parse().map_err(|_| InvalidArgument::IpAddress { key, text: text.into() })
}

fn family(address: IpAddr) -> &'static str {
    if address.is_ipv4() { "IPv4" } else { "IPv6" }
}

impl Endpoint {
    /// Whether a `trtype` is that of a fabric.
    pub fn is_fabric(trtype: &str) -> bool {
        Kind::parse(trtype).is_some()
    }

    pub fn parse(params: &PathParams) -> Result<Self, Error> {
        let PathParams { trtype, traddr, adrfam, trsvcid, hostaddr, hdgst, ddgst } = params;
        let parse = || {
            let kind =
                Kind::parse(trtype).ok_or_else(|| InvalidArgument::NotAFabric(trtype.clone()))?;
            let address = parse_ip("traddr", traddr)?;
            let actual = family(address);
            if let Some(adrfam) = adrfam.as_ref().filter(|it| !it.eq_ignore_ascii_case(actual)) {
                let (traddr, adrfam) = (traddr.clone(), adrfam.clone());
                return Err(InvalidArgument::AddressFamily { traddr, actual, adrfam });
            }
            let port = trsvcid.as_ref().map_or(Ok(DEFAULT_PORT), |text| {
                let port = text.trim().parse().ok().filter(|&port| port != 0);
                port.ok_or_else(|| InvalidArgument::Port(text.clone()))
            })?;
            let source = hostaddr.as_ref().map(|text| parse_ip("hostaddr", text)).transpose()?;
            if source.is_some_and(|source| family(source) != actual) {
                return Err(InvalidArgument::HostAddressFamily(actual));
            }
            if kind != Kind::Tcp && (*hdgst || *ddgst) {
                return Err(InvalidArgument::DigestsWithoutTcp);
            }
            let target = SocketAddr::new(address, port);
            Ok(Self { kind, target, source, header_digest: *hdgst, data_digest: *ddgst })
        };
        parse().map_err(Error::Invalid)
    }

    pub fn params(&self) -> PathParams {
        PathParams {
            trtype: self.kind.name().into(),
            traddr: self.target.ip().to_string(),
            adrfam: Some(family(self.target.ip()).into()),
            trsvcid: Some(self.target.port().to_string()),
            hostaddr: self.source.map(|source| source.to_string()),
            hdgst: self.header_digest,
            ddgst: self.data_digest,
        }
    }

    /// SPDK's transport ID.
    pub fn trid(&self, subnqn: &str) -> Value {
        let PathParams { trtype, traddr, adrfam, trsvcid, .. } = self.params();
        json!({"trtype": trtype, "adrfam": adrfam, "traddr": traddr, "trsvcid": trsvcid, "subnqn": subnqn})
    }

    pub(super) fn address(&self) -> SocketAddr {
        self.target
    }

    pub(super) fn is_same_path(&self, other: &Self) -> bool {
        (self.kind, self.target, self.source) == (other.kind, other.target, other.source)
    }

    pub(super) fn connect(&self, queue: Queue, timeout: Duration) -> Result<Box<dyn Link>, Error> {
        let Self { kind, target, source, header_digest, data_digest } = *self;
        let Queue { id: queue_id, controller_id, entries, in_capsule_bytes } = queue;
        let params = ConnectParams {
            target,
            source,
            queue_id,
            controller_id,
            entries,
            in_capsule_bytes,
            header_digest,
            data_digest,
            timeout,
        };
        match kind {
            Kind::Tcp => Ok(Box::new(tcp::connect(&params)?)),
            Kind::Rdma => Ok(Box::new(rdma::connect(&params)?)),
        }
    }
}

/// The queue that a link is for. The fields are those of [`ConnectParams`].
#[derive(Clone, Copy)]
pub(super) struct Queue {
    pub id: u16,
    pub controller_id: u16,
    pub entries: u16,
    pub in_capsule_bytes: usize,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind.name(), self.target)
    }
}
