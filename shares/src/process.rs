//! The process that serves one export, which is this same program run again.
//!
//! It is not a thread, because the VMM's own process must stay unable to write to any file.

use std::error::Error;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::folder::Folder;
use crate::fuse::Fuse;
use crate::ninep::NineP;
use crate::scratch::Scratch;
use crate::tree::Tree;
use crate::{Connection, Export, Protocol, Writes, sandbox};

/// The environment variable that tells this program that it is a server, whose connection is its standard input.
const MARK: &str = "GUESTGRAPH_FILE_SERVER";

/// The server's first message: whether Landlock confines it, or why it could not start.
type Greeting = Result<bool, String>;

/// A running server. It exits when its stream is closed. Dropping this closes the stream, and waits.
pub struct Server {
    child: Child,
    stream: UnixStream,
    /// Whether the host's kernel has Landlock to confine the server with.
    pub has_landlock: bool,
}

impl Server {
    /// Starts a server, and returns it with the stream for a [`Connection`] to it. This program must call
    /// [`serve_if_asked`] as it starts.
    pub fn start(export: &Export, protocol: Protocol) -> io::Result<(Self, File)> {
        let (ours, theirs) = UnixStream::pair()?;
        // This path works even if the program's file has been replaced since it started.
        let child = Command::new("/proc/self/exe")
            .arg0("guestgraph-file-server")
            .env(MARK, "1")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            // The guest still needs its files after Ctrl-C, to write back what it has.
            .process_group(0)
            .spawn()?;
        let mut server = Self { child, stream: ours.try_clone()?, has_landlock: false };
        let mut connection = Connection::new(OwnedFd::from(ours).into());
        let greeting = connection.exchange(&postcard::to_stdvec(&(export, protocol)).map_err(io::Error::other)?)?;
        let greeting: Greeting = postcard::from_bytes(greeting).map_err(io::Error::other)?;
        server.has_landlock = greeting.map_err(io::Error::other)?;
        Ok((server, connection.into_stream()))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // These fail only if the process has gone already.
        _ = self.stream.shutdown(Shutdown::Both);
        _ = self.child.wait();
    }
}

/// Takes over and never returns if this process was started by [`Server::start`]. Otherwise it returns at once.
pub fn serve_if_asked() {
    if std::env::var_os(MARK).is_none() {
        return;
    }
    let stream = io::stdin().as_fd().try_clone_to_owned();
    let error = stream.and_then(|stream| serve(Connection::new(stream.into()))).err();
    let has_ended =
        |kind| matches!(kind, ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset);
    if let Some(error) = error.filter(|error| !has_ended(error.kind())) {
        eprintln!("guestgraph: the file server has failed: {error}");
        std::process::exit(1);
    }
    std::process::exit(0);
}

pub enum Speaker {
    Fuse(Box<Fuse>),
    NineP(NineP),
}

impl Speaker {
    pub fn new(export: &Export, protocol: Protocol) -> io::Result<Self> {
        let folder = Folder::open(export)?;
        let tree: Box<dyn Tree> = match export.writes {
            Writes::ToMemory(max_bytes) => Box::new(Scratch::new(folder, max_bytes)),
            Writes::Refused | Writes::ToHost => Box::new(folder),
        };
        Ok(match protocol {
            Protocol::Fuse => Self::Fuse(Fuse::new(tree, export.is_cached)?.into()),
            Protocol::NineP => Self::NineP(NineP::new(tree)),
        })
    }

    pub fn answer(&mut self, request: &mut [u8]) -> io::Result<&[u8]> {
        match self {
            Self::Fuse(fuse) => fuse.answer(request),
            Self::NineP(ninep) => ninep.answer(request),
        }
    }
}

fn prepare(request: &[u8]) -> Result<(Speaker, bool), Box<dyn Error>> {
    let (export, protocol): (Export, Protocol) = postcard::from_bytes(request)?;
    // Each file that the guest has in its cache takes a descriptor.
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    let speaker = Speaker::new(&export, protocol)?;
    Ok((speaker, sandbox::enter(export.directory.as_ref(), export.writes == Writes::ToHost)?))
}

/// Serves until the connection fails.
fn serve(mut connection: Connection) -> io::Result<()> {
    let prepared = prepare(connection.receive()?);
    let greeting: Greeting = prepared.as_ref().map(|&(_, has_landlock)| has_landlock).map_err(ToString::to_string);
    connection.send(&postcard::to_stdvec(&greeting).map_err(io::Error::other)?)?;
    let Ok((mut speaker, _)) = prepared else { return Ok(()) };
    loop {
        let reply = speaker.answer(connection.receive()?)?;
        connection.send(reply)?;
    }
}
