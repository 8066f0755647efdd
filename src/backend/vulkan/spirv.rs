//! Reads what a shader demands, since a driver may crash on one that asks for too much.

use spirv::{ExecutionMode, ExecutionModel, MAGIC_NUMBER, Op, StorageClass};

use super::features::Features;
use crate::base::{FastMap, Result, ensure, error, fail};
use crate::device::DeviceInfo;

const HEADER_WORDS: usize = 5;

const OP_ENTRY_POINT: u32 = Op::EntryPoint as u32;
const OP_EXECUTION_MODE: u32 = Op::ExecutionMode as u32;
const OP_CAPABILITY: u32 = Op::Capability as u32;
const OP_TYPE_BOOL: u32 = Op::TypeBool as u32;
const OP_TYPE_INT: u32 = Op::TypeInt as u32;
const OP_TYPE_FLOAT: u32 = Op::TypeFloat as u32;
const OP_TYPE_VECTOR: u32 = Op::TypeVector as u32;
const OP_TYPE_MATRIX: u32 = Op::TypeMatrix as u32;
const OP_TYPE_STRUCT: u32 = Op::TypeStruct as u32;
const OP_TYPE_ARRAY: u32 = Op::TypeArray as u32;
const OP_TYPE_POINTER: u32 = Op::TypePointer as u32;
const OP_CONSTANT: u32 = Op::Constant as u32;
const OP_SPEC_CONSTANT: u32 = Op::SpecConstant as u32;
const OP_VARIABLE: u32 = Op::Variable as u32;
const MODEL_COMPUTE: u32 = ExecutionModel::GLCompute as u32;
const MODE_LOCAL_SIZE: u32 = ExecutionMode::LocalSize as u32;
const STORAGE_WORKGROUP: u32 = StorageClass::Workgroup as u32;

#[derive(Default)]
pub(super) struct Shader {
    pub(super) words: Vec<u32>,
    capabilities: Vec<u32>,
    entry_points: FastMap<Vec<u8>, u32>,
    blocks: FastMap<u32, [usize; 3]>,
    /// Of the whole module. Padding is not counted.
    shared_memory: usize,
}

impl Shader {
    pub(super) fn parse(code: &[u8]) -> Result<Self> {
        let words: Vec<u32> = bytemuck::pod_collect_to_vec(code);
        ensure!(
            code.len().is_multiple_of(4) && words.len() > HEADER_WORDS && words[0] == MAGIC_NUMBER,
            VALUE,
            "expected SPIR-V, got {} bytes of something else",
            code.len()
        );
        // The size of each type, and the value of each constant.
        let (mut shader, mut numbers) = (Self::default(), FastMap::<u32, usize>::default());
        let mut rest = &words[HEADER_WORDS..];
        while let [first, ..] = *rest {
            let split = rest.split_at_checked(first as usize >> 16);
            let Some(([_, operands @ ..], later)) = split else {
                fail!(VALUE, "the SPIR-V is damaged at word {}", words.len() - rest.len());
            };
            shader.note(first & 0xFFFF, operands, &mut numbers);
            rest = later;
        }
        Ok(Self { words, ..shader })
    }

    fn note(&mut self, opcode: u32, operands: &[u32], numbers: &mut FastMap<u32, usize>) {
        let number = |id: &u32| numbers.get(id).copied().unwrap_or(0);
        let defined = match (opcode, operands) {
            (OP_CAPABILITY, [capability]) => return self.capabilities.push(*capability),
            (OP_ENTRY_POINT, [MODEL_COMPUTE, id, name @ ..]) => {
                let name = name.iter().flat_map(|word| word.to_le_bytes());
                self.entry_points.insert(name.take_while(|byte| *byte != 0).collect(), *id);
                return;
            }
            (OP_EXECUTION_MODE, [id, MODE_LOCAL_SIZE, x, y, z]) => {
                self.blocks.insert(*id, [x, y, z].map(|extent| *extent as usize));
                return;
            }
            (OP_VARIABLE, [pointer, _, STORAGE_WORKGROUP, ..]) => {
                self.shared_memory = self.shared_memory.saturating_add(number(pointer));
                return;
            }
            (OP_TYPE_INT | OP_TYPE_FLOAT, [id, bits, ..]) => (*id, *bits as usize / 8),
            (OP_TYPE_BOOL, [id]) => (*id, 4),
            (OP_TYPE_STRUCT, [id, fields @ ..]) => {
                (*id, fields.iter().map(number).fold(0, usize::saturating_add))
            }
            (OP_TYPE_VECTOR | OP_TYPE_MATRIX, [id, item, lanes]) => {
                (*id, number(item).saturating_mul(*lanes as usize))
            }
            (OP_TYPE_ARRAY, [id, item, len]) => (*id, number(item).saturating_mul(number(len))),
            (OP_TYPE_POINTER, [id, _, target]) => (*id, number(target)),
            (OP_CONSTANT | OP_SPEC_CONSTANT, [_, id, value, ..]) => (*id, *value as usize),
            _ => return,
        };
        numbers.insert(defined.0, defined.1);
    }

