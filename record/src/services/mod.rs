//! What the host does for a guest while it runs: it serves files and modules, and reads the options of `trace`.
//!
//! All of that happens on the machine that has the user's files. A session only gets a stream to each service, and so
//! works the same on either host: inside the emulated host, each stream is a serial port that leads to the same socket.

pub mod questions;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;

use guestgraph_shares::{Connection, Export, Protocol, Server, Writes};

use self::questions::Answerer;
use crate::Error;

/// The services of a run, before they have started.
#[derive(Default)]
pub struct Services {
    /// The folder behind each of the plan's shares.
    pub exports: Vec<(Export, Protocol)>,
    /// `None` if the guest has neither modules nor a `trace` command.
    pub answerer: Option<Answerer>,
}

/// The streams that lead to a run's services.
#[derive(Default)]
pub struct Channels {
    pub shares: Vec<File>,
    pub questions: Option<File>,
}

impl Channels {
    /// Returns the streams in the order that [`Self::from_list`] takes them in.
    pub fn into_list(self) -> Vec<File> {
        self.shares.into_iter().chain(self.questions).collect()
    }

    pub fn from_list(mut streams: Vec<File>, share_count: usize) -> Self {
        Self { questions: streams.split_off(share_count).pop(), shares: streams }
    }
}

impl Services {
    /// Starts every service. The servers have to be kept until the run has ended. The file at `trace` is hidden in
    /// writable shares, or the guest could forge it, or put a link in its place.
    pub fn start(self, trace: Option<&Path>, notices: &mut dyn Write) -> Result<(Channels, Vec<Server>), Error> {
        let mut channels = Channels::default();
        let mut servers = Vec::new();
        for (mut export, protocol) in self.exports {
            if export.writes == Writes::ToHost {
                export.private_files = trace.into_iter().flat_map(places_on_the_way_to).collect();
            }
            let (server, stream) = Server::start(&export, protocol).map_err(|cause| {
                let reason = format!("cannot serve {} to the guest: {cause}", export.directory.display());
                Error::lacking(reason, "check that it can be read, and that /proc is mounted")
            })?;
            servers.push(server);
            channels.shares.push(stream);
        }
        if servers.iter().any(|server| !server.has_landlock) {
            let notice = "this machine's kernel has no Landlock, so the file server keeps the guest in its folders without \
                          that second check\n";
            // A notice that cannot be written is no reason to give up the run.
            _ = notices.write_all(notice.as_bytes());
        }
        if let Some(answerer) = self.answerer {
            let stream =
                start_answering(answerer).map_err(|cause| Error::lacking(cause, "raise the limit on open files"))?;
            channels.questions = Some(stream);
        }
        Ok((channels, servers))
    }
}

/// The thread ends when the stream that this returns is closed.
fn start_answering(answerer: Answerer) -> io::Result<File> {
    let (ours, theirs) = UnixStream::pair()?;
    thread::Builder::new()
        .name("questions".into())
        .spawn(move || answerer.serve(Connection::new(OwnedFd::from(theirs).into())))?;
    Ok(OwnedFd::from(ours).into())
}

/// Returns the canonical place of the file at `path`, and that of each link which is followed to get there.
fn places_on_the_way_to(path: &Path) -> Vec<OsString> {
    let Ok(path) = std::path::absolute(path) else { return Vec::new() };
    let place = |path: &Path| Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    let links = path.ancestors().skip(1).filter(|ancestor| ancestor.is_symlink());
    let target = path.canonicalize().ok().or_else(|| place(&path.parent()?.join(path.read_link().ok()?)));
    links.chain([path.as_path()]).filter_map(place).chain(target).map(Into::into).collect()
}
