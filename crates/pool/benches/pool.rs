//! The pool's own time, on the simulated device. Run with `cargo bench -p vramp-pool`.

use std::ops::Range;
use std::time::Duration;

use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use vramp_pool::sim::SimDevice;
use vramp_pool::{Measure, Pool};

const SMALL: Range<u64> = 4 << 10..32 << 10;
const LARGE: Range<u64> = 3 << 20..24 << 20;
/// With this between operations, the pool earns the slack that lets churn settle into hits.
const RAPID: Duration = Duration::from_nanos(250);
/// With this it earns none, so large blocks keep missing.
const SLOW: Duration = Duration::from_secs(1);

struct Churn {
    pool: Pool<SimDevice>,
    live: Vec<u64>,
    sizes: Range<u64>,
    pause: Duration,
    random: fastrand::Rng,
}

impl Churn {
    fn new(blocks: usize, sizes: Range<u64>, pause: Duration) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let mut pool = Pool::new(SimDevice::new(2 << 40)).unwrap();
        let allocate = |_| pool.allocate(random.u64(sizes.clone()), 0).unwrap().address;
        let live = (0..blocks).map(allocate).collect();
        let mut churn = Churn { pool, live, sizes, pause, random };
        (0..400_000).for_each(|_| churn.round());
        churn
    }

    fn round(&mut self) {
        let index = self.random.usize(..self.live.len());
        self.pool.free(self.live[index]).unwrap();
        let bytes = self.random.u64(self.sizes.clone());
        self.live[index] = self.pool.allocate(bytes, 0).unwrap().address;
        self.pool.device_mut().advance(self.pause);
    }
}

fn churn(criterion: &mut Criterion) {
    for (name, sizes, pause) in
        [("small", SMALL, RAPID), ("large", LARGE, RAPID), ("missing", LARGE, SLOW)]
    {
        let mut group = criterion.benchmark_group(name);
        for blocks in [512, 10_000, 100_000] {
            let mut churn = None;
            group.bench_function(BenchmarkId::from_parameter(blocks), |bencher| {
                let churn = churn.get_or_insert_with(|| Churn::new(blocks, sizes.clone(), pause));
                bencher.iter(|| churn.round());
            });
            if let Some(Churn { pool, .. }) = churn {
                let peak = |measure| pool.stats().lifetime_peak(measure) as f64;
                println!(
                    "{name}/{blocks}: held {:.3} of live, {} bytes of bookkeeping a block\n",
                    peak(Measure::HeldBytes) / peak(Measure::ActiveBytes),
                    pool.bookkeeping_bytes() / blocks,
                );
            }
        }
    }
}

criterion_group!(benches, churn);
criterion_main!(benches);
