//! Fuzzes the reader of BTF, through everything that a kernel's types are asked for.

use std::hint::black_box;
use std::sync::{Arc, LazyLock};

use guestgraph_guest::testing::KernelBuilder;
use guestgraph_rootfs::builtin::IMAGE;
use guestgraph_values::{Reads, Request, Scope};

/// Looking up only this many names keeps each run short.
const MAX_NAMES: usize = 300;
/// The magic number, the version and the length of the header.
const HEADER_START: &[u8] = b"\x9f\xeb\x01\0\x18\0\0\0";
const HEADER_BYTES: usize = 24;

/// This makes whole structures be described.
static REQUEST: LazyLock<Request> = LazyLock::new(|| Request::parse("*:arg1,*arg1,*retval,*current").unwrap());

/// Reads `section` as a kernel's BTF, and then as that of a module on top of it.
pub fn read(section: &[u8]) -> bool {
    let kernel = KernelBuilder::linux().with_btf(section).build();
    black_box(kernel.capabilities().findings());
    // The section ends with its strings, among which are the names of its functions.
    let names = section.rsplit(|&byte| byte == 0).filter_map(|name| str::from_utf8(name).ok()).take(MAX_NAMES);
    let own = kernel.type_index().map(Arc::new);
    let of_module = own.as_ref().and_then(|types| types.for_module(section));
    for types in own.as_deref().into_iter().chain(&of_module) {
        let scope = Scope { kernel: &kernel, types: Some(types), module_variables: None };
        for name in names.clone() {
            if let Some(prototype) = types.of(name) {
                black_box(scope.call_values(
                    name,
                    Some(&prototype),
                    None,
                    true,
                    &[&REQUEST],
                    &mut Reads::new(0, scope.kernel.arch().data_model()),
                ));
            }
        }
    }
    kernel.btf().is_some()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let synthetic = KernelBuilder::linux().btf().map(Vec::from);
    synthetic.into_iter().chain(builtin_kernels_section()).collect()
}

/// Returns `None` if the compiler was too old to make BTF.
fn builtin_kernels_section() -> Option<Vec<u8>> {
    let section = &IMAGE[IMAGE.windows(HEADER_START.len()).position(|bytes| bytes == HEADER_START)?..];
    // The header ends with the offset and the length of the strings.
    let (fields, _) = section[HEADER_BYTES - 8..HEADER_BYTES].as_chunks();
    let end: u32 = fields.iter().copied().map(u32::from_le_bytes).sum();
    Some(section[..HEADER_BYTES + end as usize].into())
}
