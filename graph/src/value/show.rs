//! Shows values to people, in the notation of C and strace, and hands them to programs as [`Field`]s.

use std::fmt::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr};

use super::{Flag, NamedValue, Type, UNREADABLE, Value};
use crate::Field;

const FILE_TYPE_BITS: u64 = 0o170_000;
const FILE_TYPES: [(u64, &str); 7] = [
    (0o140_000, "S_IFSOCK"),
    (0o120_000, "S_IFLNK"),
    (0o100_000, "S_IFREG"),
    (0o060_000, "S_IFBLK"),
    (0o040_000, "S_IFDIR"),
    (0o020_000, "S_IFCHR"),
    (0o010_000, "S_IFIFO"),
];
/// Inside the kernel, a `dev_t` has the minor number in this many bits.
const MINOR_BITS: u32 = 20;
const AF_UNIX: u16 = 1;
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;
const AF_NETLINK: u16 = 16;
/// A value of one of these names is shown as an error if it looks like one.
const RESULT_NAMES: [&str; 4] = ["ret", "retval", "err", "error"];

/// Joins the names of the flags in `word`, and of any bits that are left.
pub(super) fn flags(word: u64, flags: &[Flag]) -> String {
    let mut names = Vec::new();
    let mut named_bits = 0;
    for flag in flags {
        if word & flag.mask == flag.value && named_bits & flag.mask == 0 {
            names.push(flag.name.clone());
            named_bits |= flag.mask;
        }
    }
    match word & !named_bits {
        0 if names.is_empty() => names.push("0".into()),
        0 => {}
        rest => names.push(format!("{rest:#x}")),
    }
    names.join("|")
}

/// Shows a file's type by name, and its permissions in octal.
pub(super) fn mode(word: u64) -> String {
    match FILE_TYPES.iter().find(|&&(bits, _)| word & FILE_TYPE_BITS == bits) {
        Some((bits, name)) => format!("{name}|0{:02o}", word - bits),
        None => format!("0{word:02o}"),
    }
}

pub(super) fn device_number(word: u64) -> String {
    format!("{}:{}", word >> MINOR_BITS, word & ((1 << MINOR_BITS) - 1))
}

/// Writes `bytes` as a C string. What is not printable text is escaped in octal.
fn write_string(out: &mut impl Write, bytes: &[u8]) -> fmt::Result {
    out.write_char('"')?;
    let mut end = 0;
    let escape = |out: &mut dyn Write, byte: u8, end: usize| match bytes.get(end) {
        Some(b'0'..=b'7') => write!(out, "\\{byte:03o}"),
        _ => write!(out, "\\{byte:o}"),
    };
    for chunk in bytes.utf8_chunks() {
        for letter in chunk.valid().chars() {
            let start = end;
            end += letter.len_utf8();
            match letter {
                '"' | '\\' | '\t' | '\n' | '\r' => write!(out, "{}", letter.escape_default())?,
                '\x0b' => out.write_str("\\v")?,
                '\x0c' => out.write_str("\\f")?,
                _ if letter.is_control() => (start..end).try_for_each(|index| escape(out, bytes[index], index + 1))?,
                _ => out.write_char(letter)?,
            }
        }
        for &byte in chunk.invalid() {
            end += 1;
            escape(out, byte, end)?;
        }
    }
    out.write_char('"')
}

/// A `struct sockaddr` of one of the families that are decoded.
enum SocketAddress<'a> {
    /// A name that starts with a NUL is in the abstract namespace.
    Unix(&'a [u8]),
    Inet(Ipv4Addr, u16),
    Inet6 {
        address: Ipv6Addr,
        port: u16,
        flow: u32,
        scope: u32,
    },
    Netlink {
        pid: u32,
        groups: u32,
    },
    Other(u16),
}

