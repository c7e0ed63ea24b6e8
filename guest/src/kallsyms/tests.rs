//! Synthetic tables, for the layouts that the Debian kernels in the end-to-end tests do not have.

use super::*;

const TEXT: u64 = 0xffff_ffff_8100_0000;
const RODATA: u64 = TEXT + 0x10_0000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Encoding {
    Absolute,
    AbsolutePerCpu,
    FromBase,
    PlaceRelative,
}

fn symbols(encoding: Encoding) -> Vec<Symbol> {
    let per_cpu = (encoding == Encoding::AbsolutePerCpu).then(|| (0x40, "current_task".to_owned()));
    let fixed = [(TEXT, "_stext".to_owned()), (TEXT, "long_".repeat(60))];
    let many = (1..600).map(|n| (TEXT + 16 * n, format!("function_{n}")));
    per_cpu.into_iter().chain(fixed).chain(many).map(|(address, name)| Symbol { address, name }).collect()
}

fn table(symbols: &[Symbol], encoding: Encoding, addresses_last: bool, name_order: bool) -> Vec<u8> {
    let alignment = if encoding == Encoding::PlaceRelative { 4 } else { 8 };
    let array = |data: &mut Vec<u8>, bytes: Vec<u8>| {
        data.resize(data.len().next_multiple_of(alignment), 0);
        data.extend(bytes);
    };
    let addresses = |data: &mut Vec<u8>| {
        array(data, Vec::new());
        for &Symbol { address, .. } in symbols {
            let offset = match encoding {
                Encoding::Absolute => {
                    data.extend(address.to_le_bytes());
                    continue;
                }
                Encoding::AbsolutePerCpu if address < TEXT => address,
                Encoding::AbsolutePerCpu => (TEXT - 1).wrapping_sub(address),
                Encoding::FromBase => address - TEXT,
                Encoding::PlaceRelative => address.wrapping_sub(RODATA + data.len() as u64),
            };
            data.extend((offset as u32).to_le_bytes());
        }
        if matches!(encoding, Encoding::AbsolutePerCpu | Encoding::FromBase) {
            array(data, TEXT.to_le_bytes().into());
        }
    };
    let token = |code: u8| match code {
        1 => b"function_".to_vec(),
        _ if code.is_ascii_graphic() => vec![code],
        _ => b"unused".to_vec(),
    };

    // A decoy comes first: digits that are not in a token table.
    let mut data = [DIGIT_TOKENS, &[0; 301]].concat();
    if !addresses_last {
        addresses(&mut data);
    }
    array(&mut data, (symbols.len() as u32).to_le_bytes().into());
    let (mut names, mut markers) = (Vec::new(), Vec::new());
    for (index, symbol) in symbols.iter().enumerate() {
        if index % 256 == 0 {
            markers.extend((names.len() as u32).to_le_bytes());
        }
        let packed = format!("T{}", symbol.name.replace("function_", "\x01"));
        match packed.len() {
            len @ ..0x80 => names.push(len as u8),
            len => names.extend([len as u8 | 0x80, (len >> 7) as u8]),
        }
        names.extend(packed.bytes());
    }
    array(&mut data, names);
    array(&mut data, markers);
    if name_order {
        array(&mut data, (0..symbols.len() as u32).flat_map(|n| n.to_be_bytes().into_iter().skip(1)).collect());
    }
    let (mut strings, mut index) = (Vec::new(), Vec::new());
    for code in 0..=255 {
        index.extend((strings.len() as u16).to_le_bytes());
        strings.extend(token(code).into_iter().chain([0]));
    }
    array(&mut data, strings);
    array(&mut data, index);
    if addresses_last {
        addresses(&mut data);
    }
    data.extend([0x55; 64]);
    data
}

fn recovered(data: &[u8]) -> Option<Vec<Symbol>> {
    recover(data, RODATA, |address| (TEXT..RODATA).contains(&address)).map(|table| table.0)
}

#[test]
fn every_layout_is_recovered() {
    for (encoding, addresses_last, name_order) in [
        (Encoding::Absolute, false, false),
        (Encoding::AbsolutePerCpu, false, false),
        (Encoding::AbsolutePerCpu, false, true),
        (Encoding::AbsolutePerCpu, true, false),
        (Encoding::FromBase, false, false),
        (Encoding::FromBase, true, false),
        (Encoding::PlaceRelative, true, false),
    ] {
        let symbols = symbols(encoding);
        let found = recovered(&table(&symbols, encoding, addresses_last, name_order));
        assert!(found == Some(symbols), "{encoding:?}, addresses last: {addresses_last}, name order: {name_order}");
    }
}

#[test]
fn a_table_that_is_cut_short_gives_nothing() {
    let data = table(&symbols(Encoding::FromBase), Encoding::FromBase, true, false);
    for len in (0..data.len() - 72).step_by(37) {
        assert!(recovered(&data[..len]).is_none(), "cut at {len}");
    }
}
