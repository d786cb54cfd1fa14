//! Moments that random programs seldom reach.

mod model;

use model::{MIB, Model, call, stream};
use vramp_pager::Conduct;
use vramp_pool::DriverError;

#[test]
fn a_failure_to_read_the_ceiling_loses_no_block() {
    // The ceiling is read when the job has grown by 256 MiB, which this last block makes it.
    for after in 0..12 {
        let mut model = Model::new(1024 * MIB, 64 * MIB);
        model.allocate(254 * MIB, 0).unwrap();
        model.may_fail = true;
        model.sim().fail(after, 1, DriverError::Failed { call: "the test", message: "no".into() });
        model.allocate(2 * MIB, 0);
        model.finish();
    }
}

#[test]
fn the_first_shortage_does_not_wait_for_a_peer() {
    let mut model = Model::new(32 * MIB, 64 * MIB);
    let [received, _] = [(); 2].map(|()| model.run(0, &[], 16 * MIB).unwrap());
    let collective = call(1, 0, Conduct::Communicates, false);
    let running = model.begin(collective, &[(received, true)]).unwrap();
    model.set_stuck(true);
    model.launch(received, 1, true);
    model.end(running, None);
    model.free(received);
    model.run(0, &[], 16 * MIB).unwrap();
    model.finish();
}

#[test]
fn a_capture_that_nobody_announced_moves_nothing() {
    let mut model = Model::new(32 * MIB, 256 * MIB);
    let storages = [(); 8].map(|()| model.run(0, &[], 8 * MIB).unwrap());
    let before = model.pager.totals();
    model.sim().finish_all();
    model.sim().set_capturing(Some(stream(1)));
    for storage in [storages[0], storages[7]] {
        let captured = call(1, 1, Conduct::Launches, true);
        let mut running = model.begin(captured, &[(storage, false)]).unwrap();
        model.make(&mut running, 8 * MIB).unwrap();
        model.end(running, None);
    }
    model.sim().set_capturing(None);
    let after = model.pager.totals();
    assert_eq!((after.to_card, after.to_host), (before.to_card, before.to_host));
    storages.into_iter().for_each(|storage| _ = model.run(2, &[(storage, true)], 0));
    model.finish();
}

#[test]
fn a_recorded_stream_is_remembered_across_moves() {
    let mut model = Model::new(16 * MIB, 64 * MIB);
    let read_on_the_side = |model: &mut Model, storage| {
        let running = model.begin(call(1, 1, Conduct::Launches, false), &[(storage, false)]);
        model.end(running.unwrap(), None);
    };
    let storage = model.run(0, &[], 16 * MIB).unwrap();
    read_on_the_side(&mut model, storage);
    let intruder = model.run(0, &[], 16 * MIB).unwrap();
    model.free(intruder);
    model.run(2, &[(storage, false)], 0);
    assert_eq!(model.pager.totals().to_card, 16 * MIB);
    read_on_the_side(&mut model, storage);
    model.free(storage);
    model.run(0, &[], 16 * MIB).unwrap();
    model.finish();
}
