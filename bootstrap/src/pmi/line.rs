//! One question, one answer. Servers order their fields as they like, and may leave out `rc`.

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

pub struct Answer(String);

impl Answer {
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

pub struct Line {
    /// It stays open, as it came. Hydra kills the job when it closes early, before a rank can print its error.
    socket: ManuallyDrop<OwnedFd>,
    /// An exchange has broken off, so an answer could be taken for the next one's.
    is_out_of_step: bool,
}

impl Line {
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket: ManuallyDrop::new(socket), is_out_of_step: false }
    }

    /// Sends the command `question`, whose answer must be the command `expected`.
    pub fn ask(&mut self, question: &str, expected: &str, timeout: Duration) -> io::Result<Answer> {
        if std::mem::replace(&mut self.is_out_of_step, true) {
            return Err(io::Error::other("an earlier exchange with it has broken off"));
        }
        let answer = self.exchange(format!("cmd={question}\n").as_bytes(), timeout)?;
        if answer.field("cmd")? != expected {
            return Err(answer.malformed());
        }
        self.is_out_of_step = false;
        match answer.field("rc") {
            Ok("0") | Err(_) => Ok(answer),
            Ok(_) => {
                let kind = if expected == "get_result" { ErrorKind::NotFound } else { ErrorKind::Other };
                Err(io::Error::new(kind, format!("it answered {:?}", answer.quote())))
            }
        }
    }

    fn exchange(&self, mut question: &[u8], timeout: Duration) -> io::Result<Answer> {
        let (deadline, mut answer, mut piece) = (Instant::now() + timeout, Vec::new(), [0; 1024]);
        let moved = |result| match result {
            Ok(len @ 1..) => Ok(len),
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            _ => Err(ended()),
        };
        while answer.last() != Some(&b'\n') {
            if !is_ready(&self.socket, if question.is_empty() { PollFlags::IN } else { PollFlags::OUT }, deadline) {
                return Err(no_answer(timeout));
            }
            if question.is_empty() {
                let len = moved(recv(&*self.socket, &mut piece, RecvFlags::DONTWAIT).map(|(len, _)| len))?;
                answer.extend(&piece[..len]);
            } else {
                question =
                    &question[moved(send(&*self.socket, question, SendFlags::NOSIGNAL | SendFlags::DONTWAIT))?..];
            }
            if answer.len() > LONGEST_ANSWER {
                return Err(io::Error::new(
                    ErrorKind::InvalidData,
                    format!("its answer is over {LONGEST_ANSWER} bytes"),
                ));
            }
        }
        Ok(Answer(String::from_utf8_lossy(&answer).into()))
    }
}
