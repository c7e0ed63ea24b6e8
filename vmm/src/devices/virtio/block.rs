//! A virtio block device, backed by a host file.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK,
    VIRTIO_BLK_S_UNSUPP, VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT, virtio_blk_config, virtio_blk_outhdr,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use virtio_queue::{Reader, Writer};

use super::{Request, VirtioDevice};
use crate::Error;

const SECTOR_SIZE: u64 = 512;
const QUEUE_SIZE: u16 = 128;
/// A request needs one descriptor for its header and one for its status.
const MAX_SEGMENTS: u32 = QUEUE_SIZE as u32 - 2;
/// Linux asks for no more than 4 MiB at a time.
const MAX_REQUEST_BYTES: usize = 64 << 20;

/// A disk for a machine.
pub struct Disk {
    /// A raw image or a block device. A partial sector at its end is left out.
    pub file: File,
    /// Whether the guest may not write to the disk.
    pub read_only: bool,
}

pub struct Block {
    disk: Disk,
    sectors: u64,
    /// Counts the requests that have been served.
    requests: Arc<AtomicU64>,
}

fn read_header(from_guest: &mut Reader<'_>) -> io::Result<virtio_blk_outhdr> {
    Ok(virtio_blk_outhdr {
        type_: from_guest.read_obj()?,
        ioprio: from_guest.read_obj()?,
        sector: from_guest.read_obj()?,
    })
}

impl Block {
    pub fn new(mut disk: Disk, requests: Arc<AtomicU64>) -> Result<Self, Error> {
        let size = disk.file.seek(SeekFrom::End(0)).map_err(Error::system("find the size of a disk"))?;
        Ok(Self { disk, sectors: size / SECTOR_SIZE, requests })
    }

    /// Seeks to `sector`. Fails unless `len` bytes from there are within the disk.
    fn seek(&mut self, sector: u64, len: usize) -> io::Result<()> {
        if len > MAX_REQUEST_BYTES || sector > self.sectors || len as u64 > (self.sectors - sector) * SECTOR_SIZE {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        self.disk.file.seek(SeekFrom::Start(sector * SECTOR_SIZE))?;
        Ok(())
    }

    fn read(&mut self, sector: u64, to_guest: &mut Writer<'_>) -> io::Result<()> {
        let len = to_guest.available_bytes();
        self.seek(sector, len)?;
        io::copy(&mut (&self.disk.file).take(len as u64), to_guest)?;
        Ok(())
    }

    fn write(&mut self, sector: u64, from_guest: &mut Reader<'_>) -> io::Result<()> {
        if self.disk.read_only {
            return Err(io::ErrorKind::ReadOnlyFilesystem.into());
        }
        self.seek(sector, from_guest.available_bytes())?;
        io::copy(from_guest, &mut self.disk.file)?;
        Ok(())
    }

    /// Carries out a request, and returns its status.
    fn execute(&mut self, header: virtio_blk_outhdr, request: &mut Request<'_>) -> u32 {
        let result = match header.type_ {
            VIRTIO_BLK_T_IN => self.read(header.sector, &mut request.to_guest),
            VIRTIO_BLK_T_OUT => self.write(header.sector, &mut request.from_guest),
            VIRTIO_BLK_T_FLUSH => self.disk.file.sync_data(),
            _ => return VIRTIO_BLK_S_UNSUPP,
        };
        if result.is_ok() { VIRTIO_BLK_S_OK } else { VIRTIO_BLK_S_IOERR }
    }

    /// Returns `None` if the request has no header, or no room for its status, which is its last writable byte.
    fn try_serve(&mut self, mut request: Request<'_>) -> Option<u32> {
        let header = read_header(&mut request.from_guest).ok()?;
        let data_len = request.to_guest.available_bytes().checked_sub(1)?;
        let mut status_byte = request.to_guest.split_at(data_len).ok()?;
        let status = self.execute(header, &mut request);
        status_byte.write_all(&[status as u8]).ok()?;
        Some(request.to_guest.bytes_written() as u32 + 1)
    }
}

impl VirtioDevice for Block {
    fn device_type(&self) -> u32 {
        VIRTIO_ID_BLOCK
    }

    fn features(&self) -> u64 {
        1 << VIRTIO_BLK_F_SEG_MAX | 1 << VIRTIO_BLK_F_FLUSH | u64::from(self.disk.read_only) << VIRTIO_BLK_F_RO
    }

