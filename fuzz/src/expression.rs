//! Fuzzes what the user asks to be fetched: from its text, through its types and its programs, to its values.

use std::hint::black_box;
use std::sync::LazyLock;

use guestgraph_fetch::{Input, Machine};
use guestgraph_guest::Kernel;
use guestgraph_guest::btf::TypeIndex;
use guestgraph_guest::testing::KernelBuilder;
use guestgraph_values::{Data, Reads, Request, Scope};

static KERNEL: LazyLock<Kernel> = LazyLock::new(|| KernelBuilder::linux().function("inspect").build());
static TYPES: LazyLock<TypeIndex> = LazyLock::new(|| KERNEL.type_index().expect("the kernel has BTF"));

/// A guest whose memory is noise, with a hole in every eighth page.
struct Noise;

impl Machine for Noise {
    fn input(&self, _: Input) -> Option<u64> {
        Some(0x1000)
    }

    fn load(&self, address: u64, size: u8) -> Option<u64> {
        (address & 0x7000 != 0).then(|| address.wrapping_mul(0x2545_f491_4f6c_dd1d) >> (64 - 8 * size))
    }
}

/// Returns whether every expression can be read at a function that has a prototype.
pub fn fetch(bytes: &[u8]) -> bool {
    let Ok(request) = Request::parse(&String::from_utf8_lossy(bytes)) else { return false };
    let scope = Scope { kernel: &KERNEL, types: Some(&TYPES), module_variables: None };
    let [_, is_readable] = [None, TYPES.of("inspect")].map(|prototype| {
        let mut reads = Reads::new(0, scope.kernel.arch().data_model());
        let values = scope.call_values("inspect", prototype.as_ref(), None, true, &[&request], &mut reads);
        for reader in values.at_entry.iter().chain(&values.at_return) {
            let (mut needed, mut emitted, mut data) = (Vec::new(), Vec::new(), Data::default());
            reader.add_reads(&mut needed);
            needed.iter().for_each(|&read| reads.program(read).run(&Noise, &mut emitted));
            assert!(emitted.len() <= needed.iter().map(|&read| reads.max_words(read)).sum(), "reads are bounded");
            reads.parse(&needed, &emitted, &mut data);
            black_box(reader.value(&data, &|_| None));
        }
        values.problems.iter().all(|problem| problem.is_assumption)
    });
    is_readable
}

pub fn seeds() -> Vec<Vec<u8>> {
    let requests = [
        "inspect:sample->next->items[2], *sample, name[-1]",
        "sched:*:(*retval).delta,&arg1->label,current->comm",
        "*[ext4]:((struct sample *)arg2)[0x10].name,(unsigned long)colour,*(const char **)&linux_banner",
        "a:(enum colour)sample->is_ready,*(umode_t *)0xffffffff81000000,prb",
    ];
    requests.map(Vec::from).into()
}
