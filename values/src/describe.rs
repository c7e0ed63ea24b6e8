//! Decides how a typed value is shown, and what has to be read for that.

use guestgraph_fetch::{Operand, Operator};
use guestgraph_graph::value::{Type, Value};
use guestgraph_guest::ByteOrder;

use crate::constants::{self, Constants};
use crate::expression::{CType, Form, Place, Term, Types};
use crate::read::{Mounts, PathLayout, Read};
use crate::reader::Node;
use crate::{MAX_BUFFER_LEN, MAX_ELEMENTS, MAX_FILE_NAME_LEN, MAX_MEMBERS, MAX_STRING_LEN, Reads, Scope, WORD};

/// The size of a `struct sockaddr_un`, which is the longest address that is decoded.
const MAX_SOCKET_ADDRESS_LEN: u32 = 110;
/// An array of characters up to this size is read as plain words, which is faster than a search for its end.
const MAX_WORD_ARRAY_LEN: u32 = 16;

/// The structures that one member stands for.
const NAMED_BY: [(&str, &str); 15] = [
    ("device", "kobj.name"),
    ("file", "f_path"),
    ("file_system_type", "name"),
    ("filename", "name"),
    ("fs_parameter", "key"),
    ("gendisk", "disk_name"),
    ("irqaction", "name"),
    ("kmem_cache", "name"),
    ("kobject", "name"),
    ("linux_binprm", "filename"),
    ("module", "name"),
    ("net_device", "name"),
    ("platform_device", "dev.kobj.name"),
    ("super_block", "s_id"),
    ("workqueue_struct", "name"),
];

/// The structures that a few members stand for, each with a label. One that a kernel does not have is left out.
const SUMMARISED_BY: [(&str, &[(&str, &str)]); 9] = [
    ("bio", &[("dev", "bi_bdev->bd_dev"), ("sector", "bi_iter.bi_sector"), ("size", "bi_iter.bi_size")]),
    ("block_device", &[("disk", "bd_disk->disk_name"), ("dev", "bd_dev")]),
    ("inode", &[("dev", "i_sb->s_dev"), ("ino", "i_ino"), ("mode", "i_mode"), ("size", "i_size")]),
    ("kiocb", &[("file", "ki_filp"), ("pos", "ki_pos")]),
    ("open_flags", &[("open_flag", "open_flag"), ("mode", "mode")]),
    ("request", &[("disk", "q->disk->disk_name"), ("sector", "__sector"), ("size", "__data_len")]),
    ("task_struct", &[("comm", "comm"), ("pid", "pid")]),
    ("timer_list", &[("function", "function")]),
    ("work_struct", &[("func", "func")]),
];

/// The parameters and members whose names say what their integers are.
const CONSTANTS_BY_NAME: [(&[&str], Constants); 6] = [
    (&["open_flag", "open_flags", "oflag", "oflags", "f_flags"], Constants::OpenFlags),
    (&["dfd", "olddfd", "newdfd", "from_dfd", "to_dfd", "mountdirfd"], Constants::DirectoryFd),
    (&["which_clock", "clockid"], Constants::Clock),
    (&["sig", "signr"], Constants::Signal),
    (&["whence"], Constants::Whence),
    (&["clone_flags", "unshare_flags"], Constants::CloneFlags),
];

/// The integers of these names are addresses in the kernel's text.
const CODE_ADDRESS_NAMES: [&str; 5] = ["call_site", "caller", "ip", "parent_ip", "ret_ip"];

/// A value's type in the trace, and how to get it.
pub(crate) type Described = (Type, Node);

/// Describes the values of one probe.
pub(crate) struct Describer<'a, 'r> {
    pub scope: Scope<'a>,
    pub types: Types<'a>,
    pub reads: &'r mut Reads,
}

/// The constants that an integer of this name holds.
pub(crate) fn constants_by_name(name: &str) -> Option<Constants> {
    CONSTANTS_BY_NAME.iter().find(|(names, _)| names.contains(&name)).map(|&(_, constants)| constants)
}

