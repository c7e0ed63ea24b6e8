//! The `guestgraph` command.

mod cli;
mod tui;

#[global_allocator]
static ALLOCATOR: guestgraph::script::MeteringAllocator = guestgraph::script::MeteringAllocator;

fn main() -> std::process::ExitCode {
    // This comes first, so that messages from inside the emulated host name flags too.
    guestgraph_wording::set_vocabulary(cli::FLAGS);
    guestgraph::serve_emulated_host();
    cli::main().into()
}
