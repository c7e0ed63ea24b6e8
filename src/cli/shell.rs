//! `guestgraph shell`, and the `trace` command that its guest has.

use std::ffi::OsString;
use std::path::Path;

use clap::Parser;
use guestgraph::{Options, TraceCommand, TraceWords};

use super::record;
use super::shared_args::SelectionArgs;

/// These are tried in turn if the guest's root does not have the user's own shell.
const FALLBACK_SHELLS: [&str; 2] = ["/bin/bash", "/bin/sh"];
/// A shell needs these of the host's variables in order to draw its text as it does there.
const PASSED_VARIABLES: [&str; 5] = ["COLORTERM", "LANG", "LC_ALL", "LC_CTYPE", "TZ"];

#[derive(clap::Args)]
#[group(skip)]
#[command(
    mut_arg("root", |root| root.help("Use this directory of the host's as the guest's root [default: /]")),
    mut_arg("command", |command| command.help("The shell to run, and its arguments [default: $SHELL]")),
    mut_arg("tty", |tty| tty.hide(true)),
    mut_arg("boot", |boot| boot.hide(true))
)]
pub struct Args {
    #[command(flatten)]
    record: record::Args,
}

/// Record the kernel's calls while a command runs. The trace is in the file that `guestgraph shell` was given.
///
/// Without -g, -l or -n, the patterns that `guestgraph shell` was given apply.
#[derive(Parser)]
#[command(name = "trace", no_binary_name = true, after_help = "Example: trace -g vfs_mkdir mkdir /tmp/x")]
struct TraceArgs {
    #[command(flatten)]
    selection: SelectionArgs,
    #[arg(long, hide = true)]
    args: bool,
    #[arg(long, hide = true)]
    retval: bool,
    #[arg(long, hide = true)]
    fetch: Vec<String>,
    /// The program to run, and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> anyhow::Result<u8> {
    record::run_adjusted(args.record, |options| {
        let root = options.root.get_or_insert_with(|| "/".into());
        if options.command.is_empty() {
            let shell = choose_shell(root);
            options.env.insert(0, ("SHELL".into(), shell.clone()));
            options.command.push(shell);
        }
        let passed = PASSED_VARIABLES.into_iter().filter_map(|name| Some((name.into(), std::env::var_os(name)?)));
        options.env.splice(..0, passed);
        options.terminal = true;
        let Options { args, retval, .. } = *options;
        options.trace_command = Some(TraceCommand::new(move |words| parse_trace(words, args, retval)));
    })
}

fn choose_shell(root: &Path) -> OsString {
    // A link may be absolute, and so lead somewhere else on the host.
    let exists = |shell: &OsString| {
        Path::new(shell).strip_prefix("/").is_ok_and(|shell| root.join(shell).symlink_metadata().is_ok())
    };
    let [.., last] = FALLBACK_SHELLS;
    std::env::var_os("SHELL").into_iter().chain(FALLBACK_SHELLS.map(OsString::from)).find(exists).unwrap_or(last.into())
}

/// `has_args` and `has_retval` say which values the run records. That is fixed when its probes are planned.
fn parse_trace(words: &[OsString], has_args: bool, has_retval: bool) -> TraceWords {
    let parsed = match TraceArgs::try_parse_from(words) {
        Ok(parsed) => parsed,
        Err(error) if error.use_stderr() => return TraceWords::Mistake(error.to_string()),
        Err(help) => return TraceWords::Help(help.to_string()),
    };
    if (parsed.args && !has_args) || (parsed.retval && !has_retval) || !parsed.fetch.is_empty() {
        return TraceWords::Mistake(
            "trace: give --args, --retval and --fetch to `guestgraph shell`; they hold for all of it\n".into(),
        );
    }
    let (filter, events) = parsed.selection.into_filter_and_events();
    if filter.depth == Some(0) {
        return TraceWords::Mistake("trace: -D 0 would keep no call; -D 1 keeps just the outermost ones\n".into());
    }
    TraceWords::Record { filter, events, command_len: parsed.command.len() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> TraceWords {
        parse_trace(&line.split_whitespace().map(OsString::from).collect::<Vec<_>>(), true, false)
    }

    #[test]
    fn options_end_at_the_command() {
        for line in ["-g a,b -D 2 -e irq:* ls -l -g", "--args -g a -g b -D2 --event=irq:* -- ls -l -g"] {
            let TraceWords::Record { filter, events, command_len } = parse(line) else { panic!("{line}") };
            assert_eq!((filter.roots, filter.only, filter.depth), (vec!["a".into(), "b".into()], vec![], Some(2)));
            assert_eq!((events, command_len), (vec!["irq:*".into()], 3));
        }
    }

    #[test]
    fn mistakes_and_help_are_told_apart() {
        assert!(matches!(parse("--help"), TraceWords::Help(text) if text.contains("Usage: trace")));
        for (line, reason) in [
            ("", "CMD"),
            ("-g a", "CMD"),
            ("--absent ls", "--absent"),
            ("-D 0 ls", "-D 1"),
            ("--retval ls", "guestgraph shell"),
        ] {
            assert!(matches!(parse(line), TraceWords::Mistake(text) if text.contains(reason)), "{line}");
        }
    }
}
