//! A stand-in for Spin.
//!
//! Its twin takes each delta as a script of framed requests. It makes them in order, and leaves with the
//! framed responses as its delta. In a script, `AWAIT_SIGNAL` and `DIE` are steps rather than requests.

use std::cell::Cell;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use prost::Message;
use rustix::process::{Pid, WaitOptions, waitpid};
use wire::frame;
pub use wire::local::request::Kind as Ask;
pub use wire::local::request_error::Next;
pub use wire::local::response::Kind as Answer;
use wire::local::{Call, Empty, Hello, Move, Plant, Reach, Receipt, Reply, Request, Response, call::Op};

use crate::fixture::{PATIENCE, eventually};

pub const HELLO: Ask = Ask::Hello(Hello { version: wire::VERSION, forked: false });
pub const FETCH: Ask = Ask::Fetch(Empty {});
pub const RECALL: Ask = Ask::Recall(Empty {});
pub const DONE: Answer = Answer::Done(Empty {});

pub const AWAIT_SIGNAL: Ask = RECALL;
pub const DIE: Ask = HELLO;

pub struct Process(pub UnixStream, Cell<Option<Receipt>>);

impl Process {
    pub fn new(socket: impl Into<OwnedFd>) -> Self {
        let socket = UnixStream::from(socket.into());
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_write_timeout(Some(PATIENCE)).unwrap();
        Self(socket, Cell::default())
    }

    pub fn dial(socket: impl AsRef<Path>) -> Self {
        Self::new(UnixStream::connect(socket).unwrap())
    }

    pub fn tell(&self, ask: Ask) {
        self.tell_with(ask, None);
    }

    pub fn tell_with(&self, ask: Ask, descriptor: Option<&UnixStream>) {
        frame::send(self.0.as_fd(), &Request { kind: Some(ask) }, descriptor.map(AsFd::as_fd)).unwrap();
    }

    pub fn answer_with(&self) -> (Answer, Option<OwnedFd>) {
        let (response, descriptor) = frame::receive::<Response>(self.0.as_fd()).unwrap();
        (response.kind.unwrap(), descriptor)
    }

    pub fn answer(&self) -> Answer {
        self.answer_with().0
    }

    pub fn ask(&self, ask: Ask) -> Answer {
        self.tell(ask);
        self.answer()
    }

    pub fn fork(&self) -> Self {
        self.tell(Ask::Fork(Empty {}));
        let child = Self(Self::new(self.answer_with().1.unwrap()).0, self.1.clone());
        assert_eq!(child.answer(), DONE);
        child
    }

    pub fn forget(&self) {
        self.1.take();
    }

    /// A handle for a domain to open, and its placeholder.
    pub fn reserve(&self, domain: &str) -> (u64, UnixStream) {
        self.tell(Ask::Reserve(domain.into()));
        let (answer, placeholder) = self.answer_with();
        (reply(&answer).result.try_into().unwrap(), placeholder.unwrap().into())
    }

    /// Visits to open one of the customer's files.
    pub fn open_abroad(&self, path: &Path, snapshot: &[u8]) -> (u64, UnixStream) {
        let (handle, placeholder) = self.reserve("customer");
        assert_eq!(reply(&self.visit(&[open(handle, path)], snapshot)[0]).result as u64, handle);
        (handle, placeholder)
    }

