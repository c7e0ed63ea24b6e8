//! Time off the CPU is split at the wake-up, and an explanation follows the wakers.

use guestgraph_graph::builder::Position;
use guestgraph_graph::pattern::Pattern;
use guestgraph_graph::report::{self, Format, Sort};
use guestgraph_graph::why::{Explanation, Wait};
use guestgraph_graph::{Architecture, Error, FileStore, Header, Kind, Nanos, Selection, Spacing, Window, replay};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::runs::{FUNCTIONS, NO_CHECKPOINTS, open, step, write};
use crate::{Guest, Saved, repeatable};

const MS: u64 = 1_000_000;
const US: u64 = 1000;

impl Guest {
    fn switch_to(&mut self, task: u32, comm: &'static [u8]) {
        let (at, identity) = (self.at(0), self.identity());
        if self.follows_stacks {
            self.builder.switch_out_with_stack(&at, identity, &mut self.sink);
        } else {
            self.builder.switch_out(&at, &mut self.sink);
        }
        (self.task, self.comm) = (task, comm);
        self.builder.switch_in(&Position { task: guestgraph_graph::TaskId(task), ..at }, &mut self.sink);
    }

    fn wake(&mut self, task: u32) {
        let (at, identity) = (self.at(0), self.identity());
        if self.follows_stacks {
            self.builder.record_stack(&at, identity, &mut self.sink);
        }
        self.builder.add_record(&at, identity, Kind::Wakeup(100 + task), &mut self.sink);
    }

    /// Enters these functions, each inside the one before.
    fn enter_all(&mut self, functions: &str, first_slot: u64) {
        (0..).zip(functions.split(' ')).for_each(|(depth, name)| self.enter(name, first_slot - 10 * depth, depth));
    }
}