impl<'a> SocketAddress<'a> {
    /// Its numbers are little-endian, except for those that are in network order.
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        fn at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
            bytes.get(offset..)?.first_chunk().copied()
        }
        let family = u16::from_le_bytes(at(bytes, 0)?);
        let decode = || {
            let port = at(bytes, 2).map(u16::from_be_bytes);
            Some(match (family, &bytes[2..]) {
                (AF_UNIX, name @ [0, ..]) => Self::Unix(name),
                (AF_UNIX, path @ [_, ..]) => Self::Unix(path.split(|&byte| byte == 0).next()?),
                (AF_INET, _) => Self::Inet(at::<4>(bytes, 4)?.into(), port?),
                (AF_INET6, _) => Self::Inet6 {
                    address: at::<16>(bytes, 8)?.into(),
                    port: port?,
                    flow: u32::from_be_bytes(at(bytes, 4)?),
                    scope: at(bytes, 24).map_or(0, u32::from_le_bytes),
                },
                (AF_NETLINK, _) => {
                    Self::Netlink { pid: u32::from_le_bytes(at(bytes, 4)?), groups: u32::from_le_bytes(at(bytes, 8)?) }
                }
                _ => return None,
            })
        };
        Some(decode().unwrap_or(Self::Other(family)))
    }

    /// The address as it is usually written.
    fn short(&self) -> String {
        match *self {
            Self::Unix([0, name @ ..]) => format!("@{}", String::from_utf8_lossy(name).trim_end_matches('\0')),
            Self::Unix(path) => String::from_utf8_lossy(path).into(),
            Self::Inet(address, port) => format!("{address}:{port}"),
            Self::Inet6 { address, port, .. } => format!("[{address}]:{port}"),
            Self::Netlink { pid, .. } => format!("netlink:{pid}"),
            Self::Other(family) => format!("family {family}"),
        }
    }

    /// Writes the structure as strace does.
    fn write_in_full(&self, out: &mut impl Write) -> fmt::Result {
        out.write_str("{sa_family=")?;
        match *self {
            Self::Unix([0, name @ ..]) => {
                out.write_str("AF_UNIX, sun_path=@").and_then(|()| write_string(out, name))?
            }
            Self::Unix(path) => out.write_str("AF_UNIX, sun_path=").and_then(|()| write_string(out, path))?,
            Self::Inet(address, port) => {
                write!(out, "AF_INET, sin_port=htons({port}), sin_addr=inet_addr(\"{address}\")")?;
            }
            Self::Inet6 { address, port, flow, scope } => write!(
                out,
                "AF_INET6, sin6_port=htons({port}), sin6_flowinfo=htonl({flow}), \
                 inet_pton(AF_INET6, \"{address}\", &sin6_addr), sin6_scope_id={scope}"
            )?,
            Self::Netlink { pid, groups: 0 } => write!(out, "AF_NETLINK, nl_pid={pid}, nl_groups=00000000")?,
            Self::Netlink { pid, groups } => write!(out, "AF_NETLINK, nl_pid={pid}, nl_groups={groups:#08x}")?,
            Self::Other(0) => out.write_str("AF_UNSPEC")?,
            Self::Other(AF_UNIX) => out.write_str("AF_UNIX")?,
            Self::Other(family) => write!(out, "{family}")?,
        }
        out.write_char('}')
    }
}

/// Whose conventions a value is shown with.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Notation {
    Short,
    Strace,
}

impl Type {
    /// The type of the item at `index` in a list of this type, and its name if it has one.
    fn item(&self, index: usize) -> (Option<&str>, &Self) {
        match self {
            Self::Array(element) => (None, element),
            Self::Record(members) if let Some((name, kind)) = members.get(index) => (Some(name), kind),
            _ => (None, &Self::Raw),
        }
    }

