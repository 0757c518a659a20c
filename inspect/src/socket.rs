//! The abstract Unix socket at which a rank hands out its report. It reads nothing, and each end deals only with
//! its own user. The kernel lists such sockets, which is how ranks are found.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use estafet_sys::{Uninherited, credentials_behind};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

use crate::Report;

const PREFIX: &str = "estafet-report-";
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// Clients that are accepted in one turn, and that may be waiting for the rest of their report.
const MOST_CLIENTS: usize = 8;
/// How long a client has for reading, and how often it is offered more.
const READ_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(2);
/// Ranks that are asked at once. It is well within the usual limit on descriptors.
const BATCH: usize = 512;
/// A rank with links to 100,000 peers has a report of 15 MB.
const LONGEST_REPORT: u64 = 256 << 20;
/// What a user namespace calls every user that it does not map.
const UNMAPPED: u32 = 65534;

fn socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?)
}

fn address(identity: &str) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(format!("{PREFIX}{identity}").as_bytes())?)
}

/// The pid at the other end, which is zero outside our pid namespace, if that process is our own user's.
fn pid_if_same_user(socket: &OwnedFd) -> Option<u32> {
    let maps_everybody = || std::fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.contains("4294967295"));
    let (pid, uid) = credentials_behind(socket.as_fd())?;
    (uid == rustix::process::geteuid().as_raw() && (uid != UNMAPPED || maps_everybody())).then_some(pid)
}

struct Client {
    socket: Uninherited,
    unsent: io::Cursor<Vec<u8>>,
    until: Instant,
}

impl Client {
    /// Writes what fits, and says whether there is more to come.
    fn write(&mut self, now: Instant) -> bool {
        let rest = &self.unsent.get_ref()[self.unsent.position() as usize..];
        match net::send(&self.socket, rest, SendFlags::NOSIGNAL) {
            Ok(len) if len < rest.len() => self.unsent.set_position(self.unsent.position() + len as u64),
            Err(Errno::AGAIN) => {}
            _ => return false,
        }
        now < self.until
    }
}

/// A rank's end. Nothing here blocks.
pub struct ReportSocket {
    listener: Uninherited,
    clients: Vec<Client>,
    /// There is no room for a client, so the listener may stay readable.
    is_full: bool,
}

impl ReportSocket {
    /// That of the endpoint with this identity.
    pub fn open(identity: &str) -> io::Result<Self> {
        let listener = Uninherited::from(socket()?);
        net::bind(&listener, &address(identity)?)?;
        net::listen(&listener, i32::MAX)?;
        Ok(Self { listener, clients: Vec::new(), is_full: false })
    }

    /// Readable when a client connects. Without it, call [`answer`](Self::answer) now and then.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        (!self.is_full).then(|| self.listener.as_fd())
    }

    /// Gives each client a `report`, and returns when to go on with those that are slow to read.
    pub fn answer(&mut self, now: Instant, mut report: impl FnMut() -> Report) -> Option<Instant> {
        self.is_full = self.clients.len() == MOST_CLIENTS;
        for _ in self.clients.len()..MOST_CLIENTS {
            match net::accept_with(&self.listener, FLAGS) {
                Ok(socket) if pid_if_same_user(&socket).is_some() => {
                    let socket = Uninherited::from(socket);
                    let unsent = io::Cursor::new(serde_json::to_vec(&report()).expect("a report is plain data"));
                    self.clients.push(Client { socket, unsent, until: now + READ_TIMEOUT });
                }
                Ok(_other_user) => {}
                Err(error) => {
                    self.is_full = error != Errno::AGAIN;
                    break;
                }
            }
        }
        self.clients.retain_mut(|client| client.write(now));
        (!self.clients.is_empty()).then(|| now + RETRY)
    }
}

/// The reports of this user's ranks in this network namespace. One that has not begun to answer within `timeout`
/// is [silent](crate::Activity::Silent).
pub fn ask_all(timeout: Duration) -> io::Result<Vec<Report>> {
    let table = String::from_utf8_lossy(&std::fs::read("/proc/net/unix")?).into_owned();
    let names = table.lines().filter_map(|line| line.split_once(" @")?.1.strip_prefix(PREFIX));
    let identities = Vec::from_iter(names.collect::<BTreeSet<_>>());
    let mut reports = Vec::new();
    for batch in identities.chunks(BATCH) {
        let sockets: Vec<_> = batch.iter().map(|identity| connect(identity)).collect::<Result<_, _>>()?;
        let deadline = Instant::now() + timeout;
        for (identity, (socket, pid)) in
            batch.iter().zip(sockets).filter_map(|(identity, socket)| Some((identity, socket?)))
        {
            let silent =
                || Report { identity: (*identity).into(), name: format!("process {pid}"), ..Report::default() };
            match read_report(socket, deadline) {
                Ok(report) => reports.push(Report { pid, ..report }),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => reports.push(Report { pid, ..silent() }),
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    let advice = "use the command of the Estafet that it runs on";
                    return Err(io::Error::other(format!("cannot read the report of pid {pid} ({error}); {advice}")));
                }
                // It has ended meanwhile.
                Err(_) => {}
            }
        }
    }
    Ok(reports)
}

/// `None` if it has ended, or is another user's.
fn connect(identity: &str) -> io::Result<Option<(OwnedFd, u32)>> {
    let socket = socket()?;
    let is_there = address(identity).is_ok_and(|address| net::connect(&socket, &address).is_ok());
    Ok(is_there.then(|| pid_if_same_user(&socket)).flatten().map(|pid| (socket, pid)))
}

fn read_report(socket: OwnedFd, deadline: Instant) -> io::Result<Report> {
    let stream = UnixStream::from(socket);
    let mut bytes = Vec::new();
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now()).max(RETRY)))?;
    // Once it has begun, the rest follows as fast as we read.
    (&stream).take(1).read_to_end(&mut bytes)?;
    stream.set_read_timeout(Some(READ_TIMEOUT))?;
    stream.take(LONGEST_REPORT).read_to_end(&mut bytes)?;
    Ok(serde_json::from_slice(&bytes)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_report_reaches_its_reader_past_a_caller_that_reads_nothing() {
        let identity = format!("test-{}", std::process::id());
        let report = Report { name: "x".repeat(3 << 20), ..Report::default() };
        let mut socket = ReportSocket::open(&identity).unwrap();
        let _idle = connect(&identity).unwrap().unwrap();
        let (stream, pid) = connect(&identity).unwrap().unwrap();
        let reader = std::thread::spawn(|| read_report(stream, Instant::now() + READ_TIMEOUT));
        while !reader.is_finished() {
            socket.answer(Instant::now(), || report.clone());
        }
        assert_eq!((reader.join().unwrap().unwrap(), pid), (report, std::process::id()));
        assert_eq!(socket.answer(Instant::now() + 2 * READ_TIMEOUT, || unreachable!()), None);
    }
}
