//! Memory for the application's own graphs, on a driver that tells when they are gone.

use std::ptr::null_mut;
use std::sync::Arc;

use packrt::Stream;

use crate::sharing::{borrowed, library, on_gpu, on_stream};
use crate::support::isolated;
use crate::*;

#[test]
fn the_application_captures_cold_calls_and_their_memory_stays_the_graphs() {
    isolated(|| {
        let (module, stream) = (library("two_stage"), double::create_stream(0));
        let (x, out, owner) = (on_gpu(&[0.0; 2]), on_gpu(&[9.0; 2]), Arc::new(()));
        double::select_device(0);
        let two_stage = module.function("two_stage").unwrap();
        let graph = double::capture(stream, || {
            on_stream(stream, || {
                assert!(Stream::current(gpu(0)).unwrap().is_capturing());
                two_stage.run((&borrowed(&x, owner.clone()), &out)).unwrap();
            });
            drop(borrowed(&x, owner.clone()));
        });
        gpu(0).synchronize().unwrap();
        assert_eq!(out.to_vec::<f32>().unwrap(), [9.0; 2]);
        // The workspace between the two kernels has the size of these.
        let others: Vec<_> = (0..4).map(|_| on_gpu(&[5.0; 2])).collect();
        gpu(0).trim_memory().unwrap();
        graph.replay();
        double::synchronize();
        assert_eq!(out.to_vec::<f32>().unwrap(), [2.0; 2]);
        others.iter().for_each(|other| assert_eq!(other.to_vec::<f32>().unwrap(), [5.0; 2]));
    });
}

#[test]
fn a_capture_reuses_its_own_memory_unless_another_stream_may_have_used_that() {
    isolated(|| {
        double::select_device(0);
        let [stream, branch] = [(); 2].map(|()| double::create_stream(0));
        let address = || on_stream(stream, || integers(4, gpu(0)).as_ptr());
        let mut first = null_mut();
        let _graph = double::capture(stream, || {
            first = address();
            assert_eq!(address(), first);
            let for_any_stream = on_stream(stream, || Tensor::empty([4], DataType::I32, gpu(0)));
            assert_ne!(for_any_stream.as_ref().unwrap().as_ptr(), first);
            let shared = on_stream(stream, || integers(4, gpu(0)));
            assert_eq!(shared.as_ptr(), first);
            on_stream(branch, || ());
            drop(shared);
            assert_ne!(address(), first);
            first = address();
        });
        let _next = double::capture(stream, || assert_ne!(address(), first));
    });
}

#[test]
fn a_captures_memory_goes_with_the_last_use_of_its_graph() {
    isolated(|| {
        double::select_device(0);
        let (stream, mut kept) = (double::create_stream(0), None);
        let graph = double::capture(stream, || {
            kept =
                Some(on_stream(stream, || [integers(4, gpu(0)), integers(999, gpu(0))][0].clone()));
        });
        let left = || {
            gpu(0).trim_memory().unwrap();
            double::live()[0]
        };
        let executable = graph.instantiate();
        drop(graph);
        gpu(0).synchronize().unwrap();
        assert_eq!(left(), 2);
        executable.replay();
        drop(executable);
        assert_eq!(left(), 2, "the replay has not run");
        double::synchronize();
        assert_eq!(left(), 1);
        assert_eq!(kept.take().unwrap().to_vec::<i32>().unwrap(), [0; 4]);
        assert_eq!(left(), 0);
    });
}
