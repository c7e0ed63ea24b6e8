//! Perfetto's protobuf messages, with only the fields that the export uses.

/// The key of a packet in a trace: field 1, length-delimited.
pub const PACKET_KEY: u8 = 0x0a;

// The values of `TrackEvent::kind`.
pub const SLICE_BEGIN: i32 = 1;
pub const SLICE_END: i32 = 2;
pub const INSTANT: i32 = 3;

// The bits of `Packet::flags`, which concern the interned names.
pub const STATE_CLEARED: u32 = 1;
pub const NEEDS_STATE: u32 = 2;

#[derive(prost::Message)]
pub struct Packet {
    #[prost(message, optional, tag = "1")]
    pub ftrace: Option<FtraceBundle>,
    #[prost(uint64, optional, tag = "8")]
    pub timestamp: Option<u64>,
    #[prost(uint32, tag = "10")]
    pub sequence: u32,
    #[prost(message, optional, tag = "11")]
    pub event: Option<TrackEvent>,
    #[prost(message, optional, tag = "12")]
    pub interned: Option<Interned>,
    #[prost(uint32, tag = "13")]
    pub flags: u32,
    #[prost(message, optional, tag = "45")]
    pub system: Option<SystemInfo>,
    #[prost(message, optional, tag = "60")]
    pub track: Option<Track>,
}

#[derive(prost::Message)]
pub struct TrackEvent {
    #[prost(message, repeated, tag = "4")]
    pub annotations: Vec<Annotation>,
    #[prost(int32, tag = "9")]
    pub kind: i32,
    #[prost(uint64, tag = "10")]
    pub name: u64,
    #[prost(uint64, tag = "11")]
    pub track: u64,
    #[prost(fixed64, optional, tag = "47")]
    pub begins_flow: Option<u64>,
    #[prost(fixed64, optional, tag = "48")]
    pub ends_flow: Option<u64>,
}

#[derive(prost::Message)]
pub struct Annotation {
    #[prost(bool, optional, tag = "2")]
    pub flag: Option<bool>,
    #[prost(uint64, optional, tag = "3")]
    pub unsigned: Option<u64>,
    #[prost(int64, optional, tag = "4")]
    pub number: Option<i64>,
    #[prost(string, optional, tag = "6")]
    pub text: Option<String>,
    #[prost(string, tag = "10")]
    pub name: String,
}

#[derive(prost::Message)]
pub struct SystemInfo {
    #[prost(message, optional, tag = "1")]
    pub utsname: Option<Utsname>,
}

#[derive(prost::Message)]
pub struct Utsname {
    #[prost(string, tag = "1")]
    pub system: String,
    #[prost(string, tag = "3")]
    pub release: String,
}

// In the messages of ftrace's events, a field that can be 0 is optional, so that it is written all the same.

#[derive(prost::Message)]
pub struct FtraceBundle {
    #[prost(uint32, optional, tag = "1")]
    pub cpu: Option<u32>,
    #[prost(message, repeated, tag = "2")]
    pub events: Vec<FtraceEvent>,
}

#[derive(prost::Message)]
pub struct FtraceEvent {
    #[prost(uint64, tag = "1")]
    pub timestamp: u64,
    #[prost(uint32, optional, tag = "2")]
    pub pid: Option<u32>,
    #[prost(message, optional, tag = "4")]
    pub switch: Option<Switch>,
    #[prost(message, optional, tag = "17")]
    pub wakeup: Option<Wakeup>,
    #[prost(message, optional, tag = "20")]
    pub waking: Option<Wakeup>,
}

#[derive(prost::Message)]
pub struct Switch {
    #[prost(string, tag = "1")]
    pub prev_comm: String,
    #[prost(int32, optional, tag = "2")]
    pub prev_pid: Option<i32>,
    #[prost(int32, tag = "3")]
    pub prev_prio: i32,
    #[prost(int64, optional, tag = "4")]
    pub prev_state: Option<i64>,
    #[prost(string, tag = "5")]
    pub next_comm: String,
    #[prost(int32, optional, tag = "6")]
    pub next_pid: Option<i32>,
    #[prost(int32, tag = "7")]
    pub next_prio: i32,
}

#[derive(prost::Message)]
pub struct Wakeup {
    #[prost(string, tag = "1")]
    pub comm: String,
    #[prost(int32, optional, tag = "2")]
    pub pid: Option<i32>,
    #[prost(int32, tag = "3")]
    pub prio: i32,
    #[prost(int32, optional, tag = "5")]
    pub target_cpu: Option<i32>,
}

#[derive(prost::Message)]
pub struct Interned {
    #[prost(message, repeated, tag = "2")]
    pub names: Vec<EventName>,
}

#[derive(prost::Message)]
pub struct EventName {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(string, tag = "2")]
    pub name: String,
}

#[derive(prost::Message)]
pub struct Track {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(string, optional, tag = "2")]
    pub name: Option<String>,
    #[prost(message, optional, tag = "4")]
    pub thread: Option<Thread>,
}

#[derive(prost::Message)]
pub struct Thread {
    #[prost(uint32, tag = "1")]
    pub pid: u32,
    #[prost(uint32, tag = "2")]
    pub tid: u32,
    #[prost(string, tag = "5")]
    pub name: String,
}
