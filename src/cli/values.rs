//! Parsers for the values of options.

use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::builder::{OsStringValueParser, PossibleValuesParser, TypedValueParser};
use guestgraph::bts::Source;
use guestgraph::graph::Nanos;
use guestgraph::graph::pattern::{split_list, split_patterns};
use guestgraph::graph::value::error_number;
use guestgraph::{Copied, Disk, Share};

const MAX_SIZE: u64 = 1 << 40;
/// Linux has no more pids than this.
const MAX_RANGE_LEN: u32 = 1 << 22;
const SECOND: f64 = 1.0;
const MICROSECOND: f64 = 1e-6;

/// Splits `text` into the unsigned number that it starts with and the unit after that.
fn split_number(text: &str) -> Option<(f64, &str)> {
    let text = text.trim();
    let unit_start = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(unit_start);
    Some((number.parse().ok()?, unit.trim_start()))
}

/// Parses `512M`, `512MiB` or `1.5g` into bytes. A bare number is in MiB.
pub fn size(text: &str) -> Result<u64, &'static str> {
    const HINT: &str = "expected a size such as 512M or 2G";
    let (number, unit) = split_number(text).ok_or(HINT)?;
    let shift = match unit.to_ascii_lowercase().as_str() {
        "k" | "kb" | "kib" => 10,
        "" | "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        _ => return Err(HINT),
    };
    let bytes = number * f64::from(1 << shift);
    if bytes > MAX_SIZE as f64 {
        return Err("more than 1024G");
    }
    #[expect(clippy::cast_sign_loss, reason = "the number has no sign")]
    Ok(bytes as u64)
}

/// Parses `30s`, `2m` or `1m 30s`. A bare number is in seconds.
pub fn timeout(text: &str) -> Result<Duration, &'static str> {
    duration(text, SECOND).filter(|limit| !limit.is_zero()).ok_or("expected a time above zero, such as 30s or 2m")
}

/// Parses `10us` or `1.5ms`. A bare number is in microseconds, like the graph's durations.
pub fn threshold(text: &str) -> Result<Duration, &'static str> {
    duration(text, MICROSECOND).ok_or("expected a time such as 10us or 2ms")
}

/// `default_unit` is the unit of a bare number, in seconds.
fn duration(text: &str, default_unit: f64) -> Option<Duration> {
    match split_number(text)? {
        (number, "") => Duration::try_from_secs_f64(number * default_unit).ok(),
        _ => humantime::parse_duration(&text.to_ascii_lowercase()).ok(),
    }
}

/// Parses `2s~3.5s`, `2s~` or `~300ms`. A bare number is in seconds.
pub fn range(text: &str) -> Result<Range<Nanos>, &'static str> {
    const HINT: &str = "expected FROM~TO, such as 2s~3.5s or 2s~, with FROM before TO";
    let bound = |part: &str, default: Nanos| {
        if part.trim().is_empty() { Ok(default) } else { duration(part, SECOND).map(Nanos::from).ok_or(HINT) }
    };
    let (from, to) = text.split_once('~').or(text.split_once("..")).ok_or(HINT)?;
    let range = bound(from, Nanos(0))?..bound(to, Nanos(u64::MAX))?;
    if range.is_empty() { Err(HINT) } else { Ok(range) }
}

/// Parses a list of names, which may hold spaces. Commas and line ends separate them.
pub fn names(list: &str) -> Result<Vec<String>, &'static str> {
    non_empty(split_list(list).map(String::from).collect())
}

/// Parses a list of patterns. Commas and any white space separate them.
pub fn patterns(list: &str) -> Result<Vec<String>, &'static str> {
    non_empty(split_patterns(list))
}

/// Parses a list of errors, such as `ENOENT,-EACCES` or `2`.
pub fn errors(list: &str) -> Result<Vec<u16>, String> {
    let parse = |text: &str| error_number(text).ok_or_else(|| format!("'{text}' is not an error such as ENOENT or 2"));
    Ok(non_empty(split_list(list).flat_map(str::split_whitespace).map(parse).collect::<Result<_, _>>()?)?)
}

/// Parses `2.5s` or `300ms`, counted from the guest's first instruction. A bare number is in seconds.
pub fn instant(text: &str) -> Result<Nanos, &'static str> {
    duration(text, SECOND).map(Nanos::from).ok_or("expected a time such as 2.5s")
}

fn non_empty<T>(items: Vec<T>) -> Result<Vec<T>, &'static str> {
    if items.is_empty() { Err("the list is empty") } else { Ok(items) }
}

/// Parses `0,2` or `1-3`.
pub fn vcpus(list: &str) -> Result<Vec<u16>, &'static str> {
    numbers(list).ok_or("expected vCPU numbers such as 1, 0,2 or 0-3")
}

/// Parses `1,70` or `70-75`.
pub fn pids(list: &str) -> Result<Vec<u32>, &'static str> {
    numbers(list).ok_or("expected pids such as 1, 1,70 or 70-75")
}

/// Parses a list of numbers and ranges. Commas and any white space separate them.
fn numbers<T: TryFrom<u32>>(list: &str) -> Option<Vec<T>> {
    let mut numbers = Vec::new();
    for item in split_list(list) {
        let without_spaces_in_ranges = item.split('-').map(str::trim).collect::<Vec<_>>().join("-");
        for range in without_spaces_in_ranges.split_whitespace() {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last): (u32, u32) = (first.parse().ok()?, last.parse().ok()?);
            if last.checked_sub(first)? > MAX_RANGE_LEN {
                return None;
            }
            for number in first..=last {
                numbers.push(number.try_into().ok()?);
            }
        }
    }
    non_empty(numbers).ok()
}

