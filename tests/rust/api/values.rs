//! Values, data types and devices as plain data.

use std::collections::BTreeMap;

use packrt::{DataType, Device, DeviceKind, Shape, Value, ValueKind};
use proptest::prelude::*;

use crate::seeded;
use crate::support::assert_fails;

// The snapshot of the surface cannot see which types the sealed traits cover.
const _: () = {
    use packrt::{Argument, FromValue, Function, IntoValue, Module, Parameter, Tensor};
    const fn owned<T: Argument + IntoValue + Parameter + for<'a> FromValue<'a>>() {}
    const fn borrowed<'a, T: Argument + Parameter + FromValue<'a>>() {}
    owned::<(i8, i16, i32, i64, isize, u8, u16, u32, u64, usize, f32, f64)>();
    owned::<((), bool, String, Shape, DataType, Device, Value, Tensor, Function, Module)>();
    owned::<(Option<i64>, Vec<i64>, Vec<u8>, BTreeMap<String, i64>)>();
    borrowed::<(&str, &[u8], &[Value], packrt::ValueRef<'_>, packrt::TensorRef<'_>)>();
};

#[test]
fn a_vector_of_bytes_is_a_byte_string() {
    let reverse = packrt::Function::new(|bytes: Vec<u8>| Vec::from_iter(bytes.into_iter().rev()));
    let result: Value = reverse.call([vec![1u8, 2]]).unwrap();
    assert_eq!((result.kind(), result.get::<&[u8]>().unwrap()), (ValueKind::Bytes, &[2, 1][..]));
    assert_eq!(reverse.call::<Vec<u8>>(&vec![(3, 4)]).unwrap(), [4, 3]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn values_round_trip(number: i64, bits: u64, text in ".{0,12}", bytes: Vec<u8>, extents in prop::collection::vec(0..1usize << 62, 0..12)) {
        let all = (number, f64::from_bits(bits), text.as_str(), bytes.as_slice(), Shape::new(&extents), None::<i64>);
        let value = Value::new(all).unwrap().clone();
        let back: (i64, f64, &str, &[u8], Shape, Option<i64>) = value.get().unwrap();
        prop_assert_eq!((back.0, back.1.to_bits(), back.2, back.3, &back.4[..], back.5), (number, bits, &*text, &*bytes, &*extents, None));
    }

    #[test]
    fn maps_round_trip(map in prop::collection::btree_map(".{0,10}", any::<i32>(), 0..20)) {
        prop_assert_eq!(Value::new(&map).unwrap().get::<BTreeMap<String, i32>>().unwrap(), map);
    }

    #[test]
    fn valid_data_types_round_trip_through_their_names(code in 0u8..20, bits in prop::sample::select(&[1u8, 4, 6, 8, 16, 32, 64, 128][..]), lanes in 1u16..5) {
        if let Ok(dtype) = DataType::new(code, bits, lanes) {
            prop_assert_eq!(dtype.to_string().parse::<DataType>().unwrap(), dtype);
            prop_assert_eq!(Value::new(dtype).unwrap().get::<DataType>().unwrap(), dtype);
        }
    }
}

#[test]
fn data_types_have_dlpacks_codes() {
    let names = "int32 uint32 float32 handle bfloat16 complex64 bool float8_e3m4 float8_e4m3 float8_e4m3b11fnuz \
        float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float6_e2m3fn float6_e3m2fn float4_e2m1fn";
    for (code, name) in names.split_whitespace().enumerate() {
        let dtype: DataType = name.parse().unwrap();
        assert_eq!((usize::from(dtype.code()), dtype.to_string()), (code, name.into()));
    }
    assert_eq!("float4_e2m1fn_x2".parse::<DataType>().unwrap().item_size(), Some(1));
    for name in ["", "float0", "int300", "float32x0", "float32x", "int+8", "float8_e9m9", "Float32"]
    {
        assert_fails(name.parse::<DataType>(), "ValueError", &[name]);
    }
    assert_fails(DataType::new(200, 8, 1), "ValueError", &["200"]);
    assert_fails(DataType::new(10, 16, 1), "ValueError", &["16 bits"]);
}

#[test]
fn devices_parse_and_print() {
    for (text, device) in
        [("cpu", Device::CPU), ("cuda:1", Device::cuda(1)), ("vulkan:0", Device::vulkan(0))]
    {
        assert_eq!((text.parse::<Device>().unwrap(), device.to_string()), (device, text.into()));
        assert_eq!(Value::new(device).unwrap().get::<Device>().unwrap(), device);
    }
    assert_fails("tpu:0".parse::<Device>(), "ValueError", &["tpu"]);
    assert_fails("cuda:-1".parse::<Device>(), "ValueError", &["cuda:-1"]);
    assert!(Device::CPU.exists() && !Device::new(DeviceKind::from_code(99), 0).exists());
}

#[test]
fn conversions_refuse_what_does_not_fit() {
    assert_fails(Value::new(u64::MAX), "ValueError", &["i64", "18446744073709551615"]);
    assert_fails(Value::new(300).unwrap().get::<u8>(), "ValueError", &["u8", "300"]);
    assert_fails(Value::new(1.5).unwrap().get::<i64>(), "TypeError", &["int", "float"]);
    assert_fails(Value::new((1, "a")).unwrap().get::<Vec<i64>>(), "TypeError", &["item 1", "str"]);
    assert_fails(Value::new((1, 2)).unwrap().get::<(i64,)>(), "TypeError", &["1", "2"]);
    assert_eq!(Value::new(2).unwrap().get::<f64>().unwrap(), 2.0);
    assert_eq!(Value::new(()).unwrap().kind(), ValueKind::None);
}

#[test]
fn deep_tuples_drop_and_print_without_overflowing_the_stack() {
    let deep = (0..200_000).fold(Value::NONE, |inner, _| Value::new((inner,)).unwrap());
    assert!(format!("{deep:?}").contains("..."));
    assert_eq!(
        format!("{:?}", Value::new((1, "a", (2.0, true))).unwrap()),
        r#"(1, "a", (2.0, true))"#
    );
}

#[test]
fn a_map_of_any_size_finds_a_key_in_one_step() {
    // A search from the start would take twenty thousand million comparisons.
    const COUNT: usize = 200_000;
    let entries: BTreeMap<_, _> = (0..COUNT).map(|index| (format!("key {index}"), index)).collect();
    let (map, get) =
        (Value::new(entries).unwrap(), packrt::registry::get("ffi.MapGetItem").unwrap());
    for index in 0..COUNT {
        assert_eq!(get.call::<usize>((&map, format!("key {index}"))).unwrap(), index);
    }
    assert_fails(get.run((&map, "absent")), "KeyError", &["absent"]);
}
