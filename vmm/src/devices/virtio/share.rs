//! A virtio-fs or virtio-9p device. It passes each request to a file server, and understands none of them.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use virtio_bindings::virtio_ids::{VIRTIO_ID_9P, VIRTIO_ID_FS};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_INDIRECT_DESC;

use super::{Request, VirtioDevice};
use crate::Error;

/// The size of the field that holds a virtio-fs device's tag.
const TAG_BYTES: usize = 36;
/// A virtio-fs driver puts each page of a request in a descriptor, and asks for no more than its queue can hold.
const REQUEST_QUEUE_SIZE: u16 = 512;
/// The first queue of virtio-fs takes only short requests that have no reply.
const HIGH_PRIORITY_QUEUE_SIZE: u16 = 64;
/// Linux's 9p driver uses no more than this.
const NINE_P_QUEUE_SIZE: u16 = 128;
const VIRTIO_9P_MOUNT_TAG: u64 = 1;
/// Either driver sends at most a mebibyte of data with a header.
const MAX_REQUEST_BYTES: usize = (1 << 20) + 4096;

/// Answers a guest's requests for files.
pub trait FileServer: Send {
    /// Returns the reply to `request`, which is empty if there is none. An error stops the machine.
    fn answer(&mut self, request: &[u8]) -> io::Result<&[u8]>;
}

/// Which of the guest's drivers a [`Share`] is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ShareKind {
    /// The requests are FUSE's.
    VirtioFs,
    /// The requests are those of 9P2000.L.
    NineP,
}

/// A file system that a machine's guest can mount.
pub struct Share {
    /// The type of its device.
    pub kind: ShareKind,
    /// The name that the guest mounts it by, which has at most 36 bytes.
    pub tag: String,
    /// Whether its requests count towards [`Vm::disk_requests`](crate::Vm::disk_requests).
    pub is_writable: bool,
    /// The server that has its files.
    pub server: Box<dyn FileServer>,
}

pub struct ShareDevice {
    share: Share,
    requests: Arc<AtomicU64>,
    buffer: Vec<u8>,
}

impl ShareDevice {
    pub fn new(share: Share, requests: Arc<AtomicU64>) -> Self {
        Self { share, requests, buffer: vec![0; MAX_REQUEST_BYTES] }
    }
}

impl VirtioDevice for ShareDevice {
    fn device_type(&self) -> u32 {
        match self.share.kind {
            ShareKind::VirtioFs => VIRTIO_ID_FS,
            ShareKind::NineP => VIRTIO_ID_9P,
        }
    }

    fn features(&self) -> u64 {
        let of_kind = if self.share.kind == ShareKind::NineP { VIRTIO_9P_MOUNT_TAG } else { 0 };
        of_kind | 1 << VIRTIO_RING_F_INDIRECT_DESC
    }

    fn queue_sizes(&self) -> &[u16] {
        match self.share.kind {
            ShareKind::VirtioFs => &[HIGH_PRIORITY_QUEUE_SIZE, REQUEST_QUEUE_SIZE],
            ShareKind::NineP => &[NINE_P_QUEUE_SIZE],
        }
    }

    fn config(&self) -> Vec<u8> {
        let mut tag = self.share.tag.clone().into_bytes();
        match self.share.kind {
            ShareKind::VirtioFs => {
                const REQUEST_QUEUES: u32 = 1;
                tag.resize(TAG_BYTES, 0);
                [&tag[..], &REQUEST_QUEUES.to_le_bytes()].concat()
            }
            ShareKind::NineP => [&(tag.len() as u16).to_ne_bytes()[..], &tag].concat(),
        }
    }

    /// A request that is too long gets no reply, and one that leaves too little room gets the start of its reply.
    fn serve(&mut self, _: usize, mut request: Request<'_>) -> Result<u32, Error> {
        let Some(message) = self.buffer.get_mut(..request.from_guest.available_bytes()) else { return Ok(0) };
        if request.from_guest.read_exact(message).is_err() {
            return Ok(0);
        }
        self.requests.fetch_add(self.share.is_writable.into(), Ordering::Relaxed);
        let reply = self.share.server.answer(message).map_err(Error::system("reach the file server of a share"))?;
        Ok(request.to_guest.write(reply).unwrap_or(0) as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::super::mock::Driver;
    use super::*;

    /// Answers with the request backwards, and fails on an empty one.
    struct Reverser(Vec<u8>);

    impl FileServer for Reverser {
        fn answer(&mut self, request: &[u8]) -> io::Result<&[u8]> {
            self.0 = request.iter().rev().copied().collect();
            if request.is_empty() { Err(io::ErrorKind::BrokenPipe.into()) } else { Ok(&self.0) }
        }
    }

    fn device(kind: ShareKind) -> ShareDevice {
        let server = Box::new(Reverser(Vec::new()));
        ShareDevice::new(Share { kind, tag: "root".into(), is_writable: true, server }, Arc::default())
    }

    #[test]
    fn each_driver_finds_the_tag_where_it_looks_for_it() {
        assert_eq!(device(ShareKind::NineP).config(), b"\x04\0root");
        assert_eq!(device(ShareKind::VirtioFs).config(), [&b"root"[..], &[0; 32], &[1, 0, 0, 0]].concat());
    }

    #[test]
    fn reply_is_cut_to_the_room_that_the_guest_has_left() {
        let mut driver = Driver::new(device(ShareKind::NineP));
        assert_eq!(driver.call(b"abc", 4), b"cba\0");
        assert_eq!(driver.call(b"abc", 2), b"cb");
        assert_eq!(driver.call(b"abc", 0), b"");
        assert_eq!(driver.completed(0), [3, 2, 0]);
    }

    #[test]
    fn failure_of_the_server_is_the_machines() {
        let mut driver = Driver::new(device(ShareKind::VirtioFs));
        driver.submit(1, b"", 1);
        assert!(driver.queues().serve_announced().unwrap_err().to_string().contains("file server"));
    }
}
