//! Writes BTF, and describes the synthetic kernel's structures with it.
//!
//! Every member has a slot of its own that is large enough for any data model, so one set of offsets serves them all.

use crate::ByteOrder;
use crate::btf::entry::{INT_SIGNED, kind};
pub use crate::btf::writer::BtfWriter;
use crate::btf::writer::KIND_FLAG;
use crate::tasks::COMM_LEN;

// In `struct task_struct`:
pub const TASK_STATE: u64 = 0x00;
pub const TASK_STACK: u64 = 0x08;
pub const TASK_ON_RQ: u64 = 0x10;
pub const TASK_PRIO: u64 = 0x14;
pub const TASK_CPU: u64 = 0x18;
pub const TASK_EXIT_STATE: u64 = 0x1c;
pub const TASK_PID: u64 = 0x20;
pub const TASK_COMM: u64 = 0x28;
pub const TASK_FLAGS: u64 = 0x38;
pub const TASK_KTHREAD: u64 = 0x40;
pub const TASK_STATUS: u64 = 0x48;
pub const TASK_SIZE: u64 = 0x80;
// In `struct pt_regs`:
pub const REGISTERS_ARGUMENTS: u64 = 0x00;
pub const REGISTERS_NUMBER: u64 = 0x30;
pub const REGISTERS_RESULT: u64 = 0x38;
pub const REGISTERS_UNUSED: u64 = 0x40;
pub const REGISTERS_SIZE: u64 = 0x80;
// In `struct kthread`:
pub const KTHREAD_FULL_NAME: u64 = 0x00;
// In `struct printk_ringbuffer`:
pub const RING_COUNT_BITS: u64 = 0x00;
pub const RING_DESCRIPTORS: u64 = 0x08;
pub const RING_INFOS: u64 = 0x10;
pub const RING_TEXT_SIZE_BITS: u64 = 0x18;
pub const RING_TEXT: u64 = 0x20;
// In `struct prb_desc`:
pub const DESCRIPTOR_STATE: u64 = 0x00;
pub const DESCRIPTOR_BEGIN: u64 = 0x08;
pub const DESCRIPTOR_NEXT: u64 = 0x10;
pub const DESCRIPTOR_SIZE: u64 = 0x18;
// In `struct printk_info`:
pub const INFO_SEQUENCE: u64 = 0x00;
pub const INFO_TIME: u64 = 0x08;
pub const INFO_TEXT_LEN: u64 = 0x10;
pub const INFO_SIZE: u64 = 0x18;

/// The offsets in the structure that `struct sample *inspect(struct sample *sample, const char *name, enum colour colour)`
/// takes and returns.
pub mod sample {
    /// `int count`.
    pub const COUNT: u64 = 0x00;
    /// The word of `unsigned int is_ready:1` and `int delta:5`, from bit 0 up.
    pub const BITS: u64 = 0x04;
    /// `int items[4]`.
    pub const ITEMS: u64 = 0x08;
    /// `char label[12]`.
    pub const LABEL: u64 = 0x18;
    /// `enum colour { RED, GREEN } colour`.
    pub const COLOUR: u64 = 0x24;
    /// `const char *name`.
    pub const NAME: u64 = 0x28;
    /// `struct sample *next`.
    pub const NEXT: u64 = 0x30;
    /// The structure's size.
    pub const SIZE: u64 = 0x38;
}

/// The size that is given to a structure whose size nothing reads.
pub const ANY_SIZE: u64 = 0x100;

/// A member of a structure.
pub struct Member {
    pub name: &'static str,
    pub type_id: u32,
    pub offset: u64,
}

impl BtfWriter {
    /// The id of `int`, which every writer starts with.
    pub const INT: u32 = 1;

    pub fn new(byte_order: ByteOrder) -> Self {
        let mut writer = Self::empty(byte_order);
        writer.add("int", kind::INT, 4, 0, &[INT_SIGNED | 32]);
        writer
    }

    pub fn structure(&mut self, name: &str, size: u64, members: &[Member]) -> u32 {
        let mut body = Vec::new();
        for member in members {
            body.extend([self.string(member.name), member.type_id, member.offset as u32 * 8]);
        }
        self.add(name, kind::STRUCT, size as u32, members.len(), &body)
    }

    pub fn pointer(&mut self, to: u32) -> u32 {
        self.add("", kind::POINTER, to, 0, &[])
    }

    pub fn array(&mut self, element: u32, len: u32) -> u32 {
        self.add("", kind::ARRAY, 0, 0, &[element, Self::INT, len])
    }

    /// Adds the prototype of a function that has these named parameters.
    pub fn prototype(&mut self, result: u32, parameters: &[(&str, u32)]) -> u32 {
        let body: Vec<u32> = parameters.iter().flat_map(|&(name, type_id)| [self.string(name), type_id]).collect();
        self.add("", kind::PROTOTYPE, result, parameters.len(), &body)
    }

    /// Adds an enumeration whose values count up from 0.
    pub fn enumeration(&mut self, name: &str, enumerators: &[&str]) -> u32 {
        let mut body = Vec::new();
        for (value, enumerator) in (0..).zip(enumerators) {
            body.extend([self.string(enumerator), value]);
        }
        self.add(name, kind::ENUM, 4, enumerators.len(), &body)
    }
}