    pub(super) fn check_features(&self, features: &Features) -> Result<()> {
        let (given, newest) = (self.words[1], features.spirv_version());
        let text = |version: u32| format!("{}.{}", version >> 16, version >> 8 & 0xFF);
        ensure!(
            given <= newest,
            UNSUPPORTED,
            "expected SPIR-V up to {}, got {}",
            text(newest),
            text(given)
        );
        if let Some(feature) = self.capabilities.iter().find_map(|need| features.lack_for(*need)) {
            fail!(UNSUPPORTED, "it needs the feature {feature}, which the device lacks");
        }
        Ok(())
    }

    /// Whether a device can run the entry point `name`.
    pub(super) fn check(&self, name: &str, info: &DeviceInfo, features: &Features) -> Result<()> {
        let id = self.entry_points.get(name.as_bytes());
        let id = id.ok_or_else(|| error!(KEY, "the shader has no compute entry point `{name}`"))?;
        self.check_features(features)?;
        let block = self.blocks.get(id).copied().unwrap_or([1; 3]);
        let threads = block.iter().fold(1usize, |threads, extent| threads.saturating_mul(*extent));
        let (limit, axes) = (info.max_threads_per_block, info.max_block);
        ensure!(
            threads <= limit && (0..3).all(|axis| block[axis] <= axes[axis]),
            VALUE,
            "it asks for {threads} threads in a block of {block:?}, but the device allows {limit} \
             within {axes:?}"
        );
        let (wanted, limit) = (self.shared_memory, info.max_shared_memory);
        ensure!(
            wanted <= limit || self.entry_points.len() > 1,
            VALUE,
            "it asks for {wanted} bytes of shared memory, but the device allows {limit}"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The declarations of a half-precision shader `k` with 1,024 threads and 4,000 shared halves.
    /// They are in a struct, as TVM declares them.
    fn declarations() -> Vec<u8> {
        let instructions: [(u32, &[u32]); 9] = [
            (OP_CAPABILITY, &[9]),
            (OP_ENTRY_POINT, &[MODEL_COMPUTE, 1, u32::from(b'k')]),
            (OP_EXECUTION_MODE, &[1, MODE_LOCAL_SIZE, 32, 32, 1]),
            (OP_TYPE_FLOAT, &[2, 16]),
            (OP_CONSTANT, &[9, 3, 4000]),
            (OP_TYPE_ARRAY, &[4, 2, 3]),
            (OP_TYPE_STRUCT, &[7, 4]),
            (OP_TYPE_POINTER, &[5, STORAGE_WORKGROUP, 7]),
            (OP_VARIABLE, &[5, 6, STORAGE_WORKGROUP]),
        ];
        let mut words = vec![MAGIC_NUMBER, 0x0001_0500, 0, 10, 0];
        for (opcode, operands) in instructions {
            words.push((operands.len() as u32 + 1) << 16 | opcode);
            words.extend(operands);
        }
        bytemuck::cast_slice(&words).to_vec()
    }

    #[test]
    fn each_unmet_demand_is_named() {
        let shader = Shader::parse(&declarations()).unwrap();
        let (mut info, mut features) = (DeviceInfo::new("small"), Features::default());
        (info.max_threads_per_block, info.max_shared_memory) = (256, 7999);
        let refusal =
            |name, info: &_, features: &_| shader.check(name, info, features).unwrap_err();
        assert!(refusal("main", &info, &features).message().contains("`main`"));
        assert!(refusal("k", &info, &features).message().contains("up to 1.3, got 1.5"));
        features.version = ash::vk::API_VERSION_1_2;
        assert!(refusal("k", &info, &features).message().contains("shaderFloat16"));
        features.narrow.shader_float16 = 1;
        assert!(refusal("k", &info, &features).message().contains("1024 threads"));
        info.max_threads_per_block = 1024;
        assert!(refusal("k", &info, &features).message().contains("8000 bytes"));
        info.max_shared_memory = 8000;
        shader.check("k", &info, &features).unwrap();
        let with = |capability: u32, features: &Features| {
            let declared = [2 << 16 | OP_CAPABILITY, capability];
            let code = [&declarations()[..], bytemuck::cast_slice(&declared)].concat();
            Shader::parse(&code).unwrap().check("k", &info, features).map_err(|it| it.to_string())
        };
        assert!(with(4479, &features).unwrap_err().contains("capability 4479"));
        assert!(with(5357, &features).unwrap_err().contains("VK_NV_cooperative_matrix"));
        assert!(with(6019, &features).unwrap_err().contains("shaderIntegerDotProduct"));
        features.nvidia_matrices.cooperative_matrix = 1;
        features.dot_product.shader_integer_dot_product = 1;
        assert_eq!([5357, 6016, 6019].map(|it| with(it, &features)), [Ok(()), Ok(()), Ok(())]);
    }

    #[test]
    fn damaged_code_is_refused() {
        let code = declarations();
        let no_length = [&code[..], &[0; 4]].concat();
        for damaged in
            [&code[..code.len() - 4], &code[..code.len() - 1], &code[4..], &no_length, &[]]
        {
            assert!(Shader::parse(damaged).is_err());
        }
    }
}
