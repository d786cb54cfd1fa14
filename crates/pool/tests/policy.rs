//! One test for each promise that the placement policy makes.

use std::time::Duration;

use vramp_pool::sim::{Call, SimDevice};
use vramp_pool::{AllocError, Measure, NativeStats, PAGE, Pool, Stream};

const A: Stream = Stream { gpu: 0, id: 0 };
const B: Stream = Stream { gpu: 0, id: 1 };

fn pool(pages: u64) -> Pool<SimDevice> {
    Pool::new(SimDevice::new(pages * PAGE)).unwrap()
}

/// Allocates, and queues a kernel that writes the block.
fn write(pool: &mut Pool<SimDevice>, bytes: u64, stream: Stream) -> u64 {
    let block = pool.allocate(bytes, stream.id).unwrap();
    pool.device_mut().launch(stream, block.address..block.address + block.size);
    block.address
}

fn held_pages(pool: &Pool<SimDevice>) -> u64 {
    pool.device().held_bytes() / PAGE
}

/// Leaves four idle runs of two pages each, between live blocks.
fn fragmented(pages: u64) -> Pool<SimDevice> {
    let mut pool = pool(pages);
    let blocks: Vec<_> = (0..9).map(|_| write(&mut pool, 2 * PAGE, A)).collect();
    for &block in blocks.iter().skip(1).step_by(2) {
        pool.free(block).unwrap();
    }
    pool
}

#[test]
fn only_the_start_of_a_block_names_it() {
    let mut pool = pool(64);
    let blocks: Vec<_> = (0..5_000).map(|_| write(&mut pool, 1024, A)).collect();
    for &block in &blocks {
        for wrong in [block + 1, block + 512, block - 1, 0, u64::MAX] {
            assert!(pool.lookup(wrong).is_err() && pool.free(wrong).is_err(), "{wrong:#x}");
        }
        assert_eq!(pool.free(block).unwrap().address, block);
    }
    pool.validate();
}

#[test]
fn blocks_are_packed_across_pages() {
    let mut pool = pool(64);
    for _ in 0..8 {
        write(&mut pool, PAGE + PAGE / 4, A);
    }
    assert_eq!(held_pages(&pool), 10);
}

#[test]
fn a_hit_makes_no_driver_call() {
    let mut pool = fragmented(64);
    let calls = pool.device().call_count();
    let block = write(&mut pool, PAGE + 1, A);
    pool.free(block).unwrap();
    assert_eq!(pool.device().call_count(), calls);
}

#[test]
fn scattered_idle_pages_serve_one_large_block_without_waiting() {
    let mut pool = fragmented(64);
    write(&mut pool, 8 * PAGE, A);
    assert_eq!(held_pages(&pool), 18);
    assert_eq!((pool.device().calls(Call::Synchronize), pool.device().calls(Call::Unmap)), (0, 0));
}

#[test]
fn a_page_moves_back_to_its_old_address_for_nothing() {
    let mut pool = pool(64);
    let step = |pool: &mut Pool<SimDevice>| {
        let large = write(pool, PAGE, A);
        pool.free(large).unwrap();
        let small = write(pool, 512, A);
        pool.free(small).unwrap();
    };
    step(&mut pool);
    let maps = pool.device().calls(Call::Map);
    (0..10).for_each(|_| step(&mut pool));
    assert_eq!((held_pages(&pool), pool.device().calls(Call::Map)), (1, maps));
}

#[test]
fn another_stream_gets_memory_once_its_work_has_finished() {
    let mut pool = pool(64);
    let first = write(&mut pool, 8 * PAGE, A);
    pool.free(first).unwrap();
    write(&mut pool, 8 * PAGE, B);
    assert_eq!((held_pages(&pool), pool.device().calls(Call::Synchronize)), (16, 0));
    pool.device_mut().finish_all();
    assert_eq!(write(&mut pool, 8 * PAGE, B), first);
}

#[test]
fn a_full_card_waits_for_other_streams_before_failing() {
    let mut pool = pool(8);
    let first = write(&mut pool, 8 * PAGE, A);
    pool.free(first).unwrap();
    write(&mut pool, 8 * PAGE, B);
    assert_eq!(pool.stats().retries, 1);
}

#[test]
fn a_recorded_block_stays_active_until_the_other_stream_finishes() {
    let mut pool = pool(64);
    let shared = write(&mut pool, PAGE, A);
    pool.device_mut().wait_stream(B, A);
    pool.device_mut().launch(B, shared..shared + PAGE);
    pool.record_stream(shared, B).unwrap();
    pool.free(shared).unwrap();
    assert_eq!(pool.stats().own(Measure::AllocatedBytes), 0);
    assert_eq!(pool.stats().own(Measure::ActiveBytes), PAGE);
    assert_ne!(write(&mut pool, PAGE, A), shared);
    pool.device_mut().finish(B);
    assert_eq!(write(&mut pool, PAGE, A), shared);
}

