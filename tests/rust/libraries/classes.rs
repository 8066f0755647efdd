//! The classes of tvm-ffi's own test library.

use std::collections::BTreeMap;

use packrt::{Class, Instance, MemberKind, Value, registry};

use crate::{assert_fails, library};

fn class(name: &str) -> Class {
    library("FFI_CLASSES");
    Class::get(&format!("testing.{name}")).unwrap()
}

#[test]
fn a_class_is_constructed_and_its_methods_are_called() {
    let pair = class("TestIntPair").construct((2, 3)).unwrap();
    assert_eq!(pair.class(), class("TestIntPair"));
    assert_eq!(pair.get::<i64>("b").unwrap(), 3);
    assert_eq!(pair.call::<i64>("sum", ()).unwrap(), 5);
    assert_eq!(pair.class().method("sum").unwrap().call::<i64>((&pair,)).unwrap(), 5);
    let same: Instance = registry::get("testing.echo").unwrap().call((&pair,)).unwrap();
    assert_eq!(same, pair);
    assert_ne!(class("TestIntPair").construct((2, 3)).unwrap(), pair);
}

#[test]
fn fields_and_methods_are_inherited() {
    let (base, derived) = (class("TestObjectBase"), class("TestObjectDerived"));
    assert!(derived.is_subclass_of(base) && !base.is_subclass_of(derived));
    assert_eq!(derived.parent(), Some(base));

    let object = derived.construct((BTreeMap::from([("k", 1)]), vec![4, 5])).unwrap();
    assert_eq!(object.get::<String>("v_str").unwrap(), "hello");
    assert_eq!(object.get::<Vec<i64>>("v_array").unwrap(), [4, 5]);
    object.set("v_i64", 30).unwrap();
    assert_eq!(object.call::<i64>("add_i64", (12,)).unwrap(), 42);
    object.set("v_str", String::from("longer than a small string")).unwrap();
    assert_eq!(object.get::<String>("v_str").unwrap(), "longer than a small string");
}

#[test]
fn fields_are_given_by_name() {
    let make = class("TestObjectBase").constructor(&["v_str"]).unwrap();
    let object: Instance = make.call((7, "named")).unwrap();
    let fields =
        (object.get("v_i64").unwrap(), object.get("v_f64").unwrap(), object.get("v_str").unwrap());
    assert_eq!(fields, (7_i64, 10.0_f64, String::from("named")));
    assert_fails(make.run(()), "TypeError", "at least 1");
    assert_fails(make.run((1, 2.0, "twice", "twice")), "TypeError", "`v_str` is given twice");
}

#[test]
fn misuse_is_an_error_of_the_right_kind() {
    let (pair, base) = (
        class("TestIntPair").construct((2, 3)).unwrap(),
        class("TestObjectBase").construct(()).unwrap(),
    );
    assert_fails(Class::get("testing.Absent"), "KeyError", "testing.Absent");
    assert_fails(Class::get("int"), "KeyError", "`int`");
    assert_fails(pair.get::<i64>("c"), "AttributeError", "no field `c`; it has a, b");
    assert_fails(pair.call::<i64>("product", ()), "AttributeError", "no method `product`");
    assert_fails(pair.set("a", 1), "AttributeError", "testing.TestIntPair.a is read-only");
    assert_fails(pair.get::<String>("a"), "TypeError", "expected str, got int");
    assert_fails(base.set("v_i64", "text"), "TypeError", "setting testing.TestObjectBase.v_i64");
    assert_eq!(base.get::<i64>("v_i64").unwrap(), 10);
    assert_fails(pair.class().method("sum").unwrap().run((&base,)), "TypeError", "TestIntPair");
    assert_fails(pair.class().construct((1,)), "TypeError", "");
    assert_fails(class("TestObjectDerived").construct(()), "TypeError", "`v_map` is missing");
    assert_fails(Class::get("ffi.Tensor").unwrap().construct(()), "TypeError", "no constructor");
    assert_fails(
        Value::new(1).unwrap().get::<Instance>(),
        "TypeError",
        "expected an object, got int",
    );
}

#[test]
fn members_and_functions_are_described() {
    let members = class("TestObjectBase").members();
    let find = |name: &str| members.iter().find(|member| member.name == name).unwrap();
    assert_eq!(find("v_i64").to_string(), "v_i64: int");
    assert_eq!((find("v_i64").kind, &*find("v_i64").doc), (MemberKind::Field, "i64 field"));
    assert_eq!(find("add_i64").to_string(), "add_i64(testing.TestObjectBase, int) -> int");
    assert_eq!(find("__ffi_init__").kind, MemberKind::Constructor);

    assert_eq!(
        registry::describe("testing.add_one").unwrap().to_string(),
        "testing.add_one(int) -> int"
    );
    registry::replace("testing.add_one", |text: String| text);
    assert_eq!(registry::describe("testing.add_one").unwrap().signature, None);
}
