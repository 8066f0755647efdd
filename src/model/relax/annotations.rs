//! The declared types of a program's parameters.
//!
//! The file has no table of them. They survive in the constants that its checks put in their error
//! messages: `ErrorContext(fn=main, loc=param[1], param=x, annotation=R.Tensor((4,), ...))`.

use crate::base::{Device, DeviceKind, FastMap};
use crate::function::adapt::Homes;
use crate::object::Value;

pub(super) struct Annotation {
    pub(super) is_tuple: bool,
    /// For each tensor in it, depth first: the kind of device that it names, and which of that kind.
    pub(super) tensors: Vec<Option<(DeviceKind, usize)>>,
}

/// By function, and then by position. Parameters that are never checked have none.
pub(super) struct Annotations(FastMap<String, FastMap<usize, Annotation>>);

impl Annotations {
    pub(super) fn among(constants: &[Value]) -> Self {
        let mut functions = FastMap::<_, FastMap<_, _>>::default();
        let texts = constants.iter().filter_map(|constant| constant.view().text_bytes());
        for (function, position, annotation) in texts.filter_map(parse) {
            functions.entry(function.to_owned()).or_default().insert(position, annotation);
        }
        Self(functions)
    }

    pub(super) fn of(&self, function: &str, position: usize) -> Option<&Annotation> {
        self.0.get(function)?.get(&position)
    }

    /// Where a function wants its tensors. Those that name no device go to the first.
    pub(super) fn homes(&self, function: &str, devices: &[Device]) -> Homes {
        let home = |named: &Option<(DeviceKind, usize)>| match *named {
            Some((DeviceKind::CPU, _)) => Device::CPU,
            Some((kind, nth)) => {
                let mut of_kind = devices.iter().filter(|device| device.kind() == kind);
                *of_kind.clone().nth(nth).or_else(|| of_kind.next()).unwrap_or(&devices[0])
            }
            None => devices[0],
        };
        let declared = self.0.get(function).into_iter().flatten();
        let homes =
            declared.map(|(at, annotation)| (*at, annotation.tensors.iter().map(home).collect()));
        Homes::new(homes.collect(), devices[0])
    }
}

fn parse(text: &[u8]) -> Option<(&str, usize, Annotation)> {
    let text = str::from_utf8(text.strip_prefix(b"ErrorContext(fn=")?).ok()?;
    let (function, text) = text.split_once(", loc=param[")?;
    let (position, text) = text.split_once(']')?;
    let (_, declared) = text.split_once(", annotation=")?;
    let is_tuple = declared.split('(').next()?.ends_with(".Tuple");
    let tensors = declared.split(".Tensor").skip(1).map(named_device).collect();
    Some((function, position.parse().ok()?, Annotation { is_tuple, tensors }))
}

/// Reads `vdevice="opencl:0:global"`, whose first part is the name of one of TVM's targets.
fn named_device(tensor: &str) -> Option<(DeviceKind, usize)> {
    let mut parts = tensor.split_once("vdevice=\"")?.1.split(['"', ':']);
    let kind = match parts.next()? {
        "llvm" | "c" => DeviceKind::CPU,
        "nvptx" => DeviceKind::CUDA,
        other => other.parse().ok()?,
    };
    Some((kind, parts.next().and_then(|index| index.parse().ok()).unwrap_or(0)))
}
