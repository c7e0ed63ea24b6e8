//! Finds the log's ring buffer and its layout, by the state that an empty ring starts in.

use super::{Inferred, SIZE, pointer_argument};
use crate::image::Vmlinux;
use crate::linux;
use crate::printk::{MAX_SIZE_BITS, STATE_BITS};
use crate::sites::SiteFinder;
use crate::{DataModel, MemoryReader};

/// The ring of descriptors has its size, its two arrays, and the ids of its head and its tail. Some releases add a word or two.
const DESCRIPTOR_RING_WORDS: std::ops::RangeInclusive<usize> = 5..=7;
/// The ring of text has its size, its array, and the positions of its head and its tail.
const TEXT_RING_WORDS: usize = 4;

/// If `ring` is an empty `struct printk_ringbuffer`, returns the index of the word at which its ring of text starts.
fn start_of_text_ring(model: DataModel, ring: &[u8]) -> Option<usize> {
    let word = |index: usize| model.read_word(ring, index * model.word_size);
    let size_at = |index: usize| {
        let bits = model.byte_order.read_u32(ring, index * model.word_size)?;
        (1..=MAX_SIZE_BITS).contains(&bits).then(|| 1_u64 << bits)
    };
    // Both ids start out one below minus the count. Their top bits are cleared, and more of them in some releases.
    let low_bits = |id: u64| (id << STATE_BITS) as u32;
    if low_bits(word(3)?) != low_bits(!size_at(0)?) || word(3) != word(4) {
        return None;
    }
    DESCRIPTOR_RING_WORDS.into_iter().find(|&start| {
        let first_position = size_at(start).map(|size| model.truncate(size.wrapping_neg()));
        first_position.is_some() && [word(start + 2), word(start + TEXT_RING_WORDS - 1)] == [first_position; 2]
    })
}

/// Finds the variable `prb`, which points to the ring buffer that the kernel starts with.
pub fn find_pointer(vmlinux: &Vmlinux<'_>) -> Option<u64> {
    let model = vmlinux.arch().data_model();
    let data = vmlinux.section(".data")?;
    let ring_at = |address: u64| data.bytes.get(usize::try_from(address.checked_sub(data.address)?).ok()?..);
    let index = model
        .words(data.bytes)
        .position(|word| ring_at(word).and_then(|ring| start_of_text_ring(model, ring)).is_some())?;
    Some(data.address + (index * model.word_size) as u64)
}

pub fn infer(finder: &SiteFinder<'_>, inferred: &mut Inferred) -> Option<()> {
    let model = finder.arch.data_model();
    let ring = MemoryReader::new(finder.vmlinux, model).read_word(finder.symbols.address(linux::LOG_POINTER)?)?;
    let word = model.word_size as u64;
    let text_ring = start_of_text_ring(model, finder.vmlinux.bytes_from(ring))? as u64 * word;

    // `prb_init` writes to the last element of each of its arrays, and here they have two.
    let (descriptors, infos) = (pointer_argument(3), pointer_argument(5));
    let accesses = finder.accesses("prb_init", &[pointer_argument(0), pointer_argument(1), 1, descriptors, 1, infos]);
    let element_size = |array| {
        let writes = accesses.iter().filter(|access| access.is_write);
        writes.filter_map(|access| access.offset_from(array)).filter(|&offset| offset != 0).min()
    };
    inferred.add("prb_desc", [(SIZE, element_size(descriptors)?)]);
    inferred.add("printk_info", [(SIZE, element_size(infos)?)]);

    // These members have been the first of their structures since the ring buffer came.
    inferred.add("prb_desc", [("state_var", 0), ("text_blk_lpos.begin", word), ("text_blk_lpos.next", 2 * word)]);
    inferred.add("printk_info", [("seq", 0), ("ts_nsec", 8), ("text_len", 16)]);
    inferred.add("prb_reserved_entry", [("id", 2 * word)]);
    inferred.add(
        "printk_ringbuffer",
        [
            ("desc_ring.count_bits", 0),
            ("desc_ring.descs", word),
            ("desc_ring.infos", 2 * word),
            ("text_data_ring.size_bits", text_ring),
            ("text_data_ring.data", text_ring + word),
        ],
    );
    Some(())
}
