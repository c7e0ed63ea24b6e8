//! The kernel that `-k` names.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use guestgraph_guest::builtin::{self, SCENARIOS, Scenario};
use guestgraph_guest::{Image, Kernel};

use crate::Error;
use crate::probes::matching;

/// A vmlinux with full debug information is about a third of this.
const MAX_FILE: u64 = 2 << 30;

/// Reads a kernel or an initramfs.
pub fn read_file(path: &Path) -> Result<Vec<u8>, Error> {
    let read = || {
        let mut bytes = Vec::new();
        std::fs::File::open(path)?.take(MAX_FILE + 1).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > MAX_FILE { Err(io::Error::other("it is larger than 2 GiB")) } else { Ok(bytes) }
    };
    read().map_err(|cause| Error::Read { path: path.into(), cause })
}

pub struct KernelFile {
    path: PathBuf,
    pub image: Image,
    /// Set for the built-in kernel.
    pub scenario: Option<&'static Scenario>,
}

impl KernelFile {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let scenario = match path.to_str().and_then(|name| name.strip_prefix("builtin")) {
            Some("") => Some(&SCENARIOS[0]),
            Some(rest) => rest.strip_prefix(':').map(scenario).transpose()?,
            None => None,
        };
        let bytes = if scenario.is_some() { builtin::IMAGE.to_vec() } else { read_file(path)? };
        let image = Image::parse(bytes).map_err(|cause| Error::Kernel { path: path.into(), cause })?;
        Ok(Self { path: path.into(), image, scenario })
    }

    /// Reads its symbols and sites. It is an error if it has none.
    pub fn traceable(&self) -> Result<Kernel, Error> {
        Kernel::read(&self.image)
            .and_then(
                |kernel| if kernel.sites().is_empty() { Err(guestgraph_guest::Error::NoSites) } else { Ok(kernel) },
            )
            .map_err(|cause| Error::Kernel { path: self.path.clone(), cause })
    }
}

fn scenario(name: &str) -> Result<&'static Scenario, Error> {
    SCENARIOS.iter().find(|scenario| scenario.name == name).ok_or_else(|| {
        let list: String = SCENARIOS.iter().map(|it| format!("\n  {:<9}{}", it.name, it.about)).collect();
        Error::Usage(format!("the built-in kernel has no scenario '{name}'; it has:{list}"))
    })
}

/// The name at each of `kernel`'s mcount sites that one of `patterns` matches, or at every site if there are none.
/// `with_init` adds the sites in text that is freed after boot.
pub fn traceable_functions(kernel: &Path, patterns: &[String], with_init: bool) -> Result<Vec<String>, Error> {
    let kernel = KernelFile::open(kernel)?.traceable()?;
    let sites = [kernel.sites(), if with_init { kernel.init_sites() } else { &[] }].concat();
    let matched = matching(&kernel, &sites, patterns)?;
    let listed = sites.iter().zip(matched).filter(|&(_, matched)| matched || patterns.is_empty());
    Ok(listed.map(|(site, _)| kernel.functions()[site.function].name().into()).collect())
}