/// Whether a pointer to characters of this name is to a buffer, which need not end at a NUL.
fn is_buffer_name(name: &str) -> bool {
    name.contains("buf") || ["data", "page", "value", "src", "from", "p", "ptr"].contains(&name)
}

/// Whether a pointer to characters of this name is to a string, even if that is not `const`.
fn is_string_name(name: &str) -> bool {
    name.ends_with("name") || ["path", "str", "string", "type", "options", "fmt"].contains(&name)
}

/// Cuts bytes at their first NUL.
fn up_to_nul(values: &[Value]) -> Value {
    match &values[0] {
        Value::Bytes { bytes, .. } if let Some(end) = bytes.iter().position(|&byte| byte == 0) => {
            Value::text(&bytes[..end])
        }
        other => other.clone(),
    }
}

/// Makes a string of the words of an array.
fn string_of_words(words: &[Value], to_bytes: fn(u64) -> [u8; WORD as usize]) -> Value {
    let bytes = words.iter().map(|word| word.number().map(to_bytes)).collect::<Option<Vec<_>>>();
    bytes.map_or(Value::Unknown, |bytes| up_to_nul(&[Value::text(bytes.as_flattened())]))
}

/// A trace has the numbers in a socket address little-endian, except for those that are in network order.
fn swap_socket_address(values: &[Value]) -> Value {
    use linux_raw_sys::net::{AF_INET6, AF_NETLINK};
    let mut value = values[0].clone();
    if let Value::Bytes { bytes, .. } = &mut value {
        let numbers: &[(usize, usize)] = match ByteOrder::Big.read(bytes, 0, 2).map(|family| family as u32) {
            Some(AF_INET6) => &[(0, 2), (24, 28)],
            Some(AF_NETLINK) => &[(0, 2), (4, 8), (8, 12)],
            _ => &[(0, 2)],
        };
        numbers.iter().for_each(|&(start, end)| bytes.get_mut(start..end).unwrap_or_default().reverse());
    }
    value
}

/// Drops what follows a socket address whose length is not known.
fn trim_socket_address(values: &[Value]) -> Value {
    use linux_raw_sys::net::{AF_UNIX, sockaddr_in6};
    let Value::Bytes { bytes, .. } = &values[0] else { return values[0].clone() };
    let len = match **bytes {
        // The name starts after the family, and an abstract one with a NUL.
        [family, 0, _, ref rest @ ..] if u32::from(family) == AF_UNIX => {
            3 + rest.iter().take_while(|&&byte| byte != 0).count()
        }
        _ => bytes.len().min(size_of::<sockaddr_in6>()),
    };
    Value::text(&bytes[..len])
}

impl<'a, 'r> Describer<'a, 'r> {
    pub fn new(scope: Scope<'a>, reads: &'r mut Reads) -> Self {
        Self { scope, types: scope.c_types(), reads }
    }

    fn read(&mut self, read: Read) -> Node {
        Node::Read(self.reads.add(read))
    }

    pub fn constants(&self, constants: Constants) -> Type {
        constants.kind(self.scope.kernel.architecture())
    }

    /// Describes the function that `pointer` stands for.
    fn function(&mut self, mut pointer: Operand) -> Described {
        if self.scope.kernel.arch().has_function_descriptors() {
            let is_null = pointer.clone().with(Operator::Equal, 0);
            pointer = is_null.select(0.into(), pointer.load(self.types.word_size()));
        }
        (Type::Function, Node::Function(self.reads.word(pointer)))
    }

    /// Reads `inner` only to show it in place of `pointer`.
    pub fn behind(&mut self, pointer: &Operand, (kind, inner): Described) -> Described {
        (kind, Node::Behind(self.reads.word(pointer.clone()), inner.into()))
    }

    pub fn string(&mut self, address: Operand, limit: u32) -> Described {
        (Type::String, self.read(Read::String { address, limit }))
    }

