//! The parsers against captures from Intel hardware. docs/contributing.md says where those come from.

use std::path::{Path, PathBuf};
use std::process::Command;

use guestgraph_bts::decode::{Packet, branch_stack};
use libtest_mimic::{Completion, Trial};

const SAMPLE: u32 = 9;
const AUXTRACE: u32 = 71;

pub fn trials() -> Vec<Trial> {
    let beside = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/data/branches");
    let trial = |name: &str, file: &str, test: fn(&Path)| {
        let path = std::env::var_os("GUESTGRAPH_CAPTURES").map_or_else(beside, PathBuf::from).join(file);
        Trial::ignorable_test(format!("captures::{name}"), move || {
            if !path.exists() {
                return Ok(Completion::ignored_with(format!("{} is missing", path.display())));
            }
            test(&path);
            Ok(Completion::Completed)
        })
    };
    vec![
        trial("lbr_samples_equal_the_published_decode", "lbr.perf.data", lbr),
        trial("pt_packets_equal_those_that_perf_prints", "pt.perf.data", pt),
    ]
}

fn word(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(*bytes[at..].first_chunk().unwrap())
}

/// The body of each record of this kind in a `perf.data`, or for AUX data what follows the record.
fn records(file: &[u8], wanted: u32) -> Vec<&[u8]> {
    let (mut rest, mut found) = (&file[word(file, 40) as usize..][..word(file, 48) as usize], Vec::new());
    while !rest.is_empty() {
        let (kind, size) = (word(rest, 0) as u32, (word(rest, 0) >> 48) as usize);
        let body = if kind == AUXTRACE { size..size + word(rest, 8) as usize } else { 8..size };
        found.extend((kind == wanted).then(|| &rest[body.clone()]));
        rest = &rest[body.end..];
    }
    found
}

fn lbr(path: &Path) {
    let file = std::fs::read(path).unwrap();
    let sample_type = word(&file, word(&file, 24) as usize + 24);
    let mut rows = vec!["sample\tfrom\tto\tmispredicted\tcycles".to_owned()];
    for (sample, body) in records(&file, SAMPLE).into_iter().enumerate() {
        let entries = branch_stack(sample_type, body).unwrap();
        rows.extend(
            entries.map(|it| format!("{sample}\t{:#x}\t{:#x}\t{}\t{}", it.from, it.to, it.mispredicted, it.cycles)),
        );
    }
    let expected = std::fs::read_to_string(path.with_file_name("lbr.expected.tsv")).unwrap();
    assert_eq!((rows.len(), rows), (417, expected.lines().map(String::from).collect()));
}

fn as_perf_prints(packet: Packet) -> String {
    let ip = |name, ip: guestgraph_bts::decode::Ip| match ip.after(0) {
        Some(_) => format!("{name} {:#x}", ip.payload),
        None => format!("{name} no ip"),
    };
    match packet {
        Packet::Tnt { bits, count } => {
            let letters: String = (0..count).rev().map(|bit| if bits >> bit & 1 != 0 { 'T' } else { 'N' }).collect();
            format!("TNT {letters} ({count})")
        }
        Packet::Tip(at) => ip("TIP", at),
        Packet::Enabled(at) => ip("TIP.PGE", at),
        Packet::Disabled(at) => ip("TIP.PGD", at),
        Packet::Fup(at) => ip("FUP", at),
        Packet::Pip { cr3, in_guest } => format!("PIP {:#x} (NR={})", cr3 >> 5, u8::from(in_guest)),
        Packet::Tsc(tsc) => format!("TSC {tsc:#x}"),
        Packet::Tma { crystal, fast } => format!("TMA CTC {crystal:#x} FC {fast:#x}"),
        Packet::Mtc(bits) => format!("MTC {bits:#x}"),
        Packet::Cbr(ratio) => format!("CBR {ratio:#x}"),
        Packet::Exec(mode) => format!("MODE.Exec IF:{} {}", mode >> 2 & 1, [16, 64, 32, 64][usize::from(mode & 3)]),
        Packet::Tsx { inside, aborted } => format!("MODE.TSX TXAbort:{} InTX:{}", u8::from(aborted), u8::from(inside)),
        other => format!("{other:?}").to_uppercase(),
    }
}

fn pt(path: &Path) {
    let dump = Command::new("perf").args(["report", "-D", "-f", "-i"]).arg(path).output().expect("run scripts/setup");
    let dump = String::from_utf8_lossy(&dump.stdout);
    // `.  00000015:  99 01      MODE.Exec IF:0 64`. perf shows some padding, and folds the rest into the line before.
    let lines = dump.lines().filter(|line| line.starts_with(".  ") && line.get(11..12) == Some(":"));
    let expected: Vec<&str> = lines.map(|line| line[62..].trim()).filter(|&text| text != "PAD").collect();

    let (file, mut found) = (std::fs::read(path).unwrap(), Vec::new());
    for mut bytes in records(&file, AUXTRACE) {
        found.extend(
            std::iter::from_fn(|| Packet::take(&mut bytes)).filter(|&it| it != Packet::Pad).map(as_perf_prints),
        );
        assert!(bytes.is_empty());
    }
    assert_eq!(found.iter().zip(&expected).find(|(ours, theirs)| ours != theirs), None);
    assert!(found.len() == expected.len() && found.len() > 80_000);
}