/// A member whose type does not matter.
pub fn scalar(name: &'static str, offset: u64) -> Member {
    Member { name, type_id: BtfWriter::INT, offset }
}

/// A member that is a structure. It is at offset 0, so the inner offsets hold for the outer structure too.
pub fn nested(name: &'static str, type_id: u32) -> Member {
    Member { name, type_id, offset: 0 }
}

/// The `.BTF` section of the synthetic kernel.
pub fn linux_btf(byte_order: ByteOrder) -> Vec<u8> {
    let mut btf = BtfWriter::new(byte_order);
    let character = btf.add("char", kind::INT, 1, 0, &[8]);
    let thread_info = btf.structure("thread_info", ANY_SIZE, &[scalar("status", TASK_STATUS)]);
    let task = [
        nested("thread_info", thread_info),
        scalar("__state", TASK_STATE),
        scalar("stack", TASK_STACK),
        scalar("on_rq", TASK_ON_RQ),
        scalar("prio", TASK_PRIO),
        scalar("cpu", TASK_CPU),
        scalar("exit_state", TASK_EXIT_STATE),
        scalar("pid", TASK_PID),
        Member { name: "comm", type_id: btf.array(character, COMM_LEN as u32), offset: TASK_COMM },
        scalar("flags", TASK_FLAGS),
        scalar("worker_private", TASK_KTHREAD),
    ];
    let task = btf.structure("task_struct", TASK_SIZE, &task);
    btf.structure("kthread", ANY_SIZE, &[scalar("full_name", KTHREAD_FULL_NAME)]);
    add_prototype(&mut btf);
    add_log_types(&mut btf);
    add_sample(&mut btf, character);
    super::events::add_types(&mut btf, task);
    btf.finish()
}

/// Describes what [`sample`] does.
fn add_sample(btf: &mut BtfWriter, character: u32) {
    let unsigned = btf.add("unsigned int", kind::INT, 4, 0, &[32]);
    let colour = btf.enumeration("colour", &["RED", "GREEN"]);
    let constant = btf.add("", kind::CONST, character, 0, &[]);
    let (string, items, label) = (btf.pointer(constant), btf.array(BtfWriter::INT, 4), btf.array(character, 12));
    // The structure comes next but one.
    let pointer = btf.pointer(btf.count() + 2);
    let bits = |offset: u64| offset as u32 * 8;
    let bit_field = |start: u32, width: u32| width << 24 | (bits(sample::BITS) + start);
    let members = [
        ("count", BtfWriter::INT, bits(sample::COUNT)),
        ("is_ready", unsigned, bit_field(0, 1)),
        ("delta", BtfWriter::INT, bit_field(1, 5)),
        ("items", items, bits(sample::ITEMS)),
        ("label", label, bits(sample::LABEL)),
        ("colour", colour, bits(sample::COLOUR)),
        ("name", string, bits(sample::NAME)),
        ("next", pointer, bits(sample::NEXT)),
    ];
    let body: Vec<u32> =
        members.iter().flat_map(|&(name, type_id, place)| [btf.string(name), type_id, place]).collect();
    btf.add("sample", kind::STRUCT | KIND_FLAG, sample::SIZE as u32, members.len(), &body);
    let prototype = btf.prototype(pointer, &[("sample", pointer), ("name", string), ("colour", colour)]);
    btf.add("inspect", kind::FUNCTION, prototype, 0, &[]);
}

/// Describes `int by_value(struct pair pair, struct triple triple, int last)`.
fn add_prototype(btf: &mut BtfWriter) {
    let pair = btf.structure("pair", 16, &[scalar("first", 0), scalar("second", 8)]);
    let triple = btf.structure("triple", 24, &[nested("pair", pair), scalar("third", 16)]);
    let prototype = btf.prototype(BtfWriter::INT, &[("pair", pair), ("triple", triple), ("last", BtfWriter::INT)]);
    btf.add("by_value", kind::FUNCTION, prototype, 0, &[]);
}

fn add_log_types(btf: &mut BtfWriter) {
    let members =
        [scalar("count_bits", RING_COUNT_BITS), scalar("descs", RING_DESCRIPTORS), scalar("infos", RING_INFOS)];
    let descriptor_ring = btf.structure("prb_desc_ring", ANY_SIZE, &members);
    let members = [scalar("size_bits", RING_TEXT_SIZE_BITS), scalar("data", RING_TEXT)];
    let text_ring = btf.structure("prb_data_ring", ANY_SIZE, &members);
    let members = [nested("desc_ring", descriptor_ring), nested("text_data_ring", text_ring)];
    btf.structure("printk_ringbuffer", ANY_SIZE, &members);
    let members = [scalar("begin", DESCRIPTOR_BEGIN), scalar("next", DESCRIPTOR_NEXT)];
    let position = btf.structure("prb_data_blk_lpos", ANY_SIZE, &members);
    btf.structure(
        "prb_desc",
        DESCRIPTOR_SIZE,
        &[scalar("state_var", DESCRIPTOR_STATE), nested("text_blk_lpos", position)],
    );
    let members = [scalar("seq", INFO_SEQUENCE), scalar("ts_nsec", INFO_TIME), scalar("text_len", INFO_TEXT_LEN)];
    btf.structure("printk_info", INFO_SIZE, &members);
    btf.structure("prb_reserved_entry", ANY_SIZE, &[scalar("id", 0)]);
}
