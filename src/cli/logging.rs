//! Prints the `tracing` events that `GUESTGRAPH_LOG` asks for, on stderr.

use std::io::{self, Write};

use guestgraph::Error;
use guestgraph::graph::text::printable;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::time::Uptime;
use tracing_subscriber::layer::SubscriberExt;

use super::outlet::Stream;
use super::progress::SharedTerminal;

const VARIABLE: &str = "GUESTGRAPH_LOG";

/// Installs a subscriber, unless the variable is unset or empty.
pub fn init() -> anyhow::Result<()> {
    let value = std::env::var_os(VARIABLE).unwrap_or_default();
    let value = value.to_string_lossy();
    if value.trim().is_empty() {
        return Ok(());
    }
    let filter = parse_filter(&value).map_err(|fault| {
        Error::Usage(format!(
            "{VARIABLE}: {fault}; give a level (off, error, warn, info, debug or trace), \
             or a list such as warn,guestgraph_record=debug"
        ))
    })?;
    let printer = tracing_subscriber::fmt::layer().with_timer(Uptime::default()).with_writer(|| LogWriter);
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(filter).with(printer))?;
    Ok(())
}

/// Parses a comma-separated list of `LEVEL` and `TARGET=LEVEL`.
///
/// `Targets` has a parser of its own, but that takes a misspelt level for a target, and then silently logs nothing.
fn parse_filter(text: &str) -> Result<Targets, String> {
    let mut filter = Targets::new();
    for directive in text.split(',').map(str::trim).filter(|directive| !directive.is_empty()) {
        filter = match directive.split_once('=') {
            None => filter.with_default(parse_level(directive)?),
            Some((target, level)) => filter.with_target(parse_target(target.trim())?, parse_level(level.trim())?),
        };
    }
    Ok(filter)
}

fn parse_level(text: &str) -> Result<LevelFilter, String> {
    match text.to_ascii_lowercase().as_str() {
        "off" => Ok(LevelFilter::OFF),
        "error" => Ok(LevelFilter::ERROR),
        "warn" | "warning" => Ok(LevelFilter::WARN),
        "info" => Ok(LevelFilter::INFO),
        "debug" => Ok(LevelFilter::DEBUG),
        "trace" => Ok(LevelFilter::TRACE),
        _ => Err(format!("'{}' is not a level", printable(text))),
    }
}

/// A target is the start of a module's path. A crate's name may be written with hyphens, as Cargo writes it.
fn parse_target(text: &str) -> Result<String, String> {
    let is_path = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-:".contains(c));
    if !is_path {
        return Err(format!("'{}' is not a target", printable(text)));
    }
    Ok(text.to_ascii_lowercase().replace('-', "_"))
}

/// Receives one whole event in each write, and prints it as one line.
struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        // An event may quote the guest, which must not be able to drive the terminal.
        let line = format!("{}\n", printable(String::from_utf8_lossy(event).trim_end()));
        // Stderr may be closed. The subscriber would report an error there too, and panic when that failed.
        _ = SharedTerminal(Stream::Stderr).write_all(line.as_bytes());
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tracing::Level;

    use super::*;

    #[test]
    fn filter_is_read_in_any_letter_case_and_with_spaces() {
        for text in ["warn,guestgraph_vmm=debug", " WARN , Guestgraph-VMM = Debug ,", "guestgraph_vmm=debug, warning"] {
            let filter = parse_filter(text).unwrap();
            assert!(filter.would_enable("guestgraph_vmm::clock", &Level::DEBUG), "{text}");
            assert!(!filter.would_enable("guestgraph_vmm::clock", &Level::TRACE), "{text}");
            assert!(filter.would_enable("guestgraph_record", &Level::WARN), "{text}");
            assert!(!filter.would_enable("guestgraph_record", &Level::INFO), "{text}");
        }
    }

    #[test]
    fn bad_filter_is_refused_with_the_word_at_fault() {
        for (text, fault) in [
            ("debgu", "'debgu' is not a level"),
            ("1", "'1' is not a level"),
            ("info,guestgraph=loud", "'loud' is not a level"),
            ("guestgraph=", "'' is not a level"),
            ("=debug", "'' is not a target"),
            ("info guestgraph=debug", "'info guestgraph' is not a target"),
        ] {
            assert_eq!(parse_filter(text).unwrap_err(), fault);
        }
    }
}
