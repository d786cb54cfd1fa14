use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use vramp_base::{Config, config};

use crate::output::{self, BAD_INPUT};

/// Show who holds each GPU's memory, and who is waiting for it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  vramp status
  vramp status --watch")]
pub(crate) struct Status {
    /// Keep it up to date, until Ctrl-C
    #[arg(long)]
    watch: bool,
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

impl Status {
    pub fn main(self) -> u8 {
        match Config::from_env() {
            Ok(settings) => config::update(|config| *config = settings),
            Err(error) => return output::fail(error, BAD_INPUT),
        }
        let redraws = io::stdout().is_terminal() && !self.json;
        loop {
            let Some(status) = vramp_reservation::status() else {
                return output::fail(
                    "NVIDIA's management library does not answer (check nvidia-smi)",
                    BAD_INPUT,
                );
            };
            let text =
                if self.json { serde_json::json!(status).to_string() } else { status.to_string() };
            if !self.watch {
                return output::finish(text, 0);
            }
            let view = if redraws { redraw(&text) } else { text };
            if writeln!(io::stdout(), "{view}").is_err() {
                return 0;
            }
            std::thread::sleep(Duration::from_secs(1));
        }
    }
}

/// Draws over the last view in the ordinary screen, which leaves nothing to restore at exit.
fn redraw(text: &str) -> String {
    let rows = terminal_size::terminal_size().map_or(usize::MAX, |(_, height)| height.0.into());
    let mut lines: Vec<&str> = text.lines().collect();
    if lines.len() >= rows {
        lines.truncate(rows.saturating_sub(2));
        lines.push("(More below. Enlarge the window, or leave out --watch.)");
    }
    format!("\x1b[H{}\x1b[J", lines.join("\x1b[K\n"))
}
