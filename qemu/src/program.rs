//! Finds a QEMU that the plugin works in.

use std::path::{Path, PathBuf};
use std::process::Command;

use guestgraph_plugin::Cpu;

use crate::Error;
use crate::board::Board;

const OLDEST_VERSION: [u32; 2] = [9, 2];

/// A QEMU system emulator.
pub struct Program {
    /// Its path.
    pub path: PathBuf,
    /// The directories with its firmware, if it has been unpacked somewhere else than it was built for.
    pub(crate) firmware: Vec<PathBuf>,
}

fn version_of(path: &Path) -> Option<String> {
    let output = Command::new(path).arg("--version").output().ok()?;
    Some(
        String::from_utf8(output.stdout)
            .ok()?
            .strip_prefix("QEMU emulator version ")?
            .split_whitespace()
            .next()?
            .into(),
    )
}

fn is_new_enough(version: &str) -> bool {
    version.split('.').map_while(|part| part.parse::<u32>().ok()).ge(OLDEST_VERSION)
}

impl Program {
    /// Finds the emulator for `cpu`: the one that `find_installed` gives for its name, or else the one in a tree of packages that
    /// has been `unpacked`.
    pub fn find(
        cpu: Cpu,
        find_installed: impl Fn(&'static str) -> Option<PathBuf>,
        unpacked: Option<&Path>,
    ) -> Result<Self, Error> {
        let name = Board::of(cpu).program;
        let installed = find_installed(name).map(|path| Self { path, firmware: Vec::new() });
        let unpacked = unpacked.map(|root| Self {
            path: root.join("usr/bin").join(name),
            firmware: vec![root.join("usr/share/qemu"), root.join("usr/share/seabios")],
        });
        let mut found = None;
        for program in [installed, unpacked].into_iter().flatten() {
            match version_of(&program.path) {
                Some(version) if is_new_enough(&version) => return Ok(program),
                version => found = found.or(version),
            }
        }
        Err(Error::NoQemu { name, found })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn versions_compare_by_their_numbers() {
        assert_eq!(
            ["7.2.19", "9.1.3", "9.2", "9.2.50", "10.0.2"].map(super::is_new_enough),
            [false, false, true, true, true]
        );
    }
}
