//! Reads compressed frames that follow one another, as after `gzip >> file`, with decoders that stop after one.

use std::io::{self, BufRead, Read};

pub type Input<'a> = &'a mut dyn BufRead;

pub struct Frames<'a, D> {
    /// Between frames this is present, and within one the decoder has it.
    input: Option<Input<'a>>,
    decoder: Option<D>,
    start: fn(Input<'a>) -> io::Result<D>,
    finish: fn(D) -> io::Result<Input<'a>>,
    /// Whether to go on after the first.
    are_several: bool,
}

impl<'a, D> Frames<'a, D> {
    pub fn new(
        input: Input<'a>,
        are_several: bool,
        start: fn(Input<'a>) -> io::Result<D>,
        finish: fn(D) -> io::Result<Input<'a>>,
    ) -> Self {
        Self { input: Some(input), decoder: None, start, finish, are_several }
    }
}

impl<D: Read> Read for Frames<'_, D> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if let Some(input) = self.input.take()
                && find_frame(input)?
            {
                self.decoder = Some((self.start)(input)?);
            }
            let Some(decoder) = &mut self.decoder else { return Ok(0) };
            match decoder.read(buffer)? {
                0 if !self.are_several => return Ok(0),
                0 if !buffer.is_empty() => self.input = self.decoder.take().map(self.finish).transpose()?,
                count => return Ok(count),
            }
        }
    }
}

/// Passes over the zeroes that `tar` pads with, and the skippable frames of RFC 8878. Says whether anything follows.
fn find_frame(input: &mut dyn BufRead) -> io::Result<bool> {
    loop {
        match input.fill_buf()?.first() {
            None => return Ok(false),
            Some(0) => input.consume(1),
            Some(0x50..=0x5f) => {
                let mut header = [0; 8];
                input.read_exact(&mut header)?;
                let [_, 0x2a, 0x4d, 0x18, length @ ..] = header else {
                    return Err(io::ErrorKind::InvalidData.into());
                };
                io::copy(&mut input.take(u32::from_le_bytes(length).into()), &mut io::sink())?;
            }
            Some(_) => return Ok(true),
        }
    }
}
