//! Simulates a recorded step under the real pager and pool, on a GPU that only keeps time.
//!
//!     cargo run --release -p vramp-pager --example simulate -- FILE.json.gz [--vary] SHARE...
//!
//! Each share is of the job's live memory. `--vary` gives every step another size of input.

mod gpu;
mod job;

use std::error::Error;
use std::fs::File;
use std::io::BufReader;
use std::time::Instant;

use job::{Job, Recording};

const STEPS: usize = 16;
const WARM_FROM: usize = 6;

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1).peekable();
    let path = arguments.next().ok_or("expected a recording of operators")?;
    let varies = arguments.next_if_eq("--vary").is_some();
    let file = flate2::read::GzDecoder::new(File::open(&path)?);
    let recording: Recording = serde_json::from_reader(BufReader::new(file))?;
    let mut random = fastrand::Rng::with_seed(1);
    let scales: Vec<f64> =
        (0..STEPS).map(|_| if varies { 0.3 + 0.7 * random.f64() } else { 1.0 }).collect();

    let mut unlimited = Job::new(&recording, 256 << 30);
    let usual: Vec<f64> = scales.iter().map(|&scale| unlimited.step(scale)).collect();
    let live = unlimited.pager.totals().needed;
    println!("{path}: {} MiB, {:.0} ms. Simulated:", live >> 20, usual[STEPS - 1] / 1e3);
    for share in arguments {
        let mut job =
            Job::new(&recording, (share.parse::<f64>()? * live as f64) as u64 >> 21 << 21);
        let first: Vec<_> =
            (0..WARM_FROM).map(|at| format!("{:.2}", job.step(scales[at]) / usual[at])).collect();
        let (before, mapped, began) =
            (job.pager.totals(), job.machine.borrow().mapped_pages, Instant::now());
        let warm: f64 = scales[WARM_FROM..].iter().map(|&scale| job.step(scale)).sum();
        let (after, steps) = (job.pager.totals(), (STEPS - WARM_FROM) as u64);
        let each = |bytes: u64| (bytes / steps) >> 20;
        println!(
            "  {share}: {:.3} warm, after {}. A step: {} MiB in, {} out, {} compacted, {} recomputed, {} pages mapped, \
             {} slow operators, {:.1} ms of this CPU",
            warm / usual[WARM_FROM..].iter().sum::<f64>(),
            first.join(" "),
            each(after.to_card - before.to_card),
            each(after.to_host - before.to_host),
            each(after.compacted - before.compacted),
            each(after.recomputed - before.recomputed),
            (job.machine.borrow().mapped_pages - mapped) / steps,
            (after.slow_operators - before.slow_operators) / steps,
            began.elapsed().as_secs_f64() * 1e3 / steps as f64,
        );
    }
    Ok(())
}
