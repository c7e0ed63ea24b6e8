//! Attaches the branch tracers that a run was launched with, and then carries out the requests of whoever controls it.

use guestgraph_bts::{self as bts, Source, Tracers};
use guestgraph_graph::End;
use guestgraph_tracer::{BranchTracers, Target, Tracer, filter_words};

use super::backend::Backend;
use super::monitor::Session;
use super::sources::Sources;
use crate::Error;
use crate::control::protocol::{Failure, Reply, Request};
use crate::control::{Inbox, Message, Status, TracerStatus, VcpuStatus};
use crate::sync::lock;

pub struct Controller<'a, 'run, B: Backend<'run>> {
    pub session: &'a Session<'run, B>,
    pub sources: Sources<'a>,
    /// The source that the run starts with.
    pub launch_source: Option<Source>,
    /// Whether the guest waits for a request before it goes on.
    pub is_held: bool,
}

impl<'run, B: Backend<'run>> Controller<'_, 'run, B> {
    /// Takes over a guest that is held where recording begins. Returns when `inbox` is closed, or at once without one.
    pub fn run(mut self, inbox: Option<&Inbox>) -> Result<(), Error> {
        if let (Some(source), Some(branches)) = (self.launch_source, &self.session.plan.branches) {
            let all_cpus: Vec<u16> = (0..self.session.plan.header.cpus).collect();
            self.attach(source, if branches.vcpus.is_empty() { &all_cpus } else { &branches.vcpus })?;
        }
        if !self.is_held {
            self.session.vm.set_held(false);
        }
        let Some(inbox) = inbox else { return Ok(()) };
        // A sender that has stopped waiting for its answer is no reason to end the run.
        inbox.serve(|message| match message {
            Message::Ask(request, reply_to) => _ = reply_to.send(self.answer(request).map_err(Failure::from)),
            Message::Tracers(cpu, reply_to) => _ = reply_to.send(self.share_tracers(cpu)),
            Message::Over => {}
        });
        Ok(())
    }

    /// Runs `job` on the tracer. Any vCPU that makes an exit meanwhile waits.
    fn with_tracer<R>(&self, job: impl FnOnce(&mut Tracer<'run, B::Target>) -> R) -> R {
        let mut lifecycle = lock(&self.session.lifecycle);
        job(lifecycle.tracer().expect("a controller starts only once there is a tracer"))
    }

    fn answer(&mut self, request: Request) -> Result<Reply, Error> {
        match request {
            Request::Attach { source, vcpu } => return Ok(Reply::Attached(self.choose_and_attach(source, vcpu)?)),
            Request::Detach { vcpu, id } => self.with_tracer(|tracer| tracer.detach(vcpu, id))?,
            Request::SetPaused { vcpu, pid, paused } => {
                self.with_tracer(|tracer| tracer.set_paused(vcpu, pid, paused))?
            }
            Request::Filter { filter, append } => self.with_tracer(|tracer| tracer.set_filter(filter, append))?,
            Request::Topics { mut calls, mut events } => {
                if let Some(tracing) = &self.session.plan.tracing {
                    calls.extend_from_slice(&tracing.fixed_calls);
                    events.extend_from_slice(&tracing.fixed_events);
                }
                self.with_tracer(|tracer| tracer.set_topics(calls, events))?;
            }
            Request::Flush | Request::Snapshot { .. } => {
                return Ok(Reply::Flushed(Box::new(lock(&self.session.lifecycle).snapshot())));
            }
            Request::Status => return Ok(Reply::Status(self.status())),
            Request::Go => {
                if !self.is_held {
                    return Err(Error::Control("the guest is not being held".into()));
                }
                self.is_held = false;
                self.session.vm.set_held(false);
            }
            Request::Stop => self.session.end(End::Stopped.into()),
        }
        Ok(Reply::Done)
    }

    /// Attaches a tracer to one vCPU or to all. With no `source`, it takes the one that is attached already, or the best.
    fn choose_and_attach(&mut self, source: Option<Source>, cpu: Option<u16>) -> Result<Vec<TracerStatus>, Error> {
        let cpus: Vec<u16> = self.with_tracer(|tracer| tracer.select_cpus(cpu))?.collect();
        let attached = self.with_tracer(|tracer| {
            cpus.iter().find_map(|&cpu| tracer.target().branch_tracers()[usize::from(cpu)].attached_source())
        });
        if let (Some(wanted), Some(running)) = (source, attached)
            && wanted != running
        {
            return Err(bts::Error::Clash { wanted, running }.into());
        }
        // Trying a source takes a while, so it is done without the tracer's lock.
        let source = self.sources.choose(source.or(attached))?;
        self.attach(source, &cpus)
    }

    /// Attaches a tracer to each of `cpus`, and describes the new tracers.
    fn attach(&self, source: Source, cpus: &[u16]) -> Result<Vec<TracerStatus>, Error> {
        self.with_tracer(|tracer| {
            // The new tracers are described before they have recorded anything.
            let _pause = tracer.target().pause();
            tracer.attach(source, cpus, self.session.plan.branch_buffer)?;
            // The ticks that empty the hardware have to come more often now.
            self.session.vm.request_tick();
            let newest = |&cpu: &u16| tracer.target().branch_tracers()[usize::from(cpu)].status().pop();
            Ok(cpus.iter().filter_map(newest).collect())
        })
    }

    fn share_tracers(&self, cpu: u16) -> Result<Tracers, Error> {
        self.with_tracer(|tracer| {
            tracer.select_cpus(Some(cpu))?;
            Ok(tracer.target().branch_tracers()[usize::from(cpu)].share())
        })
    }

    fn status(&self) -> Status {
        self.with_tracer(|tracer| {
            let (output, _) = tracer.output_and_log();
            let calls = output.counts().calls;
            let mut vcpus = Vec::new();
            for (vcpu, branch_tracers) in (0..).zip(tracer.target().branch_tracers()) {
                let recording = tracer.cpu_recording(vcpu);
                vcpus.push(VcpuStatus {
                    vcpu,
                    paused: recording.is_paused,
                    paused_pids: recording.paused_pids,
                    tracers: branch_tracers.status(),
                });
            }
            Status { held: self.is_held, filter: filter_words(tracer.filter()), calls, vcpus }
        })
    }
}
