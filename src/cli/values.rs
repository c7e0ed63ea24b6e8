//! Parsers for option values.

use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use clap::builder::{OsStringValueParser, PossibleValuesParser, TypedValueParser};
use guestgraph::bts::Source;
use guestgraph::graph::Nanos;
use guestgraph::{Copied, Disk};

fn split_number(text: &str) -> Option<(f64, &str)> {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    Some((number.parse().ok()?, unit.trim_start()))
}

/// `512M`, `512MiB` or `1.5g`; a bare number is in MiB.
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
    #[expect(clippy::cast_sign_loss, reason = "the number has no sign")]
    (bytes <= 2f64.powi(40)).then_some(bytes as u64).ok_or("more than 1024G")
}

/// `30s`, `2m` or `1m 30s`; a bare number is in seconds.
pub fn timeout(text: &str) -> Result<Duration, &'static str> {
    duration(text, 1.0).filter(|limit| !limit.is_zero()).ok_or("expected a time above zero, such as 30s or 2m")
}

/// `10us` or `1.5ms`; a bare number is in microseconds, like the graph's durations.
pub fn threshold(text: &str) -> Result<Duration, &'static str> {
    duration(text, 1e-6).ok_or("expected a time such as 10us or 2ms")
}

fn duration(text: &str, bare_unit: f64) -> Option<Duration> {
    match split_number(text)? {
        (number, "") => Duration::try_from_secs_f64(number * bare_unit).ok(),
        _ => humantime::parse_duration(text).ok(),
    }
}

/// `2s~3.5s`, `2s~` or `~300ms`; a bare number is in seconds.
pub fn range(text: &str) -> Result<Range<Nanos>, &'static str> {
    let end = |part: &str, otherwise| {
        if part.trim().is_empty() { Some(Nanos(otherwise)) } else { duration(part, 1.0).map(Nanos::from) }
    };
    let range =
        text.split_once('~').or(text.split_once("..")).and_then(|(from, to)| Some(end(from, 0)?..end(to, u64::MAX)?));
    range.filter(|range| !range.is_empty()).ok_or("expected FROM~TO, such as 2s~3.5s or 2s~, with FROM before TO")
}

/// `FILE` or `FILE:ro`. A file whose own name ends so is taken whole.
pub fn disk() -> impl TypedValueParser<Value = Disk> {
    OsStringValueParser::new().map(|text: OsString| {
        let bare = text.as_bytes().strip_suffix(b":ro").filter(|_| !std::path::Path::new(&text).exists());
        let mut disk = Disk::new(bare.map_or(&*text, std::ffi::OsStr::from_bytes));
        disk.read_only = bare.is_some();
        disk
    })
}

/// `0,2` or `1-3`.
pub fn vcpus(text: &str) -> Result<Vec<u16>, &'static str> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.trim().parse::<u16>().ok()?..=last.trim().parse().ok()?).filter(|range| !range.is_empty())
    };
    let ranges: Option<Vec<_>> = text.split(',').map(range).collect();
    Ok(ranges.ok_or("expected vCPU numbers such as 1, 0,2 or 0-3")?.into_iter().flatten().collect())
}

/// A branch source, or `None` for `auto`.
#[derive(Clone, Copy)]
pub struct SourceChoice(pub Option<Source>);

pub fn source() -> impl TypedValueParser<Value = SourceChoice> {
    let names = std::iter::once("auto").chain(Source::ALL.iter().map(|source| source.name()));
    PossibleValuesParser::new(names).map(|name| SourceChoice(Source::ALL.iter().copied().find(|it| it.name() == name)))
}

/// `SRC` or `SRC:DST`. A file whose own name has a colon is taken whole.
pub fn copied() -> impl TypedValueParser<Value = Copied> {
    OsStringValueParser::new().try_map(|text: OsString| {
        let bytes = text.as_bytes();
        let colon = bytes.iter().rposition(|&byte| byte == b':').filter(|_| !std::path::Path::new(&text).exists());
        let (source, destination) = colon.map_or((bytes, None), |at| (&bytes[..at], Some(&bytes[at + 1..])));
        if source.is_empty() || destination.is_some_and(<[u8]>::is_empty) {
            return Err("expected SRC or SRC:DST");
        }
        let path = |bytes| std::ffi::OsStr::from_bytes(bytes).into();
        Ok(Copied { source: path(source), destination: destination.map(path) })
    })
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
    fn times_take_the_usual_spellings() {
        for text in ["90", "90s", "1.5m", "1m 30s", "90000ms"] {
            assert_eq!(timeout(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in ["", "0", "soon", "-3s", "3x"] {
            assert!(timeout(text).is_err(), "{text}");
        }
        assert_eq!(threshold("1500"), threshold("1.5ms"));
    }
}
