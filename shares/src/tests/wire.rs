//! Requests as a guest's drivers send them, and bytes that no driver would send.

use fuse_backend_rs::abi::fuse_abi::Opcode;
use rs9p::serialize::{read_msg, write_msg};
use rs9p::{Data, FCall, Msg};

use super::Site;
use crate::process::Speaker;
use crate::{Protocol, Writes};

const FUSE_REPLY_HEADER_BYTES: usize = 16;

fn ninep_request(body: FCall) -> Vec<u8> {
    let mut request = vec![0; 4];
    write_msg(&mut request, &Msg { tag: 7, body }).unwrap();
    let size = request.len() as u32;
    request[..4].copy_from_slice(&size.to_le_bytes());
    request
}

fn fuse_request(opcode: Opcode, node: u64, body: &[u8]) -> Vec<u8> {
    let (length, unique, caller) = (40 + body.len() as u32, 7_u64, [0; 16]);
    [
        &length.to_le_bytes()[..],
        &(opcode as u32).to_le_bytes(),
        &unique.to_le_bytes(),
        &node.to_le_bytes(),
        &caller,
        body,
    ]
    .concat()
}

fn walk(newfid: u32, names: &[&str]) -> FCall {
    FCall::TWalk { fid: 0, newfid, wnames: names.iter().map(|&name| name.into()).collect() }
}

fn attach() -> FCall {
    FCall::TAttach { fid: 0, afid: rs9p::NOFID, uname: "root".into(), aname: "/".into(), n_uname: 0 }
}

#[test]
fn ninep_reads_a_file_and_walks_nowhere_but_down() {
    let site = Site::new();
    let mut speaker = Speaker::new(&site.export(Writes::ToHost), Protocol::NineP).unwrap();
    let mut call = |body| read_msg(&mut &speaker.answer(&mut ninep_request(body)).unwrap()[4..]).unwrap().body;
    let error = |number: i32| FCall::RlError { ecode: number.cast_unsigned() };
    call(attach());
    call(walk(1, &["sub", "deep"]));
    call(FCall::TlOpen { fid: 1, flags: 0 });
    assert_eq!(
        call(FCall::TRead { fid: 1, offset: 7, count: u32::MAX }),
        FCall::RRead { data: Data("sub/deep".into()) }
    );

    assert_eq!(call(walk(2, &["..", "outside"])), error(libc::EINVAL));
    assert!(matches!(call(walk(2, &["sub", "..", ".."])), FCall::RWalk { wqids } if wqids.len() == 1));
    assert_eq!(call(FCall::TlOpen { fid: 2, flags: 0 }), error(libc::EBADF));
}

#[test]
fn fuse_gives_an_error_for_the_parent_and_no_reply_to_a_forget() {
    let site = Site::new();
    let mut speaker = Speaker::new(&site.export(Writes::ToHost), Protocol::Fuse).unwrap();
    let mut call = |opcode, node, body: &[u8]| speaker.answer(&mut fuse_request(opcode, node, body)).unwrap().to_vec();
    let reply = call(Opcode::Lookup, 1, b"sub\0");
    let sub = u64::from_le_bytes(*reply[FUSE_REPLY_HEADER_BYTES..].first_chunk().unwrap());
    assert_eq!(call(Opcode::Lookup, sub, b"..\0")[4..8], (-libc::EINVAL).to_le_bytes());
    assert_eq!(call(Opcode::Forget, sub, &1_u64.to_le_bytes()), []);
    assert_eq!(call(Opcode::Lookup, sub, b"deep\0")[4..8], (-libc::EBADF).to_le_bytes());
}

#[test]
fn damaged_requests_neither_end_the_server_nor_touch_what_is_outside() {
    let fuse = [
        fuse_request(Opcode::Lookup, 1, b"file\0"),
        fuse_request(Opcode::Open, 2, &[2, 0, 0, 0, 0, 0, 0, 0]),
        fuse_request(Opcode::Read, 2, &[&[1][..], &[0; 15], &[9], &[0; 23]].concat()),
        fuse_request(Opcode::Write, 2, &[&[1][..], &[0; 15], &[1], &[0; 24]].concat()),
        fuse_request(Opcode::Readdir, 1, &[&[0; 16][..], &[200], &[0; 23]].concat()),
        fuse_request(Opcode::Rename, 1, b"\x01\0\0\0\0\0\0\0x\0./outside\0"),
    ];
    let ninep = [
        attach(),
        walk(1, &["file"]),
        FCall::TlOpen { fid: 1, flags: 2 },
        FCall::TRead { fid: 1, offset: 0, count: 9 },
        FCall::TReadDir { fid: 0, offset: 0, count: 200 },
        FCall::TUnlinkAt { dirfd: 0, name: "x./outside/secret".into(), flags: 0 },
    ];
    for (protocol, requests) in [(Protocol::Fuse, fuse), (Protocol::NineP, ninep.map(ninep_request))] {
        for writes in [Writes::Refused, Writes::ToMemory(1 << 20)] {
            let site = Site::new();
            let mut speaker = Speaker::new(&site.export(writes), protocol).unwrap();
            for request in &requests {
                for index in 0..request.len() {
                    speaker.answer(&mut request[..index].to_vec()).unwrap();
                    for byte in [0, 1, b'.', 0x7f, 0xff] {
                        let mut damaged = request.clone();
                        damaged[index] = byte;
                        speaker.answer(&mut damaged).unwrap();
                    }
                }
                assert!(!speaker.answer(&mut request.clone()).unwrap().is_empty());
            }
            for name in ["inside/file", "outside/secret"] {
                assert_eq!(std::fs::read_to_string(site.path(name)).unwrap(), name);
            }
        }
    }
}