    pub fn buffer(&mut self, address: Operand, len: Operand) -> Described {
        (Type::String, self.read(Read::Bytes { address, len, limit: MAX_BUFFER_LEN }))
    }

    pub fn strings(&mut self, array: Operand) -> Described {
        (Type::Array(Type::String.into()), self.read(Read::Strings(array)))
    }

    pub fn socket_address(&mut self, address: Operand, len: Option<Operand>) -> Described {
        let is_len_known = len.is_some();
        let len = len.unwrap_or(u64::from(MAX_SOCKET_ADDRESS_LEN).into());
        let mut bytes = self.read(Read::Bytes { address, len, limit: MAX_SOCKET_ADDRESS_LEN });
        if self.types.model.byte_order == ByteOrder::Big {
            bytes = Node::Derived(swap_socket_address, vec![bytes]);
        }
        (Type::SocketAddress, if is_len_known { bytes } else { Node::Derived(trim_socket_address, vec![bytes]) })
    }

    /// Reads an integer or a pointer, to be shown as `kind`.
    pub fn scalar(&mut self, term: &Term, kind: Type) -> Described {
        let found = self.types.bits(term);
        (kind, found.map_or(Node::Unknown, |(word, bits)| Node::Integer(self.reads.word(word), bits)))
    }

    /// The type that an integer is shown as, if its typedef or its name says more than that it is one.
    pub fn special_integer(&self, term: &Term) -> Option<Type> {
        let Form::Integer { size, .. } = self.types.form(&term.ty) else { return None };
        let is = |names: &[&str]| self.types.has_typedef(&term.ty, names);
        let kernel = self.scope.kernel;
        Some(match () {
            () if is(&["gfp_t"]) => constants::from_kernel(size, kernel.gfp_names()),
            () if is(&["vm_flags_t"]) || term.name == "vm_flags" => {
                constants::from_kernel(size, kernel.vm_flag_names())
            }
            () if is(&["umode_t", "mode_t"]) || term.name == "st_mode" => Type::Mode,
            () if is(&["dev_t"]) => Type::DeviceNumber,
            () if is(&["fmode_t", "blk_opf_t", "blk_mode_t", "slab_flags_t", "__poll_t"]) => Type::Hex(size),
            () if is(&["clockid_t"]) => self.constants(Constants::Clock),
            () => self.constants(constants_by_name(&term.name).filter(|_| size >= 4)?),
        })
    }

    /// Describes a parameter, if there is more to show of it than its word. `next` is the parameter after it.
    pub fn parameter(&mut self, term: &Term, next: Option<&Term>) -> Option<Described> {
        let Form::Pointer { to, is_const } = self.types.form(&term.ty) else { return self.code_address(term) };
        let pointer = self.types.operand(term)?;
        let len = |names: &[&str]| {
            let next = next.filter(|next| names.contains(&next.name.as_str()));
            self.types.operand(next.filter(|next| matches!(self.types.form(&next.ty), Form::Integer { .. }))?)
        };
        if self.types.form(&to) == Form::Char {
            return match (is_buffer_name(&term.name), len(&["count", "len", "size", "nbytes", "length"])) {
                (true, Some(len)) if is_const => Some(self.buffer(pointer, len)),
                (true, None) if is_const && term.name.contains("buf") => None,
                _ if !is_const && !is_string_name(&term.name) => None,
                _ if let Some(len) = len(&["len", "namelen", "name_len", "namlen"]) => {
                    let bytes = self.read(Read::Bytes { address: pointer, len, limit: MAX_STRING_LEN });
                    Some((Type::String, Node::Derived(up_to_nul, vec![bytes])))
                }
                _ => Some(self.string(pointer, string_limit(&term.name))),
            };
        }
        if self.types.tag(&to).contains("sockaddr") {
            let len = len(&["addr_len", "addrlen", "sockaddr_len", "len"]);
            return Some(self.socket_address(pointer, len));
        }
        self.pointee(term)
    }

