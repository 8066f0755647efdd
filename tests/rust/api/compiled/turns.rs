//! Threads that share an executor's stateful module: `set_input`, run, `get_output`.

use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use packrt::{DataType, Device, Function, Module, Result, Tensor};

use crate::support::{floats, load};

/// The three steps, for a model whose answer shows which number it was given.
#[derive(Clone)]
struct Client {
    set: Arc<dyn Fn(f32) -> Result<()> + Send + Sync>,
    run: Arc<dyn Fn() -> Result<()> + Send + Sync>,
    get: Arc<dyn Fn() -> Result<Tensor> + Send + Sync>,
    answer: fn(f32) -> f32,
}

fn methods<const N: usize>(module: &Module, names: [&str; N]) -> [Function; N] {
    names.map(|name| module.function(name).unwrap())
}

fn machine(library: &str, initialise: &str) -> Module {
    let vm: Module = load(library).function("vm_load_executable").unwrap().call(()).unwrap();
    vm.function(initialise).unwrap().run((1, 0, 2)).unwrap();
    vm
}

fn executor(library: &str) -> Module {
    load(library).function("default").unwrap().call((Device::CPU,)).unwrap()
}

fn named() -> Client {
    let vm = machine("modern/described.so", "vm_initialization");
    let [set, run, get] = methods(&vm, ["set_named_inputs", "invoke_stateful", "get_named_output"]);
    let ids = Tensor::from_slice(&[3i64], [1, 1]).unwrap();
    Client {
        set: Arc::new(move |x| set.run(("main", "input.1", &ids, "weights", floats(&[x])))),
        run: Arc::new(move || run.run(("main",))),
        get: Arc::new(move || get.call(("main", "total"))),
        answer: |x| 33.0 * x,
    }
}

fn positional(vm: &Module, get: impl Fn() -> Result<Tensor> + Send + Sync + 'static) -> Client {
    let [set, run] = methods(vm, ["set_input", "invoke_stateful"]);
    Client {
        set: Arc::new(move |x| set.run(("main", floats(&[x; 2])))),
        run: Arc::new(move || run.run(("main",))),
        get: Arc::new(get),
        answer: |x| 2.0 * x,
    }
}

fn relax() -> Client {
    let vm = machine("classic/relax_vm.so", "vm_initialization");
    let [get] = methods(&vm, ["get_output"]);
    positional(&vm, move || get.call(("main",)))
}

fn relay() -> Client {
    let vm = machine("classic/relay_vm.so", "init");
    let [get] = methods(&vm, ["get_output"]);
    positional(&vm, move || get.call((0,)))
}

fn planned(executor: &Module, output: usize, answer: fn(f32) -> f32) -> Client {
    let [set, run, get] = methods(executor, ["set_input", "run", "get_output"]);
    Client {
        set: Arc::new(move |x| set.run(("x", floats(&[x; 2])))),
        run: Arc::new(move || run.run(())),
        get: Arc::new(move || get.call((output,))),
        answer,
    }
}

fn graph() -> Client {
    planned(&executor("classic/pair_factory.so"), 1, |x| x + 1.0)
}

fn aot() -> Client {
    planned(&executor("classic/aot.so"), 0, |x| 2.0 * x)
}

fn clients() -> [Client; 5] {
    [named(), relax(), relay(), graph(), aot()]
}

/// A thread that does one step at a time, so that a test chooses the order.
struct Worker {
    client: Client,
    jobs: mpsc::Sender<Box<dyn FnOnce() + Send>>,
    thread: JoinHandle<()>,
}

impl Worker {
    fn new(client: &Client) -> Self {
        let (jobs, queue) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let thread = std::thread::spawn(move || queue.into_iter().for_each(|job| job()));
        Self { client: client.clone(), jobs, thread }
    }

    fn step<T: Send + 'static>(&self, job: impl FnOnce(Client) -> Result<T> + Send + 'static) -> T {
        let (client, (done, outcome)) = (self.client.clone(), mpsc::channel());
        self.jobs.send(Box::new(move || done.send(job(client)).unwrap())).unwrap();
        outcome.recv().unwrap().unwrap()
    }

    fn take(&self, step: usize, x: f32) {
        match step {
            0 => self.step(move |client| (client.set)(x)),
            1 => self.step(|client| (client.run)()),
            _ => assert_eq!(self.step(|client| first(&(client.get)()?)), (self.client.answer)(x)),
        }
    }

    fn end(self) {
        drop(self.jobs);
        self.thread.join().unwrap();
    }
}

fn first(tensor: &Tensor) -> Result<f32> {
    Ok(tensor.to_vec()?[0])
}

#[test]
fn each_thread_gets_its_own_answer_in_every_order_of_the_steps() {
    // A bit for each of six steps says which thread takes it.
    for order in (0u8..64).filter(|order| order.count_ones() == 3) {
        for client in clients() {
            let workers = [Worker::new(&client), Worker::new(&client)];
            for round in 0..3 {
                let mut steps = [0..3, 0..3];
                for who in (0..6).map(|at| usize::from(order >> at & 1)) {
                    workers[who].take(steps[who].next().unwrap(), (1 + who + 2 * round) as f32);
                }
            }
        }
    }
}

