//! Random programs against the model, and a sweep that fails every driver call in turn.

mod mirror;
mod model;

use model::{CAPACITY, Model, Op, Ordering, STREAMS};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngSeed, TestRunner};
use vramp_pool::PAGE;
use vramp_pool::sim::{Call, SimDevice};

/// Seeded, so that CI is repeatable. `PROPTEST_CASES` lengthens the search.
fn config() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

fn size() -> impl Strategy<Value = u64> {
    prop_oneof![
        1..4096u64,
        1..=(1u64 << 20),
        (1u64 << 20)..4 * PAGE,
        (1..8u64).prop_map(|pages| pages * PAGE),
        PAGE..30 * PAGE,
    ]
}

fn healthy_op() -> impl Strategy<Value = Op> {
    let ordering = prop_oneof![
        Just(Ordering::RecordStream),
        Just(Ordering::RecordAndDestroy),
        Just(Ordering::WaitBeforeFree),
        Just(Ordering::WaitAfterFree),
    ];
    // Mostly one stream, since pages move only within a stream until their work has finished.
    let stream = prop_oneof![Just(0), 0..STREAMS];
    prop_oneof![
        40 => (size(), stream).prop_map(|(bytes, stream)| Op::Allocate { bytes, stream }),
        24 => any::<usize>().prop_map(|pick| Op::Free { pick }),
        14 => (any::<usize>(), 0..STREAMS, any::<bool>(), ordering).prop_map(
            |(pick, side, on_peer, ordering)| Op::UseElsewhereAndFree { pick, side, on_peer, ordering }
        ),
        3 => size().prop_map(|bytes| Op::OnPassingStream { bytes }),
        6 => (0..STREAMS).prop_map(|stream| Op::Finish { stream }),
        3 => Just(Op::FinishAll),
        1 => prop_oneof![Just(0), 0..CAPACITY / 4].prop_map(|keep| Op::Trim { keep }),
        1 => (CAPACITY / 3..=CAPACITY).prop_map(|bytes| Op::SetCap { bytes }),
        1 => (0..CAPACITY / 2).prop_map(|bytes| Op::Neighbours { bytes }),
        1 => Just(Op::AddPeer),
        1 => prop::bool::weighted(0.3).prop_map(Op::Capture),
    ]
}

fn any_op() -> impl Strategy<Value = Op> {
    let fail = (0..40u64, prop_oneof![Just(1), 1..30u64], any::<bool>())
        .prop_map(|(after, count, out_of_memory)| Op::Fail { after, count, out_of_memory });
    prop_oneof![20 => healthy_op(), 1 => fail]
}

fn run(device: SimDevice, ops: &[Op]) -> Model {
    let mut model = Model::new(device);
    ops.iter().for_each(|op| model.apply(op));
    model
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn with_a_healthy_driver(ops in prop::collection::vec(healthy_op(), 1..300)) {
        run(SimDevice::new(CAPACITY), &ops).wind_up();
    }

    #[test]
    fn with_a_failing_driver(ops in prop::collection::vec(any_op(), 1..300)) {
        run(SimDevice::new(CAPACITY), &ops).wind_up();
    }

    #[test]
    fn repeated_as_steps(step in prop::collection::vec(any_op(), 1..60), on_one_stream: bool) {
        let mut model = Model::new(SimDevice::new(CAPACITY));
        let is_kept = |op: &&Op| {
            !on_one_stream || !matches!(op, Op::Allocate { stream: 1.., .. } | Op::OnPassingStream { .. } | Op::Trim { .. })
        };
        for _ in 0..6 {
            step.iter().filter(is_kept).for_each(|op| model.apply(op));
            step.iter().for_each(|_| model.apply(&Op::Free { pick: 0 }));
        }
        model.wind_up();
    }

    #[test]
    fn with_a_driver_that_has_no_fences(ops in prop::collection::vec(any_op(), 1..200)) {
        run(SimDevice::new(CAPACITY).without_fences(), &ops).wind_up();
    }
}

#[test]
fn every_driver_call_fails_in_turn() {
    let strategy = prop::collection::vec(healthy_op(), 90);
    let mut ops = strategy.new_tree(&mut TestRunner::new(config())).unwrap().current();
    ops.insert(30, Op::AddPeer);
    ops.extend([Op::Capture(false), Op::Allocate { bytes: 20 * PAGE, stream: 1 }]);
    ops.push(Op::Trim { keep: 0 });

    let healthy = run(SimDevice::new(CAPACITY), &ops);
    let device = healthy.pool.device();
    use Call::*;
    for call in
        [Available, Create, Release, Map, Grant, Unmap, Record, RecordAll, IsDone, Synchronize]
    {
        assert!(device.calls(call) > 0, "the scenario never makes {call:?}");
    }
    assert!(healthy.pool.stats().pages_moved > 0);

    for after in 0..device.call_count() {
        for (count, out_of_memory) in [(1, false), (1, true), (1_000_000, false)] {
            let mut model = Model::new(SimDevice::new(CAPACITY));
            model.apply(&Op::Fail { after, count, out_of_memory });
            ops.iter().for_each(|op| model.apply(op));
            model.wind_up();
        }
    }
}
