//! Recovers the symbol table that Linux embeds in itself, which nothing points to once the ELF symbols are stripped.
//!
//! Its arrays lie one after another in read-only data:
//!
//! ```text
//! [addresses] count names markers [name order] tokens token-index [addresses]
//! ```
//!
//! The addresses moved from the front to the back in Linux 6.4, and have had four encodings. Distributions backport
//! such changes, so nothing here goes by version: every layout is tried, and only a consistent one is accepted.

use memchr::memmem;

use crate::symbols::{Symbol, SymbolTable};

/// Every digit stands for itself, so this is in every token table.
const DIGIT_TOKENS: &[u8] = b"0\x001\x002\x003\x004\x005\x006\x007\x008\x009\0";
/// A marker holds the offset of every 256th name.
const NAMES_PER_MARKER: usize = 256;
const MAX_SYMBOLS: usize = 1 << 22;
/// The arrays are aligned to 8 bytes, or to 4 in kernels whose addresses are place-relative.
const ALIGNMENTS: [usize; 2] = [8, 4];

/// Searches `data`, which is linked at `address`. `is_code` tells where `_stext` can be.
pub fn recover(data: &[u8], address: u64, is_code: impl Fn(u64) -> bool) -> Option<SymbolTable> {
    memmem::find_iter(data, DIGIT_TOKENS).find_map(|digits| {
        let tokens = Tokens::around(data, digits)?;
        let (count_at, names) = find_names(data, &tokens)?;
        let text = names.iter().position(|name| name == "_stext")?;
        let addresses = address_candidates(data, address, count_at, tokens.end, names.len())
            .find(|addresses| addresses.is_sorted() && is_code(addresses[text]))?;
        Some(SymbolTable(addresses.into_iter().zip(names).map(|(address, name)| Symbol { address, name }).collect()))
    })
}

fn number<const N: usize>(data: &[u8], at: usize) -> Option<u64> {
    let mut bytes = [0; 8];
    bytes[..N].copy_from_slice(data.get(at..)?.first_chunk::<N>()?);
    Some(u64::from_le_bytes(bytes))
}

/// The 256 strings that names are spelled in.
struct Tokens<'a> {
    strings: Vec<&'a [u8]>,
    start: usize,
    /// The end of the index.
    end: usize,
}

impl<'a> Tokens<'a> {
    fn around(data: &'a [u8], digits: usize) -> Option<Self> {
        let after = 255 - usize::from(b'0');
        let strings_end = digits + memchr::memchr_iter(0, &data[digits..]).nth(after)? + 1;
        ALIGNMENTS.into_iter().find_map(|alignment| {
            let index = strings_end.next_multiple_of(alignment);
            let offset = |token: usize| number::<2>(data, index + 2 * token).map(|offset| offset as usize);
            let start = digits.checked_sub(offset(b'0'.into())?)?;
            let mut strings = Vec::new();
            let mut expected = 0;
            for (token, string) in data[start..strings_end].split(|&byte| byte == 0).take(256).enumerate() {
                (offset(token)? == expected).then_some(())?;
                expected += string.len() + 1;
                strings.push(string);
            }
            (strings.len() == 256).then_some(Self { strings, start, end: index + 2 * 256 })
        })
    }
}

/// Finds the count, and reads the names after it.
fn find_names(data: &[u8], tokens: &Tokens<'_>) -> Option<(usize, Vec<String>)> {
    let data = &data[..tokens.start];
    (0..data.len() / 4).rev().map(|word| 4 * word).find_map(|count_at| {
        let count = number::<4>(data, count_at)? as usize;
        (NAMES_PER_MARKER + 1..MAX_SYMBOLS).contains(&count).then_some(())?;
        let packed = ALIGNMENTS.into_iter().find_map(|alignment| {
            let padding = data.get(count_at + 4..count_at + alignment)?;
            padding.iter().all(|&byte| byte == 0).then_some(())?;
            packed_names(data, count_at + alignment, count, tokens, alignment)
        })?;
        let spell = |name: &[u8]| {
            // The first letter is the symbol's type.
            let letters = name.iter().flat_map(|&token| tokens.strings[usize::from(token)]).skip(1);
            letters.map(|&letter| char::from(letter)).collect()
        };
        Some((count_at, packed.into_iter().map(spell).collect()))
    })
}

/// Splits `count` names from `start` on, if they are names and the markers after them agree.
fn packed_names<'a>(
    data: &'a [u8],
    start: usize,
    count: usize,
    tokens: &Tokens<'_>,
    alignment: usize,
) -> Option<Vec<&'a [u8]>> {
    let (mut names, mut markers) = (Vec::new(), Vec::new());
    let mut at = start;
    for index in 0..count {
        let marker = (at - start) as u64;
        let mut len = usize::from(*data.get(at)?);
        at += 1;
        if len & 0x80 != 0 {
            len = len & 0x7f | usize::from(*data.get(at)?) << 7;
            at += 1;
        }
        let name = data.get(at..at + len)?;
        let kind = tokens.strings[usize::from(*name.first()?)].first()?;
        (kind.is_ascii_alphabetic() || *kind == b'?').then_some(())?;
        at += len;
        names.push(name);
        if index % NAMES_PER_MARKER == 0 {
            markers.push(marker);
        }
    }
    let at = at.next_multiple_of(alignment);
    // Markers had 8 bytes before Linux 4.20.
    let agree = |width: usize| markers.iter().enumerate().all(|(i, &m)| number::<4>(data, at + width * i) == Some(m));
    (agree(4) || agree(8)).then_some(names)
}

/// The addresses under every layout and encoding that fits in `data`.
fn address_candidates(
    data: &[u8],
    address: u64,
    count_at: usize,
    index_end: usize,
    count: usize,
) -> impl Iterator<Item = Vec<u64>> {
    let padded = (4 * count).next_multiple_of(8);
    let offsets = move |at: usize, decode: &dyn Fn(usize, i32) -> u64| {
        let words = data.get(at..at + 4 * count)?.as_chunks().0.iter().enumerate();
        Some(words.map(|(index, word)| decode(at + 4 * index, i32::from_le_bytes(*word))).collect())
    };
    let with_base = [Some(index_end), count_at.checked_sub(padded + 8)].into_iter().flatten().flat_map(move |at| {
        let base = number::<8>(data, at + padded).unwrap_or(0);
        // With per-CPU symbols at absolute addresses, the others are negative and count down from the base.
        let split = move |_, offset: i32| match u64::try_from(offset) {
            Ok(absolute) => absolute,
            Err(_) => base.wrapping_add(u64::from((!offset).cast_unsigned())),
        };
        [offsets(at, &split), offsets(at, &|_, offset| base.wrapping_add(offset.cast_unsigned().into()))]
    });
    let place_relative =
        move || offsets(index_end, &|at, offset| (address + at as u64).wrapping_add_signed(offset.into()));
    let absolute =
        move || (0..count).map(|index| number::<8>(data, count_at.checked_sub(8 * (count - index))?)).collect();
    with_base.chain(std::iter::once_with(place_relative)).chain(std::iter::once_with(absolute)).flatten()
}

#[cfg(test)]
mod tests;