#[test]
fn so_does_each_of_several_that_run_freely() {
    // Another thread's run may overwrite the tensor that a graph returns, before it is read.
    let copying = |library: &str, output: usize, answer| {
        let module = executor(library);
        let [get] = methods(&module, ["get_output"]);
        let get = Arc::new(move || {
            let copy = floats(&[0.0; 2]);
            get.run((output, &copy)).map(|()| copy)
        });
        Client { get, ..planned(&module, output, answer) }
    };
    let graph = copying("classic/pair_factory.so", 1, |x| x + 1.0);
    let aot = copying("classic/aot.so", 0, |x| 2.0 * x);
    for client in [named(), relax(), relay(), graph, aot] {
        let serve = |start: u16| {
            for x in (start..start + 200).map(f32::from) {
                let answer = (client.set)(x).and_then(|()| (client.run)());
                assert_eq!(first(&answer.and_then(|()| (client.get)())?)?, (client.answer)(x));
            }
            Ok::<_, packrt::Error>(())
        };
        std::thread::scope(|scope| {
            for start in [0, 1000, 2000, 3000] {
                scope.spawn(move || serve(start).unwrap());
            }
        });
    }
}

#[test]
fn any_thread_may_take_the_next_step() {
    for client in clients() {
        let workers = [(); 3].map(|()| Worker::new(&client));
        for choice in (0..27).chain((0..27).rev()) {
            let x = choice as f32;
            for (step, who) in [choice % 3, choice / 3 % 3, choice / 9].into_iter().enumerate() {
                workers[who].take(step, x);
            }
        }
        for step in 0..3 {
            let passing = Worker::new(&client);
            passing.take(step, 50.0);
            passing.end();
        }
    }
}

#[test]
fn what_an_ended_thread_left_never_passes_for_ones_own() {
    for client in clients() {
        for steps in [1, 2] {
            let (staying, leaving) = (Worker::new(&client), Worker::new(&client));
            (0..steps).for_each(|step| staying.take(step, 1.0));
            (0..steps).for_each(|step| leaving.take(step, 100.0));
            leaving.end();
            let next = move |it: Client| if steps == 1 { (it.run)() } else { (it.get)().map(drop) };
            let error = staying.step(move |client| Ok(next(client).unwrap_err()));
            assert!(error.to_string().contains("from a thread that has ended"), "{error}");
            (0..3).for_each(|step| staying.take(step, 2.0));
            staying.end();
        }
    }
}

#[test]
fn a_thread_that_reads_one_output_leaves_no_other_behind() {
    let executor = executor("classic/pair_factory.so");
    let staying = Worker::new(&planned(&executor, 1, |x| x + 1.0));
    let leaving = Worker::new(&planned(&executor, 0, |x| x));
    (0..2).for_each(|step| staying.take(step, 1.0));
    (0..2).for_each(|step| leaving.take(step, 100.0));
    leaving.step(|client| (client.get)());
    leaving.end();
    staying.take(2, 1.0);
}

#[test]
fn threads_that_each_ask_for_a_graphs_input_get_their_own() {
    let executor = executor("classic/pair_factory.so");
    let workers = [(); 2].map(|()| Worker::new(&planned(&executor, 1, |x| x + 1.0)));
    let inputs = workers.each_ref().map(|worker| {
        let get_input = executor.function("get_input").unwrap();
        let input: Tensor = worker.step(move |_| get_input.call(("x",)));
        (1..3).for_each(|step| worker.take(step, 0.0));
        input
    });
    for round in [1.0, 3.0] {
        let xs = [round, round + 1.0];
        inputs.iter().zip(xs).for_each(|(input, x)| input.copy_from_slice(&[x; 2]).unwrap());
        for (worker, x) in workers.iter().zip(xs) {
            (1..3).for_each(|step| worker.take(step, x));
        }
    }
}

#[test]
fn a_client_may_keep_a_graphs_input_and_output() {
    let executor = executor("classic/pair_factory.so");
    let client = planned(&executor, 1, |x| x + 1.0);
    let input: Tensor = executor.function("get_input").unwrap().call(("x",)).unwrap();
    let output = (client.get)().unwrap();
    for x in [1.0, 2.0, 3.0] {
        input.copy_from_slice(&[x; 2]).unwrap();
        Worker::new(&client).take(1, x);
        assert_eq!(first(&output).unwrap(), x + 1.0);
    }
}

#[test]
fn what_a_thread_has_set_goes_when_it_ends() {
    let vm = machine("classic/relax_vm.so", "vm_initialization");
    let graph = executor("classic/pair_factory.so");
    for (module, method, name) in [(vm, "set_input", "main"), (graph, "set_input_zero_copy", "x")] {
        let (set, token) = (module.function(method).unwrap(), Arc::new(()));
        let workers = [(); 8].map(|()| Worker::new(&relax()));
        for worker in &workers {
            let (set, memory) = (set.clone(), floats(&[1.0; 2]));
            let (data, owner) = (memory.as_ptr(), (memory, token.clone()));
            // SAFETY: the owner holds the memory.
            let input = unsafe {
                Tensor::from_raw_parts(data, 0, &[2], None, DataType::F32, Device::CPU, owner)
            };
            worker.step(move |_| set.run((name, input?)));
        }
        assert_eq!(Arc::strong_count(&token), 1 + workers.len());
        workers.into_iter().for_each(Worker::end);
        assert_eq!(Arc::strong_count(&token), 2, "the newest stays for whichever thread runs it");
    }
}

#[test]
fn a_relay_vm_keeps_its_output_tensors_until_a_call_has_its_inputs() -> Result<()> {
    let vm = machine("classic/relay_vm.so", "init");
    let [set, place, run, get] =
        methods(&vm, ["set_input", "set_outputs", "invoke_stateful", "get_output"]);
    let target = floats(&[0.0; 2]);
    place.run(("main", &target))?;
    assert!(run.run(("main",)).is_err());
    set.run(("main", floats(&[1.0, 2.0])))?;
    run.run(("main",))?;
    assert_eq!(target.to_vec::<f32>()?, [2.0, 4.0]);
    assert_eq!(get.call::<Tensor>((0,))?.to_vec::<f32>()?, [2.0, 4.0]);
    Ok(())
}
