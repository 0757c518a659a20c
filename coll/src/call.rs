//! One collective on one rank: its messages, its scratch memory, and its fault.
//!
//! A fault does not end an algorithm. The rank goes through the remaining steps and sends the fault in place of its
//! data, so every rank that depends on it fails too, and no request is left with a buffer.
#![expect(unsafe_code)]

use estafet_datatype::{Region, RegionMut, Scratch};

use crate::runtime::{Fault, Kind, Runtime};

/// Some of a team's ranks, in order, of which this rank is one.
#[derive(Clone, Copy)]
pub struct Ranks<'a> {
    pub len: usize,
    /// This rank's place among them.
    pub own: usize,
    /// Without it, they are all of the team's.
    pub list: Option<&'a [u32]>,
    /// A rank that stands in at a place.
    pub substitute: Option<(usize, u32)>,
}

impl Ranks<'_> {
    pub fn at(&self, place: usize) -> u32 {
        match self.substitute {
            Some((at, rank)) if at == place => rank,
            _ => self.list.map_or(place as u32, |list| list[place]),
        }
    }

    /// The ranks `distance` places on from this one, and as many back, in a ring.
    pub fn around(&self, distance: usize) -> (u32, u32) {
        (self.at((self.own + distance) % self.len), self.at((self.own + self.len - distance) % self.len))
    }
}

/// A request, and the rank at its other end. There is none for a receive that has been left out.
pub struct Pending<R: Runtime>(Option<R::Request>, u32);

pub struct Call<'a, R> {
    pub runtime: &'a R,
    pub kind: Kind,
    pub root: u32,
    pub fault: Option<Fault>,
    /// The tag of its messages, which differs from `kind` during the team's set-up.
    pub tag: Kind,
    /// The number of ranks in the team.
    pub size: usize,
    scratch: Vec<Scratch>,
}

impl<'a, R: Runtime> Call<'a, R> {
    #[inline(always)]
    pub fn new(runtime: &'a R, kind: Kind, root: u32, size: usize, fault: Option<Fault>) -> Self {
        Self { runtime, kind, root, fault, tag: kind, size, scratch: Vec::new() }
    }

    #[cold]
    pub fn fail(&mut self, fault: Fault) {
        self.fault.get_or_insert(fault);
    }

    /// Otherwise buffers may hold anything, and no operation of the caller's is run on them.
    #[inline(always)]
    pub fn is_sound(&self) -> bool {
        self.fault.is_none()
    }

    /// Room for `len` bytes, until the end of the collective.
    pub fn scratch(&mut self, len: usize) -> RegionMut {
        // SAFETY: this value outlives the algorithm, which finishes every request that it starts.
        unsafe { self.scratch.push_mut(Scratch::default()).room(len) }
    }

    /// Copies `from`, unless there has been a fault.
    pub fn copy(&self, into: RegionMut, from: Region) {
        if self.is_sound() {
            into.copy_from(from);
        }
    }

    pub fn start_send(&self, to: u32, data: Region) -> Pending<R> {
        let data = if self.is_sound() { data } else { Region::EMPTY };
        Pending(Some(self.runtime.send(to, self.tag, data, self.fault.map(Fault::to_bits))), to)
    }

    pub fn start_receive(&self, from: u32, into: RegionMut) -> Pending<R> {
        // Ranks that disagree run different algorithms, so the message may never be sent.
        let will_come = matches!(self.fault, None | Some(Fault::Lost(_)));
        Pending(will_come.then(|| self.runtime.receive(from, self.tag, into)), from)
    }

    pub async fn finish(&mut self, Pending(request, rank): Pending<R>) {
        let Some(request) = request else { return };
        match self.runtime.finish(request, self.kind).await {
            Ok(None) => {}
            Ok(Some(note)) => self.fail(Fault::from_bits(note, rank, self.size)),
            Err(fault) => self.fail(fault),
        }
    }

    pub async fn finish_all(&mut self, all: impl IntoIterator<Item = Pending<R>>) {
        for pending in all {
            self.finish(pending).await;
        }
    }

    pub async fn send(&mut self, to: u32, data: Region) {
        self.finish(self.start_send(to, data)).await;
    }

    pub async fn receive(&mut self, from: u32, into: RegionMut) {
        self.finish(self.start_receive(from, into)).await;
    }

    pub async fn exchange(&mut self, to: u32, data: Region, from: u32, into: RegionMut) {
        self.finish_all([self.start_receive(from, into), self.start_send(to, data)]).await;
    }
}
