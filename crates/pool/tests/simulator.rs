//! The simulated device is only worth something if its guards fire.

use vramp_pool::sim::SimDevice;
use vramp_pool::{Device, DriverError, Handle, PAGE, Stream};

const A: Stream = Stream { gpu: 0, id: 0 };
const B: Stream = Stream { gpu: 0, id: 1 };

/// A device with one page, mapped at the address returned and again one page above it.
fn aliased() -> (SimDevice, u64, Handle) {
    let mut device = SimDevice::new(PAGE);
    let base = device.reserve_addresses(4 * PAGE).unwrap();
    let page = device.create().unwrap();
    for address in [base, base + PAGE] {
        device.map(address, page).unwrap();
        device.grant(address, 0).unwrap();
    }
    (device, base, page)
}

#[test]
fn capacity_is_finite() {
    assert_eq!(aliased().0.create(), Err(DriverError::OutOfMemory));
}

#[test]
#[should_panic(expected = "nothing orders")]
fn unordered_streams_race_even_through_two_addresses() {
    let (mut device, base, _) = aliased();
    device.launch(A, base..base + 512);
    device.launch(B, base + PAGE..base + PAGE + 512);
}

#[test]
fn an_event_is_done_only_when_what_its_stream_waits_for_is() {
    let (mut device, base, _) = aliased();
    device.launch(A, base..base + 512);
    device.wait_stream(B, A);
    device.launch(B, base..base + 512);
    let event = device.record(B).unwrap();
    device.finish(A);
    assert_eq!(device.is_done(&event), Ok(false));
    device.finish(B);
    assert_eq!(device.is_done(&event), Ok(true));
}

#[test]
#[should_panic(expected = "under unfinished work")]
fn unmapping_under_work() {
    let (mut device, base, _) = aliased();
    device.launch(A, base..base + 512);
    let _ = device.unmap(base);
}

#[test]
#[should_panic(expected = "illegal address")]
fn a_peer_without_access() {
    let (mut device, base, _) = aliased();
    device.launch(Stream { gpu: 1, id: 0 }, base..base + 512);
}

#[test]
#[should_panic(expected = "mapped over another")]
fn mapping_twice() {
    let (mut device, base, page) = aliased();
    let _ = device.map(base, page);
}

#[test]
#[should_panic(expected = "still mapped")]
fn releasing_a_mapped_page() {
    let (mut device, _, page) = aliased();
    let _ = device.release(page);
}

#[test]
#[should_panic(expected = "during a capture")]
fn fencing_during_a_capture() {
    let (mut device, ..) = aliased();
    device.set_capturing(Some(B));
    let _ = device.record_all(0);
}

#[test]
#[should_panic(expected = "was destroyed")]
fn asking_about_a_destroyed_stream() {
    let (mut device, ..) = aliased();
    device.destroy_stream(B);
    let _ = device.is_capturing(B);
}
