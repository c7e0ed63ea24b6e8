//! Arguments, results and what they point to.
//!
//! Arguments and results are recorded as raw 64-bit words, and what is read from memory as a [`Value`]. A [`Type`] says how to
//! show either. [`Symbols::values`] gives all that a call has, and an [`Occurrence`] all that an event has.

mod data;
mod event;
mod show;
mod syscall;

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

pub use self::data::{Column, NamedValue, ReadAt, Value};
pub use self::event::{Occurrence, Schema, SchemaId};
pub(crate) use self::show::join;
pub use self::syscall::Syscall;
use crate::arch::x86_64;
use crate::trace::MAX_ARGUMENTS;
use crate::{Symbol, SymbolId, Symbols};

/// The largest error number that Linux encodes in a result.
pub(crate) const MAX_ERRNO: i64 = 4095;
const WORD_BYTES: u16 = 8;
/// This stands for a value, or a word of one, that could not be read.
const UNREADABLE: &str = "?";
const FIRST_INTERNAL_ERROR: u16 = 512;
/// Larger unsigned values are usually addresses or masks, so they are shown in hexadecimal.
const MAX_DECIMAL: u64 = (1 << 44) - 1;
/// The names of the error numbers, starting at 1. A dash stands for an unused number.
const ERRORS: &str = "EPERM ENOENT ESRCH EINTR EIO ENXIO E2BIG ENOEXEC EBADF ECHILD EAGAIN ENOMEM EACCES EFAULT ENOTBLK \
    EBUSY EEXIST EXDEV ENODEV ENOTDIR EISDIR EINVAL ENFILE EMFILE ENOTTY ETXTBSY EFBIG ENOSPC ESPIPE EROFS EMLINK EPIPE \
    EDOM ERANGE EDEADLK ENAMETOOLONG ENOLCK ENOSYS ENOTEMPTY ELOOP - ENOMSG EIDRM ECHRNG EL2NSYNC EL3HLT EL3RST ELNRNG \
    EUNATCH ENOCSI EL2HLT EBADE EBADR EXFULL ENOANO EBADRQC EBADSLT - EBFONT ENOSTR ENODATA ETIME ENOSR ENONET ENOPKG \
    EREMOTE ENOLINK EADV ESRMNT ECOMM EPROTO EMULTIHOP EDOTDOT EBADMSG EOVERFLOW ENOTUNIQ EBADFD EREMCHG ELIBACC ELIBBAD \
    ELIBSCN ELIBMAX ELIBEXEC EILSEQ ERESTART ESTRPIPE EUSERS ENOTSOCK EDESTADDRREQ EMSGSIZE EPROTOTYPE ENOPROTOOPT \
    EPROTONOSUPPORT ESOCKTNOSUPPORT EOPNOTSUPP EPFNOSUPPORT EAFNOSUPPORT EADDRINUSE EADDRNOTAVAIL ENETDOWN ENETUNREACH \
    ENETRESET ECONNABORTED ECONNRESET ENOBUFS EISCONN ENOTCONN ESHUTDOWN ETOOMANYREFS ETIMEDOUT ECONNREFUSED EHOSTDOWN \
    EHOSTUNREACH EALREADY EINPROGRESS ESTALE EUCLEAN ENOTNAM ENAVAIL EISNAM EREMOTEIO EDQUOT ENOMEDIUM EMEDIUMTYPE \
    ECANCELED ENOKEY EKEYEXPIRED EKEYREVOKED EKEYREJECTED EOWNERDEAD ENOTRECOVERABLE ERFKILL EHWPOISON";
/// The names of the errors that never reach user space, starting at [`FIRST_INTERNAL_ERROR`].
const INTERNAL_ERRORS: &str = "ERESTARTSYS ERESTARTNOINTR ERESTARTNOHAND ENOIOCTLCMD ERESTART_RESTARTBLOCK EPROBE_DEFER \
    EOPENSTALE ENOPARAM - EBADHANDLE ENOTSYNC EBADCOOKIE ENOTSUPP ETOOSMALL ESERVERFAULT EBADTYPE EJUKEBOX EIOCBQUEUED \
    ERECALLCONFLICT ENOGRACE";

