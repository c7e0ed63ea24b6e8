//! The `guestgraph` command.

mod cli;

fn main() -> std::process::ExitCode {
    guestgraph::serve_emulated_host();
    cli::main().into()
}
