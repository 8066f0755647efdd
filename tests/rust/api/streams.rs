//! Streams on the CPU. `tests/rust/devices` has the rest.

use std::thread;

use packrt::{Device, Stream};

#[test]
fn host_streams_keep_time() {
    let stream = Stream::new(Device::CPU).unwrap();
    let previous = stream.make_current().unwrap();
    assert!(Stream::current(Device::CPU).unwrap() == stream && previous != stream);
    assert_eq!(thread::spawn(|| Stream::current(Device::CPU).unwrap()).join().unwrap(), previous);
    let start = stream.record().unwrap();
    thread::sleep(std::time::Duration::from_millis(2));
    assert!(stream.record().unwrap().elapsed_since(&start).unwrap().as_millis() >= 2);
}