/// The type of an argument or a result. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Type {
    /// No value.
    Void,
    /// A value of unknown type, which is shown in hexadecimal.
    Raw,
    /// A C `bool`.
    Bool,
    /// An address, or an error code in place of one.
    Pointer,
    /// A signed integer of this size.
    Signed(u8),
    /// An unsigned integer of this size.
    Unsigned(u8),
    /// An enumeration of this size, with the value and name of each constant.
    Enum(u8, Vec<(i64, String)>),
    /// A structure, a union or a wide integer of this size, which is passed by value. It is shown as its words.
    Struct(u16),
    /// An argument that could not be read. It is shown as `?`.
    Unreadable,
    /// An unsigned integer of this size that is shown in hexadecimal.
    Hex(u8),
    /// A set of flags of this size. They are named in this order.
    Flags(u8, Vec<Flag>),
    /// A file's type and permissions.
    Mode,
    /// The kernel's `dev_t`.
    DeviceNumber,
    /// A C string, or the contents of a buffer.
    String,
    /// The path of a file.
    Path,
    /// The bytes of a `struct sockaddr`.
    SocketAddress,
    /// An address in the kernel's text, which is recorded as its symbol if it has one.
    Function,
    /// An array with elements of this type.
    Array(Box<Type>),
    /// Some or all of the members of a structure, with the name and the type of each.
    Record(Vec<(String, Type)>),
}

/// A name for some bits of a [`Type::Flags`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Flag {
    /// The bits that the name is about.
    pub mask: u64,
    /// What they have to be.
    pub value: u64,
    /// The name.
    pub name: String,
}

impl Flag {
    /// Makes a flag.
    pub fn new(mask: u64, value: u64, name: impl Into<String>) -> Self {
        Self { mask, value, name: name.into() }
    }
}

/// A function's prototype.
///
/// A call's arguments start with one word for each parameter. The further words of each [`Type::Struct`] follow, in order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    /// The name and type of each parameter.
    pub parameters: Vec<(String, Type)>,
    /// The type of the result.
    pub result: Type,
}

/// Sign-extends the low `bytes` of `word`.
fn signed(word: u64, bytes: u8) -> i64 {
    let unused = unused_bits(bytes);
    (word << unused).cast_signed() >> unused
}

/// Zero-extends the low `bytes` of `word`.
fn unsigned(word: u64, bytes: u8) -> u64 {
    word & (u64::MAX >> unused_bits(bytes))
}

fn unused_bits(bytes: u8) -> u32 {
    64 - 8 * u32::from(bytes.clamp(1, 8))
}

/// Returns the name of a Linux error number, such as `-ENOENT` for 2, or `None` if the number is not an error.
pub fn error_name(number: u16) -> Option<String> {
    let (names, first) =
        if number < FIRST_INTERNAL_ERROR { (ERRORS, 1) } else { (INTERNAL_ERRORS, FIRST_INTERNAL_ERROR) };
    let name = names.split(' ').nth(number.checked_sub(first)?.into())?;
    (name != "-").then(|| format!("-{name}"))
}

/// Parses an error as users write it: `ENOENT`, `-enoent`, `2` or `-2`.
pub fn error_number(text: &str) -> Option<u16> {
    let text = text.trim().trim_start_matches('-').trim_start().to_ascii_uppercase();
    let name = match text.as_str() {
        "EWOULDBLOCK" => "EAGAIN",
        "EDEADLOCK" => "EDEADLK",
        "ENOTSUP" => "EOPNOTSUPP",
        name => name,
    };
    let position = |names: &str, first: u16| {
        (first..).zip(names.split(' ')).find(|&(_, known)| known == name).map(|found| found.0)
    };
    let number =
        name.parse().ok().or_else(|| position(ERRORS, 1)).or_else(|| position(INTERNAL_ERRORS, FIRST_INTERNAL_ERROR));
    number.filter(|&number| error_name(number).is_some())
}

