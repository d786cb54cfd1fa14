use std::error::Error;
use std::path::PathBuf;

use vramp_base::Size;
use vramp_trace::History;

use crate::output::{self, DOES_NOT_FIT};

/// Find out how much memory a recorded job needs under vramp, without a GPU
#[derive(clap::Args)]
#[command(after_help = "Examples:
  vramp replay snapshot.pickle
  vramp replay trace.csv.gz --capacity 24G --json")]
pub(crate) struct Replay {
    /// A PyTorch snapshot, a recording or a CSV trace, gzipped or not; - for standard input
    file: PathBuf,
    /// Ask whether the job fits in this much, such as 24G. If not, the exit status is 1
    #[arg(long, value_name = "SIZE")]
    capacity: Option<Size>,
    /// Which GPU of the file to replay [default: the one with the highest peak]
    #[arg(long, value_name = "INDEX")]
    gpu: Option<u16>,
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

impl Replay {
    pub fn main(self, quiet: bool) -> u8 {
        let history = match self.read(quiet) {
            Ok(history) => history,
            Err(error) => return output::fail_on(&self.file, error),
        };
        let replay = vramp_explain::replay(&history, self.capacity.map(|size| size.0));
        let status = if replay.fits { 0 } else { DOES_NOT_FIT };
        if self.json {
            output::finish(serde_json::json!(replay), status)
        } else {
            output::finish(replay, status)
        }
    }

    fn read(&self, quiet: bool) -> Result<History, Box<dyn Error>> {
        let (format, input) = vramp_trace::sniff(output::open(&self.file, quiet)?)?;
        let histories = vramp_trace::read(format, input)?.histories.into_iter();
        let chosen = histories.filter(|history| self.gpu.is_none_or(|gpu| gpu == history.gpu));
        let fullest = chosen.max_by_key(|history| history.trace.peak_live_bytes);
        Ok(fullest.ok_or("there are no allocations to replay")?)
    }
}
