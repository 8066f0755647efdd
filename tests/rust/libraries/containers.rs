//! Lists and dictionaries that C++ code and packrt change in turn.

use std::collections::BTreeMap;

use packrt::{Function, Value, registry};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{assert_fails, library};

fn cpp(name: &str) -> Function {
    library("CONTAINERS").function(name).unwrap()
}

/// Ours for `false`, and the C++ headers' for `true`.
fn either(ours: &str, theirs: &str) -> impl Fn(bool) -> Function + use<> {
    let both = [registry::get(ours).unwrap(), cpp(theirs)];
    move |is_cpp| both[usize::from(is_cpp)].clone()
}

/// Integers, small strings and string objects.
fn key(number: u16) -> Value {
    match number % 3 {
        0 => Value::new(number),
        1 => Value::new(number.to_string()),
        _ => Value::new(format!("a long key, number {number}")),
    }
    .unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_list_follows_a_vector(made_by_cpp: bool, steps in prop::collection::vec(any::<(bool, u8, u16)>(), 0..200)) {
        let list: Value = either("ffi.List", "new_list")(made_by_cpp).call(()).unwrap();
        let (insert, erase) = (either("ffi.ListInsert", "list_insert"), either("ffi.ListErase", "list_erase"));
        let (get, mut expected) = (either("ffi.ListGetItem", "list_get"), Vec::<String>::new());
        for (by_cpp, action, number) in steps {
            let at = usize::from(number) % (expected.len() + 1);
            if action % 3 == 0 && at < expected.len() {
                erase(by_cpp).run((&list, at)).unwrap();
                expected.remove(at);
            } else {
                expected.insert(at, format!("item number {number}"));
                insert(by_cpp).run((&list, at, &expected[at])).unwrap();
                prop_assert_eq!(&get(!by_cpp).call::<String>((&list, at)).unwrap(), &expected[at]);
            }
        }
        prop_assert_eq!(list.get::<Vec<String>>().unwrap(), expected);
    }

    #[test]
    fn a_dictionary_keeps_its_entries_in_order(
        made_by_cpp: bool,
        keys in prop::sample::select(vec![6_u16, 40, 900]),
        cpp_share in prop::sample::select(vec![0_u8, 10, 128]),
        steps in prop::collection::vec(any::<(u8, u8, u16)>(), 0..1200),
    ) {
        let dict: Value = either("ffi.Dict", "new_dict")(made_by_cpp).call(()).unwrap();
        let (set, erase) = (either("ffi.DictSetItem", "dict_set"), either("ffi.DictErase", "dict_erase"));
        let (get, mut expected) = (either("ffi.DictGetItem", "dict_get"), Vec::<(u16, usize)>::new());
        for (step, (who, action, number)) in steps.into_iter().enumerate() {
            let (number, by_cpp) = (number % keys, who < cpp_share);
            let known = expected.iter().position(|(other, _)| *other == number);
            if action % 3 == 0 {
                erase(by_cpp).run((&dict, key(number))).unwrap();
                known.map(|at| expected.remove(at));
                assert_fails(get(!by_cpp).run((&dict, key(number))), "KeyError", "");
            } else {
                // C++ moves a key that it sets again to the end, but only in a large dictionary.
                set(by_cpp && known.is_none()).run((&dict, key(number), step)).unwrap();
                match known {
                    Some(at) => expected[at].1 = step,
                    None => expected.push((number, step)),
                }
            }
        }
        for (number, step) in &expected {
            for by_cpp in [false, true] {
                prop_assert_eq!(get(by_cpp).call::<usize>((&dict, key(*number))).unwrap(), *step);
            }
        }
        let snapshot = dict.snapshot();
        let values: Vec<usize> = snapshot.as_ref().entries().unwrap().iter().map(|(_, value)| value.get().unwrap()).collect();
        prop_assert_eq!(values, expected.iter().map(|(_, step)| *step).collect::<Vec<_>>());
    }
}