    /// Also checks that the clone is dead afterwards, whatever the answer.
    pub fn plant(&self) -> Answer {
        match self.ask(Ask::Reach(Reach { domain: "customer".into(), insist: false })) {
            DONE => {}
            Answer::RequestError(request_error) if request_error.next() == Next::Retry => {
                return self.plant();
            }
            other => return other,
        }
        // SAFETY: the child takes no lock but the allocator's, which the C library resets, and never returns.
        let Some(clone) = Pid::from_raw(unsafe { libc::fork() }) else {
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.become_twin()));
            // SAFETY: it takes no pointer, and runs none of the test harness's code.
            unsafe { libc::_exit(1) }
        };
        let answer = self.answer();
        eventually("the clone dies", || waitpid(Some(clone), WaitOptions::NOHANG).unwrap().is_some());
        answer
    }

    /// Sends the twin a script, which ends by leaving `snapshot` behind.
    pub fn depart(&self, steps: &[Ask], snapshot: &[u8]) {
        let leave = Ask::Move(Move {
            domain: "cdn".into(),
            delta: Default::default(),
            snapshot: snapshot.into(),
            kept: None,
        });
        let encode = |ask: &Ask| frame::encode(&Request { kind: Some(ask.clone()) }).unwrap();
        let delta = steps.iter().chain([&leave]).map(encode).collect::<Vec<_>>().concat();
        self.tell(Ask::Move(Move {
            domain: "customer".into(),
            delta: delta.into(),
            snapshot: Vec::new(),
            kept: self.1.get(),
        }));
    }

    /// What the twin was told during its visit.
    pub fn arrive(&self) -> Vec<Answer> {
        let answer = match self.answer() {
            Answer::Acting(_) => self.ask(Ask::Consent(Empty {})),
            other => other,
        };
        let Answer::Move(Move { domain, delta, snapshot, kept }) = answer else { panic!("{answer:?}") };
        self.1.set(kept);
        assert_eq!((&*domain, &*snapshot), ("cdn", &[][..]));
        frames::<Response>(&delta).into_iter().map(|response| response.kind.unwrap()).collect()
    }

    pub fn visit(&self, steps: &[Ask], snapshot: &[u8]) -> Vec<Answer> {
        self.depart(steps, snapshot);
        self.arrive()
    }

    fn become_twin(&self) -> io::Result<()> {
        rustix::process::setsid()?;
        rustix::process::chdir("/")?;
        let (proof, _held) = UnixStream::pair()?;
        self.tell_with(Ask::Plant(Plant { domain: "customer".into() }), Some(&proof));
        // SAFETY: the mask is a valid set, and nothing uses or drops the closed descriptors afterwards.
        unsafe {
            libc::sigprocmask(
                libc::SIG_BLOCK,
                &signals(&[libc::SIGUSR1, libc::SIGURG]),
                std::ptr::null_mut(),
            );
            libc::close_range(0, u32::MAX, 0);
        }
        await_signal(libc::SIGUSR1);
        let twin = Self(UnixStream::connect(wire::TWIN_SOCKET)?, Cell::default());
        twin.tell(HELLO);
        assert!(matches!(twin.answer_with(), (Answer::Welcome(to), Some(_)) if to.domain == "customer"));
        loop {
            let Answer::Move(arrival) = twin.answer() else { panic!("not a move") };
            twin.follow(&arrival.delta)?;
        }
    }

    fn follow(&self, script: &[u8]) -> io::Result<()> {
        let mut delta = Vec::new();
        for step in frames::<Request>(script) {
            match step.kind.unwrap() {
                Ask::Move(leave) => {
                    self.tell(Ask::Move(Move { delta: std::mem::take(&mut delta).into(), ..leave }))
                }
                Ask::Recall(_) => await_signal(libc::SIGURG),
                Ask::Hello(_) => return Err(io::Error::other("told to die")),
                ask => delta.write_all(&frame::encode(&Response { kind: Some(self.ask(ask)) })?)?,
            }
        }
        Ok(())
    }
}

fn signals(numbers: &[i32]) -> libc::sigset_t {
    // SAFETY: a zeroed `sigset_t` is the empty set, and `sigaddset` writes only within it.
    unsafe {
        let mut set = std::mem::zeroed();
        for &number in numbers {
            libc::sigaddset(&mut set, number);
        }
        set
    }
}

fn await_signal(number: i32) {
    // SAFETY: the set is valid, and the information may be null.
    while unsafe { libc::sigwaitinfo(&signals(&[number]), std::ptr::null_mut()) } != number {}
}

pub fn frames<M: Message + Default>(mut bytes: &[u8]) -> Vec<M> {
    let mut messages = Vec::new();
    while let Some((&prefix, rest)) = bytes.split_first_chunk() {
        let Some((message, rest)) = rest.split_at_checked(frame::length(prefix).unwrap()) else { break };
        messages.push(M::decode(message).unwrap());
        bytes = rest;
    }
    messages
}

pub fn call(handle: u64, op: Op) -> Ask {
    Ask::Call(Call { handle, op: Some(op) })
}

pub fn open(handle: u64, path: &Path) -> Ask {
    let path = path.to_str().unwrap().into();
    call(handle, Op::Open(wire::local::Open { path, flags: libc::O_RDONLY, mode: 0 }))
}

pub fn read(handle: u64, length: u64) -> Ask {
    call(handle, Op::Read(wire::local::Read { length, offset: None, flags: 0 }))
}

pub fn reply(answer: &Answer) -> &Reply {
    let Answer::Reply(reply) = answer else { panic!("{answer:?}") };
    reply
}

#[track_caller]
pub fn assert_fails(answer: Answer, words: &str) {
    match answer {
        Answer::Failure(failure) => assert!(failure.message.contains(words), "{failure:?}"),
        answer => assert_request_error(answer, Next::Fail, words),
    }
}

#[track_caller]
pub fn assert_request_error(answer: Answer, next: Next, words: &str) {
    let is_it = matches!(&answer, Answer::RequestError(it) if it.next() == next && it.reason.contains(words));
    assert!(is_it, "{answer:?}");
}
