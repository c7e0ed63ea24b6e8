//! The part of QEMU's plugin interface that is used, with safe functions over it.
//!
//! The functions that read registers or ask for a flush work only on a vCPU's thread, which is where every callback runs.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

/// The oldest version of the interface that has conditional callbacks. It is also the newest that this is written for.
#[unsafe(no_mangle)]
static qemu_plugin_version: c_int = 3;

const READS_REGISTERS: c_int = 1;
const IF_NOT_EQUAL: c_int = 3;
const STORE: c_int = 1;

pub type PluginId = u64;
/// A callback gets the index of its vCPU, and the word that it was registered with.
pub type Callback = extern "C" fn(c_uint, usize);

#[repr(C)]
struct GArray<T> {
    data: *mut T,
    len: c_uint,
}

#[repr(C)]
struct RegisterDescriptor {
    handle: usize,
    name: *const c_char,
    feature: *const c_char,
}

/// A block that is being translated. It is valid only during the callback that gets it.
#[repr(transparent)]
pub struct Block(*mut c_void);

/// An instruction of a [`Block`].
#[derive(Clone, Copy)]
pub struct Instruction<'a>(*mut c_void, std::marker::PhantomData<&'a Block>);

/// A word that each vCPU has a copy of, and that translated code can read and write.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct VcpuWord {
    scoreboard: usize,
    offset: usize,
}

unsafe extern "C" {
    safe fn qemu_plugin_register_vcpu_tb_trans_cb(id: PluginId, callback: extern "C" fn(PluginId, Block));
    safe fn qemu_plugin_register_vcpu_resume_cb(id: PluginId, callback: extern "C" fn(PluginId, c_uint));
    safe fn qemu_plugin_register_vcpu_idle_cb(id: PluginId, callback: extern "C" fn(PluginId, c_uint));
    safe fn qemu_plugin_reset(id: PluginId, callback: extern "C" fn(PluginId));
    safe fn qemu_plugin_scoreboard_new(element_size: usize) -> usize;
    safe fn qemu_plugin_u64_get(word: VcpuWord, vcpu: c_uint) -> u64;
    safe fn qemu_plugin_u64_set(word: VcpuWord, vcpu: c_uint, value: u64);
    safe fn qemu_plugin_get_registers() -> *mut GArray<RegisterDescriptor>;
    safe fn g_byte_array_sized_new(capacity: c_uint) -> *mut GArray<u8>;
    fn qemu_plugin_read_register(handle: usize, into: *mut GArray<u8>) -> c_int;
    fn qemu_plugin_tb_n_insns(block: *mut c_void) -> usize;
    fn qemu_plugin_tb_get_insn(block: *mut c_void, index: usize) -> *mut c_void;
    fn qemu_plugin_insn_vaddr(instruction: *mut c_void) -> u64;
    fn qemu_plugin_insn_data(instruction: *mut c_void, into: *mut u8, len: usize) -> usize;
    fn qemu_plugin_register_vcpu_insn_exec_cb(instruction: *mut c_void, callback: Callback, flags: c_int, data: usize);
    fn qemu_plugin_register_vcpu_insn_exec_cond_cb(
        instruction: *mut c_void,
        callback: Callback,
        flags: c_int,
        condition: c_int,
        word: VcpuWord,
        immediate: u64,
        data: usize,
    );
    fn qemu_plugin_register_vcpu_tb_exec_cond_cb(
        block: *mut c_void,
        callback: Callback,
        flags: c_int,
        condition: c_int,
        word: VcpuWord,
        immediate: u64,
        data: usize,
    );
    fn qemu_plugin_register_vcpu_insn_exec_inline_per_vcpu(
        instruction: *mut c_void,
        operation: c_int,
        word: VcpuWord,
        immediate: u64,
    );
}

/// Has `translate` called for each block, `sleep` as a vCPU halts or is stopped, and `wake` as it goes on.
pub fn register(
    id: PluginId,
    translate: extern "C" fn(PluginId, Block),
    [sleep, wake]: [extern "C" fn(PluginId, c_uint); 2],
) {
    qemu_plugin_register_vcpu_tb_trans_cb(id, translate);
    qemu_plugin_register_vcpu_idle_cb(id, sleep);
    qemu_plugin_register_vcpu_resume_cb(id, wake);
}

/// Has QEMU drop every translation and every callback when this vCPU has finished its block, and then call `done` while no
/// vCPU runs. It does nothing if that has been asked for already.
pub fn reset(id: PluginId, done: extern "C" fn(PluginId)) {
    qemu_plugin_reset(id, done);
}

impl VcpuWord {
    /// Makes this many words, which are 0 and are never freed.
    pub fn allocate(count: usize) -> impl Iterator<Item = Self> {
        let scoreboard = qemu_plugin_scoreboard_new(count * size_of::<u64>());
        (0..count).map(move |index| Self { scoreboard, offset: index * size_of::<u64>() })
    }