    fn code_address(&mut self, term: &Term) -> Option<Described> {
        let is_word = self.types.form(&term.ty) == Form::Integer { size: self.types.word_size(), is_signed: false };
        let address =
            self.types.operand(term).filter(|_| is_word && CODE_ADDRESS_NAMES.contains(&term.name.as_str()))?;
        Some((Type::Function, Node::Function(self.reads.word(address))))
    }

    /// Describes what a pointer leads to, if it is one of the things that are worth showing in its place.
    fn pointee(&mut self, term: &Term) -> Option<Described> {
        let Form::Pointer { to, .. } = self.types.form(&term.ty) else { return None };
        let pointer = self.types.operand(term)?;
        match self.types.form(&to) {
            Form::Char => Some(self.string(pointer, string_limit(&term.name))),
            Form::Function => Some(self.function(pointer)),
            Form::Struct(_) => {
                let summary = self.summary(&Term::in_memory(&term.name, to, pointer.clone()))?;
                Some(self.behind(&pointer, summary))
            }
            _ => None,
        }
    }

    /// Describes a structure by what identifies it, if it is of a common type.
    fn summary(&mut self, structure: &Term) -> Option<Described> {
        let types = self.types;
        let Place::Memory(address) = &structure.place else { return None };
        let member = |path: &str| types.follow(&format!("it.{path}"), structure);
        let operand = |path: &str| types.operand(&member(path)?);
        match types.tag(&structure.ty) {
            "dentry" => self.path(address.clone(), None),
            "path" => self.path(operand("dentry")?, Some(operand("mnt")?)),
            "qstr" => {
                let (address, len) = (operand("name")?, operand("len")?);
                Some((Type::String, self.read(Read::Bytes { address, len, limit: MAX_STRING_LEN })))
            }
            tag if tag.starts_with("sockaddr") || tag == "__kernel_sockaddr_storage" => {
                Some(self.socket_address(address.clone(), None))
            }
            tag if let Some((_, path)) = NAMED_BY.iter().find(|(own, _)| *own == tag) => {
                // The name decides how long the string may be.
                Some(self.value(&Term { name: tag.into(), ..member(path)? }))
            }
            tag => {
                let (_, parts) = SUMMARISED_BY.iter().find(|(own, _)| *own == tag)?;
                let found = parts.iter().filter_map(|&(label, path)| Some((label.to_owned(), member(path)?)));
                let parts: Vec<_> = found.map(|(label, term)| (label, self.value(&term))).collect();
                (!parts.is_empty()).then(|| record(parts, false))
            }
        }
    }

    fn path(&mut self, dentry: Operand, mount: Option<Operand>) -> Option<Described> {
        let types = self.types;
        let offset = |tag: &str, path: &str| {
            let start = Term::in_memory("", types.structure(tag)?, 0.into());
            match types.follow(&format!("it.{path}"), &start)?.place {
                Place::Memory(Operand::Constant(offset)) => Some(offset),
                _ => None,
            }
        };
        let layout = PathLayout {
            parent: offset("dentry", "d_parent")?,
            name: offset("dentry", "d_name.name")?,
            name_len: offset("dentry", "d_name.len")?,
            inode: offset("dentry", "d_inode")?,
            super_block: offset("dentry", "d_sb")?,
            inode_number: offset("inode", "i_ino")?,
            magic: offset("super_block", "s_magic")?,
        };
        let mounts = || {
            let position = offset("mount", "mnt")?;
            let root = |member| types.operand(&types.follow(member, &self.scope.current().ok()?)?);
            Some(Mounts {
                root: offset("vfsmount", "mnt_root")?,
                parent: offset("mount", "mnt_parent")?.wrapping_sub(position),
                mount_point: offset("mount", "mnt_mountpoint")?.wrapping_sub(position),
                position,
                task_root: root("it->fs->root.dentry").zip(root("it->fs->root.mnt")).map(Into::into),
            })
        };
        let mounts = match mount {
            Some(mount) => Some((mount, mounts()?)),
            None => None,
        };
        Some((Type::Path, self.read(Read::Path { dentry, mounts, layout })))
    }