impl Type {
    /// Returns the error number, if `word` is an error code or an error pointer as a result of this type.
    pub fn error(&self, word: u64) -> Option<u16> {
        let value = match *self {
            Self::Signed(bytes @ 4..) | Self::Unsigned(bytes @ 8) => signed(word, bytes),
            Self::Pointer => word.cast_signed(),
            _ if self.is_behind_pointer() => word.cast_signed(),
            _ => return None,
        };
        if !(-MAX_ERRNO..0).contains(&value) {
            return None;
        }
        let number = value.unsigned_abs() as u16;
        error_name(number).is_some().then_some(number)
    }

    /// Interprets `word` as a number of this type.
    pub fn number(&self, word: u64) -> i64 {
        match *self {
            Self::Signed(bytes) | Self::Enum(bytes, _) => signed(word, bytes),
            Self::Unsigned(bytes) | Self::Hex(bytes) | Self::Flags(bytes, _) => unsigned(word, bytes).cast_signed(),
            Self::Mode => (word as u16).into(),
            Self::DeviceNumber => (word as u32).into(),
            Self::Struct(bytes @ ..WORD_BYTES) => unsigned(word, bytes as u8).cast_signed(),
            Self::Bool => (word as u8).into(),
            _ => word.cast_signed(),
        }
    }

    /// Returns whether a value of this type is what a pointer leads to. A word of the type is then that pointer.
    pub(crate) fn is_behind_pointer(&self) -> bool {
        matches!(
            self,
            Self::String | Self::Path | Self::SocketAddress | Self::Function | Self::Array(_) | Self::Record(_)
        )
    }

    /// Formats `word` as a value of this type. A small negative integer is shown as an error only if it is a result.
    pub fn show(&self, word: u64, is_result: bool) -> String {
        let is_pointer = *self == Self::Pointer || self.is_behind_pointer();
        if (is_result || is_pointer)
            && let Some(name) = self.error(word).and_then(error_name)
        {
            return name;
        }
        match self {
            Self::Bool => (word as u8 != 0).to_string(),
            _ if is_pointer && word == 0 => "NULL".into(),
            Self::Hex(_) if self.number(word) == 0 => "0".into(),
            Self::Hex(bytes) => format!("{:#x}", unsigned(word, *bytes)),
            Self::Flags(bytes, flags) => show::flags(unsigned(word, *bytes), flags),
            Self::Mode => show::mode(self.number(word).cast_unsigned()),
            Self::DeviceNumber => show::device_number(self.number(word).cast_unsigned()),
            Self::Signed(bytes) => signed(word, *bytes).to_string(),
            Self::Unsigned(bytes) if unsigned(word, *bytes) <= MAX_DECIMAL => unsigned(word, *bytes).to_string(),
            Self::Enum(bytes, constants) => {
                let wanted = unsigned(word, *bytes);
                match constants.iter().find(|(value, _)| unsigned(value.cast_unsigned(), *bytes) == wanted) {
                    Some((_, name)) => name.clone(),
                    None => signed(word, *bytes).to_string(),
                }
            }
            Self::Struct(_) | Self::Unreadable => self.show_words(&[word]),
            _ => format!("{word:#x}"),
        }
    }

    /// Returns how many words a value of this type has.
    fn word_count(&self) -> usize {
        match self {
            Self::Struct(bytes) => bytes.div_ceil(WORD_BYTES).into(),
            Self::Unreadable => 0,
            _ => 1,
        }
    }

    /// Formats an argument of which these `words` were recorded.
    fn show_words(&self, words: &[u64]) -> String {
        let Self::Struct(bytes) = *self else {
            let word = words.first().filter(|_| *self != Self::Unreadable);
            return word.map_or(UNREADABLE.into(), |&word| self.show(word, false));
        };
        let show = |index: usize| match words.get(index) {
            Some(&word) => format!("{:#x}", unsigned(word, (bytes - index as u16 * WORD_BYTES).min(WORD_BYTES) as u8)),
            None => UNREADABLE.into(),
        };
        let shown: Vec<String> = (0..self.word_count()).map(show).collect();
        if let [word] = &shown[..] { word.clone() } else { format!("{{{}}}", shown.join(", ")) }
    }
}

