//! One request, one response. Servers order their fields as they like, and may leave out `rc`.

use std::io::{self, ErrorKind};
use std::mem::ManuallyDrop;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use crate::inherited::is_ready;
use crate::launcher::{ended, no_answer};

/// Intel's values, which are the longest, take 4 KiB.
const LONGEST_ANSWER: usize = 64 << 10;
const QUOTED_CHARS: usize = 120;

pub struct Response(String);

impl Response {
    pub fn field(&self, name: &str) -> io::Result<&str> {
        let mut values = self.0.split_whitespace().filter_map(|field| field.strip_prefix(name)?.strip_prefix('='));
        values.next().ok_or_else(|| self.malformed())
    }

    pub fn malformed(&self) -> io::Error {
        io::Error::new(ErrorKind::InvalidData, format!("its answer {:?} is malformed", self.quote()))
    }

    fn quote(&self) -> String {
        self.0.trim_end().chars().take(QUOTED_CHARS).collect()
    }
}

pub struct Connection {
    /// It stays open, as it came. Hydra kills the job when it closes early, before a rank can print its error.
    socket: ManuallyDrop<OwnedFd>,
    /// An exchange has broken off, so an answer could be taken for the next one's.
    is_desynchronised: bool,
}

impl Connection {
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket: ManuallyDrop::new(socket), is_desynchronised: false }
    }

    /// Sends the command `request`, whose answer must be the command `expected`.
    pub fn request(&mut self, request: &str, expected: &str, timeout: Duration) -> io::Result<Response> {
        if std::mem::replace(&mut self.is_desynchronised, true) {
            return Err(io::Error::other("an earlier exchange with it has broken off"));
        }
        let answer = self.exchange(format!("cmd={request}\n").as_bytes(), timeout)?;
        if answer.field("cmd")? != expected {
            return Err(answer.malformed());
        }
        self.is_desynchronised = false;
        match answer.field("rc") {
            Ok("0") | Err(_) => Ok(answer),
            Ok(_) => {
                let kind = if expected == "get_result" { ErrorKind::NotFound } else { ErrorKind::Other };
                Err(io::Error::new(kind, format!("it answered {:?}", answer.quote())))
            }
        }
    }

    fn exchange(&self, mut request: &[u8], timeout: Duration) -> io::Result<Response> {
        let deadline = Instant::now() + timeout;
        let mut answer = Vec::new();
        let mut piece = [0; 1024];
        let moved = |result| match result {
            Ok(len @ 1..) => Ok(len),
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            _ => Err(ended()),
        };
        while answer.last() != Some(&b'\n') {
            if !is_ready(&self.socket, if request.is_empty() { PollFlags::IN } else { PollFlags::OUT }, deadline) {
                return Err(no_answer(timeout));
            }
            if request.is_empty() {
                let len = moved(recv(&*self.socket, &mut piece, RecvFlags::DONTWAIT).map(|(len, _)| len))?;
                answer.extend(&piece[..len]);
            } else {
                request = &request[moved(send(&*self.socket, request, SendFlags::NOSIGNAL | SendFlags::DONTWAIT))?..];
            }
            if answer.len() > LONGEST_ANSWER {
                return Err(io::Error::new(
                    ErrorKind::InvalidData,
                    format!("its answer is over {LONGEST_ANSWER} bytes"),
                ));
            }
        }
        Ok(Response(String::from_utf8_lossy(&answer).into()))
    }
}