/// A branch source, or `None` for `auto`.
#[derive(Clone, Copy)]
pub struct SourceChoice(pub Option<Source>);

/// Parses the name of a branch source, or `auto`.
pub fn source() -> impl TypedValueParser<Value = SourceChoice> {
    let names = std::iter::once("auto").chain(Source::ALL.iter().map(|source| source.name()));
    PossibleValuesParser::new(names)
        .map(|name| SourceChoice(Source::ALL.iter().copied().find(|source| source.name() == name)))
}

/// Parses `FILE` or `FILE:ro`. A file whose own name ends in `:ro` is taken whole.
pub fn disk() -> impl TypedValueParser<Value = Disk> {
    OsStringValueParser::new().map(|text: OsString| match text.as_bytes().strip_suffix(b":ro") {
        Some(path) if !Path::new(&text).exists() => {
            let mut disk = Disk::new(path_from_bytes(path));
            disk.read_only = true;
            disk
        }
        _ => Disk::new(text),
    })
}

/// Parses `SRC` or `SRC:DST`. A file whose own name has a colon is taken whole.
pub fn copied() -> impl TypedValueParser<Value = Copied> {
    OsStringValueParser::new()
        .try_map(|text: OsString| source_and_destination(text.as_bytes()).ok_or("expected SRC or SRC:DST"))
}

fn source_and_destination(text: &[u8]) -> Option<Copied> {
    let (source, destination) = match text.iter().rposition(|&byte| byte == b':') {
        Some(colon) if !path_from_bytes(text).exists() => (&text[..colon], Some(&text[colon + 1..])),
        _ => (text, None),
    };
    let is_complete = !source.is_empty() && destination.is_none_or(|destination| !destination.is_empty());
    is_complete.then(|| Copied { source: path_from_bytes(source), destination: destination.map(path_from_bytes) })
}

/// Parses what [`copied`] does, and then an optional `:ro` or `:rw`.
pub fn share() -> impl TypedValueParser<Value = Share> {
    OsStringValueParser::new()
        .try_map(|text: OsString| parse_share(text.as_bytes()).ok_or("expected SRC, SRC:DST, SRC:ro or SRC:DST:ro"))
}

fn parse_share(text: &[u8]) -> Option<Share> {
    let without = |mode: &[u8]| {
        let (paths, end) = text.trim_ascii_end().split_last_chunk::<3>()?;
        (end.eq_ignore_ascii_case(mode) && !path_from_bytes(text).exists()).then_some(paths)
    };
    let read_only = without(b":ro");
    let Copied { source, destination } = source_and_destination(read_only.or(without(b":rw")).unwrap_or(text))?;
    let mut share = Share::new(source);
    share.destination = destination;
    share.read_only = read_only.is_some();
    Some(share)
}

/// An environment variable. One that has no value is to get the host's.
#[derive(Clone)]
pub struct Variable {
    pub name: OsString,
    pub value: Option<OsString>,
}

/// Parses `NAME` or `NAME=VALUE`. The value is taken as it is.
pub fn variable() -> impl TypedValueParser<Value = Variable> {
    OsStringValueParser::new().try_map(|text: OsString| {
        let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=');
        let (name, value) = (parts.next().unwrap_or_default().trim_ascii_start(), parts.next());
        let name = if value.is_none() { name.trim_ascii_end() } else { name };
        if name.is_empty() || name.iter().any(|byte| byte.is_ascii_whitespace() || *byte == b',') {
            return Err(
                "expected NAME or NAME=VALUE, with no space or comma in NAME; give --env once for each variable",
            );
        }
        Ok(Variable { name: OsStr::from_bytes(name).into(), value: value.map(|value| OsStr::from_bytes(value).into()) })
    })
}

fn path_from_bytes(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_the_usual_spellings() {
        for text in ["512", "512M", "512m", "512MiB", "512 MB", "0.5G", "524288k"] {
            assert_eq!(size(text), Ok(512 << 20), "{text}");
        }
        for text in ["", "M", "-1G", "12 parsecs", "1.2.3G", "99999999G"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn lists_of_numbers_take_the_usual_spellings() {
        for list in ["1,2,3", "1, 2, 3,", "1 2 3", "1-3", "1 - 2 3", "1\r\n2\r\n3\r\n"] {
            assert_eq!((pids(list), vcpus(list)), (Ok(vec![1, 2, 3]), Ok(vec![1, 2, 3])), "{list:?}");
        }
        for list in ["", ",", "a", "3-1", "1-", "-1", "0-4294967295"] {
            assert!(pids(list).is_err() && vcpus(list).is_err(), "{list:?}");
        }
    }

    #[test]
    fn shares_take_the_usual_spellings() {
        let parse =
            |text: &str| parse_share(text.as_bytes()).map(|share| (share.source, share.destination, share.read_only));
        for (text, destination, read_only) in [
            ("a b", None, false),
            ("a b:rw", None, false),
            ("a b:ro", None, true),
            ("a b:/c", Some("/c"), false),
            ("a b:/c:RO\r", Some("/c"), true),
            ("a b:/ro:rw", Some("/ro"), false),
        ] {
            assert_eq!(parse(text), Some(("a b".into(), destination.map(Into::into), read_only)), "{text}");
        }
        for text in ["", ":ro", ":/c", "a:", "a::ro"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }

    #[test]
    fn times_take_the_usual_spellings() {
        for text in ["90", "90s", "1.5m", "1m 30s", "90000ms", "1.5M", "90000MS"] {
            assert_eq!(timeout(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in ["", "0", "soon", "-3s", "3x"] {
            assert!(timeout(text).is_err(), "{text}");
        }
        assert_eq!(threshold("1500"), threshold("1.5ms"));
    }
}
