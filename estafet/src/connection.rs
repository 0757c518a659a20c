//! Connecting two jobs (MPI 4.1, section 11.9).
//!
//! ```text
//!   rank 0 that connects          rank 0 that accepts
//!     its JobInfo, at the port  ──►      synchronously, so that one which is too late can be taken back
//!                               ◄──      its JobInfo, or why there is none
//! ```
//!
//! Each then tells its own ranks. Jobs under one PMIx server have it connect them, and ask it for addresses as
//! they need them. Any others carry all their addresses in their `JobInfo`.

mod tree;

use std::ops::Deref;
use std::time::Instant;

use estafet_bootstrap::Place;
use estafet_btl::Token;
use estafet_engine::api::{Error, Result};
use estafet_engine::lock;
use serde::{Deserialize, Serialize};
use tree::{TAG, decode, encode, malformed};

use crate::channel::Channel;
use crate::communicator::{ANY_SOURCE, Communicator};
use crate::group::Group;
use crate::port::{Details, Port};
use crate::request::wait_all;
use crate::world::World;

const MOST_RANKS: usize = 1 << 24;

/// What a job tells the other of itself.
#[derive(Serialize, Deserialize)]
struct JobInfo {
    job: String,
    size: usize,
    /// The launcher's server, if the other job has the same one.
    server_name: Option<String>,
    /// Where its ranks receive.
    channel: Channel,
    /// That of rank 0, or with no common server those of all.
    addresses: Vec<Vec<u8>>,
}

/// A [`Communicator`] whose operations name the ranks of another job.
///
/// If it is dropped without [`disconnect`](Self::disconnect), the other job's call of that waits until this job closes.
#[derive(Debug)]
pub struct Connection {
    across: Communicator,
    own: Communicator,
    shares_server: bool,
}

impl World {
    /// Makes a port at which this job can accept others. Any one rank calls it.
    pub fn open_port(&self) -> Result<Port> {
        let [a, b, c, d, ..] = Token::random().map_err(Error::System)?.0;
        let number = u32::from_le_bytes([a, b, c, d]);
        let job = self.endpoint.job();
        let address = self.endpoint.address_of(&job.place().job, 0)?;
        Ok(Port(Details { number, server_name: job.launcher().server_name(), address }))
    }