#[test]
fn they_cross_as_rust_collections() {
    assert_eq!(cpp("rows").call::<Vec<Vec<i64>>>((3,)).unwrap(), [[0, 0], [1, 1], [2, 4]]);
    assert_eq!(cpp("rows").call::<Vec<(u8, f64)>>((2,)).unwrap(), [(0, 0.0), (1, 1.0)]);
    let groups = BTreeMap::from([(String::from("a"), vec![1, 2]), (String::from("b"), vec![3])]);
    assert_eq!(cpp("total").call::<i64>((&groups,)).unwrap(), 6);

    let dict = Value::new(&groups).unwrap().to_mutable().unwrap();
    cpp("dict_erase").run((&dict, "a")).unwrap();
    let count =
        Function::new(|groups: BTreeMap<String, Vec<i64>>| groups["b"].len() + groups.len());
    assert_eq!(count.call::<usize>((&dict,)).unwrap(), 2);
}

#[test]
fn cpp_grows_a_map_of_ours() {
    let make = Function::new(|| (-5..0).zip(-5..0).collect::<BTreeMap<i64, i64>>());
    let grown: BTreeMap<i64, i64> = cpp("grow_map").call((make,)).unwrap();
    assert_eq!(grown, (-5..100).zip(-5..100).collect());
}

fn map_of(keys: impl Iterator<Item = Value>) -> packrt::Result<Value> {
    let flat: Vec<_> = keys.zip(0..).flat_map(|(key, at)| [key, Value::new(at).unwrap()]).collect();
    registry::get("ffi.Map")?.call_packed(&flat.iter().map(Value::as_ref).collect::<Vec<_>>())
}

#[test]
fn equal_big_integers_are_one_key_on_both_sides() {
    let big = |number: i64| cpp("big").call::<Value>((number,)).unwrap();
    let get = either("ffi.MapGetItem", "map_get");
    for len in [3, 40] {
        let map = map_of((1..=len).map(big)).unwrap();
        let map: Value = cpp("map_set").call((map, big(len + 1), len)).unwrap();
        let dict = map.to_mutable().unwrap();
        for at in 0..=len {
            for by_cpp in [false, true] {
                assert_eq!(get(by_cpp).call::<i64>((&map, big(at + 1))).unwrap(), at);
            }
            assert_eq!(cpp("dict_get").call::<i64>((&dict, big(at + 1))).unwrap(), at);
        }
    }
}

#[test]
fn a_map_that_cpp_could_not_add_to_is_refused() {
    let keys = |count| (0..count).map(|_| cpp("hashed").call::<Value>(()).unwrap());
    assert_fails(map_of(keys(5)), "NotImplementedError", "got containers.Hashed");
    let (small, key) = (map_of(keys(4)).unwrap(), keys(1).next().unwrap());
    let grown: Value = cpp("map_set").call((small, &key, 4)).unwrap();
    assert_eq!(registry::get("ffi.MapGetItem").unwrap().call::<i64>((grown, key)).unwrap(), 4);
}

#[test]
fn nothing_is_borrowed_from_them_and_ranges_are_checked() {
    let list = Value::new(vec!["borrowed text"]).unwrap().to_mutable().unwrap();
    assert_fails(list.get::<Vec<&str>>(), "TypeError", "cannot borrow from an ffi.List");
    assert_eq!(list.snapshot().get::<Vec<&str>>().unwrap(), ["borrowed text"]);
    let ffi = |name: &str| registry::get(&format!("ffi.{name}")).unwrap();
    assert_fails(ffi("ListGetItem").run((&list, 1)), "IndexError", "below 1, got 1");
    assert_fails(ffi("ListInsert").run((&list, 2, 0)), "IndexError", "0..1");
    assert_fails(ffi("ListEraseRange").run((&list, 1, 0)), "IndexError", "1..0");
    assert_fails(ffi("ListSize").run((vec![1],)), "TypeError", "expected ffi.List");
    assert_fails(Value::NONE.to_mutable(), "TypeError", "expected a container");
}

#[test]
fn threads_share_a_list_and_deep_ones_are_freed_without_recursion() {
    let (list, append) =
        (registry::get("ffi.List").unwrap(), registry::get("ffi.ListAppend").unwrap());
    let shared: Value = list.call(()).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..2000).for_each(|number| append.run((&shared, number)).unwrap()));
        }
    });
    assert_eq!(shared.get::<Vec<i64>>().unwrap().iter().sum::<i64>(), 4 * 1999 * 1000);
    drop((0..100_000).fold(shared, |inner, _| list.call((inner,)).unwrap()));
}
