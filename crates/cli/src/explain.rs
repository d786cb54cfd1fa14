use std::error::Error;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use vramp_explain::{Report, Unreadable};

use crate::output::{self, BAD_INPUT};

/// Say where the memory went, from an error, a log, a PyTorch snapshot or a recording
#[derive(clap::Args)]
#[command(after_help = "Examples:
  vramp explain train.log
  vramp explain -                        paste an error, then press Ctrl-D (Ctrl-Z on Windows)
  vramp explain snapshot.pickle --html report.html
  vramp explain recordings/              every rank's recording")]
pub(crate) struct Explain {
    /// Files, gzipped or not; folders of recordings; - for standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
    /// Also write one self-contained page, with a timeline and a flame graph
    #[arg(long, value_name = "OUT")]
    html: Option<PathBuf>,
}

impl Explain {
    pub fn main(self, quiet: bool) -> u8 {
        let (mut report, mut status) = (Report::default(), 0);
        for named in &self.files {
            let mut has_read_any = false;
            let files = files_in(named).unwrap_or_else(|error| {
                leave_out(&mut report, named, &error);
                Vec::new()
            });
            for path in files {
                match add(&mut report, &path, quiet) {
                    Ok(()) => has_read_any = true,
                    Err(error) => leave_out(&mut report, &path, &*error),
                }
            }
            // A stray file in a folder is no mistake of the user's.
            status = if has_read_any { status } else { BAD_INPUT };
        }
        if report.is_empty() {
            return status;
        }
        if let Some(page) = &self.html
            && let Err(error) = write_page(page, &report)
        {
            return output::fail_on(page, error);
        }
        match serde_json::to_string(&report) {
            Ok(json) if self.json => output::finish(json, status),
            Ok(_) => output::finish(report, status),
            Err(error) => output::fail(error, BAD_INPUT),
        }
    }
}

fn add(report: &mut Report, path: &Path, quiet: bool) -> Result<(), Box<dyn Error>> {
    let name = if path == Path::new("-") { "input".into() } else { path.to_string_lossy() };
    Ok(report.add(&name, output::open(path, quiet)?)?)
}

fn leave_out(report: &mut Report, path: &Path, error: &dyn Error) {
    output::fail_on(path, error);
    let file = path.to_string_lossy().into_owned();
    report.unreadable.push(Unreadable { file, error: error.to_string() });
}

/// The recordings and snapshots in a folder, or else the path itself.
fn files_in(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files =
        fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    let endings = [".vramp", ".pickle", ".pkl"];
    files.retain(|file| {
        endings.iter().any(|end| file.to_string_lossy().trim_end_matches(".gz").ends_with(end))
    });
    files.sort();
    if files.is_empty() {
        return Err(io::Error::other("this folder has no recordings or snapshots"));
    }
    Ok(files)
}

/// `vramp explain --html a.pickle b.pickle` is an easy slip, so only a page is ever replaced.
fn write_page(path: &Path, report: &Report) -> io::Result<()> {
    let is_page = path.extension().is_some_and(|end| end == "html" || end == "htm");
    if !is_page && fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() > 0) {
        return Err(io::Error::other(
            "this exists, and is not an .html file, so it is left as it is",
        ));
    }
    fs::write(path, report.to_html())
}
