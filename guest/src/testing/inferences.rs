//! Sets what would be inferred about a real kernel beside what its own types and symbols say.

use crate::btf::Btf;
use crate::inferred::{Inferred, SIZE};
use crate::sites::SiteFinder;
use crate::symbols::{Symbol, SymbolTable};
use crate::{Functions, Image, Missing, Types, linux, special_code};

/// An offset, a size or the address of a variable.
#[derive(Debug)]
pub struct Inference {
    /// The structure and the member, as in `task_struct.pid`, or the variable's name.
    pub name: String,
    /// What has been inferred.
    pub inferred: u64,
    /// What the kernel says, if it has such a thing.
    pub declared: Option<u64>,
}

/// Infers all that can be from `image`, as if it had no types, and no symbols but those of functions. The answers come from
/// `types`, or else from its BTF.
pub fn inferences(image: &Image, types: Option<Btf>) -> Vec<Inference> {
    let (arch, vmlinux) = (image.arch(), image.vmlinux().unwrap());
    let all_symbols = vmlinux.symbols().unwrap();
    let types = types.unwrap_or_else(|| Btf::read(&vmlinux, &all_symbols).unwrap());
    let [text, init_text] = [linux::TEXT, linux::INIT_TEXT].map(|bounds| all_symbols.range(bounds).unwrap());
    // kallsyms keeps the bounds of sections even without `CONFIG_KALLSYMS_ALL`.
    let is_kept = |symbol: &Symbol| {
        [&text, &init_text].iter().any(|range| (range.start..=range.end).contains(&symbol.address))
            || ["__start_", "__stop_"].iter().any(|prefix| symbol.name.starts_with(prefix))
    };
    let mut symbols = SymbolTable(vmlinux.symbols().unwrap().0.into_iter().filter(is_kept).collect());
    let recovered = arch.recover_symbols(&vmlinux, &symbols);
    let mut found = Vec::from_iter(recovered.iter().map(|symbol| {
        let in_hot_data = || {
            Some(
                all_symbols.address("pcpu_hot")?
                    + types.offset("pcpu_hot", symbol.name.trim_start_matches('_')).ok()?,
            )
        };
        let declared = all_symbols.address(&symbol.name).or_else(in_hot_data);
        Inference { name: symbol.name.clone(), inferred: symbol.address, declared }
    }));
    symbols.add_missing(recovered);

    let functions = Functions::new(&symbols, &[text.clone(), init_text.clone()]);
    let finder = SiteFinder {
        arch,
        vmlinux: &vmlinux,
        symbols: &symbols,
        functions: &functions,
        special_code: &special_code::classify(arch, &symbols, &functions),
        text,
        init_text: Some(init_text),
        is_linux: true,
        probing: arch.usual_probing(),
    };
    let offsets = Inferred::find(&finder, Missing::new("it is a test", "")).offsets;
    found.extend(offsets.into_iter().map(|((structure, member), inferred)| {
        let declared = if member == SIZE { types.size(structure) } else { types.offset(structure, member) };
        Inference { name: format!("{structure}.{member}"), inferred, declared: declared.ok() }
    }));
    found
}