#[test]
fn a_hopeless_request_takes_nothing_from_the_card() {
    let mut pool = pool(1000);
    pool.device_mut().set_neighbours(500 * PAGE);
    for bytes in [501 * PAGE, 1 << 63, u64::MAX] {
        assert_eq!(pool.allocate(bytes, 0), Err(AllocError::OutOfMemory));
    }
    assert_eq!(pool.device().calls(Call::Create), 0);
}

#[test]
fn the_native_allocator_counts_towards_the_cap_and_the_peaks() {
    let mut pool = pool(64);
    pool.set_cap(10 * PAGE);
    let mut native = NativeStats::default();
    native[Measure::HeldBytes as usize][1] = 6 * PAGE;
    pool.set_native_stats(native);
    assert_eq!(pool.allocate(5 * PAGE, 0), Err(AllocError::OutOfMemory));
    write(&mut pool, 4 * PAGE, A);
    pool.set_native_stats(NativeStats::default());
    let held = pool.stats()[Measure::HeldBytes].all;
    assert_eq!((held.current, held.peak), (4 * PAGE, 10 * PAGE));
    pool.reset_peaks();
    assert_eq!(pool.stats()[Measure::HeldBytes].all.peak, 4 * PAGE);
    assert_eq!(pool.stats().lifetime_peak(Measure::HeldBytes), 10 * PAGE);
}

#[test]
fn emptying_an_empty_cache_does_not_wait() {
    let mut pool = pool(64);
    write(&mut pool, 100, A);
    pool.empty_cache().unwrap();
    assert_eq!(pool.device().calls(Call::Synchronize), 0);
}

#[test]
fn a_capture_that_nobody_announced_is_not_disturbed() {
    let mut pool = fragmented(18);
    pool.device_mut().set_capturing(Some(B));
    assert_eq!(pool.allocate(PAGE, B.id), Err(AllocError::OutOfMemory));
}

#[test]
fn a_block_freed_during_a_capture_waits_for_a_stream_that_is_then_destroyed() {
    for other in [B, Stream { gpu: 1, id: 7 }] {
        let mut pool = pool(64);
        let shared = write(&mut pool, PAGE, A);
        pool.device_mut().launch_unchecked(other);
        pool.record_stream(shared, other).unwrap();
        pool.set_capturing(true);
        pool.free(shared).unwrap();
        pool.set_capturing(false);
        pool.device_mut().destroy_stream(other);
        pool.device_mut().finish(A);
        assert_ne!(write(&mut pool, PAGE, A), shared);
        pool.device_mut().finish(other);
        assert_eq!(write(&mut pool, PAGE, A), shared);
    }
}

#[test]
fn fifty_thousand_streams_cost_no_more_than_a_thousand() {
    for gpu_keeps_up in [true, false] {
        let mut pool = pool(64);
        let mut cost_of = |streams: std::ops::Range<u64>| {
            let calls = pool.device().call_count();
            for id in streams.clone() {
                let block = pool.allocate(100_000, id).unwrap();
                pool.device_mut().launch_unchecked(A);
                pool.free(block.address).unwrap();
                pool.device_mut().destroy_stream(Stream { gpu: 0, id });
                if gpu_keeps_up {
                    pool.device_mut().finish_all();
                }
            }
            let calls = (pool.device().call_count() - calls) / (streams.end - streams.start);
            (pool.bookkeeping_bytes(), calls)
        };
        let (early, late) = (cost_of(1..1_000), cost_of(1_000..50_000));
        assert!(
            late.0 <= early.0 && late.0 < 1 << 20 && late.1 <= early.1 + 1,
            "{early:?} {late:?}"
        );
        pool.validate();
    }
}

#[test]
fn a_stream_that_lost_its_free_list_does_not_share_unfinished_memory() {
    let mut pool = pool(512);
    for _ in 0..3 {
        let streams = (0..150).map(|id| Stream { gpu: 0, id });
        let blocks: Vec<_> = streams.map(|stream| write(&mut pool, PAGE, stream)).collect();
        for (id, block) in (0..).zip(blocks) {
            assert_eq!(pool.free(block).unwrap().stream, id);
        }
        pool.validate();
    }
}

/// Frees and allocates at random, and returns the most mappings that there were.
fn churn(pool: &mut Pool<SimDevice>, live: &mut [u64], rounds: u32, pause: Duration) -> usize {
    let mut random = fastrand::Rng::with_seed(u64::from(rounds));
    let mut most = 0;
    for _ in 0..rounds {
        let block = &mut live[random.usize(..live.len())];
        pool.free(*block).unwrap();
        *block = pool.allocate(random.u64(3 << 20..24 << 20), 0).unwrap().address;
        pool.device_mut().advance(pause);
        most = most.max(pool.device().mapping_count());
    }
    most
}

fn filled(device: SimDevice, blocks: usize, bytes: u64) -> (Pool<SimDevice>, Vec<u64>) {
    let mut pool = Pool::new(device).unwrap();
    let live = (0..blocks).map(|_| pool.allocate(bytes, 0).unwrap().address).collect();
    (pool, live)
}