    pub(super) fn write(&self, value: &Value, notation: Notation, out: &mut impl Write) -> fmt::Result {
        match (self, value) {
            (_, Value::Unknown) => out.write_str(UNREADABLE),
            (_, Value::Unreadable(address)) => write!(out, "{address:#x} <unreadable>"),
            (_, Value::Number(word)) => out.write_str(&self.show(*word, false)),
            (Self::SocketAddress, Value::Bytes { bytes, .. }) => match SocketAddress::parse(bytes) {
                Some(address) if notation == Notation::Strace => address.write_in_full(out),
                Some(address) => out.write_str(&address.short()),
                None => write_string(out, bytes),
            },
            (Self::Function, Value::Bytes { bytes, .. }) => out.write_str(&String::from_utf8_lossy(bytes)),
            // A path loses its start, and anything else its end.
            (Self::Path, Value::Bytes { bytes, is_cut: true }) => {
                out.write_str("...").and_then(|()| write_string(out, bytes))
            }
            (_, Value::Bytes { bytes, is_cut }) => {
                write_string(out, bytes)?;
                out.write_str(if *is_cut { "..." } else { "" })
            }
            (Self::Struct(_), Value::List { items, .. }) => {
                out.write_str(&self.show_words(&Vec::from_iter(items.iter().filter_map(Value::number))))
            }
            (_, Value::List { items, is_cut }) => {
                let is_array = matches!(self, Self::Array(_));
                out.write_char(if is_array { '[' } else { '{' })?;
                for (index, item) in items.iter().enumerate() {
                    let (name, kind) = self.item(index);
                    out.write_str(if index > 0 { ", " } else { "" })?;
                    name.map_or(Ok(()), |name| write!(out, "{name}="))?;
                    kind.write(item, notation, out)?;
                }
                out.write_str(if *is_cut { ", ..." } else { "" })?;
                out.write_char(if is_array { ']' } else { '}' })
            }
        }
    }

    /// Formats `value` as a value of this type.
    pub fn show_value(&self, value: &Value) -> String {
        fmt::from_fn(|f| self.write(value, Notation::Short, f)).to_string()
    }

    /// Returns `value` as programs get it.
    pub fn field(&self, value: &Value) -> Field {
        match (self, value) {
            (_, Value::Unknown | Value::Unreadable(_)) | (Self::Void | Self::Unreadable, _) => Field::Null,
            (_, Value::Number(_)) if self.is_behind_pointer() && *self != Self::Function => Field::Null,
            (Self::Bool, &Value::Number(word)) => Field::Bool(self.number(word) != 0),
            (Self::Signed(_) | Self::Enum(..), &Value::Number(word)) => Field::Number(self.number(word)),
            (_, &Value::Number(word)) => Field::unsigned(self.number(word).cast_unsigned()),
            (Self::SocketAddress, Value::Bytes { bytes, .. }) => {
                SocketAddress::parse(bytes).map_or(Field::Null, |address| Field::Text(address.short()))
            }
            (_, Value::Bytes { bytes, .. }) => Field::Text(String::from_utf8_lossy(bytes).into()),
            (Self::Record(members), Value::List { items, .. }) => Field::Record(
                members.iter().zip(items).map(|((name, kind), item)| (name.clone(), kind.field(item))).collect(),
            ),
            (_, Value::List { items, .. }) => {
                Field::List(items.iter().map(|item| self.item(0).1.field(item)).collect())
            }
        }
    }
}

impl NamedValue<'_> {
    /// Returns the value as programs get it.
    pub fn field(&self) -> Field {
        self.kind.field(&self.value)
    }
}

impl fmt::Display for NamedValue<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self.value {
            Value::Number(word) if RESULT_NAMES.contains(&&*self.name) => f.write_str(&self.kind.show(word, true)),
            _ => self.kind.write(&self.value, Notation::Short, f),
        }
    }
}

/// Joins `name=value` for each of `values`.
pub(crate) fn join<'a>(values: impl IntoIterator<Item = &'a NamedValue<'a>>, separator: &str) -> String {
    Vec::from_iter(values.into_iter().map(|value| format!("{}={value}", value.name))).join(separator)
}
