use std::error::Error;
use std::path::PathBuf;

use vramp_explain::Size;
use vramp_trace::Trace;

use crate::{BAD_INPUT, DOES_NOT_FIT, output};

/// Find out how much memory a recorded job needs under vramp, without a GPU
#[derive(clap::Args)]
#[command(after_help = "Examples:
  vramp replay trace.csv.gz
  vramp replay trace.csv.gz --capacity 24G --json")]
pub(crate) struct Replay {
    /// A CSV trace with the columns op,id,bytes,stream, gzipped or not; - for standard input
    file: PathBuf,
    /// Ask whether the job fits in this much, such as 24G. If not, the exit status is 1
    #[arg(long, value_name = "SIZE")]
    capacity: Option<Size>,
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

impl Replay {
    pub fn main(self) -> u8 {
        let trace = match self.read() {
            Ok(trace) => trace,
            Err(error) => return output::fail(format_args!("{:?}: {error}", self.file), BAD_INPUT),
        };
        let replay = vramp_explain::replay(&trace, self.capacity.map(|size| size.0));
        let status = if replay.fits { 0 } else { DOES_NOT_FIT };
        if self.json {
            output::finish(serde_json::json!(replay), status)
        } else {
            output::finish(replay, status)
        }
    }

    fn read(&self) -> Result<Trace, Box<dyn Error>> {
        Ok(vramp_trace::read_table(output::open(&self.file)?)?)
    }
}