#[test]
fn steady_churn_ends_in_hits() {
    let (mut pool, mut live) = filled(SimDevice::new(80 << 30), 512, 8 << 20);
    churn(&mut pool, &mut live, 200_000, Duration::from_nanos(300));
    let calls = pool.device().call_count();
    churn(&mut pool, &mut live, 100_000, Duration::from_nanos(300));
    assert!(pool.device().call_count() - calls < 1_000);
    let peak = |measure| pool.stats().lifetime_peak(measure) as f64;
    assert!(peak(Measure::HeldBytes) < 1.15 * peak(Measure::ActiveBytes));
}

#[test]
fn a_few_slow_moves_earn_no_slack_but_endless_ones_do() {
    let (mut pool, mut live) = filled(SimDevice::new(80 << 30).slowed(20), 6, 300 * PAGE);
    let mut random = fastrand::Rng::with_seed(1);
    let mut after = |rounds| {
        for _ in 0..rounds {
            let block = &mut live[random.usize(..6)];
            pool.free(*block).unwrap();
            *block = pool.allocate(random.u64(250..350) * PAGE, 0).unwrap().address;
        }
        let peak = |measure| pool.stats().lifetime_peak(measure) as f64;
        (pool.stats().pages_moved, peak(Measure::HeldBytes) / peak(Measure::ActiveBytes))
    };
    let (moved, ratio) = after(25);
    assert!(moved > 800 && ratio < 1.01, "{moved} pages moved, and {ratio} held");
    assert!(after(1000).1 > 1.01);
}

#[test]
fn moves_that_the_gpu_hides_earn_no_slack() {
    let held_after_churn = |gpu_is_busy| {
        let (mut pool, mut live) = filled(SimDevice::new(80 << 30), 512, 8 << 20);
        if gpu_is_busy {
            pool.device_mut().launch_unchecked(A);
        }
        churn(&mut pool, &mut live, 30_000, Duration::from_nanos(300));
        pool.stats().lifetime_peak(Measure::HeldBytes)
    };
    assert!(held_after_churn(true) < held_after_churn(false));
}

#[test]
fn a_graph_may_still_reach_memory_that_was_freed_after_its_capture() {
    let (mut pool, mut live) = filled(SimDevice::new(2 << 30), 64, 8 << 20);
    let captured = live.clone();
    pool.set_capturing(true);
    pool.set_capturing(false);
    churn(&mut pool, &mut live, 20_000, Duration::from_millis(10));
    assert!(pool.device().calls(Call::Unmap) > 0);
    let pages =
        captured.iter().flat_map(|&block| (block..block + (8 << 20)).step_by(PAGE as usize));
    assert!(pages.into_iter().all(|address| pool.device().resolve(address, 0).is_some()));
}

#[test]
fn mappings_stay_bounded_even_without_fences() {
    let mut pool = Pool::new(SimDevice::new(80 << 30).without_fences()).unwrap();
    pool.set_cap(1 << 30);
    let mut random = fastrand::Rng::with_seed(1);
    let mut live = std::collections::VecDeque::new();
    let mut most = 0;
    while pool.stats().pages_moved < 100_000 {
        match pool.allocate(random.u64(PAGE..150 * PAGE), 0) {
            Ok(block) => live.push_back(block.address),
            Err(_) => drop(pool.free(live.swap_remove_back(random.usize(..live.len())).unwrap())),
        }
        pool.device_mut().advance(Duration::from_secs(1));
        most = most.max(pool.device().mapping_count());
    }
    assert!(most < 70_000, "{most} mappings");
}

/// Forward and backward through layers of these sizes, each with a workspace and a gradient.
fn training_step(pool: &mut Pool<SimDevice>, layers: &[u64]) {
    let with_workspace = |pool: &mut Pool<SimDevice>, bytes| {
        let (output, workspace) = (write(pool, bytes, A), write(pool, 2 * bytes + 4096, A));
        pool.free(workspace).unwrap();
        output
    };
    let outputs: Vec<u64> = layers.iter().map(|&bytes| with_workspace(pool, bytes)).collect();
    let mut gradient = write(pool, PAGE, A);
    for (&output, &bytes) in outputs.iter().zip(layers).rev() {
        let next = with_workspace(pool, bytes);
        pool.free(std::mem::replace(&mut gradient, next)).unwrap();
        pool.free(output).unwrap();
    }
    pool.free(gradient).unwrap();
    pool.device_mut().finish_all();
    pool.device_mut().advance(Duration::from_secs(1));
}

#[test]
fn steps_that_are_all_alike_soon_map_nothing() {
    let stops_mapping = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let layers: Vec<u64> = (0..20).map(|_| random.u64(PAGE..64 * PAGE)).collect();
        let mut pool = pool(8192);
        (0..12).for_each(|_| training_step(&mut pool, &layers));
        let before = pool.device().calls(Call::Map);
        (0..4).for_each(|_| training_step(&mut pool, &layers));
        pool.validate();
        let peak = |measure| pool.stats().lifetime_peak(measure) as f64;
        assert!(peak(Measure::HeldBytes) < 1.02 * peak(Measure::RequestedBytes));
        pool.device().calls(Call::Map) == before
    };
    assert_eq!((0..40).filter(|&seed| stops_mapping(seed)).count(), 40);
}