    /// Describes a value that has been asked for by name.
    pub fn value(&mut self, term: &Term) -> Described {
        let is_identified =
            matches!(self.types.tag(&term.ty), "path" | "qstr") || self.types.tag(&term.ty).contains("sockaddr");
        let special = if is_identified { self.summary(term) } else { self.pointee(term) };
        special.unwrap_or_else(|| self.plain(term, &mut { MAX_MEMBERS }))
    }

    /// Describes a value without following any pointer in it. `budget` is how many more numbers and strings may be read.
    pub fn plain(&mut self, term: &Term, budget: &mut u32) -> Described {
        *budget = budget.saturating_sub(1);
        let kind = match self.types.form(&term.ty) {
            Form::Bool => Type::Bool,
            Form::Char => Type::Unsigned(1),
            Form::Integer { .. } if let Some(kind) = self.special_integer(term) => kind,
            Form::Integer { size, is_signed: true } => Type::Signed(size),
            Form::Integer { size, is_signed: false } => Type::Unsigned(size),
            Form::Enum { size, id } => {
                Type::Enum(size, self.types.index.map(|index| index.enumerators(id)).unwrap_or_default())
            }
            Form::Raw => Type::Raw,
            Form::Pointer { .. } => Type::Pointer,
            Form::Array { element, len } => return self.array(term, &element, len, budget),
            Form::Struct(_) => {
                let members = self.types.members(&term.ty);
                let mut parts = Vec::new();
                for member in &members {
                    if *budget > 0 {
                        parts.push((member.name.clone(), self.plain(&self.types.select(term, member), budget)));
                    }
                }
                let is_cut = parts.len() < members.len();
                return record(parts, is_cut);
            }
            Form::Void | Form::Function | Form::Opaque => Type::Unreadable,
        };
        self.scalar(term, kind)
    }

    pub fn array(&mut self, term: &Term, element: &CType, len: u32, budget: &mut u32) -> Described {
        if let (Form::Char, Place::Memory(address)) = (self.types.form(element), &term.place) {
            if len == 0 || len > MAX_WORD_ARRAY_LEN || !len.is_multiple_of(WORD.into()) {
                let limit = if len == 0 { MAX_STRING_LEN } else { len.min(MAX_FILE_NAME_LEN) };
                return self.string(address.clone(), limit);
            }
            let offsets = (0..len.into()).step_by(WORD.into());
            let words = offsets.map(|offset| self.read(Read::Word(address.clone().plus(offset).load(WORD))));
            let words = words.collect();
            let to_string: fn(&[Value]) -> Value = match self.types.model.byte_order {
                ByteOrder::Little => |words| string_of_words(words, u64::to_le_bytes),
                ByteOrder::Big => |words| string_of_words(words, u64::to_be_bytes),
            };
            return (Type::String, Node::Derived(to_string, words));
        }
        let mut kind = Type::Raw;
        let mut items = Vec::new();
        for index in 0..len.min(MAX_ELEMENTS) {
            let Some(item) = self.types.element(term.clone(), index.into()).ok().filter(|_| *budget > 0) else { break };
            let (item_kind, item) = self.plain(&item, budget);
            // A later element may be cut short where the first is not.
            if items.is_empty() {
                kind = item_kind;
            }
            items.push(item);
        }
        (Type::Array(kind.into()), Node::List { is_cut: items.len() < len as usize, items })
    }
}

fn string_limit(name: &str) -> u32 {
    if name.ends_with("name") || name.contains("path") || name == "linux_binprm" {
        MAX_FILE_NAME_LEN
    } else {
        MAX_STRING_LEN
    }
}

/// Describes a structure by these members.
pub(crate) fn record(parts: Vec<(String, Described)>, is_cut: bool) -> Described {
    let (members, items) = parts.into_iter().map(|(name, (kind, node))| ((name, kind), node)).unzip();
    (Type::Record(members), Node::List { items, is_cut })
}