/// One argument of a call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Argument<'a> {
    /// The parameter's name.
    pub name: Cow<'a, str>,
    /// The parameter's type.
    pub kind: &'a Type,
    /// The words of the value. There is none if it could not be read, and only a [`Type::Struct`] can have several.
    pub words: Vec<u64>,
}

impl Signature {
    /// Divides a call's `words` among the parameters.
    fn arguments<'a>(&'a self, words: &'a [u64]) -> impl Iterator<Item = (&'a str, &'a Type, Vec<u64>)> {
        let mut further_words = words.iter().skip(self.parameters.len());
        self.parameters.iter().enumerate().map(move |(index, (name, kind))| {
            let all_words = words.get(index).into_iter().chain(&mut further_words);
            (name.as_str(), kind, all_words.take(kind.word_count()).copied().collect())
        })
    }
}

impl Symbol {
    /// Iterates over the name and type of each parameter.
    ///
    /// A function with no signature gets the argument registers of x86-64, since a symbol does not know its
    /// architecture. [`Symbols::parameters`] is right for any trace.
    pub fn parameters(&self) -> impl Iterator<Item = (&str, &Type)> {
        let registers: &[&str] = if self.signature.is_none() { &x86_64::ARGUMENT_REGISTERS } else { &[] };
        self.declared_parameters().chain(registers.iter().map(|&name| (name, &Type::Raw)))
    }

    fn declared_parameters(&self) -> impl Iterator<Item = (&str, &Type)> {
        self.signature.iter().flat_map(|signature| &signature.parameters).map(|(name, kind)| (name.as_str(), kind))
    }

    /// Returns the type of the function's result.
    pub fn result(&self) -> &Type {
        self.signature.as_ref().map_or(&Type::Raw, |signature| &signature.result)
    }

    /// Returns the error number, if the result `word` means that the function failed.
    pub fn error(&self, word: u64) -> Option<u16> {
        self.result().error(word)
    }

    /// Formats the arguments `words`, with the names that [`Self::parameters`] gives them.
    pub fn show_arguments<'a>(&'a self, words: &'a [u64]) -> impl Iterator<Item = (&'a str, String)> {
        let declared = self.signature.iter().flat_map(|signature| signature.arguments(words));
        let raw = self.parameters().zip(words).filter(|_| self.signature.is_none());
        let declared = declared.map(|(name, kind, words)| (name, kind.show_words(&words)));
        declared.chain(raw.map(|((name, kind), &word)| (name, kind.show(word, false))))
    }

    /// Formats the result `word`, or returns `None` for a void function.
    pub fn show_result(&self, word: u64) -> Option<String> {
        match self.result() {
            Type::Void => None,
            kind => Some(kind.show(word, true)),
        }
    }
}

impl Symbols {
    /// Iterates over the name and type of each parameter of `function`. Zip this with a call's arguments.
    ///
    /// A function with no signature has as many raw parameters as a trace can hold. They are named after the registers
    /// of the trace's architecture, or else `arg1`, `arg2` and so on.
    pub fn parameters(&self, function: SymbolId) -> impl Iterator<Item = (Cow<'_, str>, &Type)> {
        let symbol = &self[function];
        let raw_count = if symbol.signature.is_none() { MAX_ARGUMENTS } else { 0 };
        let raw = (0..raw_count).map(|index| (self.architecture().argument_name(index), &Type::Raw));
        symbol.declared_parameters().map(|(name, kind)| (name.into(), kind)).chain(raw)
    }

    /// Divides the arguments `words` of a call to `function` among the parameters that [`Self::parameters`] gives.
    pub fn arguments<'a>(&'a self, function: SymbolId, words: &'a [u64]) -> impl Iterator<Item = Argument<'a>> {
        let signature = self[function].signature.as_ref();
        let declared = signature.into_iter().flat_map(|signature| signature.arguments(words));
        let raw = words.iter().zip(self.parameters(function)).filter(move |_| signature.is_none());
        let declared = declared.map(|(name, kind, words)| Argument { name: name.into(), kind, words });
        declared.chain(raw.map(|(&word, (name, kind))| Argument { name, kind, words: vec![word] }))
    }

