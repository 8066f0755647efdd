//! Weights as people keep them: in shards and folders, under other names, or not yet complete.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use packrt::{DataType, Tensor, Weights};

use crate::support::{assert_fails, fixture, floats};

const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];

fn save_shards(folder: &Path) {
    for (shard, name, value) in [(SHARDS[0], "a", 1.0), (SHARDS[1], "b", 2.0)] {
        Weights::from_iter([(name, floats(&[value]))]).save(folder.join(shard)).unwrap();
    }
}

fn values(path: impl AsRef<Path>) -> Vec<f32> {
    Weights::load(path).unwrap().iter().flat_map(|(_, tensor)| tensor.to_vec().unwrap()).collect()
}

#[test]
fn shards_load_by_their_index_in_any_letter_case_or_by_their_folder() {
    let folder = tempfile::tempdir().unwrap();
    save_shards(folder.path());
    fs::write(folder.path().join("config.json"), "{}").unwrap();
    assert_eq!(values(&folder), [1.0, 2.0]);
    let [first, second] = SHARDS;
    let index = folder.path().join("Model.safetensors.index.JSON");
    let write_index = |b: &str| {
        let map = format!(r#"{{"a": "{first}", "b": "{b}"}}"#);
        fs::write(&index, format!(r#"{{"metadata": {{"total_size": 8}}, "weight_map": {map}}}"#))
            .unwrap()
    };
    write_index(second);
    assert_eq!([values(&index), values(&folder)], [[1.0, 2.0]; 2]);
    write_index(first);
    assert_fails(Weights::load(&index), "ValueError", &["lacks `b`", first]);
    write_index(second);
    fs::remove_file(folder.path().join(second)).unwrap();
    assert_fails(Weights::load(&folder), "OSError", &[second]);
    fs::remove_file(index).unwrap();
    assert_fails(Weights::load(&folder), "ValueError", &["full set of shards", first]);
}

#[test]
fn what_is_mistaken_for_weights_is_named_with_its_remedy() {
    for (name, content, remedy) in [
        ("model.safetensors", &b"version https://git-lfs.github.com/spec/v1\n"[..], "git lfs pull"),
        ("pytorch_model.bin", b"PK\x03\x04 pytorch_model/data.pkl", "torch.load"),
        ("pytorch_model.bin", b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j", "torch.load"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(name), content).unwrap();
        for path in [folder.path(), &folder.path().join(name)] {
            assert_fails(Weights::load(path), "ValueError", &[name, remedy]);
        }
    }
}

#[test]
fn safetensors_keep_their_metadata_and_hold_packed_float4_but_no_endless_name() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("w.SafeTensors");
    let mut weights = Weights::load(fixture("modern/weights/mixed.safetensors")).unwrap();
    let pairs = Tensor::from_bytes(&[0x21, 0x43], [1, 2], "float4_e2m1fnx2".parse().unwrap());
    weights.insert("pairs", pairs.unwrap());
    weights.save(&path).unwrap();
    let again = Weights::load(&path).unwrap();
    let pairs = again.get("pairs").unwrap();
    assert_eq!((pairs.shape(), pairs.to_bytes().unwrap()), (&[1, 4][..], vec![0x21, 0x43]));
    assert_eq!(again.metadata()["format"], "np");

    let name = "n".repeat(65_537);
    let header =
        format!(r#"{{"{name}": {{"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}}}}"#);
    fs::write(&path, [&header.len().to_le_bytes(), header.as_bytes()].concat()).unwrap();
    assert_fails(Weights::load(&path), "ValueError", &["65536"]);
}

#[test]
fn packed_bits_keep_their_type() {
    let weights = Weights::load(fixture("modern/weights/packed_uint1.params")).unwrap();
    let bits = weights.get("w").unwrap();
    assert_eq!((bits.dtype(), bits.shape()), (DataType::new(1, 1, 1).unwrap(), &[16][..]));
    assert_eq!(bits.to_bytes().unwrap(), [0xa5, 1]);
}

#[test]
fn a_file_that_is_rewritten_during_the_read_never_gives_a_mix() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("w.safetensors");
    let versions = [1.0, 2.0].map(|value| {
        let named = (0..16).map(|index| (format!("p_{index}"), floats(&[value; 1 << 14])));
        Weights::from_iter(named).save(&path).unwrap();
        fs::read(&path).unwrap()
    });
    let (done, mut refusals) = (AtomicBool::new(false), 0);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for version in versions.iter().cycle().take_while(|_| !done.load(Relaxed)) {
                fs::write(&path, version).unwrap();
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
        });
        let mut is_whole = true;
        while refusals < 20 && is_whole {
            match Weights::load(&path) {
                Ok(weights) => {
                    let last =
                        |(_, tensor): (_, &Tensor)| tensor.read::<f32>().unwrap()[(1 << 14) - 1];
                    let values: Vec<_> = weights.iter().map(last).collect();
                    is_whole = values == [values[0]; 16];
                }
                Err(error) => refusals += usize::from(error.message().contains("changed while")),
            }
        }
        done.store(true, Relaxed);
        assert!(is_whole);
    });
}
