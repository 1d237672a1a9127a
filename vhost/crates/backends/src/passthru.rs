//! A layer that passes every request to its base unchanged, and counts the bytes that were read
//! and written. It is the example of `docs/dev/layers.md`.

use bdev::layer::{Bases, Children, Finished, Layer};
use bdev::{Backend, Bdev, Capabilities, Error, Io, Kind, Op, Registry, Route, Status};
use reactor::Waker;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use uuid::Uuid;

pub const KIND: Kind = Kind {
    create_method: "bdev_passthru_create",
    delete_method: "bdev_passthru_delete",
    product_name: "passthru",
    base_param: Some("base_bdev_name"),
    create,
};

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Params {
    name: String,
    base_bdev_name: String,
    uuid: Option<Uuid>,
}

/// The successful reads and writes since this process made the bdev.
#[derive(Default)]
struct Counts {
    bytes_read: AtomicU64,
    bytes_written: AtomicU64,
}

struct Passthru {
    bases: Bases,
    counts: Arc<Counts>,
}

fn create(bdevs: &Registry, params: Value) -> Result<Arc<Bdev>, Error> {
    let Params { name, base_bdev_name, uuid } = serde_json::from_value(params)?;
    let bases =
        Bases::claim(&format!("passthru bdev {name:?}"), vec![bdevs.get(&base_bdev_name)?])?;
    Bdev::new(bases.spec(name, uuid), Passthru { bases, counts: Arc::default() })
}

impl Backend for Passthru {
    fn product_name(&self) -> &'static str {
        KIND.product_name
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::inherited(&self.bases)
    }

    fn bases(&self) -> &[Arc<Bdev>] {
        &self.bases
    }

    fn open(&self) -> Result<Route, Error> {
        self.bases.open(Waker::new(), Counter(self.counts.clone()))
    }

    fn config(&self, bdev: &Bdev) -> Option<(&'static str, Value)> {
        let (name, base_bdev_name) = (bdev.name().into(), self.bases[0].name().into());
        Some((KIND.create_method, json!(Params { name, base_bdev_name, uuid: Some(bdev.uuid()) })))
    }

    fn describe(&self, bdev: &Bdev) -> Value {
        json!({"passthru": {
            "name": bdev.name(),
            "base_bdev_name": self.bases[0].name(),
            "bytes_read": self.counts.bytes_read.load(Relaxed),
            "bytes_written": self.counts.bytes_written.load(Relaxed),
        }})
    }
}

struct Counter(Arc<Counts>);

impl Layer for Counter {
    type State = ();

    fn start(&mut self, io: Io, children: &mut Children<()>) {
        children.forward(io, (), 0);
    }

    fn finish(&mut self, Finished { io, status, .. }: Finished<()>, _: &mut Children<()>) {
        match (io.op(), status) {
            (Op::Read, Status::Ok) => self.0.bytes_read.fetch_add(io.len_bytes(), Relaxed),
            (Op::Write, Status::Ok) => self.0.bytes_written.fetch_add(io.len_bytes(), Relaxed),
            _ => 0,
        };
        io.complete(status);
    }
}