    /// Formats the arguments `words` of a call to `function`, with the names that [`Self::parameters`] gives them.
    pub fn show_arguments<'a>(
        &'a self,
        function: SymbolId,
        words: &'a [u64],
    ) -> impl Iterator<Item = (Cow<'a, str>, String)> {
        self.arguments(function, words).map(|Argument { name, kind, words }| (name, kind.show_words(&words)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn error_numbers_match_linux() {
        let known = [(1, "EPERM"), (22, "EINVAL"), (42, "ENOMSG"), (95, "EOPNOTSUPP"), (133, "EHWPOISON")];
        for (number, name) in known.into_iter().chain([(517, "EPROBE_DEFER"), (524, "ENOTSUPP"), (531, "ENOGRACE")]) {
            assert_eq!(error_name(number), Some(format!("-{name}")));
        }
        assert_eq!([0, 41, 134, 532].map(error_name), [None, None, None, None]);
    }

    #[test]
    fn errors_take_the_usual_spellings() {
        for text in ["EAGAIN", "-EAGAIN", " eagain\r", "11", "-11", "EWOULDBLOCK"] {
            assert_eq!(error_number(text), Some(11), "{text:?}");
        }
        assert_eq!(error_number("EPROBE_DEFER"), Some(517));
        assert_eq!(["", "-", "0", "41", "EAGAIM", "70000"].map(error_number), [None; 6]);
    }

    #[test]
    fn structures_get_their_further_words_and_what_is_missing_is_marked() {
        let kinds =
            [Type::Struct(12), Type::Struct(0), Type::Unreadable, Type::Signed(4), Type::Struct(24), Type::Struct(4)];
        let parameters = kinds.into_iter().map(|kind| (String::new(), kind)).collect();
        let symbol =
            Symbol { signature: Some(Signature { parameters, result: Type::Struct(16) }), ..Symbol::default() };
        let shown = |words: &[u64]| Vec::from_iter(symbol.show_arguments(words).map(|(_, value)| value)).join(" ");
        let words = [1, 0, 0, 7, 3, 0xdead_0000_0006, 0xdead_0000_0002, 4, 5];
        assert_eq!(shown(&words), "{0x1, 0x2} {} ? 7 {0x3, 0x4, 0x5} 0x6");
        assert_eq!(shown(&words[..3]), "{0x1, ?} {} ? ? {?, ?, ?} ?");
        assert_eq!(symbol.show_result(9).unwrap(), "{0x9, ?}");
    }

    #[test]
    fn a_word_is_shown_by_its_type() {
        let colour = Type::Enum(4, vec![(-1, "NONE".into()), (2, "RED".into())]);
        for (kind, word, argument, result) in [
            (Type::Signed(4), 0x1234_ffff_fffe, "-2", "-ENOENT"),
            (Type::Signed(8), 0xffff_fffe, "4294967294", "4294967294"),
            (Type::Signed(1), 0xfe, "-2", "-2"),
            (Type::Unsigned(4), u64::MAX, "4294967295", "4294967295"),
            (Type::Unsigned(8), u64::MAX - 11, "0xfffffffffffffff4", "-ENOMEM"),
            (Type::Pointer, u64::MAX - 21, "-EINVAL", "-EINVAL"),
            (Type::Pointer, 0, "NULL", "NULL"),
            (Type::Bool, 0x100, "false", "false"),
            (colour.clone(), 0xffff_ffff, "NONE", "NONE"),
            (colour, 7, "7", "7"),
            (Type::Raw, u64::MAX, "0xffffffffffffffff", "0xffffffffffffffff"),
        ] {
            assert_eq!([false, true].map(|is_result| kind.show(word, is_result)), [argument, result], "{kind:?}");
        }
    }
}
