//! `penstock-perf signature`: names the known data in a file or block device. The Python package
//! calls this, so that it refuses the same devices as the generator and the daemon.

use std::error::Error;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};

use clap::Args;

#[derive(Args)]
pub struct Flags {
    /// A file or block device
    path: PathBuf,
}

pub fn run(Flags { path }: &Flags) -> Result<(), Box<dyn Error>> {
    let found = find(path).map_err(|cause| format!("cannot read {}: {cause}", path.display()))?;
    Ok(found.map_or(Ok(()), |found| writeln!(io::stdout(), "{found}"))?)
}

fn find(path: &Path) -> io::Result<Option<&'static str>> {
    let kind = path.metadata()?.file_type();
    if !kind.is_file() && !kind.is_block_device() {
        return Err(io::Error::other("it is neither a file nor a block device"));
    }
    let mut file = File::open(path)?;
    lvol_bdev::signature::find_with(file.seek(SeekFrom::End(0))?, |offset_bytes, len| {
        let mut window = vec![0; len];
        file.read_exact_at(&mut window, offset_bytes).map(|()| window)
    })
}