    /// Waits, for at most `bootstrap_timeout`, until a job [connects](Self::connect) to `port`.
    ///
    /// Every rank calls it. Only rank 0 needs the port, and the others may pass `None`.
    pub fn accept<'a>(&self, port: impl Into<Option<&'a Port>>) -> Result<Connection> {
        self.join_jobs(port.into(), Self::accept_connection)
    }

    /// Waits, for at most `bootstrap_timeout`, until the job at `port` [accepts](Self::accept).
    ///
    /// Every rank calls it. Only rank 0 needs the port, and the others may pass `None`.
    pub fn connect<'a>(&self, port: impl Into<Option<&'a Port>>) -> Result<Connection> {
        self.join_jobs(port.into(), Self::request_connection)
    }

    fn join_jobs(
        &self,
        port: Option<&Port>,
        lead: fn(&Self, &Details, Channel) -> Result<JobInfo>,
    ) -> Result<Connection> {
        let mut next = lock(&self.next_channel);
        let channel = next.take();
        let own = self.on(Channel::JOB);
        let theirs = own.broadcast(|| {
            let port = port.ok_or_else(|| Error::Connect("rank 0 has no port; give it the one to use".into()))?;
            lead(self, &port.0, channel)
        })?;
        let shares_server = theirs.server_name.is_some();
        if shares_server {
            self.endpoint.job().connect(&theirs.job).map_err(|why| Error::Connect(why.to_string()))?;
        }
        let group = Group::new(&theirs.job, theirs.size, theirs.addresses);
        let across = self.to(group, channel, theirs.channel);
        across.declare_group();
        // No launcher may report that job's deaths. When it is aborted, one link to it is enough to tell.
        self.endpoint.engine.connect(across.group.peer(&self.endpoint, self.rank() % theirs.size)?);
        Ok(Connection { across, own, shares_server })
    }

    fn request_connection(&self, port: &Details, channel: Channel) -> Result<JobInfo> {
        let at_port = self.to(Group::new("", 1, vec![port.address.clone()]), channel.private(), Channel::PORTS);
        let request =
            [at_port.issend(0, port.number, encode(&Ok(self.job_info(channel, port.server_name.as_deref())?)))?];
        let timeout = self.endpoint.job().timeout();
        let late = || {
            let advice = "make sure that it calls `accept` with this port, or raise bootstrap_timeout";
            Error::Connect(format!("the job at the port has not accepted in {timeout:?}; {advice}"))
        };
        if wait_all(&request, Some(Instant::now() + timeout)).is_err() {
            // It may be accepting at this very moment, and then the request stands.
            request[0].cancel();
            wait_all(&request, Some(Instant::now() + timeout)).map_err(|_| late())?;
        }
        let [request] = request;
        request.wait().map_err(|error| if matches!(error, Error::Cancelled) { late() } else { error })?;
        decode::<JobInfo>(at_port.mprobe(0, TAG)?)?.checked()
    }

    fn accept_connection(&self, port: &Details, channel: Channel) -> Result<JobInfo> {
        let at_port = self.on(Channel::PORTS);
        let timeout = self.endpoint.job().timeout();
        let deadline = Instant::now() + timeout;
        let theirs = loop {
            match at_port.mprobe_until(ANY_SOURCE, Some(port.number), Some(deadline)).and_then(decode::<JobInfo>) {
                // The death of a job that has come earlier, or of one that was still asking to connect.
                Err(Error::Peer(_) | Error::Cancelled) if Instant::now() < deadline => {}
                Err(Error::TimedOut) => {
                    let advice = "make sure that one is given this port, or raise bootstrap_timeout";
                    return Err(Error::Connect(format!("no job has connected in {timeout:?}; {advice}")));
                }
                theirs => break theirs?.checked()?,
            }
        };
        let caller = self.to(Group::new("", 1, theirs.addresses[..1].into()), channel, theirs.channel.private());
        let ours = self.job_info(channel, theirs.server_name.as_deref()).map_err(|why| why.to_string());
        caller.send(0, TAG, &encode(&ours))?;
        ours.map(|_| theirs).map_err(Error::Connect)
    }

    fn job_info(&self, channel: Channel, their_server: Option<&str>) -> Result<JobInfo> {
        let Place { job, size, .. } = self.endpoint.job().place();
        let server_name =
            self.endpoint.job().launcher().server_name().filter(|server_name| Some(&server_name[..]) == their_server);
        let ranks = 0..if server_name.is_some() { 1 } else { *size };
        let addresses = ranks.map(|rank| self.endpoint.address_of(job, rank)).collect::<Result<_>>()?;
        Ok(JobInfo { job: job.clone(), size: *size, server_name, channel, addresses })
    }
}

impl JobInfo {
    fn checked(self) -> Result<Self> {
        let carried = if self.server_name.is_some() { 1 } else { self.size };
        let is_sound = (1..=MOST_RANKS).contains(&self.size) && self.addresses.len() == carried;
        if is_sound && self.channel.is_free() { Ok(self) } else { Err(malformed()) }
    }
}

impl Connection {
    /// Returns when every rank of both jobs has called it. Messages that nobody has received are dropped.
    pub fn disconnect(self) -> Result<()> {
        let roots = self.across.privately();
        let endpoint = &self.own.endpoint;
        // A failure here is told to all by the next step, or is met again there.
        let gathered = self.own.fan_in();
        self.own.broadcast(|| {
            gathered?;
            roots.send::<u8>(0, TAG, &[])?;
            roots.recv::<u8>(0, TAG, &mut []).map(drop)
        })?;
        endpoint.engine.end_scope(self.across.inbound.scope());
        if self.shares_server {
            endpoint.job().disconnect(&self.across.group.job).map_err(|why| Error::Connect(why.to_string()))?;
        }
        Ok(())
    }
}

impl Deref for Connection {
    type Target = Communicator;

    fn deref(&self) -> &Communicator {
        &self.across
    }
}
