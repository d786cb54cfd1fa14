//! The folder of `--record`, and the names of the files in it.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use super::writer::Writer;

/// Makes the folder, and finds out now whether it can be written. The path that it returns is
/// absolute, since the job may change its working directory.
pub fn prepare(folder: &Path) -> io::Result<PathBuf> {
    std::fs::create_dir_all(folder)?;
    tempfile::tempfile_in(folder)?;
    std::path::absolute(folder)
}

/// Starts a recording that is named after this machine and process. It never opens a file that
/// exists: ids repeat, above all in containers.
pub fn create(
    folder: &Path,
    prefix: &str,
    rank: Option<u32>,
) -> io::Result<(PathBuf, Writer<File>)> {
    let pid = std::process::id();
    let host = nix::unistd::gethostname()?.to_string_lossy().replace('/', "_");
    for attempt in 1.. {
        let suffix = if attempt == 1 { String::new() } else { format!("-{attempt}") };
        let path = folder.join(format!("{prefix}{host}-{pid}{suffix}.vramp"));
        match File::create_new(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            file => return Ok((path, Writer::new(file?, pid, rank)?)),
        }
    }
    unreachable!("some name is free")
}