    fn queue_sizes(&self) -> &[u16] {
        &[QUEUE_SIZE]
    }

    fn config(&self) -> Vec<u8> {
        let mut config = vec![0; size_of::<virtio_blk_config>()];
        let mut set = |offset: usize, bytes: &[u8]| config[offset..][..bytes.len()].copy_from_slice(bytes);
        set(offset_of!(virtio_blk_config, capacity), &self.sectors.to_ne_bytes());
        set(offset_of!(virtio_blk_config, seg_max), &MAX_SEGMENTS.to_ne_bytes());
        config
    }

    fn serve(&mut self, _: usize, request: Request<'_>) -> Result<u32, Error> {
        let written = self.try_serve(request).unwrap_or(0);
        self.requests.fetch_add(1, Ordering::Relaxed);
        Ok(written)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::super::mock::Driver;
    use super::*;

    const OK: u8 = VIRTIO_BLK_S_OK as u8;
    const IO_ERROR: u8 = VIRTIO_BLK_S_IOERR as u8;
    /// This is four sectors and part of a fifth.
    const IMAGE: [u8; 2100] = [7; 2100];

    fn block(read_only: bool) -> (Block, File) {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&IMAGE).unwrap();
        (Block::new(Disk { file: file.try_clone().unwrap(), read_only }, Arc::default()).unwrap(), file)
    }

    fn contents(file: &File) -> Vec<u8> {
        let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
        file.read_exact_at(&mut bytes, 0).unwrap();
        bytes
    }

    fn request(kind: u32, sector: u64, data: &[u8]) -> Vec<u8> {
        [&kind.to_ne_bytes()[..], &[0; 4], &sector.to_ne_bytes(), data].concat()
    }

    #[test]
    fn guest_is_told_the_whole_sectors_and_the_segment_limit() {
        let (block, _) = block(true);
        assert_eq!(block.config()[..16], [4, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 126, 0, 0, 0]);
        assert_eq!(block.features(), 0x224);
    }

    #[test]
    fn written_sector_reaches_the_file_and_reads_back() {
        let (block, file) = block(false);
        let mut driver = Driver::new(block);
        assert_eq!(driver.call(&request(VIRTIO_BLK_T_OUT, 3, &[9; 512]), 1), [OK]);
        assert_eq!(driver.call(&request(VIRTIO_BLK_T_FLUSH, 0, &[]), 1), [OK]);
        assert_eq!(driver.call(&request(VIRTIO_BLK_T_IN, 2, &[]), 1025), [&[7; 512][..], &[9; 512], &[OK]].concat());
        assert_eq!(driver.completed(0), [1, 1, 1025]);
        assert_eq!(contents(&file), [&[7; 1536][..], &[9; 512], &[7; 52]].concat());
    }

    #[test]
    fn request_past_the_end_fails_and_changes_nothing() {
        let (block, file) = block(false);
        let mut driver = Driver::new(block);
        for sector in [3, 4, 5, u64::MAX] {
            assert_eq!(driver.call(&request(VIRTIO_BLK_T_OUT, sector, &[9; 1024]), 1), [IO_ERROR]);
            assert_eq!(
                driver.call(&request(VIRTIO_BLK_T_IN, sector, &[]), 1025),
                [&[0; 1024][..], &[IO_ERROR]].concat()
            );
        }
        assert_eq!(contents(&file), IMAGE);
    }

    #[test]
    fn read_only_disk_refuses_writes_even_if_its_file_is_writable() {
        let (block, file) = block(true);
        assert_eq!(Driver::new(block).call(&request(VIRTIO_BLK_T_OUT, 0, &[9; 512]), 1), [IO_ERROR]);
        assert_eq!(contents(&file), IMAGE);
    }

    #[test]
    fn unknown_and_malformed_requests_change_nothing() {
        let (block, file) = block(false);
        let mut driver = Driver::new(block);
        assert_eq!(driver.call(&request(99, 0, &[]), 1), [VIRTIO_BLK_S_UNSUPP as u8]);
        let (short_header, no_status) = ([1, 0, 0, 0], request(VIRTIO_BLK_T_OUT, 0, &[9; 512]));
        driver.call(&short_header, 1);
        driver.call(&no_status, 0);
        assert_eq!(driver.completed(0), [1, 0, 0]);
        assert_eq!(contents(&file), IMAGE);
    }
}