    pub fn get(self, vcpu: c_uint) -> u64 {
        qemu_plugin_u64_get(self, vcpu)
    }

    pub fn set(self, vcpu: c_uint, value: u64) {
        qemu_plugin_u64_set(self, vcpu, value);
    }
}

impl Block {
    pub fn instructions(&self) -> impl Iterator<Item = Instruction<'_>> {
        // SAFETY: QEMU has passed the block to the callback that is running.
        let count = unsafe { qemu_plugin_tb_n_insns(self.0) };
        // SAFETY: the same holds, and the index is below the count.
        (0..count).map(|index| Instruction(unsafe { qemu_plugin_tb_get_insn(self.0, index) }, Default::default()))
    }

    /// Has `callback` run as the block begins, unless `word` is 0.
    pub fn call_if(&self, word: VcpuWord, callback: Callback, data: usize) {
        // SAFETY: QEMU has passed the block to the callback that is running.
        unsafe {
            qemu_plugin_register_vcpu_tb_exec_cond_cb(self.0, callback, READS_REGISTERS, IF_NOT_EQUAL, word, 0, data)
        }
    }
}

impl Instruction<'_> {
    pub fn address(self) -> u64 {
        // SAFETY: the instruction is valid for as long as its block is borrowed.
        unsafe { qemu_plugin_insn_vaddr(self.0) }
    }

    /// Copies the instruction to the start of `into`, and returns its length.
    pub fn read(self, into: &mut [u8]) -> usize {
        // SAFETY: the instruction is valid, and QEMU writes no more than that length.
        unsafe { qemu_plugin_insn_data(self.0, into.as_mut_ptr(), into.len()) }
    }

    /// Has `callback` run before the instruction does.
    pub fn call(self, callback: Callback, data: usize) {
        // SAFETY: the instruction is valid for as long as its block is borrowed.
        unsafe { qemu_plugin_register_vcpu_insn_exec_cb(self.0, callback, READS_REGISTERS, data) }
    }

    /// Does the same, unless `word` is 0 then.
    pub fn call_if(self, word: VcpuWord, callback: Callback, data: usize) {
        // SAFETY: the instruction is valid for as long as its block is borrowed.
        unsafe {
            qemu_plugin_register_vcpu_insn_exec_cond_cb(self.0, callback, READS_REGISTERS, IF_NOT_EQUAL, word, 0, data)
        }
    }

    /// Has `value` stored in `word` before the instruction runs.
    pub fn store(self, word: VcpuWord, value: u64) {
        // SAFETY: the instruction is valid for as long as its block is borrowed.
        unsafe { qemu_plugin_register_vcpu_insn_exec_inline_per_vcpu(self.0, STORE, word, value) }
    }
}

/// The registers of the vCPU that is running a callback.
pub struct LiveRegisters {
    /// QEMU's handle for each register, by its number.
    handles: Vec<Option<usize>>,
    buffer: *mut GArray<u8>,
    is_big_endian: bool,
}

impl LiveRegisters {
    pub fn new(cpu: crate::Cpu) -> Self {
        // SAFETY: QEMU returns an array of that type, which is ours and is never freed.
        let known = unsafe {
            qemu_plugin_get_registers().as_ref().map(|array| std::slice::from_raw_parts(array.data, array.len as usize))
        };
        // SAFETY: each name is a C string that QEMU keeps for good.
        let name_of = |register: &RegisterDescriptor| unsafe { CStr::from_ptr(register.name) }.to_bytes();
        let find = |name: String| {
            known?.iter().find(|register| name_of(register) == name.as_bytes()).map(|found| found.handle)
        };
        let handles = cpu.register_names().into_iter().map(find).collect();
        Self { handles, buffer: g_byte_array_sized_new(size_of::<u64>() as c_uint), is_big_endian: cpu.is_big_endian() }
    }
}

impl crate::Registers for LiveRegisters {
    #[inline(always)]
    fn get(&self, number: u8) -> u64 {
        let Some(&Some(handle)) = self.handles.get(usize::from(number)) else { return 0 };
        // SAFETY: the array is ours alone and has room for eight bytes, and QEMU appends as many to it as it returns.
        unsafe {
            (*self.buffer).len = 0;
            match (qemu_plugin_read_register(handle, self.buffer), (*self.buffer).data, self.is_big_endian) {
                (8, data, false) => u64::from_le_bytes(*data.cast()),
                (8, data, true) => u64::from_be_bytes(*data.cast()),
                (4, data, false) => u32::from_le_bytes(*data.cast()).into(),
                (4, data, true) => u32::from_be_bytes(*data.cast()).into(),
                _ => 0,
            }
        }
    }
}
