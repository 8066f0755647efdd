//! What a file is, when it is not a library for this system.

use crate::base::mistaken::Mistaken;
use crate::base::{Result, fail};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    Elf,
    Pe,
    MachO,
}

impl Format {
    /// Checks the first bytes of a file.
    pub(super) fn expect(self, start: &[u8]) -> Result<()> {
        let wanted = match self {
            Self::Elf => "an ELF shared library",
            Self::Pe => "a Windows library",
            Self::MachO => "a macOS library",
        };
        let library = |format, system| {
            let target = format!("{}-{}", std::env::consts::ARCH, std::env::consts::OS);
            (format != self).then(|| {
                format!(
                    "a {system} library; packrt-compile needs `--target {target}` for this machine"
                )
            })
        };
        if let Some(found) = Mistaken::recognise(start) {
            fail!(VALUE, "expected {wanted}, got {}", found.as_library());
        }
        let found = match start {
            [0x7f, b'E', b'L', b'F', ..] => library(Self::Elf, "Linux"),
            [b'M', b'Z', ..] => library(Self::Pe, "Windows"),
            [0xcf, 0xfa, 0xed, 0xfe, ..] | [0xca, 0xfe, 0xba, 0xbe, ..] => {
                library(Self::MachO, "macOS")
            }
            [] => Some("an empty file".into()),
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => Some("a .npy file".into()),
            [0xb7, 0x9c, 0x04, 0x05, ..] => Some("a .params file of weights".into()),
            [0x1f, 0x8b, ..] | [b'!', b'<', b'a', b'r', ..] => {
                Some("an archive of objects, which must be linked first".into())
            }
            _ if start.iter().all(|byte| *byte >= b'\t') => Some(format!(
                "a text file that starts \"{}\"",
                start[..start.len().min(24)].escape_ascii()
            )),
            _ => Some(format!("a file that starts {:02x?}", &start[..start.len().min(8)])),
        };
        match found {
            Some(found) => fail!(VALUE, "expected {wanted}, got {found}"),
            None => Ok(()),
        }
    }
}
