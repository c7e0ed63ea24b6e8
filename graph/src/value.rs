//! Arguments and results: registers, and the types that give them a meaning.

use serde::{Deserialize, Serialize};

use crate::Symbol;

/// Linux's `MAX_ERRNO`.
const LARGEST_ERROR: i64 = 4095;
const REGISTERS: [&str; 6] = ["rdi", "rsi", "rdx", "rcx", "r8", "r9"];
/// From 1 on. A dash is a number that is not in use.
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
/// Those that never reach user space, from 512 on.
const INTERNAL_ERRORS: &str = "ERESTARTSYS ERESTARTNOINTR ERESTARTNOHAND ENOIOCTLCMD ERESTART_RESTARTBLOCK EPROBE_DEFER \
    EOPENSTALE ENOPARAM - EBADHANDLE ENOTSYNC EBADCOOKIE ENOTSUPP ETOOSMALL ESERVERFAULT EBADTYPE EJUKEBOX EIOCBQUEUED \
    ERECALLCONFLICT ENOGRACE";

/// What a register holds. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Type {
    /// Nothing.
    Void,
    /// Something that is shown as it is.
    Raw,
    /// A truth value.
    Bool,
    /// An address, or an error code in place of one.
    Pointer,
    /// A signed integer.
    Signed(u8),
    /// An unsigned one.
    Unsigned(u8),
    /// An enumeration, with its values.
    Enum(u8, Vec<(i64, String)>),
}

/// A function's prototype, as far as registers hold it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    /// Names and types.
    pub parameters: Vec<(String, Type)>,
    /// What it returns.
    pub result: Type,
}

fn signed(word: u64, bytes: u8) -> i64 {
    let spare = 64 - 8 * u32::from(bytes.clamp(1, 8));
    (word << spare).cast_signed() >> spare
}

fn unsigned(word: u64, bytes: u8) -> u64 {
    word & u64::MAX >> (64 - 8 * u32::from(bytes.clamp(1, 8)))
}

/// `-ENOENT` for 2; `None` for a number that is no error of Linux's.
pub fn error_name(number: u16) -> Option<String> {
    let (names, first) = if number < 512 { (ERRORS, 1) } else { (INTERNAL_ERRORS, 512) };
    names.split(' ').nth(number.checked_sub(first)?.into()).filter(|&name| name != "-").map(|name| format!("-{name}"))
}

impl Type {
    /// The number of the error, if `word` is one as a result of this type.
    pub fn error(&self, word: u64) -> Option<u16> {
        let value = match *self {
            Self::Signed(bytes @ 4..) | Self::Unsigned(bytes @ 8) => signed(word, bytes),
            Self::Pointer => word.cast_signed(),
            _ => return None,
        };
        let number = (-LARGEST_ERROR..0).contains(&value).then(|| value.unsigned_abs() as u16)?;
        error_name(number).map(|_| number)
    }

    /// `word` as a number of this type.
    pub fn number(&self, word: u64) -> i64 {
        match *self {
            Self::Signed(bytes) | Self::Enum(bytes, _) => signed(word, bytes),
            Self::Unsigned(bytes) => unsigned(word, bytes).cast_signed(),
            Self::Bool => (word as u8).into(),
            _ => word.cast_signed(),
        }
    }

    /// `word` as text. A small negative integer is an error only as a result.
    pub fn show(&self, word: u64, is_result: bool) -> String {
        if let Some(name) = self.error(word).filter(|_| is_result || *self == Self::Pointer).and_then(error_name) {
            return name;
        }
        match self {
            Self::Bool => (word as u8 != 0).to_string(),
            Self::Pointer if word == 0 => "NULL".into(),
            Self::Signed(bytes) => signed(word, *bytes).to_string(),
            // The largest are addresses or masks, as a rule.
            Self::Unsigned(bytes) if unsigned(word, *bytes) >> 44 == 0 => unsigned(word, *bytes).to_string(),
            Self::Enum(bytes, names) => {
                let named = names.iter().find(|it| unsigned(it.0.cast_unsigned(), *bytes) == unsigned(word, *bytes));
                named.map_or_else(|| signed(word, *bytes).to_string(), |(_, name)| name.clone())
            }
            _ => format!("{word:#x}"),
        }
    }
}

impl Symbol {
    /// The name and type of each argument. With no signature they are the registers.
    pub fn parameters(&self) -> impl Iterator<Item = (&str, &Type)> {
        let typed = self.signature.iter().flat_map(|it| &it.parameters).map(|(name, kind)| (name.as_str(), kind));
        typed.chain(REGISTERS.iter().filter(|_| self.signature.is_none()).map(|&name| (name, &Type::Raw)))
    }

    /// The type of its result.
    pub fn result(&self) -> &Type {
        self.signature.as_ref().map_or(&Type::Raw, |signature| &signature.result)
    }

    /// The number of the error, if it failed with this result.
    pub fn error(&self, word: u64) -> Option<u16> {
        self.result().error(word)
    }

    /// Its arguments' names and values.
    pub fn show_arguments<'a>(&'a self, words: &'a [u64]) -> impl Iterator<Item = (&'a str, String)> {
        self.parameters().zip(words).map(|((name, kind), &word)| (name, kind.show(word, false)))
    }

    /// Its result, if it has one.
    pub fn show_result(&self, word: u64) -> Option<String> {
        Some(self.result()).filter(|&kind| *kind != Type::Void).map(|kind| kind.show(word, true))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn error_numbers_are_linuxs() {
        let known = [(1, "EPERM"), (22, "EINVAL"), (42, "ENOMSG"), (95, "EOPNOTSUPP"), (133, "EHWPOISON")];
        for (number, name) in known.into_iter().chain([(517, "EPROBE_DEFER"), (524, "ENOTSUPP"), (531, "ENOGRACE")]) {
            assert_eq!(error_name(number), Some(format!("-{name}")));
        }
        assert_eq!([0, 41, 134, 532].map(error_name), [None, None, None, None]);
    }

    #[test]
    fn a_register_is_read_by_its_type() {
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