/// `fsync` waits for a journal, which waits 20 ms for a disk. Once it is woken, a hog has the CPU for 5 ms.
fn slow_fsync(header: Header, roots: &[&'static str]) -> Saved {
    let mut guest = Guest::with_store(None, &Architecture::X86_64, header, FileStore::new);
    guest.roots = roots.into();
    guest.leaf("fsync", 100);
    guest.enter_all("fsync log_wait_commit schedule", 100);
    guest.switch_to(2, b"jbd2");
    guest.enter_all("commit wait_on_buffer io_schedule schedule", 100);
    guest.switch_to(3, b"hog");
    guest.enter("spin", 100, 1);
    guest.time += 20 * MS;
    guest.irq = true;
    guest.enter_all("__common_interrupt handle_edge_irq disk_done end_io try_to_wake_up", 90);
    guest.wake(2);
    guest.exit(90);
    guest.irq = false;
    guest.switch_to(2, b"jbd2");
    guest.exit(90);
    guest.enter_all("__wake_up try_to_wake_up", 90);
    guest.wake(1);
    guest.exit(90);
    guest.switch_to(3, b"hog");
    guest.time += 5 * MS;
    guest.switch_to(1, b"sh");
    guest.exit(100);
    guest.finish()
}

fn with_wakeups() -> Header {
    Header { wakeups: true, ..Header::default() }
}

fn explain(saved: &Saved, function: &str, at: Option<u64>) -> Result<Explanation, Error> {
    Explanation::of(&saved.open(), &Selection::default(), &[Pattern::new(function)], at.map(Nanos))
}

const EXPLANATION: &str = "\
fsync in sh-101 took 25.025 ms, from 0.000003s, out of 2 calls
    running          4.000 us   0.0%  most in schedule, fsync, log_wait_commit
    in interrupts    0.000 us   0.0%
    runnable         5.003 ms  20.0%
    blocked         20.018 ms  80.0%

25.021 ms waiting in log_wait_commit
    at schedule < log_wait_commit < fsync
    woken after 20.018 ms by jbd2-102 in commit
        at try_to_wake_up < __wake_up < commit
        20.009 ms waiting in wait_on_buffer
            at schedule < io_schedule < wait_on_buffer < commit
            woken after 20.007 ms by an interrupt in disk_done
                at try_to_wake_up < end_io < disk_done < handle_edge_irq < __common_interrupt
    then runnable for 5.003 ms, while its CPU ran hog-103 for 5.001 ms, jbd2-102 for 2.000 us
";

#[test]
fn explanation_follows_a_wait_to_its_waker_and_on_to_an_interrupt() {
    assert_eq!(explain(&slow_fsync(with_wakeups(), &[]), "fsync", None).unwrap().to_string(), EXPLANATION);
}

#[test]
fn stacks_of_wakers_give_the_same_explanation_without_their_calls() {
    let saved = slow_fsync(Header { wakers: true, ..with_wakeups() }, &["fsync"]);
    assert_eq!(saved.outline(), "fsync fsync .log_wait_commit? ..schedule?");
    assert_eq!(explain(&saved, "fsync", None).unwrap().to_string(), EXPLANATION);
}

#[test]
fn chain_goes_through_a_worker_that_has_been_idle_since_before_recording() {
    for wakers in [false, true] {
        let mut guest =
            Guest::with_store(None, &Architecture::X86_64, Header { wakers, ..with_wakeups() }, FileStore::new);
        guest.roots.extend(wakers.then_some("fsync"));
        guest.enter_all("fsync schedule", 100);
        guest.switch_to(3, b"swapper");
        guest.time += 9 * MS;
        guest.irq = true;
        guest.enter("disk_done", 100, 1);
        guest.wake(2);
        guest.irq = false;
        guest.switch_to(2, b"kworker");
        guest.enter("end_io_work", 100, 1);
        guest.time += MS;
        guest.wake(1);
        guest.switch_to(1, b"sh");
        guest.exit(100);

        let worker = explain(&guest.finish(), "fsync", None).unwrap().waits.remove(0).waker.unwrap();
        let idle = &worker.waits[0];
        assert_eq!((idle.blocked_ns, idle.runnable_ns), (Some(9 * MS + 2 * US), Some(US)), "{worker:?}");
        assert!(idle.waker.as_ref().is_some_and(|waker| waker.irq && waker.stack == ["disk_done"]));
    }
}

#[test]
fn without_wakeups_nothing_is_called_runnable_or_blocked() {
    let saved = slow_fsync(Header::default(), &["fsync"]);
    let explanation = explain(&saved, "fsync", None).unwrap();
    assert_eq!((explanation.off_cpu_ns, explanation.runnable_ns, explanation.blocked_ns), (25_021 * US, None, None));
    assert!(explanation.to_string().contains("25.021 ms off the CPU in log_wait_commit"));
    assert!(
        saved.replay(replay::Style { split_time: true, ..replay::Style::default() }).contains("25021.000 us off CPU")
    );
}

#[test]
fn time_chooses_the_call_and_a_time_between_calls_names_the_nearest() {
    let saved = slow_fsync(with_wakeups(), &[]);
    assert_eq!([1500, 10 * MS].map(|at| explain(&saved, "fsync", Some(at)).unwrap().start_ns), [1000, 3000]);
    let message = explain(&saved, "disk_done", Some(MS)).unwrap_err().to_string();
    assert!(message.ends_with("at that time; the nearest lasts from 0.020015s to 0.020019s"), "{message}");
}

#[test]
fn report_and_replay_tell_runnable_from_blocked() {
    let saved = slow_fsync(with_wakeups(), &[]);
    let text = saved.replay(replay::Style { split_time: true, timestamps: true, ..replay::Style::default() });
    let line = text.lines().rfind(|line| line.contains("/* fsync */")).unwrap();
    assert!(
        line.starts_with("    0.025028 |  0)")
            && line.ends_with("/* 20018.000 us blocked */ /* 5003.000 us runnable */"),
        "{line}"
    );

    let table = |format| {
        let (mut table, mut out) =
            (report::functions(&saved.open(), &Selection::default(), Sort::Runnable, false).unwrap(), Vec::new());
        table.truncate(1);
        table.write(format, &mut out).unwrap();
        String::from_utf8(out).unwrap()
    };
    assert!(table(Format::Csv).ends_with(",schedule,5005000,40025000\n"), "{}", table(Format::Csv));
    assert!(table(Format::Text).ends_with("5.005 ms  40.025 ms  schedule\n"), "{}", table(Format::Text));
}

#[test]
fn window_that_has_dropped_a_wakeup_still_splits_the_wait_there() {
    let mut guest = Guest::with_store(None, &Architecture::X86_64, with_wakeups(), |file| Window::new(1).store(file));
    guest.enter("read", 100, 1);
    guest.switch_to(2, b"writer");
    guest.time += 7 * MS;
    guest.wake(1);
    guest.sink.writer.flush();
    guest.time += 2 * MS;
    guest.switch_to(1, b"sh");
    guest.exit(100);
    let saved = guest.finish();
    assert_eq!(saved.calls()[0]["runnable_ns"], 2 * MS + US);
    let explanation = explain(&saved, "read", None).unwrap();
    assert_eq!((explanation.runnable_ns, explanation.before_window_ns), (Some(2 * MS + US), 7 * MS + 2 * US));
}

#[test]
fn task_that_ran_instead_has_the_name_that_it_took_after_it_got_the_cpu() {
    let mut guest = Guest::with_store(None, &Architecture::X86_64, with_wakeups(), FileStore::new);
    guest.enter("read", 100, 1);
    guest.switch_to(2, b"sh");
    guest.leaf("execve", 100);
    guest.comm = b"hog";
    guest.wake(1);
    guest.time += 5 * MS;
    // It is in no call, so nothing says when it leaves the CPU.
    guest.switch_to(1, b"sh");
    guest.exit(100);
    let explanation = explain(&guest.finish(), "read", None).unwrap();
    assert_eq!(explanation.waits[0].ran_instead[0].who.to_string(), "hog-102");
}

fn assert_inside(waits: &[Wait], window: std::ops::Range<u64>) {
    for wait in waits {
        assert!(window.start <= wait.start_ns && wait.start_ns + wait.dur_ns <= window.end);
        assert_eq!(wait.blocked_ns.unwrap() + wait.runnable_ns.unwrap(), wait.dur_ns);
        assert!(wait.ran_instead.iter().map(|rival| rival.dur_ns).sum::<u64>() <= wait.runnable_ns.unwrap());
        wait.waker.iter().for_each(|waker| assert_inside(&waker.waits, wait.start_ns..waker.time_ns));
    }
}

proptest! {
    #![proptest_config(repeatable(200))]

    /// The store pairs wake-ups with waits for the other views, and an explanation does so by itself.
    #[test]
    fn parts_sum_to_the_duration_and_agree_with_the_other_views(steps in vec(step(), 200..500), records in 1..60usize) {
        let saved = Saved { bytes: write(&steps, Spacing { records, size_ratio: 0 }) };
        let (divided, whole, calls) = (open(saved.bytes.clone(), 3), open(write(&steps, NO_CHECKPOINTS), 1), saved.calls());
        for function in FUNCTIONS {
            let explain = |trace| Explanation::of(trace, &Selection::default(), &[Pattern::new(function)], None).unwrap();
            let found = explain(&divided);
            let (runnable_ns, blocked_ns) = (found.runnable_ns.unwrap(), found.blocked_ns.unwrap());
            prop_assert_eq!(found.running_ns + found.irq_ns + runnable_ns + blocked_ns, found.dur_ns);
            prop_assert_eq!(found.waits.iter().map(|wait| wait.dur_ns).sum::<u64>(), found.off_cpu_ns);
            assert_inside(&found.waits, found.start_ns..u64::MAX);

            let own = calls.iter().filter(|call| call["fn"] == function);
            prop_assert_eq!(own.clone().map(|call| call["dur_ns"].as_u64()).max().flatten(), Some(found.dur_ns));
            prop_assert!(own.clone().any(|call| call["dur_ns"] == found.dur_ns && call["runnable_ns"] == runnable_ns));
            prop_assert_eq!(serde_json::to_value(found).unwrap(), serde_json::to_value(explain(&whole)).unwrap());
        }
    }
}
