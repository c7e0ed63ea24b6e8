//! The options that say what a command runs in.

use std::ffi::OsString;
use std::path::PathBuf;

use guestgraph::{Copied, Options, Share};

use super::say;
use super::values::{self, Variable};

#[derive(clap::Args)]
pub struct EnvironmentArgs {
    /// Run CMD with this directory of the host's, usually /, as its root; the guest's writes stay in memory
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Give the guest a live folder, at the same absolute path or at DST; it is writable unless :ro
    #[arg(long, value_name = "SRC[:DST][:ro]", value_parser = values::share())]
    share: Vec<Share>,
    /// Copy a file or directory into the guest, to the same absolute path or to DST
    #[arg(long, value_name = "SRC[:DST]", value_parser = values::copied())]
    copy: Vec<Copied>,
    /// Look for the kernel's modules here, besides beside the kernel and in /lib/modules
    #[arg(long, value_name = "DIR")]
    modules: Vec<PathBuf>,
    /// Set an environment variable for CMD, to VALUE or to its value on the host
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = values::variable())]
    env: Vec<Variable>,
    /// Run CMD as this user, or as USER:GROUP, by name or number [default: root]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Give CMD a terminal, which gets every key; Ctrl-] three times ends the run
    #[arg(long)]
    tty: bool,
}

impl EnvironmentArgs {
    pub fn apply_to(self, options: &mut Options) {
        options.root = self.root;
        options.shares = self.share;
        options.copies = self.copy;
        options.modules = self.modules;
        options.env = self.env.into_iter().filter_map(name_and_value).collect();
        options.user = self.user;
        options.terminal = self.tty;
    }
}

fn name_and_value(Variable { name, value }: Variable) -> Option<(OsString, OsString)> {
    let value = value.or_else(|| std::env::var_os(&name));
    if value.is_none() {
        say(format_args!("{} is not set on the host, so --env has no value to give the guest", name.display()));
    }
    Some((name, value?))
}
