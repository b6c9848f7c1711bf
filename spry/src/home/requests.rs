//! A process's requests, in order, except for out-of-band ones, which overtake the one being answered.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use nix::sys::socket::UnixCredentials;
use wire::local::request::Kind as Request;

use crate::connection::Connection;

/// How many requests may wait behind the one being answered.
const MAX_WAITING: usize = 4096;

/// What a process says about a move that is unanswered.
#[derive(PartialEq)]
pub enum OutOfBand {
    Recall,
    Consent,
    Supply(Vec<u8>),
}

pub struct Requests {
    pub connection: Connection,
    waiting: VecDeque<(Request, UnixCredentials)>,
}

impl Requests {
    pub fn new(connection: Connection) -> Self {
        Self { connection, waiting: VecDeque::new() }
    }

    /// With its sender.
    pub async fn next(&mut self) -> Result<(Request, UnixCredentials)> {
        match self.waiting.pop_front() {
            Some(request) => Ok(request),
            None => Ok((self.connection.receive().await?, self.connection.sender)),
        }
    }

    /// What a process that has gone left waiting.
    pub fn leftovers(self) -> impl Iterator<Item = (Request, UnixCredentials)> {
        self.waiting.into_iter()
    }

    /// Waits for an out-of-band request, and keeps other requests for `next`. Cancel-safe. Fails if the process has gone.
    pub async fn out_of_band(&mut self) -> Result<OutOfBand> {
        loop {
            match self.connection.receive().await? {
                Request::Recall(_) => return Ok(OutOfBand::Recall),
                Request::Consent(_) => return Ok(OutOfBand::Consent),
                Request::Supply(bytes) => return Ok(OutOfBand::Supply(bytes)),
                request => self.waiting.push_back((request, self.connection.sender)),
            }
            ensure!(self.waiting.len() < MAX_WAITING, "the process sent too many requests at once");
        }
    }

    /// Waits for the process to go, and keeps its requests for `next`. Cancel-safe.
    pub async fn closed(&mut self) -> anyhow::Error {
        loop {
            if let Err(error) = self.out_of_band().await {
                return error;
            }
        }
    }
}
